//! Attention over the paged KV cache, in two kernels.
//!
//! The cache holds positions in blocks of 16 or 32. So that many cores can work on one KV head, its blocks are split
//! into a fixed number of *ways*: with w ways, way n has blocks n, n + w, n + 2w and so on.
//!
//! [`Attend`] computes a softmax over the blocks of one way, and writes it out as a *partial*: the largest score, the
//! total weight, and the weighted sum of the values. [`Merge`] joins the partials of each query head, in the order of
//! the ways. The order of every sum is thus fixed, and which core does what changes no bit.
//!
//! A *query* is one query head of one row. Those of a KV head are numbered row by row, and an item of [`Attend`] takes a
//! run of them, so that the rows of a prompt share the work of reading a block.

use std::mem::offset_of;

use vttc_ir::{Attention, CacheType};
use vttc_plan::Target;
use vttc_plan::lane::{self, Shortcut};
use vttc_plan::mailbox::Row;

use super::heads::run_of;
use crate::builder::{Builder, IntoScalar, Scalar, Slots, Vector};
use crate::ops::common::cache::{Block, CacheLayout};
use crate::ops::common::limits;
use crate::ops::common::packed::Packed;
use crate::ops::common::plane::{self, Plane};
use crate::{Cost, Items, Kernel, Name, Operand, RESULT, Records, RowSet, Rows, Timing};

pub const QUERIES: Name = Name("queries");
pub const KEYS: Name = Name("keys");
pub const VALUES: Name = Name("values");
pub const PARTIALS: Name = Name("partials");

const ABSENT: f32 = lane::Attend::ABSENT;
/// More ways cost more in merging than they save.
const MAX_WAYS: usize = 32;
/// What an item may keep of its queries or partials.
const SCRATCH_BYTES: usize = 40 << 10;

/// An item is one way of one KV head, for a run of queries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attend {
    pub op: Attention,
    pub cache: CacheLayout,
    /// The most rows of a step.
    pub tokens: usize,
}

/// An item is a run of query heads of one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Merge(pub Attend);

impl Kernel for Attend {
    fn name(&self) -> String {
        "attend".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![
            Operand::step(),
            PARTIALS.written(self.partials()),
            QUERIES.read(Records::plane(RowSet::All, self.op.heads * self.op.head_dim)),
            KEYS.read(self.cache.records()).looked_up(),
            VALUES.read(self.cache.records()).looked_up(),
            CacheLayout::page_table(),
        ]
    }

    fn items(&self) -> Items {
        Items::per_step(self.op.kv_heads * self.ways() * self.most_runs())
    }

    fn limits(&self) -> Result<(), String> {
        limits::head_size(self.op.head_dim)?;
        limits::at_most(self.group(), "query heads for each KV head", lane::Attend::MAX_GROUP)
    }

    /// A short context fills only the first way. The cache is converted once, and the rest runs for each query head.
    fn cost(&self, timing: Timing) -> Cost {
        let item_clocks = timing.one_pass() * (0.3 + 0.7 * self.group() as f64) + timing.dram_wait;
        Cost { item_clocks, busy_items: Some(self.op.kv_heads as u32) }
    }

    fn record(&self, b: &Builder) {
        self.offer_shortcut(b);
        self.one_item(b);
    }
}

/// One query head's slots, in the order of its record in scratch memory. Each row of a vector has a softmax of its own,
/// over every fourth position.
#[derive(Clone, Copy)]
struct Head<'b> {
    all: Slots<'b>,
    query: Slots<'b>,
    /// The largest score, the total weight, and what the last block shrank the earlier weights by.
    state: Slots<'b>,
    weights: Slots<'b>,
    sums: Slots<'b>,
}

impl<'b> Head<'b> {
    /// The slots from the start of one part to the end of another, and their distance into the record.
    fn parts(self, first: Slots<'b>, last: Slots<'b>) -> (Slots<'b>, usize) {
        let start = |slots: Slots| usize::from(slots.row() - self.all.row()) / 2;
        (self.all.part(start(first), start(last) + last.iter().count() - start(first)), 128 * start(first))
    }

    fn fetch(self, first: Slots<'b>, last: Slots<'b>, at: Scalar<'b>) {
        let (slots, offset) = self.parts(first, last);
        slots.fetch(at + offset);
    }

    fn flush(self, first: Slots<'b>, last: Slots<'b>, at: Scalar<'b>) {
        let (slots, offset) = self.parts(first, last);
        slots.flush(at + offset);
    }
}

/// What the queries of an item share while they take a block.
struct Shared<'b> {
    b: &'b Builder,
    cached: Block<'b>,
    packed: Packed<'b>,
    /// For a query's spread rows, and for a partial.
    work: Slots<'b>,
    /// How many blocks the way has taken before this one.
    taken: Scalar<'b>,
}

impl Attend {
    /// Depends on the op's shape alone, since it fixes the order of the sums.
    fn ways(&self) -> usize {
        (Target::CORES as usize / self.op.kv_heads).clamp(1, MAX_WAYS)
    }

    /// A partial is its largest score and total weight in alternate words of 64, then its weighted values.
    fn partial_bytes(&self) -> usize {
        256 + 128 * plane::slots_for(self.op.head_dim)
    }

    /// The first position that a row sees and the one after its last, and the same in blocks.
    fn visible<'b>(&self, b: &'b Builder, row: Scalar<'b>) -> ([Scalar<'b>; 2], [Scalar<'b>; 2]) {
        let end = b.row_field(row, offset_of!(Row, position)) + 1u32;
        let start = self.op.options.window.map_or(0u32.scalar(b), |window| (end - window.min(1 << 30)).max(0u32));
        let block = self.cache.block();
        ([start, end], [start / block, (end + (block - 1)) / block])
    }

    fn group(&self) -> usize {
        self.op.heads / self.op.kv_heads
    }

    /// The lengths of a [`Head`]'s query, state, weights and sums.
    fn head_slots(&self) -> [usize; 4] {
        [plane::slots_for(self.op.head_dim), 4, self.cache.block() / 4, self.op.head_dim / 8]
    }

    /// The most queries of an item: enough that one way's runs are about one for each core.
    fn longest_run(&self) -> usize {
        let room = SCRATCH_BYTES / (128 * self.head_slots().iter().sum::<usize>());
        (self.tokens * self.group()).div_ceil(self.ways()).min(room).max(self.group())
    }

    fn most_runs(&self) -> usize {
        (self.tokens * self.group()).div_ceil(self.longest_run())
    }

    fn partials(&self) -> Records {
        Records::new(self.partial_bytes(), Rows::Of(RowSet::All), self.op.heads * self.ways())
    }

    fn row_of<'b>(&self, b: &'b Builder, query: Scalar<'b>) -> Scalar<'b> {
        if self.tokens == 1 { 0u32.scalar(b) } else { query / self.group() }
    }

    fn query_factor(&self) -> f32 {
        self.op.options.scale * self.cache.factor()
    }

    fn offer_shortcut(&self, b: &Builder) {
        if self.cache.stored == CacheType::F16 && self.op.options.window.is_none() {
            b.offer(Shortcut::Attend(lane::Attend {
                kv_heads: self.op.kv_heads as u16,
                group: self.group() as u16,
                head_dim: self.op.head_dim as u16,
                block: self.cache.block() as u16,
                page: CacheLayout::PAGE as u16,
                pages: self.cache.pages as u32,
                ways: self.ways() as u16,
                query_factor: self.query_factor().to_bits(),
            }));
        }
    }

    fn one_item(&self, b: &Builder) {
        let (rest, kv_head) = b.item().split(self.op.kv_heads);
        let group = self.group();
        if self.tokens == 1 {
            b.await_inputs();
            return self.one_way(b, [kv_head, rest], [0, group].map(|query| query.scalar(b)));
        }
        // Short contexts use only the first ways, so those come first and land on different cores.
        let queries = b.row_count(RowSet::All) * group;
        let length = ((queries + (self.most_runs() - 1)) / self.most_runs()).max(group);
        let (way, run) = rest.split((queries + length - 1u32) / length);
        let first = b.variable(run * length);
        let end = (first + length).min(queries);
        b.await_inputs();
        b.when(way.less(self.ways()), || {
            b.repeat(|| {
                let after = self.sharing_blocks(b, first, end);
                self.one_way(b, [kv_head, way], [first, after]);
                first.set(after);
                first.less(end)
            })
        });
    }

    /// The end of the queries from `first` on whose ways have the same blocks. A sequence's rows follow one another.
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

    fn one_way<'b>(&self, b: &'b Builder, [kv_head, way]: [Scalar<'b>; 2], [first, after]: [Scalar<'b>; 2]) {
        // The last row sees the most.
        let last_row = self.row_of(b, after - 1u32);
        let (_, [first_block, end]) = self.visible(b, last_row);
        let block = b.variable(first_block + way);
        b.when(block.less(end), || self.blocks(b, [kv_head, way, last_row], [first, after], [block, end]));
    }

    fn blocks<'b>(
        &self,
        b: &'b Builder,
        [kv_head, way, last_row]: [Scalar<'b>; 3],
        [first, after]: [Scalar<'b>; 2],
        [block, end]: [Scalar<'b>; 2],
    ) {
        let Attention { heads, head_dim, .. } = self.op;
        let (group, [natural, _, quads, vectors]) = (self.group(), self.head_slots());
        let all = b.slots(self.head_slots().iter().sum());
        let (query, state, weights) = (all.part(0, natural), all.part(natural, 4), all.part(natural + 4, quads));
        let head = Head { all, query, state, weights, sums: all.part(natural + 4 + quads, vectors) };
        let record_bytes = self.cache.record_bytes();
        let (heads_at, buffers) = (b.scratch(self.longest_run() * all.bytes()), b.scratch(4 * record_bytes));
        // The body gets each query whose row sees the block, and the address of its record.
        let each_query = |body: &dyn Fn(Scalar<'b>, Scalar<'b>)| {
            b.each(after - first, |index| {
                let run = || body(first + index, index * all.bytes() + heads_at);
                if self.tokens == 1 {
                    run()
                } else {
                    b.when(block.less(self.visible(b, self.row_of(b, first + index)).1[1]), run)
                }
            })
        };
        let place = |query: Scalar<'b>| {
            let row = self.row_of(b, query);
            (row, kv_head * group + query - row * group)
        };
        let start_reading = |operands: &[Name], block: Scalar<'b>, to: Scalar<'b>| {
            let slot = b.row_field(last_row, offset_of!(Row, slot));
            let record = self.cache.locate(b, [slot, kv_head, block * self.cache.block()]);
            for &operand in operands {
                b.read(operand, record, 0u32, record_bytes, to + record_bytes * usize::from(operand == VALUES));
            }
        };
        let buffer = b.variable(buffers);
        let other = || b.variable(2 * buffers + 2 * record_bytes as u32) - buffer;
        let read_next =
            || b.when((block + self.ways()).less(end), || start_reading(&[KEYS, VALUES], block + self.ways(), other()));

        start_reading(&[KEYS], block, buffer);
        each_query(&|query, at| {
            let (row, head) = place(query);
            Plane { operand: QUERIES, width: heads * head_dim }.read(b, row, head * head_dim, head_dim, at);
        });
        let (masks, taken) = (b.slots(quads), b.variable(0u32));
        let shared = Shared {
            b,
            cached: Block::new(b, self.cache),
            packed: Packed::new(b, quads),
            work: b.slots(vectors.max(2 + natural)),
            taken,
        };

        b.repeat(|| {
            // The first values arrive while the first keys are scored.
            b.wait();
            b.when(taken.equals(0u32), || start_reading(&[VALUES], block, buffer));
            b.when(taken.differs(0u32), read_next);
            let (is_there, lane_row) = (self.presence(b, last_row, block), b.word_index() >> 4);
            masks.iter().zip(0u32..).for_each(|(mask, quad)| mask.set(is_there(lane_row.int_add(4 * quad))));
            shared.cached.fetch(b, buffer, masks);
            each_query(&|query, at| self.score(&shared, head, at, [self.row_of(b, query), block]));
            b.when(taken.equals(0u32), || {
                b.wait();
                read_next();
            });
            shared.cached.fetch(b, buffer + record_bytes, masks);
            each_query(&|query, at| {
                self.weigh(&shared, head, at);
                let (row, index) = place(query);
                let goes_on = (block + self.ways()).less(self.visible(b, row).1[1]);
                b.when(goes_on, || head.flush(head.sums, head.sums, at));
                b.when(goes_on.opposite(), || {
                    let partial = shared.work.part(0, 2 + natural);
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

    /// Tells which of a block's positions a row sees.
    fn presence<'b>(&self, b: &'b Builder, row: Scalar<'b>, block: Scalar<'b>) -> impl Fn(Vector<'b>) -> Vector<'b> {
        let (([start, end], _), first) = (self.visible(b, row), block * self.cache.block());
        let (end, start) = (b.splat(end - first), self.op.options.window.map(|_| b.splat((start - first).max(0u32))));
        move |position| {
            start.map_or_else(|| end.greater(position), |start| !start.greater(position) & end.greater(position))
        }
    }

    /// Scores a block's keys, and turns the scores into weights.
    fn score<'b>(&self, shared: &Shared<'b>, head: Head<'b>, at: Scalar<'b>, [row, block]: [Scalar<'b>; 2]) {
        let Shared { b, cached: keys, packed, taken, .. } = shared;
        let [largest, total, shrink] = [0, 1, 2].map(|index| head.state.at(index));
        head.fetch(head.query, head.state, at);
        b.when(taken.equals(0u32), || {
            largest.set(ABSENT);
            total.set(0.0);
        });
        let query = shared.work.part(0, self.op.head_dim / 8);
        head.query.iter().for_each(|values| values.set(values * self.query_factor()));
        plane::spread_rows(head.query, query);
        for first in (0..self.cache.block() / 4).step_by(4) {
            let mut dots = [None; 4];
            for (index, query) in query.iter().enumerate() {
                (0..4).for_each(|quad| dots[quad] = keys.vector(first + quad, index).times_onto(query, dots[quad]));
            }
            (first..).zip(dots.into_iter().flatten()).for_each(|(quad, dot)| head.weights.at(quad).set(dot));
        }
        let sums = packed.row_sums(&|quad| head.weights.at(quad));
        let present =
            self.presence(b, row, block)(b.word_index() << 1 & (self.cache.block() as u32 - 4) | b.word_index() >> 4);
        let scores = (sums & present) + (!present & ABSENT);
        let new_largest = scores.row_max().max(largest);
        shrink.set(largest - new_largest);
        largest.set(new_largest);
        packed.unpack((scores - largest).exp() & present, head.weights);
        b.when(taken.differs(0u32), || {
            shrink.set(shrink.exp());
            total.set(total * shrink);
        });
        total.set(head.weights.iter().fold(total, |total, weight| total + weight));
        head.weights.iter().for_each(|weight| weight.set(weight * self.cache.factor()));
        head.flush(head.state, head.weights, at);
    }

    /// Adds a block's weighted values.
    fn weigh<'b>(&self, Shared { b, cached: values, taken, .. }: &Shared<'b>, head: Head<'b>, at: Scalar<'b>) {
        b.when(taken.equals(0u32), || {
            head.fetch(head.state, head.weights, at);
            head.sums.fill(0.0);
        });
        b.when(taken.differs(0u32), || {
            head.fetch(head.state, head.sums, at);
            head.sums.iter().for_each(|sum| sum.set(sum * head.state.at(2)));
        });
        for first in (0..self.op.head_dim / 8).step_by(4) {
            let mut sums: [Vector; 4] = std::array::from_fn(|index| head.sums.at(first + index));
            for (quad, weight) in head.weights.iter().enumerate() {
                (0..4).for_each(|index| sums[index] = values.vector(quad, first + index).mul_add(weight, sums[index]));
            }
            (0..4).for_each(|index| head.sums.at(first + index).set(sums[index]));
        }
    }

    /// Joins the four softmaxes of a vector's rows into a partial.
    fn join_rows<'b>(&self, b: &'b Builder, head: Head<'b>, partial: Slots<'b>) {
        let vectors = self.op.head_dim / 8;
        partial.at(0).set(head.state.at(0).column_max());
        let share = head.state.at(2);
        share.set((head.state.at(0) - partial.at(0)).exp());
        partial.at(1).set((head.state.at(1) * share).column_sum());
        for run in 0..self.op.head_dim.div_ceil(64) {
            let scaled = |index: usize| if index < vectors { head.sums.at(index) * share } else { b.constant(0.0) };
            let rows = [0, 1].map(|parity| std::array::from_fn(|row| scaled(8 * run + 2 * row + parity)));
            for (parity, [w, x, y, z]) in rows.map(|rows| b.transpose(rows)).into_iter().enumerate() {
                partial.at(2 + 2 * run + parity).set((w + x) + (y + z));
            }
        }
    }
}

impl Merge {
    /// The heads of an item, whose partials must all fit its scratch memory.
    fn run(&self) -> usize {
        let Attend { op, tokens, .. } = self.0;
        run_of(op.heads, tokens as u32, (48 << 10) / (self.0.ways() * self.0.partial_bytes()))
    }
}

impl Kernel for Merge {
    fn name(&self) -> String {
        "merge".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let result = Records::plane(RowSet::All, self.0.op.heads * self.0.op.head_dim);
        vec![Operand::step(), RESULT.written(result), PARTIALS.read(self.0.partials())]
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::All, self.0.op.heads / self.run())
    }

    fn record(&self, b: &Builder) {
        let (attend, run) = (&self.0, self.run());
        let Attention { heads, head_dim, .. } = attend.op;
        let (row, place) = b.item().split(heads / run);
        let (_, [first_block, end_block]) = attend.visible(b, row);
        let ways = (end_block - first_block).min(attend.ways());
        let (count, head_bytes) = (plane::slots_for(head_dim), attend.ways() * attend.partial_bytes());
        let (merged, partial) = (b.slots(2 + count), b.slots(2 + count));
        let (partials_at, results_at) = (b.scratch(run * head_bytes), b.scratch(4 * run * head_dim + 128));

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
                let largest = merged.at(0).max(partial.at(0));
                let [old, new] = [merged, partial].map(|slots| (slots.at(0) - largest).exp());
                merged.at(0).set(largest);
                merged.iter().zip(partial.iter()).skip(1).for_each(|(sum, more)| sum.set(more.mul_add(new, sum * old)));
            });
            let (values, inverse) = (merged.part(2, count), merged.at(1).reciprocal());
            values.iter().for_each(|value| value.set(value * inverse));
            values.flush(head * (4 * head_dim) + results_at);
        });
        let result = Plane { operand: RESULT, width: heads * head_dim };
        result.write(b, row, place * (run * head_dim), run * head_dim, results_at);
        b.wait();
    }
}
