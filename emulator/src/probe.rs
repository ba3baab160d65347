//! What a benchmark can see of a run.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vttc_runtime::chip::Tile;

use crate::RiscV;

/// One store of TRISC0 to the watched word. The three totals run from TRISC0's start, and add up to the time since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub tile: Tile,
    pub clock: u64,
    pub value: u32,
    pub computing: u64,
    /// Polling a word that the tile's NCRISC writes, or a counter of NoC 0.
    pub waiting_on_dram: u64,
    pub waiting_on_others: u64,
}

/// The instructions that one RISC-V has executed. A wait counts as a turn or two of its loop, however long it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Executed {
    pub tile: Tile,
    pub riscv: RiscV,
    pub instructions: u64,
}

#[derive(Default)]
pub(crate) struct Readings {
    pub records: Vec<Record>,
    pub executed: Vec<Executed>,
}

/// A handle that still works once the emulator is boxed. Each `advance` brings it up to date.
#[derive(Clone, Default)]
pub struct Probe(Arc<Mutex<Readings>>);

impl Probe {
    /// Hands over the records made since the last call. Those of one tile are in order.
    pub fn take_records(&self) -> Vec<Record> {
        std::mem::take(&mut self.readings().records)
    }

    /// One entry for each RISC-V that has run.
    pub fn executed(&self) -> Vec<Executed> {
        self.readings().executed.clone()
    }

    pub(crate) fn readings(&self) -> MutexGuard<'_, Readings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
