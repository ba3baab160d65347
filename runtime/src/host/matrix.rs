//! The matrix unit's arithmetic, bit for bit, as [`vttc_plan::lane::Inst::MatrixMulAdd`] describes it.

use vttc_plan::lane::MatrixShape;

use super::vectors::Vector;

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7F80_0000;
/// The leading bits of a value that the unit multiplies.
const LEFT_BITS: u32 = 7;
const RIGHT_BITS: u32 = 5;
/// A product has 10 bits after its point, and an f32 has 23.
const WIDENING: u32 = 23 - (LEFT_BITS - 1) - (RIGHT_BITS - 1);

/// Signed digits, and a biased exponent for their leading place.
#[derive(Clone, Copy, Default)]
struct Number {
    digits: i32,
    exponent: i32,
}

/// Cuts a bf16 down to its leading bits. A subnormal is zero, and no exponent stands for an infinity or a NaN.
fn number(bytes: [u8; 2], bits: u32) -> Number {
    let half = i32::from(i16::from_le_bytes(bytes));
    let magnitude = (half & 0x7F | 0x80) >> (8 - bits);
    match half >> 7 & 0xFF {
        // With this exponent, no product is the largest of its eight.
        0 => Number { digits: 0, exponent: -256 },
        exponent => Number { digits: if half < 0 { -magnitude } else { magnitude }, exponent },
    }
}

/// Drops low bits and rounds, with ties going up.
fn round_up(digits: i32, places: i32) -> i32 {
    let places = places.min(30);
    (digits + (1 << places >> 1)) >> places
}

fn round_away(digits: i32, places: i32) -> i32 {
    digits.signum() * round_up(digits.abs(), places)
}

/// Each product is first rounded to the last place of the one with the largest exponent.
fn sum_of_eight(left: &[Number], right: &[[Number; 16]], column: usize) -> Number {
    let products: [Number; 8] = std::array::from_fn(|k| {
        let (left, right) = (left[k], right[k][column]);
        Number { digits: left.digits * right.digits, exponent: left.exponent + right.exponent - 127 }
    });
    let exponent = products.iter().fold(0, |top, product| top.max(product.exponent));
    let sum: i32 = products.iter().map(|product| round_away(product.digits, exponent - product.exponent)).sum();
    Number { digits: if exponent == 0 { 0 } else { sum << WIDENING }, exponent }
}

/// The three are rounded to the last place of the one with the largest exponent, and their sum to 24 bits.
fn add(old: u32, sums: [Number; 2]) -> u32 {
    let old_exponent = (old >> 23 & 0xFF) as i32;
    let top = old_exponent.max(sums[0].exponent).max(sums[1].exponent);
    let kept = if old_exponent == 0 { 0 } else { round_up((old & 0x7F_FFFF | 0x80_0000) as i32, top - old_exponent) };
    let added: i32 = sums.iter().map(|sum| round_up(sum.digits, top - sum.exponent)).sum();
    let total = if old & SIGN == 0 { added + kept } else { added - kept };
    if total == 0 {
        return 0;
    }
    let (sign, excess) = (total as u32 & SIGN, 8 - total.abs().leading_zeros() as i32);
    let digits = if excess > 0 { round_up(total.abs(), excess) } else { total.abs() << -excess };
    match top + excess + (digits >> 24) {
        ..=0 => 0,
        255.. => sign | INFINITY,
        exponent => sign | (exponent as u32) << 23 | digits as u32 & 0x7F_FFFF,
    }
}

/// `left` and `right` have the lengths that the shape gives.
pub fn mul_add(cells: &mut [Vector], shape: MatrixShape, left: &[u8], right: &[u8]) {
    let [left, right] = [left, right].map(|bytes| bytes.as_chunks::<2>().0.as_chunks::<16>().0);
    for (left, right) in left.chunks(shape.rows.into()).zip(right.as_chunks::<16>().0) {
        let right = right.map(|row| row.map(|value| number(value, RIGHT_BITS)));
        for (row, left) in left.iter().enumerate() {
            let left = left.map(|value| number(value, LEFT_BITS));
            for column in 0..16 {
                let word = &mut cells[row / 4 * 2 + column % 2][row % 4 * 8 + column / 2];
                *word = add(*word, [0, 8].map(|first| sum_of_eight(&left[first..], &right[first..], column)));
            }
        }
    }
}
