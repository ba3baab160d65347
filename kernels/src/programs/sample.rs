//! Picks each sampled row's token, in two commands.
//!
//! In `survey`, an item is one chunk of one row's logits, of which it finds the largest, that one's token, and the
//! chunk's total weight. In `choose`, an item is a row: it joins the chunks and fills in the row's event.
//!
//! Operands of `survey`: the step, the summaries, the logits.
//! Operands of `choose`: the step, the results, the summaries.

use std::mem::offset_of;

use vttc_plan::mailbox::{Candidate, Event};
use vttc_plan::tile::TILE_COLUMNS;

use super::plane::{self, Plane};
use crate::builder::{Builder, Slots, Vector};

const RESULT: u8 = 1;
const INPUT: u8 = 2;
const CHUNK: usize = 2048;
const ABSENT: f32 = -1e30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    pub vocabulary: usize,
}

fn largest<'b>(values: impl Iterator<Item = Vector<'b>>) -> Vector<'b> {
    values.reduce(Vector::max).expect("a value").column_max().row_max()
}

impl Sampler {
    pub fn chunks(&self) -> usize {
        self.vocabulary.div_ceil(CHUNK)
    }

    /// A row's summary is three arrays with a word for each chunk: its largest logit, its token and its weight.
    pub fn summary_bytes(&self) -> usize {
        3 * 128 * plane::slots_for(self.chunks())
    }

    pub(crate) fn record_survey(&self, b: &Builder) {
        let logits = Plane { operand: INPUT, width: self.vocabulary };
        let (row, chunk) = b.item().split(self.chunks());
        let (values, found) = (b.slots(CHUNK / 32), b.slots(6));
        let at = b.scratch(4 * CHUNK);
        let remaining = b.variable(self.vocabulary) - chunk * CHUNK;
        b.await_inputs();
        let records = ((remaining + (TILE_COLUMNS - 1)) / TILE_COLUMNS).min(CHUNK / TILE_COLUMNS);
        b.each(records, |index| {
            logits.read(b, row, chunk * CHUNK + index * TILE_COLUMNS, TILE_COLUMNS, index * 1024u32 + at)
        });
        b.wait();
        values.fetch(at);
        b.when(remaining.less(CHUNK), || blank_from(b, values, b.splat(remaining)));

        let best = largest(values.iter());
        found.part(0, 2).fill(best);
        // Counting tokens down from the vocabulary's size lets the lowest of equal tokens win a maximum.
        let countdown = b.splat(remaining).int_add(!b.word_index());
        let marks = values
            .iter()
            .enumerate()
            .map(|(index, value)| !best.greater(value) & countdown.int_add(1u32.wrapping_sub(place(index))));
        found.part(2, 2).fill(largest(marks));
        let weight = values.iter().map(|value| (value - best).exp()).reduce(|a, b| a + b).expect("a value");
        found.part(4, 2).fill(weight.column_sum().row_sum());
        found.flush(at);
        for array in 0..3 {
            let from = chunk % 4u32 * 4u32 + (at + 256 * array as u32);
            b.write(RESULT, row, chunk * 4u32 + array * self.summary_bytes() / 3, 4u32, from);
        }
        b.wait();
    }

    pub(crate) fn record_choice(&self, b: &Builder) {
        let count = plane::slots_for(self.chunks());
        let (summary, found) = (b.slots(3 * count), b.slots(2));
        let [logits, marks, weights] = [0, 1, 2].map(|array| summary.part(array * count, count));
        let (at, event) = (b.scratch(summary.bytes()), b.scratch(64));
        b.await_inputs();
        b.read(INPUT, b.item(), 0u32, summary.bytes(), at);
        b.wait();
        summary.fetch(at);
        blank_from(b, logits, b.constant(self.chunks() as u32));

        let best = largest(logits.iter());
        found.at(0).set(largest(logits.iter().zip(marks.iter()).map(|(logit, mark)| !best.greater(logit) & mark)));
        let shares = logits
            .iter()
            .zip(weights.iter())
            .map(|(logit, weight)| (logit - best).exp() * weight & logit.greater(ABSENT));
        found.at(1).set(-shares.reduce(|a, b| a + b).expect("a chunk").column_sum().row_sum().ln());
        found.flush(at);

        // Logits that are not numbers must still give a token that exists.
        let token = (b.variable(self.vocabulary) - b.load(at)).max(0u32).min(self.vocabulary - 1);
        let chosen = event + offset_of!(Event, chosen) as u32;
        b.store(chosen + offset_of!(Candidate, token) as u32, token);
        b.store(chosen + offset_of!(Candidate, logprob) as u32, b.load(at + 4));
        b.store(event + offset_of!(Event, top_count) as u32, 0u32);
        b.write(RESULT, b.item(), 0u32, 64u32, event);
        b.wait();
    }
}

/// Where the first lane of a slot is among the values of its run of slots.
fn place(slot: usize) -> u32 {
    (slot / 2 * 64 + slot % 2) as u32
}

/// Makes the values from `count` on absent.
fn blank_from<'b>(b: &'b Builder, values: Slots<'b>, count: Vector<'b>) {
    let index = b.word_index();
    for (slot, value) in values.iter().enumerate() {
        value.set(count.greater(index.int_add(place(slot))).select(value, ABSENT));
    }
}
