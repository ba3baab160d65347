//! Adds up a lone row's partials, block by block as an item of many rows does.

use vttc_plan::integer_attention::{BLOCK, NO_BASE, Output, rebase, share, shrink, sink_weight};

use super::{Attend, PARTIALS, position_of};
use crate::builder::{Builder, IntoScalar};
use crate::ops::common::plane::{self, Plane};
use crate::{Items, Kernel, Operand, RESULT, Records, RowSet};

/// For the partials that are read at once.
const SCRATCH_BYTES: usize = 40 << 10;
const FOUR: usize = Output::RECORD_BLOCKS;

/// An item is a query head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Merge(pub Attend);

impl Kernel for Merge {
    fn name(&self) -> String {
        "merge blocks".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let result = RESULT.written(Records::plane(RowSet::All, self.0.width()));
        [Operand::step(), result, PARTIALS.read(self.0.partials())].into_iter().chain(self.0.sinks()).collect()
    }

    fn items(&self) -> Items {
        Items::per_step(self.0.op.heads)
    }

    fn define(&self, mut b: &Builder) {
        let (attend, head, row) = (self.0, b.item(), 0u32.scalar(b));
        let (head_dim, bytes) = (attend.op.head_dim, attend.partial_bytes());
        let (count, most) = (plane::cells_for(head_dim), SCRATCH_BYTES / bytes);
        let (sums, state, partials) = (b.cells(count), b.cells(2), b.cells(2 + FOUR * count));
        let [olds, news, bases, totals] = [(); 4].map(|()| b.cells(FOUR));
        let (base, total) = (state.at(0), state.at(1));
        let (at, sinks) = (b.scratch(most * bytes), attend.read_sinks(b));
        let position = position_of(b, row);
        let left = b.variable(position / BLOCK + 1u32 - attend.first_block(b, position));
        let record = b.variable(head * attend.partial_records());
        sums.fill(0.0);
        total.set(0.0);
        base.set(NO_BASE);

        b.await_inputs();
        b.repeat(|| {
            let records = left.div_ceil(FOUR).min(most);
            b.each(records, |index| b.read(PARTIALS, record + index, 0u32, bytes, index * bytes + at));
            b.wait();
            b.each(records, |index| {
                partials.fetch(index * bytes + at);
                // The four blocks' factors are worked out together, each in its row. Absent blocks come last.
                let (lifts, mut chain) = (partials.at(0), [base; FOUR]);
                for (block, lift) in (1..FOUR).zip(lifts.spread()) {
                    chain[block] = rebase(&mut b, chain[block - 1], lift)[1];
                }
                let before = b.stack(chain);
                let moved = rebase(&mut b, before, lifts);
                let (old, new) = (shrink(&mut b, before, moved), share(&mut b, lifts, moved[1]));
                for (cells, by_row) in [(olds, old), (news, new), (bases, moved[1]), (totals, partials.at(1) * new)] {
                    cells.iter().zip(by_row.spread()).for_each(|(cell, row)| cell.set(row));
                }
                for block in 0..FOUR {
                    b.when(block.scalar(b).less(left), || {
                        let (old, new, more) =
                            (olds.at(block), news.at(block), partials.part(2 + block * count, count));
                        base.set(bases.at(block));
                        total.set(total.mul_add(old, totals.at(block)));
                        sums.iter().zip(more.iter()).for_each(|(sum, more)| sum.set(more.mul_add(new, sum * old)));
                    });
                }
                left.set(left - FOUR);
            });
            record.increase(records);
            0u32.scalar(b).less(left)
        });
        let mut whole = total.row_sum();
        if let Some(sinks) = sinks {
            let sink = b.splat(b.load(head * 4u32 + sinks));
            whole = whole + sink_weight(&mut b, sink, base);
        }
        let inverse = whole.reciprocal();
        sums.iter().for_each(|sum| sum.set(sum.mul_add(inverse, 0.0)));
        sums.flush(at);
        Plane { operand: RESULT, width: attend.width() }.write(b, row, head * head_dim, head_dim, at);
        b.wait();
    }
}
