//! Everything but the insides of the RISC-Vs: the tiles, the memories, and the queue of events that orders them.

mod far;
mod noc_registers;
mod tile;
mod transport;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use vttc_runtime::chip::HOST_MEMORY_BYTES;

pub(crate) use self::far::{Seat, seated};
pub(crate) use self::noc_registers::SEND;
pub(crate) use self::tile::Status;
use self::tile::{ALL_IN_RESET, Control, TileState};
use self::transport::Packets;
use crate::grid::{CoreId, RiscV, TILES};
use crate::memory::{Bank, Junk};
use crate::noc::{DramQueues, Links};
use crate::races::Races;
use crate::{Options, Parameters, Record, Refusal};

const SOFT_RESET: u32 = 0xFFB1_21B0;
pub(crate) const CLOCK_LOW: u32 = 0xFFB1_21F0;
const RESET_BITS: [u32; 5] = [1 << 11, 1 << 12, 1 << 13, 1 << 14, 1 << 18];
/// Three TRISC addresses, their enable bits, NCRISC's address and its enable bit.
const START_REGISTERS: Range<u32> = 0xFFB1_2228..0xFFB1_2240;
/// The only NoC registers that the host may write: they clear the counts of outstanding requests.
const CLEAR_NOC0: u32 = 0xFFB2_0060;
const CLEAR_NOC1: u32 = 0xFFB3_0060;
const DST_CLOCK_GATING: u32 = 0xFFB1_2240;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    Packet(u32),
    /// The oldest copy of an Ethernet tile arrives. This core started it.
    Link {
        tile: u8,
        core: CoreId,
    },
    /// Void if the core has been reset since.
    Run {
        core: CoreId,
        life: u16,
    },
}

pub(crate) struct Machine {
    pub now: u64,
    events: BinaryHeap<Reverse<(u64, Event)>>,
    pub parameters: Parameters,
    pub tiles: Vec<TileState>,
    pub banks: Vec<Bank>,
    pub host: Vec<u8>,
    pub host_has_news: bool,
    pub seat: Option<Seat>,
    packets: Packets,
    links: Links,
    dram: DramQueues,
    pub junk: Option<Junk>,
    pub races: Option<Box<Races>>,
    pub watched: Option<u32>,
    /// The values of the watched word during which the packer writes noise.
    pub noisy: std::collections::BTreeSet<u32>,
    pub records: Vec<Record>,
}

impl Machine {
    pub fn new(options: Options) -> Machine {
        let mut junk = options.hostile_seed.map(Junk);
        let mut fork = || junk.as_mut().map(Junk::fork);
        let tiles = (0..TILES).map(|_| TileState::new(options.mode, &mut fork));
        Machine {
            now: 0,
            events: BinaryHeap::new(),
            parameters: options.parameters,
            tiles: tiles.collect(),
            banks: (0..options.banks).map(|_| Bank::new(fork())).collect(),
            host: vec![0; HOST_MEMORY_BYTES],
            host_has_news: false,
            seat: None,
            packets: Packets::default(),
            links: Links::default(),
            dram: DramQueues::new(options.banks),
            races: junk.map(|_| Box::default()),
            junk,
            watched: None,
            noisy: Default::default(),
            records: Vec::new(),
        }
    }

    pub fn schedule(&mut self, time: u64, event: Event) {
        self.events.push(Reverse((time.max(self.now), event)));
    }

    pub fn schedule_core(&mut self, time: u64, core: CoreId) {
        let life = self.control(core).life;
        self.schedule(time, Event::Run { core, life });
    }

    pub fn earliest(&self) -> u64 {
        self.events.peek().map_or(u64::MAX, |Reverse((time, _))| *time)
    }

    pub fn next_event(&mut self) -> Option<Event> {
        let Reverse((time, event)) = self.events.pop()?;
        self.now = time;
        Some(event)
    }

    pub fn control(&mut self, core: CoreId) -> &mut Control {
        &mut self.tiles[core.tile()].controls[core.riscv() as usize]
    }

    /// Wakes the cores that poll any of these addresses.
    pub fn changed(&mut self, tile: usize, addresses: Range<usize>, time: u64, by_dram: bool) {
        self.tiles[tile].changes += 1;
        for riscv in RiscV::ALL {
            let status = &mut self.tiles[tile].controls[riscv as usize].status;
            if matches!(status, Status::Polling(words) if words.touches(&addresses)) {
                *status = Status::Woken { by_dram };
                self.schedule_core(time, CoreId::new(tile, riscv));
            }
        }
    }

    /// Lets the cores that wait for a blocked Tensix thread look again.
    pub fn tensix_moved(&mut self, tile: usize, time: u64) {
        for riscv in RiscV::ALL {
            let status = &mut self.tiles[tile].controls[riscv as usize].status;
            if matches!(status, Status::AwaitingTensix) {
                *status = Status::Running;
                self.schedule_core(time, CoreId::new(tile, riscv));
            }
        }
    }

    pub fn read_tile_register(&self, tile: usize, address: u32, time: u64) -> Result<u32, Refusal> {
        let state = &self.tiles[tile];
        Ok(match address {
            SOFT_RESET => state.soft_reset,
            CLOCK_LOW => time as u32,
            0xFFB1_21F4 | 0xFFB1_21F8 => (time >> 32) as u32,
            _ if START_REGISTERS.contains(&address) => {
                state.start_registers[(address - START_REGISTERS.start) as usize / 4]
            }
            _ => refuse!("no known register can be read at {address:#x}"),
        })
    }

    pub fn write_tile_register(&mut self, tile: usize, address: u32, value: u32, time: u64) -> Result<(), Refusal> {
        match address {
            SOFT_RESET => self.set_resets(tile, value & 0x7FFF_FFFF, time)?,
            CLEAR_NOC0 => self.tiles[tile].interfaces[0].clear_outstanding(value)?,
            CLEAR_NOC1 => self.tiles[tile].interfaces[1].clear_outstanding(value)?,
            DST_CLOCK_GATING => self.tiles[tile].tensix.dst_may_be_gated = value != 0,
            _ if START_REGISTERS.contains(&address) => {
                self.tiles[tile].start_registers[(address - START_REGISTERS.start) as usize / 4] = value;
            }
            _ => refuse!("no known register can be written at {address:#x}"),
        }
        Ok(())
    }

    fn set_resets(&mut self, tile: usize, value: u32, time: u64) -> Result<(), Refusal> {
        // The unpackers, the packers, and who has the banks of SrcA and SrcB.
        const UNITS: u32 = 0x1_80BF;
        let allowed = if value & ALL_IN_RESET == ALL_IN_RESET { ALL_IN_RESET | UNITS } else { ALL_IN_RESET };
        require!(value & !allowed == 0, "soft reset {value:#x} has bits other than those of the RISC-Vs");
        self.tiles[tile].tensix.reset_units(value);
        let flipped = std::mem::replace(&mut self.tiles[tile].soft_reset, value) ^ value;
        for (riscv, bit) in RiscV::ALL.into_iter().zip(RESET_BITS).filter(|(_, bit)| flipped & bit != 0) {
            let (core, pc) = (CoreId::new(tile, riscv), self.tiles[tile].start_address(riscv));
            let control = self.control(core);
            control.life = control.life.wrapping_add(1);
            control.status = if value & bit == 0 { Status::Starting { pc } } else { Status::InReset };
            if value & bit == 0 {
                self.schedule_core(time, core);
            } else if let Some(thread) = riscv.thread() {
                self.tiles[tile].tensix.abandon(thread, self.junk.as_mut());
            }
            if let Some(races) = &mut self.races {
                races.reset(core);
            }
        }
        Ok(())
    }
}
