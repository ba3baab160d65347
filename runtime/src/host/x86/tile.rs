//! A tile's codes in AVX2, compiled once for each format: their product with a few tokens, or their weights for more.
//!
//! Table look-ups turn codes into unsigned bytes: two columns of one output in each 16 bits, and a group of outputs in
//! each half of a vector. Those meet the activations 32 to an instruction, for as long as 16 bits hold the sums.

use std::arch::asm;
use std::arch::x86_64::*;
use std::hint::black_box;

use vttc_plan::tile::{FORMATS, Format, TILE_COLUMNS, widened_bits};
use zerocopy::transmute;

use super::Avx2;
use super::several::Outputs;
use super::unsigned::{ROOM, Unsigned};
use crate::host::product::{Ahead, Block, Tile, output_of};
use crate::host::vectors::{lanes, unrolled};

/// For the even and the odd outputs.
type Pair = [__m256i; 2];

/// The tokens whose sums fit the registers.
const AT_ONCE: usize = 4;

/// A token's sums so far, times their scales.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Chain([__m256; 4]);

/// How a format's weights become bytes.
struct Recipe {
    /// Bytes count up from this weight, unless the runs make up for that.
    lowest: i32,
    /// Weights with too wide a range are taken as two digits of 4 bits.
    digits: usize,
    /// For each sheet, or each digit if there are two, what a code adds to the byte.
    tables: [[u8; 16]; 2],
    /// Pairs of columns that are added up in 16 bits. A span has two such runs or more.
    run: usize,
    /// Whether a run starts from what the bytes' offset adds to it. It may then overflow on its way, and be twice as long.
    is_centred: bool,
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
        let is_centred = lowest == Block::CENTRE && range < 2 * lowest.unsigned_abs() as usize;
        let run = if is_centred { Block::CENTRED_COLUMNS / 2 } else { 1 << (ROOM / range).ilog2() };
        Recipe {
            lowest: if is_centred { 0 } else { lowest },
            digits,
            tables,
            is_centred,
            run: if run < format.span / 4 { run } else { format.span / 4 },
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn twice(bytes: [u8; 16]) -> __m256i {
    _mm256_broadcastsi128_si256(transmute!(bytes))
}

/// Hides where a vector came from. Otherwise the compiler turns two loads and a blend into slower shuffles.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut vector: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) vector, options(pure, nomem, nostack, preserves_flags)) };
    vector
}

/// The words of a row of scales that hold the eight outputs of a part. Each comes to its lane by where its load starts.
#[inline]
#[target_feature(enable = "avx2")]
pub fn words_by_lane(stored: &[u8; 64], part: usize) -> __m256i {
    let first = 4 * output_of(8 * part);
    let [early, late] = [stored[first..].as_chunks().0[0], stored[first + 28..].as_chunks().0[0]];
    opaque(_mm256_blend_epi32::<0xAA>(opaque(twice(early)), opaque(twice(late))))
}

/// What a sheet makes of two columns of a span. The outputs are in the order 0, 4, 1, 5, 2, 6, 3, 7, in which those
/// of a sheet of 2 bits need only one shift.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up(bits: usize, span: &[u8], pair: usize, table: [u8; 16]) -> Pair {
    let (face, nibbles) = (32 * bits, _mm256_set1_epi8(15));
    let (start, chunks) = ((pair / 8 * 2 * face + pair % 8 * 4 * bits) / 16, span.as_chunks::<16>().0);
    let groups = _mm256_blend_epi32::<0xF0>(twice(chunks[start]), opaque(twice(chunks[start + face / 16])));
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

/// Adds two runs of a digit, times their steps, to sums of 32 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn widen<const DIGIT: usize>([early, late]: [Pair; 2], steps: [i16; 2], sums: &mut Outputs) {
    let steps = _mm256_sll_epi16(_mm256_set1_epi32(transmute!(steps)), _mm_cvtsi32_si128(4 * DIGIT as i32));
    for (sum, both) in sums.iter_mut().zip(side_by_side(early, late)) {
        *sum = now(_mm256_add_epi32(*sum, _mm256_madd_epi16(both, steps)));
    }
}

pub struct Kernel<const F: usize>;

impl<const F: usize> Kernel<F> {
    const FORMAT: &Format = &FORMATS[F];
    const RECIPE: Recipe = Recipe::of(Self::FORMAT);
    const UNSIGNED: Unsigned = Unsigned::of(Self::FORMAT);
    const PAIRS: usize = Self::FORMAT.span / 2;
    /// How often a span asks for weights. The decoding of its scales asks once more.
    pub const ASKS: usize = {
        let (asks, spans) = (Self::RECIPE.digits * Self::PAIRS / 8, TILE_COLUMNS / Self::FORMAT.span);
        // No format's scales take more than a bit for each weight.
        let sheets = Self::FORMAT.sheets;
        let bits = sheets[0].bits + if sheets.len() == 2 { sheets[1].bits } else { 0 } + 1;
        if Ahead::covers((asks + 1) * spans, 4 * TILE_COLUMNS * bits) { asks } else { 2 * asks }
    };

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

    /// Adds `factors * scales`, rounded as the format wants.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn link(Chain(chain): &mut Chain, factors: [__m256; 4], scales: &[f32; 32]) {
        let scales: [__m256; 4] = transmute!(*scales);
        for part in 0..4 {
            chain[part] = match const { Self::FORMAT.fuses(1) } {
                true => _mm256_fmadd_ps(factors[part], scales[part], chain[part]),
                false => _mm256_add_ps(_mm256_mul_ps(factors[part], scales[part]), chain[part]),
            };
        }
    }

    /// Adds one digit of a span's weights to each token's sums, and after the last digit adds those to its chain.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn add_digit<const N: usize, const DIGIT: usize>(
        (tile, span): (&Tile, usize),
        blocks: &[Block; N],
        (avx2, ahead): (Avx2, &mut Ahead),
        (sums, chains): (&mut [Outputs; N], &mut [Chain; N]),
    ) {
        let (Recipe { lowest, run, digits, is_centred, .. }, codes) = (Self::RECIPE, Self::codes(tile, span));
        let (first_pair, first_slice) = (span * Self::PAIRS, span * Self::PAIRS / 8);
        let mut runs = [[[_mm256_setzero_si256(); 2]; 2]; N];
        unrolled!(Self::PAIRS, |pair| {
            if pair.is_multiple_of(digits * Self::PAIRS / Self::ASKS) {
                ahead.ask(avx2);
            }
            let weights = match digits {
                1 => Self::weights(codes, pair),
                _ => Self::part(codes, &Self::RECIPE.tables, DIGIT, pair),
            };
            for (runs, block) in runs.iter_mut().zip(blocks) {
                let values = _mm256_set1_epi32(block.doubled[first_pair + pair]);
                if pair.is_multiple_of(run) {
                    let start = if is_centred { block.centred[(first_pair + pair) / run] } else { 0 };
                    runs[pair / run % 2] = [_mm256_set1_epi32(start); 2];
                }
                for (sum, weights) in runs[pair / run % 2].iter_mut().zip(weights) {
                    *sum = now(_mm256_add_epi16(*sum, _mm256_maddubs_epi16(weights, values)));
                }
            }
            if (pair + 1).is_multiple_of(2 * run) {
                let slices = [first_slice + (pair - run) / 8, first_slice + pair / 8];
                for token in 0..N {
                    let block = &blocks[token];
                    if DIGIT == 0 && pair + 1 == 2 * run {
                        sums[token] = [_mm256_set1_epi32(block.sums[span].wrapping_mul(lowest)); 4];
                    }
                    widen::<DIGIT>(runs[token], [block.steps[slices[0]], block.steps[slices[1]]], &mut sums[token]);
                }
            }
        });
        for token in 0..if DIGIT + 1 == digits { N } else { 0 } {
            let [a, b, c, d] = sums[token];
            let sums = [_mm256_cvtepi32_ps(a), _mm256_cvtepi32_ps(b), _mm256_cvtepi32_ps(c), _mm256_cvtepi32_ps(d)];
            Self::link(&mut chains[token], sums, &tile.scales.spans[span]);
        }
    }

    /// For the first `N` tokens, which share the work of looking up the codes.
    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    fn add<const N: usize>(avx2: Avx2, tile: &Tile, blocks: &[Block], totals: &mut [[f32; 32]]) {
        let (Some(blocks), Some(totals)) = (blocks.first_chunk::<N>(), totals.first_chunk_mut::<N>()) else { return };
        // Adding to -0 changes nothing, so the chains start as if with their first term.
        let (tile, start) = (
            &Tile { format: Self::FORMAT, fuses: const { Self::FORMAT.fuses(1) }, ..*tile },
            [_mm256_set1_ps(-0.0); 4],
        );
        let (mut ahead, mut chains, mut legs) = (tile.ahead, [Chain(start); N], [[[start[0]; 2]; 4]; N]);
        for leg in 0..tile.legs {
            let spans = tile.leg(leg);
            for span in spans.start..spans.end.min(TILE_COLUMNS / Self::FORMAT.span) {
                // Left to the compiler, the chains would push the span's sums out of the registers.
                black_box(&mut chains);
                let mut sums = [[_mm256_setzero_si256(); 4]; N];
                Self::add_digit::<N, 0>((tile, span), blocks, (avx2, &mut ahead), (&mut sums, &mut chains));
                if const { Self::RECIPE.digits == 2 } {
                    Self::add_digit::<N, 1>((tile, span), blocks, (avx2, &mut ahead), (&mut sums, &mut chains));
                }
            }
            for (legs, chains) in legs.iter_mut().zip(&mut chains) {
                for (legs, chain) in legs.iter_mut().zip(std::mem::replace(&mut chains.0, start)) {
                    tile.add_leg(legs, chain, |a, b| _mm256_add_ps(a, b), |a, b| _mm256_sub_ps(a, b));
                }
            }
        }
        for (([[a, _], [b, _], [c, _], [d, _]], block), total) in legs.into_iter().zip(blocks).zip(totals) {
            tile.add_term::<Avx2>(&transmute!([a, b, c, d]), &block.float_sums, block.unit, total);
        }
    }
}

/// Adds the terms of a tile of format `FORMATS[F]` to the totals of up to twice [`AT_ONCE`] tokens, which have one digit.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub fn add<const F: usize>(avx2: Avx2, tile: &Tile, mut blocks: &[Block], mut totals: &mut [[f32; 32]]) {
    if totals.len() > AT_ONCE {
        Kernel::<F>::add::<AT_ONCE>(avx2, tile, blocks, totals);
        (blocks, totals) = (&blocks[AT_ONCE..], &mut totals[AT_ONCE..]);
    }
    match totals.len() {
        1 => Kernel::<F>::add::<1>(avx2, tile, blocks, totals),
        2 => Kernel::<F>::add::<2>(avx2, tile, blocks, totals),
        3 => Kernel::<F>::add::<3>(avx2, tile, blocks, totals),
        _ => Kernel::<F>::add::<AT_ONCE>(avx2, tile, blocks, totals),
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
