//! What the SFPU makes of a tile before it is folded: the table of multipliers, the leading faces and the factors.

use std::array::from_fn;
use std::sync::Arc;

use vttc_plan::activations::{Activations, FROM_DIGIT};
use vttc_plan::lane::CELLS;
use vttc_plan::tile::TILE_COLUMNS;

use crate::builder::{Builder, Cells, IntoScalar, Scalar, Statement, Vector};
use crate::lower::wide::{Room, Step, Tile, fold};
use crate::ops::product::Product;
use crate::ops::product::digits::{self, PrePass};
use crate::ops::product::folding::{FOLD_ROW, Folding, HALF_ROWS};
use crate::ops::product::scales::{self, ScaleReader};

/// Cancels the exponent of the codes.
const TO_SRC_B: f32 = 1.0 / FROM_DIGIT;

/// The first cells of what is made in the second half of Dst. The pre-pass comes once the table has left, and ends before the
/// leading faces.
const TABLE: usize = HALF_ROWS as usize / 2;
const LEADING_FACES: usize = TABLE + FOLD_ROW as usize / 2;
const STORED: usize = LEADING_FACES + 52;
const HALF_WORDS: usize = STORED + 8;
const _: () = assert!(digits::CELLS <= LEADING_FACES);
/// Floats have one half-word.
const UNITS: usize = HALF_WORDS + 2;

pub struct Preparer<'b> {
    b: &'b Builder,
    folding: Arc<Folding>,
    pre_pass: PrePass<'b>,
    room: Room,
    /// The turns use all of Dst, so no cell is free for a spill.
    pub dst: Cells<'b>,
}

/// The group and the parity of each row's outputs, in a vector of scales.
fn quarters<T>(vectors: [T; 4]) -> impl Iterator<Item = (u32, usize, T)> {
    vectors.into_iter().enumerate().map(|(quarter, vector)| (quarter as u32 % 2, quarter / 2, vector))
}

impl<'b> Preparer<'b> {
    pub fn new(b: &'b Builder, product: &Product) -> Preparer<'b> {
        let folding = Arc::new(Folding::of(product.format).for_rows(product.stored().activations()));
        let (dst, faces) = (b.cells(CELLS.into()), folding.face(product.format.tile_columns() as u32 / 16, 0));
        let (cells, scratch) =
            (dst.part(0, digits::CELLS), b.scratch(digits::scratch_bytes(product.format, product.safe_codes)));
        let room = Room {
            constants: b.scratch(Room::CONSTANT_BYTES * fold::constants(&folding).len()),
            table: b.scratch(64 * (Room::TABLE_ROW + folding.table_rows()) as usize),
            faces: b.scratch(17 * 16 * faces as usize),
        };
        Preparer { b, folding, pre_pass: PrePass { builder: b, cells, scratch, safe: product.safe_codes }, room, dst }
    }

    /// Makes the constants that every fold needs.
    pub fn begin(&self) {
        let (b, folding) = (self.b, &self.folding);
        let constants = fold::constants(folding);
        for (block, &half) in constants.iter().enumerate() {
            self.dst.part(2 * block, 2).fill(u32::from(half) * 0x1_0001);
        }
        self.dst.part(0, 2 * constants.len()).flush(self.room.constants);
        if !folding.format.is_float() {
            self.rounders();
        }
        b.add(Statement::Wide(Step::Begin(folding.clone(), self.room)));
    }

    fn rounders(&self) {
        let (b, folding) = (self.b, &self.folding);
        // Dst is rounded as it is aligned to a large number.
        let rounder = |grid: Option<&u32>| 1.5 * (1 << 23) as f32 * grid.map_or(1.0, |&grid| grid as f32);
        let rows = [rounder(folding.grids.first()), rounder(folding.grids.last()), 0.5, 0.0];
        self.dst.part(8, 2).fill(b.stack(rows.map(|value| b.constant(value * folding.lift * TO_SRC_B))));
        self.dst.part(8, 2).flush(self.room.table);
    }

    /// `tiles` may call [`Preparer::tile`], and between two calls it must leave the vectors alone.
    pub fn run(&self, tiles: impl FnOnce()) {
        self.b.add(Statement::Wide(Step::Idle(self.folding.clone())));
        tiles();
        for step in [Step::AwaitSecondHalf, Step::AwaitScaling, Step::AwaitTile] {
            self.b.add(Statement::Wide(step));
        }
    }

    pub fn end(&self) {
        self.b.add(Statement::Wide(Step::End));
    }

    /// Adds a tile's terms to the totals of `count` panels from `first` on. `block` is an offset among the blocks, and `low` the
    /// address of the block's further panels. For few rows `block` is the address of their record, and `first` says which half of that is meant.
    pub fn tile(&self, columns: usize, [tile, totals, block, low]: [Scalar<'b>; 4], [first, count]: [Scalar<'b>; 2]) {
        let (b, folding, format) = (self.b, &self.folding, self.folding.format);
        b.add(Statement::Wide(Step::AwaitSecondHalf));
        let half_words = self.dst.part(HALF_WORDS, format.half_words(columns));
        let stored = self.dst.part(STORED, 2 * format.half_words(columns).div_ceil(4));
        stored.fetch_rows(tile + format.scales_offset(columns), format.half_words(columns));
        b.add(Statement::Wide(Step::AwaitScaling));
        scales::split_half_words(b, stored, half_words);
        let scales = ScaleReader { format, half_word: &|index| half_words.at(index) };
        let table = self.dst.part(TABLE, folding.table_rows() as usize / 2);
        assert!(TABLE + table.iter().count() <= if folding.takes_sums() { LEADING_FACES } else { STORED });
        if !format.is_float() {
            self.table(&scales);
        }
        self.faces_of_minima(&scales);

        b.add(Statement::Wide(Step::AwaitTile));
        if !format.is_float() {
            table.flush(self.room.table + 64 * Room::TABLE_ROW);
        }
        let digits = self.pre_pass.define(format, tile, columns);
        let sources = digits.digits.into_iter().map(|digit| digit.sources).collect();
        let described = Tile { folding: folding.clone(), columns, room: self.room, sources };
        // The other threads take as long to start as the rest takes here.
        b.add(Statement::Wide(Step::HandOff(described.clone(), count.operand(b))));
        self.leading_face(0).fill(1.0 / 16.0);
        self.factors(&scales, columns);
        folding.narrow.inspect(|&layout| self.units(layout, block));
        let operands = [tile, totals, block, low, first, count].map(|scalar| scalar.operand(b));
        b.add(Statement::Wide(Step::Tile(described, operands)));
    }

    /// Gives both halves of Dst the units of a record that is no panel.
    fn units(&self, layout: Activations, record: Scalar<'b>) {
        let units = self.dst.part(UNITS, self.folding.tokens as usize / 4);
        units.fetch_rows(record + layout.unit_offset(0), layout.tokens.div_ceil(2) as usize);
        for row in [0, HALF_ROWS].map(|half| (half + self.folding.units_row()) as usize) {
            units.iter().enumerate().for_each(|(quad, units)| self.dst.at(row / 2 + 2 * quad).set(units));
        }
    }

    /// For each quarter of the outputs, a vector whose rows are four spans.
    fn four_spans(&self, first: usize, of_span: impl Fn(usize) -> Vector<'b>) -> [Vector<'b>; 4] {
        self.b.transpose(from_fn(|index| of_span(first + index)))
    }

    fn table(&self, scales: &ScaleReader<'_, 'b>) {
        let (b, folding) = (self.b, &self.folding);
        let signs = if folding.grids.is_empty() { &[1.0][..] } else { &[1.0, -1.0] };
        for first in (0..folding.table_spans() as usize).step_by(4) {
            let spans = |of_span: &dyn Fn(usize) -> Vector<'b>| match folding.is_nested() {
                true => self.four_spans(first, of_span).map(Some),
                false => [None; 4],
            };
            let put = |multiplier: usize,
                       place: u32,
                       (group, parity, values): (u32, usize, Option<Vector<'b>>),
                       factor: f32| {
                let row = folding.table_row(multiplier, place, group) as usize + first;
                let factor = factor * TO_SRC_B;
                self.dst.at(TABLE + row / 2 + parity).set(values.map_or(b.constant(factor), |values| values * factor));
            };
            for quarter in quarters(spans(&|span| scales.scale(span))) {
                for (index, multiplier) in folding.multipliers.iter().enumerate() {
                    signs.iter().for_each(|&sign| put(index, folding.place_of(sign < 0.0), quarter, sign * multiplier));
                }
            }
            if folding.has_floor() {
                quarters(spans(&|span| scales.minimum(span)))
                    .for_each(|quarter| put(folding.multipliers.len(), 0, quarter, 1.0));
            }
        }
    }

    fn leading_face(&self, index: usize) -> Cells<'b> {
        self.dst.part(LEADING_FACES + 8 * index, 8)
    }

    /// A face of minima has the eight spans, and then each times 64, to meet the two digits of the sums.
    fn faces_of_minima(&self, scales: &ScaleReader<'_, 'b>) {
        for first in [0, 4].into_iter().filter(|_| self.folding.takes_sums()) {
            for (group, parity, minima) in quarters(self.four_spans(first, |span| scales.minimum(span))) {
                let high = minima.greater(31.5) & 32.0;
                for (digit, values) in [high, minima - high].into_iter().enumerate() {
                    let face = self.leading_face(1 + 2 * group as usize + digit);
                    face.at(first / 2 + parity).set(values);
                    face.at(4 + first / 2 + parity).set(values * 64.0);
                }
            }
        }
    }

    /// Gives each half of Dst the float scales of the groups that its turns have.
    fn factors(&self, scales: &ScaleReader<'_, 'b>, columns: usize) {
        let folding = &self.folding;
        let put = |index: u32, kind: u32, factor: Vector<'b>| {
            for (group, parity, values) in quarters(factor.spread()) {
                // The last turn, which has the second group, is in the first half.
                for half in (0..2).filter(|&half| folding.groups == 2 || half != group) {
                    let row = HALF_ROWS * half + folding.factor_row(index + group * (folding.groups - 1), kind);
                    self.dst.at(row as usize / 2 + parity).set(values);
                }
            }
        };
        if folding.is_nested() {
            debug_assert_eq!(columns, TILE_COLUMNS);
            put(0, 0, scales.outer_scale() * (1.0 / folding.lift));
            return (1..folding.kinds()).for_each(|kind| put(0, kind, scales.outer_minimum()));
        }
        for span in 0..columns.div_ceil(folding.format.span) {
            put(span as u32, 0, scales.scale(span));
            (1..folding.kinds()).for_each(|kind| put(span as u32, kind, scales.minimum(span)));
        }
    }
}
