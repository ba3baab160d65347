//! The host twin of the product kernel: the same exact sums, then the same f32 steps in the same order.
//!
//! Until a band is done, its 32 outputs lie in the lanes in the order that AVX2's shuffles leave them in; see [`output_of`].

mod activations;
mod experts;
mod floats;
pub mod portable;
mod read_ahead;
mod scales;
pub mod terms;
mod tile;
mod wide;

use std::ops::Range;

use vttc_plan::tile::{Format, TILE_COLUMNS, sheet_bytes, widen};
use vttc_plan::{Access, Addend, Command, Product, ProductOperands};
use zerocopy::IntoBytes;

#[cfg(target_arch = "x86_64")]
pub use self::activations::FEW_TOKENS;
pub use self::activations::{Block, Slice};
pub use self::experts::Experts;
use self::floats::FloatWords;
pub use self::read_ahead::{Ahead, ReadAhead};
use self::scales::TileScales;
pub use self::tile::{SpanSums, Tile};
use super::backend::Backend;
use super::memory::Memory;
use super::vectors::{add, lanes};

const MAX_TOKENS: usize = vttc_plan::activations::PANEL as usize;
const MAX_DIGITS: usize = 2;

/// The row of a band that a lane holds.
pub const fn output_of(lane: usize) -> usize {
    let (parity, half, group) = (lane / 16, lane / 8 % 2, lane / 4 % 2);
    16 * group + 4 * half + [0, 8, 2, 10][lane % 4] + parity
}

pub struct Multiplier {
    pub read_ahead: ReadAhead,
    /// For each tile in turn, for each digit, a block for each token.
    blocks: Vec<Block>,
    tokens: usize,
    digits: usize,
    legs: usize,
    /// See [`Format::fuses`].
    fuses: bool,
    /// The columns of a block.
    block_columns: usize,
    /// Of a wide product: the panel that the blocks are of.
    panel: Option<u32>,
    record: Vec<u8>,
    sums: Box<SpanSums>,
    scales: Box<TileScales>,
    widened: Box<[u8; 4096]>,
    floats: Box<FloatWords>,
    totals: [[f32; 32]; MAX_TOKENS],
}

impl Default for Multiplier {
    fn default() -> Multiplier {
        Multiplier {
            read_ahead: ReadAhead::default(),
            blocks: Vec::new(),
            tokens: 0,
            digits: 0,
            legs: 1,
            fuses: false,
            block_columns: TILE_COLUMNS,
            panel: None,
            record: Vec::new(),
            sums: Box::new(SpanSums([[[0; 32]; 16]; MAX_TOKENS * MAX_DIGITS])),
            scales: Box::default(),
            widened: Box::new([0; 4096]),
            floats: Box::default(),
            totals: [[0.0; 32]; MAX_TOKENS],
        }
    }
}

/// Some tiles of a band.
pub struct Band<'a> {
    pub stored: &'a [u8],
    /// Of the whole band.
    pub columns: usize,
    pub first_tile: usize,
}

fn format_of(product: &Product) -> Result<&'static Format, &'static str> {
    Format::by_id(product.format).ok_or("its format is unknown")
}

fn operands_of<'a>(product: &Product, operands: &'a [Access]) -> Result<ProductOperands<'a>, &'static str> {
    product.operands(operands).ok_or("it lacks an operand")
}

pub fn tiles(product: &Product) -> u32 {
    product.columns.div_ceil(format_of(product).map_or(TILE_COLUMNS, Format::tile_columns) as u32)
}

impl Multiplier {
    /// Turns the activations back from SrcB's form into integers.
    #[inline(always)]
    pub fn prepare(
        &mut self,
        backend: impl Backend,
        product: &Product,
        operands: &[Access],
        memory: &Memory,
    ) -> Result<(), String> {
        let (x, count) = (operands_of(product, operands)?.x, memory.manifest().row_set(product.rows).count);
        self.take_rows(backend, product, (x, 0), memory.word(count)?, memory)
    }

    /// The same for `rows` rows, whose records start at `first`.
    #[inline(always)]
    pub fn take_rows(
        &mut self,
        backend: impl Backend,
        product: &Product,
        (x, first): (&Access, u32),
        rows: u32,
        memory: &Memory,
    ) -> Result<(), String> {
        self.tokens = rows.clamp(1, product.tokens) as usize;
        (self.digits, self.legs) = (product.digits as usize, product.legs as usize);
        let (format, layout) = (format_of(product)?, product.activations());
        self.fuses = format.fuses(product.digits);
        self.record.resize(layout.record_bytes() as usize, 0);
        let per_tile = self.tokens * self.digits;
        self.block_columns = layout.record_columns();
        self.blocks.resize((product.columns as usize).div_ceil(self.block_columns) * per_tile, Block::ZERO);
        for (record, blocks) in (first..).step_by(layout.panels() as usize).zip(self.blocks.chunks_exact_mut(per_tile))
        {
            memory.read(x, record, 0, &mut self.record)?;
            activations::read(backend, &self.record, layout, format.span, blocks);
        }
        if format.is_float() {
            self.join_digits();
        }
        Ok(())
    }

    /// If it is `joined`, an item of a product by tile is a whole band; see [`vttc_plan::lane::Terms`].
    #[inline(always)]
    pub fn items<B: Backend>(
        &mut self,
        backend: B,
        (product, joined): (&Product, bool),
        command: &Command,
        memory: &Memory,
        items: Range<u32>,
    ) -> Result<(), String> {
        let (format, operands) = (format_of(product)?, operands_of(product, &command.operands)?);
        let per_band = if product.by_tile { tiles(product) } else { 1 };
        let per_item = if joined { per_band } else { 1 };
        for item in items.map(|item| item * per_item) {
            let (stored, first_tile) = (memory.constants(operands.weights, item, per_item)?, item % per_band);
            let band = Band { stored, columns: product.columns as usize, first_tile: first_tile as usize };
            self.multiply(backend, format, &band);

            let place = first_tile * (command.items / per_band) + item / per_band;
            self.write::<B>(product, &operands, [0, place], memory)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn multiply<B: Backend>(&mut self, backend: B, format: &Format, band: &Band) {
        if format.is_float() { backend.float_band(self, format, band) } else { backend.band(self, format, band) }
    }

    /// Writes the totals, with the addend, to a band of the result's rows from `first_row` on.
    #[inline(always)]
    fn write<B: Backend>(
        &self,
        product: &Product,
        operands: &ProductOperands,
        [first_row, band]: [u32; 2],
        memory: &Memory,
    ) -> Result<(), String> {
        let (record, offset) = (band / 8, band as usize % 8 * 128);
        for (token, total) in (first_row..).zip(&self.totals[..self.tokens]) {
            let mut out = *total;
            if let Some(access) = operands.addend {
                let (mut addend, row) = ([0f32; 32], if product.addend == Addend::Plane { token } else { 0 });
                memory.read(access, row * product.row_records + record, offset, addend.as_mut_bytes())?;
                out = lanes!(32, |i| add::<B>(out[i], addend[i]));
            }
            memory.write(operands.result, token * product.row_records + record, offset, out.as_bytes())?;
        }
        Ok(())
    }

    /// Sets each token's totals. `add` adds a tile's terms to them, and is lent room for its sums. It asks for weights
    /// so many times in each span.
    #[inline(always)]
    pub fn band<B: Backend>(
        &mut self,
        backend: B,
        format: &Format,
        band: &Band,
        asks: usize,
        add: impl Fn(&Tile, &[Block], &mut SpanSums, &mut [[f32; 32]]),
    ) {
        let (tokens, legs, fuses) = (self.tokens, self.legs, self.fuses);
        self.totals[..tokens].fill([0.0; 32]);
        let blocks = self.blocks.chunks_exact(tokens * self.digits).skip(band.first_tile);
        for (index, (stored, blocks)) in band.stored.chunks(format.tile_bytes(TILE_COLUMNS)).zip(blocks).enumerate() {
            let columns = (band.columns - index * TILE_COLUMNS).clamp(format.column_multiple(), TILE_COLUMNS);
            let mut codes: [&[u8]; 2] = [&[], &[]];
            let mut rest = stored;
            for (codes, sheet) in codes.iter_mut().zip(format.sheets) {
                (*codes, rest) = rest.split_at(sheet_bytes(sheet.bits, columns));
            }
            // No format has two sheets to widen.
            let last = format.sheets.len() - 1;
            if format.sheets[last].bits % 2 == 1 {
                widen(format.sheets[last].bits, codes[last], &mut *self.widened);
                codes[last] = &*self.widened;
            }
            let mut ahead = self.read_ahead.during(stored, columns / format.span * (1 + asks));
            self.scales.decode(backend, format, rest, columns, &mut ahead);
            let tile = Tile {
                format,
                stored,
                ahead,
                codes,
                scales: &self.scales,
                columns,
                spans: columns / format.span,
                legs,
                fuses,
            };
            add(&tile, blocks, &mut self.sums, &mut self.totals[..tokens]);
        }
        for total in &mut self.totals[..tokens] {
            *total = backend.in_order(total);
        }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
impl Multiplier {
    pub fn with_blocks(format: &Format, blocks: Vec<Block>, tokens: usize, digits: usize, legs: usize) -> Multiplier {
        Multiplier { blocks, tokens, digits, legs, fuses: format.fuses(digits as u32), ..Multiplier::default() }
    }

    pub fn total_bits(&self) -> Vec<u32> {
        self.totals[..self.tokens].as_flattened().iter().map(|total| total.to_bits()).collect()
    }
}
