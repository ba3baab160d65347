//! Turns 256 activations into the integers that the matrix unit takes; see [`vttc_plan::activations`].

use std::array::from_fn;

use vttc_ir::Precision;
use vttc_plan::activations::{self, Activations, DIGIT_BYTES, FROM_DIGIT, OCTET_UNITS_BYTES, RUN_ROWS};
use vttc_plan::lane::Packing;
use vttc_plan::lane::functions::ROUNDER;
use vttc_plan::tile::TILE_COLUMNS;

use super::packed::Packed;
use crate::builder::{Builder, Cells, Scalar, Vector};
use crate::{Name, Records};

/// 2^-125, which cancels the exponent of the weights' codes.
const TO_SRC_B: f32 = 1.0 / FROM_DIGIT;
/// Keeps the reciprocal of an all-zero block's maximum finite.
const LEAST_MAXIMUM: f32 = 1e-30;

/// How many digits an activation has: one of 8 bits, or two that make 15.
pub fn digits(precision: Precision) -> u32 {
    match precision {
        Precision::Balanced => 1,
        Precision::Exact => 2,
    }
}

/// Quantised activations of this width, as an operand.
pub fn records(layout: Activations, width: usize) -> Records {
    Records::list(layout.record_bytes() as usize, width.div_ceil(TILE_COLUMNS))
}

/// The unit for values up to a maximum, and what turns them into units.
fn unit_and_inverse(maximum: Vector<'_>, digits: u32) -> (Vector<'_>, Vector<'_>) {
    let largest = f32::from(activations::largest(digits));
    (maximum * (1.0 / largest), maximum.reciprocal() * largest)
}

/// Adding 1.5 * 2^(23 + s) and taking it off again rounds to a multiple of 2^s. This is that number for a slice.
fn rounder<'b>(b: &'b Builder, own_maximum: Vector<'b>, maximum: Vector<'b>) -> Vector<'b> {
    [0.125, 0.25, 0.5].into_iter().fold(b.constant(ROUNDER), |rounder, share: f32| {
        (own_maximum.greater(maximum * share) & 1u32 << 23).int_add(rounder)
    })
}

/// The digits of values in units: one if there is a [`rounder`], and else two.
fn round<'b>(b: &'b Builder, scaled: Vector<'b>, rounder: Option<Vector<'b>>) -> Vec<Vector<'b>> {
    let coarse = rounder.unwrap_or(b.constant(128.0 * ROUNDER));
    let high = (scaled + coarse) - coarse;
    let low = rounder.is_none().then(|| (scaled + ROUNDER) - ROUNDER - high);
    [high].into_iter().chain(low).map(|digit| digit * TO_SRC_B).collect()
}

/// Quantises the eight cells of `values` and writes them as a record of `operand`.
pub fn lone_token<'b>(b: &'b Builder, values: Cells<'b>, precision: Precision, operand: Name, record: Scalar<'b>) {
    let layout = Activations { tokens: 1, digits: digits(precision) };
    let (maxima, whole, units) = (b.cells(4), b.cells(8 * layout.digits as usize), b.cells(2));
    for run in 0..4 {
        maxima.at(run).set(values.at(2 * run).abs().max(values.at(2 * run + 1).abs()).row_max());
    }
    let maximum = maxima.iter().reduce(Vector::max).expect("four runs").column_max().max(LEAST_MAXIMUM);
    let (unit, inverse) = unit_and_inverse(maximum, layout.digits);
    units.fill(unit);
    for run in 0..4 {
        let rounder = (layout.digits == 1).then(|| rounder(b, maxima.at(run), maximum));
        for index in [2 * run, 2 * run + 1] {
            let digits = round(b, values.at(index) * inverse, rounder);
            digits.into_iter().enumerate().for_each(|(digit, value)| whole.at(8 * digit + index).set(value));
        }
    }

    let (staged, image) = (b.scratch(layout.unit_offset(0) as usize + units.bytes()), b.cells(64));
    units.flush(staged + layout.unit_offset(0));
    for digit in 0..layout.digits {
        lone_token_image(b, whole.part(8 * digit as usize, 8), image);
        image.flush_as(staged + DIGIT_BYTES * digit, Packing::Bf16);
    }
    b.write(operand, record, 0u32, layout.record_bytes(), staged);
}

/// An octet's part of a record, while it is made. The rows of its vectors are the even tokens, or the odd ones.
pub struct Octet<'b> {
    b: &'b Builder,
    layout: Activations,
    /// For each slice and half of the tokens, the even columns and the odd ones.
    image: Cells<'b>,
    units: Cells<'b>,
    packed: Packed<'b>,
    /// For eight slices.
    rounders: Cells<'b>,
}

impl<'b> Octet<'b> {
    pub fn new(b: &'b Builder, layout: Activations) -> Octet<'b> {
        let (image, units, rounders) = (b.cells(8 * layout.runs() as usize), b.cells(2), b.cells(8));
        Octet { b, layout, image, units, packed: Packed::new(b, 8), rounders }
    }

    fn cell(&self, half: usize, slice: usize, parity: usize) -> Vector<'b> {
        self.image.at(4 * slice + 2 * half + parity)
    }

    /// Quantises half of the tokens. `value` gives one of the eight vectors of one of the four.
    pub fn quantise(&self, half: usize, value: &dyn Fn(usize, usize) -> Vector<'b>) {
        let (b, cell) = (self.b, |slice: usize, parity: usize| self.cell(half, slice, parity));
        for run in 0..4 {
            let tokens = [0, 1].map(|parity| from_fn(|token| value(token, 2 * run + parity)));
            for (parity, slices) in tokens.map(|tokens| b.transpose(tokens)).into_iter().enumerate() {
                (0..4).for_each(|slice| cell(4 * run + slice, parity).set(slices[slice]));
            }
        }
        let maxima =
            [0, 8].map(|first| self.packed.row_maxima(&|at| cell(first + at, 0).abs().max(cell(first + at, 1).abs())));
        let maximum = maxima[0].max(maxima[1]).row_max().max(LEAST_MAXIMUM);
        let (unit, inverse) = unit_and_inverse(maximum, self.layout.digits);
        self.units.at(half).set(unit);
        for slice in 0..16 {
            let has_rounder = self.layout.digits == 1;
            if has_rounder && slice % 8 == 0 {
                self.packed.unpack(rounder(b, maxima[slice / 8], maximum), self.rounders);
            }
            for parity in 0..2 {
                let digits = round(b, cell(slice, parity) * inverse, has_rounder.then(|| self.rounders.at(slice % 8)));
                digits.into_iter().enumerate().for_each(|(digit, value)| cell(16 * digit + slice, parity).set(value));
            }
        }
        if self.layout.has_sums() {
            (0..2).for_each(|parity| self.sums(half, parity));
        }
    }

    /// Fills the even or the odd columns of the run of sums.
    fn sums(&self, half: usize, parity: usize) {
        let (b, cell) = (self.b, |slice: usize, parity: usize| self.cell(half, slice, parity));
        let of_run = |run: usize| (cell(2 * run, 0) + cell(2 * run, 1)) + (cell(2 * run + 1, 0) + cell(2 * run + 1, 1));
        let sums = self.packed.of_four().row_sums(&|index| of_run(2 * index + parity)) * FROM_DIGIT;
        let nearest = |value: Vector<'b>, unit: f32| (value + unit * ROUNDER) - unit * ROUNDER;
        let high = nearest(sums, 4096.0);
        let middle = nearest(sums - high, 64.0);
        let first_eight = b.constant(8u32).greater(b.word_index() & 14u32);
        cell(16, parity).set(first_eight.select(sums - high - middle, middle * (1.0 / 64.0)));
        cell(17, parity).set(high & first_eight);
    }

    pub fn write(&self, operand: Name, record: Scalar<'b>, octet: Scalar<'b>) {
        let Octet { b, layout, image, units, .. } = *self;
        let rows = RUN_ROWS * layout.runs();
        let (exponents_at, units_at) = (b.scratch(17 * rows as usize), b.scratch(units.bytes()));
        image.flush_as(exponents_at, Packing::Bfp8);
        units.flush(units_at);
        b.each(layout.runs(), |run| {
            let (own, row) = (run * RUN_ROWS, (run * layout.octets() + octet) * RUN_ROWS);
            b.write(operand, record, row, RUN_ROWS, own + exponents_at);
            b.write(operand, record, row * 16u32 + layout.rows(), 16 * RUN_ROWS, own * 16u32 + (exponents_at + rows));
        });
        b.write(operand, record, octet * OCTET_UNITS_BYTES + layout.unit_offset(0), OCTET_UNITS_BYTES, units_at);
    }
}

/// Gives each slice eight rows, of which the first four are zero but for the one that its span's sum goes to.
fn lone_token_image<'b>(b: &'b Builder, whole: Cells<'b>, image: Cells<'b>) {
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
