//! Deals out the rows of the model's next step, and describes them.

use std::mem::offset_of;

use vttc_plan::activations::PANEL;
use vttc_plan::mailbox::{Header, Lease, NO_PAGE, NO_STATE, RING_EVENTS, Request, Row};

use super::{FIRST_SLOT, MASK_IS_DUE, MASK_IS_LATE, Pace, Plan, Program, REQUESTS, Record, Scheduler, Slot};
use crate::CacheLayout;
use crate::builder::{IntoScalar, Scalar};
use crate::ops::copy::Copy;

impl<'b> Program<'b> {
    /// The position that a slot's rows in this step must stay below.
    pub(super) fn limit(&self, slot: Scalar<'b>) -> Scalar<'b> {
        let (b, end) = (self.b, self.b.variable(self.lease(slot, offset_of!(Lease, room))));
        if self.scheduler.has_rings {
            // A step must not overwrite what its first row sees, and rings change version only between steps.
            let (fed, pages) =
                (self.slot(slot).get(offset_of!(Slot, fed)), CacheLayout::step_pages(self.scheduler.rows()));
            end.set(end.min((fed / CacheLayout::PAGE + pages) * CacheLayout::PAGE));
            for index in 0..Lease::CHECKPOINTS {
                let checkpoint = self.lease(slot, offset_of!(Lease, checkpoints) + 4 * index);
                b.when(fed.less(checkpoint), || end.set(end.min(checkpoint)));
            }
        }
        end
    }

    /// Gives each running slot its first row, or brings those that have one up to `most`. The next step starts behind the slot that was
    /// served last. A slot gets none if its [`Slot::awaits_mask`] has reached `barred`.
    fn deal_rows(&self, first: Scalar<'b>, most: u32, free: Scalar<'b>, barred: Scalar<'b>) {
        let (b, slots) = (self.b, self.scheduler.slots);
        b.each(slots, |turn| {
            let slot = (first + turn) % slots;
            let own = self.slot(slot);
            b.when(own.get(offset_of!(Slot, awaits_mask)).less(own.get(offset_of!(Slot, running)) * barred), || {
                let ready = own.get(offset_of!(Slot, length)).min(self.limit(slot)) - own.get(offset_of!(Slot, fed));
                let given = own.get(offset_of!(Slot, rows));
                let more = (ready.min(given.max(u32::from(most == 1)) * most) - given).min(free);
                own.set(offset_of!(Slot, rows), given + more);
                free.set(free - more);
                b.when(more.differs(0u32), || b.store(self.state + FIRST_SLOT, slot + 1u32));
            });
        });
    }

    /// The most rows that this step should have, once each slot has its first.
    fn worthwhile_rows(&self) -> Scalar<'b> {
        let (b, scheduler) = (self.b, self.scheduler);
        let [waiting, deepest, decodes] = [(); 3].map(|()| b.variable(0u32));
        b.each(scheduler.slots, |slot| {
            let own = self.slot(slot);
            b.when(own.get(offset_of!(Slot, rows)).differs(0u32), || {
                let (fed, length) = (own.get(offset_of!(Slot, fed)), own.get(offset_of!(Slot, length)));
                waiting.increase(length.min(self.limit(slot)) - fed);
                b.when(length.equals(fed + 1u32), || decodes.set(1u32));
                b.when(length.differs(fed + 1u32), || deepest.set(deepest.max(fed)));
            });
        });
        let most = b.variable(scheduler.rows());
        if let Some(Pace { budget, row, per_depth }) = scheduler.pace {
            let rows = b.variable(budget) / ((deepest / 1024u32 + 1u32) * per_depth + row);
            b.when(decodes.differs(0u32), || most.set(rows / PANEL * PANEL));
        }
        b.when(most.min(waiting).less(Scheduler::MOST_FOR_NARROW_STEPS + 1), || most.set(scheduler.narrow_rows()));
        most
    }

    /// Gives each of the `running` slots one row, then rows for its drafts, and then more for its prompt.
    pub(super) fn plan_model(&self, plan: Plan<'b>, running: Scalar<'b>) {
        let (b, scheduler) = (self.b, self.scheduler);
        let (free, first) = (b.variable(scheduler.rows()), b.load(self.state + FIRST_SLOT));
        let unread = self.written - b.peek(REQUESTS, offset_of!(Header, consumed));
        b.when(unread.at_least(RING_EVENTS - scheduler.samples - 2 * scheduler.slots), || free.set(0u32));
        b.each(scheduler.slots, |slot| self.slot(slot).set(offset_of!(Slot, rows), 0u32));
        // The head has room for no more slots than a narrow step has rows, and drafts alone are not worth a wide step.
        let held_back = free - free.min(scheduler.narrow_rows());
        free.set(free - held_back);
        // A ring is found through the version that its row writes.
        let has_trials = scheduler.is_recurrent && !scheduler.has_rings;
        let barred = if has_trials { running.min(MASK_IS_LATE) } else { MASK_IS_DUE.scalar(b) };
        self.deal_rows(first, 1, free, barred);
        if scheduler.drafter.is_some() {
            let samples = b.variable(b.variable(scheduler.samples) - running);
            b.each(scheduler.slots, |slot| self.deal_drafts(slot, free, samples));
        }
        if scheduler.rows() > scheduler.narrow_rows() {
            free.increase((self.worthwhile_rows() - scheduler.narrow_rows()).min(held_back));
        }
        self.deal_rows(first, scheduler.rows(), free, barred);

        b.each(scheduler.slots, |slot| {
            let own = self.slot(slot);
            b.when(own.get(offset_of!(Slot, rows)).differs(0u32), || {
                self.list_copy(slot, plan.copies);
                self.show_drafter(slot, plan.rows);
                b.each(own.get(offset_of!(Slot, rows)), |_| self.feed(slot, plan));
                b.when(own.get(offset_of!(Slot, fed)).equals(own.get(offset_of!(Slot, length))), || {
                    self.sample_last_row(plan, self.request(slot, offset_of!(Request, needs)));
                    if has_trials {
                        b.when(own.get(offset_of!(Slot, awaits_mask)).differs(0u32), || self.put_on_trial(slot, plan));
                    }
                    self.feed_drafts(slot, plan);
                });
            });
        });
    }

    /// Has a slot's last row store no state, and counts it as not fed.
    fn put_on_trial(&self, slot: Scalar<'b>, plan: Plan<'b>) {
        let (own, row) = (self.slot(slot), self.row(plan.rows - 1u32));
        row.set(offset_of!(Row, state_to), NO_STATE);
        own.set(offset_of!(Slot, version), row.get(offset_of!(Row, state_from)));
        own.set(offset_of!(Slot, fed), own.get(offset_of!(Slot, fed)) - 1u32);
    }

    pub(super) fn add_row(&self, plan: Plan<'b>, [slot, position, token]: [Scalar<'b>; 3]) -> Record<'b> {
        let row = self.row(plan.rows);
        row.set(offset_of!(Row, slot), slot);
        row.set(offset_of!(Row, position), position);
        row.set(offset_of!(Row, token), token);
        plan.rows.increase(1u32);
        row
    }

    pub(super) fn sample_last_row(&self, plan: Plan<'b>, needs: impl IntoScalar<'b>) {
        let entry = self.row(plan.samples);
        entry.set(offset_of!(Row, sampled_row), plan.rows - 1u32);
        entry.set(offset_of!(Row, needs), needs);
        plan.samples.increase(1u32);
    }

    /// The token at a position that the history has. The one that was sampled last is at hand.
    pub(super) fn known_token(&self, slot: Scalar<'b>, position: Scalar<'b>) -> Scalar<'b> {
        let (b, own) = (self.b, self.slot(slot));
        let token = b.variable(own.get(offset_of!(Slot, last_token)));
        let in_dram = self.lease(slot, offset_of!(Lease, length)).max(own.get(offset_of!(Slot, length)) - 1u32);
        b.when(position.less(in_dram), || token.set(self.token(slot, position)));
        token
    }

    /// The version of the state that a slot's position updates.
    fn version_at(&self, slot: Scalar<'b>, position: Scalar<'b>) -> Scalar<'b> {
        let field = self.b.variable(Lease::OFFSET + offset_of!(Lease, versions));
        for index in 0..Lease::CHECKPOINTS {
            let checkpoint = self.lease(slot, offset_of!(Lease, checkpoints) + 4 * index);
            self.b.when(position.at_least(checkpoint), || field.increase(4u32));
        }
        self.request(slot, field)
    }

    /// Lists what must be copied before a slot's next position, if anything.
    fn list_copy(&self, slot: Scalar<'b>, count: Scalar<'b>) {
        let (b, own) = (self.b, self.slot(slot));
        let (page, is_needed) = (own.get(offset_of!(Slot, copied_page)), b.variable(0u32));
        let entry = Record(b, count * size_of::<Copy>() + self.copies);
        (0..size_of::<Copy>()).step_by(4).for_each(|field| entry.set(field, 0u32));
        let list = |pair: usize, from: Scalar<'b>, to: Scalar<'b>| {
            entry.set(pair, from);
            entry.set(pair + 4, to);
            is_needed.set(1u32);
        };
        b.when(page.differs(NO_PAGE), || {
            list(offset_of!(Copy, pages), page, self.lease(slot, offset_of!(Lease, first_page)));
            own.set(offset_of!(Slot, copied_page), NO_PAGE);
        });
        if self.scheduler.has_rings {
            let fed = own.get(offset_of!(Slot, fed));
            let (from, to) = (own.get(offset_of!(Slot, version)), self.version_at(slot, fed));
            b.when(from.differs(to), || list(offset_of!(Copy, versions), from, to));
        }
        count.increase(is_needed);
    }

    /// Adds a row for a slot's next position, and counts that as fed.
    fn feed(&self, slot: Scalar<'b>, plan: Plan<'b>) {
        let own = self.slot(slot);
        let position = own.get(offset_of!(Slot, fed));
        own.set(offset_of!(Slot, fed), position + 1u32);
        let row = self.add_row(plan, [slot, position, self.known_token(slot, position)]);
        let version = self.version_at(slot, position);
        row.set(offset_of!(Row, state_from), own.get(offset_of!(Slot, version)));
        row.set(offset_of!(Row, state_to), version);
        own.set(offset_of!(Slot, version), version);
    }
}
