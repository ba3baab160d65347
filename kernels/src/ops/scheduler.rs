//! The scheduler, which runs on the leader between steps and keeps the host out of the token loop.
//!
//! It reports the last step's tokens, takes new requests, and deals the next step's rows out to the slots. Every
//! running slot gets one row, in turn if there are more slots than rows; prompts share what is left. A slot goes no
//! further than the host has given it pages for.

use std::mem::offset_of;

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::activations::MAX_TOKENS;
use vttc_plan::mailbox::{
    self, Candidate, Event, HISTORY_TOKENS, Header, Lease, NO_PAGE, RECORD_BYTES, RING_EVENTS, Request, Row, Step,
    finish, needs,
};
use vttc_plan::steering::Steering;

use super::copy::{self, COPIES, Copy};
use crate::builder::{Builder, IntoScalar, Scalar};
use crate::{CacheLayout, Items, Kernel, Name, Operand, Records, Route, RowSet, Rows, STEP};

/// What the scheduler remembers from step to step.
pub const STATE: Name = Name("state");
pub const REQUESTS: Name = Name("requests");
/// The sampler's event for each row that wanted logits.
pub const CHOICES: Name = Name("choices");
pub const HISTORY: Name = Name("history");
pub const EVENTS: Name = Name("events");

/// The state starts with these words, and has one [`Slot`] for each slot after them.
const WRITTEN: u32 = 0;
const FIRST_SLOT: u32 = 4;
const SLOTS: u32 = 64;

#[repr(C)]
struct Slot {
    serial: u32,
    running: u32,
    fed: u32,
    /// Tokens in the history.
    length: u32,
    last_token: u32,
    /// Its rows in the step being planned.
    rows: u32,
    /// 1 while it gets no row for want of its mask.
    awaits_mask: u32,
    /// The version that holds its state.
    version: u32,
    /// The page that it has yet to copy.
    copied_page: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scheduler {
    pub slots: u32,
    pub context: u32,
    /// The rows of each trace from trace 1 on, ascending.
    pub trace_rows: Vec<u32>,
    /// Whether any cache is a ring.
    pub has_rings: bool,
}

/// A record in scratch memory.
#[derive(Clone, Copy)]
struct Record<'b>(&'b Builder, Scalar<'b>);

impl<'b> Record<'b> {
    fn get(self, field: usize) -> Scalar<'b> {
        self.0.load(self.1 + field)
    }

    fn set(self, field: usize, value: impl IntoScalar<'b>) {
        self.0.store(self.1 + field, value);
    }
}

struct Program<'b> {
    b: &'b Builder,
    scheduler: &'b Scheduler,
    state: u32,
    step: u32,
    copies: u32,
    written: Scalar<'b>,
}

impl Scheduler {
    fn rows(&self) -> u32 {
        self.trace_rows.last().copied().unwrap_or(1)
    }

    /// The most rows of a trace that is not wide.
    fn narrow_rows(&self) -> u32 {
        self.trace_rows.iter().copied().rfind(|&rows| rows <= MAX_TOKENS).unwrap_or(1)
    }

    /// The most rows that can want logits.
    fn samples(&self) -> u32 {
        self.narrow_rows().min(self.slots)
    }

    fn state_bytes(&self) -> u32 {
        (SLOTS + self.slots * size_of::<Slot>() as u32).next_multiple_of(64)
    }

    fn step_bytes(&self) -> u32 {
        (size_of::<Step>() + self.rows() as usize * size_of::<Row>()).next_multiple_of(64) as u32
    }
}

/// The host's requests, as an operand.
pub(super) fn requests(slots: u32) -> Records {
    Records::list(RECORD_BYTES as usize, 1 + slots as usize)
}

/// Each slot's tokens, as an operand.
pub(super) fn history(slots: u32, context: u32) -> Records {
    Records::new(4 * HISTORY_TOKENS as usize, Rows::Fixed(slots), mailbox::history_records(context) as usize)
}

impl Kernel for Scheduler {
    fn name(&self) -> String {
        "schedule".into()
    }

    fn operands(&self) -> Vec<Operand> {
        vec![
            STEP.updated(Records::list(self.step_bytes() as usize, 1)).by(Route::Local),
            STATE.updated(Records::list(self.state_bytes() as usize, 1)),
            REQUESTS.read(requests(self.slots)).by(Route::Local),
            CHOICES.read(Records::new(RECORD_BYTES as usize, Rows::Fixed(self.samples()), 1)),
            COPIES.written(copy::list(self.slots)),
            HISTORY.updated(history(self.slots, self.context)).looked_up(),
            EVENTS.written(Records::list(RECORD_BYTES as usize, 1 + RING_EVENTS as usize)).looked_up(),
        ]
    }

    fn items(&self) -> Items {
        Items::per_step(1)
    }

    fn define(&self, b: &Builder) {
        let (state, step) = (b.scratch(self.state_bytes() as usize), b.scratch(self.step_bytes() as usize));
        let results = b.scratch((self.samples() * RECORD_BYTES) as usize);
        b.await_inputs();
        b.read(STATE, 0u32, 0u32, self.state_bytes(), state);
        b.each(b.row_count(RowSet::Sampled), |sample| {
            b.read(CHOICES, sample, 0u32, RECORD_BYTES, sample * RECORD_BYTES + results)
        });
        b.wait();
        let copies = b.scratch(self.slots as usize * size_of::<Copy>());
        let program = Program { b, scheduler: self, state, step, copies, written: b.load(state + WRITTEN) };
        b.each(b.row_count(RowSet::Sampled), |sample| {
            let event = Record(b, sample * RECORD_BYTES + results);
            let slot = b.row_field(b.row_field(sample, offset_of!(Row, sampled_row)), offset_of!(Row, slot));
            let outcome = event.get(offset_of!(Event, finish));
            b.when(outcome.equals(finish::LATE), || program.take_back(slot));
            b.when(outcome.differs(finish::LATE), || program.report(sample, slot, event));
        });
        let cancellations = b.scratch((self.slots * 16) as usize);
        b.each(self.slots, |slot| program.take_request(slot, Record(b, slot * 16u32 + cancellations)));
        program.plan_step();
        b.store(state + WRITTEN, program.written);
        // The host may read an event as soon as it is counted, so the count goes last.
        b.wait();
        b.write(EVENTS, 0u32, 0u32, 4u32, state + WRITTEN);
        b.write(STATE, 0u32, 0u32, self.state_bytes(), state);
        for done in (0..self.step_bytes()).step_by(MAX_BYTES as usize) {
            b.write(STEP, 0u32, done, (self.step_bytes() - done).min(MAX_BYTES), step + done);
        }
        b.wait();
    }
}

impl<'b> Program<'b> {
    fn slot(&self, slot: Scalar<'b>) -> Record<'b> {
        Record(self.b, slot * size_of::<Slot>() + (self.state + SLOTS))
    }

    fn row(&self, row: Scalar<'b>) -> Record<'b> {
        Record(self.b, row * size_of::<Row>() + (self.step as usize + size_of::<Step>()))
    }

    fn request(&self, slot: Scalar<'b>, field: impl IntoScalar<'b>) -> Scalar<'b> {
        self.b.peek(REQUESTS, slot * RECORD_BYTES + (field.scalar(self.b) + RECORD_BYTES))
    }

    fn lease(&self, slot: Scalar<'b>, field: usize) -> Scalar<'b> {
        self.request(slot, Lease::OFFSET + field)
    }

    /// The record and the offset of a position's token.
    fn history(&self, slot: Scalar<'b>, position: Scalar<'b>) -> (Scalar<'b>, Scalar<'b>) {
        let (record, index) = position.split(HISTORY_TOKENS);
        (slot * mailbox::history_records(self.scheduler.context) + record, index * 4u32)
    }

    fn send(&self, slot: Scalar<'b>, event: Record<'b>, reason: impl IntoScalar<'b>, bytes: u32) {
        let (b, reason) = (self.b, reason.scalar(self.b));
        event.set(offset_of!(Event, slot), slot);
        event.set(offset_of!(Event, finish), reason);
        event.set(offset_of!(Event, fed), self.slot(slot).get(offset_of!(Slot, fed)));
        b.write(EVENTS, self.written % RING_EVENTS + 1u32, 0u32, bytes, event.1);
        self.written.increase(1u32);
        b.when(reason.differs(finish::NOT_YET), || self.slot(slot).set(offset_of!(Slot, running), 0u32));
    }

    /// A row whose mask came too late is fed again when that is there.
    fn take_back(&self, slot: Scalar<'b>) {
        let own = self.slot(slot);
        own.set(offset_of!(Slot, fed), own.get(offset_of!(Slot, fed)) - 1u32);
        own.set(offset_of!(Slot, awaits_mask), 1u32);
    }

    fn await_mask_if_it_comes_first(&self, slot: Scalar<'b>) {
        let comes_first = self.request(slot, offset_of!(Request, needs)) & needs::MASK_FIRST;
        self.slot(slot).set(offset_of!(Slot, awaits_mask), comes_first.min(1u32));
    }

    /// Appends a sampled token to its slot's history, and tells the host.
    fn report(&self, sample: Scalar<'b>, slot: Scalar<'b>, event: Record<'b>) {
        let b = self.b;
        let (own, token) = (self.slot(slot), event.get(offset_of!(Event, chosen) + offset_of!(Candidate, token)));
        let length = own.get(offset_of!(Slot, length));
        let (record, offset) = self.history(slot, length);
        let staged = sample * 16u32 + offset % 16u32 + b.scratch(16 * self.scheduler.samples() as usize);
        b.store(staged, token);
        b.write(HISTORY, record, offset, 4u32, staged);
        own.set(offset_of!(Slot, length), length + 1u32);
        own.set(offset_of!(Slot, last_token), token);
        self.await_mask_if_it_comes_first(slot);

        let reason = b.variable(finish::NOT_YET);
        b.when((length + 1u32).at_least(self.request(slot, offset_of!(Request, end))), || reason.set(finish::LENGTH));
        let stops = b.variable(self.request(slot, offset_of!(Request, stop_count)));
        b.when(length.less(self.request(slot, Steering::OFFSET + offset_of!(Steering, given_end))), || stops.set(0u32));
        b.each(stops, |index| {
            let stop = self.request(slot, index * 4u32 + offset_of!(Request, stop_tokens));
            b.when(stop.equals(token), || reason.set(finish::STOP_TOKEN));
        });
        self.send(slot, event, reason, RECORD_BYTES);
    }

    fn take_request(&self, slot: Scalar<'b>, cancellation: Record<'b>) {
        let (b, own) = (self.b, self.slot(slot));
        let serial = self.request(slot, offset_of!(Request, serial));
        b.when(serial.differs(own.get(offset_of!(Slot, serial))), || {
            // The rest of the request was written before its serial, but may be in the cache from before that.
            b.wait();
            own.set(offset_of!(Slot, serial), serial);
            own.set(offset_of!(Slot, running), 1u32);
            own.set(offset_of!(Slot, fed), self.request(slot, offset_of!(Request, start)));
            own.set(offset_of!(Slot, length), self.lease(slot, offset_of!(Lease, length)));
            own.set(offset_of!(Slot, version), self.lease(slot, offset_of!(Lease, version)));
            own.set(offset_of!(Slot, copied_page), self.lease(slot, offset_of!(Lease, copied_page)));
            self.await_mask_if_it_comes_first(slot);
        });
        b.when(own.get(offset_of!(Slot, awaits_mask)).differs(0u32), || {
            let mask_for = self.request(slot, Steering::OFFSET + offset_of!(Steering, mask_for));
            b.when(mask_for.equals(own.get(offset_of!(Slot, length))), || own.set(offset_of!(Slot, awaits_mask), 0u32));
        });
        b.when(own.get(offset_of!(Slot, running)).differs(0u32), || {
            let cancelled = self.request(slot, offset_of!(Request, cancelled));
            b.when(cancelled.equals(serial), || self.send(slot, cancellation, finish::CANCELLED, 16));
        });
    }

    /// How many positions a slot could feed in this step.
    fn ready(&self, slot: Scalar<'b>) -> Scalar<'b> {
        let (b, own) = (self.b, self.slot(slot));
        let ready = b.variable(0u32);
        b.when(own.get(offset_of!(Slot, awaits_mask)).less(own.get(offset_of!(Slot, running))), || {
            let fed = own.get(offset_of!(Slot, fed));
            let end = b.variable(own.get(offset_of!(Slot, length)).min(self.lease(slot, offset_of!(Lease, room))));
            if self.scheduler.has_rings {
                // A step must not overwrite what its first row sees, and rings change version only between steps.
                let pages = CacheLayout::step_pages(self.scheduler.rows());
                end.set(end.min((fed / CacheLayout::PAGE + pages) * CacheLayout::PAGE));
                for index in 0..Lease::CHECKPOINTS {
                    let checkpoint = self.lease(slot, offset_of!(Lease, checkpoints) + 4 * index);
                    b.when(fed.less(checkpoint), || end.set(end.min(checkpoint)));
                }
            }
            ready.set(end - fed);
        });
        ready
    }

    /// Gives each running slot one row, then more for its prompt, while there are any. The next step starts
    /// behind the slot that was served last.
    fn deal_rows(&self, free: Scalar<'b>) {
        let (b, slots) = (self.b, self.scheduler.slots);
        let first = b.load(self.state + FIRST_SLOT);
        b.each(slots, |slot| self.slot(slot).set(offset_of!(Slot, rows), 0u32));
        // The head has room for no more slots than a narrow step has rows.
        let held_back = free - free.min(self.scheduler.narrow_rows());
        for most in [1, self.scheduler.rows()] {
            free.set(if most == 1 { free - held_back } else { free + held_back });
            b.each(slots, |turn| {
                let slot = (first + turn) % slots;
                let own = self.slot(slot);
                let given = own.get(offset_of!(Slot, rows));
                let more = (self.ready(slot).min(given.max(u32::from(most == 1)) * most) - given).min(free);
                own.set(offset_of!(Slot, rows), given + more);
                free.set(free - more);
                b.when(more.differs(0u32), || b.store(self.state + FIRST_SLOT, slot + 1u32));
            });
        }
    }

    fn plan_step(&self) {
        let (b, scheduler) = (self.b, self.scheduler);
        let free = b.variable(scheduler.rows());
        let unread = self.written - b.peek(REQUESTS, offset_of!(Header, consumed));
        b.when(unread.at_least(RING_EVENTS - scheduler.samples() - 2 * scheduler.slots), || free.set(0u32));
        self.deal_rows(free);

        let (rows, samples, copies) = (b.variable(0u32), b.variable(0u32), b.variable(0u32));
        b.each(scheduler.slots, |slot| {
            b.when(self.slot(slot).get(offset_of!(Slot, rows)).differs(0u32), || self.list_copy(slot, copies));
            b.each(self.slot(slot).get(offset_of!(Slot, rows)), |_| {
                self.fill_row(slot, self.row(rows));
                let own = self.slot(slot);
                b.when(own.get(offset_of!(Slot, fed)).equals(own.get(offset_of!(Slot, length))), || {
                    self.row(samples).set(offset_of!(Row, sampled_row), rows);
                    self.row(samples).set(offset_of!(Row, needs), self.request(slot, offset_of!(Request, needs)));
                    samples.increase(1u32);
                });
                rows.increase(1u32);
            });
        });
        b.store(self.step + offset_of!(Step, copies) as u32, copies);
        b.when(copies.differs(0u32), || b.write(COPIES, 0u32, 0u32, copies * size_of::<Copy>(), self.copies));
        // The trace of one row copies nothing.
        let (trace, width) = (b.variable(0u32), rows.max(copies.min(1u32) * 2u32));
        for (index, fewer) in [0].iter().chain(&scheduler.trace_rows).take(scheduler.trace_rows.len()).enumerate() {
            b.when(width.at_least(fewer + 1), || trace.set(index + 1));
        }
        for (field, value) in
            [(offset_of!(Step, trace), trace), (offset_of!(Step, rows), rows), (offset_of!(Step, samples), samples)]
        {
            b.store(self.step + field as u32, value);
        }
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

    /// Describes a slot's next position, and counts it as fed.
    fn fill_row(&self, slot: Scalar<'b>, row: Record<'b>) {
        let (b, own) = (self.b, self.slot(slot));
        let position = own.get(offset_of!(Slot, fed));
        own.set(offset_of!(Slot, fed), position + 1u32);
        row.set(offset_of!(Row, slot), slot);
        row.set(offset_of!(Row, position), position);
        row.set(offset_of!(Row, token), own.get(offset_of!(Slot, last_token)));
        b.when(position.less(self.lease(slot, offset_of!(Lease, length))), || {
            // These tokens are only in DRAM. Sixteen of them come at a time.
            let (tokens, (record, offset)) = (b.scratch(64), self.history(slot, position));
            b.read(HISTORY, record, offset & !63u32, 64u32, tokens);
            b.wait();
            row.set(offset_of!(Row, token), b.load(offset % 64u32 + tokens));
        });
        let version = self.version_at(slot, position);
        row.set(offset_of!(Row, state_from), own.get(offset_of!(Slot, version)));
        row.set(offset_of!(Row, state_to), version);
        own.set(offset_of!(Slot, version), version);
    }
}
