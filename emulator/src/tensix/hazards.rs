//! Finds what passes from one Tensix unit to another without a wait. Only the hostile mode uses it.

use std::ops::Range;

use super::dst::ROWS;
use crate::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Scalar,
    UnpackerA,
    UnpackerB,
    Packer,
    Matrix,
    Vector,
}

/// The STALLWAIT condition of each unit.
pub(super) const CONDITIONS: [u32; 6] = [0x1, 0x2, 0x4, 0x8, 0x10, 0x800];
/// The condition that waits for the RISC-V's stores to Tensix registers.
const CORE_STORES: u32 = 0x400;

/// One instruction, numbered among those of its thread on its unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Step {
    pub unit: Unit,
    thread: u8,
    number: u32,
}

impl Step {
    pub fn packs(self) -> bool {
        self.unit == Unit::Packer
    }
}

/// For each thread and unit, the last step that one thread knows to be over.
#[derive(Clone, Copy, Default)]
pub(crate) struct Finished([[u32; 6]; 3]);

impl Finished {
    pub fn covers(&self, step: Step) -> bool {
        step.number <= self.0[usize::from(step.thread)][step.unit as usize]
    }

    pub(super) fn includes(&self, other: &Finished) -> bool {
        self.0.as_flattened().iter().zip(other.0.as_flattened()).all(|(own, theirs)| own >= theirs)
    }

    pub(super) fn learn(&mut self, other: &Finished) {
        let pairs = self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened());
        pairs.for_each(|(own, &theirs)| *own = theirs.max(*own));
    }
}

#[derive(Clone, Copy, Default)]
struct RowUse {
    write: Option<Step>,
    reads: [Option<Step>; 6],
}

pub(super) struct Hazards {
    pub issued: [[u32; 6]; 3],
    pub finished: [Finished; 3],
    /// The instruction that each thread issued last.
    pub previous: [u32; 3],
    /// What comes along with each semaphore, and with each bank of SrcA and SrcB.
    pub semaphores: [Finished; 8],
    pub banks: [[Finished; 2]; 2],
    rows: [RowUse; ROWS],
    /// For each state, each unit's last use of it.
    states: [[Option<Step>; 6]; 2],
    scalar_writes: [[Option<Step>; 64]; 3],
    /// A bit for each register that queued instructions use, and for each that the RISC-V's store may not have reached.
    queued_registers: [u64; 3],
    stored_registers: [u64; 3],
}

impl Default for Hazards {
    fn default() -> Hazards {
        Hazards {
            issued: Default::default(),
            finished: Default::default(),
            previous: [0; 3],
            semaphores: Default::default(),
            banks: Default::default(),
            rows: [RowUse::default(); ROWS],
            states: Default::default(),
            scalar_writes: [[None; 64]; 3],
            queued_registers: [0; 3],
            stored_registers: [0; 3],
        }
    }
}

impl Hazards {
    pub fn step(&mut self, thread: usize, unit: Unit) -> Step {
        self.issued[thread][unit as usize] += 1;
        Step { unit, thread: thread as u8, number: self.issued[thread][unit as usize] }
    }

    pub fn waited(&mut self, thread: usize, conditions: u32, issued: [u32; 6]) {
        for unit in (0..6).filter(|&unit| conditions & CONDITIONS[unit] != 0) {
            let finished = &mut self.finished[thread].0[thread][unit];
            *finished = issued[unit].max(*finished);
        }
        if conditions & CORE_STORES != 0 {
            self.stored_registers[thread] = 0;
        }
    }

    pub fn drained(&mut self, thread: usize) {
        self.waited(thread, u32::MAX, self.issued[thread]);
        (self.queued_registers[thread], self.previous[thread]) = (0, 0);
    }

    /// Whoever waits for the bank then knows that `step` is over.
    pub fn hand_over(&mut self, step: Step, source: usize, bank: usize) {
        let news = &mut self.banks[source][bank];
        *news = self.finished[usize::from(step.thread)];
        news.0[usize::from(step.thread)][step.unit as usize] = step.number;
    }

    /// The unit of an earlier step that may still be running beside `step`.
    fn overlaps(&self, step: Step, earlier: Option<Step>) -> Option<Unit> {
        let finished = &self.finished[usize::from(step.thread)];
        earlier.filter(|&earlier| earlier.unit != step.unit && !finished.covers(earlier)).map(|earlier| earlier.unit)
    }

    pub fn use_dst(&mut self, step: Step, rows: Range<usize>, writes: bool) -> Result<(), Refusal> {
        for row in rows {
            let RowUse { write, reads } = self.rows[row];
            let reads = if writes { &reads[..] } else { &[] };
            if let Some(unit) = reads.iter().chain([&write]).find_map(|&earlier| self.overlaps(step, earlier)) {
                refuse!(
                    "race: row {row} of Dst passes from the {unit:?} to the {:?} unit with no STALLWAIT",
                    step.unit
                );
            }
            if writes {
                self.rows[row] = RowUse { write: Some(step), reads: [None; 6] };
            } else {
                self.rows[row].reads[step.unit as usize] = Some(step);
            }
        }
        Ok(())
    }

    /// Whether `unit` may still be at work for any thread, as far as this one knows.
    pub fn may_run(&self, thread: usize, unit: Unit) -> bool {
        (0..3).any(|other| self.issued[other][unit as usize] > self.finished[thread].0[other][unit as usize])
    }

    pub fn use_state(&mut self, step: Step, state: usize) -> Result<(), Refusal> {
        let follows_write = self.previous[usize::from(step.thread)] >> 24 == 0xB0;
        require!(!follows_write, "race: the WRCFG just before has not taken effect; put a NOP after it");
        self.states[state][step.unit as usize] = Some(step);
        Ok(())
    }

    pub fn write_state(&self, thread: usize, state: usize, register: usize, units: &[Unit]) -> Result<(), Refusal> {
        for step in units.iter().filter_map(|&unit| self.states[state][unit as usize]) {
            require!(
                self.finished[thread].covers(step),
                "race: configuration register {register} changes with no STALLWAIT for the {:?} unit, which uses it",
                step.unit
            );
        }
        Ok(())
    }

    fn use_register(&mut self, thread: usize, register: usize) -> Result<(), Refusal> {
        require!(
            self.stored_registers[thread] >> register & 1 == 0,
            "race: this may pass the RISC-V's store to GPR {register}; load it back, or STALLWAIT on {CORE_STORES:#x}"
        );
        self.queued_registers[thread] |= 1 << register;
        Ok(())
    }

    pub fn scalar(&mut self, thread: usize, result: usize, operands: &[usize]) -> Result<(), Refusal> {
        operands.iter().chain([&result]).try_for_each(|&register| self.use_register(thread, register))?;
        self.scalar_writes[thread][result] = Some(self.step(thread, Unit::Scalar));
        Ok(())
    }

    pub fn configure_from(&mut self, thread: usize, register: usize) -> Result<(), Refusal> {
        let written = self.scalar_writes[thread][register].is_none_or(|step| self.finished[thread].covers(step));
        require!(written, "race: WRCFG reads GPR {register} with no STALLWAIT for the scalar unit, which writes it");
        self.use_register(thread, register)
    }

    pub fn core_wrote_register(&mut self, thread: usize, register: usize) -> Result<(), Refusal> {
        require!(
            self.queued_registers[thread] >> register & 1 == 0,
            "race: this store to GPR {register} may pass queued Tensix instructions that use it; sync first"
        );
        self.stored_registers[thread] |= 1 << register;
        Ok(())
    }

    pub fn core_read_register(&mut self, thread: usize) {
        self.stored_registers[thread] = 0;
    }
}
