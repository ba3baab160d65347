//! A model of the chip that poses as a card.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use vttc_emulator::{Emulator, Options};
use vttc_plan::CheckedPlan;
use vttc_runtime::chip::{Chip, ChipError, Tile, Topology, Wiring};
use vttc_runtime::{Device, Engine, Error};

pub const SOFT_RESET: u64 = 0xFFB1_21B0;
pub const ALL_HELD: [u8; 4] = 0x4_7800u32.to_le_bytes();
const ETHERNET_ROW: u8 = 25;

type Spoiler = Box<dyn FnMut(Tile, u64, &mut [u8]) + Send>;
type Meddler<C> = Box<dyn FnMut(&mut C) + Send>;

/// It may claim another shape, spoil what is written or change by itself, and it hangs in silence.
pub struct OddCard<C: Chip + ?Sized = Emulator> {
    /// It outlives an engine, as a card outlives a process.
    chip: Arc<Mutex<Box<C>>>,
    pub topology: Topology,
    /// Whether the runtime is to take it for a card. ttsim refuses what a card is washed with.
    pub is_card: bool,
    spoil: Spoiler,
    meddle: Meddler<C>,
    /// Clocks that pass at each call besides the chip's own, and those so far with the time spent in hangs.
    pub haste: u64,
    extra_clocks: u64,
    clocks: u64,
}

impl OddCard {
    pub fn new(columns: usize, banks: usize) -> OddCard {
        let emulator = Emulator::new(Options { banks, ..Options::default() });
        OddCard { topology: Topology::new(columns, banks), ..OddCard::around(Box::new(emulator)) }
    }

    pub fn hostile(seed: u64) -> OddCard {
        OddCard::around(Box::new(Emulator::new(Options { hostile_seed: Some(seed), ..Options::default() })))
    }

    pub fn spoiling(spoil: impl FnMut(Tile, u64, &mut [u8]) + Send + 'static) -> OddCard {
        OddCard { spoil: Box::new(spoil), ..OddCard::new(12, 8) }
    }
}

impl<C: Chip + ?Sized> OddCard<C> {
    pub fn around(chip: Box<C>) -> OddCard<C> {
        OddCard::on(Arc::new(Mutex::new(chip)))
    }

    fn on(chip: Arc<Mutex<Box<C>>>) -> OddCard<C> {
        let (spoil, meddle): (Spoiler, Meddler<C>) = (Box::new(|_, _, _| {}), Box::new(|_| {}));
        OddCard {
            chip,
            topology: Topology::new(12, 8),
            is_card: true,
            spoil,
            meddle,
            haste: 0,
            extra_clocks: 0,
            clocks: 0,
        }
    }

    /// The same card, as another process finds it.
    pub fn reopened(&self) -> OddCard<C> {
        OddCard::on(self.chip.clone())
    }

    /// `meddle` gets the chip each time before it runs on.
    pub fn meddling(self, meddle: impl FnMut(&mut C) + Send + 'static) -> OddCard<C> {
        OddCard { meddle: Box::new(meddle), ..self }
    }

    pub fn inner(&self) -> MutexGuard<'_, Box<C>> {
        self.chip.lock().unwrap()
    }
}

impl<C: Chip + ?Sized> Chip for OddCard<C> {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn is_card(&self) -> bool {
        self.is_card
    }

    fn write(&mut self, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), ChipError> {
        let is_bank = self.topology.banks.iter().any(|bank| bank.noc0 == tile);
        assert!(is_bank || tile.y == ETHERNET_ROW || self.topology.columns.contains(&tile.x), "{tile:?} is fused off");
        let mut bytes = bytes.to_vec();
        (self.spoil)(tile, address, &mut bytes);
        self.inner().write(tile, address, &bytes)
    }

    fn read(&mut self, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.inner().read(tile, address, bytes)
    }

    fn host_address(&self) -> u64 {
        self.inner().host_address()
    }

    fn read_host(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.inner().read_host(offset, bytes)
    }

    fn write_host(&mut self, offset: usize, bytes: &[u8]) -> Result<(), ChipError> {
        self.inner().write_host(offset, bytes)
    }

    fn advance(&mut self) -> Result<u64, ChipError> {
        let mut chip = self.chip.lock().unwrap();
        (self.meddle)(&mut chip);
        match chip.advance() {
            Err(ChipError::Fault { what, .. }) if what.starts_with("deadlock") => {
                std::thread::sleep(Duration::from_millis(10));
                self.extra_clocks += 13_500_000;
            }
            other => self.clocks = other?,
        }
        self.extra_clocks += self.haste;
        Ok(self.clocks + self.extra_clocks)
    }

    fn set_busy(&mut self, busy: bool) -> Result<(), ChipError> {
        self.inner().set_busy(busy)
    }

    fn wiring(&self) -> Wiring {
        self.inner().wiring()
    }

    fn shared_memory(&mut self) -> Result<u64, ChipError> {
        self.inner().shared_memory()
    }
}

pub fn load(plan: &Arc<CheckedPlan>, chip: impl Chip + 'static) -> Result<Engine, Error> {
    Engine::load(plan.clone(), Device::Chip(Box::new(chip)), &mut |_| Ok(()))
}
