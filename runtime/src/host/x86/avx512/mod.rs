//! A tile's product with several tokens in AVX-512, compiled once for all formats.
//!
//! The weights are expanded once, and stay in the first cache while the tokens pass four at a time. A span's sums never
//! leave the registers: its scale is applied as soon as they are complete.

mod dense;
mod terms;
mod weights;

use std::arch::asm;
use std::arch::x86_64::*;

use zerocopy::{transmute, transmute_mut};

use self::terms::{Chains, finish};
use super::unsigned::{ROOM, Unsigned};
use crate::host::product::{Block, SpanSums, Tile};
use crate::host::vectors::lanes;

/// For the even and the odd outputs.
type Pair = [__m512i; 2];

/// The tokens whose sums fit the registers.
const QUAD: usize = 4;

/// Proof that the processor has AVX-512 F and BW.
#[derive(Clone, Copy)]
pub struct Avx512 {
    /// Whether it also has the instruction that adds four products of bytes to a 32-bit sum.
    vnni: bool,
}

impl Avx512 {
    /// Fewer tokens would leave too much of a quad unused.
    pub const LEAST_TOKENS: usize = 3;

    pub fn detect() -> Option<Avx512> {
        let vnni = is_x86_feature_detected!("avx512vnni");
        (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")).then_some(Avx512 { vnni })
    }

    #[cfg(test)]
    pub fn with_and_without_vnni(self) -> [Avx512; 2] {
        [self, Avx512 { vnni: false }]
    }

    /// Adds a tile's terms to each token's totals. What `room` holds is lost.
    #[inline(never)]
    pub fn add(
        self,
        tile: &Tile,
        unsigned: &Unsigned,
        blocks: &[Block],
        room: &mut SpanSums,
        totals: &mut [[f32; 32]],
    ) {
        let room: &mut [Pair; size_of::<SpanSums>() / size_of::<Pair>()] = transmute_mut!(room);
        let add = match ROOM / unsigned.range {
            _ if blocks.len() > totals.len() => add::<WORDS>,
            _ if self.vnni => add::<VNNI>,
            0..2 => add::<WORDS>,
            2..4 => add::<2>,
            4.. => add::<4>,
        };
        // SAFETY: `self` proves both features, and VNNI where that is chosen.
        unsafe { add(tile, unsigned, blocks, room, totals) }
    }
}

/// In place of a run's length: weights and activations are 16-bit words. That takes twice the multiplications, but holds
/// any weight and both digits.
const WORDS: usize = 0;
/// Also in its place: the sums of bytes have 32 bits from the start.
const VNNI: usize = 1;

/// A token's activations, in 32-bit pieces, since only those are spread over a vector by a mere load.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Token {
    /// Four bytes or two words in each.
    values: [i32; 128],
    /// Each slice's step, twice. For VNNI, its logarithm.
    steps: [i32; 16],
    /// What each span's sum lacks, because the bytes count from the lowest weight.
    offsets: [i32; 16],
    /// The sum of each span's activations.
    ones: [f32; 16],
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn doubled_steps(block: &Block) -> __m512i {
    let steps = _mm512_cvtepu16_epi32(transmute!(block.steps));
    _mm512_or_si512(steps, _mm512_slli_epi32::<16>(steps))
}

/// The whole numbers of 32 columns.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn words(block: &Block, index: usize) -> __m512i {
    let slices: [i32; 16] = lanes!(16, |lane| (2 * index + lane / 8) as i32);
    let steps = _mm512_permutexvar_epi32(transmute!(slices), doubled_steps(block));
    _mm512_mullo_epi16(_mm512_cvtepi8_epi16(transmute!(block.bytes.as_chunks::<32>().0[index])), steps)
}

impl Token {
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn set<const RUN: usize>(&mut self, block: &Block, low: Option<&Block>, lowest: i32) {
        self.ones = block.ones(low);
        if RUN != WORDS {
            self.values.as_chunks_mut::<64>().0[0] = transmute!(block.bytes);
            // A step is a power of two, so as a float it has its logarithm in the exponent.
            let exponents = _mm512_castps_si512(_mm512_cvtepi32_ps(_mm512_cvtepu16_epi32(transmute!(block.steps))));
            let logarithms = _mm512_sub_epi32(_mm512_srli_epi32::<23>(exponents), _mm512_set1_epi32(127));
            self.steps = transmute!(if RUN == VNNI { logarithms } else { doubled_steps(block) });
            self.offsets = lanes!(16, |span| block.sums[span].wrapping_mul(lowest));
            return;
        }
        let values = self.values.as_chunks_mut::<16>().0;
        for (index, values) in values.iter_mut().enumerate() {
            *values = transmute!(words(block, index));
        }
        let Some(low) = low else { return };
        for (index, values) in values.iter_mut().enumerate() {
            *values = transmute!(_mm512_add_epi16(transmute!(*values), words(low, index)));
        }
    }
}

/// Makes the compiler finish a vector here. Left alone, it reorders sums until they no longer fit the registers, and
/// picks slower shifts.
#[inline]
#[target_feature(enable = "avx512f")]
fn now(mut sum: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Adds the products of four unsigned and four signed bytes to each lane. The intrinsic would need a second copy of
/// every caller, with its feature.
///
/// # Safety
/// The processor must have VNNI.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn add_products(mut sum: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
    // SAFETY: the caller vouches for the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vpdpbusd {}, {}, {}",
            inout(zmm_reg) sum, in(zmm_reg) unsigned, in(zmm_reg) signed,
            options(pure, nomem, nostack, preserves_flags),
        )
    };
    sum
}

/// Adds 16 columns to the sums. `RUN` is how many fours of bytes are added up in 16 bits.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn add_slice<const RUN: usize>(weights: &[Pair], quad: &[Token; QUAD], slice: usize, sums: &mut [Pair; QUAD]) {
    if RUN == WORDS {
        for (index, weights) in weights.as_chunks::<8>().0[slice].iter().enumerate() {
            for (token, sums) in quad.iter().zip(&mut *sums) {
                let values = _mm512_set1_epi32(token.values[8 * slice + index]);
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = now(_mm512_add_epi32(*sum, _mm512_madd_epi16(*weights, values)));
                }
            }
        }
        return;
    }
    let weights = weights.as_chunks::<4>().0[slice];
    for (token, sums) in quad.iter().zip(sums) {
        let (steps, mut runs) = (now(_mm512_set1_epi32(token.steps[slice])), [_mm512_setzero_si512(); 2]);
        for (index, weights) in weights.iter().enumerate() {
            let values = _mm512_set1_epi32(token.values[4 * slice + index]);
            for ((sum, run), weights) in sums.iter_mut().zip(&mut runs).zip(weights) {
                if RUN == VNNI {
                    // SAFETY: `Avx512::add` chooses this only if the processor has it.
                    *run = unsafe { add_products(*run, *weights, values) };
                    if index == 3 {
                        *sum = now(_mm512_add_epi32(*sum, _mm512_sllv_epi32(*run, steps)));
                    }
                    continue;
                }
                let products = _mm512_maddubs_epi16(*weights, values);
                *run = if index.is_multiple_of(RUN) { products } else { _mm512_add_epi16(*run, products) };
                if (index + 1).is_multiple_of(RUN) {
                    *sum = now(_mm512_add_epi32(*sum, _mm512_madd_epi16(*run, steps)));
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn scaled_sums<const RUN: usize>(tile: &Tile, leg: usize, weights: &[Pair], quad: &[Token; QUAD]) -> Chains {
    let (mut chains, slices) = (Chains::new(), tile.format.span / 16);
    for (span, scales) in tile.leg(leg).map(|span| (span % 16, &tile.scales.spans[span % 16])) {
        let mut sums = [[_mm512_setzero_si512(); 2]; QUAD];
        if RUN != WORDS {
            for (sums, token) in sums.iter_mut().zip(quad) {
                *sums = [_mm512_set1_epi32(token.offsets[span]); 2];
            }
        }
        for slice in span * slices..(span + 1) * slices {
            add_slice::<RUN>(weights, quad, slice % 16, &mut sums);
        }
        let mut values = [[_mm512_setzero_ps(); 2]; QUAD];
        for (value, sum) in values.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *value = _mm512_cvtepi32_ps(*sum);
        }
        chains.link(values, scales, tile.fuses);
    }
    chains
}

#[target_feature(enable = "avx512f,avx512bw")]
fn add<const RUN: usize>(
    tile: &Tile,
    unsigned: &Unsigned,
    blocks: &[Block],
    room: &mut [Pair],
    totals: &mut [[f32; 32]],
) {
    let weights = &mut room[..128];
    weights::expand(tile, unsigned, RUN == WORDS, weights);
    let (blocks, low) = blocks.split_at(totals.len());
    let lines = tile.stored.len().div_ceil(64 * totals.len().div_ceil(QUAD));
    let mut quad = [Token { values: [0; 128], steps: [0; 16], offsets: [0; 16], ones: [0.0; 16] }; QUAD];
    for (index, (totals, blocks)) in totals.chunks_mut(QUAD).zip(blocks.chunks(QUAD)).enumerate() {
        // Each quad asks for its share of the next tile.
        for line in index * lines..(index + 1) * lines {
            _mm_prefetch::<_MM_HINT_T1>(tile.stored.as_ptr_range().end.wrapping_add(64 * line).cast());
        }
        for (place, (token, block)) in quad.iter_mut().zip(blocks).enumerate() {
            token.set::<RUN>(block, low.get(QUAD * index + place), unsigned.lowest);
        }
        let mut sums = [Chains::new(); 2];
        for leg in 0..tile.legs {
            tile.add_leg(&mut sums, scaled_sums::<RUN>(tile, leg, weights, &quad), |a, b| a.plus(b), |a, b| a.minus(b));
        }
        finish(tile, sums[0], &quad, blocks, totals);
    }
}
