//! The integer cache's words and their products, in AVX2 and with AVX-512's VNNI.

use std::arch::x86_64::*;
use std::ops::Range;

use vttc_plan::integer_attention::{DIGIT_BASE, RECORD, SLICE};
use zerocopy::transmute;

use super::Avx2;
use crate::host::integer_attention::{BLOCK_LINES, IntegerAttention, Job, Line, Pair, QUAD, Words};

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
    fn run(self, attention: &mut IntegerAttention, job: Job, items: Range<u32>) -> Result<(), String> {
        attention.run(self, job, items)
    }
}

impl Avx2 {
    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    fn run_attention(self, attention: &mut IntegerAttention, job: Job, items: Range<u32>) -> Result<(), String> {
        attention.run(self, job, items)
    }

    pub(super) fn attend_widest(self, it: &mut IntegerAttention, job: Job, items: Range<u32>) -> Result<(), String> {
        // SAFETY: each of the two types proves its function's features.
        unsafe {
            if let Some(vnni) = Vnni::detect(self) {
                vnni.run(it, job, items)
            } else {
                self.run_attention(it, job, items)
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

#[target_feature(enable = "avx2")]
fn multiply(left: &[Pair], right: &[Line], sums: &mut [Line]) {
    let (depth, width) = (left.len() / QUAD, sums.len() / QUAD);
    let rows: [&[Pair]; QUAD] = std::array::from_fn(|row| &left[row * depth..][..depth]);
    for column in 0..width {
        let mut totals = [[_mm256_setzero_si256(); 2]; QUAD];
        for (k, lines) in (0..depth).zip(right.chunks_exact(width)) {
            let line: [__m256i; 2] = transmute!(lines[column].0);
            for (totals, row) in totals.iter_mut().zip(rows) {
                let pair = _mm256_set1_epi32(row[k]);
                for half in 0..2 {
                    totals[half] = _mm256_add_epi32(totals[half], _mm256_madd_epi16(pair, line[half]));
                }
            }
        }
        (0..QUAD).for_each(|row| sums[row * width + column].0 = transmute!(totals[row]));
    }
}

/// `LINES` at a time, which must divide the width.
#[target_feature(enable = "avx512f,avx512vnni")]
fn multiply_wide<const LINES: usize>(left: &[Pair], right: &[Line], sums: &mut [Line]) {
    let (depth, width) = (left.len() / QUAD, sums.len() / QUAD);
    let rows: [&[Pair]; QUAD] = std::array::from_fn(|row| &left[row * depth..][..depth]);
    for column in (0..width).step_by(LINES) {
        let mut totals = [[_mm512_setzero_si512(); LINES]; QUAD];
        for (k, lines) in (0..depth).zip(right.chunks_exact(width)) {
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

    fn multiply(self, left: &[Pair], right: &[Line], sums: &mut [Line]) {
        // SAFETY: `self` proves AVX2.
        unsafe { multiply(left, right, sums) }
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

    fn multiply(self, left: &[Pair], right: &[Line], sums: &mut [Line]) {
        let multiply = if sums.len().is_multiple_of(4 * QUAD) { multiply_wide::<4> } else { multiply_wide::<2> };
        // SAFETY: `self` proves both features.
        unsafe { multiply(left, right, sums) }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::host::backend::Portable;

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
        words.multiply(&left[..QUAD * head_dim / 2], &keys, &mut scores);
        words.multiply(&left[..QUAD * RECORD / 2], &values, &mut sums);
        [keys, values, scores, sums].concat().as_bytes().to_vec()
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
