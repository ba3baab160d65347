//! Rounds 256 values of a row to digits, as a core's quantiser does, and stores those; see [`vttc_plan::activations`].

use vttc_plan::Access;
use vttc_plan::activations::*;
use vttc_plan::lane::Digits;
use vttc_plan::lane::functions::{ROUNDER, reciprocal};
use zerocopy::{IntoBytes, transmute, transmute_ref};

use super::{Values, sum_of_rows};
use crate::host::backend::Backend;
use crate::host::lanes::{bfp8_code, exponent};
use crate::host::memory::Memory;
use crate::host::vectors::{Arithmetic, add, lanes, mul};

const MAGNITUDE: u32 = 0x7FFF_FFFF;

/// Which 256 values of which result.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub layout: Activations,
    pub result: &'a Access,
    pub row: u32,
    pub block: u32,
    pub memory: &'a Memory,
}

impl Place<'_> {
    /// The record that has a slice, and the slice's index there.
    #[inline(always)]
    fn record(self, slice: u32) -> (u32, u32) {
        let (part, parts, slice) = match self.layout.record_columns() / 16 {
            16 => (0, 1, slice),
            _ => (slice / 8, 2, slice % 8),
        };
        ((self.block * parts + part) * self.layout.panels() + self.row / PANEL, slice)
    }

    #[inline(always)]
    fn write_row(self, record: u32, row: u32, words: &[u32; 16], top: u32) -> Result<(), String> {
        let codes: [u8; 16] = lanes!(16, |i| bfp8_code(words[i], top) as u8);
        self.memory.write(self.result, record, row as usize, &[top as u8])?;
        self.memory.write(self.result, record, (self.layout.rows() + 16 * row) as usize, &codes)
    }

    #[inline(always)]
    fn write_digit<B: Backend>(self, digit: u32, slice: u32, whole: &[f32; 16]) -> Result<(), String> {
        let (layout, (record, slice)) = (self.layout, self.record(slice));
        let factor = if layout.has_panels() { 1.0 } else { 1.0 / FROM_DIGIT };
        let words: [u32; 16] = lanes!(16, |i| mul::<B>(whole[i], factor).to_bits());
        if layout.tokens == 1 {
            let halves: [u16; 16] = lanes!(16, |i| (words[i] >> 16) as u16);
            let offset = Activations::lone_slice(digit, slice) as usize;
            return self.memory.write(self.result, record, offset, halves.as_bytes());
        }
        self.write_row(record, layout.row(digit, slice, self.row), &words, exponent(largest_magnitude(&words)))
    }

    #[inline(always)]
    fn write_unit(self, unit: f32) -> Result<(), String> {
        if !self.layout.has_panels() {
            let offset = self.layout.unit_offset(self.row) as usize;
            return self.memory.write(self.result, self.block, offset, unit.as_bytes());
        }
        for part in 0..self.layout.digits {
            let (record, row) = (self.record(8 * part).0, self.layout.row(0, UNITS_SLICE, self.row));
            self.write_row(record, row, &[unit.to_bits(); 16], exponent(unit.to_bits()))?;
        }
        Ok(())
    }
}

#[inline(always)]
fn largest_magnitude(words: &[u32; 16]) -> u32 {
    let mut largest = 0;
    for word in words {
        largest = largest.max(word & MAGNITUDE);
    }
    largest
}

/// The largest sum of the magnitudes of 64 values.
#[inline(always)]
fn largest_sum<B: Backend>(values: &Values) -> f32 {
    let (runs, mut largest): (&[[[[f32; 2]; 8]; 4]; 4], u32) = (transmute_ref!(values), 0);
    for run in runs {
        let rows = lanes!(4, |row| lanes!(8, |i| add::<B>(run[row][i][0].abs(), run[row][i][1].abs())));
        largest = largest.max(sum_of_rows::<B>(&rows).to_bits());
    }
    f32::from_bits(largest)
}

/// The unit, and what takes a value to units. All numbers here are positive, so their bits are in their order.
#[inline(always)]
fn unit<B: Backend>(backend: B, values: &Values, maximum: f32, digits: Digits, largest: f32) -> (f32, f32) {
    let (finest, arithmetic) = (mul::<B>(maximum, 1.0 / largest), &mut Arithmetic(backend));
    let seven_bits = |unit: u32| unit.wrapping_add(0x1_FFFF) & !0x1_FFFF;
    let unit = match digits {
        Digits::Exact => {
            return (finest, mul::<B>(f32::from_bits(reciprocal(arithmetic, [maximum.to_bits(); 32])[0]), largest));
        }
        Digits::Fine => {
            let least = mul::<B>(largest_sum::<B>(values), 1.0 / MOST_FINE_BEFORE_ROUNDING);
            seven_bits(finest.to_bits().max(least.to_bits()))
        }
        Digits::Balanced => {
            let least = mul::<B>(largest_sum::<B>(values), 1.0 / MOST_BEFORE_ROUNDING);
            let (finest, least) = (seven_bits(finest.to_bits()), seven_bits(least.to_bits()));
            let doublings = (least.max(finest) - finest).wrapping_add(0x007F_FFFF) & 0x7F80_0000;
            finest.wrapping_add(doublings).min(least.max(mul::<B>(f32::from_bits(finest), 8.0).to_bits()))
        }
    };
    (f32::from_bits(unit), f32::from_bits(reciprocal(arithmetic, [unit; 32])[0]))
}

#[inline(always)]
pub fn write<B: Backend>(backend: B, values: &Values, digits: Digits, place: Place) -> Result<(), String> {
    let slices: &[[u32; 16]; 16] = transmute_ref!(values);
    let maxima: [u32; 16] = lanes!(16, |slice| largest_magnitude(&slices[slice]));
    let maximum = f32::from_bits(largest_magnitude(&maxima).max(LEAST_MAXIMUM.to_bits()));
    let (unit, inverse) = unit(backend, values, maximum, digits, largest(place.layout.digits).into());
    place.write_unit(unit)?;

    // Adding 2^s times the rounder and taking it off again rounds to a multiple of 2^s.
    let limits: [u32; 3] = lanes!(3, |doublings| mul::<B>(unit, f32::from(127u16 << doublings)).to_bits());
    let rounders: [f32; 16] = lanes!(16, |slice| {
        let [first, second, third] = lanes!(3, |i| u32::from(maxima[slice] > limits[i]));
        f32::from_bits(ROUNDER.to_bits() + (if digits == Digits::Balanced { first + second + third } else { 7 } << 23))
    });
    for (slice, (values, rounder)) in (0..).zip(slices.iter().zip(rounders)) {
        let values: [f32; 16] = transmute!(*values);
        let scaled: [f32; 16] = lanes!(16, |i| mul::<B>(values[i], inverse));
        let high: [f32; 16] = lanes!(16, |i| scaled[i] + rounder - rounder);
        place.write_digit::<B>(0, slice, &high)?;
        if digits != Digits::Balanced {
            place.write_digit::<B>(1, slice, &lanes!(16, |i| scaled[i] + ROUNDER - ROUNDER - high[i]))?;
        }
    }
    Ok(())
}
