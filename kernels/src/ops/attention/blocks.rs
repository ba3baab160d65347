//! An item of [`Attend`]: finds its queries, and takes them through the blocks of its way.

use std::mem::offset_of;

use vttc_ir::Attention;
use vttc_plan::mailbox::Row;

use super::softmax::{Head, Shared};
use super::{Attend, KEYS, PARTIALS, QUERIES, VALUES, Visible};
use crate::builder::{Builder, IntoScalar, Scalar};
use crate::ops::common::cache::Block;
use crate::ops::common::packed::Packed;
use crate::ops::common::plane::{self, Plane};
use crate::{Name, RowSet};

/// Queries that read the same blocks.
#[derive(Clone, Copy)]
struct Queries<'b> {
    kv_head: Scalar<'b>,
    way: Scalar<'b>,
    first: Scalar<'b>,
    /// The one after the last.
    after: Scalar<'b>,
}

impl Attend {
    fn row_of<'b>(&self, b: &'b Builder, query: Scalar<'b>) -> Scalar<'b> {
        if self.tokens == 1 { 0u32.scalar(b) } else { query / self.group() }
    }

    pub(super) fn one_item(&self, b: &Builder) {
        let (rest, kv_head) = b.item().split(self.op.kv_heads);
        let group = self.group();
        if self.tokens == 1 {
            b.await_inputs();
            let [first, after] = [0, group].map(|query| query.scalar(b));
            return self.one_way(b, Queries { kv_head, way: rest, first, after });
        }
        // Cut this step's queries into equal runs. A step with few rows has fewer runs, and leaves its last items idle.
        let queries = b.row_count(RowSet::All) * group;
        let length = queries.div_ceil(self.most_runs()).max(group);
        // A short context has blocks only in the first ways. Their items come first, so that they get different cores.
        let (way, run) = rest.split(queries.div_ceil(length));
        let first = b.variable(run * length);
        let end = (first + length).min(queries);
        b.await_inputs();
        b.when(way.less(self.ways()), || {
            b.repeat(|| {
                let after = self.sharing_blocks(b, first, end);
                self.one_way(b, Queries { kv_head, way, first, after });
                first.set(after);
                first.less(end)
            })
        });
    }

    /// Returns the end of the queries, from `first` on, that can share their blocks. Those are the rows of one sequence,
    /// which follow one another in a step. With a window each row starts at a block of its own, and shares with none.
    fn sharing_blocks<'b>(&self, b: &'b Builder, first: Scalar<'b>, end: Scalar<'b>) -> Scalar<'b> {
        let rows = b.variable(self.row_of(b, first) + 1u32);
        if self.op.options.window.is_none() {
            let slot = |row: Scalar<'b>| b.row_field(row, offset_of!(Row, slot));
            let (own, row) = (slot(rows - 1u32), b.variable(rows));
            b.each(self.row_of(b, end - 1u32) + 1u32 - rows, |_| {
                b.when(slot(row).equals(own), || rows.increase(1u32));
                row.increase(1u32);
            });
        }
        (rows * self.group()).min(end)
    }

    fn one_way<'b>(&self, b: &'b Builder, queries: Queries<'b>) {
        // The last row sees every block that the others do.
        let last_row = self.row_of(b, queries.after - 1u32);
        let Visible { first_block, end_block, .. } = self.visible(b, last_row);
        let block = b.variable(first_block + queries.way);
        b.when(block.less(end_block), || self.blocks(b, queries, last_row, block, end_block));
    }

    /// `block` is a variable that starts at the way's first block, and `end` is past its last.
    fn blocks<'b>(
        &self,
        b: &'b Builder,
        queries: Queries<'b>,
        last_row: Scalar<'b>,
        block: Scalar<'b>,
        end: Scalar<'b>,
    ) {
        let (Attention { heads, head_dim, .. }, Queries { kv_head, way, first, after }) = (self.op, queries);
        let (group, head) = (self.group(), Head::new(b, self));
        let record_bytes = self.cache.record_bytes();
        let (heads_at, buffers) = (b.scratch(self.longest_run() * head.all.bytes()), b.scratch(4 * record_bytes));
        // Calls `body` for each query whose row sees the block, with the address of the query's record.
        let each_query = |body: &dyn Fn(Scalar<'b>, Scalar<'b>)| {
            b.each(after - first, |index| {
                let run = || body(first + index, index * head.all.bytes() + heads_at);
                if self.tokens == 1 {
                    run()
                } else {
                    b.when(block.less(self.visible(b, self.row_of(b, first + index)).end_block), run)
                }
            })
        };
        // A query's row, and its head among those of the row.
        let place = |query: Scalar<'b>| {
            let row = self.row_of(b, query);
            (row, kv_head * group + query - row * group)
        };
        let start_reading = |operands: &[Name], block: Scalar<'b>, to: Scalar<'b>| {
            let record = self.cache.locate(b, last_row, [kv_head, block * self.cache.block()]);
            for &operand in operands {
                b.read(operand, record, 0u32, record_bytes, to + record_bytes * usize::from(operand == VALUES));
            }
        };
        // There are two buffers, each for a block's keys and values. One is read into while the other is used.
        let buffer = b.variable(buffers);
        let other = || b.variable(2 * buffers + 2 * record_bytes as u32) - buffer;
        let read_next =
            || b.when((block + self.ways()).less(end), || start_reading(&[KEYS, VALUES], block + self.ways(), other()));

        start_reading(&[KEYS], block, buffer);
        each_query(&|query, at| {
            let (row, head) = place(query);
            Plane { operand: QUERIES, width: heads * head_dim }.read(b, row, head * head_dim, head_dim, at);
        });
        let (quads, partial_length) = (self.cache.block() / 4, 2 + plane::cells_for(head_dim));
        let (masks, taken) = (b.cells(quads), b.variable(0u32));
        let shared = Shared {
            b,
            cached: Block::new(b, self.cache),
            packed: Packed::new(b, quads),
            work: b.cells(partial_length.max(head_dim / 8)),
            taken,
        };

        b.repeat(|| {
            // Only the first block's keys have been asked for, so that scoring can start while its values arrive.
            b.wait();
            b.when(taken.equals(0u32), || start_reading(&[VALUES], block, buffer));
            b.when(taken.differs(0u32), read_next);
            let (is_there, lane_row) = (self.presence(b, last_row, block), b.word_index() >> 4);
            masks.iter().zip(0u32..).for_each(|(mask, quad)| mask.set(is_there(lane_row.int_add(4 * quad))));
            shared.cached.fetch(b, buffer, masks);
            each_query(&|query, at| self.score(&shared, head, at, self.row_of(b, query), block));
            b.when(taken.equals(0u32), || {
                b.wait();
                read_next();
            });
            shared.cached.fetch(b, buffer + record_bytes, masks);
            each_query(&|query, at| {
                self.weigh(&shared, head, at);
                let (row, index) = place(query);
                // After a query's last block, its record becomes its partial.
                let goes_on = (block + self.ways()).less(self.visible(b, row).end_block);
                b.when(goes_on, || head.flush_sums(at));
                b.when(goes_on.opposite(), || {
                    let partial = shared.work.part(0, partial_length);
                    self.join_rows(b, head, partial);
                    partial.flush(at);
                    b.write(PARTIALS, (row * heads + index) * self.ways() + way, 0u32, partial.bytes(), at);
                });
            });
            block.increase(self.ways());
            buffer.set(other());
            taken.increase(1u32);
            block.less(end)
        });
        b.wait();
    }
}
