//! The commands of each op.

use vttc_ir::{DeltaRule, Graph, Op, Precision, Type, ValueId};
use vttc_kernels::layout::Role;
use vttc_kernels::ops::attention::integer;
use vttc_kernels::ops::delta_chunks::DeltaChunks;
use vttc_kernels::ops::{attention, concat, conv, copy, delta, gather, heads, logits, rowwise, state_space, store};
use vttc_kernels::{CacheLayout, Kernel, Name, RESULT, RowSet, X, digits};
use vttc_plan::activations::{Activations, OCTET};
use vttc_plan::tile::TILE_COLUMNS;

use super::buffers::{Wish, weight_part};
use super::trace::Lowering;
use crate::schedule::{BufferId, Contents, ScheduleOptions};

/// Half of the L1 that data may take.
const WIDE_ROW_BYTES: usize = 512 << 10;

/// What attention may take beyond a product's totals, since it has little scratch memory and no plane that outlives it.
const SPARE_BYTES: u32 = 52 << 10;

/// A drafter has no versions of its own, and so no rings.
pub(super) fn cache_layout(
    graph: &Graph,
    value: ValueId,
    options: &ScheduleOptions,
    is_drafters: bool,
) -> Option<CacheLayout> {
    let layout = CacheLayout::of(graph, value, options.context, options.most_rows())?;
    Some(CacheLayout { ring: layout.ring.filter(|_| !is_drafters), ..layout })
}

impl Lowering<'_> {
    pub(super) fn op(&mut self, value: ValueId) {
        let graph: &Graph = self.graph;
        let operands = &graph.operands(value)[..];
        match graph[value].op {
            Op::Token | Op::Weight { .. } => {}
            _ if self.goes_with_exchange(value) => {}
            Op::Chips(ref op) => self.across_chips(value, operands, op),
            Op::Product if self.goes_in_swaths(value) => {}
            Op::Product => self.product(value),
            Op::Experts(ref op) => self.experts(value, operands, op),
            Op::PackedGather => self.gather(value, operands[1]),
            Op::Rowwise { kind: vttc_ir::Rowwise::Elementwise(ref expression), .. }
                if graph.logits() == Some(value) =>
            {
                let kernel = logits::Logits { expression: expression.clone(), width: self.width(value) };
                let mut bound = vec![(RESULT, self.result(value, &kernel))];
                bound.extend(self.inputs(&[X, rowwise::SECOND], operands));
                self.complete(value, kernel, &bound);
            }
            Op::Rowwise { .. } if self.goes_with_expression(value) => {}
            Op::Rowwise { ref kind, quantise } => match self.norm_within(value) {
                Some(nth) => self.after_norm(value, nth),
                None => self.rowwise(value, kind.clone(), quantise),
            },
            Op::Heads(op) => self.heads(value, operands, op),
            Op::Attention(op) => self.attention(value, operands, op),
            Op::Input { .. } => self.recall(value),
            Op::Concat => self.concat(value, operands),
            Op::ConvSilu => self.recurrent(value, self.conv(value), &[X, conv::TAPS, conv::BIASES], conv::STATE),
            Op::StateSpace(op) => {
                use state_space::{A, D, DT_BIAS, INTERVALS, JOINED, STATE, StateSpace};
                self.recurrent(value, StateSpace(op), &[JOINED, INTERVALS, A, DT_BIAS, D], STATE);
            }
            Op::DeltaRule(op) => self.recurrent(value, delta::Delta(op), &delta::INPUTS, delta::STATE),
            Op::DeltaChunks(op) => self.recurrent(value, self.delta_chunks(op), &delta::INPUTS, delta::STATE),
            _ => unreachable!("fusion leaves only lowered ops"),
        }
    }

    /// The model's caches have their buffers from an earlier trace, and the drafter's get theirs here.
    pub(super) fn copy_caches(&mut self, copies: BufferId, drafter: Option<&Graph>) {
        let (options, mut caches) = (*self.options(), Vec::new());
        for (graph, is_drafters) in [(self.graph, false)].into_iter().chain(drafter.map(|graph| (graph, true))) {
            let cache = |value| {
                Some((cache_layout(graph, value, &options, is_drafters)?, (value, is_drafters), &graph[value].name))
            };
            caches.extend(graph.values().filter_map(cache));
        }
        for some in caches.chunks(copy::CACHES.len()) {
            let kernel = copy::CopyCaches { caches: some.iter().map(|cache| cache.0).collect(), slots: options.slots };
            let mut bound = vec![(copy::COPIES, copies)];
            for (operand, &(_, owner, name)) in copy::CACHES.into_iter().zip(some) {
                bound.push((operand, self.buffers.kept(owner, name, Contents::KvCache, &kernel, operand)));
            }
            self.push("copy caches".into(), kernel, &bound, None);
        }
    }

    fn concat(&mut self, value: ValueId, operands: &[ValueId]) {
        let kernel = concat::Concat([0, 1].map(|index| self.width(operands[index])));
        let mut bound = vec![(RESULT, self.result(value, &kernel))];
        bound.extend(self.inputs(&[X, rowwise::SECOND], operands));
        self.complete(value, kernel, &bound);
    }

    fn gather(&mut self, value: ValueId, table: ValueId) {
        let part = weight_part(self.graph, table, Role::Matrix, None);
        let kernel = gather::Gather { table: part.layout, chips: 1 };
        let bound = [(RESULT, self.result(value, &kernel)), (gather::TABLE, self.buffers.weight(part, 1))];
        self.complete(value, kernel, &bound);
    }

    pub(super) fn rowwise_kernel(
        &self,
        value: ValueId,
        kind: vttc_ir::Rowwise,
        quantise: Option<Precision>,
    ) -> rowwise::Rowwise {
        let operands = self.graph.operands(value);
        let (width, vector) = (self.width(value), operands.get(1).is_some_and(|&second| self.is_weight(second)));
        let (tokens, row_set, cores) = (self.tokens_of(value), self.row_set, self.options().cores);
        rowwise::Rowwise { kind, width, quantise, tokens, vector, row_set, cores }
    }

    fn rowwise(&mut self, value: ValueId, kind: vttc_ir::Rowwise, quantise: Option<Precision>) {
        let kernel = self.rowwise_kernel(value, kind, quantise);
        if let Some(products) = self.products_in_swaths(value) {
            return self.swaths(value, kernel, products);
        }
        let result = self.result(value, &kernel);
        self.push_rowwise(value, kernel, result, Some(value));
    }

    /// Adds the commands that take a value's operands to `result`.
    pub(super) fn push_rowwise(
        &mut self,
        value: ValueId,
        kernel: rowwise::Rowwise,
        result: BufferId,
        completes: Option<ValueId>,
    ) {
        let mut bound = self.rowwise_inputs(value, &kernel);
        bound.push((RESULT, result));
        self.push(self.graph[value].name.clone(), kernel, &bound, completes);
    }

    pub(super) fn rowwise_inputs(&mut self, value: ValueId, kernel: &rowwise::Rowwise) -> Vec<(Name, BufferId)> {
        let mut bound = self.inputs(&[X, rowwise::SECOND], &self.graph.operands(value));
        bound.extend(kernel.needs_factors().then(|| (rowwise::FACTORS, self.norm_factors(value, kernel))));
        bound
    }

    /// A norm that is wanted both quantised and not has them made once.
    fn norm_factors(&mut self, value: ValueId, norm: &rowwise::Rowwise) -> BufferId {
        let (x, kernel) =
            (self.graph.operands(value)[0], rowwise::NormFactor(rowwise::Rowwise { quantise: None, ..norm.clone() }));
        if let Some((.., factors)) =
            self.latest_factors.as_ref().filter(|(of, made_by, _)| (*of, made_by) == (x, &kernel))
        {
            return *factors;
        }
        let name = self.part_of(value, "factors");
        let factors = self.temporary(&name, Wish::Cores, &kernel, rowwise::FACTORS);
        self.latest_factors = Some((x, kernel.clone(), factors));
        let bound = [(rowwise::FACTORS, factors), (X, self.input(x))];
        self.push(name, kernel, &bound, None);
        factors
    }

    fn heads(&mut self, value: ValueId, operands: &[ValueId], op: vttc_ir::Heads) {
        let cache = self.cache_layout(value);
        let mut kernel = heads::Heads::new(op, self.width(value), self.tokens, cache);
        // Two such planes would cost a wide step some rows.
        kernel.is_in_place =
            self.is_wide() && cache.is_none() && op.slice.is_none() && self.only_user(operands[0]).is_some();
        let x = self.input(operands[0]);
        let mut bound = match kernel.is_in_place {
            true => vec![(RESULT, *self.holds[value.index()].insert(x))],
            false => vec![(RESULT, self.result(value, &kernel)), (X, x)],
        };
        bound.extend(op.norm.map(|_| (heads::NORM, self.input(operands[1]))));
        if let Some(rope) = op.rope {
            let divisors = operands.last().filter(|_| rope.divided).map(|&divisors| {
                // No command reads them. They are stored so that the reference can be run from the plan alone.
                self.input(divisors);
                weight_part(self.graph, divisors, Role::Plane, None)
            });
            bound.push((heads::ANGLES, self.buffers.angles(rope, divisors, &kernel)));
        }
        bound.extend(cache.map(|_| (CacheLayout::PAGES, self.buffers.page_table())));
        if let Some(fours) = heads::Fours::new(kernel, self.tokens, self.options().cores) {
            return self.complete(value, fours, &bound);
        }
        match cache.and_then(|cache| store::Store::new(op, cache, self.tokens)) {
            Some(store) => self.complete(value, store, &bound),
            None => self.complete(value, kernel, &bound),
        }
    }

    fn integer_attention(&mut self, value: ValueId, operands: &[ValueId], op: vttc_ir::Attention) {
        let [keys, values] = [1, 2].map(|index| self.cache_layout(operands[index]).expect("the verifier saw a cache"));
        let (tokens, cores) = (self.tokens as usize, self.options().cores as usize);
        let attend =
            integer::Attend::new(op, [keys, values], tokens, cores, (self.free_bytes(value) + SPARE_BYTES) as usize);
        let room = self.temporary(&self.part_of(value, "room"), Wish::EachCore, &attend, integer::ROOM);
        let mut bound = self.inputs(&[attention::QUERIES, attention::KEYS, attention::VALUES], operands);
        bound.extend([(integer::ROOM, room), (CacheLayout::PAGES, self.buffers.page_table())]);
        let sinks = op.options.sinks.then(|| (attention::SINKS, self.input(operands[operands.len() - 1])));
        if !attend.has_partials() {
            // Beside its room, two such planes would cost a wide step some rows.
            let is_spent = self.is_wide() && self.only_user(operands[0]).is_some();
            let result = if is_spent { self.input(operands[0]) } else { self.result(value, &attend) };
            self.holds[value.index()] = Some(result);
            bound.extend(sinks.into_iter().chain([(RESULT, result)]));
            return self.complete(value, attend, &bound);
        }
        let (name, merge) = (self.part_of(value, "partials"), integer::Merge(attend));
        let partials = (attention::PARTIALS, self.temporary(&name, Wish::Cores, &attend, attention::PARTIALS));
        bound.push(partials);
        self.push(name, attend, &bound, None);
        let bound: Vec<_> = [(RESULT, self.result(value, &merge)), partials].into_iter().chain(sinks).collect();
        self.complete(value, merge, &bound);
    }

    fn attention(&mut self, value: ValueId, operands: &[ValueId], op: vttc_ir::Attention) {
        let cache = self.cache_layout(operands[1]).expect("the verifier saw a cache");
        if cache.side().is_some() {
            return self.integer_attention(value, operands, op);
        }
        let (name, attend) =
            (self.part_of(value, "partials"), attention::Attend { op, cache, tokens: self.tokens as usize });
        let partials = (attention::PARTIALS, self.temporary(&name, Wish::CoresIfAtAll, &attend, attention::PARTIALS));
        let mut bound = self.inputs(&[attention::QUERIES, attention::KEYS, attention::VALUES], operands);
        bound.extend([partials, (CacheLayout::PAGES, self.buffers.page_table())]);
        bound.extend(op.options.latent.map(|_| (attention::LATENT_QUERIES, self.input(operands[3]))));
        if attention::is_wide(&op) {
            let values = self.cache_layout(operands[2]).expect("the verifier saw a cache");
            self.push(name, attention::Wide { whole: attend, values }, &bound, None);
        } else {
            self.push(name, attend, &bound, None);
        }

        let merge = attention::Merge(attend);
        let mut bound = vec![(RESULT, self.result(value, &merge)), partials];
        bound.extend(op.options.sinks.then(|| (attention::SINKS, self.input(operands[operands.len() - 1]))));
        self.complete(value, merge, &bound);
    }

    pub(super) fn conv(&self, value: ValueId) -> conv::Conv {
        let (operands, cores) = (self.graph.operands(value), self.options().cores as usize);
        conv::Conv { channels: self.width(value), taps: self.width(operands[1]), biased: operands.len() > 2, cores }
    }

    pub(super) fn delta_chunks(&self, rule: DeltaRule) -> DeltaChunks {
        DeltaChunks::new(rule, self.options().cores as usize)
    }

    /// `inputs` names the op's operands.
    fn recurrent(&mut self, value: ValueId, kernel: impl Kernel + 'static, inputs: &[Name], state: Name) {
        let mut bound = vec![(RESULT, self.result(value, &kernel))];
        bound.extend(self.inputs(inputs, &self.graph.operands(value)));
        let name = self.part_of(value, "state");
        bound.push((state, self.buffers.kept((value, self.is_drafters()), &name, Contents::State, &kernel, state)));
        let busy = kernel.items().count;
        self.complete(value, kernel, &bound);
        self.run_beside(value, busy);
    }
}

/// From values to their buffers.
impl Lowering<'_> {
    pub(super) fn width(&self, value: ValueId) -> usize {
        self.graph[value].ty.width()
    }

    pub(super) fn is_weight(&self, value: ValueId) -> bool {
        matches!(self.graph[value].ty, Type::Matrix { .. })
    }

    /// The rows that a quantised value has room for. Its producer and its products are built for that many.
    pub(super) fn tokens_of(&self, value: ValueId) -> u32 {
        let Type::Quantised { width, precision } = self.graph[value].ty else { return self.tokens };
        let record_bytes = Activations { tokens: self.tokens, digits: digits(precision) }.record_bytes();
        let is_wide = width.div_ceil(TILE_COLUMNS) * record_bytes as usize > WIDE_ROW_BYTES;
        if self.tokens == 1 && is_wide && self.options().packs_wide_rows { OCTET } else { self.tokens }
    }

    /// The name of something that an op has besides its value.
    pub(super) fn part_of(&self, value: ValueId, part: &str) -> String {
        format!("{}.{part}", self.graph[value].name)
    }

    fn cache_layout(&self, value: ValueId) -> Option<CacheLayout> {
        cache_layout(self.graph, value, self.options(), self.is_drafters())
    }

    /// The buffer of a plane, a cache, or a weight that is used as a plane.
    pub(super) fn input(&mut self, value: ValueId) -> BufferId {
        self.holds[value.index()]
            .unwrap_or_else(|| self.buffers.weight(weight_part(self.graph, value, Role::Plane, None), 1))
    }

    pub(super) fn inputs(&mut self, names: &[Name], values: &[ValueId]) -> Vec<(Name, BufferId)> {
        names.iter().zip(values).map(|(&name, &value)| (name, self.input(value))).collect()
    }

    /// A new activation, of the size that a kernel declares for this operand.
    pub(super) fn temporary(&mut self, name: &str, wish: Wish, kernel: &dyn Kernel, operand: Name) -> BufferId {
        self.buffers.activation(name, wish, &kernel.operand(operand).records, self.rows())
    }

    /// The buffer in which a kernel is to leave a value.
    pub(super) fn result(&mut self, value: ValueId, kernel: &dyn Kernel) -> BufferId {
        let node = &self.graph[value];
        let buffer = match node.ty {
            Type::Cache { .. } => {
                let ring = self.cache_layout(value).and_then(|cache| cache.ring);
                let window = ring.and(CacheLayout::window(self.graph, value));
                let contents = window.map_or(Contents::KvCache, |window| Contents::Window(window as u32));
                self.buffers.kept((value, self.is_drafters()), &node.name, contents, kernel, RESULT)
            }
            Type::Quantised { .. } if self.is_wide() => self.temporary(&node.name, Wish::Cores, kernel, RESULT),
            Type::Quantised { .. } => self.temporary(&node.name, Wish::Everywhere, kernel, RESULT),
            _ if self.row_set == RowSet::Sampled => self.temporary(&node.name, Wish::CoresIfAtAll, kernel, RESULT),
            _ => self.temporary(&node.name, Wish::Cores, kernel, RESULT),
        };
        self.holds[value.index()] = Some(buffer);
        buffer
    }

    /// Adds the command after which a value is whole.
    pub(super) fn complete(&mut self, value: ValueId, kernel: impl Kernel + 'static, bound: &[(Name, BufferId)]) {
        self.push(self.graph[value].name.clone(), kernel, bound, Some(value));
    }
}
