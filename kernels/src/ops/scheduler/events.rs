//! Takes what the model has sampled, and tells the host.

use std::mem::offset_of;

use vttc_plan::mailbox::{Candidate, Event, RECORD_BYTES, RING_EVENTS, Request, finish, needs};
use vttc_plan::steering::Steering;

use super::{EVENTS, HISTORY, MASK_IS_DUE, MASK_IS_LATE, Program, Record, Slot};
use crate::builder::{IntoScalar, Scalar};

impl<'b> Program<'b> {
    pub(super) fn take_sample(&self, sample: Scalar<'b>, slot: Scalar<'b>, event: Record<'b>) {
        let (b, outcome) = (self.b, event.get(offset_of!(Event, finish)));
        b.when(outcome.equals(finish::LATE), || self.take_back(slot));
        b.when(outcome.differs(finish::LATE), || self.if_verified(slot, || self.report(sample, slot, event)));
    }

    pub(super) fn send(&self, slot: Scalar<'b>, event: Record<'b>, reason: impl IntoScalar<'b>, bytes: u32) {
        let (b, reason) = (self.b, reason.scalar(self.b));
        event.set(offset_of!(Event, slot), slot);
        event.set(offset_of!(Event, finish), reason);
        let fed = b.variable(self.slot(slot).get(offset_of!(Slot, fed)));
        if self.scheduler.has_draft_steps() {
            self.share_only_followed(slot, fed, reason);
        }
        event.set(offset_of!(Event, fed), fed);
        b.write(EVENTS, self.written % RING_EVENTS + 1u32, 0u32, bytes, event.1);
        self.written.increase(1u32);
        b.when(reason.differs(finish::NOT_YET), || self.slot(slot).set(offset_of!(Slot, running), 0u32));
    }

    /// A row whose mask came too late is fed again when that is there.
    fn take_back(&self, slot: Scalar<'b>) {
        let own = self.slot(slot);
        // With recurrent state it was on trial, and never counted.
        if !self.scheduler.is_recurrent {
            own.set(offset_of!(Slot, fed), own.get(offset_of!(Slot, fed)) - 1u32);
        }
        own.set(offset_of!(Slot, awaits_mask), MASK_IS_LATE);
    }

    /// For a slot that has a new request or a new token.
    pub(super) fn expect_mask(&self, slot: Scalar<'b>) {
        let matters = if self.scheduler.is_recurrent { needs::MASK } else { 0 };
        let is_due = self.request(slot, offset_of!(Request, needs)) & matters;
        self.slot(slot).set(offset_of!(Slot, awaits_mask), is_due.min(MASK_IS_DUE));
    }

    /// Appends a sampled token to its slot's history, and tells the host.
    fn report(&self, sample: Scalar<'b>, slot: Scalar<'b>, event: Record<'b>) {
        let b = self.b;
        let (own, token) = (self.slot(slot), event.get(offset_of!(Event, chosen) + offset_of!(Candidate, token)));
        let length = own.get(offset_of!(Slot, length));
        let (record, offset) = self.history(slot, length);
        let staged = sample * 16u32 + offset % 16u32 + b.scratch(16 * self.scheduler.samples as usize);
        b.store(staged, token);
        b.write(HISTORY, record, offset, 4u32, staged);
        own.set(offset_of!(Slot, length), length + 1u32);
        own.set(offset_of!(Slot, last_token), token);
        self.expect_mask(slot);

        let reason = b.variable(finish::NOT_YET);
        b.when((length + 1u32).at_least(self.request(slot, offset_of!(Request, end))), || reason.set(finish::LENGTH));
        let stops = b.variable(self.request(slot, offset_of!(Request, stop_count)));
        b.when(length.less(self.request(slot, Steering::OFFSET + offset_of!(Steering, given_end))), || stops.set(0u32));
        b.each(stops, |index| {
            let stop = self.request(slot, index * 4u32 + offset_of!(Request, stop_tokens));
            b.when(stop.equals(token), || reason.set(finish::STOP_TOKEN));
        });
        self.judge_draft(slot, event, [length, token]);
        self.send(slot, event, reason, RECORD_BYTES);
    }
}
