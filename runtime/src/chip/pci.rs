//! The one [`Chip`] that serves the simulator and a card alike.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::thread::sleep;
use std::time::{Duration, Instant};

use vttc_isa::ethernet;
use vttc_isa::tile::{ALL_HELD, NCRISC_ENTRY_ON, SOFT_RESET, TRISC_ENTRIES_ON};

use super::links::is_ethernet;
use super::mapping::Words;
use super::telemetry::{Tag, Telemetry};
use super::windows::{Bars, Window, Windows};
use super::{Chip, ChipError, HOST_MEMORY_BYTES, Sensors, Tile, Topology, Wiring};

const L1: Range<u64> = 0..0x18_0000;
const CORE_REGISTERS: Range<u64> = 0xFFB1_0000..1 << 32;
/// Where the NoC shows the RISC-Vs' local RAM. Touching it while one is in reset has taken a host down.
const LOCAL_RAM: Range<u64> = 0xFFB1_4000..0xFFB1_E000;
/// The last 16 MiB of a bank's 4 GiB are registers.
const BANK: Range<u64> = 0..4080 << 20;
/// At this clock the matrix unit has given wrong results.
const IDLE_MHZ: u32 = 800;
const CLOCK_JITTER_MHZ: u32 = 25;
/// Longer than the 100 ms between two updates of the telemetry, so that a stale reading cannot pass.
const CLOCK_STEADY_FOR: Duration = Duration::from_millis(120);
const CLOCK_DEADLINE: Duration = Duration::from_secs(2);

/// What lies around the BARs: time, power, and the end of the process.
pub(super) trait Board: Bars {
    /// A card may come with what another process left in it.
    const IS_CARD: bool;

    /// Lets the cores run for a short while, and returns the clocks that have passed since the chip was opened.
    fn advance(&mut self) -> Result<u64, ChipError>;

    /// Asks for the top or the idle clock. Returns whether the clock needs time to follow.
    fn request_power(&mut self, busy: bool) -> Result<bool, ChipError>;

    /// Tells the board the rate at which its clock runs from now on.
    fn note_clock(&mut self, _mhz: u32) {}

    fn write_on_exit(&mut self, tile: Tile, address: u64, word: u32) -> Result<(), ChipError>;

    /// As [`Chip::shared_memory`].
    fn shared_memory(&mut self) -> Result<u64, ChipError>;
}

/// [`HOST_MEMORY_BYTES`] that cores reach at `noc_address` of the PCIe tile.
pub(super) struct HostMemory {
    pub(super) words: Box<dyn Words>,
    pub(super) noc_address: u64,
}

pub(super) struct PciChip<B: Board> {
    windows: Windows<B>,
    telemetry: Telemetry,
    topology: Topology,
    host: HostMemory,
    busy: bool,
    is_silicon: bool,
    has_ethernet: bool,
}

impl<B: Board> PciChip<B> {
    /// Stops whatever an earlier process left running, and only then clears the host memory that it may have written.
    pub(super) fn start(
        mut windows: Windows<B>,
        telemetry: Telemetry,
        topology: Topology,
        host: HostMemory,
    ) -> Result<Box<dyn Chip>, ChipError>
    where
        B: 'static,
    {
        let is_silicon = !telemetry.is_ttsims(&mut windows)? && B::IS_CARD;
        let has_ethernet = telemetry.has_ethernet(&mut windows)?;
        let mut chip = PciChip { windows, telemetry, topology, host, busy: false, is_silicon, has_ethernet };
        if B::IS_CARD {
            chip.write_to_all_cores(SOFT_RESET, ALL_HELD)?;
            // The TRISCs and the NCRISC then start at their default addresses.
            for enable in [TRISC_ENTRIES_ON, NCRISC_ENTRY_ON] {
                chip.write_to_all_cores(enable, 0)?;
            }
        }
        chip.write_host(0, &vec![0; HOST_MEMORY_BYTES])?;
        chip.windows.bars.note_clock(IDLE_MHZ);
        Ok(Box::new(chip))
    }

    fn write_to_all_cores(&mut self, register: u32, word: u32) -> Result<(), ChipError> {
        for tile in self.topology.core_tiles() {
            self.windows.write(Window::Registers, tile, register.into(), &word.to_le_bytes())?;
        }
        Ok(())
    }

    /// The window for an access, unless the access could hang a card.
    fn window_for(&self, tile: Tile, address: u64, length: usize) -> Result<Window, ChipError> {
        let end = address.saturating_add(length as u64);
        let within = |range: Range<u64>| range.start <= address && end <= range.end;
        let why = if self.topology.columns.contains(&tile.x) && Topology::ROWS.contains(&tile.y) {
            if within(L1) {
                return Ok(Window::Memory);
            } else if !within(CORE_REGISTERS) || (address < LOCAL_RAM.end && end > LOCAL_RAM.start) {
                "that is neither L1 nor a register"
            } else if !(address | end).is_multiple_of(4) {
                "registers take whole aligned words"
            } else {
                return Ok(Window::Registers);
            }
        } else if let Some(bank) = self.topology.banks.iter().position(|ports| ports.noc0 == tile) {
            if within(BANK) {
                return Ok(self.windows.for_bank(bank));
            }
            "a bank ends at 4080 MiB"
        } else if self.has_ethernet && is_ethernet(tile) {
            if within(0..ethernet::L1_BYTES.into()) {
                return Ok(Window::Memory);
            } else if length == 4 && ethernet::STATE_REGISTERS.map(u64::from).contains(&address) {
                return Ok(Window::Registers);
            }
            "that is not an Ethernet tile's L1"
        } else {
            "that tile is neither a working core nor the NoC 0 port of a working bank"
        };
        let what = format!("refused to access {length} bytes at {address:#x} of tile ({}, {}): {why}", tile.x, tile.y);
        Err(ChipError::Fault { tile: Some(tile), what })
    }

    fn await_steady_clock(&mut self) -> Result<u32, ChipError> {
        let start = Instant::now();
        let (mut level, mut since) = (0, start);
        loop {
            let mhz = self.telemetry.read(&mut self.windows, Tag::Clock)?.unwrap_or(0);
            let now = Instant::now();
            if mhz <= IDLE_MHZ || mhz.abs_diff(level) > CLOCK_JITTER_MHZ {
                (level, since) = (mhz, now);
            } else if now - since >= CLOCK_STEADY_FOR {
                return Ok(mhz);
            }
            if since - start > CLOCK_DEADLINE {
                return Err(ChipError::Unavailable(format!(
                    "the card's clock did not settle above its idle {IDLE_MHZ} MHz (it reads {mhz} MHz), and results \
                     could be wrong. Check the card's power cable and cooling, then reset it with `tt-smi -r`"
                )));
            }
            sleep(Duration::from_millis(10));
        }
    }
}

fn check_host_range(offset: usize, length: usize) -> Result<(), ChipError> {
    if offset.saturating_add(length) <= HOST_MEMORY_BYTES {
        return Ok(());
    }
    let what = format!("refused to access {length} bytes at {offset:#x} of host memory: it has {HOST_MEMORY_BYTES:#x}");
    Err(ChipError::Fault { tile: None, what })
}

impl<B: Board> Chip for PciChip<B> {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn is_card(&self) -> bool {
        B::IS_CARD
    }

    fn is_silicon(&self) -> bool {
        self.is_silicon
    }

    fn write(&mut self, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), ChipError> {
        let window = self.window_for(tile, address, bytes.len())?;
        let is_free =
            address >= ethernet::FREE.start.into() && address + bytes.len() as u64 <= ethernet::FREE.end.into();
        if is_ethernet(tile) && !is_free {
            let what =
                format!("refused to write at {address:#x} of tile ({}, {}): its firmware has that", tile.x, tile.y);
            return Err(ChipError::Fault { tile: Some(tile), what });
        }
        self.windows.write(window, tile, address, bytes)
    }

    fn read(&mut self, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), ChipError> {
        let window = self.window_for(tile, address, bytes.len())?;
        self.windows.read(window, tile, address, bytes)
    }

    fn host_address(&self) -> u64 {
        self.host.noc_address
    }

    fn read_host(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError> {
        check_host_range(offset, bytes.len())?;
        self.host.words.read(offset, bytes);
        // Data that a flag announces must not be read before the flag.
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn write_host(&mut self, offset: usize, bytes: &[u8]) -> Result<(), ChipError> {
        check_host_range(offset, bytes.len())?;
        self.host.words.write(offset, bytes);
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn advance(&mut self) -> Result<u64, ChipError> {
        self.windows.bars.advance()
    }

    fn set_busy(&mut self, busy: bool) -> Result<(), ChipError> {
        if busy && self.busy {
            return Ok(());
        }
        self.busy = false;
        let ramps = self.windows.bars.request_power(busy)?;
        let mhz = if busy && ramps { self.await_steady_clock()? } else { IDLE_MHZ };
        self.windows.bars.note_clock(mhz);
        self.busy = busy;
        Ok(())
    }

    fn write_on_exit(&mut self, tile: Tile, address: u64, word: u32) -> Result<(), ChipError> {
        self.window_for(tile, address, 4)?;
        self.windows.bars.write_on_exit(tile, address, word)
    }

    fn sensors(&mut self) -> Result<Option<Sensors>, ChipError> {
        self.telemetry.sensors(&mut self.windows)
    }

    fn wiring(&self) -> Wiring {
        Wiring { has_ethernet: self.has_ethernet, shows_queues: self.is_silicon, stands_for_all: false }
    }

    fn shared_memory(&mut self) -> Result<u64, ChipError> {
        self.windows.bars.shared_memory()
    }
}

impl<B: Board> Drop for PciChip<B> {
    /// No core may outlive the host memory. A chip that has failed cannot be helped any more.
    fn drop(&mut self) {
        let _ = self.write_to_all_cores(SOFT_RESET, ALL_HELD);
    }
}
