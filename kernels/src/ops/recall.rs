//! Gives each row of a draft block's step the hidden values of the position before it, and keeps the model's latest for
//! that. An item is 256 values of one row.

use std::mem::offset_of;

use vttc_plan::mailbox::{NO_STATE, Row};
use vttc_plan::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};

use crate::builder::{Builder, Scalar};
use crate::{Items, Kernel, Name, Operand, RESULT, Records, RowSet, Rows};

/// What the head multiplied, or would have, for each row of the model's last step and of the drafter's.
pub const MODELS: Name = Name("model's");
pub const OWN: Name = Name("own");

/// The model's again, for the last [`KEPT`] positions of each slot that wanted logits.
pub const PAST: Name = Name("past");

/// A row's `state_from` is a row of [`MODELS`], this much more than one of [`OWN`], twice as much more than one of [`PAST`],
/// or [`NO_STATE`] for zeros.
pub(super) const OWN_ROWS: u32 = 1 << 16;
pub(super) const PAST_ROWS: u32 = 2 * OWN_ROWS;
pub(super) const KEPT: u32 = 33;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recall {
    pub width: usize,
    /// The most that any step has.
    pub rows: u32,
    pub slots: u32,
}

/// Copies the rows that want logits from [`MODELS`] to [`PAST`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Remember(pub Recall);

/// Where a position is in [`PAST`].
pub(super) fn past_row<'b>(slot: Scalar<'b>, position: Scalar<'b>) -> Scalar<'b> {
    slot * KEPT + position % KEPT
}

impl Recall {
    fn records(&self) -> usize {
        self.width.div_ceil(TILE_COLUMNS)
    }

    fn kept(&self, name: Name) -> Records {
        let rows = if name == PAST { self.slots * KEPT } else { self.rows };
        Records { rows: Rows::Fixed(rows), ..Records::vector(self.width) }
    }
}

impl Kernel for Remember {
    fn name(&self) -> String {
        "remember".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![Operand::step(), PAST.written(self.0.kept(PAST)).looked_up(), MODELS.read(self.0.kept(MODELS)).looked_up()]
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::Sampled, self.0.records())
    }

    fn define(&self, b: &Builder) {
        let (records, at) = (self.0.records(), b.scratch(PLANE_RECORD_BYTES as usize));
        let (sample, record) = b.item().split(records);
        let row = b.row_field(sample, offset_of!(Row, sampled_row));
        let to = past_row(b.row_field(row, offset_of!(Row, slot)), b.row_field(row, offset_of!(Row, position)));
        b.await_inputs();
        b.read(MODELS, row * records + record, 0u32, PLANE_RECORD_BYTES, at);
        b.wait();
        b.write(PAST, to * records + record, 0u32, PLANE_RECORD_BYTES, at);
        b.wait();
    }
}

impl Kernel for Recall {
    fn name(&self) -> String {
        "recall".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let kept = [MODELS, OWN, PAST].map(|name| name.read(self.kept(name)).looked_up());
        [Operand::step(), RESULT.written(Records::plane(RowSet::All, self.width))].into_iter().chain(kept).collect()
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
        for (index, operand) in [MODELS, OWN, PAST].into_iter().enumerate() {
            b.when((source / OWN_ROWS).equals(index), || {
                b.read(operand, source % OWN_ROWS * self.records() + record, 0u32, PLANE_RECORD_BYTES, at)
            });
        }
        b.wait();
        b.write(RESULT, b.item(), 0u32, PLANE_RECORD_BYTES, at);
        b.wait();
    }
}
