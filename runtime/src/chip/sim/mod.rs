//! ttsim, Tenstorrent's simulator, driven through its PCI interface as the driver drives a card.

mod child;
mod process;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::pci::{Board, HostMemory, PciChip};
use super::telemetry::Telemetry;
use super::windows::{Bars, LARGE_WINDOW_BYTES, SMALL_WINDOW_BYTES, Window, Windows};
use super::{Chip, ChipError, HOST_MEMORY_BYTES, Tile, Topology};
use child::COMMON_MEMORY;
use process::Simulator;

/// Those of each further chip lie this much higher.
const CHIP_STRIDE: u64 = 1 << 36;
const BAR0: u64 = 0x1_0000_0000;
const BAR2: u64 = 0x1_2000_0000;
const BAR4: u64 = 0x8_0000_0000;
/// Three words for each window: the small ones, then the large ones.
const WINDOW_REGISTERS: u64 = BAR0 + 0x1FC0_0000;
const SMALL_WINDOWS: usize = 202;
const LARGE_WINDOWS: usize = 8;
/// The first region of the unit that translates the addresses with which cores reach the host.
const IATU: u64 = BAR2 + 0x1000;
/// Addresses of the PCIe tile from here on go through that unit.
const THROUGH_IATU: u64 = 4 << 58;
/// Where in that range tt-kmd puts a card's host memory: at the very top.
const HOST_BASE: u64 = (1 << 58) - HOST_MEMORY_BYTES as u64;
const SHARED_BASE: u64 = HOST_BASE - HOST_MEMORY_BYTES as u64;

/// ttsim has 14 columns and no telemetry for them. The cards that are sold have 12.
const COLUMNS: usize = 12;
const CLOCKS_PER_ADVANCE: u32 = 400;

fn library_name(chips: usize) -> String {
    if chips == 1 { "libttsim_bh.so".into() } else { format!("libttsim_bh_x{chips}.so") }
}

fn wanted_path(chips: usize) -> Option<PathBuf> {
    let chosen = std::env::var_os("VTTC_SIM").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(std::env::home_dir()?.join(".cache/vttc").join(library_name(chips))))
}

/// ttsim's library, if there is a file at `$VTTC_SIM` or, without that variable, at `~/.cache/vttc/libttsim_bh.so`.
pub fn simulator_path() -> Option<PathBuf> {
    wanted_path(1).filter(|path| path.is_file())
}

/// Starts a simulated chip of 120 cores and `banks` DRAM banks, in a process of its own.
pub fn open_simulator(banks: usize) -> Result<Box<dyn Chip>, ChipError> {
    Ok(open_simulators(1, banks)?.remove(0))
}

/// Starts so many in one process, from `$VTTC_SIM` or else from `libttsim_bh_x2.so` or `libttsim_bh_x4.so` in `~/.cache/vttc`.
pub fn open_simulators(chips: usize, banks: usize) -> Result<Vec<Box<dyn Chip>>, ChipError> {
    open_library(&wanted_path(chips).unwrap_or_else(|| library_name(chips).into()), chips, banks)
}

fn open_library(path: &Path, chips: usize, banks: usize) -> Result<Vec<Box<dyn Chip>>, ChipError> {
    if !(1..=8).contains(&banks) {
        return Err(ChipError::Unavailable(format!("the simulator has 1 to 8 DRAM banks, not {banks}")));
    }
    if !(1..=COMMON_MEMORY / HOST_MEMORY_BYTES).contains(&chips) {
        return Err(ChipError::Unavailable(format!("the simulator has 1 to 4 chips, not {chips}")));
    }
    let (simulator, hosts) = Simulator::start(path, chips)?;
    let process = Arc::new(Mutex::new(Process { simulator, clocks: 0 }));
    let start = |(chip, host)| {
        let board = SimulatedBoard { process: process.clone(), chip, aimed_at: [None; 2 + LARGE_WINDOWS] };
        board.expose(0, HOST_BASE, chip * HOST_MEMORY_BYTES as u64)?;
        let mut windows = Windows::new(board);
        let telemetry = Telemetry::find(&mut windows)?;
        let host = HostMemory { words: Box::new(host), noc_address: THROUGH_IATU + HOST_BASE };
        PciChip::start(windows, telemetry, Topology::new(COLUMNS, banks), host)
    };
    (0..).zip(hosts).map(start).collect()
}

/// The error for a library that is absent or is not ttsim for so many Blackholes.
fn unusable(path: &Path, chips: usize, why: impl std::fmt::Display) -> ChipError {
    ChipError::Unavailable(format!(
        "cannot load the simulator from {}: {why}. Download {} from \
         https://github.com/tenstorrent/ttsim/releases{} and put it in ~/.cache/vttc/, or set VTTC_SIM to its path",
        path.display(),
        library_name(chips),
        if chips == 1 { "" } else { ", or build it from that repository," }
    ))
}

/// One clock drives all its chips.
struct Process {
    simulator: Simulator,
    clocks: u64,
}

struct SimulatedBoard {
    process: Arc<Mutex<Process>>,
    chip: u64,
    aimed_at: [Option<Tile>; 2 + LARGE_WINDOWS],
}

impl SimulatedBoard {
    fn process(&self) -> MutexGuard<'_, Process> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, register: u64, word: u32) -> Result<(), ChipError> {
        self.process().simulator.write(None, self.chip * CHIP_STRIDE + register, &word.to_le_bytes())
    }

    /// Has a region of the translating unit map the range at `base` to a bus address, where the process keeps host memory.
    fn expose(&self, region: u64, base: u64, target: u64) -> Result<(), ChipError> {
        let limit = base + HOST_MEMORY_BYTES as u64 - 1;
        let base_and_limit = [(0x08, base), (0x0C, base >> 32), (0x10, limit), (0x20, limit >> 32)];
        let target_and_enable = [(0x14, target), (0x18, 0), (0x00, 1 << 13), (0x04, 1 << 31)];
        let mut settings = base_and_limit.into_iter().chain(target_and_enable);
        settings.try_for_each(|(register, value)| self.set(IATU + 0x200 * region + register, value as u32))
    }

    fn bus_address(&self, window: Window, offset: usize) -> u64 {
        let start = match window {
            Window::Large(number) => BAR4 + number as u64 * LARGE_WINDOW_BYTES,
            small => BAR0 + small.index() as u64 * SMALL_WINDOW_BYTES,
        };
        self.chip * CHIP_STRIDE + start + offset as u64
    }
}

impl Bars for SimulatedBoard {
    fn large_windows(&self) -> usize {
        LARGE_WINDOWS
    }

    fn aim(&mut self, window: Window, tile: Tile, base: u64) -> Result<(), ChipError> {
        let target = u128::from(tile.bits());
        let (number, setting) = match window {
            Window::Large(number) => (SMALL_WINDOWS + number, u128::from(base / LARGE_WINDOW_BYTES) | target << 32),
            small => {
                let strict = u128::from(small == Window::Registers);
                (small.index(), u128::from(base / SMALL_WINDOW_BYTES) | target << 43 | strict << 70)
            }
        };
        self.aimed_at[window.index()] = Some(tile);
        let registers = WINDOW_REGISTERS + 12 * number as u64;
        (0..3).try_for_each(|word| self.set(registers + 4 * word, (setting >> (32 * word)) as u32))
    }

    fn write(&mut self, window: Window, offset: usize, bytes: &[u8]) -> Result<(), ChipError> {
        self.process().simulator.write(self.aimed_at[window.index()], self.bus_address(window, offset), bytes)
    }

    fn read(&mut self, window: Window, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.process().simulator.read(self.aimed_at[window.index()], self.bus_address(window, offset), bytes)
    }
}

impl Board for SimulatedBoard {
    const IS_CARD: bool = false;

    fn advance(&mut self) -> Result<u64, ChipError> {
        let mut process = self.process();
        process.simulator.clock(CLOCKS_PER_ADVANCE)?;
        process.clocks += u64::from(CLOCKS_PER_ADVANCE);
        Ok(process.clocks)
    }

    fn shared_memory(&mut self) -> Result<u64, ChipError> {
        self.expose(1, SHARED_BASE, COMMON_MEMORY as u64)?;
        self.process().simulator.clear_common_memory();
        Ok(THROUGH_IATU + SHARED_BASE)
    }

    /// ttsim has one clock rate and draws no power.
    fn request_power(&mut self, _busy: bool) -> Result<bool, ChipError> {
        Ok(false)
    }

    /// The simulated chip ends with this process, so nothing is left to stop.
    fn write_on_exit(&mut self, _tile: Tile, _address: u64, _word: u32) -> Result<(), ChipError> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(path: &Path, banks: usize) -> String {
        open_library(path, 1, banks).err().expect("it is refused").to_string()
    }

    #[test]
    fn a_missing_or_wrong_library_says_where_to_get_one() {
        let manifest = Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml");
        for (path, why) in [(Path::new("/nowhere/libttsim_bh.so"), "no such file"), (&manifest, "ELF")] {
            let message = refusal(path, 8);
            for part in [path.to_str().unwrap(), why, "ttsim/releases", "~/.cache/vttc/", "VTTC_SIM"] {
                assert!(message.contains(part), "{part} is not in: {message}");
            }
        }
    }

    #[test]
    fn nine_banks_are_refused() {
        assert_eq!(refusal(Path::new("/nowhere"), 9), "the simulator has 1 to 8 DRAM banks, not 9");
    }
}
