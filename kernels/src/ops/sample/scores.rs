//! Turns a chunk's logits into scores: first the biases, then the penalties, then the mask.

use std::mem::offset_of;

use vttc_plan::mailbox::{self, HISTORY_TOKENS, Request, Row, Sampling, needs};
use vttc_plan::steering::{self, Bias, MAX_BIASES, Steering};

use super::survey::Chunk;
use super::{ABSENT, BLOCK, CHUNK, SCORES, STEERING, Wishes};
use crate::builder::{Cells, Vector};
use crate::ops::scheduler::HISTORY;

/// The records of the history that are read at a time.
const HISTORY_BATCH: u32 = 8;
const LIST_BYTES: usize = 4 * (HISTORY_BATCH * HISTORY_TOKENS) as usize;
const _: () = assert!(MAX_BIASES * size_of::<Bias>() <= LIST_BYTES);
/// A token's tally has this bit if it is in the history, and above that how often it is in the output.
const SEEN: u32 = 1;

/// What the three use in turn.
#[derive(Clone, Copy)]
struct Room<'b> {
    /// In scratch memory: a word for each of the chunk's tokens, and a list that has been read.
    words: u32,
    list: u32,
    /// For a block of those words.
    block: Cells<'b>,
}

impl<'b> Chunk<'b> {
    /// Works on the logits in scratch memory, and writes the scores out.
    pub fn score(&self, wishes: Wishes<'b>) {
        let b = self.b;
        let room = Room { words: b.scratch(4 * CHUNK), list: b.scratch(LIST_BYTES), block: b.cells(BLOCK / 32) };
        b.when(wishes.needs(needs::BIASES).differs(0u32), || self.add_biases(wishes, room));
        b.when(wishes.needs(needs::PENALTIES).differs(0u32), || self.penalise(wishes, room));
        b.when(wishes.needs(needs::MASK).differs(0u32), || self.mask(wishes, room));
        b.each(self.blocks, |block| {
            let record = self.row * self.sampler.blocks() + self.index * (CHUNK / BLOCK) + block;
            b.write(SCORES, record, 0u32, 4 * BLOCK, block * (4 * BLOCK) + self.at);
        });
    }

    fn clear_words(&self, room: Room<'b>) {
        self.values.fill(0u32);
        self.values.flush(room.words);
    }

    /// Replaces each value by what `change` makes of it and its word.
    fn combine(&self, room: Room<'b>, change: impl Fn(Vector<'b>, Vector<'b>) -> Vector<'b>) {
        self.each_block(|block, values| {
            let offset = block * (4 * BLOCK);
            room.block.fetch(offset + room.words);
            values.iter().zip(room.block.iter()).for_each(|(value, word)| value.set(change(value, word)));
            values.flush(offset + self.at);
        });
    }

    fn add_biases(&self, wishes: Wishes<'b>, room: Room<'b>) {
        let (b, count) = (self.b, wishes.steering(offset_of!(Steering, biases)).min(MAX_BIASES));
        self.clear_words(room);
        let start = steering::mask_bytes(self.sampler.vocabulary);
        b.read(STEERING, wishes.row(offset_of!(Row, slot)), start, count * size_of::<Bias>(), room.list);
        b.wait();
        b.each(count, |place| {
            let bias = place * size_of::<Bias>() + room.list;
            let token = b.load(bias + offset_of!(Bias, token));
            b.when((token / CHUNK).equals(self.index), || {
                b.store(token % CHUNK * 4u32 + room.words, b.load(bias + offset_of!(Bias, amount)));
            });
        });
        self.combine(room, |logit, amount| logit + amount);
    }

    fn mask(&self, wishes: Wishes<'b>, room: Room<'b>) {
        let (b, bits) = (self.b, room.block.part(0, 2));
        b.read(STEERING, wishes.row(offset_of!(Row, slot)), self.index * bits.bytes(), bits.bytes(), room.list);
        b.wait();
        bits.fetch(room.list);
        self.each_block(|block, values| {
            for (cell, value) in values.iter().enumerate() {
                let is_allowed = (bits.at(cell % 2) << (31 - cell / 2)).shift_right_signed(31);
                value.set(is_allowed.select(value, ABSENT));
            }
            bits.iter().for_each(|word| word.set(word >> (BLOCK / 64)));
            values.flush(block * (4 * BLOCK) + self.at);
        });
    }

    fn penalise(&self, wishes: Wishes<'b>, room: Room<'b>) {
        self.tally_history(wishes, room);
        let (b, factors) = (self.b, self.b.cells(4));
        let [repetition, inverse, presence, frequency] = [0, 1, 2, 3].map(|cell| factors.at(cell));
        repetition.set(wishes.number(offset_of!(Sampling, repetition_penalty)));
        presence.set(wishes.number(offset_of!(Sampling, presence_penalty)));
        frequency.set(wishes.number(offset_of!(Sampling, frequency_penalty)));
        // A reciprocal is only close, and a penalty of 1 must change nothing.
        inverse.set(1.0);
        b.when(wishes.word(offset_of!(Sampling, repetition_penalty)).differs(1f32.to_bits()), || {
            inverse.set(repetition.reciprocal())
        });
        self.combine(room, |logit, tally| {
            let scaled = logit * logit.greater(0.0).select(inverse, repetition);
            let loss = (tally >> 1).to_float().mul_add(frequency, presence) & tally.greater(SEEN);
            tally.greater(0u32).select(scaled - loss, logit)
        });
    }

    /// Makes the words the tallies of this chunk's tokens.
    fn tally_history(&self, wishes: Wishes<'b>, room: Room<'b>) {
        let (b, batch) = (self.b, HISTORY_BATCH * HISTORY_TOKENS);
        self.clear_words(room);
        let (length, done) = (wishes.length(), b.variable(0u32));
        let given_end = wishes.steering(offset_of!(Steering, given_end));
        let output = wishes.request(offset_of!(Request, prompt_end)).max(given_end);
        b.repeat(|| {
            let count = (length - done).min(batch);
            let first = wishes.row(offset_of!(Row, slot)) * mailbox::history_records(self.sampler.context);
            b.each(count.div_ceil(HISTORY_TOKENS), |record| {
                let to = record * (4 * HISTORY_TOKENS) + room.list;
                b.read(HISTORY, first + done / HISTORY_TOKENS + record, 0u32, 4 * HISTORY_TOKENS, to);
            });
            b.wait();
            b.each(count, |place| {
                let token = b.load(place * 4u32 + room.list);
                b.when((token / CHUNK).equals(self.index), || {
                    let at = token % CHUNK * 4u32 + room.words;
                    let past_prompt = done + place + 1u32 - output;
                    b.store(at, (b.load(at) | SEEN) + past_prompt.max(0u32).min(1u32) * 2u32);
                });
            });
            done.increase(batch);
            done.less(length)
        });
    }
}
