//! Work that comes in many small *pieces*. An item takes every so many of them, and reads each one's operands while it
//! computes the one before.

use crate::Items;
use crate::builder::{Builder, IntoScalar, Scalar};

/// Takes a piece's index, and the address of its scratch memory.
pub type ForPiece<'f, 'b> = &'f dyn Fn(Scalar<'b>, Scalar<'b>);

pub struct Ahead<'f, 'b> {
    pub items: Items,
    /// How many pieces this step has.
    pub pieces: Scalar<'b>,
    /// The scratch memory of a piece, a multiple of 64.
    pub bytes: usize,
    /// Starts the reads that need not wait for the stage before. It must not branch, and may get a piece too many.
    pub read_constants: ForPiece<'f, 'b>,
    pub read: ForPiece<'f, 'b>,
    /// Computes, then waits, and only then starts its writes. They must not come from where the reads go.
    pub work: ForPiece<'f, 'b>,
}

/// One item for each core, unless there can never be so many pieces.
pub fn items(most_pieces: u32, cores: u32) -> Items {
    Items::per_step(most_pieces.min(cores) as usize)
}

impl<'b> Ahead<'_, 'b> {
    pub fn define(&self, b: &'b Builder) {
        self.define_reading(b, &|read| b.errand(read));
    }

    /// For work that has errands of its own.
    pub fn define_without_errands(&self, b: &'b Builder) {
        self.define_reading(b, &|read| read());
    }

    fn define_reading(&self, b: &'b Builder, run: &dyn Fn(&dyn Fn())) {
        let first = b.scratch(2 * self.bytes);
        (self.read_constants)(b.item(), first.scalar(b));
        b.await_inputs();
        b.when(b.item().less(self.pieces), || {
            let (piece, at) = (b.variable(b.item()), b.variable(first));
            (self.read)(piece, at);
            b.wait();
            b.repeat(|| {
                let (next, other) = (piece + self.items.count, at ^ (first ^ (first + self.bytes as u32)));
                b.when(next.less(self.pieces), || {
                    (self.read_constants)(next, other);
                    run(&|| (self.read)(next, other));
                });
                (self.work)(piece, at);
                piece.set(next);
                at.set(other);
                piece.less(self.pieces)
            });
        });
        b.wait();
    }
}
