//! Puts two planes side by side. An item is a piece of one row, which lies in one record of each plane.

use vttc_plan::tile::TILE_COLUMNS;

use crate::builder::Builder;
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::ops::rowwise::SECOND;
use crate::{Items, Kernel, Operand, RESULT, Records, RowSet, X};

/// The widths of the two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Concat(pub [usize; 2]);

impl Concat {
    fn width(&self) -> usize {
        self.0[0] + self.0[1]
    }

    fn piece(&self) -> usize {
        1 << (self.0[0] | self.0[1] | TILE_COLUMNS).trailing_zeros()
    }
}

impl Kernel for Concat {
    fn name(&self) -> String {
        "concat".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let [x, second, result] = [self.0[0], self.0[1], self.width()].map(|width| Records::plane(RowSet::All, width));
        vec![Operand::step(), RESULT.written(result), X.read(x), SECOND.read(second)]
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.width() / self.piece())
    }

    fn limits(&self) -> Result<(), String> {
        self.0.into_iter().try_for_each(limits::whole_vectors)
    }

    fn define(&self, b: &Builder) {
        let (Concat([first, second]), piece) = (*self, self.piece());
        let ((row, index), at) = (b.item().split(self.width() / piece), b.scratch(4 * piece));
        let start = index * piece;
        b.await_inputs();
        b.when(start.less(first), || Plane { operand: X, width: first }.read(b, row, start, piece, at));
        b.when(start.at_least(first), || {
            Plane { operand: SECOND, width: second }.read(b, row, start - first, piece, at)
        });
        b.wait();
        Plane { operand: RESULT, width: self.width() }.write(b, row, start, piece, at);
        b.wait();
    }
}
