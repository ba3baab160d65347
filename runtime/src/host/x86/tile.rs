//! A tile's codes in AVX2, compiled once for each format: their sums with a lone token, or their weights for several.
//!
//! Table look-ups turn codes into unsigned bytes: two columns of one output in each 16 bits, and a group of outputs in
//! each half of a vector. Those meet the activations 32 to an instruction, for as long as 16 bits hold the sums.

use std::arch::asm;
use std::arch::x86_64::*;

use vttc_plan::tile::{FORMATS, Format, TILE_COLUMNS, widened_bits};
use zerocopy::{transmute, transmute_ref};

use super::several::Outputs;
use super::unsigned::{ROOM, Unsigned};
use crate::host::product::{Block, Tile};
use crate::host::vectors::{lanes, unrolled};

/// For the even and the odd outputs.
type Pair = [__m256i; 2];

/// How far ahead of their use weights are asked for.
pub const PREFETCH_BYTES: usize = 2048;

/// How a format's weights become bytes.
struct Recipe {
    /// Bytes count up from this weight.
    lowest: i32,
    /// Weights with too wide a range are taken as two digits of 4 bits.
    digits: usize,
    /// For each sheet, or each digit if there are two, what a code adds to the byte.
    tables: [[u8; 16]; 2],
    /// Pairs of columns that are added up in 16 bits. A span has two such runs or more.
    run: usize,
}

impl Recipe {
    const fn of(format: &Format) -> Recipe {
        let Unsigned { lowest, mut range, mut tables } = Unsigned::of(format);
        let digits = if range > ROOM { 2 } else { 1 };
        let mut code = 0;
        while digits == 2 && code < 16 {
            (tables[0][code], tables[1][code]) = (tables[0][code] & 15, tables[format.sheets.len() - 1][code] >> 4);
            (code, range) = (code + 1, 15);
        }
        let run = 1 << (ROOM / range).ilog2();
        Recipe { lowest, digits, tables, run: if run < format.span / 4 { run } else { format.span / 4 } }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn twice(bytes: [u8; 16]) -> __m256i {
    _mm256_broadcastsi128_si256(transmute!(bytes))
}

/// What a sheet makes of two columns of a span. The outputs are in the order 0, 4, 1, 5, 2, 6, 3, 7, in which those
/// of a sheet of 2 bits need only one shift.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up(bits: usize, span: &[u8], pair: usize, table: [u8; 16]) -> Pair {
    let (face, nibbles) = (32 * bits, _mm256_set1_epi8(15));
    let (start, chunks) = ((pair / 8 * 2 * face + pair % 8 * 4 * bits) / 16, span.as_chunks::<16>().0);
    let groups = _mm256_blend_epi32::<0xF0>(twice(chunks[start]), twice(chunks[start + face / 16]));
    if bits == 4 {
        let both = _mm256_shuffle_epi8(groups, twice([0, 8, 4, 12, 1, 9, 5, 13, 2, 10, 6, 14, 3, 11, 7, 15]));
        let (even, odd) = (_mm256_and_si256(both, nibbles), _mm256_and_si256(_mm256_srli_epi16::<4>(both), nibbles));
        return [_mm256_shuffle_epi8(twice(table), even), _mm256_shuffle_epi8(twice(table), odd)];
    }
    let order = twice([0, 4, 2, 6, 0, 4, 2, 6, 1, 5, 3, 7, 1, 5, 3, 7]);
    let spread = _mm256_shuffle_epi8(groups, _mm256_add_epi8(order, _mm256_set1_epi8(pair as i8 % 2 * 8)));
    let both = _mm256_and_si256(_mm256_srlv_epi32(spread, _mm256_set1_epi64x(4 << 32)), nibbles);
    let (even, odd) = (twice(lanes!(16, |codes| table[codes % 4])), twice(lanes!(16, |codes| table[codes / 4])));
    [_mm256_shuffle_epi8(even, both), _mm256_shuffle_epi8(odd, both)]
}

/// Makes the compiler finish a sum here. Left alone, it reorders them until they no longer fit the registers.
#[inline]
#[target_feature(enable = "avx2")]
pub fn now(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Each output's 16 bits of the first, and then those of the second.
#[inline]
#[target_feature(enable = "avx2")]
fn side_by_side([a, b]: Pair, [c, d]: Pair) -> Outputs {
    [_mm256_unpacklo_epi16(a, c), _mm256_unpackhi_epi16(a, c), _mm256_unpacklo_epi16(b, d), _mm256_unpackhi_epi16(b, d)]
}

struct Kernel<const F: usize>;

impl<const F: usize> Kernel<F> {
    const FORMAT: &Format = &FORMATS[F];
    const RECIPE: Recipe = Recipe::of(Self::FORMAT);
    const UNSIGNED: Unsigned = Unsigned::of(Self::FORMAT);
    const PAIRS: usize = Self::FORMAT.span / 2;

    #[inline(always)]
    fn codes<'a>(tile: &Tile<'a>, span: usize) -> [&'a [u8]; 2] {
        lanes!(2, |index| {
            let bytes = Self::FORMAT.sheets.get(index).map_or(0, |sheet| 8 * Self::PAIRS * widened_bits(sheet.bits));
            &tile.codes[index][span * bytes..][..bytes]
        })
    }

    /// The bytes that some tables make of two columns: the `index`th table's, with the sheet that it is for.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn part(codes: [&[u8]; 2], tables: &[[u8; 16]; 2], index: usize, pair: usize) -> Pair {
        let sheet = index.min(Self::FORMAT.sheets.len() - 1);
        look_up(widened_bits(Self::FORMAT.sheets[sheet].bits), codes[sheet], pair, tables[index])
    }

    /// The whole weights of two columns, counted from the lowest.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn weights(codes: [&[u8]; 2], pair: usize) -> Pair {
        let low = Self::part(codes, &Self::UNSIGNED.tables, 0, pair);
        if Self::FORMAT.sheets.len() == 1 {
            return low;
        }
        let high = Self::part(codes, &Self::UNSIGNED.tables, 1, pair);
        [_mm256_add_epi8(low[0], high[0]), _mm256_add_epi8(low[1], high[1])]
    }

    /// A span's sums. `doubled` has each pair of the block's bytes twice, which a mere load spreads over a vector.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn span(block: &Block, doubled: &[i32; 128], span: usize, codes: [&[u8]; 2]) -> [i32; 32] {
        let Recipe { lowest, run, digits, .. } = Self::RECIPE;
        let (first_pair, first_slice) = (span * Self::PAIRS, span * Self::PAIRS / 8);
        let mut totals = [_mm256_set1_epi32(block.sums[span].wrapping_mul(lowest)); 4];
        let mut runs = [[_mm256_setzero_si256(); 2]; 2];
        unrolled!(Self::RECIPE.digits, |digit| {
            unrolled!(Self::PAIRS, |pair| {
                let weights = match digits {
                    1 => Self::weights(codes, pair),
                    _ => Self::part(codes, &Self::RECIPE.tables, digit, pair),
                };
                let values = _mm256_set1_epi32(doubled[first_pair + pair]);
                for (sum, weights) in runs[pair / run % 2].iter_mut().zip(weights) {
                    let products = _mm256_maddubs_epi16(weights, values);
                    *sum = now(if pair.is_multiple_of(run) { products } else { _mm256_add_epi16(*sum, products) });
                }
                if (pair + 1).is_multiple_of(2 * run) {
                    let steps = [block.steps[first_slice + (pair - run) / 8], block.steps[first_slice + pair / 8]];
                    let steps =
                        _mm256_sll_epi16(_mm256_set1_epi32(transmute!(steps)), _mm_cvtsi32_si128(4 * digit as i32));
                    let both = side_by_side(runs[0], runs[1]);
                    for part in 0..4 {
                        totals[part] = now(_mm256_add_epi32(totals[part], _mm256_madd_epi16(both[part], steps)));
                    }
                }
            });
        });
        transmute!(totals)
    }

    /// Asks for a span's share of what is to come. That is a whole tile further on, since a tile's end is read first.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn prefetch(tile: &Tile, span: usize) {
        let share = Self::FORMAT.tile_bytes(TILE_COLUMNS) / (TILE_COLUMNS / Self::FORMAT.span);
        let ahead = tile.stored.as_ptr().wrapping_add(Self::FORMAT.tile_bytes(TILE_COLUMNS) + PREFETCH_BYTES);
        for line in 0..share.div_ceil(64) {
            _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(span * share + 64 * line).cast());
        }
    }
}

/// A lone block's sums with a tile of format `FORMATS[F]`.
#[inline(never)]
#[target_feature(enable = "avx2")]
pub fn sums<const F: usize>(tile: &Tile, block: &Block, sums: &mut [[i32; 32]; 16]) {
    let order: [[u8; 4]; 8] = lanes!(8, |pair| lanes!(4, |byte| (2 * pair + byte % 2) as u8));
    let mut doubled = [[0i32; 8]; 16];
    for (doubled, bytes) in doubled.iter_mut().zip(block.bytes.as_chunks::<16>().0) {
        *doubled = transmute!(_mm256_shuffle_epi8(twice(transmute!(*bytes)), transmute!(order)));
    }
    let doubled: &[i32; 128] = transmute_ref!(&doubled);
    for (span, sums) in sums[..tile.columns.min(TILE_COLUMNS) / Kernel::<F>::FORMAT.span].iter_mut().enumerate() {
        Kernel::<F>::prefetch(tile, span);
        *sums = Kernel::<F>::span(block, doubled, span, Kernel::<F>::codes(tile, span));
    }
}

/// Its weights, with four columns in each entry, or if `as_words` two.
#[inline(never)]
#[target_feature(enable = "avx2")]
pub fn expand<const F: usize>(tile: &Tile, as_words: bool, weights: &mut [Outputs; 128]) {
    let zero = _mm256_setzero_si256();
    for span in 0..tile.columns.min(TILE_COLUMNS) / Kernel::<F>::FORMAT.span {
        let codes = Kernel::<F>::codes(tile, span);
        unrolled!(Kernel::<F>::PAIRS / 2, |four| {
            let at = span * Kernel::<F>::PAIRS / 2 + four;
            let pairs = [Kernel::<F>::weights(codes, 2 * four), Kernel::<F>::weights(codes, 2 * four + 1)];
            if as_words {
                for (index, [even, odd]) in pairs.into_iter().enumerate() {
                    weights[2 * at + index] = [
                        _mm256_unpacklo_epi8(even, zero),
                        _mm256_unpackhi_epi8(even, zero),
                        _mm256_unpacklo_epi8(odd, zero),
                        _mm256_unpackhi_epi8(odd, zero),
                    ];
                }
            } else {
                weights[at] = side_by_side(pairs[0], pairs[1]);
            }
        });
    }
}
