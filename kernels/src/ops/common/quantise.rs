//! Turns 256 activations into the integers that the matrix unit takes; see [`vttc_plan::activations`].

use std::array::from_fn;

use vttc_ir::Precision;
use vttc_isa::noc::MAX_BYTES;
use vttc_plan::activations::{
    self, Activations, DIGIT_BYTES, FROM_DIGIT, LEAST_MAXIMUM, MOST_BEFORE_ROUNDING, MOST_FINE_BEFORE_ROUNDING, OCTET,
    OCTET_UNITS_BYTES, PANEL, PANEL_ROWS, RUN_ROWS, SUMS_SLICE, UNITS_SLICE,
};
use vttc_plan::lane::Packing;
use vttc_plan::lane::functions::ROUNDER;

use super::packed::{Packed, rotate};
use crate::builder::{Builder, Cells, Scalar, Vector};
use crate::resident::ANNOUNCED_BYTES;
use crate::{Name, Records};

/// 2^-125, which cancels the exponent of the weights' codes.
const TO_SRC_B: f32 = 1.0 / FROM_DIGIT;

/// For each of these that a slice's maximum exceeds, in units, its spacing doubles.
const SPACED: [f32; 3] = [127.0, 254.0, 508.0];

/// Of a panel.
const RECORD_SLICES: u32 = UNITS_SLICE + 1;

/// How many digits an activation has: one of 8 bits, or two that make 15.
pub fn digits(precision: Precision) -> u32 {
    match precision {
        Precision::Balanced => 1,
        Precision::Exact | Precision::Fine => 2,
    }
}

/// Quantised activations of this width, as an operand.
pub fn records(layout: Activations, width: usize) -> Records {
    Records::list(layout.record_bytes() as usize, layout.records(width))
}

/// Whether a narrow product starts before all of them have reached its core. A few arrive with the barrier's release.
pub fn is_pumped(layout: Activations, width: usize) -> bool {
    layout.tokens > 1 || layout.record_bytes() * layout.records(width) as u32 > ANNOUNCED_BYTES + MAX_BYTES
}

struct Unit<'b> {
    unit: Vector<'b>,
    inverse: Vector<'b>,
}

/// `sum` is the largest sum of the magnitudes of 64 values, which bounds all but exact digits; see [`Precision`].
fn unit<'b>(maximum: Vector<'b>, sum: impl FnOnce() -> Vector<'b>, precision: Precision) -> Unit<'b> {
    let largest = f32::from(activations::largest(digits(precision)));
    let finest = maximum * (1.0 / largest);
    // With seven bits, the matrix unit can carry a unit into Dst.
    let seven_bits = |unit: Vector<'b>| unit.int_add(0x1_FFFFu32) & !0x1_FFFFu32;
    if precision == Precision::Exact {
        return Unit { unit: finest, inverse: maximum.reciprocal() * largest };
    } else if precision == Precision::Fine {
        let unit = seven_bits(finest.max(sum() * (1.0 / MOST_FINE_BEFORE_ROUNDING)));
        return Unit { unit, inverse: unit.reciprocal() };
    }
    let [finest, least] = [finest, sum() * (1.0 / MOST_BEFORE_ROUNDING)].map(seven_bits);
    let doublings = least.max(finest).int_add(!finest).int_add(1u32 << 23) & 0x7F80_0000u32;
    let unit = finest.int_add(doublings).min(least.max(finest * 8.0));
    Unit { unit, inverse: unit.reciprocal() }
}

/// Adding 1.5 * 2^(23 + s) and taking it off again rounds to a multiple of 2^s. This is that number for a slice.
fn rounder<'b>(b: &'b Builder, own_maximum: Vector<'b>, unit: Vector<'b>) -> Vector<'b> {
    SPACED
        .into_iter()
        .fold(b.constant(ROUNDER), |rounder, units| (own_maximum.greater(unit * units) & 1u32 << 23).int_add(rounder))
}

/// The digits of values in units: one if there is a [`rounder`], and else two.
fn round<'b>(b: &'b Builder, scaled: Vector<'b>, rounder: Option<Vector<'b>>, layout: Activations) -> Vec<Vector<'b>> {
    let coarse = rounder.unwrap_or(b.constant(128.0 * ROUNDER));
    let high = (scaled + coarse) - coarse;
    let low = rounder.is_none().then(|| (scaled + ROUNDER) - ROUNDER - high);
    [high].into_iter().chain(low).map(|digit| if layout.has_panels() { digit } else { digit * TO_SRC_B }).collect()
}

/// Quantises the eight cells of `values` and writes them as a record of `operand`.
pub fn lone_token<'b>(b: &'b Builder, values: Cells<'b>, precision: Precision, operand: Name, record: Scalar<'b>) {
    let layout = Activations { tokens: 1, digits: digits(precision) };
    let (maxima, whole, units) = (b.cells(4), b.cells(8 * layout.digits as usize), b.cells(2));
    let sums = b.cells(4);
    for run in 0..4 {
        let [even, odd] = [0, 1].map(|parity| values.at(2 * run + parity).abs());
        sums.at(run).set(even + odd);
        maxima.at(run).set(even.max(odd).row_max());
    }
    let maximum = maxima.iter().reduce(Vector::max).expect("four runs").column_max().max(LEAST_MAXIMUM);
    let sum = || {
        let [first, second, third, fourth] = b.transpose(from_fn(|run| sums.at(run)));
        ((first + second) + (third + fourth)).row_sum().column_max()
    };
    let Unit { unit, inverse } = unit(maximum, sum, precision);
    units.fill(unit);
    for run in 0..4 {
        let rounder = (layout.digits == 1).then(|| rounder(b, maxima.at(run), unit));
        for index in [2 * run, 2 * run + 1] {
            let digits = round(b, values.at(index) * inverse, rounder, layout);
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
    precision: Precision,
    /// For each slice and half of the tokens, the even columns and the odd ones. Two digits of a panel fill two records.
    image: Cells<'b>,
    units: Cells<'b>,
    packed: Packed<'b>,
    /// For eight slices, the larger of each lane's two magnitudes.
    larger: Cells<'b>,
    /// Four to the power of each lane's place in its row.
    fields: Cells<'b>,
    /// For each 64 columns, what its magnitudes add up to in each lane.
    magnitudes: Cells<'b>,
    /// The image, with a slice to spare on each side if it is a panel's.
    padded: Cells<'b>,
}

impl<'b> Octet<'b> {
    pub fn new(b: &'b Builder, tokens: u32, precision: Precision) -> Octet<'b> {
        let layout = Activations { tokens, digits: digits(precision) };
        let slices = if layout.has_panels() { RECORD_SLICES * layout.digits } else { 2 * layout.runs() };
        let (cells, spare) = (4 * slices as usize, 4 * usize::from(layout.has_panels()));
        let (padded, units, larger, magnitudes) =
            (b.cells(cells + 2 * spare), b.cells(if layout.has_panels() { 0 } else { 2 }), b.cells(8), b.cells(4));
        let fields = b.cells(usize::from(layout.digits == 1));
        for fields in fields.iter() {
            let as_float = ((b.word_index() & 14u32) << 23).int_add(1f32.to_bits());
            fields.set((as_float + ROUNDER) & 0xFFFFu32);
        }
        Octet {
            b,
            layout,
            precision,
            image: padded.part(spare, cells),
            units,
            packed: Packed::new(b, 8),
            larger,
            fields,
            magnitudes,
            padded,
        }
    }

    fn cell(&self, half: usize, slice: usize, parity: usize) -> Vector<'b> {
        self.image.at(4 * slice + 2 * half + parity)
    }

    /// Where the image has a digit of one of the 16 slices.
    fn place(&self, digit: usize, slice: usize) -> usize {
        let each = self.layout.record_columns() / 16;
        slice / each * RECORD_SLICES as usize + digit * each + slice % each
    }

    /// The cells that take the values of eight slices before [`Octet::quantise_slices`]: the first eight, or the last.
    pub fn eight_slices(&self, which: usize) -> Cells<'b> {
        self.image.part(4 * self.place(0, 8 * which), 32)
    }

    /// Quantises half of the tokens. `value` gives one of the eight vectors of one of the four.
    pub fn quantise(&self, half: usize, value: &dyn Fn(usize, usize) -> Vector<'b>) {
        self.quantise_slices(half, &|run| {
            let tokens = [0, 1].map(|parity| from_fn(|token| value(token, 2 * run + parity)));
            let turned = tokens.map(|tokens| self.b.transpose(tokens));
            for (slice, parity) in (0..4).flat_map(|slice| [(slice, 0), (slice, 1)]) {
                self.cell(half, self.place(0, 4 * run + slice), parity).set(turned[parity][slice]);
            }
        });
    }

    /// The same for values that are in the image. `before` is called before each run of four slices is read.
    pub fn quantise_slices(&self, half: usize, before: &dyn Fn(usize)) {
        let (b, cell) = (self.b, |slice: usize, parity: usize| self.cell(half, self.place(0, slice), parity));
        let mut maxima = Vec::new();
        for run in 0..4 {
            before(run);
            let [first, second, third, fourth] = from_fn(|slice| {
                let [even, odd] = [0, 1].map(|parity| cell(4 * run + slice, parity).abs());
                let sum = even + odd;
                self.larger.at(4 * (run % 2) + slice).set(even.max(odd));
                sum
            });
            if self.precision != Precision::Exact {
                self.magnitudes.at(run).set((first + second) + (third + fourth));
            }
            if run % 2 == 1 {
                maxima.push(self.packed.rows_by(Vector::max, &|slice| self.larger.at(slice)));
            }
        }
        let maximum = maxima[0].max(maxima[1]).row_max().max(LEAST_MAXIMUM);
        let sum = || self.packed.of_four().row_sums(&|run| self.magnitudes.at(run)).row_max();
        let Unit { unit, inverse } = unit(maximum, sum, self.precision);
        match self.layout.has_panels() {
            true => {
                let places = (0..self.layout.digits).map(|record| (record * RECORD_SLICES + UNITS_SLICE) as usize);
                places.for_each(|place| (0..2).for_each(|parity| self.cell(half, place, parity).set(unit)))
            }
            false => self.units.at(half).set(unit),
        }
        let shifts = (self.layout.digits == 1).then(|| self.shifts([maxima[0], maxima[1]], unit));
        let round_slice = |slice: usize| {
            let rounder = shifts.map(|shifts| {
                let field = if 2 * slice <= 23 { shifts << (23 - 2 * slice) } else { shifts >> (2 * slice - 23) };
                (field & 3u32 << 23).int_add(ROUNDER.to_bits())
            });
            for parity in 0..2 {
                for (digit, value) in
                    round(b, cell(slice, parity) * inverse, rounder, self.layout).into_iter().enumerate()
                {
                    self.cell(half, self.place(digit, slice), parity).set(value);
                }
            }
        };
        if !self.layout.has_sums() {
            return (0..16).for_each(round_slice);
        }
        for parity in 0..2 {
            self.sums(half, parity, &|span| {
                let [first, second] = [2 * span, 2 * span + 1].map(|slice| {
                    round_slice(slice);
                    cell(slice, 0) + cell(slice, 1)
                });
                first + second
            });
        }
    }

    /// For each slice, two bits that say how often its spacing doubles. Each lane of `maxima` has the maximum of one slice.
    fn shifts(&self, maxima: [Vector<'b>; 2], unit: Vector<'b>) -> Vector<'b> {
        let limits = SPACED.map(|units| unit * units);
        let [first, last] = maxima.map(|maxima| {
            let [once, twice, thrice] = limits.map(|limit| maxima.greater(limit) & self.fields.at(0));
            once.int_add(twice).int_add(thrice)
        });
        [1, 2, 4].into_iter().fold(first | last << 16, |fields, distance| fields | rotate(fields, distance))
    }

    /// What a token takes outside an octet: a row for each slice, the sums included, and then two with its unit.
    pub const EXPORTED_CELLS: usize = 10;

    /// For a lone digit that is in no panel: the vectors that four rows of an exported token have a row of.
    fn four_slices(&self, half: usize, index: usize) -> [Vector<'b>; 4] {
        from_fn(|nth| match index / 2 * 4 + nth {
            slice if slice < 2 * self.layout.runs() as usize => self.cell(half, slice, index % 2),
            _ => self.units.at(half),
        })
    }

    /// Parts four quantised tokens, so that each can join another octet.
    pub fn export(&self, half: usize, tokens: Cells<'b>) {
        for run in (0..Self::EXPORTED_CELLS).step_by(2) {
            let turned = [run, run + 1].map(|index| (index, self.b.transpose(self.four_slices(half, index))));
            for (index, vectors) in turned {
                (0..4).for_each(|token| tokens.at(Self::EXPORTED_CELLS * token + index).set(vectors[token]));
            }
        }
    }

    /// The reverse of [`Octet::export`].
    pub fn import(&self, half: usize, tokens: Cells<'b>) {
        for run in (0..Self::EXPORTED_CELLS).step_by(2) {
            let of_tokens = |index: usize| from_fn(|token| tokens.at(Self::EXPORTED_CELLS * token + index));
            for (index, vectors) in [run, run + 1].map(|index| (index, self.b.transpose(of_tokens(index)))) {
                self.four_slices(half, index).into_iter().zip(vectors).for_each(|(cell, vector)| cell.set(vector));
            }
        }
    }

    /// Fills the even or the odd columns of the run of sums. `of_span` gives what a span's digits add up to in each lane.
    fn sums(&self, half: usize, parity: usize, of_span: &dyn Fn(usize) -> Vector<'b>) {
        let (b, cell) = (self.b, |slice: usize, parity: usize| self.cell(half, slice, parity));
        let sums = self.packed.of_four().rows_by(|a, b| a + b, &|index| of_span(2 * index + parity));
        let nearest = |value: Vector<'b>, unit: f32| (value + unit * ROUNDER) - unit * ROUNDER;
        let first_eight = b.constant(8u32).greater(b.word_index() & 14u32);
        let two_digits = |sums: Vector<'b>| {
            let middle = nearest(sums, 64.0);
            cell(SUMS_SLICE as usize, parity).set(first_eight.select(sums - middle, middle * (1.0 / 64.0)));
        };
        if self.layout.has_panels() {
            return two_digits(sums);
        }
        let sums = sums * FROM_DIGIT;
        let high = nearest(sums, 4096.0);
        two_digits(sums - high);
        cell(17, parity).set(high & first_eight);
    }

    /// The NoC keeps an address's place within 16 bytes, and a slice has only 8 of exponents. So the image is packed twice,
    /// once a slice later, and each slice goes from the copy in which it lies right.
    fn write_to_panel(&self, operand: Name, block: Scalar<'b>, octet: Scalar<'b>) {
        let (b, slices) = (self.b, RECORD_SLICES * self.layout.digits);
        let (plain, late) = (b.scratch(17 * self.image.bytes() / 64), b.scratch(17 * self.padded.bytes() / 64));
        self.image.flush_as(plain, Packing::Bfp8);
        self.padded.flush_as(late, Packing::Bfp8);
        b.errand(|| {
            let (panel, octet) = octet.split(PANEL / OCTET);
            let (first_row, is_odd) = (octet * OCTET, octet % 2u32);
            let copies = [is_odd, is_odd ^ 1u32].map(|is_late| is_late * (late + OCTET - plain) + plain);
            let codes = first_row * 16u32 + PANEL_ROWS;
            for part in 0..self.layout.digits {
                let record = (block * self.layout.digits + part) * self.layout.panels() + panel;
                for slice in (0..RECORD_SLICES).filter(|&slice| slice != SUMS_SLICE || self.layout.has_sums()) {
                    let own = part * RECORD_SLICES + slice;
                    b.write(
                        operand,
                        record,
                        first_row + slice * PANEL,
                        OCTET,
                        copies[slice as usize % 2] + own * OCTET,
                    );
                    b.write(
                        operand,
                        record,
                        codes + slice * PANEL * 16,
                        OCTET * 16,
                        plain + (slices + 16 * own) * OCTET,
                    );
                }
            }
        });
    }

    pub fn write(&self, operand: Name, record: Scalar<'b>, octet: Scalar<'b>) {
        let Octet { b, layout, image, units, .. } = *self;
        if layout.has_panels() {
            return self.write_to_panel(operand, record, octet);
        }
        let rows = RUN_ROWS * layout.runs();
        let (exponents_at, units_at) = (b.scratch(17 * rows as usize), b.scratch(units.bytes()));
        image.flush_as(exponents_at, Packing::Bfp8);
        units.flush(units_at);
        b.errand(|| {
            b.each(layout.runs(), |run| {
                let (own, row) = (run * RUN_ROWS, (run * layout.octets() + octet) * RUN_ROWS);
                b.write(operand, record, row, RUN_ROWS, own + exponents_at);
                b.write(
                    operand,
                    record,
                    row * 16u32 + layout.rows(),
                    16 * RUN_ROWS,
                    own * 16u32 + (exponents_at + rows),
                );
            });
            b.write(operand, record, octet * OCTET_UNITS_BYTES + layout.unit_offset(0), OCTET_UNITS_BYTES, units_at);
        });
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
