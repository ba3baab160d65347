//! A norm, and an expression of its result and another plane, in one pass over a wide step's rows. Such passes are bound by the NoC.

use vttc_ir::Expression;

use super::{Pairs, Rowwise, fetch_factors, part};
use crate::builder::{Builder, Scalar};
use crate::ops::common::ahead::Ahead;
use crate::{Items, Kernel, Name, Operand, Records};

/// The expression's other operand.
pub const PLANE: Name = Name("plane");

/// Its piece follows the norm's parts.
const PLANE_AT: u32 = part::END;

#[derive(Clone, Debug, PartialEq)]
pub struct AfterNorm {
    pub norm: Rowwise,
    /// Its first operand is the norm's result.
    pub expression: Expression,
}

impl AfterNorm {
    fn piece<'b>(&self, b: &'b Builder, [piece, at]: [Scalar<'b>; 2]) {
        let [half, plane, weights, factors] = [32, 32, 8, 4].map(|count| b.cells(count));
        weights.fetch(at + part::SECOND);
        b.each(2u32, |parity| {
            let from = parity * part::HALF_BYTES + at;
            fetch_factors(b, factors, [parity, at]);
            half.fetch(from + part::X);
            plane.fetch(from + PLANE_AT);
            for pair in (0..32).step_by(2).map(|first| [first, first + 1]) {
                let scaled = pair.map(|cell| half.at(cell) * factors.at(cell / 8));
                let normed = [0, 1].map(|nth| scaled[nth] * weights.at(pair[nth] % 8));
                let results = self.expression.evaluate(&Pairs(b), &[normed, pair.map(|cell| plane.at(cell))]);
                pair.into_iter().zip(results).for_each(|(cell, result)| half.at(cell).set(result));
            }
            half.flush(from + part::RESULT);
        });
        self.norm.write_piece(b, [piece, at]);
    }
}

impl Kernel for AfterNorm {
    fn name(&self) -> String {
        "norm and expression".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let plane = PLANE.read(Records::plane(self.norm.row_set, self.norm.width));
        self.norm.operands().into_iter().chain([plane]).collect()
    }

    fn items(&self) -> Items {
        self.norm.items()
    }

    fn limits(&self) -> Result<(), String> {
        self.norm.limits()
    }

    fn define(&self, b: &Builder) {
        let norm = &self.norm;
        let ahead = Ahead {
            items: self.items(),
            pieces: norm.pieces(b),
            bytes: (PLANE_AT + 2 * part::HALF_BYTES) as usize,
            read_constants: &|piece, at| norm.read_vector(b, [piece, at]),
            read: &|piece, at| {
                norm.read_piece(b, [piece, at]);
                norm.each_row(b, piece, |[row, block, place]| {
                    b.read(PLANE, row * norm.blocks() + block, 0u32, 1024u32, at + place + PLANE_AT)
                });
            },
            work: &|piece, at| self.piece(b, [piece, at]),
        };
        ahead.define(b);
    }
}
