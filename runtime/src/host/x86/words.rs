//! Matrices of 16-bit words and their products, in AVX2 and with AVX-512's VNNI.

use std::arch::x86_64::*;
use std::ops::Range;

use vttc_plan::integer_attention::{DIGIT_BASE, RECORD, SLICE};
use vttc_plan::lane::functions::ROUNDER;
use vttc_plan::tile::Format;
use zerocopy::transmute;

use super::Avx2;
use super::tile::now;
use crate::host::integer_attention::{IntegerAttention, Task};
use crate::host::product::{Ahead, Band, Multiplier};
use crate::host::vectors::{lanes, unrolled};
use crate::host::words::{ASK_EVERY, BLOCK_LINES, Line, Pair, Rounding, Words};

/// Proof that the processor also has AVX-512 F, BW, VL and VNNI.
#[derive(Clone, Copy)]
pub struct Vnni(Avx2);

impl Vnni {
    pub fn detect(avx2: Avx2) -> Option<Vnni> {
        let has_all = is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512vnni");
        (has_all && avx2.avx512.is_some()).then_some(Vnni(avx2))
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512vl,avx512vnni")]
    fn run(self, attention: &mut IntegerAttention, task: Task, items: Range<u32>) -> Result<(), String> {
        attention.run(self, task, items)
    }
}

impl Avx2 {
    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    fn run_attention(self, attention: &mut IntegerAttention, task: Task, items: Range<u32>) -> Result<(), String> {
        attention.run(self, task, items)
    }

    pub(super) fn attend_widest(self, it: &mut IntegerAttention, task: Task, items: Range<u32>) -> Result<(), String> {
        // SAFETY: each of the two types proves its function's features.
        unsafe {
            if let Some(vnni) = Vnni::detect(self) {
                vnni.run(it, task, items)
            } else {
                self.run_attention(it, task, items)
            }
        }
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    fn run_floats(self, words: impl Words, multiplier: &mut Multiplier, format: &Format, band: &Band) {
        multiplier.float_band(words, format, band)
    }

    pub(super) fn float_band_widest(self, multiplier: &mut Multiplier, format: &Format, band: &Band) {
        // SAFETY: `self` proves both features.
        unsafe {
            match Vnni::detect(self) {
                Some(vnni) => self.run_floats(vnni, multiplier, format, band),
                None => self.run_floats(self, multiplier, format, band),
            }
        }
    }
}

/// From sign and magnitude to two's complement.
#[inline]
#[target_feature(enable = "avx2")]
fn signed(bytes: &[u8; 32]) -> __m256i {
    let bytes: __m256i = transmute!(*bytes);
    _mm256_sign_epi8(_mm256_and_si256(bytes, _mm256_set1_epi8(0x7F)), bytes)
}

/// Within each half, word j of vector i changes places with word i of vector j.
#[inline]
#[target_feature(enable = "avx2")]
fn transposed([a, b, c, d]: [__m256i; 4]) -> [[__m128i; 2]; 4] {
    let (early, late) = (
        [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)],
        [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)],
    );
    transmute!([
        _mm256_unpacklo_epi64(early[0], early[1]),
        _mm256_unpackhi_epi64(early[0], early[1]),
        _mm256_unpacklo_epi64(late[0], late[1]),
        _mm256_unpackhi_epi64(late[0], late[1]),
    ])
}

#[target_feature(enable = "avx2")]
fn keys(digits: &[u8], half: usize, keys: &mut [Line]) {
    let (low, high) = digits.split_at(digits.len() / 2);
    let places = _mm256_set1_epi16((DIGIT_BASE as i16) << 8 | 1);
    let slices = low.as_chunks::<{ RECORD * SLICE }>().0.iter().zip(high.as_chunks::<{ RECORD * SLICE }>().0);
    for ((low, high), rows) in slices.zip(keys.as_chunks_mut::<BLOCK_LINES>().0.as_chunks_mut::<{ SLICE / 2 }>().0) {
        // Eight positions at a time. A vector has an even position in its first half, and the next in its second.
        for eighth in 0..RECORD / 8 {
            let mut pairs = [[_mm256_setzero_si256(); 4]; 2];
            let [firsts, seconds] = &mut pairs;
            for (index, (first, second)) in firsts.iter_mut().zip(seconds).enumerate() {
                let at = 4 * eighth + index;
                let (low, high) = (signed(&low.as_chunks().0[at]), signed(&high.as_chunks().0[at]));
                *first = _mm256_maddubs_epi16(places, _mm256_unpacklo_epi8(low, high));
                *second = _mm256_maddubs_epi16(places, _mm256_unpackhi_epi8(low, high));
            }
            for (rows, pairs) in rows.as_chunks_mut::<4>().0.iter_mut().zip(pairs) {
                for (row, [even, odd]) in rows.iter_mut().zip(transposed(pairs)) {
                    let fours = row[half % 2 * RECORD / 16 + eighth / 2].0.as_chunks_mut::<4>().0;
                    (fours[eighth % 2], fours[2 + eighth % 2]) = (transmute!(even), transmute!(odd));
                }
            }
        }
    }
}

#[target_feature(enable = "avx2")]
fn values(digits: &[u8], values: &mut [Line]) {
    let slices = digits.len() / RECORD / SLICE;
    for (faces, rows) in digits.chunks_exact(256 * slices).zip(values.chunks_exact_mut(8 * slices)) {
        for (slice, face) in faces.as_chunks::<256>().0.iter().enumerate() {
            // Of four positions, the first and the third are a pair of places, and so are the other two.
            for (index, [early, late]) in face.as_chunks::<32>().0.as_chunks::<2>().0.iter().enumerate() {
                let (early, late) = (signed(early), signed(late));
                let [first, second]: [[__m128i; 2]; 2] =
                    transmute!([_mm256_unpacklo_epi8(early, late), _mm256_unpackhi_epi8(early, late)]);
                for parity in 0..2 {
                    let words = [_mm256_cvtepi8_epi16(first[parity]), _mm256_cvtepi8_epi16(second[parity])];
                    rows[(4 * parity + index) * slices + slice].0 = transmute!(words);
                }
            }
        }
    }
}

/// The words of two columns of a group's 16 rows.
#[inline]
#[target_feature(enable = "avx2,f16c,fma")]
fn rounded<const IS_BF16: bool>(both: &[u8; 64], factor: f32) -> [__m256i; 2] {
    // An index with its top bit set gives zero.
    let to_high_halves: [[u8; 4]; 8] = lanes!(8, |row| [128, 128, 2 * row as u8, 2 * row as u8 + 1]);
    let eights: [__m128i; 4] = transmute!(*both);
    let mut words = [_mm256_setzero_si256(); 4];
    unrolled!(4, |at| {
        let values = match IS_BF16 {
            true => {
                transmute!(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(eights[at]), transmute!(to_high_halves)))
            }
            false => _mm256_cvtph_ps(eights[at]),
        };
        let nudged = _mm256_fmadd_ps(values, _mm256_set1_ps(factor), _mm256_set1_ps(Rounding::NUDGE));
        words[at] = _mm256_castps_si256(_mm256_add_ps(nudged, _mm256_set1_ps(ROUNDER)));
    });
    [
        _mm256_blend_epi16::<0xAA>(words[0], _mm256_slli_epi32::<16>(words[2])),
        _mm256_blend_epi16::<0xAA>(words[1], _mm256_slli_epi32::<16>(words[3])),
    ]
}

/// For each slice and group, its pairs of columns.
#[inline(always)]
fn slices(floats: &[u8]) -> &[[[[u8; 64]; 8]; 2]] {
    floats.as_chunks().0.as_chunks().0.as_chunks().0
}

#[target_feature(enable = "avx2,f16c,fma")]
fn weights<const IS_BF16: bool>((avx2, mut ahead): (Avx2, Ahead), floats: &[u8], factor: f32, weights: &mut [Line]) {
    for (slice, lines) in slices(floats).iter().zip(weights.as_chunks_mut::<16>().0) {
        for (group, pairs) in slice.iter().enumerate() {
            for (index, both) in pairs.iter().enumerate() {
                if index.is_multiple_of(ASK_EVERY) {
                    ahead.ask(avx2);
                }
                lines[2 * index + group].0 = transmute!(rounded::<IS_BF16>(both, factor));
            }
        }
    }
}

/// Multiplies as it reads, so that memory is never left idle.
#[target_feature(enable = "avx2,f16c,fma")]
fn weigh<const IS_BF16: bool>(
    (avx2, mut ahead): (Avx2, Ahead),
    left: &[Pair],
    floats: &[u8],
    factor: f32,
) -> [Line; 2] {
    let mut sums = [[_mm256_setzero_si256(); 2]; 2];
    for (slice, left) in slices(floats).iter().zip(left.as_chunks::<8>().0) {
        unrolled!(2, |group| {
            unrolled!(8, |index| {
                if index.is_multiple_of(ASK_EVERY) {
                    ahead.ask(avx2);
                }
                let ([low, high], pair) =
                    (rounded::<IS_BF16>(&slice[group][index], factor), _mm256_set1_epi32(left[index]));
                sums[group][0] = now(_mm256_add_epi32(sums[group][0], _mm256_madd_epi16(low, pair)));
                sums[group][1] = now(_mm256_add_epi32(sums[group][1], _mm256_madd_epi16(high, pair)));
            });
        });
    }
    transmute!(sums)
}

/// The lines in a row of `right`, and the part of each row of `left` that meets it.
#[inline(always)]
fn shape<'a, const ROWS: usize>(left: &'a [Pair], right: &[Line], sums: &[Line]) -> (usize, [&'a [Pair]; ROWS]) {
    let (stride, width) = (left.len() / ROWS, sums.len() / ROWS);
    (width, lanes!(ROWS, |row| &left[row * stride..][..right.len() / width]))
}

#[target_feature(enable = "avx2")]
fn multiply<const ROWS: usize>(left: &[Pair], right: &[Line], sums: &mut [Line]) {
    let (width, rows) = shape::<ROWS>(left, right, sums);
    for column in 0..width {
        let mut totals = [[_mm256_setzero_si256(); 2]; ROWS];
        for eighth in 0..rows[0].len() / 8 {
            let (lines, mut pairs) = (right[8 * eighth * width..][..8 * width].as_ptr(), [&[0; 8]; ROWS]);
            for (pairs, row) in pairs.iter_mut().zip(rows) {
                *pairs = &row.as_chunks().0[eighth];
            }
            unrolled!(8, |k| {
                // SAFETY: there are eight rows of `width` lines.
                let line: [__m256i; 2] = transmute!(unsafe { (*lines.add(k * width + column)).0 });
                for (totals, pairs) in totals.iter_mut().zip(pairs) {
                    let pair = _mm256_set1_epi32(pairs[k]);
                    for half in 0..2 {
                        totals[half] = now(_mm256_add_epi32(totals[half], _mm256_madd_epi16(pair, line[half])));
                    }
                }
            });
        }
        for (row, totals) in totals.into_iter().enumerate() {
            sums[row * width + column].0 = transmute!(totals);
        }
    }
}

/// `LINES` at a time, which must divide the width.
#[target_feature(enable = "avx512f,avx512vnni")]
fn multiply_wide<const ROWS: usize, const LINES: usize>(left: &[Pair], right: &[Line], sums: &mut [Line]) {
    let (width, rows) = shape::<ROWS>(left, right, sums);
    for column in (0..width).step_by(LINES) {
        let mut totals = [[_mm512_setzero_si512(); LINES]; ROWS];
        for (k, lines) in (0..rows[0].len()).zip(right.chunks_exact(width)) {
            let lines = &lines[column..column + LINES];
            for (totals, row) in totals.iter_mut().zip(rows) {
                let pair = _mm512_set1_epi32(row[k]);
                for (total, line) in totals.iter_mut().zip(lines) {
                    *total = _mm512_dpwssd_epi32(*total, pair, transmute!(line.0));
                }
            }
        }
        for (sums, totals) in sums.chunks_exact_mut(width).zip(totals) {
            sums[column..column + LINES].iter_mut().zip(totals).for_each(|(sums, total)| sums.0 = transmute!(total));
        }
    }
}

impl Words for Avx2 {
    type Backend = Avx2;

    #[inline(always)]
    fn backend(self) -> Avx2 {
        self
    }

    fn keys(self, digits: &[u8], half: usize, to: &mut [Line]) {
        // SAFETY: `self` proves AVX2.
        unsafe { keys(digits, half, to) }
    }

    fn values(self, digits: &[u8], to: &mut [Line]) {
        // SAFETY: `self` proves AVX2.
        unsafe { values(digits, to) }
    }

    fn weights(self, (floats, ahead): (&[u8], Ahead), Rounding { is_bf16, factor }: Rounding, to: &mut [Line]) {
        // SAFETY: `self` proves all three features.
        unsafe {
            if is_bf16 {
                weights::<true>((self, ahead), floats, factor, to)
            } else {
                weights::<false>((self, ahead), floats, factor, to)
            }
        }
    }

    fn weigh(
        self,
        left: &[Pair],
        (floats, ahead): (&[u8], Ahead),
        Rounding { is_bf16, factor }: Rounding,
        _: &mut [Line],
    ) -> [Line; 2] {
        // SAFETY: `self` proves all three features.
        unsafe {
            if is_bf16 {
                weigh::<true>((self, ahead), left, floats, factor)
            } else {
                weigh::<false>((self, ahead), left, floats, factor)
            }
        }
    }

    fn multiply<const ROWS: usize>(self, left: &[Pair], right: &[Line], sums: &mut [Line]) {
        // SAFETY: `self` proves AVX2.
        unsafe { multiply::<ROWS>(left, right, sums) }
    }
}

impl Words for Vnni {
    type Backend = Avx2;

    #[inline(always)]
    fn backend(self) -> Avx2 {
        self.0
    }

    fn keys(self, digits: &[u8], half: usize, to: &mut [Line]) {
        self.0.keys(digits, half, to)
    }

    fn values(self, digits: &[u8], to: &mut [Line]) {
        self.0.values(digits, to)
    }

    fn weights(self, floats: (&[u8], Ahead), rounding: Rounding, to: &mut [Line]) {
        self.0.weights(floats, rounding, to)
    }

    fn weigh(self, left: &[Pair], floats: (&[u8], Ahead), rounding: Rounding, room: &mut [Line]) -> [Line; 2] {
        self.0.weigh(left, floats, rounding, room)
    }

    fn multiply<const ROWS: usize>(self, left: &[Pair], right: &[Line], sums: &mut [Line]) {
        let is_long = sums.len().is_multiple_of(4 * ROWS);
        let multiply = if is_long { multiply_wide::<ROWS, 4> } else { multiply_wide::<ROWS, 2> };
        // SAFETY: `self` proves both features.
        unsafe { multiply(left, right, sums) }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::host::backend::Portable;
    use crate::host::words::QUAD;

    /// The keys, the values, and a product with each.
    fn results(words: impl Words, head_dim: usize) -> Vec<u8> {
        let scattered =
            |index: usize| (index as u32).wrapping_mul(0x9E37_79B1).rotate_left(13).wrapping_mul(0x85EB_CA6B);
        let bytes: Vec<u8> = (0..2 * RECORD * head_dim).map(|index| (scattered(index) >> 24) as u8).collect();
        let left: Vec<Pair> = (0..QUAD * head_dim).map(|index| scattered(index) as i32).collect();
        let lines = |count: usize| vec![Line::default(); count];
        let [mut keys, mut values] = [4 * head_dim, 2 * head_dim].map(lines);
        let [mut scores, mut sums] = [QUAD * BLOCK_LINES, QUAD * head_dim / 16].map(lines);
        words.keys(&bytes, 1, &mut keys);
        words.values(&bytes[..RECORD * head_dim], &mut values);
        words.multiply_first(QUAD, &left[..QUAD * head_dim / 2], &keys, &mut scores);
        words.multiply_first(head_dim / 32, &left[..QUAD * RECORD / 2], &values, &mut sums);
        [keys, values, scores, sums].concat().as_bytes().to_vec()
    }

    #[test]
    fn every_finite_weight_rounds_as_on_the_portable_path() {
        let Some(avx2) = Avx2::by_features() else { return vttc_testkit::not_run_on("AVX2") };
        for (is_bf16, shift, exponent) in [(false, 2, 0x7C00), (true, 114, 0x7F80)] {
            let finite: Vec<u16> =
                (0..=u16::MAX).map(|half| if half & exponent == exponent { 0 } else { half }).collect();
            let rounding = Rounding { is_bf16, factor: 0.5f32.powi(shift) };
            let floats = (finite.as_bytes(), crate::host::product::ReadAhead::default().during(&[], 1));
            let [mut found, mut expected] = [(); 2].map(|()| vec![Line::default(); finite.len() / 32]);
            avx2.weights(floats, rounding, &mut found);
            Portable.weights(floats, rounding, &mut expected);
            assert!(found.as_bytes() == expected.as_bytes(), "a shift of {shift}");
            let left: Vec<Pair> = (0..found.len() as i32 / 2).map(|index| index.wrapping_mul(0x3779_B1E7)).collect();
            let expected = Portable.weigh(&left, floats, rounding, &mut expected);
            assert!(avx2.weigh(&left, floats, rounding, &mut []).as_bytes() == expected.as_bytes());
        }
    }

    #[test]
    fn each_path_has_the_portable_words() {
        let Some(avx2) = Avx2::by_features() else { return eprintln!("SKIPPED: this processor has no AVX2") };
        for head_dim in [32, 96, 128] {
            let expected = results(Portable, head_dim);
            assert!(results(avx2, head_dim) == expected, "AVX2, heads of {head_dim}");
            assert!(Vnni::detect(avx2).is_none_or(|it| results(it, head_dim) == expected), "VNNI, heads of {head_dim}");
        }
    }
}
