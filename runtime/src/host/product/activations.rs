//! Quantised activations as bytes.

use vttc_plan::tile::{DIGIT_BYTES, TILE_COLUMNS};
use vttc_plan::{Access, Product};
use zerocopy::IntoBytes;

use super::MAX_TOKENS;
use crate::host::backend::Backend;
use crate::host::memory::Memory;

/// One digit of 256 activations of one token.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Block {
    pub bytes: [i8; TILE_COLUMNS],
    /// What each 16 bytes are multiplied by.
    pub steps: [i16; 16],
    /// The sum of each span.
    pub sums: [i32; 16],
    pub unit: f32,
}

impl Block {
    pub const ZERO: Block = Block { bytes: [0; TILE_COLUMNS], steps: [0; 16], sums: [0; 16], unit: 0.0 };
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
}

/// Reads a record into a block for each digit and token. `span` is the columns that a sum takes.
#[inline(always)]
pub fn read(
    backend: impl Backend,
    memory: &Memory,
    (access, record): (&Access, u32),
    (product, span): (&Product, usize),
    blocks: &mut [Block],
) -> Result<(), String> {
    let (tokens, mut rows) = (blocks.len() / product.digits as usize, [[0u16; 16]; MAX_TOKENS]);
    for (digit, blocks) in blocks.chunks_exact_mut(tokens).enumerate() {
        for slice in 0..16 {
            let start = digit * DIGIT_BYTES as usize + 256 * slice;
            match product.tokens {
                1 => memory.read(access, record, start + 32 * (slice / 2 % 4), rows[0].as_mut_bytes())?,
                _ => memory.read(access, record, start, rows.as_mut_bytes())?,
            }
            for (block, row) in blocks.iter_mut().zip(&rows) {
                let Slice { bytes, shift, sum } = backend.slice(row);
                (block.bytes.as_chunks_mut().0[slice], block.steps[slice]) = (bytes, 1 << shift);
                match span {
                    16 => block.sums[slice] = sum << shift,
                    _ => block.sums[slice / 2] = (sum << shift) + block.sums[slice / 2] * (slice as i32 % 2),
                }
            }
        }
    }
    for (token, block) in blocks[..tokens].iter_mut().enumerate() {
        memory.read(access, record, (DIGIT_BYTES * product.digits) as usize + 64 * token, block.unit.as_mut_bytes())?;
    }
    Ok(())
}
