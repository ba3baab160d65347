//! The instructions that move no data: scalar arithmetic, configuration, address counters, waits and semaphores.

use super::state::{ADDRESS_MASKS, users};
use super::{Semaphore, Stall, Tensix};
use crate::races::units::{CONDITIONS, Unit};
use crate::{Parameters, Refusal, field};

impl Tensix {
    pub(super) fn control_instruction(
        &mut self,
        index: usize,
        word: u32,
        parameters: &Parameters,
    ) -> Result<bool, Refusal> {
        match word >> 24 {
            0x45 => {
                let (register, shift) = (field(word, 1, 6) as usize, 16 * (word & 1));
                let kept = self.threads[index].registers[register] & !(0xFFFF << shift);
                self.scalar(index, register, kept | field(word, 8, 16) << shift, &[], parameters)?;
            }
            0x58 => {
                let [a, b, result] = [0, 6, 12].map(|low| field(word, low, 6) as usize);
                let registers = &self.threads[index].registers;
                self.scalar(index, result, registers[a].wrapping_add(registers[b]), &[a, b], parameters)?;
            }
            0xB0 => self.configure(index, word)?,
            0xB2 => self.threads[index].settings.set(field(word, 16, 8) as usize, word as u16)?,
            0xA2 => return self.stall(index, word, parameters),
            0xA3..=0xA6 => return self.semaphore(index, word, parameters),
            _ => self.set_addresses(index, word)?,
        }
        Ok(true)
    }

    fn scalar(
        &mut self,
        index: usize,
        result: usize,
        value: u32,
        operands: &[usize],
        parameters: &Parameters,
    ) -> Result<(), Refusal> {
        if let Some(hazards) = &mut self.hazards {
            hazards.scalar(index, result, operands)?;
        }
        self.threads[index].registers[result] = value;
        let start = self.enter(index, Unit::Scalar, 0);
        let done = start + if operands.is_empty() { 1 } else { parameters.scalar_latency };
        self.occupy(index, Unit::Scalar, done, done);
        Ok(())
    }

    fn configure(&mut self, index: usize, word: u32) -> Result<(), Refusal> {
        let (first, source) = (field(word, 0, 11) as usize, field(word, 16, 6) as usize);
        let count = if word & 0x8000 == 0 { 1 } else { 4 };
        require!(first % count == 0 && source % count == 0, "a WRCFG of four registers must be aligned");
        let state = self.configuration.of(&self.threads[index])?.id;
        for (register, source) in (first..first + count).zip(source..) {
            let Some(units) = users(register) else { refuse!("unknown configuration register {register}") };
            let states = self.configuration.write(state, register, self.threads[index].registers[source])?;
            if let Some(hazards) = &mut self.hazards {
                hazards.configure_from(index, source)?;
                states.into_iter().try_for_each(|state| hazards.write_state(index, state, register, units))?;
            }
        }
        Ok(())
    }

    fn set_addresses(&mut self, index: usize, word: u32) -> Result<(), Refusal> {
        let opcode = word >> 24;
        let sets_nothing = field(word, 21, 3) == 0 || matches!(opcode, 0x51 | 0x54) && word & 15 == 0;
        require!(!sets_nothing, "the instruction {word:#010x} selects no address counter");
        for unit in (0..3).filter(|unit| word >> (21 + unit) & 1 != 0) {
            let channels = &mut self.threads[index].addresses[unit];
            match opcode {
                0x50 => {
                    let dimension = field(word, 18, 2) as usize;
                    channels[field(word, 20, 1) as usize][dimension].set(word & 0xFFFF & ADDRESS_MASKS[dimension]);
                }
                0x5E => {
                    channels[0][0].set(field(word, 0, 10));
                    channels[1][0].set(field(word, 10, 10));
                }
                _ => {
                    let first = if opcode == 0x51 { 0 } else { 2 };
                    for bit in (0..4).filter(|bit| word >> bit & 1 != 0) {
                        channels[bit / 2][first + bit % 2].set(field(word, 6 + 3 * bit as u32, 3));
                    }
                }
            }
        }
        Ok(())
    }

    fn stall(&mut self, index: usize, word: u32, parameters: &Parameters) -> Result<bool, Refusal> {
        let (blocks, conditions) = (field(word, 15, 9), field(word, 0, 12));
        require!(blocks != 0 && conditions != 0, "a STALLWAIT must block something and wait for something");
        require!(
            conditions & CONDITIONS[Unit::Packer as usize] == 0 || self.held_pack.is_none_or(|held| held.0 != index),
            "this wait never ends: a PACR of four 32-bit rows stays in the packer until the next, unless it has Last set"
        );
        let thread = &mut self.threads[index];
        let mut until = thread.time;
        for (which, source) in self.sources.iter().enumerate() {
            if conditions & 0x80 << which != 0 {
                if !source.with_matrix_unit[source.matrix_bank] {
                    return Ok(false);
                }
                until = until.max(source.handed_over[source.matrix_bank]);
                if let Some(hazards) = &mut self.hazards {
                    hazards.finished[index].learn(&hazards.banks[which][source.matrix_bank]);
                }
            }
        }
        for (done, condition) in thread.done.into_iter().zip(CONDITIONS) {
            until = until.max(if conditions & condition != 0 { done } else { 0 });
        }
        let issued = self.hazards.as_ref().map_or([0; 6], |hazards| hazards.issued[index]);
        thread.stall = Some(Stall { blocks, until: until + parameters.stall_release, conditions, issued });
        Ok(true)
    }

    fn semaphore(&mut self, index: usize, word: u32, parameters: &Parameters) -> Result<bool, Refusal> {
        require!(field(word, 2, 8).is_power_of_two(), "the instruction {word:#010x} must select one semaphore");
        let (which, time) = (field(word, 2, 8).trailing_zeros() as usize, &mut self.threads[index].time);
        if word >> 24 == 0xA3 {
            let (value, most) = (field(word, 16, 4), field(word, 20, 4));
            require!(value <= most, "semaphore {which} starts above its maximum");
            self.semaphores[which] = Some(Semaphore { value, most, changed: *time });
            return Ok(true);
        }
        let Some(semaphore) = &mut self.semaphores[which] else { refuse!("semaphore {which} was never initialised") };
        if word >> 24 == 0xA6 {
            require!(matches!(word & 3, 1 | 2), "a SEMWAIT waits either while zero or while at the maximum");
            let waits = if word & 3 == 1 { semaphore.value == 0 } else { semaphore.value >= semaphore.most };
            if waits {
                return Ok(false);
            }
            *time = (*time).max(semaphore.changed + parameters.stall_release);
            if let Some(hazards) = &mut self.hazards {
                hazards.finished[index].learn(&hazards.semaphores[which]);
            }
            return Ok(true);
        }
        let value = if word >> 24 == 0xA4 { semaphore.value + 1 } else { semaphore.value.wrapping_sub(1) };
        require!(value <= semaphore.most, "semaphore {which} leaves its range of 0 to {}", semaphore.most);
        // Only a step away from a limit can end a wait.
        if semaphore.value == 0 || semaphore.value == semaphore.most {
            semaphore.changed = *time;
        }
        semaphore.value = value;
        if let Some(hazards) = &mut self.hazards {
            hazards.semaphores[which].learn(&hazards.finished[index]);
        }
        Ok(true)
    }
}
