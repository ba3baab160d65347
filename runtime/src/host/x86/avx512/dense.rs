//! The running sums of a product with F32, F16 or BF16 weights, in AVX-512. A vector has 16 sums of one output.
//!
//! A lone row is multiplied as the weights are widened. For several, a stretch of them is widened once and stays in the
//! first cache, while the rows pass three at a time.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use vttc_plan::lane::Floats;
use zerocopy::transmute;

use super::Avx512;
use crate::host::dense::{Columns, DenseProduct, OUTPUTS, Sums};

/// The rows whose sums fit the registers.
const ROWS: usize = 3;
/// How many times 64 columns a stretch has.
const STRETCH: usize = 16;
/// The pieces in a row of a run of 256 columns.
const RUN_PIECES: usize = 8;

const F32: u8 = 0;
const F16: u8 = 1;
const BF16: u8 = 2;

/// 32 words.
type Piece = [u8; 128];
/// The even ones of 32 columns for each output, and then the odd ones.
type Widened = [[__m512; OUTPUTS]; 2];

impl Avx512 {
    /// Sets the sums of each of the product's rows.
    #[inline(never)]
    pub fn dense_sums(self, product: &mut DenseProduct, floats: Floats, stored: &[u8]) {
        let sum = match floats {
            Floats::F32 => sum::<F32>,
            Floats::F16 => sum::<F16>,
            Floats::Bf16 => sum::<BF16>,
        };
        // SAFETY: `self` proves both features.
        unsafe { sum(stored.as_chunks().0, &product.x, &mut product.sums) }
    }
}

/// A word holds the weights of one output, or of two.
const fn outputs_in_a_word(kind: u8) -> usize {
    if kind == F32 { 1 } else { 2 }
}

/// The even and the odd ones of 32 columns, for each of the outputs in a word.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn widen<const KIND: u8>(piece: &Piece) -> [[__m512; 2]; 2] {
    let [a, b]: [__m512i; 2] = transmute!(*piece);
    if KIND == F16 {
        let [lows, highs]: [__m512i; 2] = transmute!(HALVES);
        let [c, d, e, f]: [__m256i; 4] =
            transmute!([_mm512_permutex2var_epi16(a, lows, b), _mm512_permutex2var_epi16(a, highs, b)]);
        return [[_mm512_cvtph_ps(c), _mm512_cvtph_ps(d)], [_mm512_cvtph_ps(e), _mm512_cvtph_ps(f)]];
    }
    let evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    let even = _mm512_permutex2var_epi32(a, evens, b);
    let odd = _mm512_permutex2var_epi32(a, _mm512_add_epi32(evens, _mm512_set1_epi32(1)), b);
    if KIND == F32 {
        return transmute!([even, odd, even, odd]);
    }
    let (upper, lows) = (_mm512_set1_epi32(-0x1_0000), [_mm512_slli_epi32::<16>(even), _mm512_slli_epi32::<16>(odd)]);
    transmute!([lows, [_mm512_and_si512(even, upper), _mm512_and_si512(odd, upper)]])
}

/// The two halves of the 64 columns of this index, in a row of a run. After its end are zeros.
#[inline(always)]
fn halves_at(row: &[Piece], index: usize) -> [&Piece; 2] {
    [&row[2 * index], row.get(2 * index + 1).unwrap_or(&[0; 128])]
}

/// Picks the low halves of the even ones of 32 words and then of the odd ones; or the high halves.
const HALVES: [[u16; 32]; 2] = [halves(0), halves(1)];

const fn halves(half: u16) -> [u16; 32] {
    let (mut order, mut lane) = ([0; 32], 0);
    while lane < 32 {
        order[lane as usize] = lane % 16 * 4 + lane / 16 * 2 + half;
        lane += 1;
    }
    order
}

/// Rounds twice, as the chip does.
#[inline]
#[target_feature(enable = "avx512f")]
fn mul_add(a: __m512, b: __m512, sum: __m512) -> __m512 {
    _mm512_add_ps(_mm512_mul_ps(a, b), sum)
}

/// Both ways read the weights in the order of memory, which then gives them more than twice as fast.
#[target_feature(enable = "avx512f,avx512bw")]
fn sum<const KIND: u8>(stored: &[Piece], x: &[Columns], sums: &mut [Sums]) {
    if let [sums] = sums {
        return sum_lone::<KIND>(stored, x, sums);
    }
    let (length, in_a_word) = (x.len() / sums.len().max(1), outputs_in_a_word(KIND));
    let word_rows = OUTPUTS / in_a_word;
    // For each half of the columns and each 64 of them.
    let mut room = [[[[MaybeUninit::<__m512>::uninit(); OUTPUTS]; 2]; STRETCH]; 2];
    for (start, stretch) in (0..).step_by(STRETCH).zip(stored.chunks(2 * STRETCH * word_rows)) {
        let mut filled = 0;
        for run in stretch.chunks(RUN_PIECES * word_rows) {
            let pieces = run.len() / word_rows;
            for word_row in 0..word_rows {
                for index in 0..pieces.div_ceil(2) {
                    for (room, piece) in room.iter_mut().zip(halves_at(&run[word_row * pieces..][..pieces], index)) {
                        for (at, [even, odd]) in widen::<KIND>(piece).into_iter().take(in_a_word).enumerate() {
                            room[filled + index][0][in_a_word * word_row + at].write(even);
                            room[filled + index][1][in_a_word * word_row + at].write(odd);
                        }
                    }
                }
            }
            filled += pieces.div_ceil(2);
        }
        for (half, room) in room.iter().enumerate() {
            // SAFETY: all of these were just written, and `MaybeUninit` has the layout of what it holds.
            let weights = unsafe { &*(std::ptr::from_ref(&room[..filled]) as *const [Widened]) };
            for (sums, x) in sums.chunks_mut(ROWS).zip(x.chunks(ROWS * length)) {
                match sums.len() {
                    1 => add_stretch::<1>(weights, x, [start, half], sums),
                    2 => add_stretch::<2>(weights, x, [start, half], sums),
                    _ => add_stretch::<ROWS>(weights, x, [start, half], sums),
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn sum_lone<const KIND: u8>(stored: &[Piece], x: &[Columns], Sums(sums): &mut Sums) {
    let (in_a_word, mut kept) = (outputs_in_a_word(KIND), [[_mm512_setzero_ps(); OUTPUTS]; 2]);
    let word_rows = OUTPUTS / in_a_word;
    for (run, x) in stored.chunks(RUN_PIECES * word_rows).zip(x.chunks(RUN_PIECES / 2)) {
        let pieces = run.len() / word_rows;
        for word_row in 0..word_rows {
            let (row, first) = (&run[word_row * pieces..][..pieces], in_a_word * word_row);
            let last = first + in_a_word - 1;
            let mut running = [[kept[0][first], kept[0][last]], [kept[1][first], kept[1][last]]];
            for (index, Columns(x)) in x.iter().enumerate() {
                for (half, piece) in halves_at(row, index).into_iter().enumerate() {
                    let (weights, x): (_, [__m512; 2]) = (widen::<KIND>(piece), transmute!(x[half]));
                    for (sum, [even, odd]) in running[half].iter_mut().zip(weights).take(in_a_word) {
                        *sum = mul_add(odd, x[1], mul_add(even, x[0], *sum));
                    }
                }
            }
            for (kept, running) in kept.iter_mut().zip(running) {
                (kept[last], kept[first]) = (running[1], running[0]);
            }
        }
    }
    *sums = transmute!(kept);
}

/// `x` is N whole rows. The first stretch starts from zero.
#[inline]
#[target_feature(enable = "avx512f")]
fn add_stretch<const N: usize>(weights: &[Widened], x: &[Columns], [start, half]: [usize; 2], sums: &mut [Sums]) {
    let (length, mut running) = (x.len() / N, [[_mm512_setzero_ps(); OUTPUTS]; N]);
    let rows: [&[Columns]; N] = std::array::from_fn(|row| &x[row * length + start..][..weights.len()]);
    if start > 0 {
        for row in 0..N {
            running[row] = transmute!(sums[row].0[half]);
        }
    }
    for (index, weights) in weights.iter().enumerate() {
        for (parity, weights) in weights.iter().enumerate() {
            for (output, &weights) in weights.iter().enumerate() {
                for row in 0..N {
                    let x = transmute!(rows[row][index].0[half][parity]);
                    running[row][output] = mul_add(weights, x, running[row][output]);
                }
            }
        }
    }
    for row in 0..N {
        sums[row].0[half] = transmute!(running[row]);
    }
}
