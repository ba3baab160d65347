//! Makes a schedule's buffers, in the sizes that their kernels declare, and chooses the memory that each lives in.

use std::collections::HashMap;
use std::ops::Range;

use typed_index_collections::TiVec;
use vttc_ir::{Cut, Graph, Op, Precision, Rope, Type, ValueId};
use vttc_kernels::layout::{Layout, Role};
use vttc_kernels::ops::chips::CHIP;
use vttc_kernels::ops::heads::ANGLES;
use vttc_kernels::{Kernel, Name, Records};
use vttc_plan::activations::MAX_TOKENS;

use crate::schedule::{Buffer, BufferId, Contents, Memory, ScheduleOptions, WeightPart};

/// Where an activation should be.
#[derive(Clone, Copy)]
pub(super) enum Wish {
    /// Spread over the cores, unless it would take more than 48 KiB of each one's L1. A wide trace would rather
    /// have fewer rows.
    Cores,
    /// The same up to 272 KiB, or 400 in a wide trace, for those that DRAM is too slow for, and beside which little is alive.
    CoresIfAtAll,
    /// Spread over the cores whatever its size, since each works in its own record.
    EachCore,
    Everywhere,
    Dram,
}

/// What a buffer that all traces share is known by.
#[derive(PartialEq, Eq, Hash)]
enum Shared {
    Weight {
        tensor: String,
        cut: Option<Cut>,
        role: Role,
        rows: Range<usize>,
    },
    /// The cache or the recurrent state of an op, and whether that is the drafter's.
    KeptBy(ValueId, bool),
    PageTable,
    Chip,
}

pub(super) struct Buffers {
    pub options: ScheduleOptions,
    all: TiVec<BufferId, Buffer>,
    shared: HashMap<Shared, BufferId>,
    angles: Vec<BufferId>,
}

impl std::ops::Index<BufferId> for Buffers {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.all[id]
    }
}

/// Some rows of a weight of the graph, or all of them.
pub(super) fn weight_part(graph: &Graph, value: ValueId, role: Role, rows: Option<Range<usize>>) -> WeightPart {
    let Type::Matrix { encoding, rows: all, columns } = graph[value].ty else {
        unreachable!("the verifier saw a weight")
    };
    let rows = rows.unwrap_or(0..all);
    let meets_fine =
        |user: ValueId| matches!(graph[graph.operands(user)[0]].ty, Type::Quantised { precision: Precision::Fine, .. });
    let role = if role == Role::Matrix && graph.users(value).any(meets_fine) { Role::Rounded } else { role };
    let layout = Layout::new(encoding, rows.len(), columns, role).expect("fusion admits only registered types");
    let cut = if let Op::Chips(op) = &graph[value].op { Some(op.cut().clone()) } else { None };
    WeightPart { tensor: graph[value].name.clone(), cut, first_row: rows.start, layout }
}

impl Buffers {
    pub fn new(options: &ScheduleOptions) -> Buffers {
        Buffers { options: *options, all: TiVec::new(), shared: HashMap::new(), angles: Vec::new() }
    }

    pub fn finish(self) -> TiVec<BufferId, Buffer> {
        self.all
    }

    pub fn rename(&mut self, buffer: BufferId, name: &str) {
        self.all[buffer].name = name.into();
    }

    fn add(&mut self, name: &str, contents: Contents, memory: Memory, [record_bytes, records]: [u32; 2]) -> BufferId {
        self.all.push_and_get_key(Buffer { name: name.into(), contents, memory, record_bytes, records })
    }

    fn once(&mut self, key: Shared, make: impl FnOnce(&mut Buffers) -> BufferId) -> BufferId {
        let buffer = self.shared.get(&key).copied().unwrap_or_else(|| make(self));
        self.shared.insert(key, buffer);
        buffer
    }

    /// The bytes of a record and the number of records.
    fn size(&self, records: &Records, trace_rows: u32) -> [u32; 2] {
        let bytes = records.bytes.expect("the kernel that a buffer is made for knows its size");
        [bytes, self.options.extent(records, trace_rows).records()]
    }

    /// A buffer that outlives a step, for one of a kernel's operands.
    pub fn lasting(
        &mut self,
        name: &str,
        contents: Contents,
        memory: Memory,
        kernel: &dyn Kernel,
        operand: Name,
    ) -> BufferId {
        self.add(name, contents, memory, self.size(&kernel.operand(operand).records, self.options.most_rows()))
    }

    /// The cache or the state that an op keeps in DRAM.
    pub fn kept(
        &mut self,
        (op, is_drafters): (ValueId, bool),
        name: &str,
        contents: Contents,
        kernel: &dyn Kernel,
        operand: Name,
    ) -> BufferId {
        self.once(Shared::KeptBy(op, is_drafters), |buffers| {
            buffers.lasting(name, contents, Memory::Dram, kernel, operand)
        })
    }

    pub fn activation(&mut self, name: &str, wish: Wish, records: &Records, trace_rows: u32) -> BufferId {
        let size @ [bytes, count] = self.size(records, trace_rows);
        let share = u64::from(count.div_ceil(self.options.cores)) * u64::from(bytes);
        let memory = match wish {
            Wish::Cores if share <= 48 << 10 || trace_rows > MAX_TOKENS => Memory::Cores,
            Wish::CoresIfAtAll if share <= (if trace_rows > MAX_TOKENS { 400 } else { 272 }) << 10 => Memory::Cores,
            Wish::EachCore => Memory::Cores,
            Wish::Everywhere => Memory::Everywhere,
            _ => Memory::Dram,
        };
        self.add(name, Contents::Activation, memory, size)
    }

    /// A part of a weight, with each record of its layout cut into `cuts`.
    pub fn weight(&mut self, part: WeightPart, cuts: usize) -> BufferId {
        let WeightPart { first_row, layout, .. } = part;
        let rows = first_row..first_row + layout.rows;
        let size = [layout.record_bytes() / cuts, layout.records() * cuts].map(|size| size as u32);
        self.once(
            Shared::Weight { tensor: part.tensor.clone(), cut: part.cut.clone(), role: layout.role(), rows },
            |buffers| buffers.add(&part.tensor.clone(), Contents::Weight(part), Memory::Dram, size),
        )
    }

    pub fn angles(&mut self, rope: Rope, divisors: Option<WeightPart>, heads: &dyn Kernel) -> BufferId {
        let contents = Contents::Angles { rope, divisors };
        self.angles.iter().copied().find(|&known| self.all[known].contents == contents).unwrap_or_else(|| {
            let buffer = self.lasting("rope angles", contents, Memory::Dram, heads, ANGLES);
            self.angles.push(buffer);
            buffer
        })
    }

    /// The constant that tells a chip which one it is.
    pub fn chip(&mut self, kernel: &dyn Kernel) -> BufferId {
        self.once(Shared::Chip, |buffers| buffers.lasting("chip", Contents::Chip, Memory::Everywhere, kernel, CHIP))
    }

    pub fn page_table(&mut self) -> BufferId {
        let size = [(4 * self.options.slots * self.options.pages()).next_multiple_of(64), 1];
        self.once(Shared::PageTable, |buffers| buffers.add("page table", Contents::PageTable, Memory::Everywhere, size))
    }
}
