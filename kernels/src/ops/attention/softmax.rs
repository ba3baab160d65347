//! One query's softmax, taken a block of positions at a time.
//!
//! It keeps the largest score so far, the total weight, and the weighted sum of the values. A weight is
//! `exp(score - largest)`, so when a block brings a larger score, the total and the sum so far are shrunk to match.
//!
//! A vector has four rows of eight lanes, and holds four positions, one in each row. Such four positions are a *quad*.
//! Each row of the vectors keeps a softmax of its own, over every fourth position, and the four are joined at the end.

use vttc_plan::lane;

use super::{Attend, Visible};
use crate::builder::{Builder, Cells, Scalar, Vector};
use crate::ops::common::cache::Block;
use crate::ops::common::packed::Packed;
use crate::ops::common::plane;

const ABSENT: f32 = lane::Attend::ABSENT;

/// What a query carries from block to block. Dst has room for one query, so each also has a record in scratch memory,
/// with these parts in this order.
#[derive(Clone, Copy)]
pub struct Head<'b> {
    pub all: Cells<'b>,
    query: Cells<'b>,
    /// The largest score, the total weight, and what the last block shrank the earlier weights by.
    state: Cells<'b>,
    /// Of the block's positions, a quad to a vector.
    pub weights: Cells<'b>,
    /// The weighted sum of the values.
    sums: Cells<'b>,
}

impl<'b> Head<'b> {
    /// The vectors of each part.
    pub fn lengths(attend: &Attend) -> [usize; 4] {
        [plane::cells_for(attend.op.head_dim), 4, attend.cache.block() / 4, attend.op.head_dim / 8]
    }

    pub fn new(b: &'b Builder, attend: &Attend) -> Head<'b> {
        let lengths = Head::lengths(attend);
        let all = b.cells(lengths.iter().sum());
        let [query, state, weights, sums] =
            std::array::from_fn(|part| all.part(lengths[..part].iter().sum(), lengths[part]));
        Head { all, query, state, weights, sums }
    }

    /// Keeps the sums for the next block.
    pub fn flush_sums(self, at: Scalar<'b>) {
        self.flush(self.sums, self.sums, at);
    }

    /// Keeps what [`Attend::weigh`] needs of the block's scores.
    pub fn flush_weights(self, at: Scalar<'b>) {
        self.flush(self.state, self.weights, at);
    }

    /// The parts from `first` to `last`, both included, and their offset in the record.
    fn parts(self, first: Cells<'b>, last: Cells<'b>) -> (Cells<'b>, usize) {
        let start = |cells: Cells| usize::from(cells.row() - self.all.row()) / 2;
        (self.all.part(start(first), start(last) + last.iter().count() - start(first)), 128 * start(first))
    }

    fn fetch(self, first: Cells<'b>, last: Cells<'b>, at: Scalar<'b>) {
        let (cells, offset) = self.parts(first, last);
        cells.fetch(at + offset);
    }

    fn flush(self, first: Cells<'b>, last: Cells<'b>, at: Scalar<'b>) {
        let (cells, offset) = self.parts(first, last);
        cells.flush(at + offset);
    }
}

/// What all queries of an item use while they take a block.
#[derive(Clone, Copy)]
pub struct Shared<'b> {
    pub b: &'b Builder,
    /// The block's keys, and later its values.
    pub cached: Block<'b>,
    pub packed: Packed<'b>,
    /// Holds the query while it is scored, and its partial at the end.
    pub work: Cells<'b>,
    /// How many blocks the way has taken before this one.
    pub taken: Scalar<'b>,
}

impl Attend {
    /// Returns a function from positions within a block to a mask of those that the row sees.
    pub(super) fn presence<'b>(
        &self,
        b: &'b Builder,
        row: Scalar<'b>,
        block: Scalar<'b>,
    ) -> impl Fn(Vector<'b>) -> Vector<'b> {
        let (Visible { start, end, .. }, first) = (self.visible(b, row), block * self.cache.block());
        let (end, start) = (b.splat(end - first), self.op.options.window.map(|_| b.splat((start - first).max(0u32))));
        move |position| {
            start.map_or_else(|| end.greater(position), |start| !start.greater(position) & end.greater(position))
        }
    }

    /// Scores a block's keys, and turns the scores into weights.
    pub(super) fn score<'b>(
        &self,
        shared: &Shared<'b>,
        head: Head<'b>,
        at: Scalar<'b>,
        row: Scalar<'b>,
        block: Scalar<'b>,
    ) {
        head.fetch(head.query, head.state, at);
        self.multiply(shared, head.query, head.weights, false);
        self.soften(shared, head, row, block);
        head.flush_weights(at);
    }

    /// Leaves each position's products with the query in its row of `dots`, or adds them to what is there.
    pub(super) fn multiply<'b>(&self, shared: &Shared<'b>, given: Cells<'b>, dots: Cells<'b>, adds: bool) {
        let query = shared.work.part(0, self.op.head_dim / 8);
        given.iter().for_each(|values| values.set(values * self.query_factor()));
        plane::spread_rows(given, query);
        for first in (0..self.cache.block() / 4).step_by(4) {
            let mut sums: [_; 4] = std::array::from_fn(|quad| adds.then(|| dots.at(first + quad)));
            for (index, query) in query.iter().enumerate() {
                for (quad, sum) in sums.iter_mut().enumerate() {
                    *sum = shared.cached.vector(first + quad, index).times_onto(query, *sum);
                }
            }
            (first..).zip(sums.into_iter().flatten()).for_each(|(quad, sum)| dots.at(quad).set(sum));
        }
    }

    /// Turns the products that are in the head's weights into weights.
    pub(super) fn soften<'b>(&self, shared: &Shared<'b>, head: Head<'b>, row: Scalar<'b>, block: Scalar<'b>) {
        let Shared { b, packed, taken, .. } = shared;
        let [largest, total, shrink] = [0, 1, 2].map(|index| head.state.at(index));
        b.when(taken.equals(0u32), || {
            largest.set(ABSENT);
            total.set(0.0);
        });
        // One lane for each position of the block lets one exponential serve them all.
        let sums = packed.row_sums(&|quad| head.weights.at(quad));
        let is_seen = self.presence(b, row, block);
        let present = is_seen(b.word_index() << 1 & (self.cache.block() as u32 - 4) | b.word_index() >> 4);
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
    }

    /// Adds a block's weighted values.
    pub(super) fn weigh<'b>(
        &self,
        Shared { b, cached: values, taken, .. }: &Shared<'b>,
        head: Head<'b>,
        at: Scalar<'b>,
    ) {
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
    pub(super) fn join_rows<'b>(&self, b: &'b Builder, head: Head<'b>, partial: Cells<'b>) {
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
