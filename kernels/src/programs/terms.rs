//! Finishes a product whose tiles were shared out: adds each output's terms in the order of the tiles, as one core
//! would have, and adds the total to the residual. An item is 64 outputs of one row.
//!
//! Operands: the step, the residual, the terms.

use super::plane::Plane;
use crate::builder::Builder;

/// Each is a read, as is the residual, and the count of outstanding reads has 8 bits.
pub const MAX_TILES: usize = 254;
const OUTPUTS: usize = 64;
/// Terms that Dst holds at a time.
const RUN: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    /// The outputs from `first` to `width` are the ones to finish.
    pub first: usize,
    pub width: usize,
    pub tiles: usize,
}

impl Terms {
    pub fn items(&self) -> usize {
        (self.width - self.first) / OUTPUTS
    }

    pub(crate) fn record(&self, b: &Builder) {
        let shared = self.width - self.first;
        let (residual, terms) =
            (Plane { operand: 1, width: self.width }, Plane { operand: 2, width: self.tiles * shared });
        let (row, piece) = b.item().split(self.items());
        let start = piece * OUTPUTS;
        let (total, run) = (b.slots(2), b.slots(2 * self.tiles.min(RUN)));
        let (total_at, terms_at) = (b.scratch(4 * OUTPUTS), b.scratch(4 * OUTPUTS * self.tiles));
        b.await_inputs();
        residual.read(b, row, start + self.first, OUTPUTS, total_at);
        b.each(self.tiles, |tile| terms.read(b, row, tile * shared + start, OUTPUTS, tile * (4 * OUTPUTS) + terms_at));
        b.wait();
        let mut sums = [b.constant(0.0); 2];
        for done in (0..self.tiles).step_by(RUN) {
            let run = run.part(0, 2 * (self.tiles - done).min(RUN));
            run.fetch(terms_at + (4 * OUTPUTS * done) as u32);
            run.iter().enumerate().for_each(|(index, term)| sums[index % 2] = sums[index % 2] + term);
        }
        total.fetch(total_at);
        total.iter().zip(sums).for_each(|(residual, sum)| residual.set(sum + residual));
        total.flush(total_at);
        residual.write(b, row, start + self.first, OUTPUTS, total_at);
        b.wait();
    }
}
