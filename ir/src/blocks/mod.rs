//! ggml's block formats, as `ggml-common.h` lays them out and `ggml-quants.c` decodes them.

mod codebook;
mod grids;
mod linear;
mod random;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::Encoding;
pub use random::random_blocks;

/// Up to 256 columns of one row, with the bit packing undone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fields {
    /// The signed integers that the scales multiply, in column order.
    pub weights: [i8; 256],
    /// The integer multiplier of each of the 8 or 16 sub-blocks. The 32-wide types have none.
    pub scales: [i16; 16],
    /// The integer minimum of each sub-block.
    pub mins: [u8; 16],
    /// Raw bits. 256-wide types: d, dmin. 32-wide types: block j's d (MXFP4: its exponent) at j, and its m at 8 + j.
    pub halves: [u16; 16],
}

impl Default for Fields {
    fn default() -> Self {
        Fields { weights: [0; 256], scales: [0; 16], mins: [0; 16], halves: [0; 16] }
    }
}

type Unpacker = fn(&[u8], &mut Fields);

fn unpacker(encoding: Encoding) -> Option<Unpacker> {
    Some(match encoding {
        Encoding::Q4_0 => linear::q4_0,
        Encoding::Q4_1 => linear::q4_1,
        Encoding::Q5_0 => linear::q5_0,
        Encoding::Q5_1 => linear::q5_1,
        Encoding::Q8_0 => linear::q8_0,
        Encoding::Q2_K => linear::q2_k,
        Encoding::Q3_K => linear::q3_k,
        Encoding::Q4_K => linear::q4_k,
        Encoding::Q5_K => linear::q5_k,
        Encoding::Q6_K => linear::q6_k,
        Encoding::IQ2_XXS => codebook::iq2_xxs,
        Encoding::IQ2_XS => codebook::iq2_xs,
        Encoding::IQ2_S => codebook::iq2_s,
        Encoding::IQ3_XXS => codebook::iq3_xxs,
        Encoding::IQ3_S => codebook::iq3_s,
        Encoding::IQ4_NL => codebook::iq4_nl,
        Encoding::IQ4_XS => codebook::iq4_xs,
        Encoding::MXFP4 => codebook::mxfp4,
        _ => return None,
    })
}

/// Whether [`decode_row`] takes this encoding.
pub fn is_decodable(encoding: Encoding) -> bool {
    encoding.is_dense() || unpacker(encoding).is_some()
}

/// Whether a weight is a multiple of a scale plus an offset, and not the multiple alone.
pub(crate) fn has_minimum(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::Q4_1 | Encoding::Q5_1 | Encoding::Q2_K | Encoding::Q4_K | Encoding::Q5_K)
}

/// Fills `out` from one 256-wide block, or from 1 to 8 32-wide blocks. What they do not set becomes zero.
///
/// # Panics
/// If the encoding is dense or not decodable, or a 256-wide block is cut short.
pub fn unpack(encoding: Encoding, bytes: &[u8], out: &mut Fields) {
    let Some(unpacker) = unpacker(encoding) else { panic!("{encoding} has no blocks that can be unpacked") };
    (out.scales, out.mins, out.halves) = ([0; 16], [0; 16], [0; 16]);
    unpacker(bytes, out);
}

/// Writes the first `out.len()` weights, at most 256, with ggml's bits.
pub fn dequantise(encoding: Encoding, fields: &Fields, out: &mut [f32]) {
    let half = |at: usize| f16::from_bits(fields.halves[at]).to_f32();
    let mut scaled = |fraction: f32, width: usize| {
        let (d, dmin) = (half(0) * fraction, half(1));
        apply(fields, width, out, |j| (d * f32::from(fields.scales[j]), dmin * f32::from(fields.mins[j])));
    };
    match encoding {
        Encoding::Q2_K | Encoding::Q3_K | Encoding::Q6_K => scaled(1.0, 16),
        Encoding::Q4_K | Encoding::Q5_K | Encoding::IQ3_S | Encoding::IQ4_XS => scaled(1.0, 32),
        Encoding::IQ2_XS | Encoding::IQ2_S => scaled(0.125, 16),
        Encoding::IQ2_XXS => scaled(0.125, 32),
        Encoding::IQ3_XXS => scaled(0.25, 32),
        Encoding::Q4_1 | Encoding::Q5_1 => apply(fields, 32, out, |j| (half(j), -half(8 + j))),
        Encoding::MXFP4 => apply(fields, 32, out, |j| (mxfp4_scale(fields.halves[j]), 0.0)),
        _ => apply(fields, 32, out, |j| (half(j), 0.0)),
    }
}

#[inline(always)]
fn apply(fields: &Fields, width: usize, out: &mut [f32], scale_and_minimum: impl Fn(usize) -> (f32, f32)) {
    for (j, (out, weights)) in out.chunks_mut(width).zip(fields.weights.chunks(width)).enumerate() {
        let (scale, minimum) = scale_and_minimum(j);
        for (out, &weight) in out.iter_mut().zip(weights) {
            *out = scale * f32::from(weight) - minimum;
        }
    }
}

/// 2^(exponent - 128), which is subnormal for the two lowest exponents.
fn mxfp4_scale(exponent: u16) -> f32 {
    let exponent = u32::from(exponent);
    f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 })
}

/// Decodes whole blocks, with the bits of ggml's `dequantize_row_*`.
///
/// # Panics
/// If the encoding is not decodable, or `bytes` does not hold exactly `out.len()` weights.
pub fn decode_row(encoding: Encoding, bytes: &[u8], out: &mut [f32]) {
    assert_eq!(bytes.len() * encoding.block_weights(), out.len() * encoding.block_bytes(), "{encoding} row size");
    match encoding {
        Encoding::F32 => decode_dense(bytes, out, f32::from_le_bytes),
        Encoding::F16 => {
            let mut halves = [f16::ZERO; 256];
            for (bytes, out) in bytes.chunks(2 * halves.len()).zip(out.chunks_mut(halves.len())) {
                decode_dense(bytes, &mut halves, f16::from_le_bytes);
                halves[..out.len()].convert_to_f32_slice(out);
            }
        }
        Encoding::BF16 => decode_dense(bytes, out, |bits| bf16::from_le_bytes(bits).to_f32()),
        _ => {
            let mut fields = Fields::default();
            for (bytes, out) in bytes.chunks(encoding.row_bytes(256)).zip(out.chunks_mut(256)) {
                unpack(encoding, bytes, &mut fields);
                dequantise(encoding, &fields, out);
            }
        }
    }
}

fn decode_dense<const N: usize, T>(bytes: &[u8], out: &mut [T], decode: impl Fn([u8; N]) -> T) {
    for (out, bits) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = decode(*bits);
    }
}

/// A copy, so that the compiler sees that it overlaps no output and vectorises the loops over it.
#[inline(always)]
fn take<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the block is whole")
}

#[inline(always)]
fn half_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(take(bytes, at))
}

/// Runs `block` over the `N`-byte blocks of a 32-wide type. It writes the weights and returns the bits of d and m.
#[inline(always)]
fn narrow_blocks<const N: usize>(
    bytes: &[u8],
    out: &mut Fields,
    block: impl Fn(&[u8; N], &mut [i8; 32]) -> (u16, u16),
) {
    let blocks = bytes.as_chunks().0;
    for (j, (bytes, weights)) in blocks.iter().zip(out.weights.as_chunks_mut().0).enumerate() {
        (out.halves[j], out.halves[8 + j]) = block(bytes, weights);
    }
    out.weights[32 * blocks.len()..].fill(0);
}

/// Byte i of entry b is 1 if bit i of b is set.
static BIT_BYTES: [u64; 256] = {
    let mut table = [0; 256];
    let mut at = 0;
    while at < 256 * 8 {
        table[at / 8] |= ((at as u64 / 8) >> (at % 8) & 1) << (8 * (at % 8));
        at += 1;
    }
    table
};
