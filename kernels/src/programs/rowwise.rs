//! Norms, gates and sums, each with the option of quantising its result. An item is 256 values of one row, or
//! of an octet of rows if many are quantised.
//!
//! Operands: the step, the result, then those of the op. A norm that goes by octets also takes each row's factor, from a
//! command whose operands are the step, the factors and x.

use std::mem::offset_of;

use vttc_ir::{Precision, Rowwise as Kind};
use vttc_plan::activations::{Activations, OCTET};
use vttc_plan::mailbox::Row;
use vttc_plan::tile::TILE_COLUMNS;

use super::plane::{self, Plane};
use super::quantise;
use crate::builder::{Builder, Scalar, Slots, Vector};

pub use super::quantise::digits;

const RESULT: u8 = 1;
const FACTORS: u8 = 4;
/// A row's factor fills two slots.
pub const FACTOR_BYTES: u32 = 256;
/// Values of a row that a norm holds in Dst at a time.
const NORM_RUN: usize = 3072;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rowwise {
    pub kind: Kind,
    pub width: usize,
    pub quantise: Option<Precision>,
    pub tokens: u32,
    /// The second operand has one row for all tokens.
    pub vector: bool,
    /// Row n of the result comes from the nth row that wants logits.
    pub samples: bool,
}

impl Rowwise {
    pub fn goes_by_octets(&self) -> bool {
        self.quantise.is_some() && self.tokens > 1
    }

    pub fn needs_factors(&self) -> bool {
        self.goes_by_octets() && self.is_norm()
    }

    fn is_norm(&self) -> bool {
        matches!(self.kind, Kind::RmsNorm { .. })
    }

    fn blocks(&self) -> u32 {
        self.width.div_ceil(TILE_COLUMNS) as u32
    }

    /// For each row, or for the whole step if it goes by octets.
    pub fn items(&self) -> u32 {
        self.blocks() * if self.goes_by_octets() { self.tokens / OCTET } else { 1 }
    }

    fn planes(&self) -> [Plane; 3] {
        [RESULT, 2, 3].map(|operand| Plane { operand, width: self.width })
    }

    /// The row of the operands that a row of the result comes from.
    fn source<'b>(&self, b: &'b Builder, row: Scalar<'b>) -> Scalar<'b> {
        if self.samples { b.row_field(row, offset_of!(Row, sampled_row)) } else { row }
    }

    /// Starts reading a whole row of x, and returns where to.
    fn read_row<'b>(&self, b: &'b Builder, source: Scalar<'b>) -> u32 {
        let ([_, first, _], at) = (self.planes(), b.scratch(1024 * self.blocks() as usize));
        b.each(self.blocks(), |block| first.read(b, source, block * TILE_COLUMNS, TILE_COLUMNS, block * 1024u32 + at));
        at
    }

    pub(crate) fn record(&self, b: &Builder) {
        let (row, block) = b.item().split(self.blocks());
        let ([result, first, second], start) = (self.planes(), block * TILE_COLUMNS);
        let second_at = b.scratch(1024);
        if self.vector {
            second.read(b, 0u32, start, TILE_COLUMNS, second_at);
        }
        if let Some(precision) = self.quantise.filter(|_| self.goes_by_octets()) {
            b.await_inputs();
            self.octet(b, precision, [row, block], second_at);
            return b.wait();
        }

        let (values, others, source) = (b.slots(8), b.slots(8), self.source(b, row));
        b.await_inputs();
        let first_at = if self.is_norm() { self.read_row(b, source) } else { b.scratch(1024) };
        if !self.is_norm() {
            first.read(b, source, start, TILE_COLUMNS, first_at);
        }
        if !self.vector && self.kind != Kind::Copy {
            second.read(b, source, start, TILE_COLUMNS, second_at);
        }
        b.wait();
        values.fetch(block * if self.is_norm() { 1024u32 } else { 0 } + first_at);
        if self.kind != Kind::Copy {
            others.fetch(second_at);
        }
        self.apply(b, [values, others], start, || self.factor(b, first_at));
        match self.quantise {
            Some(precision) => quantise::lone_token(b, values, precision, RESULT, block),
            None => {
                let staged = b.scratch(1024);
                values.flush(staged);
                result.write(b, row, start, TILE_COLUMNS, staged);
            }
        }
        b.wait();
    }

    fn octet<'b>(&self, b: &'b Builder, precision: Precision, [octet, block]: [Scalar<'b>; 2], vector_at: u32) {
        let ([_, first, second], start, first_row) = (self.planes(), block * TILE_COLUMNS, octet * OCTET);
        let rows = (b.row_count(self.samples) - first_row).min(OCTET);
        let has_rows = !self.vector && self.kind != Kind::Copy;
        // Each row has its values, then those of the second operand or its factor.
        let inputs = b.slots(if self.is_norm() { 10 } else { 8 + 8 * usize::from(has_rows) });
        let (values, others) = (inputs.part(0, 8), if has_rows { inputs.part(8, 8) } else { b.slots(8) });
        let inputs_at = b.scratch(OCTET as usize * inputs.bytes());
        b.when(rows.at_least(1u32), || {
            b.each(rows, |row| {
                let (source, to) = (self.source(b, first_row + row), row * inputs.bytes() + inputs_at);
                first.read(b, source, start, TILE_COLUMNS, to);
                if has_rows {
                    second.read(b, source, start, TILE_COLUMNS, to + 1024u32);
                } else if self.is_norm() {
                    b.read(FACTORS, first_row + row, 0u32, FACTOR_BYTES, to + 1024u32);
                }
            });
            b.wait();
            if self.vector {
                others.fetch(vector_at);
            }
            let layout = Activations { tokens: self.tokens, digits: digits(precision) };
            quantise::octet(b, layout, RESULT, [block, octet, rows], |row| {
                inputs.fetch(row * inputs.bytes() + inputs_at);
                self.apply(b, [values, others], start, || inputs.at(8));
                values
            });
        });
    }

    pub(crate) fn record_factor(&self, b: &Builder) {
        let (source, factor) = (self.source(b, b.item()), b.slots(2));
        b.await_inputs();
        let row_at = self.read_row(b, source);
        b.wait();
        factor.fill(self.factor(b, row_at));
        factor.flush(row_at);
        b.write(RESULT, b.item(), 0u32, FACTOR_BYTES, row_at);
        b.wait();
    }

    /// Replaces the values, which start at column `start`, by the op's results.
    fn apply<'b>(&self, b: &'b Builder, [values, others]: [Slots<'b>; 2], start: Scalar<'b>, factor: impl Fn() -> Vector<'b>) {
        let each = |op: &dyn Fn(usize) -> Vector<'b>| (0..8).for_each(|index| values.at(index).set(op(index)));
        match self.kind {
            Kind::Copy => {}
            Kind::Add => each(&|i| values.at(i) + others.at(i)),
            Kind::SiluGate => each(&|i| values.at(i).silu() * others.at(i)),
            Kind::SigmoidGate => each(&|i| values.at(i).sigmoid() * others.at(i)),
            Kind::RmsNorm { .. } => {
                let factor = factor();
                each(&|i| values.at(i) * factor * others.at(i));
            }
        }
        if !self.width.is_multiple_of(TILE_COLUMNS) {
            // The last record's padding may hold anything.
            let remaining = b.splat(b.variable(self.width) - start);
            each(&|i| remaining.greater(b.word_index().int_add(64 * (i as u32 / 2))) & values.at(i));
        }
    }

    /// What a norm multiplies the row at this address by.
    fn factor<'b>(&self, b: &'b Builder, row_at: u32) -> Vector<'b> {
        let Kind::RmsNorm { epsilon } = self.kind else { unreachable!("only a norm has a factor") };
        plane::norm_factor(self.sum_of_squares(b, row_at), self.width, epsilon)
    }

    fn sum_of_squares<'b>(&self, b: &'b Builder, row_at: u32) -> Vector<'b> {
        let run = b.slots(plane::slots_for(self.width.min(NORM_RUN)));
        let mut sums = [None; 2];
        for done in (0..self.width).step_by(NORM_RUN) {
            let length = (self.width - done).min(NORM_RUN);
            let run = run.part(0, plane::slots_for(length));
            plane::fetch_values(run, row_at + 4 * done as u32, length);
            plane::add_squares(&mut sums, run);
        }
        plane::total(sums)
    }
}
