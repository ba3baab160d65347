//! What happens to a head before attention: splitting, a norm, RoPE and storing. An item is a run of heads of one row.
//!
//! Operands: the step, the result, x, then whichever are needed of the norm's vector, the angles and the page table.

use std::mem::offset_of;

use vttc_ir::{Pairing, Part, Rope};
use vttc_plan::mailbox::Row;

use super::cache::CacheLayout;
use super::plane::{self, Plane};
use crate::builder::{Builder, Slots};

const RESULT: u8 = 1;
const X: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub op: vttc_ir::Heads,
    pub heads: usize,
    /// The heads of an item.
    pub run: usize,
    pub cache: Option<CacheLayout>,
}

/// A position's record of the table of angles: each pair's cosine and sine, where its two values are in a head.
pub fn angles(rope: &Rope, position: usize, divisors: Option<&[f32]>, record: &mut [f32]) {
    for (pair, (cosine, sine)) in rope.angles(position, divisors).into_iter().enumerate() {
        let (first, second) = rope.places(pair);
        (record[first], record[second]) = (cosine, sine);
    }
}

/// How many heads an item takes. Many rows make enough items anyway, and then it pays to share an item's waits.
pub fn run_of(heads: usize, tokens: u32, most: usize) -> usize {
    let most = most.min(heads * tokens as usize / 32);
    (1..=most).rev().find(|run| tokens > 1 && heads.is_multiple_of(*run)).unwrap_or(1)
}

impl Heads {
    pub(crate) fn record(&self, b: &Builder) {
        let vttc_ir::Heads { head_dim, split, norm, rope, .. } = self.op;
        let mut operands = X + 1..;
        let [vector, table, pages] =
            [norm.is_some(), rope.is_some(), true].map(|used| if used { operands.next() } else { None });
        let (row, run) = b.item().split(self.heads / self.run);
        let (position, first_head) = (b.row_field(row, offset_of!(Row, position)), run * self.run);
        let stride = head_dim * if split.is_some() { 2 } else { 1 };
        let [values, others, weights] = [(); 3].map(|()| b.slots(plane::slots_for(head_dim)));
        let [vector_at, angles_at] = [(); 2].map(|()| b.scratch(values.bytes()));
        let [values_at, results_at] = [stride, head_dim].map(|length| b.scratch(4 * length * self.run + 128));

        if let Some(operand) = vector {
            Plane { operand, width: head_dim }.read(b, 0u32, 0u32, head_dim, vector_at);
        }
        if let Some((operand, rope)) = table.zip(rope) {
            b.read(operand, position, 0u32, 4 * rope.rotary, angles_at);
        }
        b.await_inputs();
        // A lone head needs only its own part.
        let part = if split == Some(Part::Second) { head_dim } else { 0 };
        let (skipped, length) = if self.run == 1 { (part, head_dim) } else { (0, stride * self.run) };
        Plane { operand: X, width: self.heads * stride }.read(b, row, first_head * stride + skipped, length, values_at);
        b.wait();

        if norm.is_some() {
            plane::fetch_values(weights, vector_at, head_dim);
        }
        let (rows, angles) = (b.slots(head_dim / 8), b.slots(rope.map_or(0, |rope| rope.rotary / 8)));
        if let Some(rope) = rope {
            plane::fetch_values(others, angles_at, rope.rotary);
            plane::spread_rows(others, angles);
        }
        b.each(self.run, |index| {
            plane::fetch_values(values, index * (4 * stride) + (values_at as usize + 4 * (part - skipped)), head_dim);
            if let Some(epsilon) = norm {
                let factor = plane::norm_factor(plane::sum_of_squares(values), head_dim, epsilon);
                values.iter().zip(weights.iter()).for_each(|(value, weight)| value.set(value * factor * weight));
            }
            if rope.is_some() || self.cache.is_some() {
                plane::spread_rows(values, rows);
            }
            rope.inspect(|rope| turn(rope, rows, angles));
            if let Some((cache, pages)) = self.cache.zip(pages) {
                let slot = b.row_field(row, offset_of!(Row, slot));
                let record = cache.locate(b, pages, [slot, first_head + index, position]);
                let staged = index * cache.staging_bytes() + b.scratch(self.run * cache.staging_bytes());
                return cache.store(b, rows, RESULT, [record, position, staged]);
            }
            for run in (0..head_dim.div_ceil(64)).filter(|_| rope.is_some()) {
                let stacked = plane::stack_rows(b, rows, std::array::from_fn(|row| 4 * run + row));
                (0..2).for_each(|parity| values.at(2 * run + parity).set(stacked[parity]));
            }
            values.flush(index * (4 * head_dim) + results_at);
        });
        if self.cache.is_none() {
            let result = Plane { operand: RESULT, width: self.heads * head_dim };
            result.write(b, row, first_head * head_dim, self.run * head_dim, results_at);
        }
        b.wait();
    }
}

/// In spread rows the two values of a pair are in the same lane of two slots.
fn turn<'b>(rope: &Rope, rows: Slots<'b>, angles: Slots<'b>) {
    let pairs = rope.rotary / 16;
    for pair in 0..pairs {
        let (first, second) = match rope.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + pairs),
        };
        let (x, y, cosine, sine) = (rows.at(first), rows.at(second), angles.at(first), angles.at(second));
        let turned = (x * cosine - y * sine, x * sine + y * cosine);
        x.set(turned.0);
        y.set(turned.1);
    }
}
