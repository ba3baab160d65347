//! The part of sampling that one core does for each row.

use std::mem::offset_of;

use vttc_plan::mailbox::{
    self, Candidate, Event, HISTORY_TOKENS, MAX_TOP_LOGPROBS, RECORD_BYTES, Row, Sampling, finish, needs,
};
use vttc_plan::steering::Steering;

use super::ranking::{By, Ranking};
use super::{ABSENT, Bridge, SUMMARIES, Sampler, Table, Wishes, blank_from, draw, greedy_cost, largest, total};
use crate::builder::{Builder, IntoScalar, Scalar, Vector};
use crate::ops::common::plane;
use crate::ops::scheduler::{CHOICES, HISTORY};
use crate::{Cost, Items, Kernel, Name, Operand, Records, RowSet, Rows, Timing};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choose(pub Sampler);

impl Kernel for Choose {
    fn name(&self) -> String {
        "choose".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let mut operands = self.0.operands(Name::read);
        operands.push(CHOICES.written(Records::new(RECORD_BYTES as usize, Rows::Of(RowSet::Sampled), 1)));
        operands
    }

    fn items(&self) -> Items {
        Items::per_row(RowSet::Sampled, 1)
    }

    fn cost(&self, timing: Timing) -> Cost {
        greedy_cost(timing)
    }

    fn define(&self, b: &Builder) {
        self.0.choose(b);
    }
}

impl Sampler {
    fn choose(&self, b: &Builder) {
        let (count, bridge) = (plane::cells_for(self.chunks()), Bridge::new(b));
        let summary = b.cells(3 * count);
        let [logits, marks, weights] = [0, 1, 2].map(|array| summary.part(array * count, count));
        let (at, event) = (b.scratch(summary.bytes()), b.scratch(size_of::<Event>()));
        b.await_inputs();
        b.read(SUMMARIES, b.item(), 0u32, summary.bytes(), at);
        b.wait();
        summary.fetch(at);
        blank_from(b, logits, self.chunks());

        let best = largest(logits.iter());
        let mark = largest(logits.iter().zip(marks.iter()).map(|(logit, mark)| !best.greater(logit) & mark));
        let shares = logits
            .iter()
            .zip(weights.iter())
            .map(|(logit, weight)| ((logit - best).exp() * weight) & logit.greater(ABSENT));
        let [mark, logprob] = bridge.pair([mark, -total(shares).ln()]);
        let (chosen, top_count) =
            (event + offset_of!(Event, chosen) as u32, event + offset_of!(Event, top_count) as u32);
        self.report(b, chosen, b.variable(self.vocabulary) - mark, logprob);
        b.store(top_count, 0u32);
        let outcome = event + offset_of!(Event, finish) as u32;
        b.store(outcome, finish::NOT_YET);

        Wishes::if_any(b, b.item(), |wishes| {
            let (ranking, kept) = (Ranking::new(self, wishes, bridge), b.cells(2));
            let [best, log_total] = [0, 1].map(|cell| kept.at(cell));
            best.set(largest(logits.iter()));
            log_total.set(-b.splat(logprob));
            let logprob = |logit| bridge.one(logprob_of(b.splat(logit), best, log_total));

            b.when(wishes.needs(needs::TOP_LOGPROBS).differs(0u32), || {
                let count = wishes.word(offset_of!(Sampling, top_logprobs)).min(MAX_TOP_LOGPROBS.min(self.vocabulary));
                b.store(top_count, count);
                ranking.start(By::Logit);
                b.each(count, |rank| {
                    let (logit, token) = ranking.advance(By::Logit);
                    let entry = rank * size_of::<Candidate>() + (event as usize + offset_of!(Event, top));
                    self.report(b, entry, token, logprob(logit));
                });
            });
            let (draws, token) = (b.variable(wishes.needs(needs::DRAW | needs::SCORES)), b.variable(-1));
            b.when(wishes.needs(needs::MASK).differs(0u32), || {
                ranking.read_table(Table::Late, ranking.maxima, 0.0);
                ranking.table.fetch(ranking.maxima);
                b.when(bridge.one(largest(ranking.table.iter())).differs(0u32), || {
                    b.store(outcome, finish::LATE);
                    draws.set(0u32);
                });
            });
            b.when(wishes.length().less(wishes.steering(offset_of!(Steering, given_end))), || {
                token.set(self.existing(self.given(wishes)));
                draws.set(0u32);
            });
            b.when(draws.differs(0u32), || token.set(self.existing(draw::token(&ranking))));
            b.when(token.at_least(0u32), || self.report(b, chosen, token, logprob(ranking.logit(token))));
        });
        b.write(CHOICES, b.item(), 0u32, size_of::<Event>(), event);
        b.wait();
    }

    /// The token that the host has put in the history for this row.
    fn given<'b>(&self, wishes: Wishes<'b>) -> Scalar<'b> {
        let (b, (record, place)) = (wishes.b, wishes.length().split(HISTORY_TOKENS));
        let (first, line) = (wishes.row(offset_of!(Row, slot)) * mailbox::history_records(self.context), b.scratch(64));
        b.read(HISTORY, first + record, (place * 4u32) & !63u32, 64u32, line);
        b.wait();
        b.load(place * 4u32 % 64u32 + line)
    }

    /// Logits that are not numbers must still give a token that exists.
    fn existing<'b>(&self, token: Scalar<'b>) -> Scalar<'b> {
        token.max(0u32).min(self.vocabulary - 1)
    }

    fn report<'b>(&self, b: &'b Builder, entry: impl IntoScalar<'b>, token: Scalar<'b>, logprob: Scalar<'b>) {
        let entry = entry.scalar(b);
        b.store(entry + offset_of!(Candidate, token), self.existing(token));
        b.store(entry + offset_of!(Candidate, logprob), logprob);
    }
}

/// In this order, the likeliest token gets the bits that it has in a greedy row.
fn logprob_of<'b>(logit: Vector<'b>, best: Vector<'b>, log_total: Vector<'b>) -> Vector<'b> {
    -((best - logit) + log_total)
}
