//! The product with [tiles of F16 or BF16](Scales::Floats), whose weights and activations are 16-bit words.

use vttc_plan::tile::{Format, Scales};
use zerocopy::transmute;

use super::{Band, Multiplier};
use crate::host::vectors::{add, lanes, mul};
use crate::host::words::{ASK_EVERY, Line, Pair, QUAD, Rounding, Words};

/// The pairs of columns in a tile.
const PAIRS: usize = 64;

pub struct FloatWords {
    /// For each tile, the whole numbers of each token, up to a multiple of four.
    activations: Vec<[Pair; PAIRS]>,
    weights: [Line; 2 * PAIRS],
}

impl Default for FloatWords {
    fn default() -> FloatWords {
        FloatWords { activations: Vec::new(), weights: [Line::default(); 2 * PAIRS] }
    }
}

impl Multiplier {
    /// Joins the two digits of each activation.
    #[inline(always)]
    pub(super) fn join_digits(&mut self) {
        let (tokens, joined) = (self.tokens, &mut self.floats.activations);
        joined.clear();
        for blocks in self.blocks.chunks_exact(2 * tokens) {
            for first in (0..self.block_columns / 16).step_by(PAIRS / 8) {
                for (high, low) in blocks.iter().zip(&blocks[tokens..]) {
                    let slices: [[i16; 16]; PAIRS / 8] = lanes!(PAIRS / 8, |slice| {
                        let (high, low) = (high.words(first + slice), low.words(first + slice));
                        lanes!(16, |i| high[i].wrapping_add(low[i]))
                    });
                    joined.push(transmute!(slices));
                }
                joined.resize(joined.len().next_multiple_of(QUAD), [0; PAIRS]);
            }
        }
    }

    /// Sets each token's totals.
    #[inline(always)]
    pub fn float_band<W: Words>(&mut self, words: W, format: &Format, band: &Band) {
        let Scales::Floats { fraction_bits, shift } = format.scales else { unreachable!("a format of floats") };
        let rounding = Rounding { is_bf16: fraction_bits == 7, factor: f32::from_bits((127 - shift) << 23) };
        let (tokens, FloatWords { activations, weights }) = (self.tokens, &mut *self.floats);
        let mut sums = [[Line::default(); 2]; QUAD];
        self.totals[..tokens].fill([0.0; 32]);
        for (index, tile) in (band.first_tile..).zip(band.stored.chunks(format.tile_bytes(2 * PAIRS))) {
            let Some((stored, scales)) = tile.split_last_chunk::<64>() else { continue };
            let weights = &mut weights[..stored.len() / 64];
            let quads = activations[index * tokens.next_multiple_of(QUAD)..].as_chunks::<QUAD>().0;
            let stored = (stored, self.read_ahead.during(tile, weights.len() / 8 * 8usize.div_ceil(ASK_EVERY)));
            match tokens {
                1 => sums[0] = words.weigh(&quads[0][0], stored, rounding, weights),
                _ => words.weights(stored, rounding, weights),
            }
            let scales: [u32; 16] = transmute!(*scales);
            let scales: [f32; 32] = transmute!([
                lanes!(16, |i| scales[i] << 16),
                lanes!(16, |i| scales[i] & 0xFFFF_0000)
            ] as [[u32; 16]; 2]);

            let blocks = &self.blocks[index * 2 * PAIRS / self.block_columns * 2 * tokens..][..tokens];
            for ((totals, blocks), quad) in self.totals.chunks_mut(QUAD).zip(blocks.chunks(QUAD)).zip(quads) {
                if tokens > 1 {
                    words.multiply_first(blocks.len(), quad.as_flattened(), weights, sums.as_flattened_mut());
                }
                for ((total, block), sums) in totals.iter_mut().zip(blocks).zip(&sums) {
                    let sums: [i32; 32] = transmute!(*sums);
                    let factors: [f32; 32] = lanes!(32, |i| mul::<W::Backend>(scales[i], block.unit));
                    *total = lanes!(32, |i| add::<W::Backend>(total[i], mul::<W::Backend>(factors[i], sums[i] as f32)));
                }
            }
        }
    }
}
