//! Everything but the insides of the RISC-Vs: the tiles, the memories, and the queue of events that orders them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use vttc_runtime::chip::HOST_MEMORY_BYTES;

use crate::grid::{CoreId, RiscV, TILES};
use crate::memory::{Bank, Junk, L1_BYTES};
use crate::noc::{Interface, Network};
use crate::races::Races;
use crate::riscv::Watched;
use crate::tensix::Tensix;
use crate::{Mode, Options, Parameters, Record, Refusal};

const SOFT_RESET: u32 = 0xFFB1_21B0;
pub(crate) const CLOCK_LOW: u32 = 0xFFB1_21F0;
const RESET_BITS: [u32; 5] = [1 << 11, 1 << 12, 1 << 13, 1 << 14, 1 << 18];
const ALL_IN_RESET: u32 = 0x47800;
/// Three TRISC addresses, their enable bits, NCRISC's address and its enable bit.
const START_REGISTERS: Range<u32> = 0xFFB1_2228..0xFFB1_2240;
/// The only NoC registers that the host may write: they clear the counts of outstanding requests.
const CLEAR_NOC0: u32 = 0xFFB2_0060;
const CLEAR_NOC1: u32 = 0xFFB3_0060;
const DST_CLOCK_GATING: u32 = 0xFFB1_2240;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    Packet(u32),
    /// Void if the core has been reset since.
    Run {
        core: CoreId,
        life: u16,
    },
}

#[derive(Default)]
pub(crate) enum Status {
    #[default]
    InReset,
    Starting {
        pc: u32,
    },
    Running,
    Polling(Watched),
    Woken {
        by_dram: bool,
    },
    AwaitingTensix,
    Finished,
}

#[derive(Default)]
pub(crate) struct Control {
    pub status: Status,
    pub life: u16,
}

pub(crate) struct TileState {
    /// Empty until something touches it, since most runs use few tiles.
    pub l1: Vec<u8>,
    junk: Option<Junk>,
    pub controls: [Control; 5],
    pub tensix: Tensix,
    pub interfaces: [Interface; 2],
    /// Counts the changes that a polling loop could see.
    pub changes: u64,
    /// One bit for each word that a core has slept on, by the low bits of its address.
    polled: [u64; 64],
    soft_reset: u32,
    start_registers: [u32; 6],
}

impl TileState {
    pub fn l1(&mut self) -> &mut [u8] {
        if self.l1.is_empty() {
            self.l1 = vec![0; L1_BYTES];
            if let Some(junk) = &mut self.junk {
                junk.fill(&mut self.l1);
            }
        }
        &mut self.l1
    }

    pub fn mark_polled(&mut self, address: u32) {
        self.polled[address as usize >> 8 & 63] |= 1 << (address >> 2 & 63);
    }

    pub fn may_be_polled(&self, address: u32) -> bool {
        self.polled[address as usize >> 8 & 63] >> (address >> 2 & 63) & 1 != 0
    }

    pub fn runs_several_triscs(&self) -> bool {
        (!self.soft_reset & 0x7000).count_ones() > 1
    }

    fn start_address(&self, riscv: RiscV) -> u32 {
        let registers = &self.start_registers;
        match (riscv, riscv.thread()) {
            (_, Some(thread)) if registers[3] >> thread & 1 != 0 => registers[thread],
            (_, Some(thread)) => 0x6000 + 0x4000 * thread as u32,
            (RiscV::Ncrisc, _) if registers[5] & 1 != 0 => registers[4],
            (RiscV::Ncrisc, _) => 0x12000,
            _ => 0,
        }
    }
}

pub(crate) struct Machine {
    pub now: u64,
    events: BinaryHeap<Reverse<(u64, Event)>>,
    pub parameters: Parameters,
    pub tiles: Vec<TileState>,
    pub banks: Vec<Bank>,
    pub host: Vec<u8>,
    pub host_has_news: bool,
    pub network: Network,
    pub junk: Option<Junk>,
    pub races: Option<Box<Races>>,
    pub watched: Option<u32>,
    pub records: Vec<Record>,
}

impl Machine {
    pub fn new(options: Options) -> Machine {
        let mut junk = options.hostile_seed.map(Junk);
        let mut fork = || junk.as_mut().map(Junk::fork);
        let tiles = (0..TILES).map(|_| TileState {
            l1: Vec::new(),
            junk: fork(),
            controls: Default::default(),
            tensix: Tensix::new(options.mode == Mode::Full, fork()),
            interfaces: [Interface::new(fork()), Interface::new(fork())],
            changes: 0,
            polled: [0; 64],
            soft_reset: ALL_IN_RESET,
            start_registers: [0; 6],
        });
        Machine {
            now: 0,
            events: BinaryHeap::new(),
            parameters: options.parameters,
            tiles: tiles.collect(),
            banks: (0..options.banks).map(|_| Bank::new(fork())).collect(),
            host: vec![0; HOST_MEMORY_BYTES],
            host_has_news: false,
            network: Network::default(),
            races: junk.map(|_| Box::default()),
            junk,
            watched: None,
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
            }
            if let Some(races) = &mut self.races {
                races.reset(core);
            }
        }
        Ok(())
    }
}
