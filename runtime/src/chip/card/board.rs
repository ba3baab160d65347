//! A card's BARs, reached through windows that the driver hands out and aims.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::driver::Driver;
use super::ioctl::{self, AllocateTlb, ConfigureTlb, Request, SetNocCleanup, SetPowerState};
use super::system::HugePage;
use crate::chip::mapping::Words;
use crate::chip::pci::Board;
use crate::chip::telemetry::{ARC, TABLE_POINTER};
use crate::chip::windows::{Bars, LARGE_WINDOW_BYTES, SMALL_WINDOW_BYTES, Window};
use crate::chip::{ChipError, HOST_MEMORY_BYTES, Tile};

const MOST_LARGE_WINDOWS: usize = 8;
const PAUSE: Duration = Duration::from_micros(20);

struct MappedWindow {
    id: u32,
    words: Box<dyn Words>,
    registers: bool,
}

impl MappedWindow {
    /// Registers are uncached, and memory is write-combined.
    fn allocate(driver: &Driver, size: u64, registers: bool) -> Result<MappedWindow, Errno> {
        let window = driver.call(AllocateTlb { size, ..Default::default() })?;
        let offset = if registers { window.mmap_offset_uc } else { window.mmap_offset_wc };
        Ok(MappedWindow { id: window.id, words: driver.file.map(offset, size as usize, registers)?, registers })
    }

    /// Registers get strict ordering. Memory gets the default, in which writes may pass each other but a read waits for
    /// them all (tt-isa-documentation, `PCIExpressTile/TLBs.md`).
    fn aim(&self, driver: &Driver, tile: Tile, addr: u64) -> Result<(), ChipError> {
        let (x_end, y_end, ordering) = (tile.x.into(), tile.y.into(), self.registers.into());
        driver.demand(ConfigureTlb { id: self.id, addr, x_end, y_end, ordering, ..Default::default() }).map(drop)
    }
}

/// The host memory of cards that were opened together. The first that needs it maps it.
pub(super) type SharedPage = Arc<Mutex<Option<HugePage>>>;

pub(super) struct CardBoard {
    /// By `Window::index`.
    windows: Vec<MappedWindow>,
    /// Stays aimed at the ARC's registers.
    probe: MappedWindow,
    pub(super) driver: Driver,
    mhz: u32,
    /// When the clock took its present rate, and the clocks that had passed by then.
    rate_since: (Instant, u64),
    pub(super) shared: SharedPage,
    /// Where its cores find that, once it is pinned.
    shared_at: Option<u64>,
}

impl CardBoard {
    pub(super) fn new(driver: Driver) -> Result<CardBoard, ChipError> {
        let small = |registers| {
            MappedWindow::allocate(&driver, SMALL_WINDOW_BYTES, registers).map_err(|errno| match errno {
                Errno::NOMEM => driver.refuse("other programs hold all of the card's PCI windows. End them"),
                _ => driver.failed(AllocateTlb::NAME, errno),
            })
        };
        let (probe, windows) = (small(true)?, vec![small(true)?, small(false)?]);
        probe.aim(&driver, ARC, TABLE_POINTER - TABLE_POINTER % SMALL_WINDOW_BYTES)?;
        let board = CardBoard {
            windows,
            probe,
            driver,
            mhz: 0,
            rate_since: (Instant::now(), 0),
            shared: SharedPage::default(),
            shared_at: None,
        };
        board.ensure_alive()?;
        Ok(board)
    }

    /// Takes as many as there are. Many machines give BAR4 too little room for all eight, or for any.
    pub(super) fn with_large_windows(mut self) -> CardBoard {
        let allocate = |_| MappedWindow::allocate(&self.driver, LARGE_WINDOW_BYTES, false).ok();
        self.windows.extend((0..MOST_LARGE_WINDOWS).map_while(allocate));
        self
    }

    /// Fails if the card has stopped answering. Earlier writes have then reached the card, but not yet their tiles.
    fn ensure_alive(&self) -> Result<(), ChipError> {
        fence(Ordering::SeqCst);
        let mut word = [0; 4];
        self.probe.words.load((TABLE_POINTER % SMALL_WINDOW_BYTES) as usize, &mut word);
        fence(Ordering::SeqCst);
        if word == [0xFF; 4] {
            return Err(self.driver.refuse(
                "the card reads all ones: it has hung or dropped off the PCIe bus. Reset it with `tt-smi -r`; \
                 if that fails, power the machine off and on",
            ));
        }
        Ok(())
    }

    fn clocks_at(&self, now: Instant) -> u64 {
        let (since, clocks) = self.rate_since;
        clocks + ((now - since).as_nanos() * u128::from(self.mhz) / 1000) as u64
    }
}

impl Bars for CardBoard {
    fn large_windows(&self) -> usize {
        self.windows.len() - Window::Large(0).index()
    }

    fn aim(&mut self, window: Window, tile: Tile, base: u64) -> Result<(), ChipError> {
        self.windows[window.index()].aim(&self.driver, tile, base)?;
        // The driver's writes to the window's registers are posted too.
        self.ensure_alive()
    }

    fn write(&mut self, window: Window, offset: usize, bytes: &[u8]) -> Result<(), ChipError> {
        self.windows[window.index()].words.write(offset, bytes);
        Ok(())
    }

    /// The NoC keeps order only on one route, so it takes a read of the same tile to show that a write has landed.
    fn await_writes(&mut self, window: Window, offset: usize) -> Result<(), ChipError> {
        fence(Ordering::SeqCst);
        self.read(window, offset, &mut [0; 4])
    }

    fn read(&mut self, window: Window, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.windows[window.index()].words.read(offset, bytes);
        // Ones may be data, or the sign of a card that is gone.
        if bytes.last() == Some(&0xFF) { self.ensure_alive() } else { Ok(()) }
    }
}

impl Board for CardBoard {
    const IS_CARD: bool = true;

    fn advance(&mut self) -> Result<u64, ChipError> {
        std::thread::sleep(PAUSE);
        self.ensure_alive()?;
        Ok(self.clocks_at(Instant::now()))
    }

    /// Parking lowers only the clock: nothing promises that DRAM keeps its contents with the PHY off, or that a core
    /// answers with its clock gated.
    fn request_power(&mut self, busy: bool) -> Result<bool, ChipError> {
        let awake = ioctl::POWER_DRAM_PHY | ioctl::POWER_TENSIX | ioctl::POWER_L2CPU;
        let request = SetPowerState {
            argsz: size_of::<SetPowerState>() as u32,
            validity: ioctl::POWER_VALIDITY,
            power_flags: if busy { awake | ioctl::POWER_TOP_CLOCK } else { awake },
            ..Default::default()
        };
        match self.driver.call(request) {
            Ok(_) => Ok(true),
            Err(Errno::INVAL) => self.ensure_alive().and(Err(self.driver.refuse(
                "the card's firmware did not accept a power setting. Reset the card with `tt-smi -r`; \
                 if that does not help, update its firmware with tt-flash",
            ))),
            Err(errno) => Err(self.driver.failed(SetPowerState::NAME, errno)),
        }
    }

    fn note_clock(&mut self, mhz: u32) {
        let now = Instant::now();
        (self.rate_since, self.mhz) = ((now, self.clocks_at(now)), mhz);
    }

    fn shared_memory(&mut self) -> Result<u64, ChipError> {
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let page = shared.take().map_or_else(|| self.driver.file.map_huge_page(), Ok);
        let page = shared.insert(page.map_err(|errno| self.driver.failed("to map host memory", errno))?);
        page.words.write(page.offset, &vec![0; HOST_MEMORY_BYTES]);
        fence(Ordering::SeqCst);
        let address = self.shared_at.map_or_else(|| self.driver.pin_shared(page), Ok)?;
        Ok(*self.shared_at.insert(address))
    }

    /// The driver keeps one such write, so a later call replaces an earlier one.
    fn write_on_exit(&mut self, Tile { x, y }: Tile, addr: u64, word: u32) -> Result<(), ChipError> {
        let argsz = size_of::<SetNocCleanup>() as u32;
        self.driver.demand(SetNocCleanup { argsz, enabled: 1, x, y, addr, data: word.into(), ..Default::default() })?;
        Ok(())
    }
}
