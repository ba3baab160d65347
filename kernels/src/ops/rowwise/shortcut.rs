//! Describes a norm or an expression to the host.

use std::cell::RefCell;

use vttc_ir::elementwise::{Arithmetic, Binary};
use vttc_ir::{Precision, Rowwise as Kind};
use vttc_plan::Addend;
use vttc_plan::lane::{self, Digits, Formula, Primitive};

use super::Rowwise;
use crate::builder::Builder;
use crate::{RESULT, RowSet, X};

#[derive(Default)]
struct Listing(RefCell<Vec<Primitive>>);

impl Listing {
    /// Returns the number of its value. The first two are the operands.
    fn add(&self, primitive: Primitive) -> u8 {
        self.0.borrow_mut().push(primitive);
        self.0.borrow().len() as u8 + 1
    }
}

impl Arithmetic for Listing {
    type Value = u8;

    fn constant(&self, value: f32) -> u8 {
        self.add(Primitive::Constant(value.to_bits()))
    }

    fn binary(&self, op: Binary, left: u8, right: u8) -> u8 {
        self.add(match op {
            Binary::Add => Primitive::Add([left, right]),
            Binary::Mul => Primitive::Mul([left, right]),
            Binary::Min => Primitive::Min([left, right]),
            Binary::Max => Primitive::Max([left, right]),
        })
    }

    fn sigmoid(&self, x: u8) -> u8 {
        self.add(Primitive::Sigmoid(x))
    }
}

impl Rowwise {
    pub(in crate::ops) fn shortcut(&self, b: &Builder) -> lane::Rowwise {
        let positions = [RESULT, X].map(|name| usize::from(b.position_of(name)));
        assert_eq!(positions, [lane::Rowwise::RESULT, lane::Rowwise::X]);
        let formula = match &self.kind {
            Kind::RmsNorm { epsilon } => Formula::Norm { epsilon: epsilon.to_bits() },
            Kind::Elementwise(expression) => {
                let listing = Listing::default();
                let result = expression.evaluate(&listing, &[0, 1]);
                Formula::Expression { primitives: listing.0.into_inner(), result }
            }
        };
        lane::Rowwise {
            width: self.width as u32,
            tokens: self.tokens,
            is_sampled: self.row_set == RowSet::Sampled,
            second: match (self.has_second(), self.vector) {
                (false, _) => Addend::None,
                (true, true) => Addend::Vector,
                (true, false) => Addend::Plane,
            },
            formula,
            digits: self.quantise.map(|precision| match precision {
                Precision::Balanced => Digits::Balanced,
                Precision::Exact => Digits::Exact,
                Precision::Fine => Digits::Fine,
            }),
            first_block: 0,
            patches: None,
        }
    }
}
