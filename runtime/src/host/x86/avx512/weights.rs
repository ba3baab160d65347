//! Expands a tile's codes, once for all tokens, into 32 bits for each output: four columns as bytes, or two as words.

use std::arch::x86_64::*;

use vttc_plan::tile::widened_bits;
use zerocopy::transmute;

use super::Pair;
use crate::host::product::{Tile, output_of};
use crate::host::x86::unsigned::Unsigned;

/// A constant vector.
macro_rules! table {
    ($type:ty, |$index:ident| $value:expr) => {{
        const TABLE: [$type; 64 / size_of::<$type>()] = {
            let (mut table, mut $index) = ([0; _], 0);
            while $index < 64 / size_of::<$type>() {
                table[$index] = $value as $type;
                $index += 1;
            }
            table
        };
        transmute!(TABLE)
    }};
}

/// Four columns of a sheet of 4 bits, from each group's codes.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn nibbles(groups: [[u8; 32]; 2]) -> Pair {
    let both = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(transmute!(groups[0])), transmute!(groups[1]));
    // Bytes move only within a quarter of a vector, so each quarter first gets the two words it needs of each column.
    let quarters = _mm512_permutexvar_epi16(table!(u16, |i| i / 8 % 2 * 16 + i % 8 * 2 + i / 16), both);
    let both = _mm512_shuffle_epi8(quarters, table!(u8, |i| i % 4 * 4 + [0, 2, 1, 3][i / 4 % 4]));
    let mask = _mm512_set1_epi8(15);
    [_mm512_and_si512(both, mask), _mm512_and_si512(_mm512_srli_epi16::<4>(both), mask)]
}

/// Four columns of a sheet of 2 bits, from each group's codes.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn crumbs(groups: [[u8; 16]; 2]) -> Pair {
    let quarters =
        _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(transmute!(groups[0])), 0xF0F0, transmute!(groups[1]));
    let bytes = _mm512_shuffle_epi8(quarters, table!(u8, |i| i % 4 * 4 + output_of(i / 4) % 16 / 4));
    let (both, mask) = (_mm512_srlv_epi32(bytes, table!(u32, |i| output_of(i) % 4 * 2)), _mm512_set1_epi8(3));
    [_mm512_and_si512(both, mask), _mm512_and_si512(_mm512_srli_epi16::<2>(both), mask)]
}

/// What a sheet adds to the bytes of 16 columns.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn look_up(tile: &Tile, unsigned: &Unsigned, sheet: usize, slice: usize) -> [Pair; 4] {
    let (codes, mut fours) = (tile.codes[sheet], [[_mm512_setzero_si512(); 2]; 4]);
    if widened_bits(tile.format.sheets[sheet].bits) == 4 {
        let faces = &codes.as_chunks().0.as_chunks::<8>().0[slice];
        for (index, four) in fours.iter_mut().enumerate() {
            *four = nibbles([faces[index], faces[4 + index]]);
        }
    } else {
        let faces = &codes.as_chunks().0.as_chunks::<8>().0[slice];
        for (index, four) in fours.iter_mut().enumerate() {
            *four = crumbs([faces[index], faces[4 + index]]);
        }
    }
    let table = _mm512_broadcast_i32x4(transmute!(unsigned.tables[sheet]));
    for codes in fours.as_flattened_mut() {
        *codes = _mm512_shuffle_epi8(table, *codes);
    }
    fours
}

/// Gives each four columns a pair of unsigned bytes, or if `as_words`, each two a pair of the weights themselves.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw")]
pub fn expand(tile: &Tile, unsigned: &Unsigned, as_words: bool, room: &mut [Pair]) {
    let lowest = _mm512_set1_epi16(unsigned.lowest as i16);
    for slice in 0..tile.columns / 16 {
        let mut fours = look_up(tile, unsigned, 0, slice);
        if tile.format.sheets.len() == 2 {
            for (bytes, more) in
                fours.as_flattened_mut().iter_mut().zip(look_up(tile, unsigned, 1, slice).as_flattened())
            {
                *bytes = _mm512_add_epi8(*bytes, *more);
            }
        }
        if !as_words {
            room.as_chunks_mut().0[slice] = fours;
            continue;
        }
        // An index with its top bit set gives zero.
        let first = table!(u8, |i| [i / 4 % 4 * 4, 128, i / 4 % 4 * 4 + 1, 128][i % 4]);
        let orders = [first, _mm512_add_epi8(first, _mm512_set1_epi8(2))];
        for (index, words) in room.as_chunks_mut::<8>().0[slice].iter_mut().enumerate() {
            for (words, bytes) in words.iter_mut().zip(fours[index / 2]) {
                *words = _mm512_add_epi16(_mm512_shuffle_epi8(bytes, orders[index % 2]), lowest);
            }
        }
    }
}
