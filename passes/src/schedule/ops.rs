//! The commands of each op.

use vttc_ir::{Graph, Op, Type, ValueId};
use vttc_kernels::layout::Role;
use vttc_kernels::{CacheLayout, Kernel, attention, delta, heads, rowwise};
use vttc_plan::activations::{Activations, head_tokens};
use vttc_plan::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};
use vttc_plan::{Access, BufferId, Home, Kind, Per, Ports};

use super::buffers::Buffers;
use super::{Planned, PlannedTrace, ScheduleOptions};

pub(super) struct Lowering<'a> {
    pub graph: &'a Graph,
    pub buffers: &'a mut Buffers,
    pub options: &'a ScheduleOptions,
    /// The token dimension of the ops now.
    pub rows: u32,
    pub ports: Ports,
    /// The buffer of each value so far.
    pub holds: Vec<Option<BufferId>>,
    commands: Vec<Planned>,
    /// Whether the ops now are those that run only for the rows that want logits.
    pub in_head: bool,
}

pub(super) fn trace(
    graph: &Graph,
    buffers: &mut Buffers,
    options: &ScheduleOptions,
    (name, rows): (&'static str, u32),
    ports: Ports,
    results: BufferId,
) -> PlannedTrace {
    let holds = vec![None; graph.value_count()];
    let mut lowering = Lowering { graph, buffers, options, rows, ports, holds, commands: Vec::new(), in_head: false };
    let mut body = 0;
    for value in graph.values() {
        // The limits have made sure that the graph ends in a norm and a product.
        lowering.in_head = value.index() + 2 >= graph.value_count();
        if lowering.in_head {
            lowering.rows = head_tokens(rows, options.slots);
        }
        lowering.op(value);
        if !lowering.in_head {
            body = lowering.commands.len();
        }
    }
    lowering.sampler(graph.output().expect("a verified graph has logits"), results);
    PlannedTrace { name, rows, commands: lowering.commands, body }
}

pub(super) fn records(width: usize) -> u32 {
    width.div_ceil(TILE_COLUMNS) as u32
}

impl Lowering<'_> {
    /// A plane, a cache, or a weight that is used as a plane.
    pub fn input(&mut self, value: ValueId) -> Access {
        let buffer = self.holds[value.index()].unwrap_or_else(|| self.buffers.tensor(self.graph, value, Role::Plane));
        self.buffers.whole(buffer, false)
    }

    pub fn matrix(&mut self, value: ValueId) -> Access {
        let buffer = self.buffers.tensor(self.graph, value, Role::Matrix);
        self.buffers.whole(buffer, false)
    }

    fn page_table(&mut self) -> Access {
        let buffer = self.buffers.page_table();
        self.buffers.whole(buffer, false)
    }

    fn cache_layout(&self, value: ValueId) -> Option<CacheLayout> {
        CacheLayout::of(self.graph, value, self.options.context)
    }

    pub fn output(&mut self, value: ValueId) -> Access {
        let node = &self.graph[value];
        let buffer = match (node.ty, self.cache_layout(value)) {
            (_, Some(cache)) => self.buffers.kept(
                value,
                &node.name,
                Kind::KvCache,
                cache.record_bytes(),
                cache.pages * cache.records_in_page(),
            ),
            (Type::Quantised { width, precision }, _) => {
                let bytes = Activations { tokens: self.rows, digits: rowwise::digits(precision) }.record_bytes();
                self.buffers.add(&node.name, Kind::Activation, Home::Everywhere, bytes, records(width))
            }
            (ty, _) if self.in_head => {
                self.buffers.spread_lone(&node.name, PLANE_RECORD_BYTES, self.rows * records(ty.width()))
            }
            (ty, _) => self.buffers.spread(&node.name, PLANE_RECORD_BYTES, self.rows * records(ty.width())),
        };
        self.holds[value.index()] = Some(buffer);
        self.buffers.whole(buffer, true)
    }

    /// Recurrent state has two copies for each slot, one of them a checkpoint.
    fn state(&mut self, value: ValueId, record_bytes: usize, records: usize) -> Access {
        let name = format!("{}.state", self.graph[value].name);
        let buffer = self.buffers.kept(value, &name, Kind::State, record_bytes, 2 * records);
        self.buffers.whole(buffer, true)
    }

    fn per_row(&self) -> Per {
        if self.in_head { Per::Sample } else { Per::Row }
    }

    pub fn push(
        &mut self,
        name: String,
        kernel: Kernel,
        operands: Vec<Access>,
        (items, per): (usize, Per),
        value: Option<ValueId>,
    ) {
        let operands = [self.buffers.whole(self.ports.step, false)].into_iter().chain(operands).collect();
        self.commands.push(Planned {
            name,
            kernel,
            operands,
            items: items as u32,
            per,
            first_core: 0,
            barrier: false,
            value,
        });
    }

    fn op(&mut self, value: ValueId) {
        let (node, operands) = (&self.graph[value], self.graph.operands(value));
        let width = node.ty.width();
        let (kernel, accesses, items) = match node.op {
            Op::Token | Op::Weight { .. } => return,
            Op::Product => return self.product(value, &operands),
            Op::PackedGather => {
                let Type::Matrix { encoding, .. } = self.graph[operands[1]].ty else {
                    unreachable!("the verifier saw a table")
                };
                let accesses = vec![self.output(value), self.matrix(operands[1])];
                (Kernel::Gather { encoding, columns: width }, accesses, (records(width) as usize, Per::Row))
            }
            Op::Rowwise { kind, quantise } => {
                let vector = operands.get(1).is_some_and(|second| self.holds[second.index()].is_none());
                let kernel =
                    rowwise::Rowwise { kind, width, quantise, tokens: self.rows, vector, samples: self.in_head };
                let mut accesses = self.all_operands(value, &operands);
                if kernel.needs_factors() {
                    let name = format!("{}.factors", node.name);
                    let factors = self.buffers.spread(&name, rowwise::FACTOR_BYTES, self.rows);
                    let own = vec![self.buffers.whole(factors, true), accesses[1]];
                    self.push(name, Kernel::NormFactor(kernel), own, (1, self.per_row()), None);
                    accesses.push(self.buffers.whole(factors, false));
                }
                let per = if kernel.goes_by_octets() { Per::Step } else { self.per_row() };
                (Kernel::Rowwise(kernel), accesses, (kernel.items() as usize, per))
            }
            Op::Heads(op) => {
                let mut accesses = self.all_operands(value, &operands[..1 + usize::from(op.norm.is_some())]);
                if let Some(rope) = op.rope {
                    let divisors = operands.last().filter(|_| rope.divided);
                    // The divisors are stored too, so that the reference can be run from the plan alone.
                    divisors.inspect(|&&divisors| _ = self.input(divisors));
                    let table = self.buffers.angles(rope, divisors.map(|&divisors| self.graph[divisors].name.clone()));
                    accesses.push(self.buffers.whole(table, false));
                }
                let (cache, count) = (self.cache_layout(value), width / op.head_dim);
                accesses.extend(cache.map(|_| self.page_table()));
                let run = heads::run_of(count, self.rows, 1024 / op.head_dim);
                (Kernel::Heads(heads::Heads { op, heads: count, run, cache }), accesses, (count / run, Per::Row))
            }
            Op::Attention(op) => {
                let cache = self.cache_layout(operands[1]).expect("the verifier saw a cache");
                let kernel = attention::Attend { op, cache, tokens: self.rows as usize };
                let name = format!("{}.partials", node.name);
                let partials = self.buffers.spread_lone(
                    &name,
                    kernel.partial_bytes() as u32,
                    self.rows * (op.heads * kernel.ways()) as u32,
                );
                let mut accesses = vec![self.buffers.whole(partials, true)];
                accesses.extend(operands.iter().map(|&operand| self.input(operand)));
                accesses.push(self.page_table());
                self.push(name, Kernel::Attend(kernel), accesses, (kernel.items(), Per::Step), None);
                let run = heads::run_of(op.heads, self.rows, kernel.most_merged());
                (
                    Kernel::Merge(kernel, run),
                    vec![self.output(value), self.buffers.whole(partials, false)],
                    (op.heads / run, Per::Row),
                )
            }
            Op::ConvSilu => {
                let (taps, items) = (self.graph[operands[1]].ty.width(), records(width) as usize);
                let mut accesses = self.all_operands(value, &operands);
                accesses.push(self.state(value, PLANE_RECORD_BYTES as usize * (taps - 1), items));
                (Kernel::Conv { channels: width, taps }, accesses, (items, Per::Step))
            }
            Op::DeltaRule(op) => {
                let (kernel, mut accesses) = (delta::Delta(op), self.all_operands(value, &operands));
                accesses.push(self.state(value, kernel.record_bytes(), kernel.items()));
                (Kernel::Delta(kernel), accesses, (kernel.items(), Per::Step))
            }
            _ => unreachable!("fusion leaves only lowered ops"),
        };
        self.push(node.name.clone(), kernel, accesses, items, Some(value));
    }

    fn all_operands(&mut self, value: ValueId, operands: &[ValueId]) -> Vec<Access> {
        let mut accesses = vec![self.output(value)];
        accesses.extend(operands.iter().map(|&operand| self.input(operand)));
        accesses
    }
}
