//! The scheduler, which runs on the leader between steps and keeps the host out of the token loop.
//!
//! It reports the last step's tokens, takes new requests, and deals the next step's rows out to the slots. Every
//! running slot gets one row, in turn if there are more slots than rows; prompts share what is left. A slot goes no
//! further than the host has given it pages for.
//!
//! In a plan with [`drafts`], the steps of a drafter may come between those of the model.

mod drafter;
mod drafts;
mod events;
mod lookup;
mod rows;

use std::mem::offset_of;

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::activations::MAX_TOKENS;
use vttc_plan::mailbox::{
    self, HISTORY_TOKENS, Lease, MAX_DRAFTS, RECORD_BYTES, RING_EVENTS, Request, Row, Step, finish,
};
use vttc_plan::steering::Steering;

use super::copy::{self, COPIES, Copy};
use crate::builder::{Builder, IntoScalar, Scalar};
use crate::{Items, Kernel, Name, Operand, Records, Route, RowSet, Rows, STEP};

/// What the scheduler remembers from step to step.
pub const STATE: Name = Name("state");
pub const REQUESTS: Name = Name("requests");
/// The sampler's event for each row that wanted logits.
pub const CHOICES: Name = Name("choices");
pub const HISTORY: Name = Name("history");
pub const EVENTS: Name = Name("events");
pub const LOOKUP: Name = Name("lookup");

/// The state starts with these words, and has one [`Slot`] for each slot after them.
const WRITTEN: u32 = 0;
const FIRST_SLOT: u32 = 4;
/// 1 if the step is a drafter's.
const IS_DRAFTING: u32 = 8;
const SLOTS: u32 = 64;

/// A slot with recurrent state is waiting for its next mask. Beside other slots it does not sit a step out: its row goes *on
/// trial*, storing no state, and is fed again in its next step as a draft is. Alone it waits, which costs less.
const MASK_IS_DUE: u32 = 1;
/// The sampler has come before the mask, and the slot gets no row until that is there.
const MASK_IS_LATE: u32 = 2;

/// The history is read so many tokens at a time.
const LINE_TOKENS: u32 = 16;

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
    /// 0, or while it lacks a mask that matters to its next row, [`MASK_IS_DUE`] or [`MASK_IS_LATE`].
    awaits_mask: u32,
    /// The version that holds its state.
    version: u32,
    /// The page that it has yet to copy.
    copied_page: u32,
    round: Round,
}

/// What a slot knows of its drafts.
#[repr(C)]
struct Round {
    /// Its [`Lease::drafting`], which the host may overwrite once the request has ended.
    drafting: u32,
    /// 1 if the slot has new tokens, and has yet to decide on drafts to follow them.
    is_due: u32,
    /// How many drafts it wants, how many it has, how many are in the model's step, and how many tokens that has given.
    wanted: u32,
    made: u32,
    verified: u32,
    reported: u32,
    drafts: [u32; MAX_DRAFTS as usize],
    /// The drafts that were right of late, and those that were tried, with the older ones counting less.
    hits: u32,
    trials: u32,
    /// How many more tokens go without drafts, and how many will the next time that drafts do not pay.
    pause: u32,
    next_pause: u32,
    /// The positions that the drafter has taken in, and those that it could.
    followed: u32,
    known: u32,
    /// The first position of the slot in the model's last step, and its row there.
    first_position: u32,
    first_row: u32,
    /// Its last row in the drafter's last step.
    last_row: u32,
    /// How far back the last lookup found its match.
    distance: u32,
}

/// Where drafts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drafter {
    Lookup,
    /// A graph that takes the model's hidden values, and so must follow each step of a prompt at once.
    Block,
    Model,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scheduler {
    pub slots: u32,
    pub context: u32,
    /// The rows of each trace from trace 1 on, ascending.
    pub trace_rows: Vec<u32>,
    /// Whether any cache is a ring.
    pub has_rings: bool,
    /// Whether a position updates state, and so cannot be taken back.
    pub is_recurrent: bool,
    /// Whether each row of a step makes it read more weights.
    pub has_experts: bool,
    /// The most rows of a step that can want logits.
    pub samples: u32,
    /// A drafter with a graph has as many traces as the model, after those.
    pub drafter: Option<Drafter>,
    pub drafts: u32,
    /// Absent if no step is long enough to hold other sequences up.
    pub pace: Option<Pace>,
}

/// How many rows a step may have while some sequence decodes: `budget / (row + depth / 1024 * per_depth)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    pub budget: u32,
    pub row: u32,
    pub per_depth: u32,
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
    /// A line of the history, and after it a word that says which.
    line: u32,
    written: Scalar<'b>,
}

impl Scheduler {
    /// Two narrow steps are quicker than a wide one, which must fold every tile.
    pub const MOST_FOR_NARROW_STEPS: u32 = 2 * MAX_TOKENS;

    fn rows(&self) -> u32 {
        self.trace_rows.last().copied().unwrap_or(1)
    }

    /// The most rows of a trace that is not wide.
    fn narrow_rows(&self) -> u32 {
        self.trace_rows.iter().copied().rfind(|&rows| rows <= MAX_TOKENS).unwrap_or(1)
    }

    fn has_draft_steps(&self) -> bool {
        matches!(self.drafter, Some(Drafter::Block | Drafter::Model))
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
        let mut operands = vec![
            STEP.updated(Records::list(self.step_bytes() as usize, 1)).by(Route::Local),
            STATE.updated(Records::list(self.state_bytes() as usize, 1)),
            REQUESTS.read(requests(self.slots)).by(Route::Local),
            CHOICES.read(Records::new(RECORD_BYTES as usize, Rows::Fixed(self.samples), 1)),
            COPIES.written(copy::list(self.slots)),
            HISTORY.updated(history(self.slots, self.context)).looked_up(),
            EVENTS.written(Records::list(RECORD_BYTES as usize, 1 + RING_EVENTS as usize)).looked_up(),
        ];
        operands.extend((self.drafter == Some(Drafter::Lookup)).then(|| LOOKUP.updated(self.tables()).looked_up()));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(1)
    }

    fn define(&self, b: &Builder) {
        let (state, step) = (b.scratch(self.state_bytes() as usize), b.scratch(self.step_bytes() as usize));
        let results = b.scratch((self.samples * RECORD_BYTES) as usize);
        b.await_inputs();
        b.read(STATE, 0u32, 0u32, self.state_bytes(), state);
        b.each(b.row_count(RowSet::Sampled), |sample| {
            b.read(CHOICES, sample, 0u32, RECORD_BYTES, sample * RECORD_BYTES + results)
        });
        b.wait();
        let copies = b.scratch(self.slots as usize * size_of::<Copy>());
        let line = b.scratch(4 * LINE_TOKENS as usize + 4);
        b.store(line + 4 * LINE_TOKENS, -1);
        let program = Program { b, scheduler: self, state, step, copies, line, written: b.load(state + WRITTEN) };
        let is_drafting = if self.has_draft_steps() { b.load(state + IS_DRAFTING) } else { 0u32.scalar(b) };
        b.each(b.row_count(RowSet::Sampled), |sample| {
            let event = Record(b, sample * RECORD_BYTES + results);
            let slot = b.row_field(b.row_field(sample, offset_of!(Row, sampled_row)), offset_of!(Row, slot));
            b.when(is_drafting.equals(0u32), || program.take_sample(sample, slot, event));
            b.when(is_drafting.differs(0u32), || program.take_draft(slot, event));
        });
        let (cancellations, running) = (b.scratch((self.slots * 16) as usize), b.variable(0u32));
        b.each(self.slots, |slot| {
            program.take_request(slot, Record(b, slot * 16u32 + cancellations));
            running.increase(program.slot(slot).get(offset_of!(Slot, running)));
        });
        if self.drafter.is_some() {
            b.each(self.slots, |slot| program.begin_round(slot, running));
        }

        let plan = Plan { rows: b.variable(0u32), samples: b.variable(0u32), copies: b.variable(0u32) };
        if self.has_draft_steps() {
            program.plan_drafter(plan);
            is_drafting.set(plan.rows.min(1u32));
            b.store(state + IS_DRAFTING, is_drafting);
        }
        b.when(is_drafting.equals(0u32), || program.plan_model(plan, running));
        program.announce(plan, is_drafting);
    }
}

/// The counts of the step being planned.
#[derive(Clone, Copy)]
struct Plan<'b> {
    rows: Scalar<'b>,
    samples: Scalar<'b>,
    copies: Scalar<'b>,
}

impl<'b> Program<'b> {
    fn slot(&self, slot: Scalar<'b>) -> Record<'b> {
        Record(self.b, slot * size_of::<Slot>() + (self.state + SLOTS))
    }

    fn round(&self, slot: Scalar<'b>) -> Record<'b> {
        Record(self.b, slot * size_of::<Slot>() + ((self.state + SLOTS) as usize + offset_of!(Slot, round)))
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

    /// A token of a slot's history. This step's tokens must have been sent there.
    fn token(&self, slot: Scalar<'b>, position: Scalar<'b>) -> Scalar<'b> {
        let (b, (record, offset)) = (self.b, self.history(slot, position));
        let (start, held) = (offset & !(4 * LINE_TOKENS - 1), self.line + 4 * LINE_TOKENS);
        let wanted = record * (HISTORY_TOKENS / LINE_TOKENS) + start / (4 * LINE_TOKENS);
        b.when(wanted.differs(b.load(held)), || {
            b.wait();
            b.read(HISTORY, record, start, 4 * LINE_TOKENS, self.line);
            b.store(held, wanted);
            b.wait();
        });
        b.load(offset - start + self.line)
    }

    /// Writes one word, and waits for it to land.
    fn put(&self, operand: Name, (record, offset): (Scalar<'b>, Scalar<'b>), word: Scalar<'b>) {
        let staged = offset % 16u32 + self.b.scratch(16);
        self.b.store(staged, word);
        self.b.write(operand, record, offset, 4u32, staged);
        self.b.wait();
    }

    /// Chooses the narrowest trace that will do, and sends everything off.
    fn announce(&self, Plan { rows, samples, copies }: Plan<'b>, is_drafting: Scalar<'b>) {
        let (b, scheduler, widths) = (self.b, self.scheduler, &self.scheduler.trace_rows);
        b.when(copies.differs(0u32), || b.write(COPIES, 0u32, 0u32, copies * size_of::<Copy>(), self.copies));
        // The trace of one row copies nothing.
        let (trace, width) = (b.variable(0u32), rows.max(copies.min(1u32) * 2u32));
        for (index, fewer) in [0].iter().chain(widths).take(widths.len()).enumerate() {
            b.when(width.at_least(fewer + 1), || trace.set(index + 1));
        }
        let step = Record(b, self.step.scalar(b));
        step.set(offset_of!(Step, trace), trace + is_drafting * widths.len());
        step.set(offset_of!(Step, rows), rows);
        step.set(offset_of!(Step, samples), samples);
        step.set(offset_of!(Step, copies), copies);

        b.store(self.state + WRITTEN, self.written);
        // The host may read an event as soon as it is counted, so the count goes last. It may then also give the slot's
        // pages away, so the count waits until the drafter is done with them.
        b.wait();
        b.when(is_drafting.equals(0u32), || b.write(EVENTS, 0u32, 0u32, 4u32, self.state + WRITTEN));
        b.write(STATE, 0u32, 0u32, scheduler.state_bytes(), self.state);
        let used = rows * size_of::<Row>() + size_of::<Step>();
        for done in (0..scheduler.step_bytes()).step_by(MAX_BYTES as usize) {
            b.when(used.at_least(done + 1), || {
                b.write(STEP, 0u32, done, (used - done).min(MAX_BYTES), self.step + done)
            });
        }
        b.wait();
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
            self.expect_mask(slot);
            self.forget_drafts(slot);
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
}
