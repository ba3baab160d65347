//! Everything that a plan says about memory and work.

mod buffers;
mod commands;
mod streams;
mod traces;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::buffers::{Buffer, BufferId, Home, Kind, Lifetime, Place, Word};
pub use self::commands::{Access, Addend, Command, Extent, Mode, Product, ProductOperands, WideProduct, Work};
pub use self::streams::{Segment, Stream};
pub use self::traces::{Members, Phase, RowSet, RowSetId, Trace};
use crate::lane::Program;
use crate::{Target, mailbox};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub target: Target,
    /// Positions in each slot.
    pub context: u32,
    /// Sequences that can run at once.
    pub slots: u32,
    pub vocabulary_size: u32,
    /// The pages of the KV cache, which all slots share. Format 1 has no pool: each slot has pages of its own.
    pub pool_pages: Option<u32>,
    /// How many versions of the state there are for all slots together, or 0 if there is no state.
    pub state_versions: u32,
    /// The most tokens that a round guesses, or 0.
    pub drafts: u32,
    /// Whether the machine code relies on the minus-zero codes of BFP4 and BFP2.
    pub minus_zero: bool,
    /// All that follows holds for each of them; see [`crate::exchange`].
    pub chips: u32,
    /// One for each core.
    pub streams: Vec<Stream>,
    pub buffers: Vec<Buffer>,
    pub row_sets: Vec<RowSet>,
    pub programs: Vec<Program>,
    /// Trace 0 is the scheduler. It runs before each step and picks one of the others.
    pub traces: Vec<Trace>,
    /// The buffers that the host reads or writes, by the names in [`mailbox::port`].
    pub ports: BTreeMap<String, BufferId>,
    pub image: Image,
}

impl Manifest {
    /// Of each chip.
    pub fn cores(&self) -> u32 {
        self.streams.len() as u32
    }

    /// The core that gathers, broadcasts and schedules.
    pub fn leader(&self) -> u32 {
        self.cores() - 1
    }

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0 as usize]
    }

    pub fn row_set(&self, id: RowSetId) -> &RowSet {
        &self.row_sets[id.0 as usize]
    }

    /// The commands of all traces, in the order in which the machine code numbers them.
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.traces.iter().flat_map(Trace::commands)
    }

    /// How many commands come before a step: the scheduler, and with several chips the exchange of its step.
    pub fn scheduling_commands(&self) -> usize {
        self.traces.first().map_or(0, |trace| trace.commands().count())
    }

    /// Of any step.
    pub fn most_rows(&self) -> u32 {
        self.traces.iter().map(|trace| trace.rows).max().unwrap_or(0)
    }

    /// Whether slots carry recurrent state or windows, which cannot be rewound to an earlier position.
    pub fn is_recurrent(&self) -> bool {
        self.state_versions > 0
    }

    pub fn page_positions(&self) -> u32 {
        if self.pool_pages.is_some() { mailbox::PAGE_POSITIONS } else { crate::v1::PAGE_POSITIONS }
    }

    /// The entries that each slot has in the page table.
    pub fn pages_per_slot(&self) -> u32 {
        self.context.div_ceil(self.page_positions())
    }

    /// The pages of the KV cache.
    pub fn pages(&self) -> u32 {
        self.pool_pages.unwrap_or(self.slots.saturating_mul(self.pages_per_slot()))
    }
}

/// The parts of each core's L1 that are not buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// Where the code section goes.
    pub base: u32,
    pub compute_entry: u32,
    pub streamer_entry: u32,
    /// Where TRISC1 starts, if any product needs it.
    pub scaler_entry: Option<u32>,
    /// Likewise TRISC2.
    pub packer_entry: Option<u32>,
    /// The most that any command has of scratch memory, which starts at [`crate::abi::SCRATCH`].
    pub scratch_end: u32,
    /// Where the weight ring of every trace ends.
    pub ring_end: u32,
    /// Where the code counts the barriers released: [`crate::abi::RELEASED`], or [`crate::v1::RELEASED`].
    pub released: u32,
    /// Without these, all of the code section lies in L1.
    pub overlays: Option<Overlays>,
}

impl Image {
    /// What the code takes of L1, given the length of its section.
    pub fn l1_bytes(&self, section_bytes: usize) -> u64 {
        self.overlays.map_or(section_bytes as u64, |it| u64::from(it.resident_bytes) + u64::from(it.window_bytes))
    }
}

/// The code section lies in DRAM, and the machine code copies parts of it into a window in L1 as it needs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overlays {
    pub bank: u32,
    pub offset: u64,
    /// The start of the section, which stays in L1. The window follows it.
    pub resident_bytes: u32,
    pub window_bytes: u32,
}
