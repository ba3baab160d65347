//! Finishes a product whose tiles were shared out: adds each output's terms in the order of the tiles, as one core
//! would have, and adds the total to the residual. An item is some outputs of one row.

use vttc_plan::Target;
use vttc_plan::lane::{self, Shortcut};
use vttc_plan::tile::TILE_COLUMNS;

use crate::builder::Builder;
use crate::ops::common::plane::Plane;
use crate::{Cost, Items, Kernel, Name, Operand, RESULT, Records, RowSet, Timing};

/// What each tile adds to each output.
pub const TERMS: Name = Name("terms");

/// An item starts a read for each tile and one for the residual, and the NoC counts at most 255 that are outstanding.
pub const MAX_TILES: usize = 254;
/// Values that Dst holds at a time.
const RUN: usize = 96 * 64;
const SCRATCH_BYTES: usize = 64 << 10;
/// What it takes to ask for one tile's terms (fitted to the emulator).
const CLOCKS_PER_TERM: f64 = 50.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    /// The outputs from `first` to `width` are the ones to finish.
    pub first: usize,
    pub width: usize,
    pub tiles: usize,
    pub tokens: u32,
}

impl Terms {
    /// The outputs of an item. Starting a read takes the same time whatever its length, so an item is as long as it can
    /// be while all cores still have one.
    fn outputs(&self) -> usize {
        let fits = |outputs: &usize| 4 * outputs * self.tiles <= SCRATCH_BYTES;
        let is_many =
            |outputs: &usize| self.tokens as usize * (self.width - self.first) / (outputs / 2) > Target::CORES as usize;
        [256, 128].into_iter().filter(fits).find(is_many).unwrap_or(64)
    }

    fn pieces(&self) -> usize {
        (self.width - self.first) / self.outputs()
    }
}

impl Kernel for Terms {
    fn name(&self) -> String {
        "sum of terms".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![
            Operand::step(),
            RESULT.updated(Records::plane(RowSet::All, self.width).columns(self.first..self.width)),
            TERMS.read(Records::plane(RowSet::All, self.tiles * (self.width - self.first))),
        ]
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.pieces())
    }

    fn cost(&self, timing: Timing) -> Cost {
        Cost::each_item(timing.one_pass() + CLOCKS_PER_TERM * self.tiles as f64)
    }

    fn define(&self, b: &Builder) {
        let [first, end] = [self.first, self.width].map(|outputs| (outputs / TILE_COLUMNS) as u16);
        b.offer(Shortcut::Terms(lane::Terms { first, end, tiles: self.tiles as u16, tokens: self.tokens as u16 }));
        let (shared, outputs) = (self.width - self.first, self.outputs());
        let (residual, terms) =
            (Plane { operand: RESULT, width: self.width }, Plane { operand: TERMS, width: self.tiles * shared });
        let (row, piece) = b.item().split(self.pieces());
        let (start, vectors, held) = (piece * outputs, outputs / 32, RUN / outputs);
        let (total, run) = (b.cells(vectors), b.cells(vectors * self.tiles.min(held)));
        let (total_at, terms_at) = (b.scratch(4 * outputs), b.scratch(4 * outputs * self.tiles));
        b.await_inputs();
        residual.read(b, row, start + self.first, outputs, total_at);
        let (record, column) = start.split(TILE_COLUMNS);
        let (record, offset, to) = (row * terms.records() + record, column * 4u32, b.variable(terms_at));
        b.repeat(|| {
            b.read(terms.operand, record, offset, 4 * outputs, to);
            record.increase(shared / TILE_COLUMNS);
            to.increase(4 * outputs);
            to.less(terms_at as usize + 4 * outputs * self.tiles)
        });
        b.wait();
        let mut sums = vec![b.constant(0.0); vectors];
        for done in (0..self.tiles).step_by(held) {
            let run = run.part(0, vectors * (self.tiles - done).min(held));
            run.fetch(terms_at + (4 * outputs * done) as u32);
            for first in (0..vectors).step_by(4) {
                let own = run.iter().enumerate().filter(|(index, _)| index % vectors / 4 == first / 4);
                own.for_each(|(index, term)| sums[index % vectors] = sums[index % vectors] + term);
            }
        }
        total.fetch(total_at);
        total.iter().zip(sums).for_each(|(residual, sum)| residual.set(sum + residual));
        total.flush(total_at);
        residual.write(b, row, start + self.first, outputs, total_at);
        b.wait();
    }
}
