//! The AVX2 path: the same code compiled for wider registers, and a tile's integer sums by hand.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use vttc_plan::tile::{TILE_COLUMNS, widened_bits};
use zerocopy::transmute;

use super::product::{Block, Planes, SpanSums, Sums};
use super::worker::Worker;

/// MXCSR's bits that flush subnormal results and operands, as the chip does.
const FLUSH_SUBNORMALS: u32 = 0x8040;

/// Proof that the processor has AVX2.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Avx2> {
        is_x86_feature_detected!("avx2").then_some(Avx2(()))
    }

    pub fn run(self, worker: &mut Worker, command: usize, serial: u64, items: Range<u32>) -> Result<(), String> {
        let mut mode = 0u32;
        // SAFETY: `self` proves AVX2. The float mode changes for one call that is never inlined, and is put back. That
        // call does arithmetic only on a plan's data, so the compiler has folded nothing that the mode would alter.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack));
            asm!("ldmxcsr [{}]", in(reg) &(mode | FLUSH_SUBNORMALS), options(nostack));
            let result = self.run_flushing(worker, command, serial, items);
            asm!("ldmxcsr [{}]", in(reg) &mode, options(nostack));
            result
        }
    }

    #[inline(never)]
    #[target_feature(enable = "avx2")]
    fn run_flushing(self, worker: &mut Worker, command: usize, serial: u64, items: Range<u32>) -> Result<(), String> {
        worker.run_with::<false>(self, command, serial, items)
    }
}

impl Sums for Avx2 {
    #[inline(always)]
    fn tile(self, planes: &Planes, tokens: &[Block], sums: &mut SpanSums) {
        let bits = |plane: usize| planes.format.planes.get(plane).map_or(0, |plane| widened_bits(plane.bits));
        // SAFETY: `self` proves AVX2.
        unsafe {
            match (bits(0), bits(1)) {
                (2, _) => tile::<2, 0>(planes, tokens, sums),
                (_, 0) => tile::<4, 0>(planes, tokens, sums),
                (_, 2) => tile::<4, 2>(planes, tokens, sums),
                _ => tile::<4, 4>(planes, tokens, sums),
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8], ahead: usize) {
        (0..bytes.len()).step_by(64).for_each(|line| prefetch(bytes, line + ahead));
    }
}

#[inline(always)]
fn prefetch(bytes: &[u8], offset: usize) {
    // SAFETY: SSE is part of x86-64, and a prefetch of any address is harmless.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(offset).cast()) }
}

/// For one plane, what a nibble stands for in an even and in an odd output.
type Tables = [__m256i; 2];

#[inline]
#[target_feature(enable = "avx2")]
fn tables<const BITS: usize>(planes: &Planes, plane: usize) -> Tables {
    let Some(plane) = planes.format.planes.get(plane) else { return [_mm256_setzero_si256(); 2] };
    let values = _mm256_broadcastsi128_si256(transmute!(plane.values));
    if BITS == 4 {
        return [values; 2];
    }
    let low = _mm256_set1_epi32(0x0302_0100);
    let high = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0101_0101, 0x0202_0202, 0x0303_0303));
    [_mm256_shuffle_epi8(values, low), _mm256_shuffle_epi8(values, high)]
}

/// What a plane adds to the even and to the odd outputs of a face, for four columns. Each 32 bits are one output's
/// bytes for columns 0, 2, 1 and 3.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up<const BITS: usize>(face: &[u8], quad: usize, tables: Tables) -> [__m256i; 2] {
    let nibbles = _mm256_set1_epi8(15);
    let pairs: __m256i = if BITS == 4 {
        transmute!(face.as_chunks::<32>().0[quad])
    } else {
        let wide = _mm256_cvtepu8_epi16(transmute!(face.as_chunks::<16>().0[quad]));
        _mm256_and_si256(_mm256_or_si256(wide, _mm256_slli_epi16::<4>(wide)), nibbles)
    };
    let halves = _mm256_permutevar8x32_epi32(pairs, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    let order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 8, 4, 12, 1, 9, 5, 13, 2, 10, 6, 14, 3, 11, 7, 15));
    let pairs = _mm256_shuffle_epi8(halves, order);
    let codes = if BITS == 4 {
        [_mm256_and_si256(pairs, nibbles), _mm256_and_si256(_mm256_srli_epi16::<4>(pairs), nibbles)]
    } else {
        [pairs; 2]
    };
    [_mm256_shuffle_epi8(tables[0], codes[0]), _mm256_shuffle_epi8(tables[1], codes[1])]
}

/// Four columns of a face as 16-bit weights: for the even and the odd outputs, columns 0 and 1, then 2 and 3.
#[inline]
#[target_feature(enable = "avx2")]
fn weights<const FIRST: usize, const SECOND: usize>(
    faces: [&[u8]; 2],
    quad: usize,
    tables: &[Tables; 2],
) -> [[__m256i; 2]; 2] {
    let [mut even, mut odd] = look_up::<FIRST>(faces[0], quad, tables[0]);
    if SECOND > 0 {
        let more = look_up::<SECOND>(faces[1], quad, tables[1]);
        (even, odd) = (_mm256_add_epi8(even, more[0]), _mm256_add_epi8(odd, more[1]));
    }
    let widen = |bytes: __m256i| [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes)), _mm256_srai_epi16::<8>(bytes)];
    [widen(even), widen(odd)]
}

/// Two neighbouring activations in every 32 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn pair(block: &Block, index: usize) -> __m256i {
    _mm256_set1_epi32(transmute!(block.values.as_chunks::<2>().0[index % (TILE_COLUMNS / 2)]))
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_product(sum: &mut __m256i, weights: __m256i, activations: __m256i) {
    *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(weights, activations));
}

#[target_feature(enable = "avx2")]
fn tile<const FIRST: usize, const SECOND: usize>(planes: &Planes, tokens: &[Block], sums: &mut SpanSums) {
    let tables = [tables::<FIRST>(planes, 0), tables::<SECOND>(planes, 1)];
    let (slices, ahead) = (planes.format.span / 16, planes.format.tile_bytes(TILE_COLUMNS));
    let zero = _mm256_setzero_si256();
    let faces = |slice: usize, group: usize| {
        let face = |plane: usize, bits: usize| &planes.codes[plane][32 * bits * (2 * slice + group)..][..32 * bits];
        let faces = [face(0, FIRST), face(1, SECOND)];
        faces.iter().for_each(|face| (0..face.len()).step_by(64).for_each(|line| prefetch(face, line + ahead)));
        faces
    };
    // For each pair of a span's columns, a vector for each quarter.
    let mut expanded = [[zero; 4]; 16];
    for span in 0..(planes.columns / planes.format.span).min(16) {
        if let [block] = tokens {
            let mut totals = [zero; 4];
            for slice in span * slices..(span + 1) * slices {
                for group in 0..2 {
                    let faces = faces(slice, group);
                    for quad in 0..4 {
                        for (parity, pairs) in weights::<FIRST, SECOND>(faces, quad, &tables).into_iter().enumerate() {
                            add_product(&mut totals[2 * parity + group], pairs[0], pair(block, 8 * slice + 2 * quad));
                            add_product(
                                &mut totals[2 * parity + group],
                                pairs[1],
                                pair(block, 8 * slice + 2 * quad + 1),
                            );
                        }
                    }
                }
            }
            sums.0[0][span] = transmute!(totals);
            continue;
        }
        for (slice, expanded) in (span * slices..).zip(expanded.as_chunks_mut::<8>().0).take(slices) {
            for group in 0..2 {
                let faces = faces(slice, group);
                for quad in 0..4 {
                    for (parity, pairs) in weights::<FIRST, SECOND>(faces, quad, &tables).into_iter().enumerate() {
                        (expanded[2 * quad][2 * parity + group], expanded[2 * quad + 1][2 * parity + group]) =
                            (pairs[0], pairs[1]);
                    }
                }
            }
        }
        for (blocks, sums) in tokens.chunks(2).zip(sums.0.as_chunks_mut::<2>().0) {
            let blocks = [&blocks[0], &blocks[blocks.len() - 1]];
            let mut totals = [[zero; 4]; 2];
            for (slice, expanded) in (span * slices..).zip(expanded.as_chunks::<8>().0).take(slices) {
                for (index, weights) in expanded.iter().enumerate() {
                    let activations =
                        [pair(blocks[0], 8 * (slice % 16) + index), pair(blocks[1], 8 * (slice % 16) + index)];
                    for quarter in 0..4 {
                        add_product(&mut totals[0][quarter], weights[quarter], activations[0]);
                        add_product(&mut totals[1][quarter], weights[quarter], activations[1]);
                    }
                }
            }
            (sums[0][span], sums[1][span]) = (transmute!(totals[0]), transmute!(totals[1]));
        }
    }
}
