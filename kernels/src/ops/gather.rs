//! The embedding of each row's token, from a table that stays packed. An item is 256 values of one row.

use std::mem::offset_of;

use vttc_ir::Encoding;
use vttc_plan::mailbox::Row;
use vttc_plan::tile::{self, BAND_ROWS, Format, Scales, TILE_COLUMNS};

use super::dense;
use crate::builder::{Builder, Cells, IntoScalar, Scalar};
use crate::layout::{GROUP_ROWS, Layout};
use crate::ops::common::limits;
use crate::ops::common::plane::{self, Plane};
use crate::ops::product::scales::ScaleReader;
use crate::{Items, Kernel, Name, Operand, RESULT, Records, RowSet};

pub const TABLE: Name = Name("table");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gather {
    pub table: Layout,
    /// With several, the table is one chip's share, whose rows went to the chips in runs of [`Gather::RUN`]. A token that
    /// another chip holds then gives some other row.
    pub chips: usize,
}

impl Gather {
    pub const RUN: usize = TILE_COLUMNS;
}

impl Kernel for Gather {
    fn name(&self) -> String {
        "gather".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![
            Operand::step(),
            RESULT.written(Records::plane(RowSet::All, self.table.columns)),
            TABLE.read(Records::matrix(&self.table)).looked_up(),
        ]
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.table.columns.div_ceil(TILE_COLUMNS))
    }

    fn limits(&self) -> Result<(), String> {
        limits::whole_vectors(self.table.columns)
    }

    fn define(&self, b: &Builder) {
        define(b, &self.table, self.chips);
    }
}

fn define(b: &Builder, table: &Layout, chips: usize) {
    let Layout { encoding, columns, .. } = *table;
    let result = Plane { operand: RESULT, width: columns };
    let (row, run) = b.item().split(result.records());
    let token = b.row_field(row, offset_of!(Row, token));
    let token = if chips > 1 { token / (chips * Gather::RUN) * Gather::RUN + token % Gather::RUN } else { token };
    let (values, values_at) = (b.cells(8), b.scratch(1024));
    let stored_at = b.scratch(table.format().map_or(1024, |format| format.band_bytes(TILE_COLUMNS)));
    b.await_inputs();
    let one_run =
        |width: usize| match table.format().map(|format| Packed { b, format, width, tile_at: stored_at, values_at }) {
            Some(packed) if packed.format.is_float() => packed.floats(encoding, [token, run], values),
            Some(packed) => packed.define(token, run, values),
            None => from_dense(b, encoding, [token, run], width, values, stored_at),
        };
    b.when(run.less(columns / TILE_COLUMNS), || one_run(TILE_COLUMNS));
    if !columns.is_multiple_of(TILE_COLUMNS) {
        b.when(run.equals(columns / TILE_COLUMNS), || one_run(columns % TILE_COLUMNS));
    }
    values.flush(values_at);
    result.write(b, row, run * TILE_COLUMNS, TILE_COLUMNS, values_at);
    b.wait();
}

fn from_dense<'b>(
    b: &'b Builder,
    encoding: Encoding,
    [token, run]: [Scalar<'b>; 2],
    width: usize,
    values: Cells<'b>,
    at: u32,
) {
    let (group, row) = token.split(GROUP_ROWS);
    let (word_row, half) = row.split(4 / encoding.block_bytes());
    let offset = run * (GROUP_ROWS * encoding.row_bytes(TILE_COLUMNS)) + word_row * (4 * width);
    b.read(TABLE, group, offset, 4 * width, at);
    b.wait();
    plane::fetch_values(values, at, width);
    for high in [false, true].into_iter().filter(|_| encoding != Encoding::F32) {
        b.when(half.equals(u32::from(high)), || {
            values.iter().for_each(|words| words.set(dense::widen(encoding, words, high)))
        });
    }
}

struct Packed<'b> {
    b: &'b Builder,
    format: &'static Format,
    width: usize,
    tile_at: u32,
    values_at: u32,
}

impl<'b> Packed<'b> {
    fn define(&self, token: Scalar<'b>, run: Scalar<'b>, values: Cells<'b>) {
        let Packed { b, format, width, tile_at, .. } = *self;
        let (band, row) = token.split(BAND_ROWS);
        b.read(TABLE, band, run * format.tile_bytes(TILE_COLUMNS), format.tile_bytes(width), tile_at);
        b.wait();
        self.pick_weights(row);
        plane::fetch_values(values, self.values_at, width);

        let half_words = b.cells(format.half_words(width));
        let scales_at = row % 16u32 * 4u32 + (tile_at as usize + format.scales_offset(width));
        for (index, cell) in half_words.iter().enumerate() {
            cell.set(b.splat(b.load(scales_at + 64 * index) >> (row & 16u32)));
        }
        let scales = ScaleReader { format, half_word: &|index| half_words.at(index) };
        // The factors go in the order of ggml's, so that the result has its bits.
        for run in 0..width.div_ceil(64) {
            let spans: [usize; 4] = std::array::from_fn(|row| (64 * run + 16 * row).min(width - 16) / format.span);
            let scale = b.stack(spans.map(|span| scales.scale(span)));
            let scale = if scales.is_nested() { scales.outer_scale() * scale } else { scale };
            let minimum = format.has_minimum().then(|| b.stack(spans.map(|span| scales.minimum(span))));
            let offset =
                minimum.map(|minimum| if scales.is_nested() { -(scales.outer_minimum() * minimum) } else { minimum });
            for cell in values.part(2 * run, 2).iter() {
                let scaled = (cell.to_float() - 256.0) * scale;
                cell.set(offset.map_or(scaled, |offset| scaled + offset));
            }
        }
    }

    /// A run is up to two tiles of floats.
    fn floats(&self, encoding: Encoding, [token, run]: [Scalar<'b>; 2], values: Cells<'b>) {
        let Packed { b, format, width, tile_at, values_at } = *self;
        let Scales::Floats { shift, .. } = format.scales else { unreachable!("a format of floats") };
        let ((band, row), whole) = (token.split(BAND_ROWS), format.tile_columns());
        let tiles =
            (0..width).step_by(whole).map(|first| (first, (width - first).min(whole), format.band_bytes(first) as u32));
        for (_, columns, offset) in tiles.clone() {
            b.read(
                TABLE,
                band,
                run * format.band_bytes(TILE_COLUMNS) + offset,
                format.tile_bytes(columns),
                tile_at + offset,
            );
        }
        b.wait();
        let (first_word, half) = ((row & 16u32) * 32u32 + (row & 14u32) * 2u32 + tile_at, (row & 1u32) * 16u32);
        b.each(width / 16, |slice| {
            let (from, to) = (slice * 1024u32 + slice / 8u32 * 64u32 + first_word, slice * 64u32 + values_at);
            for columns in [0, 4, 8, 12].map(|first| [0, 1, 2, 3].map(|index| first + index)) {
                let words = columns.map(|column: u32| b.load(from + 32 * column));
                columns.into_iter().zip(words).for_each(|(column, word)| b.store(to + 4 * column, word >> half));
            }
        });
        plane::fetch_values(values, values_at, width);
        for (first, columns, offset) in tiles {
            let word = b.load(row % 16u32 * 4u32 + (tile_at + offset + format.scales_offset(columns) as u32));
            let scale = b.splat(word >> (row & 16u32)) << 16;
            for cell in values.part(first / 32, plane::cells_for(columns)).iter() {
                cell.set(dense::widen(encoding, cell, false) * 0.5f32.powi(shift as i32) * scale);
            }
        }
    }

    /// Picks one row's codes out of the sheets, as words of the weight plus 256. Nothing but a RISC-V can move single
    /// codes between lanes.
    fn pick_weights(&self, row: Scalar<'b>) {
        let Packed { b, format, width, tile_at, values_at } = *self;
        let tables = b.scratch(2 * 64);
        for (index, sheet) in format.sheets.iter().enumerate() {
            for code in 0..1 << sheet.bits {
                let value = i32::from(sheet.values[code]) + if index == 0 { 256 } else { 0 };
                b.store(tables + (64 * index + 4 * code) as u32, value);
            }
        }
        let first_code = (row & 16u32) * 16u32 + row % 16u32;
        b.each(width / 16, |slice| {
            // A slice's codes are in one run, and each column's lie a whole number of words after the last one's.
            let number = slice * 512u32 + first_code;
            let places: Vec<[Scalar; 3]> = (format.sheets.iter().enumerate())
                .map(|(index, sheet)| {
                    self.place(sheet.bits, tile_at + format.sheet_offset(index, width) as u32, number)
                })
                .collect();
            let to = slice * 64u32 + values_at;
            // A load takes long, so four columns go through each step together.
            for columns in [0, 4, 8, 12].map(|first| [0, 1, 2, 3].map(|index| first + index)) {
                let values = format.sheets.iter().zip(&places).enumerate().map(|(index, (sheet, &place))| {
                    let table = b.variable(tables + 64 * index as u32);
                    self.codes(sheet.bits, place, columns).map(|code| b.load(code * 4u32 + table))
                });
                let values = values.reduce(|a, b| std::array::from_fn(|at| a[at] + b[at])).expect("a sheet");
                columns.into_iter().zip(values).for_each(|(column, value)| b.store(to + 4 * column, value));
            }
        });
    }

    /// For the code with this number in a sheet: the address of its word, its shift, and which of the runs that share
    /// that word it is in. See [`tile::widen`].
    fn place(&self, bits: usize, sheet_at: u32, number: Scalar<'b>) -> [Scalar<'b>; 3] {
        let (word, shift) = (number * tile::widened_bits(bits)).split(32u32);
        let (run, offset) = (word / 64u32, word % 64u32 * 4u32 + sheet_at);
        let (stored, nth) = match bits {
            1 => (run / 2u32, run % 2u32),
            3 => (run / 4u32 * 3u32, run % 4u32),
            _ => (run, 0u32.scalar(self.b)),
        };
        [stored * tile::RUN_BYTES + offset, shift, nth]
    }

    /// The codes of some columns of the slice that starts at this place.
    fn codes(&self, bits: usize, [address, shift, nth]: [Scalar<'b>; 3], columns: [usize; 4]) -> [Scalar<'b>; 4] {
        let b = self.b;
        let load = |run: Scalar<'b>| {
            let first = run * tile::RUN_BYTES + address;
            columns.map(|column| b.load(first + 2 * column * tile::widened_bits(bits))).map(|word| word >> shift)
        };
        match bits {
            1 => load(0u32.scalar(b)).map(|word| word >> nth & 1u32),
            3 => {
                let codes = load(nth.min(2u32)).map(|word| word & 7u32);
                b.when(nth.equals(3u32), || {
                    for bit in 0..3u32 {
                        let tops = load(bit.scalar(b)).map(|word| (word & 8u32) >> (3 - bit));
                        (0..4).for_each(|at| codes[at].set(if bit == 0 { tops[at] } else { codes[at] | tops[at] }));
                    }
                });
                codes
            }
            _ => load(0u32.scalar(b)).map(|word| word & ((1u32 << bits) - 1)),
        }
    }
}
