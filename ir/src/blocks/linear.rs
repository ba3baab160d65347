//! The types whose weights are stored as plain integers.

use std::array::from_fn;

use super::{BIT_BYTES, Fields, half_at, narrow_blocks, take};

/// 32 weights from 16 bytes, low nibbles first, with a fifth bit each from `high`.
#[inline(always)]
fn nibbles(low: [u8; 16], high: [u8; 4], bias: u8, out: &mut [i8; 32]) {
    const EACH_BYTE: u64 = u64::MAX / 255;
    for (i, weights) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let low = u64::from_le_bytes(take(&low, i % 2 * 8)) >> (i / 2 * 4) & (15 * EACH_BYTE);
        let unsigned = low | BIT_BYTES[usize::from(high[i])] << 4;
        // Subtracts the bias from all 8 bytes: each byte's top bit is set first, so that none borrows from the next.
        let signed = unsigned.wrapping_add(u64::from(128 - bias) * EACH_BYTE) ^ (128 * EACH_BYTE);
        *weights = signed.to_le_bytes().map(u8::cast_signed);
    }
}

pub(super) fn q4_0(bytes: &[u8], out: &mut Fields) {
    narrow_blocks::<18>(bytes, out, |block, weights| {
        nibbles(take(block, 2), [0; 4], 8, weights);
        (half_at(block, 0), 0)
    });
}

pub(super) fn q4_1(bytes: &[u8], out: &mut Fields) {
    narrow_blocks::<20>(bytes, out, |block, weights| {
        nibbles(take(block, 4), [0; 4], 0, weights);
        (half_at(block, 0), half_at(block, 2))
    });
}

pub(super) fn q5_0(bytes: &[u8], out: &mut Fields) {
    narrow_blocks::<22>(bytes, out, |block, weights| {
        nibbles(take(block, 6), take(block, 2), 16, weights);
        (half_at(block, 0), 0)
    });
}

pub(super) fn q5_1(bytes: &[u8], out: &mut Fields) {
    narrow_blocks::<24>(bytes, out, |block, weights| {
        nibbles(take(block, 8), take(block, 4), 0, weights);
        (half_at(block, 0), half_at(block, 2))
    });
}

pub(super) fn q8_0(bytes: &[u8], out: &mut Fields) {
    narrow_blocks::<34>(bytes, out, |block, weights| {
        *weights = take(block, 2).map(u8::cast_signed);
        (half_at(block, 0), 0)
    });
}

/// Sets each run j of 32 weights. `sources(j)` gives the two runs of bytes that `weight(j, ..)` takes its bits from.
#[inline(always)]
fn runs(out: &mut Fields, sources: impl Fn(usize) -> ([u8; 32], [u8; 32]), weight: impl Fn(usize, u8, u8) -> u8) {
    for (j, run) in out.weights.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let (low, high) = sources(j);
        for i in 0..32 {
            run[i] = weight(j, low[i], high[i]) as i8;
        }
    }
}

/// 16 scale and minimum nibbles, 64 bytes of weights, d, dmin.
pub(super) fn q2_k(bytes: &[u8], out: &mut Fields) {
    let packed: [u8; 16] = take(bytes, 0);
    out.scales = packed.map(|byte| i16::from(byte & 15));
    out.mins = packed.map(|byte| byte >> 4);
    runs(out, |j| (take(bytes, 16 + j / 4 * 32), [0; 32]), |j, low, _| low >> (j % 4 * 2) & 3);
    (out.halves[0], out.halves[1]) = (half_at(bytes, 80), half_at(bytes, 82));
}

/// 32 bytes of third bits, 64 of low bits, 12 of scales, d.
pub(super) fn q3_k(bytes: &[u8], out: &mut Fields) {
    runs(
        out,
        |j| (take(bytes, 32 + j / 4 * 32), take(bytes, 0)),
        |j, low, high| (low >> (j % 4 * 2) & 3 | (high >> j & 1) << 2).wrapping_sub(4),
    );
    let packed: [u8; 12] = take(bytes, 96);
    out.scales =
        from_fn(|j| i16::from(packed[j % 8] >> (j / 8 * 4) & 15 | (packed[8 + j % 4] >> (j / 4 * 2) & 3) << 4) - 32);
    out.halves[0] = half_at(bytes, 108);
}

/// The first 16 bytes of Q4_K and Q5_K: d, dmin, and 8 six-bit scales and minimums.
#[inline(always)]
fn six_bit_header(bytes: &[u8], out: &mut Fields) {
    (out.halves[0], out.halves[1]) = (half_at(bytes, 0), half_at(bytes, 2));
    let packed: [u8; 12] = take(bytes, 4);
    for j in 0..4 {
        let (scale, minimum, shared) = (packed[j], packed[4 + j], packed[8 + j]);
        out.scales[j] = i16::from(scale & 63);
        out.mins[j] = minimum & 63;
        out.scales[4 + j] = i16::from(shared & 15 | scale >> 6 << 4);
        out.mins[4 + j] = shared >> 4 | minimum >> 6 << 4;
    }
}

pub(super) fn q4_k(bytes: &[u8], out: &mut Fields) {
    six_bit_header(bytes, out);
    runs(out, |j| (take(bytes, 16 + j / 2 * 32), [0; 32]), |j, low, _| low >> (j % 2 * 4) & 15);
}

/// The header, 32 bytes of fifth bits, 128 of nibbles.
pub(super) fn q5_k(bytes: &[u8], out: &mut Fields) {
    six_bit_header(bytes, out);
    runs(
        out,
        |j| (take(bytes, 48 + j / 2 * 32), take(bytes, 16)),
        |j, low, high| low >> (j % 2 * 4) & 15 | (high >> j & 1) << 4,
    );
}

/// 128 bytes of nibbles, 64 of high bits, 16 scales, d.
pub(super) fn q6_k(bytes: &[u8], out: &mut Fields) {
    runs(
        out,
        |j| (take(bytes, j / 4 * 64 + j % 2 * 32), take(bytes, 128 + j / 4 * 32)),
        |j, low, high| (low >> (j % 4 / 2 * 4) & 15 | (high >> (j % 4 * 2) & 3) << 4).wrapping_sub(32),
    );
    out.scales = take(bytes, 192).map(|scale| i16::from(scale as i8));
    out.halves[0] = half_at(bytes, 208);
}
