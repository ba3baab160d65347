//! Adds up what a row's experts gave, each times its weight. A piece is 256 values of a row.

use std::ops::Range;

use vttc_plan::experts::ROUTES_IN_RECORD;
use vttc_plan::tile::TILE_COLUMNS;

use super::{Layer, ROUTES};
use crate::builder::{Builder, Scalar, Vector};
use crate::ops::common::ahead::{self, Ahead};
use crate::ops::product::ADDEND;
use crate::{Items, Kernel, Name, Operand, RESULT, Records, X};

/// What a shared expert gave, and the value whose sigmoid is its weight.
pub const SHARED: Name = Name("shared");
pub const SHARED_GATE: Name = Name("shared gate");

/// The terms that Dst holds at a time.
const RUN: usize = 12;

/// Where a piece has its parts in scratch memory.
mod part {
    pub const RESULT: u32 = 0;
    pub const GATE: u32 = 1024;
    pub const ROUTE: u32 = GATE + 64;
    pub const TERMS: u32 = ROUTE + 8 * vttc_plan::experts::MAX_CHOSEN;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Combine {
    pub layer: Layer,
    pub width: usize,
    pub has_shared: bool,
    pub has_addend: bool,
}

impl Kernel for Combine {
    fn name(&self) -> String {
        "combine".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let (layer, plane) = (self.layer, |width| Records::plane(self.layer.row_set, width));
        let mut operands = vec![Operand::step(), RESULT.written(plane(self.width))];
        operands.extend([X.read(layer.for_each_choice(self.width)), ROUTES.read(layer.routes())]);
        if self.has_shared {
            operands.extend([SHARED.read(plane(self.width)), SHARED_GATE.read(plane(1))]);
        }
        operands.extend(self.has_addend.then(|| ADDEND.read(plane(self.width))));
        operands
    }

    fn items(&self) -> Items {
        ahead::items(self.layer.mixture.rows * self.blocks(), self.layer.shares)
    }

    fn define(&self, b: &Builder) {
        let ahead = Ahead {
            items: self.items(),
            pieces: b.row_count(self.layer.row_set) * self.blocks(),
            bytes: (part::TERMS + 1024 * self.terms()) as usize,
            read_constants: &|_, _| {},
            read: &|piece, at| self.read(b, piece, at),
            work: &|piece, at| self.add_up(b, piece, at),
        };
        if self.layer.mixture.has_bunches() { ahead.define_without_errands(b) } else { ahead.define(b) }
    }
}

impl Combine {
    fn blocks(&self) -> u32 {
        self.width.div_ceil(TILE_COLUMNS) as u32
    }

    /// Those that are added after the choices' results.
    fn planes(&self) -> impl Iterator<Item = Name> {
        [self.has_shared.then_some(SHARED), self.has_addend.then_some(ADDEND)].into_iter().flatten()
    }

    fn terms(&self) -> u32 {
        self.layer.mixture.chosen + self.planes().count() as u32
    }

    fn read<'b>(&self, b: &'b Builder, piece: Scalar<'b>, at: Scalar<'b>) {
        let (mixture, (row, block)) = (self.layer.mixture, piece.split(self.blocks()));
        let (record, place) = row.split(ROUTES_IN_RECORD);
        b.read(ROUTES, record, place * mixture.route_bytes(), mixture.route_bytes(), at + part::ROUTE);
        let first = row * (mixture.chosen * self.blocks()) + block;
        let choices = |choices: Range<u32>| {
            let (first, to) = (first + choices.start * self.blocks(), at + (part::TERMS + 1024 * choices.start));
            b.each(choices.len(), |choice| {
                b.read(X, choice * self.blocks() + first, 0u32, 1024u32, choice * 1024u32 + to)
            });
        };
        // In a wide step one NoC would set the pace, and an errand takes the other.
        let in_errand = if mixture.has_bunches() { mixture.chosen * 7 / 8 } else { 0 };
        (in_errand > 0).then(|| b.errand(|| choices(0..in_errand)));
        choices(in_errand..mixture.chosen);
        for (term, operand) in (mixture.chosen..).zip(self.planes()) {
            b.read(operand, piece, 0u32, 1024u32, at + (part::TERMS + 1024 * term));
        }
        if self.has_shared {
            b.read(SHARED_GATE, row, 0u32, 64u32, at + part::GATE);
        }
    }

    fn add_up<'b>(&self, b: &'b Builder, piece: Scalar<'b>, at: Scalar<'b>) {
        let (mixture, count) = (self.layer.mixture, self.terms() as usize);
        let weight = |term: usize| match term.checked_sub(mixture.chosen as usize) {
            None => Some(b.splat(b.load(at + (part::ROUTE + mixture.weights_offset() + 4 * term as u32)))),
            Some(0) if self.has_shared => Some(Vector::sigmoids([b.splat(b.load(at + part::GATE))])[0]),
            Some(_) => None,
        };
        let [totals, weights, terms] = [8, count.min(RUN), 8 * count.min(RUN)].map(|count| b.cells(count));
        for first in (0..count).step_by(RUN) {
            let own = first..count.min(first + RUN);
            let keep = |(term, cell): (usize, Vector<'b>)| weight(term).inspect(|&it| cell.set(it)).and(Some(cell));
            let weights: Vec<Option<Vector>> = own.clone().zip(weights.iter()).map(keep).collect();
            terms.part(0, 8 * own.len()).fetch(at + (part::TERMS + 1024 * first as u32));
            // Four totals at a time stay in the SFPU's registers.
            for (index, term) in [0, 4].into_iter().flat_map(|index| own.clone().map(move |term| (index, term))) {
                for pair in [[index, index + 1], [index + 2, index + 3]] {
                    let values = pair.map(|index| terms.at(8 * (term - first) + index));
                    let values = values.map(|value| weights[term - first].map_or(value, |weight| value * weight));
                    for (total, value) in pair.map(|index| totals.at(index)).into_iter().zip(values) {
                        total.set(if term == 0 { value } else { total + value });
                    }
                }
            }
        }
        totals.flush(at + part::RESULT);
        b.wait();
        b.write(RESULT, piece, 0u32, 1024u32, at + part::RESULT);
    }
}
