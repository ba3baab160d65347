//! Seeded random weights, for tests and trial models.

use std::array::from_fn;

use half::f16;

use super::{decode_row, has_minimum};
use crate::Encoding;

/// `weights` weights (whole blocks) with a mean near 0 and a standard deviation near `spread`.
///
/// Scales are f16, so `spread` should be at least 0.001.
///
/// # Panics
/// If the encoding is not decodable.
pub fn random_blocks(encoding: Encoding, seed: u64, weights: usize, spread: f32) -> Vec<u8> {
    let mut bytes = random_bytes(seed, encoding.row_bytes(weights));
    match encoding {
        Encoding::F32 => make_dense(&mut bytes, spread, f32::to_le_bytes),
        Encoding::F16 => make_dense(&mut bytes, spread, |value| f16::from_f32(value).to_le_bytes()),
        Encoding::BF16 => make_dense(&mut bytes, spread, |value| ((value.to_bits() >> 16) as u16).to_le_bytes()),
        _ => set_scales(encoding, &mut bytes, spread / spread_at_unit_scale(encoding)),
    }
    bytes
}

/// The SplitMix64 generator.
fn random_bytes(seed: u64, count: usize) -> Vec<u8> {
    let mix = |state: u64| {
        let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ state >> 31
    };
    let mut state = mix(seed);
    let mut bytes = vec![0; count.next_multiple_of(8)];
    for word in bytes.as_chunks_mut().0 {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        *word = mix(state).to_le_bytes();
    }
    bytes.truncate(count);
    bytes
}

/// Reads each value's random bits as a uniform number, and writes that back encoded.
fn make_dense<const N: usize>(bytes: &mut [u8], spread: f32, encode: impl Fn(f32) -> [u8; N]) {
    let range = (1u64 << (8 * N)) as f32;
    let width = spread * 12f32.sqrt();
    for value in bytes.as_chunks_mut::<N>().0 {
        let bits = value.iter().fold(0u32, |bits, &byte| bits << 8 | u32::from(byte));
        *value = encode((bits as f32 / range - 0.5) * width);
    }
}

fn spread_at_unit_scale(encoding: Encoding) -> f32 {
    let mut values = vec![0.0; 1 << 15];
    let mut bytes = random_bytes(0, encoding.row_bytes(values.len()));
    set_scales(encoding, &mut bytes, 1.0);
    decode_row(encoding, &bytes, &mut values);
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}

/// Replaces each block's scale by one near `typical`, picked by the random byte that was in its place.
fn set_scales(encoding: Encoding, bytes: &mut [u8], typical: f32) {
    let blocks = bytes.chunks_exact_mut(encoding.block_bytes());
    if encoding == Encoding::MXFP4 {
        // The scale is a power of two, so the two nearest are mixed in the ratio that gives the right variance.
        let lower = f32::from_bits(typical.to_bits() & 0x7f80_0000);
        let upper_share = ((typical / lower).powi(2) - 1.0) / 3.0 * 256.0;
        let exponent = ((lower.to_bits() >> 23) as u8).saturating_add(1);
        blocks.for_each(|block| block[0] = exponent.saturating_add(u8::from(f32::from(block[0]) < upper_share)));
        return;
    }
    // Where d lies, and the multiple of it that centres the weights when it is the block's second half.
    let (at, centre) = match encoding {
        Encoding::Q4_1 => (0, -7.5),
        Encoding::Q5_1 => (0, -15.5),
        Encoding::Q2_K => (80, 1.5),
        Encoding::Q3_K => (108, 0.0),
        Encoding::Q4_K => (0, 7.5),
        Encoding::Q5_K => (0, 15.5),
        Encoding::Q6_K => (208, 0.0),
        _ => (0, 0.0),
    };
    let centred = has_minimum(encoding);
    let choices: [[[u8; 2]; 2]; 256] = from_fn(|pick| {
        let sign = if centred || pick % 2 == 0 { 1.0 } else { -1.0 };
        let d = sign * typical * (0.75 + pick as f32 / 512.0);
        [d, d * centre].map(|half| f16::from_f32(half).to_le_bytes())
    });
    for block in blocks {
        let [d, minimum] = choices[usize::from(block[at])];
        block[at..at + 2].copy_from_slice(&d);
        if centred {
            block[at + 2..at + 4].copy_from_slice(&minimum);
        }
    }
}
