//! What happens to a head before attention: slicing, a norm, RoPE and storing. An item is a run of heads of one row.

mod fours;

use std::mem::offset_of;

use vttc_ir::{Rope, Slice};
use vttc_plan::mailbox::Row;

pub use self::fours::Fours;
use crate::builder::{Builder, IntoScalar, Scalar};
use crate::ops::common::cache::CacheLayout;
use crate::ops::common::limits;
use crate::ops::common::plane::{self, Plane};
use crate::ops::common::rotation::turn;
use crate::{Items, Kernel, Name, Operand, RESULT, Records, RowSet, Rows, X};

/// The vector that the norm multiplies by.
pub const NORM: Name = Name("norm");
/// A record for each position; see [`angles`].
pub const ANGLES: Name = Name("angles");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    op: vttc_ir::Heads,
    heads: usize,
    /// The heads of an item.
    run: usize,
    cache: Option<CacheLayout>,
    /// It has no x, but finds the heads in its result.
    pub is_in_place: bool,
}

/// A position's record of the table of angles: each pair's cosine and sine, where its two values are in a head.
pub fn angles(rope: &Rope, position: usize, divisors: Option<&[f32]>, record: &mut [f32]) {
    for (pair, (cosine, sine)) in rope.angles(position, divisors).into_iter().enumerate() {
        let (first, second) = rope.places(pair);
        (record[first], record[second]) = (cosine, sine);
    }
}

/// How many heads an item takes, at `most`. An item spends much of its time waiting for its reads. With many rows there are
/// enough items for all cores anyway, so each takes several heads and waits once.
pub(super) fn run_of(heads: usize, tokens: u32, most: usize) -> usize {
    let most = most.min(heads * tokens as usize / 32);
    (1..=most).rev().find(|run| tokens > 1 && heads.is_multiple_of(*run)).unwrap_or(1)
}

impl Heads {
    /// `width` is the result's, and `tokens` the most rows of a step. With a `cache`, the result is that cache.
    pub fn new(op: vttc_ir::Heads, width: usize, tokens: u32, cache: Option<CacheLayout>) -> Heads {
        let heads = width / op.head_dim;
        // Several heads are read as one piece of x, which is worth it only if they are at least half of that piece.
        let are_close =
            op.slice.is_none_or(|slice| [0, 1].map(|which| Slice::of_pairs(which, op.head_dim)).contains(&slice));
        let run = run_of(heads, tokens, if are_close { 1024 / op.head_dim } else { 1 });
        Heads { op, heads, run, cache, is_in_place: false }
    }

    /// Where the heads are in x.
    fn slice(&self) -> Slice {
        self.op.slice.unwrap_or(Slice { start: 0, length: self.op.head_dim, stride: self.op.head_dim })
    }

    fn x(&self) -> Plane {
        let Slice { length, stride, .. } = self.slice();
        Plane {
            operand: if self.is_in_place { RESULT } else { X },
            width: self.heads * self.op.head_dim / length * stride,
        }
    }

    /// Starts reading an item's heads. Returns how many of the values read come before the first head.
    pub(super) fn read_heads<'b>(
        &self,
        b: &'b Builder,
        [row, first_head]: [Scalar<'b>; 2],
        to: impl IntoScalar<'b>,
    ) -> usize {
        let (Slice { start, length, stride }, head_dim) = (self.slice(), self.op.head_dim);
        if self.run > 1 {
            self.x().read(b, row, first_head * stride, stride * self.run, to);
            return start;
        }
        let column = if length == head_dim {
            first_head * stride + start
        } else {
            let (range, head) = first_head.split(length / head_dim);
            range * stride + head * head_dim + start
        };
        let unit = 1 << (start | stride | head_dim).trailing_zeros();
        self.x().read_from_multiple(b, [row, column], unit, head_dim, to);
        0
    }
}

impl Kernel for Heads {
    fn name(&self) -> String {
        "heads".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let vttc_ir::Heads { head_dim, norm, rope, .. } = self.op;
        let result = match self.cache {
            Some(cache) => RESULT.written(cache.records()).looked_up(),
            None => RESULT.written(Records::plane(RowSet::All, self.heads * head_dim)),
        };
        let x = Records::plane(RowSet::All, self.x().width);
        let mut operands = match self.is_in_place {
            true => vec![Operand::step(), RESULT.updated(x)],
            false => vec![Operand::step(), result, X.read(x)],
        };
        operands.extend(norm.map(|_| NORM.read(Records::vector(head_dim))));
        operands.extend(rope.map(|rope| ANGLES.read(Records::new(4 * rope.rotary, Rows::Positions, 1)).looked_up()));
        operands.extend(self.cache.map(|_| CacheLayout::page_table()));
        operands
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.heads / self.run)
    }

    fn limits(&self) -> Result<(), String> {
        limits::wide_head_size(self.op.head_dim)?;
        limits::slice(self.slice())?;
        let Some(Rope { rotary, .. }) = self.op.rope else { return Ok(()) };
        limits::require(rotary.is_multiple_of(16), || format!("RoPE turns {rotary} values, not a multiple of 16"))
    }

    fn define(&self, b: &Builder) {
        let vttc_ir::Heads { head_dim, norm, rope, .. } = self.op;
        let (row, run) = b.item().split(self.heads / self.run);
        let (position, first_head) = (b.row_field(row, offset_of!(Row, position)), run * self.run);
        let stride = if self.run > 1 { self.slice().stride } else { head_dim };
        let [values, others, weights] = [(); 3].map(|()| b.cells(plane::cells_for(head_dim)));
        let [vector_at, angles_at] = [(); 2].map(|()| b.scratch(values.bytes()));
        let [values_at, results_at] = [stride, head_dim].map(|length| b.scratch(4 * length * self.run + 128));

        if norm.is_some() {
            Plane { operand: NORM, width: head_dim }.read(b, 0u32, 0u32, head_dim, vector_at);
        }
        if let Some(rope) = rope {
            b.read(ANGLES, position, 0u32, 4 * rope.rotary, angles_at);
        }
        b.await_inputs();
        let skipped = self.read_heads(b, [row, first_head], values_at);
        b.wait();

        if norm.is_some() {
            plane::fetch_values(weights, vector_at, head_dim);
        }
        let (rows, angles) = (b.cells(head_dim / 8), b.cells(rope.map_or(0, |rope| rope.rotary / 8)));
        if let Some(rope) = rope {
            plane::fetch_values(others, angles_at, rope.rotary);
            plane::spread_rows(others, angles);
        }
        b.each(self.run, |index| {
            plane::fetch_values(values, index * (4 * stride) + (values_at as usize + 4 * skipped), head_dim);
            if let Some(epsilon) = norm {
                let factor = plane::norm_factor(plane::sum_of_squares(values), head_dim, epsilon);
                values.iter().zip(weights.iter()).for_each(|(value, weight)| value.set(value * factor * weight));
            }
            if rope.is_some() || self.cache.is_some() {
                plane::spread_rows(values, rows);
            }
            rope.inspect(|rope| turn(b, rope, rows, angles));
            if let Some(cache) = self.cache {
                let (pieces, cells) = (head_dim / cache.head_dim, cache.head_dim / 8);
                return (0..pieces).for_each(|piece| {
                    let record = cache.locate(b, row, [(first_head + index) * pieces + piece, position]);
                    let staged = index * cache.staging_bytes() + b.scratch(self.run * cache.staging_bytes());
                    cache.store(b, rows.part(piece * cells, cells), RESULT, [record, position, staged]);
                });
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
