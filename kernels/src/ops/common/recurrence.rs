//! Walks a step's rows for an op with recurrent state.

use std::mem::offset_of;

use vttc_plan::mailbox::{NO_STATE, Row};

use crate::RowSet;
use crate::builder::{Builder, Scalar};

/// What a recurrent op does with its state, which stays in the core between consecutive rows of one sequence.
pub struct Recurrence<'f, 'b> {
    /// Sets the state to zero.
    pub clear: &'f dyn Fn(),
    /// Starts reading a version of the state.
    pub read: &'f dyn Fn(Scalar<'b>),
    /// Does one row. It waits for its own reads, and so for `read`.
    pub advance: &'f dyn Fn(Scalar<'b>),
    /// Starts writing a version of the state.
    pub write: &'f dyn Fn(Scalar<'b>),
}

impl<'b> Recurrence<'_, 'b> {
    pub fn define(&self, b: &'b Builder) {
        let (rows, held) = (b.row_count(RowSet::All), b.variable(-1));
        b.each(rows, |row| {
            let [position, from, to] =
                [offset_of!(Row, position), offset_of!(Row, state_from), offset_of!(Row, state_to)]
                    .map(|field| b.row_field(row, field));
            b.when(position.equals(0u32), self.clear);
            b.when(position.differs(0u32), || b.when(from.differs(held), || (self.read)(from)));
            (self.advance)(row);
            held.set(to);
            let next = b.variable(-1);
            b.when((row + 1u32).less(rows), || next.set(b.row_field(row + 1u32, offset_of!(Row, state_to))));
            b.when(next.differs(to), || b.when(to.differs(NO_STATE), || (self.write)(to)));
            b.wait();
        });
    }
}
