//! The host twin of the product kernel: the same exact sums, then the same f32 steps in the same order.
//!
//! A band's 32 outputs are in the order of the kernel's quarters: lane `8q + c` is row `16(q % 2) + 2c + q / 2`.

pub mod portable;
mod scales;

use std::mem::offset_of;

use vttc_plan::mailbox::Step;
use vttc_plan::tile::{self, DIGIT_BYTES, Format, Scales, TILE_COLUMNS};
use vttc_plan::{Access, Addend, Command, Product};
use zerocopy::{IntoBytes, transmute};

use self::scales::TileScales;
use super::backend::Backend;
use super::memory::Memory;
use super::vectors::{add, lanes, mul};

pub const MAX_TOKENS: usize = 8;

/// 256 activations of one token.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub struct Block {
    pub values: [i16; TILE_COLUMNS],
    /// With one digit: each 16 values as bytes, and the power of two that those are short of.
    pub bytes: [i8; TILE_COLUMNS],
    pub steps: [[i16; 2]; 16],
    /// The sum of each span.
    pub sums: [i32; 16],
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
    /// Whether the activations have one digit.
    pub narrow: bool,
}

pub struct Multiplier {
    /// For each tile in turn, a block for each token.
    blocks: Vec<Block>,
    tokens: usize,
    /// For each half of a whole tile, and of a band's last.
    orders: [[Order; 2]; 2],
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
            orders: Default::default(),
            record: Vec::new(),
            sums,
            scales: Box::default(),
            widened: Box::new([0; 4096]),
        }
    }
}

/// The spans of half a tile, in the order of their terms.
#[derive(Clone, Copy, Default)]
struct Order {
    spans: [u8; 8],
    count: usize,
}

impl Order {
    fn new(spans: impl Iterator<Item = usize>) -> Order {
        let mut order = Order::default();
        for (entry, span) in order.spans.iter_mut().zip(spans) {
            (*entry, order.count) = (span as u8, order.count + 1);
        }
        order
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
        let format = Format::by_id(product.format).ok_or("its format is unknown")?;
        let (slices, tail) = (format.span / 16, (product.columns as usize - 1) % TILE_COLUMNS + 1);
        self.orders =
            [TILE_COLUMNS, tail].map(|columns| [0, 1].map(|half| Order::new(format.spans_in_half(half, columns))));
        self.blocks.clear();
        for record in 0..operands[2].records {
            memory.read(&operands[2], record, 0, &mut self.record)?;
            let (digits, units) = self.record.split_at((DIGIT_BYTES * product.digits) as usize);
            for token in 0..self.tokens {
                let unit = f32::from_le_bytes(units.as_chunks().0[16 * token]);
                let mut block = Block {
                    values: [0; TILE_COLUMNS],
                    bytes: [0; TILE_COLUMNS],
                    steps: [[1; 2]; 16],
                    sums: [0; 16],
                    unit,
                };
                for (index, rows) in digits.as_chunks::<256>().0.iter().enumerate() {
                    let slice = index % 16;
                    let row = &rows.as_chunks::<32>().0[if product.tokens == 1 { slice / 2 % 4 } else { token }];
                    let whole: [i32; 16] = lanes!(16, |i| whole_number(u16::from_le_bytes(row.as_chunks().0[i])));
                    for (value, whole) in block.values.as_chunks_mut::<16>().0[slice].iter_mut().zip(whole) {
                        *value = value.wrapping_add(whole as i16);
                    }
                    block.sums[slice / slices] = whole.into_iter().fold(block.sums[slice / slices], i32::wrapping_add);
                    let largest = whole.into_iter().fold(0, |bits, whole| bits | whole.unsigned_abs());
                    let shift = (largest >> 7).checked_ilog2().map_or(0, |bit| bit + 1).min(7);
                    block.bytes.as_chunks_mut().0[slice] = lanes!(16, |i| (whole[i] >> shift) as i8);
                    block.steps[slice] = [1 << shift; 2];
                }
                self.blocks.push(block);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn item<B: Backend>(
        &mut self,
        backend: B,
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
                backend.prefetch(codes[last], tile_bytes);
                tile::widen(format.planes[last].bits, codes[last], &mut *self.widened);
                codes[last] = &*self.widened;
            }
            backend.prefetch(rest, tile_bytes);
            backend.tile(&Planes { format, codes, columns, narrow: product.digits == 1 }, blocks, &mut self.sums);
            self.scales.decode(backend, format, rest, columns);
            for ((total, block), sums) in totals.iter_mut().zip(blocks).zip(&self.sums.0) {
                let term =
                    scale::<B>(format, &self.scales, sums, block, &self.orders[usize::from(columns < TILE_COLUMNS)]);
                *total = lanes!(32, |i| add::<B>(total[i], term[i]));
            }
        }

        let band = first_tile * (command.items / per_band) + item / per_band;
        let (row_records, offset) = (product.row_records, band as usize % 8 * 128);
        for (token, total) in (0..).zip(&totals[..self.tokens]) {
            let mut out = [0f32; 32];
            for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
                let quarters: [[u32; 8]; 4] = transmute!(*total);
                *out = transmute!(backend.interleave(quarters[group], quarters[2 + group]));
            }
            if product.addend != Addend::None {
                let (mut addend, row) = ([0f32; 32], if product.addend == Addend::Plane { token } else { 0 });
                memory.read(&operands[4], row * row_records + band / 8, offset, addend.as_mut_bytes())?;
                out = lanes!(32, |i| add::<B>(out[i], addend[i]));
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
fn scale<B: Backend>(
    format: &Format,
    scales: &TileScales,
    sums: &[[i32; 32]; 16],
    block: &Block,
    halves: &[Order; 2],
) -> [f32; 32] {
    // Adding to -0 changes nothing, so these start as if with their first term.
    let (mut terms, mut minima) = ([-0f32; 32], [-0f32; 32]);
    for half in halves {
        let spans = half.spans[..half.count].iter().map(|span| usize::from(*span) % 16);
        let mut partial = [-0f32; 32];
        for span in spans.clone() {
            let (sums, scale) = (&sums[span], &scales.spans[span]);
            partial = lanes!(32, |i| add::<B>(mul::<B>(sums[i] as f32, scale[i]), partial[i]));
        }
        terms = lanes!(32, |i| add::<B>(terms[i], partial[i]));
        if format.has_minimum() {
            let mut partial = [-0f32; 32];
            for span in spans.clone() {
                let ones = block.sums[span];
                let minimum = &scales.minima[span];
                partial = lanes!(32, |i| add::<B>(mul::<B>(ones as f32, minimum[i]), partial[i]));
            }
            minima = lanes!(32, |i| add::<B>(minima[i], partial[i]));
        }
    }
    let Scales::Nested { minimum, .. } = format.scales else {
        return lanes!(32, |i| mul::<B>(add::<B>(terms[i], minima[i]), block.unit));
    };
    let terms: [f32; 32] = lanes!(32, |i| mul::<B>(mul::<B>(scales.outer[0][i], block.unit), terms[i]));
    if !minimum {
        return terms;
    }
    lanes!(32, |i| add::<B>(terms[i], -mul::<B>(mul::<B>(scales.outer[1][i], block.unit), minima[i])))
}
