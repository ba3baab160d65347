//! A tile's product with many tokens, or with two digits, in AVX2, compiled once for all formats.
//!
//! The weights are expanded once, and stay in the first cache while the tokens pass two at a time. A span's sums never
//! leave the registers: its scale is applied as soon as they are complete.

#![allow(clippy::needless_range_loop, reason = "an iterator might not be inlined, and so lose the vector instructions")]

use std::arch::x86_64::*;

use zerocopy::transmute;

use super::Avx2;
use super::tile::now;
use super::unsigned::{ROOM, Unsigned};
use crate::host::product::{Ahead, Block, Tile};
use crate::host::vectors::{lanes, unrolled};

/// 32 bits for each of a band's outputs. Of weights, those are four columns as unsigned bytes, or two as words.
pub type Outputs = [__m256i; 4];

/// In place of a run's length: weights and activations are 16-bit words. That takes twice the multiplications, but holds
/// any weight and both digits.
const WORDS: usize = 0;

/// How many fours of columns are added up in 16 bits.
pub const fn run_of(unsigned: &Unsigned, digits: usize) -> usize {
    match ROOM / unsigned.range {
        _ if digits == 2 => WORDS,
        0 => WORDS,
        1 => 1,
        2..4 => 2,
        4.. => 4,
    }
}

pub const fn takes_words(run: usize) -> bool {
    run == WORDS
}

/// What a token's block lacks to be spread over vectors by mere loads, which take 32 bits.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Token {
    /// For each slice, its whole numbers.
    words: [[i32; 8]; 16],
    /// Each slice's step, twice.
    steps: [i32; 16],
    /// What each span's sum lacks, because the weights count from the lowest.
    offsets: [i32; 16],
}

impl Token {
    #[inline(always)]
    fn set<const RUN: usize>(&mut self, block: &Block, low: Option<&Block>, lowest: i32) {
        let low_sums = low.map_or(&[0; 16], |low| &low.sums);
        self.offsets = lanes!(16, |span| block.sums[span].wrapping_add(low_sums[span]).wrapping_mul(lowest));
        if RUN != WORDS {
            self.steps = lanes!(16, |slice| i32::from(block.steps[slice]) * 0x1_0001);
            return;
        }
        for slice in 0..16 {
            self.words[slice] = transmute!(block.words(slice));
        }
        let Some(low) = low else { return };
        for slice in 0..16 {
            let (high, low): ([i16; 16], _) = (transmute!(self.words[slice]), low.words(slice));
            self.words[slice] = transmute!(lanes!(16, |i| high[i].wrapping_add(low[i])) as [i16; 16]);
        }
    }
}

/// `N` tokens, and the weights that they meet, which have `SLICES` in a span.
struct Pass<'a, const RUN: usize, const SLICES: usize, const N: usize> {
    weights: &'a [Outputs; 128],
    blocks: &'a [Block; N],
    tokens: &'a [Token; 2],
    /// Its share of the weights that are to come, and how many lines of that each span asks for.
    ahead: (*const u8, usize),
}

impl<const RUN: usize, const SLICES: usize, const N: usize> Pass<'_, RUN, SLICES, N> {
    /// Adds a slice of a span to the sums. With `PLACE` a constant each copy has one caller, and so is sure to be inlined.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn add_slice<const PLACE: usize>(&self, span: usize, sums: &mut [Outputs; N]) {
        let slice = SLICES * span + PLACE;
        let (mut values, mut runs) = ([_mm256_setzero_si256(); N], [[_mm256_setzero_si256(); 4]; N]);
        if RUN == WORDS {
            let weights = &self.weights.as_chunks::<8>().0[slice];
            unrolled!(8, |index| {
                for token in 0..N {
                    values[token] = _mm256_set1_epi32(self.tokens[token].words[slice][index]);
                }
                for part in 0..4 {
                    for token in 0..N {
                        let products = _mm256_madd_epi16(weights[index][part], values[token]);
                        sums[token][part] = now(_mm256_add_epi32(sums[token][part], products));
                    }
                }
            });
            return;
        }
        let weights = &self.weights.as_chunks::<4>().0[slice];
        unrolled!(4, |index| {
            for token in 0..N {
                let fours = self.blocks[token].bytes.as_chunks::<4>().0.as_chunks::<4>().0;
                values[token] = _mm256_set1_epi32(transmute!(fours[slice][index]));
            }
            for part in 0..4 {
                for token in 0..N {
                    let products = _mm256_maddubs_epi16(weights[index][part], values[token]);
                    let run = &mut runs[token][part];
                    *run = now(if index.is_multiple_of(RUN) { products } else { _mm256_add_epi16(*run, products) });
                }
            }
            for token in 0..if (index + 1).is_multiple_of(RUN) { N } else { 0 } {
                let steps = _mm256_set1_epi32(self.tokens[token].steps[slice]);
                for part in 0..4 {
                    let products = _mm256_madd_epi16(runs[token][part], steps);
                    sums[token][part] = now(_mm256_add_epi32(sums[token][part], products));
                }
            }
        });
    }

    /// For each token, the sum over a leg's spans of their sums times their scales.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn chains(&self, tile: &Tile, leg: usize) -> [[__m256; 4]; N] {
        // Adding to -0 changes nothing, so they start as if with their first term.
        let (mut chains, spans) = ([[_mm256_set1_ps(-0.0); 4]; N], tile.leg(leg));
        for span in spans.start..spans.end.min(16 / SLICES) {
            let (ahead, lines) = self.ahead;
            for line in span * lines..(span + 1) * lines {
                _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_add(64 * line).cast());
            }
            let mut sums = [[_mm256_setzero_si256(); 4]; N];
            for token in 0..N {
                sums[token] = [_mm256_set1_epi32(self.tokens[token].offsets[span]); 4];
            }
            self.add_slice::<0>(span, &mut sums);
            if SLICES == 2 {
                self.add_slice::<1>(span, &mut sums);
            }
            let scales: [__m256; 4] = transmute!(tile.scales.spans[span]);
            for token in 0..N {
                for part in 0..4 {
                    let (sum, chain) = (_mm256_cvtepi32_ps(sums[token][part]), &mut chains[token][part]);
                    *chain = match tile.fuses {
                        true => _mm256_fmadd_ps(sum, scales[part], *chain),
                        false => _mm256_add_ps(_mm256_mul_ps(sum, scales[part]), *chain),
                    };
                }
            }
        }
        chains
    }
}

/// Takes `N` tokens at a time, at least once. Any that remain are left out.
#[inline(never)]
#[target_feature(enable = "avx2,fma")]
fn add_by<const RUN: usize, const SLICES: usize, const N: usize>(
    tile: &Tile,
    (weights, lowest): (&[Outputs; 128], i32),
    [blocks, low]: [&[Block]; 2],
    totals: &mut [[f32; 32]],
) {
    let mut tokens = [Token { words: [[0; 8]; 16], steps: [0; 16], offsets: [0; 16] }; 2];
    let lines = tile.stored.len().div_ceil(64 * tile.spans * (totals.len() / N));
    for (index, (totals, blocks)) in totals.as_chunks_mut::<N>().0.iter_mut().zip(blocks.as_chunks().0).enumerate() {
        for token in 0..N {
            tokens[token].set::<RUN>(&blocks[token], low.get(N * index + token), lowest);
        }
        let ahead =
            (tile.stored.as_ptr_range().end.wrapping_add(Ahead::NEARBY_BYTES + 64 * lines * tile.spans * index), lines);
        let (pass, mut sums) =
            (Pass::<RUN, SLICES, N> { weights, blocks, tokens: &tokens, ahead }, [[[_mm256_set1_ps(-0.0); 2]; 4]; N]);
        for leg in 0..tile.legs {
            let more = pass.chains(tile, leg);
            for token in 0..N {
                for part in 0..4 {
                    tile.add_leg(
                        &mut sums[token][part],
                        more[token][part],
                        |a, b| _mm256_add_ps(a, b),
                        |a, b| _mm256_sub_ps(a, b),
                    );
                }
            }
        }
        for token in 0..N {
            let (ones, unit) = (blocks[token].ones(low.get(N * index + token)), blocks[token].unit);
            let [[a, _], [b, _], [c, _], [d, _]] = sums[token];
            tile.add_term::<Avx2>(&transmute!([a, b, c, d]), &ones, unit, &mut totals[token]);
        }
    }
}

/// Adds a tile's terms to each token's totals. `weights` count from the lowest, which comes with them.
#[target_feature(enable = "avx2,fma")]
pub fn add(tile: &Tile, run: usize, weights: (&[Outputs; 128], i32), blocks: &[Block], totals: &mut [[f32; 32]]) {
    macro_rules! kernels {
        ($run:expr, $slices:expr) => {
            [add_by::<{ $run }, $slices, 2>, add_by::<{ $run }, $slices, 1>]
        };
    }
    let [twos, last] = match (run, tile.format.span) {
        (WORDS, 16) => kernels!(WORDS, 1),
        (WORDS, _) => kernels!(WORDS, 2),
        (1, 16) => kernels!(1, 1),
        (1, _) => kernels!(1, 2),
        (2, 16) => kernels!(2, 1),
        (2, _) => kernels!(2, 2),
        (_, 16) => kernels!(4, 1),
        _ => kernels!(4, 2),
    };
    let ((blocks, low), even) = (blocks.split_at(totals.len()), totals.len() & !1);
    if even > 0 {
        twos(tile, weights, [blocks, low], totals);
    }
    if even < totals.len() {
        last(tile, weights, [&blocks[even..], low.get(even..).unwrap_or_default()], &mut totals[even..]);
    }
}
