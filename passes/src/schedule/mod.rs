//! The schedule: which kernels run in which order, on which buffers. It says nothing of cores or addresses; those are in
//! the tables that [`crate::shard`] and [`crate::place`] return.
//!
//! A step runs one *trace*. A trace is a list of *phases*, a phase a list of *stages*, and a stage some *commands* that
//! do not depend on each other. All cores meet at a barrier after each stage.

mod ids;
mod prompt;
mod text;
mod verify;

use std::ops::Range;
use std::sync::Arc;

use typed_index_collections::TiVec;
use vttc_ir::{Cut, Rope, ValueId};
use vttc_kernels::layout::Layout;
use vttc_kernels::{CacheLayout, Items, Kernel, Name, Operand, Records, Route, RowSet, Rows};
use vttc_plan::Target;
use vttc_plan::activations::{MAX_TOKENS, PANEL};

pub use self::ids::{BankId, BufferId, CommandId, CoreId, DramAddr, HostAddr, L1Addr, PhaseId, RoutineId, TraceId};
pub use self::text::Text;
pub use self::verify::{Violations, verify};

const MOST_SAMPLES_WITH_DRAFTS: u32 = 32;

#[derive(Clone, Copy, Debug)]
pub struct ScheduleOptions {
    pub target: Target,
    /// With several, the schedule is that of each, and its module must have been [split](crate::split).
    pub chips: u32,
    pub cores: u32,
    pub context: u32,
    pub slots: u32,
    pub pool: Pool,
    /// The most of a round. They come from the module's drafter, or by lookup if it has none.
    pub drafts: u32,
    /// The most rows of the trace for short prompts and batches.
    pub rows: u32,
    /// The panels of the trace for long prompts, or 0 if there is to be none.
    pub panels: u32,
    /// Do without the minus-zero codes.
    pub safe_codes: bool,
    /// Hold the widest quantised activations of a single row as those of eight rows are held. That takes about half the
    /// L1, and more time.
    pub packs_wide_rows: bool,
}

/// The size of the KV cache that all slots share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pool {
    /// A context for each slot.
    #[default]
    Whole,
    OneContext,
    /// It is rounded up to whole pages.
    Positions(u32),
}

#[derive(Clone, Debug)]
pub struct Schedule {
    pub options: ScheduleOptions,
    pub buffers: TiVec<BufferId, Buffer>,
    pub commands: TiVec<CommandId, Command>,
    pub phases: TiVec<PhaseId, Phase>,
    /// The scheduler's comes first. Then come the model's, from the fewest rows to the most, and the drafter's likewise.
    pub traces: TiVec<TraceId, Trace>,
    pub ports: Ports,
}

/// An array of equal records.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// For people. Nothing finds a buffer by it.
    pub name: String,
    pub contents: Contents,
    pub memory: Memory,
    pub record_bytes: u32,
    pub records: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Contents {
    Weight(WeightPart),
    /// RoPE's cosines and sines for each position.
    Angles {
        rope: Rope,
        divisors: Option<WeightPart>,
    },
    /// Each chip's place in the ring.
    Chip,
    /// The host fills it in.
    PageTable,
    KvCache,
    /// Recurrent state, in [`ScheduleOptions::versions`].
    State,
    /// The cache of layers that see only the last so many positions: a ring for each version.
    Window(u32),
    /// Each slot's tokens.
    History,
    /// A value that one trace writes and reads within a step.
    Activation,
    /// Requests, events and the scheduler's own state.
    Control,
}

/// A tensor of the model, or `layout.rows` of its rows.
#[derive(Clone, Debug, PartialEq)]
pub struct WeightPart {
    /// Its name in the model file.
    pub tensor: String,
    /// The rows are then those of each chip's share.
    pub cut: Option<Cut>,
    pub first_row: usize,
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The records are spread over the banks, or over the cores' streams if a product takes them.
    Dram,
    /// The records are spread over the cores' L1.
    Cores,
    /// Every core has a copy. Writes go to the leader, which broadcasts them at the barrier.
    Everywhere,
    /// The L1 of the leader, which is the last core.
    Leader,
    Host,
}

/// The buffers through which the host and the scheduler talk.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    pub step: BufferId,
    pub requests: BufferId,
    pub events: BufferId,
    pub history: BufferId,
    pub lookup: Option<BufferId>,
    pub steering: BufferId,
}

#[derive(Clone, Debug)]
pub struct Trace {
    pub name: &'static str,
    /// The most that a step has.
    pub rows: u32,
    pub is_drafters: bool,
    pub phases: Vec<PhaseId>,
}

#[derive(Clone, Debug)]
pub struct Phase {
    pub name: &'static str,
    /// It is skipped if this set is empty.
    pub needs: Option<RowSet>,
    pub stages: Vec<Stage>,
}

pub type Stage = Vec<CommandId>;

#[derive(Clone, Debug)]
pub struct Command {
    pub name: String,
    pub kernel: Arc<dyn Kernel>,
    /// One for each operand that the kernel declares, in that order.
    pub accesses: Vec<Access>,
    /// The graph's value that is whole in its result once it has run.
    pub completes: Option<ValueId>,
}

#[derive(Clone, Debug)]
pub struct Access {
    pub operand: Operand,
    pub buffer: BufferId,
    pub extent: Extent,
}

/// The records that a command may touch: the same ones in each of a buffer's first `rows` rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub rows: u32,
    pub per_row: u32,
    pub touched: Range<u32>,
}

impl ScheduleOptions {
    /// Of any step.
    pub fn most_rows(&self) -> u32 {
        self.rows.max(self.panels * PANEL)
    }

    /// The pages of one context.
    pub fn pages(&self) -> u32 {
        self.context.div_ceil(CacheLayout::PAGE as u32)
    }

    /// Of the state, for all slots together: one in use and a checkpoint for each.
    pub fn versions(&self) -> u32 {
        2 * self.slots
    }

    pub fn pool_pages(&self) -> u32 {
        match self.pool {
            Pool::Whole => self.slots * self.pages(),
            Pool::OneContext => self.pages(),
            Pool::Positions(positions) => positions.div_ceil(CacheLayout::PAGE as u32),
        }
    }

    /// The most rows of one sequence in a round. With recurrent state, it also feeds the drafts that the last round kept.
    pub fn round_rows(&self, is_recurrent: bool) -> u32 {
        1 + self.drafts * (1 + u32::from(is_recurrent))
    }

    /// The most rows that want logits, in a trace of so many rows. Drafts do not pay in a step that has more than a few.
    pub fn samples(&self, trace_rows: u32) -> u32 {
        (self.slots * (1 + self.drafts)).min(MOST_SAMPLES_WITH_DRAFTS).max(self.slots).min(trace_rows.min(self.rows))
    }

    /// What a kernel's declaration comes to in a trace of so many rows.
    pub fn extent(&self, records: &Records, trace_rows: u32) -> Extent {
        let rows = match records.rows {
            Rows::Fixed(rows) => rows,
            Rows::Of(RowSet::All) => trace_rows,
            Rows::Of(RowSet::Sampled) => self.samples(trace_rows),
            Rows::Positions => self.context,
            Rows::Pages => self.pool_pages(),
            Rows::Versions => self.versions(),
        };
        Extent { rows, per_row: records.per_row, touched: records.touched.clone() }
    }
}

impl Schedule {
    pub fn model_traces(&self) -> impl DoubleEndedIterator<Item = TraceId> {
        (1..self.traces.len()).map(TraceId::from).filter(|&trace| !self.traces[trace].is_drafters)
    }

    pub fn drafter_traces(&self) -> impl DoubleEndedIterator<Item = TraceId> {
        self.traces.keys().filter(|&trace| self.traces[trace].is_drafters)
    }

    /// The trace of one row.
    pub fn decode(&self) -> TraceId {
        self.model_traces().next().expect("a schedule has a model")
    }

    pub fn widest(&self) -> TraceId {
        self.model_traces().next_back().expect("a schedule has a model")
    }

    pub fn stages(&self, trace: TraceId) -> impl Iterator<Item = &Stage> {
        self.traces[trace].phases.iter().flat_map(|&phase| &self.phases[phase].stages)
    }

    pub fn commands_of(&self, trace: TraceId) -> impl Iterator<Item = CommandId> {
        self.stages(trace).flatten().copied()
    }

    /// What a buffer takes of the plan's file.
    pub fn stored_bytes(&self, buffer: &Buffer) -> u64 {
        buffer.bytes() * u64::from(if buffer.is_cut() { self.options.chips } else { buffer.is_constant().into() })
    }

    pub fn has_state(&self) -> bool {
        self.buffers.iter().any(|buffer| matches!(buffer.contents, Contents::State | Contents::Window(_)))
    }

    /// What a command writes for every core to have, if anything.
    pub fn broadcast(&self, command: &Command) -> Option<BufferId> {
        command.written().find(|&buffer| self.buffers[buffer].memory == Memory::Everywhere)
    }
}

impl Buffer {
    pub fn bytes(&self) -> u64 {
        u64::from(self.record_bytes) * u64::from(self.records)
    }

    /// What it takes of each of so many cores or banks.
    pub fn share(&self, spread: u32) -> u64 {
        u64::from(self.records.div_ceil(spread)) * u64::from(self.record_bytes)
    }

    /// Whether the plan's file holds its contents.
    pub fn is_constant(&self) -> bool {
        matches!(self.contents, Contents::Weight(_) | Contents::Angles { .. } | Contents::Chip)
    }

    /// Whether it is a constant of which each chip has its own.
    pub fn is_cut(&self) -> bool {
        matches!(self.contents, Contents::Weight(WeightPart { cut: Some(_), .. }) | Contents::Chip)
    }
}

impl Trace {
    /// Its body's products then read their weights by address, and take nothing from the rings.
    pub fn is_wide(&self) -> bool {
        self.rows > MAX_TOKENS
    }
}

impl Phase {
    pub fn commands(&self) -> impl Iterator<Item = CommandId> {
        self.stages.iter().flatten().copied()
    }
}

impl Command {
    pub fn items(&self) -> Items {
        self.kernel.items()
    }

    pub fn buffer(&self, operand: Name) -> Option<BufferId> {
        self.accesses.iter().find(|access| access.operand.name == operand).map(|access| access.buffer)
    }

    /// The weights that it takes from the rings.
    pub fn streamed(&self) -> Option<BufferId> {
        self.accesses.iter().find(|access| access.operand.route == Route::Ring).map(|access| access.buffer)
    }

    pub fn written(&self) -> impl Iterator<Item = BufferId> {
        self.accesses.iter().filter(|access| access.operand.writes()).map(|access| access.buffer)
    }
}

impl Access {
    /// Whether the order of the two matters.
    pub fn conflicts_with(&self, other: &Access) -> bool {
        self.buffer == other.buffer
            && (self.operand.writes() || other.operand.writes())
            && self.extent.may_overlap(&other.extent)
    }
}

impl Extent {
    /// The records of a buffer that has just these rows.
    pub fn records(&self) -> u32 {
        self.rows.saturating_mul(self.per_row)
    }

    fn may_overlap(&self, other: &Extent) -> bool {
        self.per_row != other.per_row
            || self.touched.start < other.touched.end && other.touched.start < self.touched.end
    }
}
