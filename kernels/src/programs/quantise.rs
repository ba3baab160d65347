//! Turns 256 activations into the integers that the matrix unit takes; see [`vttc_plan::activations`].

use std::array::from_fn;

use vttc_ir::Precision;
use vttc_plan::activations::{self, Activations, DIGIT_BYTES, FROM_DIGIT, OCTET, OCTET_UNITS_BYTES, RUN_ROWS};
use vttc_plan::lane::Packing;
use vttc_plan::lane::functions::ROUNDER;

use crate::builder::{Builder, Scalar, Slots, Vector};

/// 2^-125, which cancels the exponent of the weights' codes.
const TO_SRC_B: f32 = 1.0 / FROM_DIGIT;
/// Keeps the reciprocal of an all-zero block's maximum finite.
const LEAST_MAXIMUM: f32 = 1e-30;

pub fn digits(precision: Precision) -> u32 {
    match precision {
        Precision::Balanced => 1,
        Precision::Exact => 2,
    }
}

/// Quantises the eight slots of `values`. Returns eight slots for each digit, and then two of the unit.
fn quantise<'b>(b: &'b Builder, values: Slots<'b>, digits: u32) -> Slots<'b> {
    let (maxima, whole) = (b.slots(4), b.slots(8 * digits as usize + 2));
    for run in 0..4 {
        maxima.at(run).set(values.at(2 * run).abs().max(values.at(2 * run + 1).abs()).row_max());
    }
    let maximum = maxima.iter().reduce(Vector::max).expect("four runs").column_max().max(LEAST_MAXIMUM);
    let steps = f32::from(activations::largest(digits));
    whole.part(8 * digits as usize, 2).fill(maximum * (1.0 / steps));
    let inverse = maximum.reciprocal() * steps;
    for run in 0..4 {
        // Adding 1.5 * 2^(23 + s) and taking it off again rounds to a multiple of 2^s.
        let rounder = match digits {
            1 => [0.125, 0.25, 0.5].into_iter().fold(b.constant(ROUNDER), |rounder, share: f32| {
                (maxima.at(run).greater(maximum * share) & 1u32 << 23).int_add(rounder)
            }),
            _ => b.constant(128.0 * ROUNDER),
        };
        for index in [2 * run, 2 * run + 1] {
            let scaled = values.at(index) * inverse;
            let high = (scaled + rounder) - rounder;
            whole.at(index).set(high * TO_SRC_B);
            if digits == 2 {
                whole.at(8 + index).set(((scaled + ROUNDER) - ROUNDER - high) * TO_SRC_B);
            }
        }
    }
    whole
}

/// Quantises the eight slots of `values` and writes them as a record of `operand`.
pub fn lone_token<'b>(b: &'b Builder, values: Slots<'b>, precision: Precision, operand: u8, record: Scalar<'b>) {
    let layout = Activations { tokens: 1, digits: digits(precision) };
    let (whole, image) = (quantise(b, values, layout.digits), b.slots(64));
    let units = whole.part(8 * layout.digits as usize, 2);
    let staged = b.scratch(layout.unit_offset(0) as usize + units.bytes());
    units.flush(staged + layout.unit_offset(0));
    for digit in 0..layout.digits {
        lone_token_image(b, whole.part(8 * digit as usize, 8), image);
        image.flush_as(staged + DIGIT_BYTES * digit, Packing::Bf16);
    }
    b.write(operand, record, 0u32, layout.record_bytes(), staged);
}

/// Quantises the eight slots that `values` gives for each of `rows`, and writes them as an octet of a record.
pub fn octet<'b>(
    b: &'b Builder,
    layout: Activations,
    operand: u8,
    [record, octet, rows]: [Scalar<'b>; 3],
    values: impl FnOnce(Scalar<'b>) -> Slots<'b>,
) {
    let (vectors, runs) = (8 * layout.digits as usize, layout.runs());
    let quad = b.slots(4 * (vectors + 2));
    let tokens_at = b.scratch(2 * quad.bytes());
    b.each(rows, |row| quantise(b, values(row), layout.digits).flush((row % 2u32 * 4u32 + row / 2u32) * (quad.bytes() / 4) + tokens_at));

    // In the image, each slice has a pair of slots for each four tokens.
    let (image, units) = (b.slots(8 * runs as usize), b.slots(2));
    for half in 0..2 {
        quad.fetch(tokens_at + (half * quad.bytes()) as u32);
        let tokens = |index: usize| from_fn(|token| quad.at(token * (vectors + 2) + index));
        let slot = |slice: usize, parity: usize| image.at(4 * slice + 2 * half + parity);
        for first in (0..vectors).step_by(2) {
            for (parity, slices) in [0, 1].map(|parity| b.transpose(tokens(first + parity))).into_iter().enumerate() {
                (0..4).for_each(|slice| slot(2 * first + slice, parity).set(slices[slice]));
            }
        }
        units.at(half).set(b.stack(tokens(vectors)));
        if layout.has_sums() {
            (0..2).for_each(|parity| sums(b, &slot, parity));
        }
    }

    let (exponents_at, units_at) = (b.scratch(17 * (RUN_ROWS * runs) as usize), b.scratch(units.bytes()));
    image.flush_as(exponents_at, Packing::Bfp8);
    units.flush(units_at);
    b.each(runs, |run| {
        let (own, row) = (run * RUN_ROWS, (run * layout.octets() + octet) * RUN_ROWS);
        b.write(operand, record, row, RUN_ROWS, own + exponents_at);
        b.write(operand, record, row * 16u32 + layout.rows(), 16 * RUN_ROWS, own * 16u32 + (exponents_at + RUN_ROWS * runs));
    });
    b.write(operand, record, octet * OCTET_UNITS_BYTES + layout.unit_offset(0), 32 * OCTET, units_at);
}

/// Fills the even or the odd columns of the run of sums. `slot` takes a slice and a parity.
fn sums<'b>(b: &'b Builder, slot: &dyn Fn(usize, usize) -> Vector<'b>, parity: usize) {
    let below = |limit: u32, value: Vector<'b>| b.constant(limit).greater(value);
    let in_own_lanes = (parity..8).step_by(2).map(|run| {
        let sum = (slot(2 * run, 0) + slot(2 * run, 1)) + (slot(2 * run + 1, 0) + slot(2 * run + 1, 1));
        sum.row_sum() & below(1, b.word_index() & 6u32 ^ (run as u32 & 6))
    });
    let sums = in_own_lanes.reduce(|a, b| a | b).expect("four runs") * FROM_DIGIT;
    let nearest = |value: Vector<'b>, step: f32| (value + step * ROUNDER) - step * ROUNDER;
    let high = nearest(sums, 4096.0);
    let middle = nearest(sums - high, 64.0);
    let first_eight = below(8, b.word_index() & 14u32);
    slot(16, parity).set(first_eight.select(sums - high - middle, middle * (1.0 / 64.0)));
    slot(17, parity).set(high & first_eight);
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
