//! Gives each row of a drafter's step the hidden values of the position before it. An item is 256 values of one row.

use std::mem::offset_of;

use vttc_plan::mailbox::{NO_STATE, Row};
use vttc_plan::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};

use crate::builder::Builder;
use crate::{Items, Kernel, Name, Operand, RESULT, Records, RowSet, Rows};

/// What the head multiplied, or would have, for each row of the model's last step and of the drafter's.
pub const MODELS: Name = Name("model's");
pub const OWN: Name = Name("own");

/// A row's `state_from` is a row of the model's step, or this much more than a row of the drafter's, or [`NO_STATE`] for zeros.
pub(super) const OWN_ROWS: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recall {
    pub width: usize,
    /// The most that any step has.
    pub rows: u32,
}

impl Recall {
    fn records(&self) -> usize {
        self.width.div_ceil(TILE_COLUMNS)
    }
}

impl Kernel for Recall {
    fn name(&self) -> String {
        "recall".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let kept =
            |name: Name| name.read(Records { rows: Rows::Fixed(self.rows), ..Records::vector(self.width) }).looked_up();
        vec![Operand::step(), RESULT.written(Records::plane(RowSet::All, self.width)), kept(MODELS), kept(OWN)]
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.records())
    }

    fn define(&self, b: &Builder) {
        let ((row, record), at) = (b.item().split(self.records()), b.scratch(PLANE_RECORD_BYTES as usize));
        let source = b.row_field(row, offset_of!(Row, state_from));
        b.await_inputs();
        b.when(source.equals(NO_STATE), || {
            let zeros = b.cells(TILE_COLUMNS / 32);
            zeros.fill(0.0);
            zeros.flush(at);
        });
        for (index, operand) in [MODELS, OWN].into_iter().enumerate() {
            b.when((source / OWN_ROWS).equals(index), || {
                b.read(operand, source % OWN_ROWS * self.records() + record, 0u32, PLANE_RECORD_BYTES, at)
            });
        }
        b.wait();
        b.write(RESULT, b.item(), 0u32, PLANE_RECORD_BYTES, at);
        b.wait();
    }
}
