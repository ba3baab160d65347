//! A *round*: a slot gets drafts of its next tokens, the model takes them as further rows, and they are kept up to the first
//! that is not what the model chose in its place.
//!
//! Nothing has to be undone. The KV cache past a slot's last position means nothing. A draft's row stores no recurrent state,
//! so with such state the drafts that were kept are fed once more, as the first rows of the slot's next step.

use std::mem::offset_of;

use vttc_plan::mailbox::{Event, Lease, NO_STATE, Request, Row, drafting, needs};

use super::{Drafter, HISTORY, Plan, Program, Record, Round, Slot};
use crate::builder::{IntoScalar, Scalar};

/// Chances, hits and trials are fixed-point numbers.
const ONE: u32 = 256;
const FIRST_CHANCE: u32 = ONE * 3 / 4;
/// Rows mostly choose different experts, so a round of three drafts takes about as long as three tokens (emulated).
const LEAST_CHANCE_WITH_EXPERTS: u32 = ONE * 7 / 10;
/// Each trial leaves the earlier ones all but this part of their weight.
const MEMORY: u32 = 8;
/// While drafts do not pay, a single one is tried after each pause. A pause is four times as long as the last.
const FIRST_PAUSE: u32 = 4;
pub(super) const LONGEST_PAUSE: u32 = 256;
/// A lookup costs nothing unless it finds a match, so it may try more often.
const LONGEST_LOOKUP_PAUSE: u32 = 64;
/// With such a chance, even a draft that its drafter doubts is followed by more.
const TRUSTED_CHANCE: u32 = ONE * 19 / 20;

impl<'b> Program<'b> {
    /// The address of a slot's nth draft.
    pub(super) fn draft(&self, slot: Scalar<'b>, index: Scalar<'b>) -> Scalar<'b> {
        self.round(slot).1 + index * 4u32 + offset_of!(Round, drafts)
    }

    pub(super) fn drafting(&self, slot: Scalar<'b>) -> Scalar<'b> {
        self.round(slot).get(offset_of!(Round, drafting))
    }

    /// Prepares a slot for a new request.
    pub(super) fn forget_drafts(&self, slot: Scalar<'b>) {
        let Some(drafter) = self.scheduler.drafter else { return };
        let (b, own, round) = (self.b, self.slot(slot), self.round(slot));
        b.each(size_of::<Round>() / 4, |word| b.store(round.1 + word * 4u32, 0u32));
        round.set(offset_of!(Round, drafting), self.lease(slot, offset_of!(Lease, drafting)));
        round.set(offset_of!(Round, hits), FIRST_CHANCE);
        round.set(offset_of!(Round, trials), ONE);
        round.set(offset_of!(Round, next_pause), FIRST_PAUSE);
        // The host has entered the whole prompt in the lookup table.
        let length = own.get(offset_of!(Slot, length));
        let followed = b.variable(if drafter == Drafter::Lookup { length } else { own.get(offset_of!(Slot, fed)) });
        b.when(self.drafting(slot).equals(drafting::TIMED), || {
            round.set(offset_of!(Round, made), self.scheduler.drafts);
            followed.set(length);
        });
        round.set(offset_of!(Round, followed), followed);
        round.set(offset_of!(Round, known), followed);
    }

    /// Runs `body` if a slot's next sample follows only drafts that were kept.
    pub(super) fn if_verified(&self, slot: Scalar<'b>, body: impl FnOnce()) {
        if self.scheduler.drafter.is_none() {
            return body();
        }
        let (running, round) = (self.slot(slot).get(offset_of!(Slot, running)), self.round(slot));
        let samples = (round.get(offset_of!(Round, verified)) + 1u32) * running;
        self.b.when(round.get(offset_of!(Round, reported)).less(samples), body);
    }

    /// Compares the token that the model has chosen for a position with the draft of it, if there was one.
    pub(super) fn judge_draft(&self, slot: Scalar<'b>, event: Record<'b>, [position, token]: [Scalar<'b>; 2]) {
        let Some(drafter) = self.scheduler.drafter else { return };
        let (b, round) = (self.b, self.round(slot));
        let [index, verified] =
            [offset_of!(Round, reported), offset_of!(Round, verified)].map(|field| round.get(field));
        round.set(offset_of!(Round, reported), index + 1u32);
        round.set(offset_of!(Round, is_due), 1u32);
        round.set(offset_of!(Round, known), position + 1u32);
        if !self.scheduler.is_recurrent {
            self.slot(slot).set(offset_of!(Slot, fed), position);
        }
        let is_right = b.variable(0u32);
        b.when(index.less(verified), || {
            b.when(b.load(self.draft(slot, index)).equals(token), || is_right.set(1u32));
            b.when(self.drafting(slot).equals(drafting::TIMED), || is_right.set(1u32));
            round.set(offset_of!(Round, verified), verified * is_right);
            for (field, gain) in [(offset_of!(Round, hits), is_right * ONE), (offset_of!(Round, trials), ONE.scalar(b))]
            {
                let old = round.get(field);
                round.set(field, old - old / MEMORY + gain);
            }
            if drafter == Drafter::Model {
                // The drafter has taken in each of its drafts but the last.
                b.when((index + 1u32).less(round.get(offset_of!(Round, made)) * is_right), || {
                    round.set(offset_of!(Round, followed), position + 1u32)
                });
            }
        });
        event.set(offset_of!(Event, accepted), is_right);
        event.set(offset_of!(Event, drafted), verified * (index.min(1u32) ^ 1u32));
    }

    /// Decides how many drafts are to follow a slot's new tokens. So many slots are `running`.
    pub(super) fn begin_round(&self, slot: Scalar<'b>, running: Scalar<'b>) {
        let (b, scheduler, own, round) = (self.b, self.scheduler, self.slot(slot), self.round(slot));
        let is_running = own.get(offset_of!(Slot, running));
        b.when(is_running.equals(0u32), || {
            round.set(offset_of!(Round, wanted), 0u32);
            round.set(offset_of!(Round, made), 0u32);
            // A last token is never fed, and may have no page.
            let known = round.get(offset_of!(Round, known)).min(own.get(offset_of!(Slot, length)) - 1u32);
            round.set(offset_of!(Round, known), known);
        });
        b.when((round.get(offset_of!(Round, is_due)) & is_running).differs(0u32), || {
            for field in [offset_of!(Round, is_due), offset_of!(Round, wanted), offset_of!(Round, made)] {
                round.set(field, 0u32);
            }
            let end =
                (self.request(slot, offset_of!(Request, end)) - 1u32).min(self.lease(slot, offset_of!(Lease, room)));
            let share = b.variable(scheduler.samples) / running - 1u32;
            let most = b.variable((end - own.get(offset_of!(Slot, length))).min(share).min(scheduler.drafts));
            let needs = self.request(slot, offset_of!(Request, needs));
            b.when((needs & (needs::MASK | needs::GIVEN)).differs(0u32), || most.set(0u32));
            b.when(self.drafting(slot).equals(drafting::OFF), || most.set(0u32));
            b.when(most.at_least(1u32), || match scheduler.drafter {
                Some(Drafter::Lookup) => self.look_up(slot, [most, running]),
                _ => round.set(offset_of!(Round, wanted), self.worthwhile(slot, [most, running], 1u32.scalar(b))),
            });
        });
    }

    /// Runs `body` unless nearly all of a slot's latest drafts were right.
    pub(super) fn unless_trusted(&self, slot: Scalar<'b>, body: impl FnOnce()) {
        let [hits, trials] = [offset_of!(Round, hits), offset_of!(Round, trials)].map(|it| self.round(slot).get(it));
        self.b.when((hits * ONE).less(trials * TRUSTED_CHANCE), || {
            self.b.when(self.drafting(slot).differs(drafting::TIMED), body)
        });
    }

    /// How many drafts are likely to pay, up to `most`. A pause goes by `haste` times as quickly as usual.
    pub(super) fn worthwhile(
        &self,
        slot: Scalar<'b>,
        [most, running]: [Scalar<'b>; 2],
        haste: Scalar<'b>,
    ) -> Scalar<'b> {
        let (b, round, count) = (self.b, self.round(slot), self.b.variable(0u32));
        let [hits, trials, pause, next_pause] = [
            offset_of!(Round, hits),
            offset_of!(Round, trials),
            offset_of!(Round, pause),
            offset_of!(Round, next_pause),
        ]
        .map(|field| round.get(field));
        let longest = if self.scheduler.has_draft_steps() { LONGEST_PAUSE } else { LONGEST_LOOKUP_PAUSE };
        b.when(pause.differs(0u32), || {
            round.set(offset_of!(Round, pause), (pause - haste).max(0u32));
            b.when(haste.at_least(pause), || count.set(1u32));
        });
        b.when(pause.equals(0u32), || {
            // A row costs about a fifth of a pass over the weights, which all running slots share. So it must give more, the
            // more of them there are.
            let least = (running + 1u32) * ONE / (running + 6u32);
            let (each, all) = (hits * ONE / trials.max(1u32), b.variable(ONE));
            let pays = b.variable(1u32);
            if self.scheduler.has_experts {
                b.when(each.less(LEAST_CHANCE_WITH_EXPERTS), || pays.set(0u32));
            }
            b.each(most * pays, |_| {
                all.set(all * each / ONE);
                b.when(all.at_least(least), || count.increase(1u32));
            });
            round.set(offset_of!(Round, next_pause), FIRST_PAUSE);
            b.when(count.equals(0u32), || {
                round.set(offset_of!(Round, pause), next_pause);
                round.set(offset_of!(Round, next_pause), (next_pause * 4u32).min(longest));
                // One hit is then enough to start again.
                round.set(offset_of!(Round, hits), hits / 2u32);
                round.set(offset_of!(Round, trials), trials / 2u32);
            });
        });
        b.when(self.drafting(slot).equals(drafting::TIMED), || count.set(most));
        count
    }

    /// Gives a slot that has a row those that lead up to its drafts, and one for each draft, as far as rows and samples last.
    pub(super) fn deal_drafts(&self, slot: Scalar<'b>, free: Scalar<'b>, samples: Scalar<'b>) {
        let (b, own, round) = (self.b, self.slot(slot), self.round(slot));
        round.set(offset_of!(Round, verified), 0u32);
        round.set(offset_of!(Round, reported), 0u32);
        let made = round.get(offset_of!(Round, made)) * own.get(offset_of!(Slot, rows));
        b.when(made.differs(0u32), || {
            let length = own.get(offset_of!(Slot, length));
            let more = length - own.get(offset_of!(Slot, fed)) - 1u32;
            let count = made.min(self.limit(slot) - length).min(free - more).min(samples);
            b.when(count.at_least(1u32), || {
                own.set(offset_of!(Slot, rows), more + 1u32);
                round.set(offset_of!(Round, verified), count);
                free.set(free - more - count);
                samples.set(samples - count);
            });
        });
    }

    /// Adds the rows of a slot's drafts.
    pub(super) fn feed_drafts(&self, slot: Scalar<'b>, plan: Plan<'b>) {
        if self.scheduler.drafter.is_none() {
            return;
        }
        let (b, own) = (self.b, self.slot(slot));
        let (version, needs) =
            (b.variable(own.get(offset_of!(Slot, version))), self.request(slot, offset_of!(Request, needs)));
        b.each(self.round(slot).get(offset_of!(Round, verified)), |index| {
            let (position, token) = (own.get(offset_of!(Slot, length)) + index, b.load(self.draft(slot, index)));
            let row = self.add_row(plan, [slot, position, token]);
            row.set(offset_of!(Row, state_from), version);
            if self.scheduler.is_recurrent {
                version.set(NO_STATE);
            }
            row.set(offset_of!(Row, state_to), version);
            self.sample_last_row(plan, needs);
            // The sampler counts the history up to a row's own position.
            b.when((needs & needs::PENALTIES).differs(0u32), || self.put(HISTORY, self.history(slot, position), token));
        });
    }
}
