//! One open chip for many engines in turn, since opening a card and raising its clock take a while.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vttc_runtime::chip::{Chip, ChipError, Sensors, Tile, Topology, Wiring};

#[derive(Clone)]
pub struct Shared {
    chip: Arc<Mutex<Box<dyn Chip>>>,
    topology: Topology,
    /// What the latest `advance` returned.
    clocks: Arc<Mutex<u64>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    pub fn new(chip: Box<dyn Chip>) -> Shared {
        Shared { topology: chip.topology().clone(), chip: Arc::new(Mutex::new(chip)), clocks: Arc::default() }
    }

    pub fn clocks(&self) -> u64 {
        *lock(&self.clocks)
    }
}

impl Chip for Shared {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn is_card(&self) -> bool {
        lock(&self.chip).is_card()
    }

    fn is_silicon(&self) -> bool {
        lock(&self.chip).is_silicon()
    }

    fn write(&mut self, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), ChipError> {
        lock(&self.chip).write(tile, address, bytes)
    }

    fn read(&mut self, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), ChipError> {
        lock(&self.chip).read(tile, address, bytes)
    }

    fn host_address(&self) -> u64 {
        lock(&self.chip).host_address()
    }

    fn read_host(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError> {
        lock(&self.chip).read_host(offset, bytes)
    }

    fn write_host(&mut self, offset: usize, bytes: &[u8]) -> Result<(), ChipError> {
        lock(&self.chip).write_host(offset, bytes)
    }

    fn advance(&mut self) -> Result<u64, ChipError> {
        lock(&self.chip).advance().inspect(|&clocks| *lock(&self.clocks) = clocks)
    }

    fn set_busy(&mut self, busy: bool) -> Result<(), ChipError> {
        lock(&self.chip).set_busy(busy)
    }

    fn write_on_exit(&mut self, tile: Tile, address: u64, word: u32) -> Result<(), ChipError> {
        lock(&self.chip).write_on_exit(tile, address, word)
    }

    fn wiring(&self) -> Wiring {
        lock(&self.chip).wiring()
    }

    fn shared_memory(&mut self) -> Result<u64, ChipError> {
        lock(&self.chip).shared_memory()
    }

    fn sensors(&mut self) -> Result<Option<Sensors>, ChipError> {
        lock(&self.chip).sensors()
    }
}
