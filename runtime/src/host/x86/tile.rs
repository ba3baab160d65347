//! A tile's integer sums in AVX2.
//!
//! Table look-ups turn a face's codes into bytes, four columns of one output in each 32 bits. Weights that span at most
//! 128 meet 8-bit activations as unsigned bytes, 32 products to an instruction. The rest are widened to 16 bits.

use std::arch::x86_64::*;

use vttc_plan::tile::{TILE_COLUMNS, widened_bits};
use zerocopy::transmute;

use crate::host::product::{Block, Planes, SpanSums};

/// For the even and the odd outputs of a group.
type Pair = [__m256i; 2];
/// A slice's weights as bytes: for each group, for each four columns.
type Slice = [[Pair; 4]; 2];
/// A vector of sums for each quarter.
type Totals = [__m256i; 4];

#[inline]
#[target_feature(enable = "avx2")]
pub fn prefetch(bytes: &[u8], ahead: usize) {
    for line in 0..bytes.len().div_ceil(64) {
        _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(64 * line + ahead).cast());
    }
}

#[target_feature(enable = "avx2")]
pub fn sums(planes: &Planes, tokens: &[Block], sums: &mut SpanSums) {
    let bits = |plane: usize| planes.format.planes.get(plane).map_or(0, |plane| widened_bits(plane.bits));
    let (mut lowest, mut range) = (0, 0);
    for plane in planes.format.planes {
        let (least, most) =
            plane.values.iter().fold((0, 0), |(least, most), &value| (value.min(least), value.max(most)));
        (lowest, range) = (lowest + i32::from(least), range + i32::from(most) - i32::from(least));
    }
    // A 16-bit sum has room for this many pairs of products.
    let run = if planes.narrow { 128 / (range + 1) } else { 0 };
    match (bits(0), bits(1), run) {
        (2, _, 0) => tile::<2, 0, 0>(planes, 0, tokens, sums),
        (2, _, _) => tile::<2, 0, 4>(planes, lowest, tokens, sums),
        (_, 0, 0) => tile::<4, 0, 0>(planes, 0, tokens, sums),
        (_, 0, 1..4) => tile::<4, 0, 1>(planes, lowest, tokens, sums),
        (_, 0, _) => tile::<4, 0, 4>(planes, lowest, tokens, sums),
        (_, 2, 0 | 1) => tile::<4, 2, 0>(planes, 0, tokens, sums),
        (_, 2, 2 | 3) => tile::<4, 2, 2>(planes, lowest, tokens, sums),
        (_, 2, _) => tile::<4, 2, 4>(planes, lowest, tokens, sums),
        _ => tile::<4, 4, 0>(planes, 0, tokens, sums),
    }
}

/// What a nibble of a plane stands for, less `lowest`. A plane of 2 bits has two codes in a nibble.
#[inline]
#[target_feature(enable = "avx2")]
fn tables<const BITS: usize>(planes: &Planes, plane: usize, lowest: i32) -> Pair {
    let Some(plane) = planes.format.planes.get(plane) else { return [_mm256_setzero_si256(); 2] };
    let values = _mm256_sub_epi8(_mm256_broadcastsi128_si256(transmute!(plane.values)), _mm256_set1_epi8(lowest as i8));
    if BITS == 4 {
        return [values; 2];
    }
    let high = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0101_0101, 0x0202_0202, 0x0303_0303));
    [_mm256_shuffle_epi8(values, _mm256_set1_epi32(0x0302_0100)), _mm256_shuffle_epi8(values, high)]
}

/// What a plane adds to four columns of a face. `wide` puts them in the order 0, 2, 1, 3, ready for widening.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up<const BITS: usize>(face: &[u8], quad: usize, tables: Pair, wide: bool) -> Pair {
    let nibbles = _mm256_set1_epi8(15);
    let pairs: __m256i = if BITS == 4 {
        transmute!(face.as_chunks::<32>().0[quad])
    } else {
        let bytes = _mm256_cvtepu8_epi16(transmute!(face.as_chunks::<16>().0[quad]));
        _mm256_and_si256(_mm256_or_si256(bytes, _mm256_slli_epi16::<4>(bytes)), nibbles)
    };
    let halves = _mm256_permutevar8x32_epi32(pairs, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    let first = if wide { 0x0C04_0800 } else { 0x0C08_0400 };
    let order = _mm_setr_epi32(first, first + 0x0101_0101, first + 0x0202_0202, first + 0x0303_0303);
    let pairs = _mm256_shuffle_epi8(halves, _mm256_broadcastsi128_si256(order));
    let codes = match BITS {
        4 => [_mm256_and_si256(pairs, nibbles), _mm256_and_si256(_mm256_srli_epi16::<4>(pairs), nibbles)],
        _ => [pairs; 2],
    };
    [_mm256_shuffle_epi8(tables[0], codes[0]), _mm256_shuffle_epi8(tables[1], codes[1])]
}

/// Adds one group of a slice to a token's totals. `weights` gives each four columns. `RUN` is 0 for wide weights.
#[inline]
#[target_feature(enable = "avx2")]
fn add_face<const RUN: usize>(
    totals: &mut Totals,
    group: usize,
    block: &Block,
    slice: usize,
    weights: impl Fn(usize) -> Pair,
) {
    let mut narrow = [_mm256_setzero_si256(); 2];
    for quad in 0..4 {
        for (parity, bytes) in weights(quad).into_iter().enumerate() {
            let total = &mut totals[2 * parity + group];
            if RUN == 0 {
                let pairs = [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes)), _mm256_srai_epi16::<8>(bytes)];
                for (half, pair) in pairs.into_iter().enumerate() {
                    let values =
                        _mm256_set1_epi32(transmute!(block.values.as_chunks::<2>().0[8 * slice + 2 * quad + half]));
                    *total = _mm256_add_epi32(*total, _mm256_madd_epi16(pair, values));
                }
                continue;
            }
            let products = _mm256_maddubs_epi16(
                bytes,
                _mm256_set1_epi32(transmute!(block.bytes.as_chunks::<4>().0[4 * slice + quad])),
            );
            narrow[parity] = if quad % RUN == 0 { products } else { _mm256_add_epi16(narrow[parity], products) };
            if quad % RUN == RUN - 1 {
                *total = _mm256_add_epi32(
                    *total,
                    _mm256_madd_epi16(narrow[parity], _mm256_set1_epi32(transmute!(block.steps[slice]))),
                );
            }
        }
    }
}

/// Adds a slice whose weights are 16 bits wide already: for each two columns, a vector for each quarter.
#[inline]
#[target_feature(enable = "avx2")]
fn add_wide(totals: &mut Totals, block: &Block, slice: usize, weights: &[Totals; 8]) {
    for (index, weights) in weights.iter().enumerate() {
        let values = _mm256_set1_epi32(transmute!(block.values.as_chunks::<2>().0[8 * slice + index]));
        for quarter in 0..4 {
            totals[quarter] = _mm256_add_epi32(totals[quarter], _mm256_madd_epi16(weights[quarter], values));
        }
    }
}

#[inline(never)]
#[target_feature(enable = "avx2")]
fn tile<const FIRST: usize, const SECOND: usize, const RUN: usize>(
    planes: &Planes,
    lowest: i32,
    tokens: &[Block],
    sums: &mut SpanSums,
) {
    let tables = [tables::<FIRST>(planes, 0, lowest), tables::<SECOND>(planes, 1, 0)];
    let (per_span, ahead) = (planes.format.span / 16, planes.format.tile_bytes(TILE_COLUMNS));
    let faces = |slice: usize, group: usize| {
        let face = |plane: usize, bits: usize| &planes.codes[plane][32 * bits * (2 * slice + group)..][..32 * bits];
        let faces = [face(0, FIRST), face(1, SECOND)];
        prefetch(faces[0], ahead);
        prefetch(faces[1], ahead);
        faces
    };
    let weights = |faces: [&[u8]; 2], quad: usize| {
        let first = look_up::<FIRST>(faces[0], quad, tables[0], RUN == 0);
        if SECOND == 0 {
            return first;
        }
        let second = look_up::<SECOND>(faces[1], quad, tables[1], RUN == 0);
        [_mm256_add_epi8(first[0], second[0]), _mm256_add_epi8(first[1], second[1])]
    };
    // What was taken off the weights comes back as a multiple of the activations' sum.
    let start = |block: &Block, span: usize| [_mm256_set1_epi32(block.sums[span].wrapping_mul(lowest)); 4];
    let spans = (planes.columns / planes.format.span).min(16);

    if let [block] = tokens {
        for span in 0..spans {
            let mut totals = start(block, span);
            for slice in (span * per_span..(span + 1) * per_span).map(|slice| slice % 16) {
                let faces = [faces(slice, 0), faces(slice, 1)];
                add_face::<RUN>(&mut totals, 0, block, slice, |quad| weights(faces[0], quad));
                add_face::<RUN>(&mut totals, 1, block, slice, |quad| weights(faces[1], quad));
            }
            sums.0[0][span] = transmute!(totals);
        }
        return;
    }
    let zero = _mm256_setzero_si256();
    let (mut bytes, mut wide): ([Slice; 2], _) = ([[[[zero; 2]; 4]; 2]; 2], [[[zero; 4]; 8]; 2]);
    for span in 0..spans {
        for part in 0..per_span.min(2) {
            for group in 0..2 {
                let faces = faces(span * per_span + part, group);
                for quad in 0..4 {
                    let pair = weights(faces, quad);
                    if RUN > 0 {
                        bytes[part][group][quad] = pair;
                        continue;
                    }
                    for (parity, bytes) in pair.into_iter().enumerate() {
                        wide[part][2 * quad][2 * parity + group] =
                            _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes));
                        wide[part][2 * quad + 1][2 * parity + group] = _mm256_srai_epi16::<8>(bytes);
                    }
                }
            }
        }
        for (block, sums) in tokens.iter().zip(&mut sums.0) {
            let mut totals = start(block, span);
            for part in 0..per_span.min(2) {
                let slice = (span * per_span + part) % 16;
                if RUN == 0 {
                    add_wide(&mut totals, block, slice, &wide[part]);
                } else {
                    add_face::<RUN>(&mut totals, 0, block, slice, |quad| bytes[part][0][quad]);
                    add_face::<RUN>(&mut totals, 1, block, slice, |quad| bytes[part][1][quad]);
                }
            }
            sums[span] = transmute!(totals);
        }
    }
}
