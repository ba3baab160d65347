//! The part of sampling that all cores share.

use std::mem::offset_of;

use vttc_plan::mailbox::needs;
use vttc_plan::steering::{self, Steering};

use super::{
    ALL_TABLES, BLOCK, Bridge, CHUNK, LOGITS, MAX_VOCABULARY, STEERING, SUMMARIES, Sampler, TABLES, Table, Wishes,
    blank_from, greedy_cost, largest, total,
};
use crate::builder::{Builder, Cells, Scalar};
use crate::ops::common::limits;
use crate::{Cost, Items, Kernel, Name, Operand, Records, RowSet, Timing};

pub(super) struct Chunk<'b> {
    pub b: &'b Builder,
    pub sampler: &'b Sampler,
    pub row: Scalar<'b>,
    pub index: Scalar<'b>,
    pub blocks: Scalar<'b>,
    /// Its logits, and where they are in scratch memory.
    pub values: Cells<'b>,
    pub at: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Survey(pub Sampler);

impl Kernel for Survey {
    fn name(&self) -> String {
        "survey".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let mut operands = self.0.operands(Name::written);
        let records = Records::list(steering::record_bytes(self.0.vocabulary), self.0.slots as usize);
        operands.push(STEERING.read(records).looked_up());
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
        let blocks = remaining.div_ceil(BLOCK).min(CHUNK / BLOCK);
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
        b.when(wishes.needs(needs::SCORES).differs(0u32), || self.score(wishes));
        // This word was read before the mask, and the host writes it after the mask.
        let late = b.variable(0u32);
        b.when(wishes.steering(offset_of!(Steering, mask_for)).differs(wishes.length()), || late.set(1f32.to_bits()));

        let sharpness = b.cells(1).at(0);
        sharpness.set(wishes.temperature().reciprocal());
        self.each_block(|block, scores| {
            let best = largest(scores.iter());
            let weight = total(scores.iter().map(|score| ((score - best) * sharpness).exp()));
            let [best, weight] = bridge.pair([best, weight]);
            enter(Table::LargestScore, block, best);
            enter(Table::Weight, block, weight);
            enter(Table::Late, block, late);
        });
        for (table, from) in entries.into_iter().enumerate() {
            let offset = self.index * (4 * CHUNK / BLOCK) + table * self.sampler.table_bytes();
            b.write(TABLES, self.row, offset, self.blocks * 4u32, from);
        }
    }

    pub fn each_block(&self, body: impl FnOnce(Scalar<'b>, Cells<'b>)) {
        let values = self.values.part(0, BLOCK / 32);
        self.b.each(self.blocks, |block| {
            values.fetch(block * (4 * BLOCK) + self.at);
            body(block, values);
        });
    }
}
