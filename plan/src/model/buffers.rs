//! Buffers, and where their records lie.

use serde::{Deserialize, Serialize};

use super::Manifest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BufferId(pub u32);

/// An array of equal records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    pub name: String,
    pub kind: Kind,
    pub home: Home,
    /// The address of the first record in each bank or core.
    pub offset: u64,
    pub record_bytes: u32,
    pub records: u32,
    /// Where its records lie in the data section, in order, if it is a constant.
    pub data: Option<u64>,
    /// Each chip has contents of its own, which lie there one after the other.
    pub is_cut: bool,
    /// When it is in use. Others may take its place at other times.
    pub lifetime: Option<Lifetime>,
}

impl Buffer {
    pub fn starts_as_zeros(&self) -> bool {
        matches!(self.kind, Kind::Control | Kind::PageTable)
    }

    /// Where a chip's records lie in the data section, if it is a constant.
    pub fn data_of(&self, chip: u32) -> Option<u64> {
        Some(self.data?.saturating_add(self.bytes().saturating_mul(if self.is_cut { chip.into() } else { 0 })))
    }

    /// On each chip.
    pub fn bytes(&self) -> u64 {
        u64::from(self.record_bytes) * u64::from(self.records)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Weight,
    /// A constant that the compiler made, such as the RoPE angles.
    Table,
    KvCache,
    /// Which page of the KV cache holds each of a slot's positions. It starts as zeros, and the host fills it in.
    PageTable,
    /// Recurrent state, or the cache of a layer with a window, in [`Manifest::state_versions`].
    State,
    /// Each slot's tokens.
    History,
    Activation,
    /// Requests, results and the scheduler's state, all zero after loading.
    Control,
}

/// Inclusive indices of [`super::Trace::commands`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifetime {
    pub trace: u32,
    pub first: u32,
    pub last: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Home {
    /// Records are dealt out to the DRAM banks in turn.
    Banks,
    /// Records are dealt out to the cores' L1 in turn.
    Cores,
    /// A copy in each core's L1. Writes go to the leader, which broadcasts them at the barrier.
    Everywhere,
    /// The leader's L1 alone.
    Leader,
    /// Host memory.
    Host,
    /// Records are dealt out to the streams of as many cores as there are `offsets`, from `first_core` on.
    Streams { first_core: u32, offsets: Vec<u64> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Bank(u32),
    Core(u32),
    AllCores,
    Host,
}

/// A word of a buffer that every core has a copy of. Data there steers the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Word {
    pub buffer: BufferId,
    /// In bytes, within the first record.
    pub offset: u32,
}

impl Manifest {
    /// How many banks or cores a buffer's records are dealt out to.
    pub fn spread(&self, home: &Home) -> u32 {
        match home {
            Home::Banks => self.target.banks(),
            Home::Cores => self.cores(),
            Home::Streams { offsets, .. } => offsets.len() as u32,
            Home::Everywhere | Home::Leader | Home::Host => 1,
        }
    }

    /// Where on each chip a record starts.
    pub fn locate(&self, buffer: &Buffer, record: u32) -> (Place, u64) {
        let spread = self.spread(&buffer.home);
        let turn = record % spread;
        let within = u64::from(record / spread) * u64::from(buffer.record_bytes);
        let (place, start) = match &buffer.home {
            Home::Banks => (Place::Bank(turn), buffer.offset),
            Home::Cores => (Place::Core(turn), buffer.offset),
            Home::Everywhere => (Place::AllCores, buffer.offset),
            Home::Leader => (Place::Core(self.leader()), buffer.offset),
            Home::Host => (Place::Host, buffer.offset),
            Home::Streams { first_core, offsets } => {
                let core = ((first_core + turn) % self.cores()) as usize;
                (Place::Bank(self.streams[core].bank), offsets[turn as usize])
            }
        };
        (place, start.saturating_add(within))
    }

    /// The contiguous ranges that a buffer fills, as place, address and bytes.
    pub fn ranges<'a>(&'a self, buffer: &'a Buffer) -> impl Iterator<Item = (Place, u64, u64)> + 'a {
        let spread = self.spread(&buffer.home);
        (0..spread.min(buffer.records)).map(move |turn| {
            let (place, address) = self.locate(buffer, turn);
            (place, address, u64::from((buffer.records - turn).div_ceil(spread)) * u64::from(buffer.record_bytes))
        })
    }
}
