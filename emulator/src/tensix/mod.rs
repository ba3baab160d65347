//! The Tensix coprocessor: three threads of instructions that share the unpackers, matrix unit, SFPU and packer.

mod control;
mod dst;
mod fma;
mod lanes;
mod matrix;
mod pack;
mod queue;
mod state;
mod unpack;
mod vector;

use std::collections::VecDeque;

use state::{Configuration, Counter, Settings};

use crate::grid::CoreId;
use crate::l1_ports::L1Ports;
use crate::memory::Junk;
use crate::races::units::{Finished, Hazards, Unit};
use crate::races::{Erratum, Races};
use crate::{Parameters, Refusal};

const REPLAY_ENTRIES: usize = 32;
const LONGEST_QUEUE: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct Pushed {
    pub word: u32,
    pub arrival: u64,
    pub core: CoreId,
    pub pc: u32,
    /// Whether the core may fuse neighbouring Tensix words.
    pub gathering: bool,
    /// Whether its RISC-V has been reset since.
    pub is_abandoned: bool,
}

pub(crate) struct Surroundings<'a> {
    pub l1: &'a mut [u8],
    pub ports: &'a mut L1Ports,
    pub races: Option<&'a mut Races>,
    pub parameters: &'a Parameters,
}

/// A STALLWAIT that has not yet met an instruction that it blocks.
#[derive(Clone, Copy)]
struct Stall {
    blocks: u32,
    until: u64,
    conditions: u32,
    issued: [u32; 6],
}

struct Thread {
    /// Instructions behind one that waits for another thread.
    blocked: VecDeque<Pushed>,
    /// When the latest pushes left the queue.
    departures: [u64; LONGEST_QUEUE],
    pushes: usize,
    /// When the next instruction can issue.
    time: u64,
    /// When each unit is done with this thread.
    done: [u64; 6],
    stall: Option<Stall>,
    replay: [u32; REPLAY_ENTRIES],
    /// The next entry to record, how many are left, and whether they also run.
    recording: (usize, u32, bool),
    registers: [u32; 64],
    settings: Settings,
    /// The rows of SrcA, SrcB and Dst, then the fidelity phase.
    rows: [Counter; 4],
    /// For each unpacker and the packer, for each channel, X, Y, Z and W.
    addresses: [[[Counter; 4]; 2]; 3],
}

/// One of SrcA and SrcB.
struct Source {
    banks: [[[u16; 16]; 64]; 2],
    formats: [u32; 2],
    with_matrix_unit: [bool; 2],
    /// When each bank last changed hands.
    handed_over: [u64; 2],
    unpacker_bank: usize,
    matrix_bank: usize,
}

#[derive(Clone, Copy)]
struct Semaphore {
    value: u32,
    most: u32,
    changed: u64,
}

pub(crate) struct Tensix {
    arithmetic: bool,
    /// What the packer writes when there is no arithmetic, if not zeros.
    pub noise: Option<Junk>,
    pub dst_may_be_gated: bool,
    threads: [Thread; 3],
    configuration: Configuration,
    /// When each unit can take its next instruction.
    free: [u64; 6],
    /// `None` until a program sets it.
    semaphores: [Option<Semaphore>; 8],
    sources: [Source; 2],
    dst: dst::Dst,
    vector: vector::VectorUnit,
    /// Where the packer goes on writing exponents and values, within a run of PACRs.
    pack_address: Option<[usize; 2]>,
    /// The thread and the half of Dst of a PACR that stays in the packer until the next one starts.
    held_pack: Option<(usize, usize)>,
    hazards: Option<Box<Hazards>>,
}

/// The bits that may be set in an instruction, and the bits of a STALLWAIT's mask that block it.
#[inline(always)]
const fn encoding(opcode: u32) -> Option<(u32, u32)> {
    const MATRIX: u32 = 0x40;
    const VECTOR: u32 = 0x100;
    Some(match opcode {
        0x02 => (0, 0),
        0x10 => (0x1F_C3FF, MATRIX),
        0x26 => (0xC1_C3FF, MATRIX),
        0x27 | 0x28 => (0xF9_C3FF, MATRIX),
        0x34 => (0xCB_83FF, MATRIX),
        0x36 => (0xC0_0000, MATRIX),
        0x37 => (0xDF_FFCF, MATRIX),
        0x38 => (0x13_FFC0, MATRIX),
        0x41 => (0x01_8F01, 0x5),
        0x42 => (0xFF_80C1, 0x9),
        0x43 => (0x80_0121, 0x9),
        0x45 => (0xFF_FF7F, 0x21),
        0x50 => (0xFC_FFFF, 0x1),
        0x51 | 0x54 => (0xE3_FFCF, 0x1),
        0x58 => (0x03_FFFF, 0x21),
        0x5E => (0xEF_FFFF, 0x1),
        0x70 | 0x72 => (0xFF_E3FE, VECTOR),
        0x71 | 0x76 | 0x79 | 0x7A => (0xFF_FFFF, VECTOR),
        0x74 | 0x75 => (0xFF_FFF0, VECTOR),
        0x7C | 0x90 | 0x92 | 0x94 | 0x96 | 0x97 => (0xFFF, VECTOR),
        0x7E | 0x7F => (0xFFF1, VECTOR),
        0x80 | 0x8D => (0xFF0, VECTOR),
        0x82 => (0x0F_FFF3, VECTOR),
        0x84 => (0x0F_FFF3, VECTOR),
        0x89 => (0x1FF1, VECTOR),
        0x8A => (0x300F, VECTOR),
        0x8C | 0x8F => (0, VECTOR),
        0x91 => (0xF1, VECTOR),
        0x98 => (0x0F_FFF1, VECTOR),
        0xA2 => (0xFF_8D9F, 0x1FF),
        0xA3 => (0xFF_03FC, 0x2),
        0xA4 | 0xA5 => (0x3FC, 0x2),
        0xA6 => (0xFF_83FF, 0x1FF),
        0xB0 => (0x3F_87FF, 0x80),
        0xB2 => (0xFF_FFFF, 0x80),
        _ => return None,
    })
}

/// By opcode, the bits that must be clear, and those of a STALLWAIT that block it.
static ENCODINGS: [(u32, u32); 256] = {
    let mut table = [(u32::MAX, 0); 256];
    let mut opcode = 0;
    while opcode < 256 {
        if let Some((allowed, blocked_by)) = encoding(opcode as u32) {
            table[opcode] = (!allowed & 0xFF_FFFF, blocked_by);
        }
        opcode += 1;
    }
    table
};

impl Tensix {
    pub fn new(arithmetic: bool, mut junk: Option<Junk>) -> Tensix {
        let fresh = junk.is_none();
        let mut word = || junk.as_mut().map_or(0, Junk::word);
        let counter = Counter::new(fresh);
        Tensix {
            arithmetic,
            noise: None,
            dst_may_be_gated: true,
            threads: std::array::from_fn(|_| Thread {
                blocked: VecDeque::new(),
                departures: [0; LONGEST_QUEUE],
                pushes: 0,
                time: 0,
                done: [0; 6],
                stall: None,
                replay: [0; REPLAY_ENTRIES],
                recording: (0, 0, false),
                registers: std::array::from_fn(|_| word()),
                settings: Settings::new(fresh),
                rows: [counter; 4],
                addresses: [[[counter; 4]; 2]; 3],
            }),
            configuration: Configuration::new(fresh),
            free: [0; 6],
            semaphores: [fresh.then_some(Semaphore { value: 0, most: 0, changed: 0 }); 8],
            sources: std::array::from_fn(|_| Source {
                banks: [[[0; 16]; 64]; 2].map(|bank| bank.map(|row| row.map(|_| word() as u16))),
                formats: [0; 2],
                with_matrix_unit: [false; 2],
                handed_over: [0; 2],
                unpacker_bank: 0,
                matrix_bank: 0,
            }),
            dst: dst::Dst::new(&mut word),
            vector: vector::VectorUnit::new(fresh, &mut word),
            pack_address: None,
            held_pack: None,
            hazards: (!fresh).then(Box::default),
        }
    }

    /// When the thread will be idle, unless that depends on another thread.
    pub fn drain(&mut self, index: usize) -> Option<u64> {
        let thread = &self.threads[index];
        if !thread.blocked.is_empty() {
            return None;
        }
        if let Some(hazards) = &mut self.hazards {
            hazards.drained(index);
        }
        Some(thread.done.into_iter().fold(thread.time, u64::max))
    }

    /// What the thread is known to have waited for.
    pub fn finished(&self, index: usize) -> Finished {
        self.hazards.as_ref().map(|hazards| hazards.finished[index]).unwrap_or_default()
    }

    /// Acts on the bits of the soft reset register that belong to the packers and to the banks of SrcA and SrcB.
    pub fn reset_units(&mut self, bits: u32) {
        if bits & 0x3C != 0 {
            (self.pack_address, self.held_pack) = (None, None);
        }
        for (source, _) in self.sources.iter_mut().zip([15, 16]).filter(|(_, bit)| bits >> bit & 1 != 0) {
            (source.with_matrix_unit, source.unpacker_bank, source.matrix_bank) = ([false; 2], 0, 0);
        }
    }

    /// A RISC-V's store to a semaphore lowers it if the value is odd, and else raises it.
    pub fn step_semaphore(&mut self, which: usize, value: u32, around: &mut Surroundings) -> Result<(), Refusal> {
        if let Some(semaphore) = &mut self.semaphores[which] {
            semaphore.value =
                if value & 1 == 1 { semaphore.value.saturating_sub(1) } else { 15.min(semaphore.value + 1) };
        }
        self.unblock(around)
    }

    pub fn first_configuration_word(&self) -> u32 {
        self.configuration.first_word()
    }

    pub fn read_register(&mut self, thread: usize, index: usize) -> u32 {
        if let Some(hazards) = &mut self.hazards {
            hazards.core_read_register(thread);
        }
        self.threads[thread].registers[index]
    }

    pub fn write_register(&mut self, thread: usize, index: usize, value: u32) -> Result<(), Refusal> {
        if let Some(hazards) = &mut self.hazards {
            hazards.core_wrote_register(thread, index)?;
        }
        self.threads[thread].registers[index] = value;
        Ok(())
    }

    /// Returns false, having changed nothing that matters, if the instruction must wait for another thread.
    fn issue(&mut self, index: usize, pushed: &Pushed, around: &mut Surroundings) -> Result<bool, Refusal> {
        let (word, thread) = (pushed.word, &mut self.threads[index]);
        let (forbidden, blocked_by) = ENCODINGS[word as usize >> 24];
        require!(word & forbidden == 0 && word != 0, "unknown Tensix instruction, or stray bits in one: {word:#010x}");
        thread.time = thread.time.max(pushed.arrival);
        if let Some(stall) = thread.stall.take_if(|stall| stall.blocks & blocked_by != 0) {
            thread.time = thread.time.max(stall.until);
            if let Some(hazards) = &mut self.hazards {
                hazards.waited(index, stall.conditions, stall.issued);
            }
        }
        let ran = match word >> 24 {
            0x02 => true,
            0x70..=0x98 => self.vector_instruction(index, word, around.parameters).map(|()| true)?,
            0x10..=0x38 => self.matrix_instruction(index, word, around)?,
            0x41 => self.pack(index, pushed, around).map(|()| true)?,
            0x42 => self.unpack(index, pushed, around)?,
            0x43 => self.hand_over_zeros(index, word)?,
            _ => self.control_instruction(index, word, around.parameters)?,
        };
        if ran {
            self.threads[index].time += 1;
            if let Some(hazards) = &mut self.hazards {
                hazards.previous[index] = word;
                if let Some(races) = around.races.as_mut().filter(|_| std::mem::take(&mut hazards.clear_met_write)) {
                    races.errata.note(Erratum::ClearMeetsWrite, pushed.core, pushed.pc);
                }
            }
        }
        Ok(ran)
    }

    /// Holds the thread until the unit can take its instruction, and returns that time.
    #[inline(always)]
    fn enter(&mut self, index: usize, unit: Unit, earliest: u64) -> u64 {
        let thread = &mut self.threads[index];
        thread.time = thread.time.max(earliest).max(self.free[unit as usize]);
        thread.time
    }

    #[inline(always)]
    fn occupy(&mut self, index: usize, unit: Unit, free: u64, done: u64) {
        self.free[unit as usize] = free;
        let latest = &mut self.threads[index].done[unit as usize];
        *latest = done.max(*latest);
    }
}
