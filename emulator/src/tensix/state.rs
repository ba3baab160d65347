//! Configuration, thread settings and counters.
//!
//! On a card they hold whatever the last program left. Rather than act on junk, the hostile mode leaves them unset and
//! reports the first use. The registers that exist, and their fields, are those of ttsim's `tensix_regs.json`.

use super::Thread;
use crate::races::units::Unit;
use crate::{Refusal, field};

/// From here on, registers are shared by the two states.
const FIRST_SHARED: usize = 180;
const REGISTERS: usize = 224;
/// Any write to this zeroes the registers that are not shared.
const RESET_STATE: usize = 4;

pub(super) struct Configuration([[Option<u32>; REGISTERS]; 2]);

/// One of the two states.
#[derive(Clone, Copy)]
pub(super) struct State<'a> {
    registers: &'a [Option<u32>; REGISTERS],
    pub id: usize,
}

/// The units that act on a configuration register, if it can be written at all.
pub(super) fn users(register: usize) -> Option<&'static [Unit]> {
    Some(match register {
        0 => &[Unit::Matrix],
        1 | 2 | 220 => &[Unit::Matrix, Unit::Packer],
        12..=15 | 17 | 18 | 20 | 21 | 24 | 25 | 28..=31 | 68..=71 | 180..=183 => &[Unit::Packer],
        50 | 56 | 57 | 64 | 65 | 72 | 73 | 76 | 77 | 84 | 86 | 92 | 93 => &[Unit::UnpackerA],
        59 | 112 | 113 | 119..=121 | 124 | 125 => &[Unit::UnpackerB],
        RESET_STATE => &[Unit::Matrix, Unit::Packer, Unit::UnpackerA, Unit::UnpackerB],
        3 | 203..=212 | 221 | 222 => &[],
        _ => return None,
    })
}

impl Configuration {
    pub fn new(fresh: bool) -> Configuration {
        Configuration([[fresh.then_some(0); REGISTERS]; 2])
    }

    pub fn first_word(&self) -> u32 {
        self.0[0][0].unwrap_or(u32::MAX)
    }

    #[inline(always)]
    pub fn of(&self, thread: &Thread) -> Result<State<'_>, Refusal> {
        let strange = thread.settings.strange;
        require!(strange == 0, "thread register {} is only modelled as zero", strange.trailing_zeros());
        let id = thread.settings.get(0)? as usize & 1;
        Ok(State { registers: &self.0[id], id })
    }

    /// Returns the states that have changed.
    pub fn write(&mut self, state: usize, register: usize, value: u32) -> Result<std::ops::Range<usize>, Refusal> {
        let refused = match register {
            0 => 0x4200,
            1 => 0x7FFF,
            119 => !0x60_0000,
            212 | 221 | 222 => !0,
            _ => 0,
        };
        require!(value & refused == 0, "configuration register {register} cannot take {value:#x}");
        if register == RESET_STATE {
            self.0[state][..FIRST_SHARED].fill(Some(0));
        }
        let states = if register < FIRST_SHARED { state..state + 1 } else { 0..2 };
        self.0[states.clone()].iter_mut().for_each(|registers| registers[register] = Some(value));
        Ok(states)
    }
}

impl State<'_> {
    #[inline(always)]
    pub fn get(self, register: usize) -> Result<u32, Refusal> {
        let Some(value) = self.registers[register] else {
            refuse!("configuration register {register} of state {} is used but was never set", self.id)
        };
        Ok(value)
    }

    /// Insists that the bits under `mask` are `expected`, the only form that is modelled.
    #[inline(always)]
    pub fn expect(self, register: usize, mask: u32, expected: u32) -> Result<u32, Refusal> {
        let value = self.get(register)?;
        require!(
            value & mask == expected,
            "configuration register {register} is {value:#x}, but its bits {mask:#x} must be {expected:#x} here"
        );
        Ok(value)
    }
}

/// The registers that SETC16 writes.
pub(super) struct Settings {
    values: [Option<u16>; 56],
    /// A bit for each register that is not modelled and not zero.
    strange: u64,
}

impl Settings {
    pub fn new(fresh: bool) -> Settings {
        Settings { values: [fresh.then_some(0); 56], strange: 0 }
    }

    #[inline(always)]
    pub fn get(&self, register: usize) -> Result<u32, Refusal> {
        let Some(value) = self.values[register] else {
            refuse!("thread register {register} is used but was never set")
        };
        Ok(value.into())
    }

    pub fn set(&mut self, register: usize, value: u16) -> Result<(), Refusal> {
        if matches!(register, 4 | 6 | 8..=11 | 20..=27 | 36 | 45 | 46 | 55) {
            self.strange = self.strange & !(1 << register) | u64::from(value != 0) << register;
            return Ok(());
        }
        require!(
            matches!(register, 0..=3 | 5 | 7 | 12..=19 | 28..=35 | 37..=41 | 47..=54),
            "unknown thread register {register}"
        );
        require!(register < 47 || value == 0, "biased address modes are not modelled");
        self.values[register] = Some(value);
        Ok(())
    }
}

/// A count, and the mark that a carriage return goes back to.
#[derive(Clone, Copy)]
pub(super) struct Counter {
    value: u32,
    mark: u32,
    is_set: bool,
}

impl Counter {
    pub fn new(is_set: bool) -> Counter {
        Counter { value: 0, mark: 0, is_set }
    }

    #[inline(always)]
    pub fn get(self, name: &str) -> Result<u32, Refusal> {
        require!(self.is_set, "the {name} counter is used but was never set");
        Ok(self.value)
    }

    pub fn fits_a_byte(self) -> bool {
        !self.is_set || self.value < 256
    }

    /// The count times a stride. Either may be unset if the other is zero.
    #[inline(always)]
    pub fn times(self, name: &str, stride: impl FnOnce() -> Result<u32, Refusal>) -> Result<u32, Refusal> {
        if self.is_set && self.value == 0 {
            return Ok(0);
        }
        match stride()? {
            0 => Ok(0),
            stride => Ok(self.get(name)?.wrapping_mul(stride)),
        }
    }

    pub fn set(&mut self, value: u32) {
        *self = Counter { value, mark: value, is_set: true };
    }

    #[inline(always)]
    pub fn add(&mut self, step: u32, mask: u32) {
        self.value = (self.value + step) & mask;
    }

    /// Steps from the mark, which moves along.
    pub fn add_to_mark(&mut self, step: u32, mask: u32) {
        self.mark = (self.mark + step) & mask;
        self.value = self.mark;
    }

    /// An address mode's field: a step of `width` bits, then a carriage return bit, then a bit that clears.
    #[inline(always)]
    pub fn apply(&mut self, bits: u32, width: u32, mask: u32) {
        match field(bits, width, 2) {
            0 => self.add(field(bits, 0, width), mask),
            1 => self.add_to_mark(field(bits, 0, width), mask),
            _ => self.set(0),
        }
    }
}

/// Of X, Y, Z and W.
pub(super) const ADDRESS_MASKS: [u32; 4] = [0x3FFFF, 0x1FFF, 0xFF, 0xFF];

impl Thread {
    /// The row of Dst that an instruction of the matrix unit or the SFPU means.
    #[inline(always)]
    pub(super) fn dst_row(&self, word: u32) -> Result<usize, Refusal> {
        Ok((field(word, 0, 10) + self.rows[2].get("Dst row")? + self.settings.get(1)?) as usize % 1024)
    }

    #[inline(always)]
    pub(super) fn apply_address_mode(&mut self, mode: u32, steps_phase: bool) -> Result<(), Refusal> {
        let (sources, dst) = (self.settings.get(12 + mode as usize)?, self.settings.get(28 + mode as usize)?);
        if sources | dst == 0 {
            return Ok(());
        }
        require!(dst & 0x1000 == 0, "an address mode that copies Dst's counter to its mark is not modelled");
        self.rows[0].apply(sources, 6, 63);
        self.rows[1].apply(sources >> 8, 6, 63);
        self.rows[2].apply(dst, 10, 1023);
        if steps_phase && dst & 0x8000 != 0 {
            self.rows[3].set(0);
        } else if steps_phase {
            self.rows[3].add(field(dst, 13, 2), 3);
        }
        Ok(())
    }
}
