//! The PCI windows through which the host sees a chip's tiles.

use vttc_isa::tile::SOFT_RESET;

use super::{ChipError, Tile};

pub(super) const SMALL_WINDOW_BYTES: u64 = 2 << 20;
pub(super) const LARGE_WINDOW_BYTES: u64 = 4 << 30;

/// A stretch of a BAR that shows an aligned range of one tile, over NoC 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Window {
    /// Small, and accessed a word at a time in strict order.
    Registers,
    /// Small, for L1 and for DRAM where there is no large window.
    Memory,
    /// For DRAM.
    Large(usize),
}

impl Window {
    pub(super) fn index(self) -> usize {
        match self {
            Window::Registers => 0,
            Window::Memory => 1,
            Window::Large(number) => 2 + number,
        }
    }

    fn bytes(self) -> u64 {
        if matches!(self, Window::Large(_)) { LARGE_WINDOW_BYTES } else { SMALL_WINDOW_BYTES }
    }
}

/// Access to a chip's BARs. Accesses stay inside their window, and take effect in the order of the calls.
pub(super) trait Bars: Send {
    fn large_windows(&self) -> usize;

    /// Makes a window show `tile` from `base`, a multiple of the window's size.
    fn aim(&mut self, window: Window, tile: Tile, base: u64) -> Result<(), ChipError>;

    fn write(&mut self, window: Window, offset: usize, bytes: &[u8]) -> Result<(), ChipError>;

    fn read(&mut self, window: Window, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError>;

    /// Returns once the writes through a window have landed. The word at `offset` can be read.
    fn await_writes(&mut self, _window: Window, _offset: usize) -> Result<(), ChipError> {
        Ok(())
    }
}

/// The word at an address. ttsim cannot read all of a core's control registers, so one stands for its whole page.
fn readable_near(address: u64) -> u64 {
    if address >> 12 == u64::from(SOFT_RESET) >> 12 { SOFT_RESET.into() } else { address & !3 }
}

/// Cuts accesses at the ends of windows, and aims a window only when its target changes.
pub(super) struct Windows<B> {
    pub(super) bars: B,
    aims: Vec<Option<(Tile, u64)>>,
}

impl<B: Bars> Windows<B> {
    pub(super) fn new(bars: B) -> Windows<B> {
        Windows { aims: vec![None; Window::Large(bars.large_windows()).index()], bars }
    }

    pub(super) fn for_bank(&self, bank: usize) -> Window {
        bank.checked_rem(self.bars.large_windows()).map_or(Window::Memory, Window::Large)
    }

    pub(super) fn write(&mut self, window: Window, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), ChipError> {
        let mut done = 0;
        while done < bytes.len() {
            let (offset, length) = self.reach(window, tile, address + done as u64, bytes.len() - done)?;
            self.bars.write(window, offset, &bytes[done..][..length])?;
            let last = address + (done + length - 1) as u64;
            self.bars.await_writes(window, (readable_near(last) % window.bytes()) as usize)?;
            done += length;
        }
        Ok(())
    }

    pub(super) fn read(&mut self, window: Window, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), ChipError> {
        let mut done = 0;
        while done < bytes.len() {
            let (offset, length) = self.reach(window, tile, address + done as u64, bytes.len() - done)?;
            self.bars.read(window, offset, &mut bytes[done..][..length])?;
            done += length;
        }
        Ok(())
    }

    pub(super) fn read_register(&mut self, tile: Tile, address: u64) -> Result<u32, ChipError> {
        let mut word = [0; 4];
        self.read(Window::Registers, tile, address, &mut word)?;
        Ok(u32::from_le_bytes(word))
    }

    /// Brings an address into view. Returns its offset in the window, and how many of `wanted` bytes one access takes.
    fn reach(&mut self, window: Window, tile: Tile, address: u64, wanted: usize) -> Result<(usize, usize), ChipError> {
        let offset = address % window.bytes();
        let aim = &mut self.aims[window.index()];
        if *aim != Some((tile, address - offset)) {
            *aim = None;
            self.bars.aim(window, tile, address - offset)?;
            *aim = Some((tile, address - offset));
        }
        let room = if window == Window::Registers { 4 } else { window.bytes() - offset };
        Ok((offset as usize, wanted.min(room as usize)))
    }
}
