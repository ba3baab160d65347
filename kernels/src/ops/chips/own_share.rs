//! Takes a chip's share of values that every chip has. An item is a piece of one row, which lies in one record of each plane.

use vttc_ir::Cut;
use vttc_plan::tile::TILE_COLUMNS;

use super::{CHIP, chip_operand, planes};
use crate::builder::Builder;
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::{Items, Kernel, Operand, RESULT, RowSet, X};

/// A read from DRAM starts at a multiple of so many values.
const LEAST_PIECE: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct OwnShare {
    pub cut: Cut,
    /// The most rows of a step, and the rows of values that each has.
    pub rows: u32,
    pub choices: u32,
}

impl OwnShare {
    fn piece(&self) -> usize {
        let sizes = self.cut.parts.iter().fold(TILE_COLUMNS | self.cut.width, |bits, it| bits | it.length | it.stride);
        1 << sizes.trailing_zeros()
    }
}

impl Kernel for OwnShare {
    fn name(&self) -> String {
        "own share".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let planes = |width| planes(RowSet::All, [self.rows, self.choices], width);
        vec![Operand::step(), RESULT.written(planes(self.cut.share())), X.read(planes(self.cut.width)), chip_operand()]
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.choices as usize * self.cut.share() / self.piece())
    }

    fn limits(&self) -> Result<(), String> {
        limits::require(self.piece() >= LEAST_PIECE, || {
            format!("{} values cannot be shared out in multiples of {LEAST_PIECE}; use fewer --chips", self.cut.width)
        })
    }

    fn define(&self, b: &Builder) {
        let (cut, piece) = (&self.cut, self.piece());
        let ((row, index), at) = (b.item().split(cut.share() / piece), b.scratch(4 * piece));
        let (start, column) = (index * piece, b.variable(0u32));
        b.await_inputs();
        for (part, [first, whole_first]) in cut.placed_parts() {
            b.when(start.at_least(first), || {
                let (run, within) = (start - first).split(part.length);
                column.set(run * part.stride + b.peek(CHIP, 0u32) / part.copies * part.length + within + whole_first);
            });
        }
        // Padding repeats the last values.
        Plane { operand: X, width: cut.width }.read(b, row, column.min(cut.width - piece), piece, at);
        b.wait();
        Plane { operand: RESULT, width: cut.share() }.write(b, row, start, piece, at);
        b.wait();
    }
}
