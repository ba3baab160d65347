//! What happens to a head before attention: splitting, a norm, RoPE and storing. An item is one head of one row.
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
    pub cache: Option<CacheLayout>,
}

/// A position's record of the table of angles: each pair's cosine and sine, where its two values are in a head.
pub fn angles(rope: &Rope, position: usize, divisors: Option<&[f32]>, record: &mut [f32]) {
    for (pair, (cosine, sine)) in rope.angles(position, divisors).into_iter().enumerate() {
        let (first, second) = rope.places(pair);
        (record[first], record[second]) = (cosine, sine);
    }
}

impl Heads {
    pub(crate) fn record(&self, b: &Builder) {
        let vttc_ir::Heads { head_dim, split, norm, rope, .. } = self.op;
        let mut operands = X + 1..;
        let [vector, table, pages] =
            [norm.is_some(), rope.is_some(), true].map(|used| if used { operands.next() } else { None });
        let (row, head) = b.item().split(self.heads);
        let position = b.row_field(row, offset_of!(Row, position));
        let (values, others) = (b.slots(plane::slots_for(head_dim)), b.slots(plane::slots_for(head_dim)));
        let [values_at, vector_at, angles_at] = [(); 3].map(|()| b.scratch(values.bytes()));

        if let Some(operand) = vector {
            Plane { operand, width: head_dim }.read(b, 0u32, 0u32, head_dim, vector_at);
        }
        if let Some((operand, rope)) = table.zip(rope) {
            b.read(operand, position, 0u32, 4 * rope.rotary, angles_at);
        }
        b.await_inputs();
        let stride = head_dim * if split.is_some() { 2 } else { 1 };
        let start = head * stride + if split == Some(Part::Second) { head_dim } else { 0 };
        Plane { operand: X, width: self.heads * stride }.read(b, row, start, head_dim, values_at);
        b.wait();

        plane::fetch_values(values, values_at, head_dim);
        if let Some(epsilon) = norm {
            plane::fetch_values(others, vector_at, head_dim);
            let factor = plane::norm_factor(plane::sum_of_squares(values), head_dim, epsilon);
            values.iter().zip(others.iter()).for_each(|(value, weight)| value.set(value * factor * weight));
        }
        let rows = b.slots(head_dim / 8);
        if rope.is_some() || self.cache.is_some() {
            plane::spread_rows(values, rows);
        }
        if let Some(rope) = rope {
            let angles = b.slots(rope.rotary / 8);
            plane::fetch_values(others, angles_at, rope.rotary);
            plane::spread_rows(others, angles);
            turn(&rope, rows, angles);
        }

        if let Some((cache, pages)) = self.cache.zip(pages) {
            let slot = b.row_field(row, offset_of!(Row, slot));
            cache.store(b, rows, RESULT, cache.locate(b, pages, [slot, head, position]), position);
        } else {
            for run in (0..head_dim.div_ceil(64)).filter(|_| rope.is_some()) {
                let stacked = plane::stack_rows(b, rows, std::array::from_fn(|row| 4 * run + row));
                (0..2).for_each(|parity| values.at(2 * run + parity).set(stacked[parity]));
            }
            values.flush(values_at);
            Plane { operand: RESULT, width: self.heads * head_dim }.write(b, row, head * head_dim, head_dim, values_at);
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
