//! Turns 256 activations into the integers that the matrix unit takes; see [`vttc_plan::tile::DIGIT_BYTES`].

use vttc_ir::Precision;
use vttc_plan::lane::functions::ROUNDER;
use vttc_plan::tile::{DIGIT_BYTES, activation_record_bytes};

use crate::builder::{Builder, Scalar, Slots, Vector};

/// 2^-125, which cancels the exponent of the weights' codes.
const TO_SRC_B: f32 = f32::from_bits(2 << 23);
/// Keeps the reciprocal of an all-zero block's maximum finite.
const LEAST_MAXIMUM: f32 = 1e-30;

pub fn digits(precision: Precision) -> u32 {
    match precision {
        Precision::Balanced => 1,
        Precision::Exact => 2,
    }
}

/// The largest whole number that an activation of this many digits can be.
pub fn largest_activation(digits: u32) -> u16 {
    if digits == 1 { 127 * 8 } else { 127 * 128 }
}

/// Quantises the eight slots of `values` and writes them as token `row` of a record of `operand`.
pub fn record<'b>(
    b: &'b Builder,
    values: Slots<'b>,
    precision: Precision,
    tokens: u32,
    operand: u8,
    [record, row]: [Scalar<'b>; 2],
) {
    let (maxima, whole, units) = (b.slots(4), b.slots(8 * digits(precision) as usize), b.slots(2));
    for run in 0..4 {
        maxima.at(run).set(values.at(2 * run).abs().max(values.at(2 * run + 1).abs()).row_max());
    }
    let maximum = maxima.iter().reduce(Vector::max).expect("four runs").column_max().max(LEAST_MAXIMUM);
    let steps = f32::from(largest_activation(digits(precision)));
    units.fill(maximum * (1.0 / steps));
    let inverse = maximum.reciprocal() * steps;
    for run in 0..4 {
        // Adding 1.5 * 2^(23 + s) and taking it off again rounds to a multiple of 2^s.
        let rounder = match precision {
            Precision::Exact => b.constant(128.0 * ROUNDER),
            Precision::Balanced => [0.125, 0.25, 0.5].into_iter().fold(b.constant(ROUNDER), |rounder, share: f32| {
                (maxima.at(run).greater(maximum * share) & 1u32 << 23).int_add(rounder)
            }),
        };
        for index in [2 * run, 2 * run + 1] {
            let scaled = values.at(index) * inverse;
            let high = (scaled + rounder) - rounder;
            whole.at(index).set(high * TO_SRC_B);
            if precision == Precision::Exact {
                whole.at(8 + index).set(((scaled + ROUNDER) - ROUNDER - high) * TO_SRC_B);
            }
        }
    }

    let units_at = DIGIT_BYTES * digits(precision);
    let staged = b.scratch(units_at as usize + units.bytes());
    units.flush(staged + units_at);
    if tokens == 1 {
        let image = b.slots(64);
        for digit in 0..digits(precision) {
            lone_token_image(b, whole.part(8 * digit as usize, 8), image);
            image.flush_as(staged + DIGIT_BYTES * digit, true);
        }
        return b.write(operand, record, 0u32, activation_record_bytes(1, digits(precision)), staged);
    }
    whole.flush_as(staged, true);
    let (offset, slice) = (b.variable(row * 32u32), b.variable(staged));
    b.repeat(|| {
        b.write(operand, record, offset, 32u32, slice);
        offset.increase(256u32);
        slice.increase(32u32);
        offset.less(units_at)
    });
    b.write(operand, record, row * 64u32 + units_at, 64u32, staged + units_at);
}

/// Gives each slice eight rows, of which the first four are zero but for the one that its span's sum goes to.
fn lone_token_image<'b>(b: &'b Builder, whole: Slots<'b>, image: Slots<'b>) {
    for span in 0..8 {
        let alone = [0, 1].map(|parity| {
            b.transpose(std::array::from_fn(|row| {
                if row == span % 4 { whole.at(span / 2 * 2 + parity) } else { b.constant(0.0) }
            }))
        });
        for slice in [2 * span, 2 * span + 1] {
            (0..2).for_each(|parity| image.at(4 * slice + parity).set(alone[parity][slice % 4]));
        }
    }
}
