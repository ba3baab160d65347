//! The vector ops that are sequences of simpler ones. The compiler expands them and the host inlines them, both from
//! here, so the two cannot differ.

use super::VectorOp::{self, *};

/// Something that applies simple vector ops.
pub trait Lanes {
    type Value: std::marker::Copy;

    fn word(&mut self, bits: u32) -> Self::Value;
    fn ternary(&mut self, op: VectorOp, a: Self::Value, b: Self::Value, c: Self::Value) -> Self::Value;

    #[inline(always)]
    fn binary(&mut self, op: VectorOp, a: Self::Value, b: Self::Value) -> Self::Value {
        self.ternary(op, a, b, b)
    }

    #[inline(always)]
    fn unary(&mut self, op: VectorOp, a: Self::Value) -> Self::Value {
        self.ternary(op, a, a, a)
    }

    #[inline(always)]
    fn with(&mut self, op: VectorOp, a: Self::Value, constant: f32) -> Self::Value {
        let b = self.word(constant.to_bits());
        self.binary(op, a, b)
    }
}

/// Adding this rounds a smaller number to a whole one, which is then in the sum's low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// e^x, with x clamped to -86..=88.
#[inline(always)]
pub fn exp<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2_HIGH: f32 = 0.691_406_25;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = l.with(Max, x, -86.0);
    let x = l.with(Min, x, 88.0);
    let scaled = l.with(Mul, x, std::f32::consts::LOG2_E);
    let rounded = l.with(Add, scaled, ROUNDER);
    let k = l.with(Add, rounded, -ROUNDER);
    let (high, low) = (l.word((-LN_2_HIGH).to_bits()), l.word((-LN_2_LOW).to_bits()));
    let r = l.ternary(ExactMulAdd, k, high, x);
    let r = l.ternary(MulAdd, k, low, r);
    let sum = l.with(Mul, r, 1.0 / 720.0);
    let sum = horner(l, sum, 1.0 / 120.0, r);
    let sum = horner(l, sum, 1.0 / 24.0, r);
    let sum = horner(l, sum, 1.0 / 6.0, r);
    let sum = horner(l, sum, 0.5, r);
    let sum = horner(l, sum, 1.0, r);
    let sum = l.with(Add, sum, 1.0);
    let exponent = l.unary(ShiftLeft(23), rounded);
    l.binary(IntAdd, sum, exponent)
}

#[inline(always)]
fn horner<L: Lanes>(l: &mut L, sum: L::Value, coefficient: f32, x: L::Value) -> L::Value {
    let sum = l.with(Add, sum, coefficient);
    l.binary(Mul, sum, x)
}

/// `magic - bits`, the usual first guess at a power of a float.
#[inline(always)]
fn guess<L: Lanes>(l: &mut L, magic: u32, bits: L::Value) -> L::Value {
    let (ones, magic) = (l.word(u32::MAX), l.word(magic + 1));
    let inverted = l.binary(Xor, bits, ones);
    l.binary(IntAdd, inverted, magic)
}

/// 1/x for x from 2^-125 to 2^125, by three Newton iterations.
#[inline(always)]
pub fn reciprocal<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    let y = guess(l, 0x7EF3_11C7, x);
    let y = refine_reciprocal(l, x, y);
    let y = refine_reciprocal(l, x, y);
    refine_reciprocal(l, x, y)
}

#[inline(always)]
fn refine_reciprocal<L: Lanes>(l: &mut L, x: L::Value, y: L::Value) -> L::Value {
    let (two, product) = (l.word(2f32.to_bits()), l.binary(Mul, x, y));
    let factor = l.binary(Sub, two, product);
    l.binary(Mul, y, factor)
}

/// 1/(1 + e^-x), with x clamped to ±86. Its series are arranged so that a core may fuse each step.
#[inline(always)]
pub fn sigmoid<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    // ln 2 in two parts, both so short that their multiples are exact.
    const LN_2_HIGH: f32 = 45_426.0 / 65_536.0;
    const LN_2_LOW: f32 = 1.5 / 1_048_576.0;
    let x = l.with(Max, x, -86.0);
    let x = l.with(Min, x, 86.0);
    // e^-x is 2^k e^-r.
    let factor = l.word((-std::f32::consts::LOG2_E).to_bits());
    let rounded = fused(l, x, factor, ROUNDER);
    let exponent = l.unary(ShiftLeft(23), rounded);
    let k = l.with(Add, rounded, -ROUNDER);
    let (high, low) = (l.word(LN_2_HIGH.to_bits()), l.word(LN_2_LOW.to_bits()));
    let r = l.ternary(ExactMulAdd, k, high, x);
    let r = l.ternary(ExactMulAdd, k, low, r);
    // A minimax fit for |r| up to ln(2)/2, which errs by 1.1e-7.
    let sum = l.word((-17f32 / 2048.0).to_bits());
    let sum = fused(l, sum, r, 0.041_891_076);
    let sum = fused(l, sum, r, -0.166_672_23);
    let sum = fused(l, sum, r, 0.499_992_28);
    let sum = fused(l, sum, r, -1.0);
    let sum = fused(l, sum, r, 1.0);
    let power = l.binary(IntAdd, sum, exponent);
    let divisor = l.with(Add, power, 1.0);

    // The guess is too small by a share e of at most 0.052, and 1/(1 - e) is the sum of e's powers.
    let y = guess(l, 0x7EF2_FFFF, divisor);
    let (one, product) = (l.word(1f32.to_bits()), l.binary(Mul, divisor, y));
    let e = l.binary(Sub, one, product);
    let sum = l.binary(Add, e, one);
    let sum = fused(l, sum, e, 1.0);
    let sum = fused(l, sum, e, 1.0);
    let sum = fused(l, sum, e, 1.0);
    let sum = fused(l, sum, e, 1.0);
    l.binary(Mul, y, sum)
}

#[inline(always)]
fn fused<L: Lanes>(l: &mut L, a: L::Value, b: L::Value, constant: f32) -> L::Value {
    let c = l.word(constant.to_bits());
    l.ternary(FusedMulAdd, a, b, c)
}

/// 1/√x for a positive x, by three Newton iterations.
#[inline(always)]
pub fn reciprocal_root<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    let halved_bits = l.unary(ShiftRight(1), x);
    let y = guess(l, 0x5F37_59DF, halved_bits);
    let half = l.with(Mul, x, -0.5);
    let y = refine_root(l, half, y);
    let y = refine_root(l, half, y);
    refine_root(l, half, y)
}

#[inline(always)]
fn refine_root<L: Lanes>(l: &mut L, minus_half_x: L::Value, y: L::Value) -> L::Value {
    let product = l.binary(Mul, minus_half_x, y);
    let product = l.binary(Mul, product, y);
    let factor = l.with(Add, product, 1.5);
    l.binary(Mul, y, factor)
}

/// The natural logarithm of a positive number, by the series of artanh on a mantissa between √½ and √2.
#[inline(always)]
pub fn ln<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    let root_half = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    let (distance, fraction, least) = (l.word(1f32.to_bits() - root_half), l.word(0x007F_FFFF), l.word(root_half));
    let moved = l.binary(IntAdd, x, distance);
    let mantissa = l.binary(And, moved, fraction);
    let mantissa = l.binary(IntAdd, mantissa, least);
    let (below, above) = (l.with(Sub, mantissa, 1.0), l.with(Add, mantissa, 1.0));
    let inverse = reciprocal(l, above);
    let s = l.binary(Mul, below, inverse);
    let square = l.binary(Mul, s, s);
    let series = l.with(Mul, square, 2.0 / 9.0);
    let series = horner(l, series, 2.0 / 7.0, square);
    let series = horner(l, series, 2.0 / 5.0, square);
    let series = horner(l, series, 2.0 / 3.0, square);
    let series = horner(l, series, 2.0, s);
    let exponent = l.unary(ShiftRight(23), moved);
    let exponent = l.unary(ToFloat, exponent);
    let exponent = l.with(Sub, exponent, 127.0);
    let whole = l.with(Mul, exponent, std::f32::consts::LN_2);
    l.binary(Add, whole, series)
}

/// ln(1 + e^x).
#[inline(always)]
pub fn softplus<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    let negative = l.with(Or, x, -0.0);
    let power = exp(l, negative);
    let sum = l.with(Add, power, 1.0);
    let (small, large) = (ln(l, sum), l.with(Max, x, 0.0));
    l.binary(Add, small, large)
}

/// The finite f16 in each lane's low half, subnormals included.
#[inline(always)]
pub fn half_to_float<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    let top = l.unary(ShiftLeft(17), x);
    let fields = l.unary(ShiftRight(4), top);
    let bias = l.word(112 << 23);
    let normal = l.binary(IntAdd, fields, bias);
    // Taking the implicit one off again gives a subnormal's value, and is the smaller of the two only for those.
    let (two, least) = (l.word(2f32.to_bits()), l.word((-1f32 / 16384.0).to_bits()));
    let subnormal = l.ternary(ExactMulAdd, normal, two, least);
    let magnitude = l.binary(Min, normal, subnormal);
    let high = l.unary(ShiftLeft(16), x);
    let sign = l.with(And, high, -0.0);
    l.binary(Or, magnitude, sign)
}

/// Combines the eight lanes of each row. Going by distances of 4, 2 and 1 leaves the same bits in all eight.
#[inline(always)]
pub fn reduce_rows<L: Lanes>(l: &mut L, op: VectorOp, x: L::Value) -> L::Value {
    let turned = rotate_twice(l, x);
    let turned = rotate_twice(l, turned);
    let x = l.binary(op, x, turned);
    let turned = rotate_twice(l, x);
    let x = l.binary(op, x, turned);
    let turned = l.unary(Rotate, x);
    l.binary(op, x, turned)
}

#[inline(always)]
fn rotate_twice<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    let once = l.unary(Rotate, x);
    l.unary(Rotate, once)
}
