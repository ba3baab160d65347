//! What happens to a head on its way into the integer cache: slicing, a norm, RoPE and rounding.
//!
//! An item is one head of up to 16 rows. A vector has the same values of four rows, and a run of positions is written
//! at once, since a position's digits lie in many small pieces.

use std::mem::offset_of;

use vttc_plan::Target;
use vttc_plan::integer_attention::{
    DIGIT_BASE, LEAST_SCALE, LEAST_UNIT, MAX_DIGIT, MAX_KEY, MAX_VALUE, RECORD, SLICE, Side, two_to,
};
use vttc_plan::lane::Packing;
use vttc_plan::lane::functions::ROUNDER;
use vttc_plan::mailbox::Row;

use super::heads::{ANGLES, Heads, NORM};
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::cache::CacheLayout;
use crate::ops::common::plane::{self, Plane};
use crate::ops::common::rotation::turn;
use crate::{Items, Kernel, Operand, RESULT, RowSet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Store {
    op: vttc_ir::Heads,
    /// The kernel for other caches, which knows the operands and where the heads are.
    plain: Heads,
    cache: CacheLayout,
    side: Side,
    tokens: usize,
}

impl Store {
    /// `None` unless the cache is of integers. `tokens` is the most rows of a step.
    pub fn new(op: vttc_ir::Heads, cache: CacheLayout, tokens: u32) -> Option<Store> {
        let plain = Heads::new(op, cache.heads * cache.head_dim, 1, Some(cache));
        Some(Store { op, plain, cache, side: cache.side()?, tokens: tokens as usize })
    }

    /// The keys and the values each want half the cores.
    fn quads_of_a_core(&self) -> usize {
        self.tokens / 4 * self.cache.heads / (Target::CORES as usize / 2)
    }

    /// The fours of rows that are in Dst at once, with all their digits.
    fn quads(&self) -> usize {
        let most = (512 / self.op.head_dim).min(self.quads_of_a_core());
        [4, 2].into_iter().find(|&quads| quads <= most).unwrap_or(1)
    }

    /// How often an item fills Dst. DRAM would not keep up with the short writes of very many rows.
    fn fillings(&self) -> usize {
        if self.quads() < 4 && self.quads_of_a_core() >= 8 * self.quads() { 2 } else { 1 }
    }

    /// Of an item.
    fn rows(&self) -> usize {
        4 * self.quads() * self.fillings()
    }

    /// Rounds four heads. Calls `put` with each digit and the index of its cell, counted on from the low digits to the high
    /// ones, and returns the units or the scales.
    fn round<'b>(&self, heads: Cells<'b>, put: impl Fn(usize, Vector<'b>)) -> Vector<'b> {
        let largest = heads.iter().map(Vector::abs).reduce(Vector::max).expect("a head has values").row_max();
        let whole = |x: Vector<'b>| (x + ROUNDER) - ROUNDER;
        // A whole number's zero is never negative, which matters: minus zero unpacks as a huge number.
        let put = |index: usize, x: Vector<'b>| put(index, (x + (x & (1u32 << 31) | two_to(23))) & 0x8000_007Fu32);
        if self.side == Side::Values {
            let scale = (largest * (1.0 / MAX_VALUE)).max(LEAST_SCALE);
            let inverse = scale.reciprocal();
            heads.iter().enumerate().for_each(|(index, values)| put(index, whole(values * inverse)));
            return scale;
        }
        let unit = (largest * (1.0 / MAX_KEY)).max(LEAST_UNIT).int_add(0x007F_FFFFu32) & 0x7F80_0000u32;
        let inverse = (!unit).int_add(2 * 1f32.to_bits() + 1);
        for (index, values) in heads.iter().enumerate() {
            let units = values * inverse;
            let high = whole(units * (1.0 / DIGIT_BASE));
            put(index, whole(high.exact_mul_add(-DIGIT_BASE, units).min(MAX_DIGIT).max(-MAX_DIGIT)));
            put(heads.iter().count() + index, high);
        }
        unit
    }

    /// Writes the digits and the factors of `count` rows from `first` on, in runs that end at multiples of 16 positions.
    fn write<'b>(&self, b: &'b Builder, [head, first, count]: [Scalar<'b>; 3], [digits, factors]: [u32; 2]) {
        let (head_dim, rows) = (self.op.head_dim, self.rows());
        let [slice_stride, run_stride] = self.side.strides(head_dim);
        let (gathered, done) = (b.scratch(128 * rows), b.variable(0u32));
        b.repeat(|| {
            let row = first + done;
            let position = b.row_field(row, offset_of!(Row, position));
            let length = if self.tokens == 1 {
                count
            } else {
                let slot = |row: Scalar<'b>| b.row_field(row, offset_of!(Row, slot));
                let (own, length) = (slot(row), b.variable((count - done).min(16u32.scalar(b) - position % 16u32)));
                b.repeat(|| {
                    length.set(length - 1u32);
                    slot(row + length).differs(own)
                });
                length + 1u32
            };
            let (record, within) = (self.cache.locate(b, row, [head, position]), position % RECORD);
            let (to, from) = (within / 16u32 * run_stride + within % 16u32 * SLICE, done * SLICE + digits);
            let bytes = length * SLICE;
            b.each(self.side.digits() * head_dim / SLICE, |slice| {
                b.write(RESULT, record, slice * slice_stride + to, bytes, slice * (SLICE * rows) + from)
            });
            // Both ends of a write must lie alike in their 16 bytes.
            let from = done * 128u32 + within % 4u32 * 4u32 + gathered;
            b.each(length, |index| b.store(index * 4u32 + from, b.load((done + index) * 64u32 + factors)));
            b.write(RESULT, record, within * 4u32 + self.side.digit_bytes(head_dim), length * 4u32, from);
            done.increase(length);
            done.less(count)
        });
    }

    /// Fetches `length` values of four rows, and leaves each 16 in two cells, with a row for each row.
    fn fetch_quad<'b>(b: &'b Builder, at: Scalar<'b>, length: usize, staging: Cells<'b>, to: Cells<'b>) {
        let each = plane::cells_for(length);
        staging.part(0, 4 * each).fetch(at);
        for index in 0..each {
            let slices = b.transpose(std::array::from_fn(|row| staging.at(row * each + index)));
            (index / 2 * 4..length / SLICE).zip(slices).for_each(|(slice, it)| to.at(2 * slice + index % 2).set(it));
        }
    }

    fn normalise<'b>(&self, heads: Cells<'b>, weights: Cells<'b>, epsilon: f32) {
        let mut squares = [None; 2];
        plane::add_squares(&mut squares, heads);
        let sum = squares.into_iter().flatten().reduce(|a, b| a + b).expect("a head has values").row_sum();
        let factor = plane::norm_factor(sum, self.op.head_dim, epsilon);
        for (index, weights) in weights.iter().enumerate() {
            for (slice, weight) in (index / 2 * 4..self.op.head_dim / SLICE).zip(weights.spread()) {
                let values = heads.at(2 * slice + index % 2);
                values.set(values * factor * weight);
            }
        }
    }
}

impl Kernel for Store {
    fn name(&self) -> String {
        "store integers".into()
    }

    fn operands(&self) -> Vec<Operand> {
        self.plain.operands()
    }

    fn items(&self) -> Items {
        Items::per_step(self.cache.heads * self.tokens.div_ceil(self.rows()))
    }

    fn limits(&self) -> Result<(), String> {
        self.plain.limits()
    }

    fn define(&self, b: &Builder) {
        let vttc_ir::Heads { head_dim, norm, rope, .. } = self.op;
        let (quads, cells, rotary) = (self.quads(), head_dim / 8, rope.map_or(0, |rope| rope.rotary));
        let (first, head) = b.item().split(self.cache.heads);
        let first = first * self.rows();
        let count = if self.tokens == 1 { 1u32.scalar(b) } else { (b.row_count(RowSet::All) - first).min(self.rows()) };

        // For each digit and each slice, a row for each row.
        let digits = b.cells(self.side.digits() * cells * quads);
        // A head that is too long for cells of its own is fetched into the low digits', and rounded in the high ones'.
        let (staging, heads) = match self.side {
            Side::Keys if head_dim > 256 => (digits.part(0, cells), digits.part(cells, cells)),
            _ if head_dim > 256 => (b.cells(cells), digits),
            _ => (b.cells(4 * plane::cells_for(head_dim)), b.cells(cells)),
        };
        let (angles, factors) = (b.cells(rotary / 8), b.cells(2 * quads));
        let weights = b.cells(norm.map_or(0, |_| plane::cells_for(head_dim)));
        let [head_bytes, angle_bytes] = [head_dim, rotary].map(|length| 128 * plane::cells_for(length));
        let [heads_at, angles_at] = [head_bytes, angle_bytes].map(|bytes| b.scratch(self.rows() * bytes));
        let [digits_at, factors_at] = [digits, factors].map(|cells| b.scratch(self.fillings() * cells.bytes()));
        let weights_at = b.scratch(weights.bytes());

        let read_angles = || {
            b.each(count, |index| {
                let position = b.row_field(first + index, offset_of!(Row, position));
                b.read(ANGLES, position, 0u32, 4 * rotary, index * angle_bytes + angles_at)
            })
        };
        if self.tokens > 1 {
            b.await_inputs();
        }
        b.when(0u32.scalar(b).less(count), || {
            norm.inspect(|_| Plane { operand: NORM, width: head_dim }.read(b, 0u32, 0u32, head_dim, weights_at));
            rope.inspect(|_| read_angles());
            if self.tokens == 1 {
                b.await_inputs();
            }
            b.each(count, |index| _ = self.plain.read_heads(b, [first + index, head], index * head_bytes + heads_at));
            b.wait();
            norm.inspect(|_| plane::fetch_values(weights, weights_at, head_dim));
            b.each(self.fillings(), |filling| {
                let done = filling * (4 * quads);
                for quad in 0..quads {
                    let row = done + 4 * quad;
                    b.when(row.less(count), || {
                        Store::fetch_quad(b, row * head_bytes + heads_at, head_dim, staging, heads);
                        norm.inspect(|&epsilon| self.normalise(heads, weights, epsilon));
                        if let Some(rope) = &rope {
                            Store::fetch_quad(b, row * angle_bytes + angles_at, rotary, staging, angles);
                            turn(b, rope, heads, angles);
                        }
                        let put =
                            |index: usize, digit| digits.at((index / 2 * quads + quad) * 2 + index % 2).set(digit);
                        factors.at(2 * quad).set(self.round(heads, put));
                    });
                }
                // The rows of a slice must lie together.
                let run = if self.fillings() > 1 { 2 * quads } else { digits.iter().count() };
                for slice in 0..digits.iter().count() / run {
                    let to = (done + slice * self.rows()) * SLICE + digits_at;
                    digits.part(slice * run, run).flush_as(to, Packing::Bytes);
                }
                factors.flush(filling * factors.bytes() + factors_at);
            });
            self.write(b, [head, first, count], [digits_at, factors_at]);
            b.wait();
        });
    }
}
