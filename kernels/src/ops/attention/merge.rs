//! Joins the partials of each query head into its result.

use super::{Attend, PARTIALS, SINKS, Visible};
use crate::builder::Builder;
use crate::ops::common::plane::{self, Plane};
use crate::ops::heads::run_of;
use crate::{Items, Kernel, Operand, RESULT, Records, RowSet};

/// For the partials of an item.
const SCRATCH_BYTES: usize = 48 << 10;

/// An item is a run of query heads of one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Merge(pub Attend);

impl Merge {
    /// The heads of an item, whose partials must all fit its scratch memory.
    fn run(&self) -> usize {
        let Attend { op, tokens, .. } = self.0;
        run_of(op.heads, tokens as u32, SCRATCH_BYTES / (self.0.ways() * self.0.partial_bytes()))
    }
}

impl Kernel for Merge {
    fn name(&self) -> String {
        "merge".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let result = Records::plane(RowSet::All, self.0.op.heads * self.0.op.value_dim());
        let mut operands = vec![Operand::step(), RESULT.written(result), PARTIALS.read(self.0.partials())];
        operands.extend(self.0.op.options.sinks.then(|| SINKS.read(Records::vector(self.0.op.heads))));
        operands
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.0.op.heads / self.run())
    }

    fn define(&self, b: &Builder) {
        let (attend, run) = (&self.0, self.run());
        let (heads, head_dim) = (attend.op.heads, attend.op.value_dim());
        let (row, place) = b.item().split(heads / run);
        let Visible { first_block, end_block, .. } = attend.visible(b, row);
        // A way that has none of the row's blocks has written no partial.
        let ways = (end_block - first_block).min(attend.ways());
        let (count, head_bytes) = (plane::cells_for(head_dim), attend.ways() * attend.partial_bytes());
        let (merged, partial) = (b.cells(2 + count), b.cells(2 + count));
        let (partials_at, results_at) = (b.scratch(run * head_bytes), b.scratch(4 * run * head_dim + 128));

        let sinks_at = attend.op.options.sinks.then(|| {
            let (length, at) = (heads.next_multiple_of(16), b.scratch(4 * heads));
            Plane { operand: SINKS, width: heads }.read(b, 0u32, 0u32, length, at);
            at
        });
        b.await_inputs();
        b.each(run, |head| {
            let (first, to) = ((b.item() * run + head) * attend.ways(), head * head_bytes + partials_at);
            b.each(ways, |way| {
                b.read(PARTIALS, first + way, 0u32, attend.partial_bytes(), way * attend.partial_bytes() + to)
            });
        });
        b.wait();
        b.each(run, |head| {
            let at = head * head_bytes + partials_at;
            merged.fetch(at);
            b.each(ways - 1u32, |way| {
                partial.fetch((way + 1u32) * attend.partial_bytes() + at);
                // Both sides were weighted against their own largest score. Bring them to the larger of the two.
                let largest = merged.at(0).max(partial.at(0));
                let [old, new] = [merged, partial].map(|cells| (cells.at(0) - largest).exp());
                merged.at(0).set(largest);
                merged.iter().zip(partial.iter()).skip(1).for_each(|(sum, more)| sum.set(more.mul_add(new, sum * old)));
            });
            let inverse = match sinks_at {
                None => merged.at(1).reciprocal(),
                Some(sinks_at) => {
                    let sink = b.splat(b.load((place * run + head) * 4u32 + sinks_at));
                    let largest = merged.at(0).max(sink);
                    let [old, new] = [merged.at(0), sink].map(|score| (score - largest).exp());
                    old * merged.at(1).mul_add(old, new).reciprocal()
                }
            };
            let values = merged.part(2, count);
            values.iter().for_each(|value| value.set(value * inverse));
            values.flush(head * (4 * head_dim) + results_at);
        });
        let result = Plane { operand: RESULT, width: heads * head_dim };
        result.write(b, row, place * (run * head_dim), run * head_dim, results_at);
        b.wait();
    }
}
