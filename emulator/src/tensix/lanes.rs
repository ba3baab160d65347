//! What each SFPU instruction makes of the registers.

use super::fma::multiply_add;
use crate::field;

pub(super) type Lanes = [u32; 32];

const SIGN: u32 = 1 << 31;
const ONE: u32 = 0x3F80_0000;

/// Orders sign-and-magnitude words, and so floats, with -0 below +0.
#[inline(always)]
fn rank(bits: u32) -> i32 {
    bits as i32 ^ (bits as i32 >> 31) & i32::MAX
}

#[inline(always)]
fn shift(value: u32, left: i32, arithmetic: bool) -> u32 {
    match (left >= 0, left.unsigned_abs() & 31) {
        (true, places) => value << places,
        (false, places) if arithmetic => (value as i32 >> places) as u32,
        (false, places) => value >> places,
    }
}

#[inline(always)]
fn each(a: &Lanes, b: &Lanes, operation: impl Fn(u32, u32) -> u32) -> Lanes {
    let mut result = [0; 32];
    (0..32).for_each(|lane| result[lane] = operation(a[lane], b[lane]));
    result
}

fn load_immediate(registers: &mut [Lanes; 16], word: u32) {
    let half = word & 0xFFFF;
    let (kept, bits) = match field(word, 16, 4) {
        0 => (0, half << 16),
        1 => (0, (half & 0x8000) << 16 | ((half & 0x7FFF) + (112 << 10)) << 13),
        2 => (0, half),
        4 => (0, half as i16 as u32),
        8 => (0xFFFF, half << 16),
        _ => (0xFFFF_0000, half),
    };
    registers[field(word, 20, 4) as usize].iter_mut().for_each(|lane| *lane = *lane & kept | bits);
}

/// Within each group of four registers, register i's row j changes places with register j's row i.
fn transpose(registers: &mut [Lanes; 16]) {
    for group in registers[..8].as_chunks_mut::<4>().0 {
        let rows = group.as_flattened_mut().as_chunks_mut::<8>().0;
        (0..4).for_each(|i| (0..i).for_each(|j| rows.swap(4 * i + j, 4 * j + i)));
    }
}

fn swap(registers: &mut [Lanes; 16], d: usize, c: usize, mode: u32) {
    let (old_d, old_c) = (registers[d], registers[c]);
    let new_d = match mode {
        0 => old_c,
        1 => each(&old_d, &old_c, |d, c| if rank(c) < rank(d) { c } else { d }),
        _ => each(&old_d, &old_c, |d, c| if rank(c) < rank(d) { d } else { c }),
    };
    if c < 8 {
        registers[c] = each(&each(&old_d, &old_c, |d, c| d ^ c), &new_d, |both, d| both ^ d);
    }
    if d < 8 {
        registers[d] = new_d;
    }
}

/// Runs an instruction that does not touch Dst and has been found well formed.
pub(super) fn compute(registers: &mut [Lanes; 16], word: u32) {
    let [d_index, c_index, b_index, a_index] = [4, 8, 12, 16].map(|low| field(word, low, 4) as usize);
    let (a, b, c, d) = (&registers[a_index], &registers[b_index], &registers[c_index], &registers[d_index]);
    let (mode, immediate, bf16) = (word & 15, (word << 8) as i32 >> 20, field(word, 8, 16) << 16);
    let flipped = |lanes: &Lanes, bit: u32| each(lanes, lanes, |lane, _| lane ^ (mode >> bit) << 31);
    let b_or_d = if mode == 1 { b } else { d };
    registers[d_index] = match word >> 24 {
        0x71 => return load_immediate(registers, word),
        0x8C => return transpose(registers),
        0x92 => return swap(registers, d_index, c_index, mode),
        0x74 => multiply_add(&[bf16; 32], d, &[0; 32]),
        0x75 => multiply_add(&[bf16; 32], &[ONE; 32], d),
        0x84 => multiply_add(&flipped(a, 0), b, &flipped(c, 1)),
        0x76 => each(c, c, |c, _| {
            let exponent = match field(c, 23, 8) {
                _ if mode == 0 => immediate as u32,
                255 => 255,
                old => old.wrapping_add(immediate as u32),
            };
            c & 0x807F_FFFF | (exponent & 0xFF) << 23
        }),
        0x79 if mode & 1 != 0 => each(c, c, |c, _| c.wrapping_add(immediate as u32)),
        0x79 if mode & 2 != 0 => each(c, d, u32::wrapping_sub),
        0x79 => each(c, d, u32::wrapping_add),
        0x7A if mode & 1 != 0 => each(if mode & 4 != 0 { c } else { d }, c, |x, _| shift(x, immediate, mode & 2 != 0)),
        0x7A => each(d, c, |d, c| shift(d, c as i32, mode & 2 != 0)),
        0x7C => flipped(c, 0),
        0x7E => each(b_or_d, c, |b, c| b & c),
        0x7F => each(b_or_d, c, |b, c| b | c),
        0x80 => each(c, c, |c, _| !c),
        0x82 if mode == 1 => each(c, c, |c, _| c & 0x807F_FFFF | (immediate as u32) << 23),
        0x82 => each(c, d, |c, d| c & 0x807F_FFFF | d & 0x7F80_0000),
        0x8D => each(d, c, |d, c| d ^ c),
        0x89 if mode == 1 => each(c, c, |c, _| c & !SIGN | (immediate as u32) << 31),
        0x89 => each(c, d, |c, d| c & !SIGN | d & SIGN),
        0x90 if mode == 0 => each(c, c, |c, _| c & SIGN | ((c & !SIGN) as i32 as f32).to_bits()),
        0x90 => each(c, c, |c, _| if c & SIGN == 0 { c } else { SIGN | c.wrapping_neg() }),
        0x91 if mode == 0 => registers[0],
        0x91 if d_index == 11 => [SIGN | ONE; 32],
        0x94 => std::array::from_fn(|lane| if mode == 4 && lane % 8 == 0 { 0 } else { c[lane & !7 | (lane + 7) & 7] }),
        0x96 => each(d, c, |d, c| u32::from(rank(d) <= rank(c)).wrapping_neg()),
        0x97 => each(d, c, |d, c| u32::from(rank(d) > rank(c)).wrapping_neg()),
        0x98 => {
            each(a, b, |a, b| ((u64::from(a & 0x7F_FFFF) * u64::from(b & 0x7F_FFFF)) >> (23 * mode)) as u32 & 0x7F_FFFF)
        }
        _ => return,
    };
}
