//! The integer KV cache, and the arithmetic of attention over it, which a core and the host both take from here.
//!
//! A key is whole numbers up to ±2015 times a power of two, its *unit*. A value is whole numbers up to ±127 times a
//! *scale*. A query is whole numbers too, so scores and weighted values are exact sums.
//!
//! Positions are taken in *blocks* of 128, counted from position 0. For one query and one block:
//! 1. A score, in powers of two, is the exact sum rounded to a multiple of 64 units.
//! 2. The *lift* is what must be added to the scores to bring the largest weight times its value's scale to 1008.
//! 3. A weight is two to the power of the lifted score. It is added to the block's *total*, which has eight lanes.
//! 4. Each weight times its value's scale is rounded to a whole number, and these weigh the values.
//!
//! The blocks' totals and sums are added in order, each brought to the query's *base* lift; see [`rebase`].

use serde::{Deserialize, Serialize};

use crate::lane::VectorOp::*;
use crate::lane::functions::Lanes;

pub const BLOCK: usize = 128;
/// The positions in a record of the cache.
pub const RECORD: usize = 64;
/// The values of a head that the matrix unit takes at once.
pub const SLICE: usize = 16;

/// A key is `DIGIT_BASE * high + low`, with both digits up to `MAX_DIGIT` either way.
pub const DIGIT_BASE: f32 = 64.0;
pub const MAX_DIGIT: f32 = 31.0;
pub const MAX_KEY: f32 = (DIGIT_BASE + 1.0) * MAX_DIGIT;
pub const MAX_VALUE: f32 = 127.0;
pub const LEAST_UNIT: f32 = two_to(-40);
pub const LEAST_SCALE: f32 = two_to(-30);

/// A lifted score includes this. That leaves 13 bits of fraction, and before them the exponent of its weight.
const ORIGIN: f32 = 1024.0 + 127.0;
/// No weight is under 2^-100.
pub const LEAST_LIFTED: f32 = ORIGIN - 100.0;
/// log₂ 1008, which leaves room for the errors of both the logarithm and the power below 1023.
pub const TOP_LIFTED: f32 = ORIGIN + 9.977_28;
/// A block's largest score is raised by this share of itself, which covers the roundings of large scores.
pub const MARGIN: f32 = two_to(-22);
/// The largest score of a block of which a query sees nothing.
pub const NO_SCORE: f32 = -two_to(30);
/// A query's base before its first block.
pub const NO_BASE: f32 = two_to(29);
/// From 1 to 2, `u² · CURVE[0] + CURVE[1]` is within 0.28% of 2^(u - 1), and stays between 1 and 2.
pub const CURVE: [f32; 2] = [0.3318, 0.67];
/// Added to a weight of up to 1023 steps, this makes an f16 whose low ten bits are their number. Its exponent is then the only one
/// that the matrix unit's integers may have (tt-isa-documentation, `MatrixUnit.md`).
pub const WEIGHT_BIAS: f32 = 2.0;
const WEIGHT_STEP: f32 = WEIGHT_BIAS / 1024.0;

const EXPONENT: u32 = 0x7F80_0000;
const FRACTION: u32 = 0x007F_FFFF;

pub const fn two_to(power: i32) -> f32 {
    f32::from_bits(((127 + power) as u32) << 23)
}

/// A record has its digits as bytes of sign and magnitude, and then an f32 for each position: the unit or the scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// For the low digits and then the high ones, for each slice, for each position.
    Keys,
    /// For each 16 positions, for each slice, for each of those positions.
    Values,
}

impl Side {
    pub const FACTOR_BYTES: usize = 4 * RECORD;

    pub fn digits(self) -> usize {
        if self == Side::Keys { 2 } else { 1 }
    }

    pub fn digit_bytes(self, head_dim: usize) -> usize {
        self.digits() * RECORD * head_dim
    }

    pub fn record_bytes(self, head_dim: usize) -> usize {
        self.digit_bytes(head_dim) + Self::FACTOR_BYTES
    }

    /// The bytes from one slice to the next, and from one run of 16 positions to the next.
    pub fn strides(self, head_dim: usize) -> [usize; 2] {
        if self == Side::Keys { [RECORD * SLICE, 16 * SLICE] } else { [16 * SLICE, 16 * head_dim] }
    }

    /// The numbers that a record holds for a position.
    pub fn decode(self, record: &[u8], position: usize, out: &mut [f32]) {
        let (head_dim, position) = (out.len(), position % RECORD);
        let [slice_stride, run_stride] = self.strides(head_dim);
        let factor = f32::from_le_bytes(record[self.digit_bytes(head_dim)..].as_chunks().0[position]);
        let digit = |index: usize| {
            let at = index / SLICE * slice_stride + position / 16 * run_stride + position % 16 * SLICE + index % SLICE;
            f32::from(signed(record[at]))
        };
        for (index, out) in out.iter_mut().enumerate() {
            let high = if self == Side::Keys { digit(head_dim + index) } else { 0.0 };
            *out = (DIGIT_BASE * high + digit(index)) * factor;
        }
    }
}

/// The number in a byte of sign and magnitude.
#[inline(always)]
pub fn signed(byte: u8) -> i16 {
    if byte < 0x80 { byte.into() } else { -i16::from(byte & 0x7F) }
}

/// What the host knows of the command. Its operands are the step, the output, the queries, the keys, the values, the page
/// table, and any sinks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IntegerAttend {
    pub kv_heads: u16,
    /// Query heads for each KV head.
    pub group: u16,
    pub head_dim: u16,
    /// Pages of one slot, and those of the cache's ring if it has one.
    pub pages: u32,
    pub ring: Option<u32>,
    pub window: Option<u32>,
    /// The bits of the f32 that queries are multiplied by.
    pub query_factor: u32,
    pub output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Output {
    /// The op's result, for steps of up to so many rows.
    Whole { rows: u32, sinks: bool },
    /// For a step of one row: each head has so many records, each for four blocks, from the first that the row sees. A
    /// record has 16 words for each block, in which the lift and the total's lanes alternate. Then it has each block's
    /// sums, padded to a multiple of 64.
    Partials { records: u32 },
}

impl Output {
    pub const RECORD_BLOCKS: usize = 4;
    /// Where the sums start in a record of partials.
    pub const SUMS: usize = 64 * Self::RECORD_BLOCKS;
}

impl IntegerAttend {
    pub const OUTPUT: usize = 1;
    pub const QUERIES: usize = 2;
    pub const MAX_GROUP: usize = 64;
    pub const MAX_HEAD: usize = 512;

    pub fn takes(head_dim: usize, group: usize) -> bool {
        let unit = if head_dim > 256 { 128 } else { 32 };
        (32..=Self::MAX_HEAD).contains(&head_dim)
            && head_dim.is_multiple_of(unit)
            && (1..=Self::MAX_GROUP).contains(&group)
    }

    pub(crate) fn operands(&self) -> usize {
        6 + usize::from(matches!(self.output, Output::Whole { sinks: true, .. }))
    }

    pub(crate) fn is_sound(&self) -> bool {
        let (Output::Whole { rows: count, .. } | Output::Partials { records: count }) = self.output;
        Self::takes(self.head_dim.into(), self.group.into())
            && self.kv_heads != 0
            && (1..=1 << 24).contains(&count)
            && ![self.ring, self.window].contains(&Some(0))
    }
}

#[inline(always)]
fn masked<L: Lanes>(l: &mut L, x: L::Value, bits: u32) -> L::Value {
    l.with(And, x, f32::from_bits(bits))
}

#[inline(always)]
fn clamped<L: Lanes>(l: &mut L, x: L::Value, least: f32, most: f32) -> L::Value {
    let x = l.with(Max, x, least);
    l.with(Min, x, most)
}

/// The number from 1 to 2 with this one's fraction.
#[inline(always)]
fn significand<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    let fraction = masked(l, x, FRACTION);
    l.with(Or, fraction, 1.0)
}

#[inline(always)]
fn select<L: Lanes>(l: &mut L, mask: L::Value, then: L::Value, otherwise: L::Value) -> L::Value {
    let differing = l.binary(Xor, then, otherwise);
    let changed = l.binary(And, differing, mask);
    l.binary(Xor, changed, otherwise)
}

/// The power of two that a query is rounded to multiples of, given the sum of its squares.
///
/// It brings the query's length under 16,000, for two digits of 7 bits. It also brings the sum of the magnitudes under
/// 260,000, so that the products with one digit of a key add up to less than 2^23.
#[inline(always)]
pub fn query_unit<L: Lanes>(l: &mut L, squares: L::Value, head_dim: usize) -> L::Value {
    let limit = (260_000f32 * 260_000.0 / head_dim as f32).min(16_000.0 * 16_000.0);
    let ratio = l.with(Mul, squares, 1.0 / limit);
    let ratio = l.with(Max, ratio, LEAST_UNIT * LEAST_UNIT);
    let raised = l.with(IntAdd, ratio, f32::from_bits(129 << 23));
    let halved = l.unary(ShiftRight(24), raised);
    l.unary(ShiftLeft(23), halved)
}

/// A stored unit. A position that has not been written may hold anything, and must still give a harmless number.
#[inline(always)]
pub fn key_unit<L: Lanes>(l: &mut L, stored: L::Value) -> L::Value {
    let power = masked(l, stored, EXPONENT);
    clamped(l, power, LEAST_UNIT, two_to(60))
}

/// The same for a stored scale, which it gives times the step of a weight. Also gives the scale's own logarithm to the base 2, within 0.008.
#[inline(always)]
pub fn value_scale<L: Lanes>(l: &mut L, stored: L::Value) -> [L::Value; 2] {
    let scale = clamped(l, stored, LEAST_SCALE, two_to(30));
    let u = significand(l, scale);
    let (early, late) = (l.with(Add, u, -1.0), l.with(Add, u, -2.0));
    let bow = l.binary(Mul, early, late);
    let bow = l.with(Mul, bow, -0.346);
    let bits = l.unary(ToFloat, scale);
    let line = l.with(Mul, bits, two_to(-23));
    let line = l.with(Add, line, -127.0);
    [l.with(Mul, scale, WEIGHT_STEP), l.binary(Add, line, bow)]
}

/// 2^x within 0.29%, for x up to 100, and no less than 2^-100.
#[inline(always)]
fn power<L: Lanes>(l: &mut L, x: L::Value) -> L::Value {
    let lifted = l.with(Add, x, ORIGIN);
    let lifted = l.with(Max, lifted, LEAST_LIFTED);
    let fields = l.unary(ShiftLeft(10), lifted);
    let u = significand(l, fields);
    let square = l.binary(Mul, u, u);
    let curve = l.with(Mul, square, CURVE[0]);
    let curve = l.with(Add, curve, CURVE[1]);
    let whole = masked(l, fields, EXPONENT);
    l.binary(Mul, curve, whole)
}

/// Returns a mask of the queries whose base moves to this block's lift, and the bases then.
///
/// A base moves only for a block that outweighs it 2^40 times. That is rare after the first block, so the sums so far
/// seldom have to be touched, and the packer can add to them where they lie.
#[inline(always)]
pub fn rebase<L: Lanes>(l: &mut L, base: L::Value, lift: L::Value) -> [L::Value; 2] {
    let limit = l.with(Add, base, -40.0);
    let moves = l.binary(Greater, limit, lift);
    [moves, select(l, moves, lift, base)]
}

/// What brings a total and sums from a lift to a base.
#[inline(always)]
pub fn share<L: Lanes>(l: &mut L, lift: L::Value, base: L::Value) -> L::Value {
    let difference = l.binary(Sub, base, lift);
    power(l, difference)
}

/// What the total and the sums so far are multiplied by, given what [`rebase`] has returned.
#[inline(always)]
pub fn shrink<L: Lanes>(l: &mut L, base: L::Value, [moves, moved]: [L::Value; 2]) -> L::Value {
    let (share, one) = (share(l, base, moved), l.word(1f32.to_bits()));
    select(l, moves, share, one)
}

/// What a sink adds to the total.
#[inline(always)]
pub fn sink_weight<L: Lanes>(l: &mut L, sink: L::Value, base: L::Value) -> L::Value {
    let (score, lift) = (l.with(Mul, sink, std::f32::consts::LOG2_E), l.with(Add, base, -ORIGIN));
    let lifted = l.binary(Add, score, lift);
    let lifted = l.with(Min, lifted, 100.0);
    power(l, lifted)
}
