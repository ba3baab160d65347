//! An elementwise expression of the head's product, such as a soft cap. An item is 256 values of one sampled row.

use vttc_ir::Expression;
use vttc_plan::tile::TILE_COLUMNS;

use super::rowwise::{Pairs, SECOND};
use crate::builder::Builder;
use crate::ops::common::plane::Plane;
use crate::{Items, Kernel, Operand, RESULT, Records, RowSet, X};

/// A second operand is a vector.
#[derive(Clone, Debug, PartialEq)]
pub struct Logits {
    pub expression: Expression,
    pub width: usize,
}

impl Kernel for Logits {
    fn name(&self) -> String {
        "logits".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let plane = Records::plane(RowSet::Sampled, self.width);
        let mut operands = vec![Operand::step(), RESULT.written(plane.clone()), X.read(plane)];
        operands.extend(self.expression.reads(1).then(|| SECOND.read(Records::vector(self.width))));
        operands
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::Sampled, self.width.div_ceil(TILE_COLUMNS))
    }

    fn define(&self, b: &Builder) {
        let [result, x, second] = [RESULT, X, SECOND].map(|operand| Plane { operand, width: self.width });
        let (row, record) = b.item().split(x.records());
        let ([values, others], [values_at, others_at]) = ([8; 2].map(|n| b.cells(n)), [1024; 2].map(|n| b.scratch(n)));
        let (start, has_second) = (record * TILE_COLUMNS, self.expression.reads(1));
        if has_second {
            second.read(b, 0u32, start, TILE_COLUMNS, others_at);
        }
        b.await_inputs();
        x.read(b, row, start, TILE_COLUMNS, values_at);
        b.wait();
        values.fetch(values_at);
        if has_second {
            others.fetch(others_at);
        }
        for first in (0..8).step_by(2) {
            let operands = [values, others].map(|cells| [cells.at(first), cells.at(first + 1)]);
            let results = self.expression.evaluate(&Pairs(b), &operands);
            operands[0].into_iter().zip(results).for_each(|(value, result)| value.set(result));
        }
        values.flush(values_at);
        result.write(b, row, start, TILE_COLUMNS, values_at);
        b.wait();
    }
}
