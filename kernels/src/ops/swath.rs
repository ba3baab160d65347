//! An expression of a wide step that quantises only some columns of its result, a *swath*. Its operands have just those.

use vttc_plan::tile::TILE_COLUMNS;

use super::common::quantise;
use super::rowwise::Rowwise;
use crate::builder::Builder;
use crate::{Items, Kernel, Operand, RESULT, Records};

#[derive(Clone, Debug, PartialEq)]
pub struct Swath {
    /// With the swath's width.
    pub own: Rowwise,
    /// A multiple of 256.
    pub first_column: usize,
    /// Of the whole result.
    pub width: usize,
}

impl Kernel for Swath {
    fn name(&self) -> String {
        self.own.name()
    }

    fn operands(&self) -> Vec<Operand> {
        let layout = self.own.activations().expect("a swath is quantised");
        let [first, end] = [0, self.own.width].map(|columns| layout.records(self.first_column + columns) as u32);
        let result = RESULT.written(Records { touched: first..end, ..quantise::records(layout, self.width) });
        self.own.operands().into_iter().map(|it| if it.name == RESULT { result.clone() } else { it }).collect()
    }

    fn items(&self) -> Items {
        self.own.items()
    }

    fn limits(&self) -> Result<(), String> {
        self.own.limits()
    }

    fn define(&self, b: &Builder) {
        let first_block = (self.first_column / TILE_COLUMNS) as u32;
        self.own.offer_shortcut(b, first_block);
        self.own.octets(b, first_block);
    }
}
