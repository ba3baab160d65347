//! The types whose weights are indices into a table. All but MXFP4 begin with d.

use std::array::from_fn;

use super::{BIT_BYTES, Fields, grids, half_at, narrow_blocks, take};

/// ggml's `kvalues_iq4nl`.
static IQ4: [u64; 256] = by_byte([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// ggml's `kvalues_fp4`: twice the E2M1 numbers.
static FP4: [u64; 256] = by_byte([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

/// For each byte, its low nibble's level in the low word and its high nibble's in the high word.
const fn by_byte(levels: [i8; 16]) -> [u64; 256] {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        table[byte] = levels[byte & 15] as u8 as u64 | (levels[byte >> 4] as u8 as u64) << 32;
        byte += 1;
    }
    table
}

#[inline(always)]
fn look_up(table: &[u64; 256], bytes: [u8; 16], out: &mut [i8; 32]) {
    let out = out.as_chunks_mut().0;
    for (i, four) in bytes.as_chunks::<4>().0.iter().enumerate() {
        let [a, b, c, d] = four.map(|byte| table[usize::from(byte)]);
        let both = a | b << 8 | c << 16 | d << 24;
        [out[i], out[4 + i]] = [both as u32, (both >> 32) as u32].map(|word| word.to_le_bytes().map(u8::cast_signed));
    }
}

pub(super) fn iq4_nl(bytes: &[u8], out: &mut Fields) {
    narrow_blocks::<18>(bytes, out, |block, weights| {
        look_up(&IQ4, take(block, 2), weights);
        (half_at(block, 0), 0)
    });
}

pub(super) fn mxfp4(bytes: &[u8], out: &mut Fields) {
    narrow_blocks::<17>(bytes, out, |block, weights| {
        look_up(&FP4, take(block, 1), weights);
        (u16::from(block[0]), 0)
    });
}

/// The scales' high bits in 2 bytes and their nibbles in 4, then 128 bytes of indices.
pub(super) fn iq4_xs(bytes: &[u8], out: &mut Fields) {
    out.halves[0] = half_at(bytes, 0);
    let high = half_at(bytes, 2);
    for (j, weights) in out.weights.as_chunks_mut().0.iter_mut().enumerate() {
        out.scales[j] = i16::from(nibble(&bytes[4..8], j)) + (high >> (2 * j) & 3) as i16 * 16 - 32;
        look_up(&IQ4, take(bytes, 8 + 16 * j), weights);
    }
}

#[inline(always)]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 2] >> (index % 2 * 4) & 15
}

#[inline(always)]
fn odd_scale(stored: u8) -> i16 {
    2 * i16::from(stored) + 1
}

/// Seven sign bits and the eighth that makes their count even.
static EVEN_SIGNS: [u8; 128] = {
    let mut table = [0; 128];
    let mut bits = 0u8;
    while bits < 128 {
        table[bits as usize] = bits | (bits.count_ones() as u8) << 7;
        bits += 1;
    }
    table
};

/// Sets d, and part l (8 weights) of each run j (32 weights) from the magnitudes and sign bits of `group(j, l)`.
#[inline(always)]
fn groups(bytes: &[u8], out: &mut Fields, group: impl Fn(usize, usize) -> (u64, u8)) {
    out.halves[0] = half_at(bytes, 0);
    for (j, run) in out.weights.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        for (l, weights) in run.as_chunks_mut().0.iter_mut().enumerate() {
            let (magnitudes, signs) = group(j, l);
            let negative = BIT_BYTES[usize::from(signs)];
            // No magnitude is zero, so negating one byte never carries into the next.
            let signed = (magnitudes ^ negative.wrapping_mul(255)).wrapping_add(negative);
            *weights = signed.to_le_bytes().map(u8::cast_signed);
        }
    }
}

/// Reads the scales from the 8 words at `first`, `stride` apart, and returns the words for their four sign fields.
#[inline(always)]
fn scale_and_sign_words(bytes: &[u8], first: usize, stride: usize, out: &mut Fields) -> [u32; 8] {
    let words: [u32; 8] = from_fn(|j| u32::from_le_bytes(take(bytes, first + stride * j)));
    out.scales[..8].copy_from_slice(&words.map(|word| odd_scale((word >> 28) as u8)));
    words
}

/// For each run, 4 indices and a word of signs and scale.
pub(super) fn iq2_xxs(bytes: &[u8], out: &mut Fields) {
    let bytes = &bytes[..66];
    let words = scale_and_sign_words(bytes, 6, 8, out);
    groups(bytes, out, |j, l| {
        (grids::IQ2_XXS[usize::from(bytes[2 + 8 * j + l])], EVEN_SIGNS[(words[j] >> (7 * l) & 127) as usize])
    });
}

/// 32 times a 9-bit index under 7 signs, then 16 scale nibbles.
pub(super) fn iq2_xs(bytes: &[u8], out: &mut Fields) {
    let bytes = &bytes[..74];
    out.scales = from_fn(|j| odd_scale(nibble(&bytes[66..], j)));
    groups(bytes, out, |j, l| {
        let packed = usize::from(half_at(bytes, 2 + 8 * j + 2 * l));
        (grids::IQ2_XS[packed & 511], EVEN_SIGNS[packed >> 9])
    });
}

/// 32 indices, 32 bytes of signs, 8 of the indices' two high bits, 16 scale nibbles.
pub(super) fn iq2_s(bytes: &[u8], out: &mut Fields) {
    let bytes = &bytes[..82];
    out.scales = from_fn(|j| odd_scale(nibble(&bytes[74..], j)));
    groups(bytes, out, |j, l| {
        let index = usize::from(bytes[2 + 4 * j + l]) | usize::from(bytes[66 + j] >> (2 * l) & 3) << 8;
        (grids::IQ2_S[index], bytes[34 + 4 * j + l])
    });
}

/// 64 indices, then a word of signs and scale for each run.
pub(super) fn iq3_xxs(bytes: &[u8], out: &mut Fields) {
    let bytes = &bytes[..98];
    let words = scale_and_sign_words(bytes, 66, 4, out);
    groups(bytes, out, |j, l| {
        let entry = |i: usize| grids::IQ3_XXS[usize::from(bytes[2 + 8 * j + i])];
        (entry(2 * l) | entry(2 * l + 1) << 32, EVEN_SIGNS[(words[j] >> (7 * l) & 127) as usize])
    });
}

/// 64 indices, 8 bytes of their ninth bits, 32 of signs, 8 scale nibbles.
pub(super) fn iq3_s(bytes: &[u8], out: &mut Fields) {
    let bytes = &bytes[..110];
    for j in 0..8 {
        out.scales[j] = odd_scale(nibble(&bytes[106..], j));
    }
    groups(bytes, out, |j, l| {
        let entry =
            |i: usize| grids::IQ3_S[usize::from(bytes[2 + 8 * j + i]) | usize::from(bytes[66 + j] >> i & 1) << 8];
        (entry(2 * l) | entry(2 * l + 1) << 32, bytes[74 + 4 * j + l])
    });
}
