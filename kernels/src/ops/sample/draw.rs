//! Draws a token from the scores.
//!
//! Each filter keeps the start of the ranking. Top-k's end is found first, since top-p is a share of what it leaves.
//! Then a block is drawn by weight, and a token within it. If top-p or min-p would drop that token, they drop all
//! behind it too, so the cut moves there and the draw is repeated. Each round draws from a set that holds all tokens
//! to keep, and accepts just those, so the result has exactly their distribution.

use std::mem::offset_of;

use vttc_plan::mailbox::{Row, Sampling, needs};

use super::ranking::{ALL_TOKENS, By, Ranking, ordered};
use super::{BLOCK, Table, indexed, largest, total};
use crate::builder::{Cells, Scalar, Vector};

/// A round halves the weight that is left, on average. Only scores that are not numbers ever get this far.
const MAX_ROUNDS: u32 = 256;

/// What is known of a drawn token.
const KEPT: u32 = 0;
const IN_DOUBT: u32 = 1;
const DROPPED: u32 = 2;

struct Draw<'r, 'b> {
    ranking: &'r Ranking<'b>,
    /// The largest score, whose weight is 1.
    best: Vector<'b>,
    sharpness: Vector<'b>,
    /// In scratch memory: each block's weight ahead of the cut.
    weights: u32,
}

/// For a row that has scores of its own, or a temperature.
pub fn token<'b>(ranking: &Ranking<'b>) -> Scalar<'b> {
    let (b, wishes) = (ranking.b, ranking.wishes);
    // A greedy row keeps one token, and 0 stands for all.
    let count = b.variable(wishes.word(offset_of!(Sampling, top_k)));
    b.when(wishes.needs(needs::DRAW).equals(0u32), || count.set(1u32));
    b.when((count / ranking.sampler.vocabulary).differs(0u32), || count.set(0u32));
    b.when(count.differs(0u32), || ranking.cut_after(count));
    let token = b.variable(ranking.last_token());
    b.when(count.differs(1u32), || {
        let (cells, weights) = (b.cells(2), b.scratch(ranking.sampler.table_bytes()));
        let draw = Draw { ranking, best: cells.at(0), sharpness: cells.at(1), weights };
        draw.prepare(count);
        draw.until_kept(token);
    });
    token
}

/// The finaliser of MurmurHash3.
fn mix(word: Scalar<'_>) -> Scalar<'_> {
    let word = (word ^ (word >> 16u32)) * 0x85EB_CA6Bu32;
    let word = (word ^ (word >> 13u32)) * 0xC2B2_AE35u32;
    word ^ (word >> 16u32)
}

impl<'b> Draw<'_, 'b> {
    fn weight(&self, score: Vector<'b>) -> Vector<'b> {
        ((score - self.best) * self.sharpness).exp()
    }

    /// Weighs what top-k leaves.
    fn prepare(&self, top_k: Scalar<'b>) {
        let Ranking { b, wishes, table, maxima, .. } = *self.ranking;
        b.when(top_k.equals(0u32), || self.ranking.read_maxima(By::Score));
        table.fetch(maxima);
        self.best.set(largest(table.iter()));
        self.sharpness.set(wishes.temperature().reciprocal());
        b.when(top_k.differs(0u32), || self.weigh_ahead());
        b.when(top_k.equals(0u32), || {
            self.ranking.cut_at(u32::MAX, ALL_TOKENS);
            self.ranking.read_table(Table::Weight, self.weights, 0.0);
            let (scores, weights) = (table.part(0, 2), self.ranking.block.part(0, 2));
            b.each(table.bytes() / weights.bytes(), |pair| {
                let offset = pair * weights.bytes();
                scores.fetch(offset + maxima);
                weights.fetch(offset + self.weights);
                scores.iter().zip(weights.iter()).for_each(|(score, weight)| weight.set(weight * self.weight(score)));
                weights.flush(offset + self.weights);
            });
        });
    }

    fn weigh_ahead(&self) {
        let Ranking { b, bridge, table, .. } = *self.ranking;
        table.fill(0.0);
        table.flush(self.weights);
        self.ranking.each_block_ahead(|block| {
            let weight = total(self.ranking.ahead(block).map(|(ahead, score)| self.weight(score) & ahead));
            b.store(block * 4u32 + self.weights, bridge.one(weight));
        });
    }

    fn total_weight(&self) -> Vector<'b> {
        self.ranking.table.fetch(self.weights);
        total(self.ranking.table.iter())
    }

    fn until_kept(&self, token: Scalar<'b>) {
        let (ranking, &Ranking { b, wishes, bridge, .. }) = (self.ranking, self.ranking);
        // Nothing is ahead of the best token, and its weight is ahead of every other.
        let most_ahead = (self.total_weight() * wishes.number(offset_of!(Sampling, top_p))).max(0.5);
        let margin = wishes.number(offset_of!(Sampling, min_p)).max(1e-30).ln() * wishes.temperature();
        let [most_ahead, least_score] = bridge.pair([most_ahead, (self.best + margin).min(self.best)]);
        let round = b.variable(0u32);
        b.repeat(|| {
            token.set(self.once(round));
            let (score, verdict) = (ranking.value(token), b.variable(KEPT));
            ranking.cut_at(score, token);
            b.when(wishes.word(offset_of!(Sampling, top_p)).less(1f32.to_bits()), || verdict.set(IN_DOUBT));
            b.when(ordered(score).less(ordered(least_score)), || {
                ranking.cut_at(least_score, ALL_TOKENS);
                verdict.set(DROPPED);
            });
            b.when(verdict.differs(KEPT), || self.weigh_ahead());
            b.when(verdict.equals(IN_DOUBT), || {
                b.when(bridge.one(self.total_weight()).less(most_ahead), || verdict.set(KEPT));
            });
            round.increase(1u32);
            b.when(verdict.equals(KEPT), || round.set(MAX_ROUNDS));
            round.less(MAX_ROUNDS)
        });
    }

    /// Draws from the tokens ahead of the cut.
    fn once(&self, round: Scalar<'b>) -> Scalar<'b> {
        let ranking = self.ranking;
        ranking.table.fetch(self.weights);
        let block = self.pick(ranking.table, round * 2u32).min(ranking.sampler.blocks() - 1);
        ranking.open_block(By::Score, block);
        ranking.ahead(block).for_each(|(ahead, score)| score.set(self.weight(score) & ahead));
        block * BLOCK + self.pick(ranking.block, round * 2u32 + 1u32)
    }

    /// A number strictly between 0 and 1, from nothing but the seed, the position and how many came before it.
    fn random(&self, serial: Scalar<'b>) -> Vector<'b> {
        let Ranking { b, wishes, .. } = *self.ranking;
        let stir = |state: Scalar<'b>, word: Scalar<'b>| mix((state + 0x9E37_79B9u32) ^ word);
        let state = mix(wishes.word(offset_of!(Sampling, seed)));
        let state = stir(state, wishes.row(offset_of!(Row, position)));
        let state = stir(state, wishes.word(offset_of!(Sampling, seed) + 4));
        b.splat((stir(state, serial) >> 8u32) | 1u32).to_float() * (1.0 / (1 << 24) as f32)
    }

    /// Draws a place by weight: the last one whose predecessors weigh no more than a random share of the whole.
    /// Sums in a fixed order never shrink as a term grows, so a place of no weight is never that one.
    fn pick(&self, weights: Cells<'b>, serial: Scalar<'b>) -> Scalar<'b> {
        let Ranking { b, bridge, .. } = *self.ranking;
        let share = bridge.one(total(weights.iter()) * self.random(serial));
        let (place, bit) = (b.variable(0u32), b.variable((weights.bytes() / 4).next_power_of_two() / 2));
        b.repeat(|| {
            let end = b.splat(place + bit);
            let before = total(indexed(b, weights).map(|(index, weight)| end.greater(index) & weight));
            b.when(share.at_least(bridge.one(before)), || place.increase(bit));
            bit.set(bit >> 1u32);
            bit.differs(0u32)
        });
        place
    }
}
