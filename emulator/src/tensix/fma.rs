//! The SFPU's multiply-add. It keeps 27 bits of the product, so it is only partly fused, and it flushes denormals.

use super::lanes::Lanes;
use crate::field;

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7F80_0000;
const NAN: u32 = 0x7FC0_0000;

fn exponent(bits: u32) -> i32 {
    field(bits, 23, 8) as i32
}

fn digits(bits: u32) -> u64 {
    if exponent(bits) == 0 { 0 } else { u64::from(bits & 0x7F_FFFF | 0x80_0000) }
}

/// Remembers lost bits in the last place, unless nothing else is left.
fn shift_down(value: u64, places: i32) -> u64 {
    let places = places.min(63);
    match value >> places {
        0 => 0,
        kept => kept | u64::from(kept << places != value),
    }
}

fn not_finite(a: u32, b: u32, c: u32) -> u32 {
    let is_nan = |bits: u32| bits & !SIGN > INFINITY;
    let (sign, infinite_factor) = ((a ^ b) & SIGN, exponent(a) == 255 || exponent(b) == 255);
    let undefined = infinite_factor && (exponent(a) == 0 || exponent(b) == 0 || c == (sign ^ SIGN) | INFINITY);
    if undefined || is_nan(a) || is_nan(b) || is_nan(c) {
        NAN
    } else if exponent(c) == 255 {
        c
    } else {
        sign | INFINITY
    }
}

fn one_lane(a: u32, b: u32, c: u32) -> u32 {
    let (product_sign, product_exponent) = ((a ^ b) & SIGN, exponent(a) + exponent(b) - 127);
    if [exponent(a), exponent(b), exponent(c), product_exponent].into_iter().any(|exponent| exponent >= 255) {
        return not_finite(a, b, c);
    }
    let zero = product_sign & c;
    let product = shift_down(digits(a) * digits(b), 20);
    if product == 0 || product_exponent < 0 {
        return if exponent(c) == 0 { zero } else { c };
    }
    let top = product_exponent.max(exponent(c));
    let signed = |magnitude: u64, sign: u32| if sign & SIGN == 0 { magnitude as i64 } else { -(magnitude as i64) };
    let total = signed(shift_down(product, top - product_exponent), product_sign)
        + signed(shift_down(digits(c) << 3, top - exponent(c)), c);
    if total == 0 {
        return zero;
    }
    let (sign, magnitude) = (if total < 0 { SIGN } else { 0 }, total.unsigned_abs() as u32);
    let excess = 5 - magnitude.leading_zeros() as i32;
    let (exponent, shift) = match top + excess {
        255.. => return sign | INFINITY,
        ..=0 => (0, excess + 1),
        exponent => (exponent as u32, excess),
    };
    // The chip looks for lost bits under this odd mask, which is right for shifts of 1 and 2.
    let scaled = if shift > 0 {
        magnitude >> shift | u32::from(magnitude & (shift as u32 | 1) != 0)
    } else {
        magnitude << -shift
    };
    let truncated = exponent << 23 | field(scaled, 3, 23);
    let rounded = truncated + u32::from((scaled & 7) + (truncated & 1) > 4);
    sign | if rounded >> 23 == 0 { 0 } else { rounded }
}

/// IEEE's multiply and then add, and whether that is sure to be the chip's answer: when only one of the two rounds,
/// and nothing is near the ends of the range.
#[inline(always)]
fn by_ieee(a: u32, b: u32, c: u32) -> (u32, bool) {
    let is_zero = |bits: u32| bits << 1 == 0;
    let is_moderate = |bits: u32| (bits & !SIGN).wrapping_sub(8 << 23) < 240 << 23;
    let is_tame = |bits: u32| is_zero(bits) | is_moderate(bits);
    let (x, y) = (f32::from_bits(a), f32::from_bits(b));
    let product = x * y;
    let sum = (product + f32::from_bits(c)).to_bits();
    let rounds_once = is_zero(c) | (f64::from(x) * f64::from(y) == f64::from(product));
    let tame_product = is_moderate(product.to_bits()) | is_zero(a) | is_zero(b);
    (sum, rounds_once & tame_product & is_tame(a) & is_tame(b) & is_tame(c) & is_tame(sum))
}

pub(super) fn multiply_add(a: &Lanes, b: &Lanes, c: &Lanes) -> Lanes {
    let (mut result, mut unsure) = ([0; 32], [0; 32]);
    for lane in 0..32 {
        let (sum, sure) = by_ieee(a[lane], b[lane], c[lane]);
        (result[lane], unsure[lane]) = (sum, u32::from(!sure));
    }
    if unsure.iter().fold(0, |any, lane| any | lane) != 0 {
        (0..32).filter(|&lane| unsure[lane] != 0).for_each(|lane| result[lane] = one_lane(a[lane], b[lane], c[lane]));
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Junk;

    #[test]
    fn the_shortcut_agrees_with_the_model_wherever_it_is_sure() {
        let mut junk = Junk(1);
        // Short significands and close exponents, so that products are often exact and sums often cancel or tie.
        let mut value = || {
            let exponent = [junk.word() % 256, 115 + junk.word() % 26, 126 + junk.word() % 3][junk.word() as usize % 3];
            let bits = junk.word() & (SIGN | 0x7F_FFFF & u32::MAX << (junk.word() % 24)) | exponent << 23;
            if junk.word().is_multiple_of(16) { bits & SIGN } else { bits }
        };
        let mut taken = 0;
        for _ in 0..4_000_000 {
            let (a, b, c) = (value(), value(), value());
            if let (sum, true) = by_ieee(a, b, c) {
                assert_eq!(sum, one_lane(a, b, c), "{a:#x} * {b:#x} + {c:#x}");
                taken += 1;
            }
        }
        assert!(taken > 1_000_000, "{taken}");
    }

    /// The product's scale stage relies on this.
    #[test]
    fn whole_numbers_with_a_product_up_to_2_to_the_26_round_once() {
        let mut junk = Junk(2);
        let mut whole =
            |bits: u32| (junk.word() as i32 >> (31 - bits + junk.word() % 16 / 12 * (junk.word() % bits))) as f32;
        let mut differing_from_two_roundings = 0;
        for round in 0..4_000_000 {
            let scale_bits = 4 + round % 4;
            let (a, b, c) = (whole(26 - scale_bits), whole(scale_bits), whole(22 + round / 4 % 10));
            assert_eq!(one_lane(a.to_bits(), b.to_bits(), c.to_bits()), a.mul_add(b, c).to_bits(), "{a} * {b} + {c}");
            differing_from_two_roundings += usize::from(a * b + c != a.mul_add(b, c));
        }
        assert!(differing_from_two_roundings > 10_000, "{differing_from_two_roundings}");
    }
}
