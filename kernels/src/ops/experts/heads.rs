//! What lets heads with a matrix each run as experts that every row chooses.

use vttc_plan::experts::{MAX_CHOSEN, ROUTES_IN_RECORD};
use vttc_plan::tile::TILE_COLUMNS;

use super::Layer;
use crate::builder::{Builder, IntoScalar};
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::{Items, Kernel, Operand, RESULT, Records, X};

/// An item is a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RouteToAll(pub Layer);

/// An item is one choice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Join {
    pub layer: Layer,
    /// Of each choice.
    pub width: usize,
}

impl Kernel for RouteToAll {
    fn name(&self) -> String {
        "route to all".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![Operand::step(), RESULT.written(self.0.routes())]
    }

    fn items(&self) -> Items {
        Items::per_row(self.0.row_set, 1)
    }

    fn limits(&self) -> Result<(), String> {
        limits::at_most(self.0.mixture.chosen as usize, "heads with a matrix each", MAX_CHOSEN as usize)
    }

    fn define(&self, b: &Builder) {
        let mixture = self.0.mixture;
        let at = b.scratch(mixture.route_bytes() as usize);
        b.await_inputs();
        b.each(mixture.weights_offset() / 4, |choice| {
            b.store(choice * 4u32 + at, choice);
            b.store(choice * 4u32 + (at + mixture.weights_offset()), 1f32.to_bits());
        });
        let (record, place) = b.item().split(ROUTES_IN_RECORD);
        b.write(RESULT, record, place * mixture.route_bytes(), mixture.route_bytes(), at);
        b.wait();
    }
}

impl Join {
    fn result(&self) -> Plane {
        Plane { operand: RESULT, width: self.layer.mixture.chosen as usize * self.width }
    }
}

impl Kernel for Join {
    fn name(&self) -> String {
        "join".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let result = Records::plane(self.layer.row_set, self.result().width);
        vec![Operand::step(), RESULT.written(result), X.read(self.layer.for_each_choice(self.width))]
    }

    fn items(&self) -> Items {
        Items::per_row(self.layer.row_set, self.layer.mixture.chosen as usize)
    }

    fn limits(&self) -> Result<(), String> {
        limits::wide_head_size(self.width)
    }

    fn define(&self, b: &Builder) {
        let (x, at) =
            (Plane { operand: X, width: self.width }, b.scratch(4 * self.width.next_multiple_of(TILE_COLUMNS)));
        let (row, choice) = b.item().split(self.layer.mixture.chosen);
        b.await_inputs();
        x.read_from_multiple(b, [b.item(), 0u32.scalar(b)], TILE_COLUMNS, self.width, at);
        b.wait();
        self.result().write(b, row, choice * self.width, self.width, at);
        b.wait();
    }
}
