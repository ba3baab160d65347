//! The steps of a drafter that has a graph. It has a KV cache of its own, in the same pages as the model's.
//!
//! After each step of the model, the drafter *follows*: it takes in the tokens that are now known, and the last of them gives
//! its first draft. Each further draft takes one more step. While no drafts are wanted, it falls behind.

use std::mem::offset_of;

use vttc_plan::mailbox::{Candidate, Event, Lease, NO_STATE, Row, drafting, finish};

use super::drafts::LONGEST_PAUSE;
use super::{Drafter, Plan, Program, Record, Round, Slot};
use crate::builder::Scalar;
use crate::ops::recall::{KEPT, OWN_ROWS, PAST_ROWS, past_row};

/// A draft block from which no drafts are wanted follows in steps of this many tokens, which cost little more than one. It is one
/// token further behind while the slot waits for a page.
const BLOCK_MOST_BEHIND: u32 = KEPT - 1;
/// A small model sits a whole pause out, since the request may end first.
const MODEL_MOST_BEHIND: u32 = 2 * LONGEST_PAUSE;
/// A small model's draft is wrong about as often as not if it has given it less than 60%. This is minus that logprob.
const DOUBT: f32 = 0.51;

impl<'b> Program<'b> {
    /// Notes the rows that a slot is about to get in the model's step, from `first_row` on.
    pub(super) fn show_drafter(&self, slot: Scalar<'b>, first_row: Scalar<'b>) {
        if self.scheduler.has_draft_steps() {
            let (own, round) = (self.slot(slot), self.round(slot));
            let fed = own.get(offset_of!(Slot, fed));
            round.set(offset_of!(Round, first_position), fed);
            round.set(offset_of!(Round, first_row), first_row);
            // A position's hidden values go with the next token.
            let known = (fed + own.get(offset_of!(Slot, rows)) + 1u32).min(own.get(offset_of!(Slot, length)));
            round.set(offset_of!(Round, known), known);
        }
    }

    /// Lowers the positions that an event calls `fed` to those that the drafter will have taken in when it is counted.
    pub(super) fn share_only_followed(&self, slot: Scalar<'b>, fed: Scalar<'b>, reason: Scalar<'b>) {
        let (b, scheduler, round) = (self.b, self.scheduler, self.round(slot));
        let followed = round.get(offset_of!(Round, followed)).max(self.lease(slot, offset_of!(Lease, length)));
        b.when(reason.equals(finish::NOT_YET), || fed.set(fed.min(followed)));
        // At the end the drafter catches up, or else the rest is not cached. Recurrent state and rings cannot be cut back so.
        if !scheduler.is_recurrent && !scheduler.has_rings {
            for ending in [finish::STOP_TOKEN, finish::LENGTH] {
                b.when(reason.equals(ending), || {
                    b.when(self.drafting(slot).equals(drafting::LAST_TURN), || {
                        fed.set(fed.min(followed));
                        round.set(offset_of!(Round, known), fed);
                    })
                });
            }
        }
    }

    pub(super) fn take_draft(&self, slot: Scalar<'b>, event: Record<'b>) {
        let (b, round) = (self.b, self.round(slot));
        let chosen = |field: usize| event.get(offset_of!(Event, chosen) + field);
        let made = round.get(offset_of!(Round, made));
        b.store(self.draft(slot, made), chosen(offset_of!(Candidate, token)));
        round.set(offset_of!(Round, made), made + 1u32);
        if self.scheduler.drafter == Some(Drafter::Model) {
            b.when((chosen(offset_of!(Candidate, logprob)) & 0x7FFF_FFFFu32).at_least(DOUBT.to_bits()), || {
                self.unless_trusted(slot, || round.set(offset_of!(Round, wanted), made + 1u32))
            });
        }
    }

    /// Adds no row if the drafter has nothing to do.
    pub(super) fn plan_drafter(&self, plan: Plan<'b>) {
        let b = self.b;
        b.each(self.scheduler.slots, |slot| {
            b.when(self.drafting(slot).differs(drafting::OFF), || {
                let (round, first) = (self.round(slot), b.variable(plan.rows));
                let [made, wanted] = [offset_of!(Round, made), offset_of!(Round, wanted)].map(|field| round.get(field));
                b.when(made.equals(0u32), || self.follow(slot, plan, wanted));
                b.when(made.differs(0u32), || b.when(made.less(wanted), || self.draft_on(slot, plan, made)));
                let is_level =
                    round.get(offset_of!(Round, followed)).equals(self.slot(slot).get(offset_of!(Slot, length)));
                b.when(plan.rows.differs(first), || {
                    round.set(offset_of!(Round, last_row), plan.rows - 1u32);
                    b.when(is_level, || b.when(made.less(wanted), || self.sample_last_row(plan, 0u32)));
                });
            });
        });
    }

    fn follow(&self, slot: Scalar<'b>, plan: Plan<'b>, wanted: Scalar<'b>) {
        let (b, round) = (self.b, self.round(slot));
        let followed = round.get(offset_of!(Round, followed));
        let known = round.get(offset_of!(Round, known)).min(self.lease(slot, offset_of!(Lease, room)));
        let behind = b.variable((known - followed).max(0u32));
        // Others may be waiting to share the prompt, and the model keeps hidden values only from its last position on.
        let prompt = self.lease(slot, offset_of!(Lease, length));
        let most = if self.scheduler.drafter == Some(Drafter::Block) { BLOCK_MOST_BEHIND } else { MODEL_MOST_BEHIND };
        b.when(wanted.less(self.slot(slot).get(offset_of!(Slot, running))), || {
            b.when(followed.at_least(prompt), || b.when(behind.less(most), || behind.set(0u32)))
        });
        let count = behind.min(b.variable(self.scheduler.rows()) - plan.rows);
        round.set(offset_of!(Round, followed), followed + count);
        b.each(count, |index| {
            let position = followed + index;
            let row = self.add_row(plan, [slot, position, self.known_token(slot, position)]);
            let earlier = position - 1u32 - round.get(offset_of!(Round, first_position));
            row.set(offset_of!(Row, state_from), round.get(offset_of!(Round, first_row)) + earlier);
            b.when(earlier.less(0u32), || row.set(offset_of!(Row, state_from), NO_STATE));
            b.when(position.at_least(prompt), || {
                row.set(offset_of!(Row, state_from), past_row(slot, position - 1u32) + PAST_ROWS)
            });
        });
    }

    /// Feeds the last draft.
    fn draft_on(&self, slot: Scalar<'b>, plan: Plan<'b>, made: Scalar<'b>) {
        self.b.when(plan.rows.less(self.scheduler.rows()), || {
            let position = self.slot(slot).get(offset_of!(Slot, length)) + made - 1u32;
            let row = self.add_row(plan, [slot, position, self.b.load(self.draft(slot, made - 1u32))]);
            row.set(offset_of!(Row, state_from), self.round(slot).get(offset_of!(Round, last_row)) + OWN_ROWS);
        });
    }
}
