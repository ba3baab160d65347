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
/// The processor's own prefetching stops at the end of each page.
const PREFETCH_BYTES: usize = 4096;

const F32: u8 = 0;
const F16: u8 = 1;
const BF16: u8 = 2;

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

/// The weights of the 32 columns of this index, or zeros after the last. `stored` is in pieces of 32 words.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn widen<const KIND: u8>(stored: &[[u8; 128]], index: usize, mut take: impl FnMut(usize, [__m512; 2])) {
    let word_rows = if KIND == F32 { OUTPUTS } else { OUTPUTS / 2 };
    let pieces = stored.len() / word_rows;
    if index >= pieces {
        for output in 0..OUTPUTS {
            take(output, [_mm512_setzero_ps(); 2]);
        }
        return;
    }
    let run = index / 8 * 8;
    let (first, stride) = (run * word_rows + index % 8, (pieces - run).min(8));
    let evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    let [lows, highs]: [__m512i; 2] = transmute!(HALVES);
    for word_row in 0..word_rows {
        let piece = &stored[first + word_row * stride];
        for line in [0, 64] {
            _mm_prefetch::<_MM_HINT_T0>(piece.as_ptr().wrapping_add(PREFETCH_BYTES + line).cast());
        }
        let [a, b]: [__m512i; 2] = transmute!(*piece);
        if KIND == F16 {
            for (output, order) in [(2 * word_row, lows), (2 * word_row + 1, highs)] {
                let [even, odd]: [__m256i; 2] = transmute!(_mm512_permutex2var_epi16(a, order, b));
                take(output, [_mm512_cvtph_ps(even), _mm512_cvtph_ps(odd)]);
            }
            continue;
        }
        let even = _mm512_permutex2var_epi32(a, evens, b);
        let odd = _mm512_permutex2var_epi32(a, _mm512_add_epi32(evens, _mm512_set1_epi32(1)), b);
        if KIND == F32 {
            take(word_row, transmute!([even, odd]));
            continue;
        }
        let upper = _mm512_set1_epi32(-0x1_0000);
        take(2 * word_row, transmute!([_mm512_slli_epi32::<16>(even), _mm512_slli_epi32::<16>(odd)]));
        take(2 * word_row + 1, transmute!([_mm512_and_si512(even, upper), _mm512_and_si512(odd, upper)]));
    }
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

#[target_feature(enable = "avx512f,avx512bw")]
fn sum<const KIND: u8>(stored: &[[u8; 128]], x: &[Columns], sums: &mut [Sums]) {
    if let [Sums(sums)] = sums {
        let mut running = [[_mm512_setzero_ps(); OUTPUTS]; 2];
        let [low, high] = &mut running;
        for (index, Columns([first, second])) in x.iter().enumerate() {
            add_to_lone::<KIND>(stored, 2 * index, transmute!(*first), low);
            add_to_lone::<KIND>(stored, 2 * index + 1, transmute!(*second), high);
        }
        return *sums = transmute!(running);
    }
    let length = x.len() / sums.len().max(1);
    let mut room = [const { MaybeUninit::<Widened>::uninit() }; STRETCH];
    for (start, half) in (0..length).step_by(STRETCH).flat_map(|start| [(start, 0), (start, 1)]) {
        let room = &mut room[..(length - start).min(STRETCH)];
        for (index, room) in (start..).zip(room.iter_mut()) {
            let mut widened = [[_mm512_setzero_ps(); OUTPUTS]; 2];
            widen::<KIND>(stored, 2 * index + half, |output, weights| {
                [widened[0][output], widened[1][output]] = weights
            });
            room.write(widened);
        }
        // SAFETY: each of these was just written, and `MaybeUninit` has the layout of what it holds.
        let weights = unsafe { &*(std::ptr::from_ref(room) as *const [Widened]) };
        for (sums, x) in sums.chunks_mut(ROWS).zip(x.chunks(ROWS * length)) {
            match sums.len() {
                1 => add_stretch::<1>(weights, x, [start, half], sums),
                2 => add_stretch::<2>(weights, x, [start, half], sums),
                _ => add_stretch::<ROWS>(weights, x, [start, half], sums),
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn add_to_lone<const KIND: u8>(stored: &[[u8; 128]], index: usize, x: [__m512; 2], sums: &mut [__m512; OUTPUTS]) {
    widen::<KIND>(stored, index, |output, [even, odd]| {
        sums[output] = mul_add(odd, x[1], mul_add(even, x[0], sums[output]));
    });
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
