//! A row's tokens from the largest value down, the lower token first among equals, without ever sorting them.
//!
//! The ranking has a *cut*: a value and a token. Ahead of it are the larger values, and the equal ones of lower tokens.

use vttc_plan::mailbox::needs;

use super::{
    ABSENT, BLOCK, Bridge, LOGITS, SCORES, Sampler, TABLES, Table, Wishes, blank_from, indexed, largest, total,
};
use crate::builder::{Builder, Cells, IntoScalar, Scalar, Vector};
use crate::ops::common::plane;

/// The blocks that are read at a time.
const BATCH: usize = 8;
/// More than any token, and all ones below that.
pub const ALL_TOKENS: u32 = (1 << TOKEN_BITS) - 1;
const TOKEN_BITS: u32 = 21;
/// Up to about this rank, walking is quicker than bisecting a large vocabulary.
const LONGEST_WALK: u32 = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum By {
    Logit,
    Score,
}

pub struct Ranking<'b> {
    pub b: &'b Builder,
    pub sampler: &'b Sampler,
    pub wishes: Wishes<'b>,
    pub bridge: Bridge<'b>,
    /// Room for one table, and for one block.
    pub table: Cells<'b>,
    pub block: Cells<'b>,
    /// In scratch memory: each block's largest value, a list of blocks, and a batch of blocks.
    pub maxima: u32,
    list: u32,
    batch: u32,
    cut_value: Scalar<'b>,
    cut_token: Scalar<'b>,
}

/// A float's bits as an integer of the same order. It is its own inverse.
pub fn ordered(bits: Scalar<'_>) -> Scalar<'_> {
    bits ^ ((bits >> 31u32) * 0x7FFF_FFFFu32)
}

impl<'b> Ranking<'b> {
    pub fn new(sampler: &'b Sampler, wishes: Wishes<'b>, bridge: Bridge<'b>) -> Ranking<'b> {
        let b = wishes.b;
        Ranking {
            b,
            sampler,
            wishes,
            bridge,
            table: b.cells(plane::cells_for(sampler.blocks())),
            block: b.cells(BLOCK / 32),
            maxima: b.scratch(sampler.table_bytes()),
            list: b.scratch(4 * sampler.blocks()),
            batch: b.scratch(4 * BLOCK * BATCH),
            cut_value: b.variable(0u32),
            cut_token: b.variable(0u32),
        }
    }

    pub fn cut_at(&self, value: impl IntoScalar<'b>, token: impl IntoScalar<'b>) {
        self.cut_value.set(value);
        self.cut_token.set(token);
    }

    /// The token just ahead of the cut, after [`Ranking::advance`].
    pub fn last_token(&self) -> Scalar<'b> {
        self.cut_token - 1u32
    }

    /// Reads a table, with `padding` for the blocks that do not exist.
    pub fn read_table(&self, table: Table, to: u32, padding: f32) {
        let (b, bytes, used) = (self.b, self.sampler.table_bytes(), 4 * self.sampler.blocks());
        b.read(TABLES, b.item(), table as usize * bytes, used, to);
        b.wait();
        b.each((bytes - used) / 4, |index| b.store(index * 4u32 + (to + used as u32), padding.to_bits()));
    }

    pub fn read_maxima(&self, by: By) {
        self.read_table(if by == By::Logit { Table::LargestLogit } else { Table::LargestScore }, self.maxima, ABSENT);
    }

    /// Puts the cut ahead of all tokens.
    pub fn start(&self, by: By) {
        self.read_maxima(by);
        self.cut_at(i32::MAX, 0u32);
    }

    fn start_reading(&self, by: By, block: Scalar<'b>, to: Scalar<'b>) {
        let b = self.b;
        let record = b.item() * self.sampler.blocks() + block;
        let scored = if by == By::Score { self.wishes.needs(needs::SCORES) } else { 0u32.scalar(b) };
        b.when(scored.equals(0u32), || b.read(LOGITS, record, 0u32, 4 * BLOCK, to));
        b.when(scored.differs(0u32), || b.read(SCORES, record, 0u32, 4 * BLOCK, to));
    }

    fn fetch_block(&self, block: Scalar<'b>, from: Scalar<'b>) {
        self.block.fetch(from);
        let (whole, rest) = (self.sampler.vocabulary / BLOCK, self.sampler.vocabulary % BLOCK);
        if rest > 0 {
            self.b.when(block.equals(whole), || blank_from(self.b, self.block, rest));
        }
    }

    fn read_block(&self, by: By, block: Scalar<'b>) {
        self.start_reading(by, block, self.batch.scalar(self.b));
        self.b.wait();
    }

    /// Puts a block's values in its cells.
    pub fn open_block(&self, by: By, block: Scalar<'b>) {
        self.read_block(by, block);
        self.fetch_block(block, self.batch.scalar(self.b));
    }

    /// The value of a token of the block that was opened last.
    pub fn value(&self, token: Scalar<'b>) -> Scalar<'b> {
        self.b.load(token % BLOCK * 4u32 + self.batch)
    }

    pub fn logit(&self, token: Scalar<'b>) -> Scalar<'b> {
        self.read_block(By::Logit, token / BLOCK);
        self.value(token)
    }

    /// Each cell of the open block, with a mask of the lanes that are ahead of the cut.
    pub fn ahead(&self, block: Scalar<'b>) -> impl Iterator<Item = (Vector<'b>, Vector<'b>)> + use<'b> {
        let (cut, place) = (self.b.splat(self.cut_value), self.b.splat(self.cut_token - block * BLOCK));
        indexed(self.b, self.block)
            .map(move |(index, value)| (!cut.greater(value) & place.greater(index) | value.greater(cut), value))
    }

    /// The largest of some values, and the first place that has it.
    fn leader(&self, values: Cells<'b>) -> (Scalar<'b>, Scalar<'b>) {
        let best = largest(values.iter());
        let marks = indexed(self.b, values).map(|(index, value)| !best.greater(value) & (index ^ ALL_TOKENS));
        let [best, mark] = self.bridge.pair([best, largest(marks)]);
        (best, mark ^ ALL_TOKENS)
    }

    /// Moves the cut past the next token, and returns its value and that token. The maxima then leave it out.
    pub fn advance(&self, by: By) -> (Scalar<'b>, Scalar<'b>) {
        let b = self.b;
        let drop_those_ahead = |block| {
            self.ahead(block).for_each(|(ahead, value)| value.set((!ahead).select(value, ABSENT)));
        };
        self.table.fetch(self.maxima);
        let block = self.leader(self.table).1.min(self.sampler.blocks() - 1);
        self.open_block(by, block);
        drop_those_ahead(block);
        let (value, place) = self.leader(self.block);
        let token = block * BLOCK + place;
        self.cut_at(value, token + 1u32);
        drop_those_ahead(block);
        b.store(block * 4u32 + self.maxima, self.bridge.one(largest(self.block.iter())));
        (value, token)
    }

    /// Opens each block of scores that may have tokens ahead of the cut.
    pub fn each_block_ahead(&self, body: impl FnOnce(Scalar<'b>)) {
        let b = self.b;
        // A mask may leave fewer tokens than the cut is behind.
        let (end, least) =
            (b.variable(self.list), ordered(self.cut_value).max(ordered(ABSENT.to_bits().scalar(b)) + 1u32));
        b.each(self.sampler.blocks(), |block| {
            b.when(ordered(b.load(block * 4u32 + self.maxima)).at_least(least), || {
                b.store(end, block);
                end.increase(4u32);
            });
        });
        let next = b.variable(self.list);
        b.repeat(|| {
            let count = ((end - next) / 4u32).min(BATCH);
            let place = |index: Scalar<'b>| (b.load(index * 4u32 + next), index * (4 * BLOCK) + self.batch);
            b.each(count, |index| {
                let (block, to) = place(index);
                self.start_reading(By::Score, block, to);
            });
            b.wait();
            b.each(count, |index| {
                let (block, from) = place(index);
                self.fetch_block(block, from);
                body(block);
            });
            next.increase(4 * BATCH);
            next.less(end)
        });
    }

    /// Puts the cut behind the `count` largest scores, and leaves the maxima whole.
    pub fn cut_after(&self, count: Scalar<'b>) {
        let b = self.b;
        self.start(By::Score);
        b.when(count.less(LONGEST_WALK + 1), || {
            b.each(count, |_| _ = self.advance(By::Score));
            self.read_maxima(By::Score);
        });
        b.when(count.at_least(LONGEST_WALK + 1), || self.bisect(count));
    }

    /// Settles the cut bit by bit: the largest value that `count` scores reach, and then the token among its equals.
    fn bisect(&self, count: Scalar<'b>) {
        let (b, counts) = (self.b, self.b.cells(1).at(0));
        let excess = || {
            counts.set(0u32);
            self.each_block_ahead(|block| {
                counts.set(self.ahead(block).fold(counts, |counts, (ahead, _)| counts + (ahead & 1.0)));
            });
            // Whole numbers as floats compare as their bits do.
            let [found, wanted] = self.bridge.pair([total([counts].into_iter()), b.splat(count).to_float()]);
            found - wanted
        };
        let (key, bit, surplus) = (b.variable(i32::MIN), b.variable(i32::MIN), b.variable(0u32));
        b.repeat(|| {
            self.cut_at(ordered(key + bit), ALL_TOKENS);
            surplus.set(excess());
            b.when(surplus.at_least(0u32), || key.increase(bit));
            bit.set(bit >> 1u32);
            b.when(surplus.equals(0u32), || bit.set(0u32));
            bit.differs(0u32)
        });
        b.when(surplus.differs(0u32), || {
            self.cut_at(ordered(key), 0u32);
            bit.set(1u32 << (TOKEN_BITS - 1));
            b.repeat(|| {
                self.cut_token.increase(bit);
                b.when(excess().at_least(1u32), || self.cut_token.set(self.cut_token - bit));
                bit.set(bit >> 1u32);
                bit.differs(0u32)
            });
        });
    }
}
