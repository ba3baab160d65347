//! A wide step's gate for some of its columns, a *swath*. It quantises an expression of two products, straight from their totals.
//!
//! A row of a patch is a slice of one token, and the quantiser wants just such rows. So nothing is transposed on either side.

use vttc_plan::activations::{OCTET, PANEL};
use vttc_plan::lane::{self, Shortcut};
use vttc_plan::patches::{PATCH_BYTES, Patches, ROW_BYTES};
use vttc_plan::tile::{BAND_ROWS, TILE_COLUMNS};

use super::common::ahead::Ahead;
use super::common::quantise::{self, Octet};
use super::rowwise::{Rowwise, SECOND};
use crate::builder::{Builder, Scalar};
use crate::{Items, Kernel, Name, Operand, PromptStep, RESULT, Records, X};

const BLOCK_BANDS: u32 = (TILE_COLUMNS / BAND_ROWS) as u32;
/// Of an octet's slice, and of all 16.
const SLICE_BYTES: u32 = OCTET * ROW_BYTES;
const PIECE_BYTES: u32 = 2 * BLOCK_BANDS * SLICE_BYTES;

#[derive(Clone, Debug, PartialEq)]
pub struct Swath {
    /// With the swath's width, which is a multiple of 256.
    pub own: Rowwise,
    pub first_column: usize,
    /// Of the whole result.
    pub width: usize,
    /// Of each product.
    pub totals: [(Records, Patches); 2],
}

impl Kernel for Swath {
    fn name(&self) -> String {
        "swath".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let layout = self.own.activations().expect("a swath is quantised");
        let [first, end] = [0, self.own.width].map(|columns| layout.records(self.first_column + columns) as u32);
        let result = RESULT.written(Records { touched: first..end, ..quantise::records(layout, self.width) });
        vec![Operand::step(), result, X.read(self.totals[0].0.clone()), SECOND.read(self.totals[1].0.clone())]
    }

    fn items(&self) -> Items {
        self.own.items()
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        self.own.prompt_clocks(step)
    }

    fn define(&self, b: &Builder) {
        let (own, first_block) = (&self.own, (self.first_column / TILE_COLUMNS) as u32);
        let patches = Some([0, 1].map(|which| self.totals[which].1));
        b.offer(Shortcut::Rowwise(lane::Rowwise { first_block, patches, ..own.shortcut(b) }));
        let (result, others) = (Octet::new(b, own.tokens, own.quantise.expect("a swath is quantised")), b.cells(32));
        let ahead = Ahead {
            items: self.items(),
            pieces: b.row_count(own.row_set).div_ceil(OCTET) * own.blocks(),
            bytes: 2 * PIECE_BYTES as usize,
            read_constants: &|_, _| {},
            read: &|piece, at| {
                self.read(b, (X, self.totals[0].1), piece, at);
                self.read(b, (SECOND, self.totals[1].1), piece, at + PIECE_BYTES);
            },
            work: &|piece, at| {
                for (which, values) in (0u32..).zip([0, 1].map(|which| result.eight_slices(which))) {
                    values.fetch(at + which * PIECE_BYTES / 2);
                    others.fetch(at + (which + 2) * PIECE_BYTES / 2);
                    (0..4).for_each(|run| own.apply_to_all(b, values.part(8 * run, 8), others.part(8 * run, 8), None));
                }
                (0..2).for_each(|half| result.quantise_slices(half, &|_| {}));
                b.wait();
                let (octet, block) = piece.split(own.blocks());
                result.write(RESULT, block + first_block, octet);
            },
        };
        ahead.define(b);
    }
}

impl Swath {
    /// Starts reading an octet's slices of one block. This is [`Patches::locate`] and [`Patches::row_offset`] on a core.
    fn read<'b>(&self, b: &'b Builder, (operand, patches): (Name, Patches), piece: Scalar<'b>, to: Scalar<'b>) {
        let (Patches { first_record, team, run }, (octet, block)) = (patches, piece.split(self.own.blocks()));
        let ((panel, token), panels) = ((octet * OCTET).split(PANEL), b.row_count(self.own.row_set).div_ceil(PANEL));
        let (row_offset, of_team) = ((token / run * run + token) * ROW_BYTES, panels * team.bands);
        let (patch, at, end) = (b.variable(block * BLOCK_BANDS * panels + panel), b.variable(to), to + PIECE_BYTES);
        b.repeat(|| {
            let worker = (patch * team.workers + (team.workers - 1)) / of_team;
            let offset = (patch - worker * of_team / team.workers) * PATCH_BYTES + row_offset;
            let record = worker + first_record;
            b.read(operand, record, offset, SLICE_BYTES, at);
            b.read(operand, record, offset + run * ROW_BYTES, SLICE_BYTES, at + SLICE_BYTES);
            patch.increase(panels);
            at.increase(2 * SLICE_BYTES);
            at.less(end)
        });
    }
}
