//! Adds up what a row's experts gave, each times its weight. An item is 256 values of a row.

use vttc_plan::experts::ROUTES_IN_RECORD;
use vttc_plan::tile::TILE_COLUMNS;

use super::{Layer, ROUTES};
use crate::builder::{Builder, Vector};
use crate::ops::common::plane::Plane;
use crate::ops::product::ADDEND;
use crate::{Items, Kernel, Name, Operand, RESULT, Records, X};

/// What a shared expert gave, and the value whose sigmoid is its weight.
pub const SHARED: Name = Name("shared");
pub const SHARED_GATE: Name = Name("shared gate");

/// The terms that Dst holds at a time.
const RUN: usize = 12;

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
        Items::per_row(self.layer.row_set, self.width.div_ceil(TILE_COLUMNS))
    }

    fn define(&self, b: &Builder) {
        let (mixture, plane) = (self.layer.mixture, |operand| Plane { operand, width: self.width });
        let (row, block) = b.item().split(self.width.div_ceil(TILE_COLUMNS));
        let (start, chosen) = (block * TILE_COLUMNS, mixture.chosen as usize);
        let planes = [self.has_shared.then_some(SHARED), self.has_addend.then_some(ADDEND)];
        let count = chosen + planes.iter().flatten().count();
        let (terms_at, route_at, gate_at) =
            (b.scratch(1024 * count), b.scratch(mixture.route_bytes() as usize), b.scratch(64));
        b.await_inputs();
        let (record, place) = row.split(ROUTES_IN_RECORD);
        b.read(ROUTES, record, place * mixture.route_bytes(), mixture.route_bytes(), route_at);
        b.each(chosen, |choice| {
            plane(X).read(b, row * chosen + choice, start, TILE_COLUMNS, choice * 1024u32 + terms_at)
        });
        for (term, operand) in (mixture.chosen..).zip(planes.into_iter().flatten()) {
            plane(operand).read(b, row, start, TILE_COLUMNS, terms_at + 1024 * term);
        }
        if self.has_shared {
            b.read(SHARED_GATE, row, 0u32, 64u32, gate_at);
        }
        b.wait();

        let weight = |term: usize| match term.checked_sub(chosen) {
            None => Some(b.splat(b.load(route_at + mixture.weights_offset() + 4 * term as u32))),
            Some(0) if self.has_shared => Some(Vector::sigmoids([b.splat(b.load(gate_at))])[0]),
            Some(_) => None,
        };
        let (totals, terms) = (b.cells(8), b.cells(8 * count.min(RUN)));
        for term in 0..count {
            if term % RUN == 0 {
                terms.part(0, 8 * (count - term).min(RUN)).fetch(terms_at + 1024 * term as u32);
            }
            let weight = weight(term);
            for (total, value) in totals.iter().zip(terms.part(8 * (term % RUN), 8).iter()) {
                let value = weight.map_or(value, |weight| value * weight);
                total.set(if term == 0 { value } else { total + value });
            }
        }
        totals.flush(terms_at);
        plane(RESULT).write(b, row, start, TILE_COLUMNS, terms_at);
        b.wait();
    }
}
