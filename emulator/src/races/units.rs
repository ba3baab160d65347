//! Finds what passes from one Tensix unit to another without a wait. Only the hostile mode uses it.

use std::ops::Range;

use crate::Refusal;
use crate::memory::DST_ROWS;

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
pub(crate) const CONDITIONS: [u32; 6] = [0x1, 0x2, 0x4, 0x8, 0x10, 0x800];
/// The condition that waits for the RISC-V's stores to Tensix registers.
const CORE_STORES: u32 = 0x400;

/// One instruction, numbered among those of its thread on its unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Issued {
    pub unit: Unit,
    thread: u8,
    number: u32,
}

impl Issued {
    pub fn packs(self) -> bool {
        self.unit == Unit::Packer
    }
}

/// For each thread and unit, the last instruction that one thread knows to be over.
#[derive(Clone, Copy, Default)]
pub(crate) struct Finished([[u32; 6]; 3]);

impl Finished {
    pub fn covers(&self, instruction: Issued) -> bool {
        instruction.number <= self.0[usize::from(instruction.thread)][instruction.unit as usize]
    }

    pub fn includes(&self, other: &Finished) -> bool {
        self.0.as_flattened().iter().zip(other.0.as_flattened()).all(|(own, theirs)| own >= theirs)
    }

    pub fn learn(&mut self, other: &Finished) {
        let pairs = self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened());
        pairs.for_each(|(own, &theirs)| *own = theirs.max(*own));
    }
}

#[derive(Clone, Copy, Default)]
struct RowUse {
    write: Option<Issued>,
    reads: [Option<Issued>; 6],
}

pub(crate) struct Hazards {
    pub issued: [[u32; 6]; 3],
    pub finished: [Finished; 3],
    /// The instruction that each thread issued last.
    pub previous: [u32; 3],
    /// What comes along with each semaphore, and with each bank of SrcA and SrcB.
    pub semaphores: [Finished; 8],
    pub banks: [[Finished; 2]; 2],
    rows: [RowUse; DST_ROWS],
    /// Each thread's last ZEROACC, and each unit's last write to Dst for it.
    last_clears: [Option<Issued>; 3],
    last_writes: [[Option<Issued>; 6]; 3],
    /// Whether the latest instruction was one of those, and may have met the other kind in any rows.
    pub clear_met_write: bool,
    /// For each state, each unit's last use of it.
    states: [[Option<Issued>; 6]; 2],
    scalar_writes: [[Option<Issued>; 64]; 3],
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
            rows: [RowUse::default(); DST_ROWS],
            last_clears: [None; 3],
            last_writes: Default::default(),
            clear_met_write: false,
            states: Default::default(),
            scalar_writes: [[None; 64]; 3],
            queued_registers: [0; 3],
            stored_registers: [0; 3],
        }
    }
}

impl Hazards {
    pub fn issue(&mut self, thread: usize, unit: Unit) -> Issued {
        self.issued[thread][unit as usize] += 1;
        Issued { unit, thread: thread as u8, number: self.issued[thread][unit as usize] }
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

    /// Whoever waits for the bank then knows that `instruction` is over.
    pub fn hand_over(&mut self, instruction: Issued, source: usize, bank: usize) {
        let news = &mut self.banks[source][bank];
        *news = self.finished[usize::from(instruction.thread)];
        news.0[usize::from(instruction.thread)][instruction.unit as usize] = instruction.number;
    }

    /// The unit of an earlier instruction that may still be running beside `instruction`.
    fn overlaps(&self, instruction: Issued, earlier: Option<Issued>) -> Option<Unit> {
        let finished = &self.finished[usize::from(instruction.thread)];
        earlier
            .filter(|&earlier| earlier.unit != instruction.unit && !finished.covers(earlier))
            .map(|earlier| earlier.unit)
    }

    pub fn use_dst(&mut self, instruction: Issued, rows: Range<usize>, writes: bool) -> Result<(), Refusal> {
        if writes {
            self.clear_met_write |= self.last_clears.iter().any(|&clear| self.overlaps(instruction, clear).is_some());
            self.last_writes[usize::from(instruction.thread)][instruction.unit as usize] = Some(instruction);
        }
        for row in rows {
            let RowUse { write, reads } = self.rows[row];
            let reads = if writes { &reads[..] } else { &[] };
            if let Some(unit) = reads.iter().chain([&write]).find_map(|&earlier| self.overlaps(instruction, earlier)) {
                refuse!(
                    "race: row {row} of Dst passes from the {unit:?} to the {:?} unit with no STALLWAIT",
                    instruction.unit
                );
            }
            if writes {
                self.rows[row] = RowUse { write: Some(instruction), reads: [None; 6] };
            } else {
                self.rows[row].reads[instruction.unit as usize] = Some(instruction);
            }
        }
        Ok(())
    }

    pub fn clear_dst(&mut self, instruction: Issued, rows: Range<usize>) -> Result<(), Refusal> {
        let writes = self.last_writes.as_flattened();
        self.clear_met_write |= writes.iter().any(|&write| self.overlaps(instruction, write).is_some());
        self.last_clears[usize::from(instruction.thread)] = Some(instruction);
        self.use_dst(instruction, rows, true)
    }

    /// A reset takes long enough for whatever was running to end.
    pub fn finish_all(&mut self) {
        self.finished = [Finished(self.issued); 3];
        (self.queued_registers, self.stored_registers, self.previous) = ([0; 3], [0; 3], [0; 3]);
    }

    /// Whether `unit` may still be at work for any thread, as far as this one knows.
    pub fn may_run(&self, thread: usize, unit: Unit) -> bool {
        (0..3).any(|other| self.issued[other][unit as usize] > self.finished[thread].0[other][unit as usize])
    }

    pub fn use_state(&mut self, instruction: Issued, state: usize) -> Result<(), Refusal> {
        let follows_write = self.previous[usize::from(instruction.thread)] >> 24 == 0xB0;
        require!(!follows_write, "race: the WRCFG just before has not taken effect; put a NOP after it");
        self.states[state][instruction.unit as usize] = Some(instruction);
        Ok(())
    }

    pub fn write_state(&self, thread: usize, state: usize, register: usize, units: &[Unit]) -> Result<(), Refusal> {
        for instruction in units.iter().filter_map(|&unit| self.states[state][unit as usize]) {
            require!(
                self.finished[thread].covers(instruction),
                "race: configuration register {register} changes with no STALLWAIT for the {:?} unit, which uses it",
                instruction.unit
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
        self.scalar_writes[thread][result] = Some(self.issue(thread, Unit::Scalar));
        Ok(())
    }

    pub fn configure_from(&mut self, thread: usize, register: usize) -> Result<(), Refusal> {
        let written =
            self.scalar_writes[thread][register].is_none_or(|instruction| self.finished[thread].covers(instruction));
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
