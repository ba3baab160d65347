//! A tile's integer sums in AVX2, compiled once for each format.
//!
//! Table look-ups turn codes into unsigned bytes: two columns of one output in each 16 bits, and a group of outputs in
//! each half of a vector. Those meet the activations 32 to an instruction, for as long as 16 bits hold the sums.

use std::arch::asm;
use std::arch::x86_64::*;
use std::hint::black_box;

use vttc_plan::tile::{FORMATS, Format, TILE_COLUMNS, widened_bits};
use zerocopy::transmute;

use super::unsigned::{ROOM, Unsigned};
use crate::host::product::{Block, SpanSums, Tile};
use crate::host::vectors::lanes;

/// For the even and the odd outputs.
type Pair = [__m256i; 2];

/// How far ahead of their use weights are asked for.
const PREFETCH_BYTES: usize = 4096;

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

/// Runs the body for each index below a constant of up to 16, with no loop left.
macro_rules! unrolled {
    ($count:expr, |$index:ident| $body:block) => {
        unrolled!(@ $count, $index, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $count:expr, $index:ident, $body:block, $($each:literal)*) => {
        $(if const { $each < $count } {
            let $index: usize = $each;
            $body
        })*
    };
}

/// Makes the compiler finish a sum here. Left alone, it reorders them until they no longer fit the registers.
#[inline]
#[target_feature(enable = "avx2")]
fn now(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

struct Kernel<const F: usize>;

impl<const F: usize> Kernel<F> {
    const FORMAT: &Format = &FORMATS[F];
    const RECIPE: Recipe = Recipe::of(Self::FORMAT);
    const PAIRS: usize = Self::FORMAT.span / 2;

    #[inline(always)]
    fn codes<'a>(tile: &Tile<'a>, span: usize, sheet: usize) -> &'a [u8] {
        let bytes = Self::FORMAT.sheets.get(sheet).map_or(0, |sheet| 8 * Self::PAIRS * widened_bits(sheet.bits));
        &tile.codes[sheet][span * bytes..][..bytes]
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn weights(codes: [&[u8]; 2], digit: usize, pair: usize) -> Pair {
        let sheets = Self::FORMAT.sheets;
        let part = |index: usize| {
            let sheet = index.min(sheets.len() - 1);
            look_up(widened_bits(sheets[sheet].bits), codes[sheet], pair, Self::RECIPE.tables[index])
        };
        if Self::RECIPE.digits == 2 || sheets.len() == 1 {
            return part(digit);
        }
        let (low, high) = (part(0), part(1));
        [_mm256_add_epi8(low[0], high[0]), _mm256_add_epi8(low[1], high[1])]
    }

    /// Sets a span's sums for some blocks. `weights` gives a digit's bytes for a pair of columns.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn span<const N: usize>(
        blocks: [&Block; N],
        span: usize,
        weights: impl Fn(usize, usize) -> Pair,
        sums: &mut [[[i32; 32]; 16]; N],
    ) {
        let Recipe { lowest, run, .. } = Self::RECIPE;
        let (first_pair, first_slice) = (span * Self::PAIRS, span * Self::PAIRS / 8);
        let mut totals = [[_mm256_setzero_si256(); 4]; N];
        let mut runs = [[[_mm256_setzero_si256(); 2]; 2]; N];
        unrolled!(Self::RECIPE.digits, |digit| {
            unrolled!(Self::PAIRS, |pair| {
                let weights = weights(digit, pair);
                for (block, runs) in blocks.iter().zip(&mut runs) {
                    let values = _mm256_set1_epi16(transmute!(block.bytes.as_chunks::<2>().0[first_pair + pair]));
                    for (sum, weights) in runs[pair / run % 2].iter_mut().zip(weights) {
                        let products = _mm256_maddubs_epi16(weights, values);
                        *sum = now(if pair.is_multiple_of(run) { products } else { _mm256_add_epi16(*sum, products) });
                    }
                }
                if (pair + 1).is_multiple_of(2 * run) {
                    for ((block, [a, b]), totals) in blocks.iter().zip(runs).zip(&mut totals) {
                        let steps = [block.steps[first_slice + (pair - run) / 8], block.steps[first_slice + pair / 8]];
                        let steps =
                            _mm256_sll_epi16(_mm256_set1_epi32(transmute!(steps)), _mm_cvtsi32_si128(4 * digit as i32));
                        if digit == 0 && pair < 2 * run {
                            *totals = [_mm256_set1_epi32(block.sums[span].wrapping_mul(lowest)); 4];
                        }
                        for ([low, high], (a, b)) in
                            totals.as_chunks_mut().0.iter_mut().zip([(a[0], b[0]), (a[1], b[1])])
                        {
                            *low = now(_mm256_add_epi32(*low, _mm256_madd_epi16(_mm256_unpacklo_epi16(a, b), steps)));
                            *high = now(_mm256_add_epi32(*high, _mm256_madd_epi16(_mm256_unpackhi_epi16(a, b), steps)));
                        }
                    }
                }
            });
        });
        for (sums, totals) in sums.iter_mut().zip(totals) {
            sums[span] = transmute!(totals);
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn prefetch(tile: &Tile, span: usize) {
        let share = Self::FORMAT.tile_bytes(TILE_COLUMNS) / (TILE_COLUMNS / Self::FORMAT.span);
        for line in 0..share.div_ceil(64) {
            _mm_prefetch::<_MM_HINT_T0>(
                tile.stored.as_ptr().wrapping_add(PREFETCH_BYTES + span * share + 64 * line).cast(),
            );
        }
    }
}

/// The sums of a tile of format `FORMATS[F]`.
#[inline(never)]
#[target_feature(enable = "avx2")]
pub fn sums<const F: usize>(tile: &Tile, blocks: &[Block], sums: &mut SpanSums) {
    let spans = tile.columns.min(TILE_COLUMNS) / Kernel::<F>::FORMAT.span;
    if let [block] = blocks {
        for span in 0..spans {
            Kernel::<F>::prefetch(tile, span);
            let codes = [Kernel::<F>::codes(tile, span, 0), Kernel::<F>::codes(tile, span, 1)];
            let weights = |digit, pair| Kernel::<F>::weights(codes, digit, pair);
            Kernel::<F>::span([block], span, weights, &mut sums.0.as_chunks_mut().0[0]);
        }
        return;
    }
    let mut weights = [[[_mm256_setzero_si256(); 2]; 16]; 2];
    for span in 0..spans {
        Kernel::<F>::prefetch(tile, span);
        let codes = [Kernel::<F>::codes(tile, span, 0), Kernel::<F>::codes(tile, span, 1)];
        unrolled!(Kernel::<F>::PAIRS, |pair| {
            for (digit, weights) in weights.iter_mut().enumerate().take(Kernel::<F>::RECIPE.digits) {
                weights[pair] = Kernel::<F>::weights(codes, digit, pair);
            }
        });
        // Two blocks share each load of weights.
        for (blocks, sums) in blocks.chunks(2).zip(sums.0.as_chunks_mut().0) {
            // Or the compiler would copy them all before this loop.
            let weights = black_box(&weights);
            Kernel::<F>::span([&blocks[0], &blocks[blocks.len() - 1]], span, |digit, pair| weights[digit][pair], sums);
        }
    }
}
