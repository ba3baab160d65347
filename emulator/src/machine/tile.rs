//! The state of one Tensix tile, but for the insides of its RISC-Vs.

use crate::Mode;
use crate::grid::RiscV;
use crate::l1_ports::L1Ports;
use crate::memory::{Junk, L1_BYTES};
use crate::noc::Interface;
use crate::tensix::Tensix;
use crate::watched::Watched;

pub(super) const ALL_IN_RESET: u32 = 0x47800;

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
    /// Its instruction cache has been invalidated since it last ran.
    pub has_stale_code: bool,
}

pub(crate) struct TileState {
    /// Empty until something touches it, since most runs use few tiles.
    pub l1: Vec<u8>,
    junk: Option<Junk>,
    pub controls: [Control; 5],
    pub tensix: Tensix,
    pub ports: L1Ports,
    /// When its L1 can take the NoC's next atomic.
    pub(super) atomics_free_at: u64,
    pub interfaces: [Interface; 2],
    /// Counts the changes that a polling loop could see.
    pub changes: u64,
    /// One bit for each word that a core has slept on, by the low bits of its address.
    polled: [u64; 64],
    pub(super) soft_reset: u32,
    pub(super) start_registers: [u32; 6],
}

impl TileState {
    /// `junk` gives what each part starts with, in the hostile mode.
    pub(super) fn new(mode: Mode, mut junk: impl FnMut() -> Option<Junk>) -> TileState {
        TileState {
            l1: Vec::new(),
            junk: junk(),
            controls: Default::default(),
            tensix: Tensix::new(mode == Mode::Full, junk()),
            ports: L1Ports::default(),
            atomics_free_at: 0,
            interfaces: [Interface::new(junk()), Interface::new(junk())],
            changes: 0,
            polled: [0; 64],
            soft_reset: ALL_IN_RESET,
            start_registers: [0; 6],
        }
    }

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

    pub(super) fn start_address(&self, riscv: RiscV) -> u32 {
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
