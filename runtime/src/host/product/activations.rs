//! Quantised activations as bytes.

use vttc_plan::activations::Activations;
use vttc_plan::tile::TILE_COLUMNS;
use zerocopy::transmute;

use crate::host::backend::Backend;
use crate::host::vectors::lanes;

/// Up to so many tokens are multiplied straight from the codes.
pub const FEW_TOKENS: usize = 8;

/// One digit of 256 activations of one token.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Block {
    pub bytes: [i8; TILE_COLUMNS],
    /// What each 16 bytes are multiplied by.
    pub steps: [i16; 16],
    /// The sum of each span.
    pub sums: [i32; 16],
    pub unit: f32,
    /// For a few tokens, since a mere load spreads only 32 bits over a vector: each pair of bytes twice, and the sums as floats.
    pub doubled: [i32; TILE_COLUMNS / 2],
    pub float_sums: [f32; 16],
    /// Also twice: the sum of each [`Block::CENTRED_COLUMNS`] bytes, times [`Block::CENTRE`].
    pub centred: [i32; TILE_COLUMNS / Block::CENTRED_COLUMNS],
}

impl Block {
    pub const ZERO: Block = Block {
        bytes: [0; TILE_COLUMNS],
        steps: [0; 16],
        sums: [0; 16],
        unit: 0.0,
        doubled: [0; TILE_COLUMNS / 2],
        float_sums: [0.0; 16],
        centred: [0; TILE_COLUMNS / Block::CENTRED_COLUMNS],
    };
    /// The lowest weight of six bits, and how many products with such weights 16 bits hold.
    pub const CENTRE: i32 = -32;
    pub const CENTRED_COLUMNS: usize = 8;

    /// Sets what a few tokens need.
    #[inline(always)]
    pub fn spread(&mut self) {
        for (doubled, pair) in self.doubled.iter_mut().zip(self.bytes.as_chunks::<2>().0) {
            let pair: u16 = transmute!(*pair);
            *doubled = i32::from(pair) << 16 | i32::from(pair);
        }
        for (centred, bytes) in self.centred.iter_mut().zip(self.bytes.as_chunks::<{ Block::CENTRED_COLUMNS }>().0) {
            let sum = Block::CENTRE * bytes.iter().map(|&byte| i32::from(byte)).sum::<i32>();
            *centred = sum << 16 | sum & 0xFFFF;
        }
        self.float_sums = self.ones(None);
    }

    /// The whole numbers of 16 columns.
    #[inline(always)]
    pub fn words(&self, slice: usize) -> [i16; 16] {
        let bytes = &self.bytes.as_chunks::<16>().0[slice];
        lanes!(16, |i| i16::from(bytes[i]).wrapping_mul(self.steps[slice]))
    }

    /// The sum of each span, with that of the low digit if there is one.
    #[inline(always)]
    pub fn ones(&self, low: Option<&Block>) -> [f32; 16] {
        let low = low.map_or(&[0; 16], |low| &low.sums);
        lanes!(16, |i| self.sums[i].wrapping_add(low[i]) as f32)
    }
}

/// 16 activations: these bytes times 2 to the power of `shift`.
pub struct Slice {
    pub bytes: [i8; 16],
    pub shift: u32,
    /// Of the bytes.
    pub sum: i32,
}

impl Slice {
    /// The least shift that makes bytes of bf16s up to this magnitude, and the factor that does so. A bf16 holds its
    /// number times 2^-125, so those up to 127 have an exponent of at most 8.
    #[inline(always)]
    pub fn scale(largest: u16) -> (u32, f32) {
        let shift = u32::from((largest >> 7).clamp(8, 15) - 8);
        (shift, f32::from_bits((127 + 125 - shift) << 23))
    }

    /// The shift for a row of BFP8, and how many zeros its codes end in, as they do below an exponent of 8.
    #[inline(always)]
    pub fn shift_and_spare(exponent: u8) -> (u32, u32) {
        (u32::from(exponent.clamp(8, 15) - 8), u32::from(8 - exponent.clamp(1, 8)))
    }
}

/// Turns a record into a block for each digit and token. `span` is the columns that a sum takes.
#[inline(always)]
pub fn read(backend: impl Backend, record: &[u8], layout: Activations, span: usize, blocks: &mut [Block]) {
    let tokens = blocks.len() / layout.digits as usize;
    let rows = record[layout.rows() as usize..].as_chunks::<16>().0;
    for (digit, blocks) in (0..).zip(blocks.chunks_exact_mut(tokens)) {
        for (token, block) in (0..).zip(blocks) {
            for slice in 0..layout.record_columns() / 16 {
                let Slice { bytes, shift, sum } = if layout.tokens == 1 {
                    let halves = record[Activations::lone_slice(digit, slice as u32) as usize..].as_chunks::<32>().0[0];
                    backend.slice(&transmute!(halves))
                } else {
                    let row = layout.row(digit, slice as u32, token);
                    backend.slice_of_codes(layout.exponent(record, row), &rows[row as usize])
                };
                (block.bytes.as_chunks_mut().0[slice], block.steps[slice]) = (bytes, 1 << shift);
                match span {
                    16 => block.sums[slice] = sum << shift,
                    _ => block.sums[slice / 2] = (sum << shift) + block.sums[slice / 2] * (slice as i32 % 2),
                }
            }
            block.unit = layout.unit(record, token);
            if tokens <= FEW_TOKENS {
                block.spread();
            }
        }
    }
}
