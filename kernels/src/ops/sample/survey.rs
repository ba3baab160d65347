//! The part of sampling that all cores share.

use std::mem::offset_of;

use vttc_plan::mailbox::{self, HISTORY_TOKENS, Request, Row, Sampling, needs};

use super::{
    ALL_TABLES, BLOCK, Bridge, CHUNK, LOGITS, MAX_VOCABULARY, SCORES, SUMMARIES, Sampler, TABLES, Table, Wishes,
    blank_from, greedy_cost, largest, total,
};
use crate::builder::{Builder, Cells, Scalar, Vector};
use crate::ops::common::limits;
use crate::ops::scheduler::{self, HISTORY};
use crate::{Cost, Items, Kernel, Name, Operand, RowSet, Timing};

/// The records of the history that are read at a time.
const HISTORY_BATCH: u32 = 8;
/// A token's tally has this bit if it is in the history, and above that how often it is in the output.
const SEEN: u32 = 1;

struct Chunk<'b> {
    b: &'b Builder,
    sampler: &'b Sampler,
    row: Scalar<'b>,
    index: Scalar<'b>,
    blocks: Scalar<'b>,
    /// Its logits, and where they are in scratch memory.
    values: Cells<'b>,
    at: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Survey(pub Sampler);

impl Kernel for Survey {
    fn name(&self) -> String {
        "survey".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let mut operands = self.0.operands(Name::written);
        operands.push(HISTORY.read(scheduler::history(self.0.slots, self.0.context)).looked_up());
        operands
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::Sampled, self.0.chunks())
    }

    fn limits(&self) -> Result<(), String> {
        limits::at_most(self.0.vocabulary, "tokens", MAX_VOCABULARY)
    }

    fn cost(&self, timing: Timing) -> Cost {
        greedy_cost(timing)
    }

    fn define(&self, b: &Builder) {
        self.0.survey(b);
    }
}

impl Sampler {
    fn survey(&self, b: &Builder) {
        let (row, index) = b.item().split(self.chunks());
        let (values, at) = (b.cells(CHUNK / 32), b.scratch(4 * CHUNK));
        let remaining = b.variable(self.vocabulary) - index * CHUNK;
        b.await_inputs();
        let blocks = ((remaining + (BLOCK - 1)) / BLOCK).min(CHUNK / BLOCK);
        b.each(blocks, |block| {
            self.plane(LOGITS).read(b, row, index * CHUNK + block * BLOCK, BLOCK, block * (4 * BLOCK) + at)
        });
        b.wait();
        values.fetch(at);
        b.when(remaining.less(CHUNK), || {
            blank_from(b, values, remaining);
            values.flush(at);
        });

        let chunk = Chunk { b, sampler: self, row, index, blocks, values, at };
        chunk.summarise(remaining);
        Wishes::if_any(b, row, |wishes| chunk.tabulate(wishes));
        b.wait();
    }
}

impl<'b> Chunk<'b> {
    fn summarise(&self, remaining: Scalar<'b>) {
        let (b, values, found) = (self.b, self.values, self.b.cells(6));
        let best = largest(values.iter());
        found.part(0, 2).fill(best);
        // Counting tokens down from the vocabulary's size lets the lowest of equal tokens win a maximum.
        let countdown = b.splat(remaining).int_add(!b.word_index());
        let marks = values.iter().zip(0u32..).map(|(value, cell)| {
            let place = cell / 2 * 64 + cell % 2;
            !best.greater(value) & countdown.int_add(1u32.wrapping_sub(place))
        });
        found.part(2, 2).fill(largest(marks));
        found.part(4, 2).fill(total(values.iter().map(|value| (value - best).exp())));
        let at = b.scratch(found.bytes());
        found.flush(at);
        for array in 0..3 {
            let from = self.index % 4u32 * 4u32 + (at + 256 * array as u32);
            b.write(SUMMARIES, self.row, self.index * 4u32 + array * self.sampler.summary_bytes() / 3, 4u32, from);
        }
    }

    fn tabulate(&self, wishes: Wishes<'b>) {
        let (b, bridge) = (self.b, Bridge::new(self.b));
        let entries = ALL_TABLES.map(|_| b.scratch(4 * CHUNK / BLOCK));
        let enter = |table: Table, block: Scalar<'b>, word| b.store(block * 4u32 + entries[table as usize], word);
        self.each_block(|block, logits| enter(Table::LargestLogit, block, bridge.one(largest(logits.iter()))));
        b.when(wishes.needs(needs::PENALTIES).differs(0u32), || self.penalise(wishes));

        let sharpness = b.cells(1).at(0);
        sharpness.set(wishes.temperature().reciprocal());
        self.each_block(|block, scores| {
            let best = largest(scores.iter());
            let weight = total(scores.iter().map(|score| ((score - best) * sharpness).exp()));
            let [best, weight] = bridge.pair([best, weight]);
            enter(Table::LargestScore, block, best);
            enter(Table::Weight, block, weight);
        });
        for (table, from) in entries.into_iter().enumerate() {
            let offset = self.index * (4 * CHUNK / BLOCK) + table * self.sampler.table_bytes();
            b.write(TABLES, self.row, offset, self.blocks * 4u32, from);
        }
    }

    fn each_block(&self, body: impl FnOnce(Scalar<'b>, Cells<'b>)) {
        let values = self.values.part(0, BLOCK / 32);
        self.b.each(self.blocks, |block| {
            values.fetch(block * (4 * BLOCK) + self.at);
            body(block, values);
        });
    }

    /// Turns the logits in scratch memory into scores, and writes those out.
    fn penalise(&self, wishes: Wishes<'b>) {
        let (b, tallies) = (self.b, self.tally_history(wishes));
        let (counts, factors) = (b.cells(BLOCK / 32), b.cells(4));
        let [repetition, inverse, presence, frequency] = [0, 1, 2, 3].map(|cell| factors.at(cell));
        repetition.set(wishes.number(offset_of!(Sampling, repetition_penalty)));
        presence.set(wishes.number(offset_of!(Sampling, presence_penalty)));
        frequency.set(wishes.number(offset_of!(Sampling, frequency_penalty)));
        // A reciprocal is only close, and a penalty of 1 must change nothing.
        inverse.set(1.0);
        b.when(wishes.word(offset_of!(Sampling, repetition_penalty)).differs(1f32.to_bits()), || {
            inverse.set(repetition.reciprocal())
        });
        let score = |logit: Vector<'b>, tally: Vector<'b>| {
            let scaled = logit * logit.greater(0.0).select(inverse, repetition);
            let loss = (tally >> 1).to_float().mul_add(frequency, presence) & tally.greater(SEEN);
            tally.greater(0u32).select(scaled - loss, logit)
        };
        self.each_block(|block, values| {
            let offset = block * (4 * BLOCK);
            counts.fetch(offset + tallies);
            values.iter().zip(counts.iter()).for_each(|(value, tally)| value.set(score(value, tally)));
            values.flush(offset + self.at);
            let record = self.row * self.sampler.blocks() + self.index * (CHUNK / BLOCK) + block;
            b.write(SCORES, record, 0u32, 4 * BLOCK, offset + self.at);
        });
    }

    /// Returns where the tallies of this chunk's tokens are.
    fn tally_history(&self, wishes: Wishes<'b>) -> u32 {
        let (b, batch) = (self.b, HISTORY_BATCH * HISTORY_TOKENS);
        let (tallies, tokens) = (b.scratch(4 * CHUNK), b.scratch(4 * batch as usize));
        self.values.fill(0u32);
        self.values.flush(tallies);
        let length = wishes.row(offset_of!(Row, position)) + 1u32;
        let done = b.variable(0u32);
        b.repeat(|| {
            let count = (length - done).min(batch);
            let first = wishes.row(offset_of!(Row, slot)) * mailbox::history_records(self.sampler.context);
            b.each((count + (HISTORY_TOKENS - 1)) / HISTORY_TOKENS, |record| {
                let to = record * (4 * HISTORY_TOKENS) + tokens;
                b.read(HISTORY, first + done / HISTORY_TOKENS + record, 0u32, 4 * HISTORY_TOKENS, to);
            });
            b.wait();
            b.each(count, |place| {
                let token = b.load(place * 4u32 + tokens);
                b.when((token / CHUNK).equals(self.index), || {
                    let at = token % CHUNK * 4u32 + tallies;
                    let past_prompt = done + place + 1u32 - wishes.request(offset_of!(Request, prompt_end));
                    b.store(at, (b.load(at) | SEEN) + past_prompt.max(0u32).min(1u32) * 2u32);
                });
            });
            done.increase(batch);
            done.less(length)
        });
        tallies
    }
}
