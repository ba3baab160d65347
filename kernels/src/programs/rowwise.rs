//! Norms, gates and sums, each with the option of quantising its result. An item is 256 values of one row.
//!
//! Operands: the step, the result, then those of the op.

use std::mem::offset_of;

use vttc_ir::{Precision, Rowwise as Kind};
use vttc_plan::mailbox::Row;
use vttc_plan::tile::TILE_COLUMNS;

use super::plane::{self, Plane};
use super::quantise;
use crate::builder::{Builder, Scalar, Slots, Vector};

pub use super::quantise::digits;

const RESULT: u8 = 1;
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
    pub fn items(&self) -> u32 {
        self.width.div_ceil(TILE_COLUMNS) as u32
    }

    pub(crate) fn record<'b>(&self, b: &'b Builder) {
        let [result, first, second] = [RESULT, 2, 3].map(|operand| Plane { operand, width: self.width });
        let (row, block) = b.item().split(self.items());
        let start = block * TILE_COLUMNS;
        let (values, others) = (b.slots(8), b.slots(8));
        let is_norm = matches!(self.kind, Kind::RmsNorm { .. });
        let first_at = b.scratch(1024 * if is_norm { first.records() } else { 1 });
        let second_at = b.scratch(1024);

        if self.vector {
            second.read(b, 0u32, start, TILE_COLUMNS, second_at);
        }
        let source = if self.samples { b.row_field(row, offset_of!(Row, sampled_row)) } else { row };
        b.await_inputs();
        if is_norm {
            b.each(first.records(), |block| {
                first.read(b, source, block * TILE_COLUMNS, TILE_COLUMNS, block * 1024u32 + first_at)
            });
        } else {
            first.read(b, source, start, TILE_COLUMNS, first_at);
        }
        if !self.vector && self.kind != Kind::Copy {
            second.read(b, source, start, TILE_COLUMNS, second_at);
        }
        b.wait();

        values.fetch(block * if is_norm { 1024u32 } else { 0 } + first_at);
        if self.kind != Kind::Copy {
            others.fetch(second_at);
        }
        let each = |op: &dyn Fn(usize) -> Vector<'b>| (0..8).for_each(|index| values.at(index).set(op(index)));
        match self.kind {
            Kind::Copy => {}
            Kind::Add => each(&|i| values.at(i) + others.at(i)),
            Kind::SiluGate => each(&|i| values.at(i).silu() * others.at(i)),
            Kind::SigmoidGate => each(&|i| values.at(i).sigmoid() * others.at(i)),
            Kind::RmsNorm { epsilon } => {
                let factor = plane::norm_factor(self.sum_of_squares(b, first_at), self.width, epsilon);
                each(&|i| values.at(i) * factor * others.at(i));
            }
        }
        if !self.width.is_multiple_of(TILE_COLUMNS) {
            // The last record's padding may hold anything.
            let remaining = b.splat(b.variable(self.width) - start);
            each(&|i| remaining.greater(b.word_index().int_add(64 * (i as u32 / 2))) & values.at(i));
        }
        self.output(b, values, result, row, block);
        b.wait();
    }

    fn output<'b>(&self, b: &'b Builder, values: Slots<'b>, result: Plane, row: Scalar<'b>, block: Scalar<'b>) {
        if let Some(precision) = self.quantise {
            return quantise::record(b, values, precision, self.tokens, RESULT, [block, row]);
        }
        let staged = b.scratch(1024);
        values.flush(staged);
        result.write(b, row, block * TILE_COLUMNS, TILE_COLUMNS, staged);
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
