//! The host twin of the product kernel: the same exact sums, then the same f32 steps in the same order.
//!
//! A band's 32 outputs are in the order of the kernel's quarters: lane `8q + c` is row `16(q % 2) + 2c + q / 2`.

mod portable;
mod scales;

use std::mem::offset_of;

use vttc_plan::mailbox::Step;
use vttc_plan::tile::{self, DIGIT_BYTES, Format, Scales, TILE_COLUMNS};
use vttc_plan::{Access, Addend, Command, Product};
use zerocopy::IntoBytes;

pub use self::portable::Portable;
use self::scales::TileScales;
use super::memory::Memory;
use super::vectors::{add, lanes, mul};

pub const MAX_TOKENS: usize = 8;

/// 256 activations of one token.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub struct Block {
    pub values: [i16; TILE_COLUMNS],
    /// The sum of each 16.
    sums: [i32; 16],
    unit: f32,
}

/// For each token and span, each output's sum of weights times activations.
#[repr(align(64))]
pub struct SpanSums(pub [[[i32; 32]; 16]; MAX_TOKENS]);

/// A tile's planes, widened to 2 or 4 bits.
pub struct Planes<'a> {
    pub format: &'a Format,
    pub codes: [&'a [u8]; 2],
    pub columns: usize,
}

/// A way to form a tile's integer sums.
pub trait Sums: Copy {
    fn tile(self, planes: &Planes, tokens: &[Block], sums: &mut SpanSums);

    /// Asks for these bytes to be brought into the cache.
    fn prefetch(self, _bytes: &[u8], _ahead: usize) {}
}

pub struct Multiplier {
    /// For each tile in turn, a block for each token.
    blocks: Vec<Block>,
    tokens: usize,
    record: Vec<u8>,
    sums: Box<SpanSums>,
    scales: Box<TileScales>,
    widened: Box<[u8; 4096]>,
}

impl Default for Multiplier {
    fn default() -> Multiplier {
        let sums = Box::new(SpanSums([[[0; 32]; 16]; MAX_TOKENS]));
        Multiplier {
            blocks: Vec::new(),
            tokens: 0,
            record: Vec::new(),
            sums,
            scales: Box::default(),
            widened: Box::new([0; 4096]),
        }
    }
}

fn output_of(lane: usize) -> usize {
    16 * (lane / 8 % 2) + 2 * (lane % 8) + lane / 16
}

impl Multiplier {
    /// Turns the activations back from SrcB's form into integers.
    #[inline(always)]
    pub fn prepare(&mut self, product: &Product, operands: &[Access], memory: &Memory) -> Result<(), String> {
        let count = memory.peek(
            &operands[0],
            if product.samples { offset_of!(Step, samples) } else { offset_of!(Step, rows) } as u32,
        )?;
        self.tokens = count.clamp(1, product.tokens) as usize;
        self.record.resize(tile::activation_record_bytes(product.tokens, product.digits) as usize, 0);
        self.blocks.clear();
        for record in 0..operands[2].records {
            memory.read(&operands[2], record, 0, &mut self.record)?;
            let (digits, units) = self.record.split_at((DIGIT_BYTES * product.digits) as usize);
            for token in 0..self.tokens {
                let unit = f32::from_le_bytes(units.as_chunks().0[16 * token]);
                let mut block = Block { values: [0; TILE_COLUMNS], sums: [0; 16], unit };
                for (index, rows) in digits.as_chunks::<256>().0.iter().enumerate() {
                    let slice = index % 16;
                    let row = &rows.as_chunks::<32>().0[if product.tokens == 1 { slice / 2 % 4 } else { token }];
                    let whole: [i32; 16] = lanes!(16, |i| whole_number(u16::from_le_bytes(row.as_chunks().0[i])));
                    for (value, whole) in block.values.as_chunks_mut::<16>().0[slice].iter_mut().zip(whole) {
                        *value = value.wrapping_add(whole as i16);
                    }
                    block.sums[slice] = whole.into_iter().fold(block.sums[slice], i32::wrapping_add);
                }
                self.blocks.push(block);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn band<const FLUSH: bool>(
        &mut self,
        sums: impl Sums,
        product: &Product,
        command: &Command,
        memory: &Memory,
        item: u32,
    ) -> Result<(), String> {
        let format = Format::by_id(product.format).ok_or("its format is unknown")?;
        let (operands, tile_bytes) = (&command.operands, format.tile_bytes(TILE_COLUMNS));
        let mut totals = [[0f32; 32]; MAX_TOKENS];
        let per_band = if product.by_tile { operands[2].records } else { 1 };
        let (first_tile, blocks) = (item % per_band, self.blocks.chunks_exact(self.tokens));
        let tiles = memory.constant(&operands[1], item)?.chunks(tile_bytes).zip(blocks.skip(first_tile as usize));
        for (index, (tile, blocks)) in tiles.enumerate() {
            let columns = (product.columns as usize - index * TILE_COLUMNS).min(TILE_COLUMNS);
            let mut codes: [&[u8]; 2] = [&[], &[]];
            let mut rest = tile;
            for (codes, plane) in codes.iter_mut().zip(format.planes) {
                (*codes, rest) = rest.split_at(tile::plane_bytes(plane.bits, columns));
            }
            // No format has two planes to widen.
            let last = format.planes.len() - 1;
            if format.planes[last].bits % 2 == 1 {
                sums.prefetch(codes[last], tile_bytes);
                tile::widen(format.planes[last].bits, codes[last], &mut *self.widened);
                codes[last] = &*self.widened;
            }
            sums.prefetch(rest, tile_bytes);
            sums.tile(&Planes { format, codes, columns }, blocks, &mut self.sums);
            self.scales.decode(format, rest, columns);
            for ((total, block), sums) in totals.iter_mut().zip(blocks).zip(&self.sums.0) {
                let term = scale::<FLUSH>(format, &self.scales, sums, block, columns);
                *total = lanes!(32, |i| add::<FLUSH>(total[i], term[i]));
            }
        }

        let band = first_tile * (command.items / per_band) + item / per_band;
        let (row_records, offset) = (product.row_records, band as usize % 8 * 128);
        for (token, total) in (0..).zip(&totals[..self.tokens]) {
            let mut out = [0f32; 32];
            (0..32).for_each(|lane| out[output_of(lane)] = total[lane]);
            if product.addend != Addend::None {
                let (mut addend, row) = ([0f32; 32], if product.addend == Addend::Plane { token } else { 0 });
                memory.read(&operands[4], row * row_records + band / 8, offset, addend.as_mut_bytes())?;
                out = lanes!(32, |i| add::<FLUSH>(out[i], addend[i]));
            }
            memory.write(&operands[3], token * row_records + band / 8, offset, out.as_bytes())?;
        }
        Ok(())
    }
}

/// The integer in a bf16 that holds it times 2^-125.
#[inline(always)]
fn whole_number(half: u16) -> i32 {
    const ROUNDER: f32 = vttc_plan::lane::functions::ROUNDER;
    let number = f32::from_bits(u32::from(half) << 16) * f32::from_bits((127 + 125) << 23);
    (number + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// What a tile adds to one token's totals.
#[inline(always)]
fn scale<const FLUSH: bool>(
    format: &Format,
    scales: &TileScales,
    sums: &[[i32; 32]; 16],
    block: &Block,
    columns: usize,
) -> [f32; 32] {
    // Adding to -0 changes nothing, so these start as if with their first term.
    let (mut terms, mut minima) = ([-0f32; 32], [-0f32; 32]);
    for half in 0..columns.div_ceil(128) {
        let mut partial = [-0f32; 32];
        for span in format.spans_in_half(half, columns) {
            let (sums, scale) = (&sums[span % 16], &scales.spans[span % 16]);
            partial = lanes!(32, |i| add::<FLUSH>(mul::<FLUSH>(sums[i] as f32, scale[i]), partial[i]));
        }
        terms = lanes!(32, |i| add::<FLUSH>(terms[i], partial[i]));
        if format.has_minimum() {
            let mut partial = [-0f32; 32];
            for span in format.spans_in_half(half, columns) {
                let ones = if format.span == 16 {
                    block.sums[span]
                } else {
                    block.sums[2 * span].wrapping_add(block.sums[2 * span + 1])
                };
                let minimum = &scales.minima[span % 16];
                partial = lanes!(32, |i| add::<FLUSH>(mul::<FLUSH>(ones as f32, minimum[i]), partial[i]));
            }
            minima = lanes!(32, |i| add::<FLUSH>(minima[i], partial[i]));
        }
    }
    let Scales::Nested { minimum, .. } = format.scales else {
        return lanes!(32, |i| mul::<FLUSH>(add::<FLUSH>(terms[i], minima[i]), block.unit));
    };
    let terms: [f32; 32] = lanes!(32, |i| mul::<FLUSH>(mul::<FLUSH>(scales.outer[0][i], block.unit), terms[i]));
    if !minimum {
        return terms;
    }
    lanes!(32, |i| add::<FLUSH>(terms[i], -mul::<FLUSH>(mul::<FLUSH>(scales.outer[1][i], block.unit), minima[i])))
}
