//! In a wide trace each row is quantised once, and not for each of its choices. A [dispatch](super::Dispatch) then only gathers
//! the digits of each group's rows. A piece is 256 values of an octet of rows.

use vttc_ir::Precision;
use vttc_plan::activations::OCTET;
use vttc_plan::tile::TILE_COLUMNS;

use super::dispatch::within_width;
use super::{Grouping, Layer};
use crate::builder::{Builder, Scalar};
use crate::ops::common::ahead::Ahead;
use crate::ops::common::quantise::Octet;
use crate::{Items, Kernel, Operand, PromptStep, RESULT, Records, Rows, X};

/// Of 256 values, as [`Octet::export`] gives them.
pub(super) const BYTES: u32 = 128 * Octet::EXPORTED_CELLS as u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowDigits {
    pub layer: Layer,
    pub width: usize,
}

/// Where one of an octet's rows lies among them. The even ones come first.
pub(super) fn place(row: Scalar<'_>) -> Scalar<'_> {
    row % 2u32 * 4u32 + row / 2u32
}

impl RowDigits {
    fn blocks(&self) -> usize {
        self.width.div_ceil(TILE_COLUMNS)
    }

    pub(super) fn records(&self) -> Records {
        Records::new(BYTES as usize, Rows::Of(self.layer.row_set), self.blocks())
    }

    /// Gives `body` the record and the place of each of a piece's rows.
    fn each_row<'b>(&self, b: &'b Builder, piece: Scalar<'b>, body: impl FnOnce(Scalar<'b>, Scalar<'b>)) {
        let (octet, block) = piece.split(self.blocks());
        let first = octet * OCTET;
        b.each((b.row_count(self.layer.row_set) - first).min(OCTET), |row| {
            body((first + row) * self.blocks() + block, place(row))
        });
    }
}

impl Kernel for RowDigits {
    fn name(&self) -> String {
        "rows' digits".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![Operand::step(), RESULT.written(self.records()), X.read(Records::plane(self.layer.row_set, self.width))]
    }

    /// It takes the cores that the grouping in its stage leaves idle.
    fn items(&self) -> Items {
        let (all, busy) = (self.layer.shares, Grouping(self.layer).items().count);
        Items::per_step(all.saturating_sub(busy).max(all / 2) as usize)
    }

    fn prompt_clocks(&self, _: PromptStep) -> f64 {
        0.0
    }

    fn define(&self, b: &Builder) {
        const VALUES_BYTES: u32 = 1024 * OCTET;
        let octet = Octet::new(b, self.layer.mixture.group_size, Precision::Balanced);
        let cells = b.cells(4 * Octet::EXPORTED_CELLS);
        let ahead = Ahead {
            items: self.items(),
            pieces: b.row_count(self.layer.row_set).div_ceil(OCTET) * self.blocks(),
            bytes: (VALUES_BYTES + OCTET * BYTES) as usize,
            read_constants: &|_, _| {},
            read: &|piece, at| {
                self.each_row(b, piece, |record, place| b.read(X, record, 0u32, 1024u32, place * 1024u32 + at))
            },
            work: &|piece, at| {
                let start = piece.split(self.blocks()).1 * TILE_COLUMNS;
                b.each(2u32, |half| {
                    cells.part(0, 32).fetch(half * (VALUES_BYTES / 2) + at);
                    octet.quantise(0, &|row, at| within_width(b, self.width, cells.at(8 * row + at), start, at));
                    octet.export(0, cells);
                    cells.flush(half * cells.bytes() + at + VALUES_BYTES);
                });
                b.wait();
                b.errand(|| {
                    self.each_row(b, piece, |record, place| {
                        b.write(RESULT, record, 0u32, BYTES, place * BYTES + at + VALUES_BYTES)
                    })
                });
            },
        };
        ahead.define(b);
    }
}
