//! The records that the host and the resident scheduler exchange, all of little-endian words.
//!
//! The host puts a prompt in a slot's history, writes its [`Request`] and then changes the request's serial. The
//! device feeds the prompt, generates until it meets a stop token or the limit, and appends an [`Event`] per token.
//! A [`Lease`] beside the request says which parts of the pool the slot may use.

use std::ops::RangeInclusive;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The size of a [`Header`], a [`Request`] and an [`Event`].
pub const RECORD_BYTES: u32 = 256;
pub const MAX_STOP_TOKENS: usize = 16;
pub const MAX_TOP_LOGPROBS: usize = 20;
/// Record 0 of the events starts with how many have been written; event n is in record `1 + n % RING_EVENTS`.
pub const RING_EVENTS: u32 = 1024;
/// Tokens in a record of the history. Each slot has [`history_records`] of them.
pub const HISTORY_TOKENS: u32 = 256;

/// The positions in a page of the KV cache. Word `slot * pages_per_slot + n` of the page table has a slot's nth page.
pub const PAGE_POSITIONS: u32 = 128;
/// As a [`Row::state_to`]: what the row makes of the state is not stored.
pub const NO_STATE: u32 = u32::MAX;
/// As a [`Lease::copied_page`].
pub const NO_PAGE: u32 = u32::MAX;

/// The most tokens that a round guesses.
pub const MAX_DRAFTS: u32 = 7;

/// The names of a plan's ports.
pub mod port {
    pub const REQUESTS: &str = "requests";
    pub const EVENTS: &str = "events";
    pub const HISTORY: &str = "history";
    pub const STEP: &str = "step";
    /// The page table. Only a plan with a KV cache has it.
    pub const PAGES: &str = "pages";
    /// Each slot's [mask and biases](crate::steering). A plan of format 1 lacks it.
    pub const STEERING: &str = "steering";
    /// Each slot's [table of its own history](crate::lookup). Only a plan that drafts by lookup has it.
    pub const LOOKUP: &str = "lookup";
}

pub fn history_records(context: u32) -> u32 {
    context / HISTORY_TOKENS + 1
}

/// Record 0 of the requests. Slot n has record `1 + n`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// How many events the host has read.
    pub consumed: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    /// A new value hands the request over. The host leaves the rest alone until the slot has finished.
    pub serial: u32,
    /// Equal to `serial`: finish now.
    pub cancelled: u32,
    /// The first position to feed. Earlier ones are in the cache already.
    pub start: u32,
    pub prompt_end: u32,
    /// Finish when the history has this many tokens.
    pub end: u32,
    /// Only format 1, which has no [`Lease`], reads these two. Positions before `checkpoint` update the slot's version
    /// `kept_version` of the recurrent state, and later ones its other version.
    pub checkpoint: u32,
    pub kept_version: u32,
    pub stop_count: u32,
    pub stop_tokens: [u32; MAX_STOP_TOKENS],
    pub sampling: Sampling,
    /// [`Sampling::needs`].
    pub needs: u32,
}

/// What the host lends a slot of the pool. It is handed over with the [`Request`].
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Lease {
    /// The positions that the page table has pages for. The slot waits there, until the host raises this.
    pub room: u32,
    /// Tokens in the history. It is more than the prompt if the request was set aside before.
    pub length: u32,
    /// The first step begins by copying this page to `first_page`, which is that of [`Request::start`].
    pub copied_page: u32,
    pub first_page: u32,
    /// The version that holds the state at [`Request::start`].
    pub version: u32,
    /// Positions before the nth checkpoint update the nth of these versions, and the rest update the last.
    pub checkpoints: [u32; Lease::CHECKPOINTS],
    pub versions: [u32; Lease::CHECKPOINTS + 1],
    /// One of [`drafting`].
    pub drafting: u32,
}

pub mod drafting {
    /// As many drafts as are likely to pay.
    pub const ADAPTIVE: u32 = 0;
    /// The drafter does not even follow the sequence.
    pub const OFF: u32 = 1;
    /// For benchmarks: each step, from the first, has all its drafts, and keeps them whether or not they are right.
    pub const TIMED: u32 = 2;
    /// As `ADAPTIVE`, but no later job is expected to take up from this one, so a drafter need not catch up at its end.
    pub const LAST_TURN: u32 = 3;
}

impl Lease {
    /// Where it is in a slot's record of the requests.
    pub const OFFSET: usize = RECORD_BYTES as usize - size_of::<Lease>();
    pub const CHECKPOINTS: usize = 2;
}

#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// How many of the likeliest tokens to report, at most [`MAX_TOP_LOGPROBS`].
    pub top_logprobs: u32,
    pub seed: [u32; 2],
}

/// The bits that say what a row needs beyond its likeliest token.
pub mod needs {
    pub const DRAW: u32 = 1;
    pub const PENALTIES: u32 = 2;
    pub const TOP_LOGPROBS: u32 = 4;
    /// The rest are for [`crate::steering`].
    pub const BIASES: u32 = 8;
    pub const MASK: u32 = 16;
    pub const GIVEN: u32 = 32;
    /// With any of these, the row's scores are not its logits.
    pub const SCORES: u32 = PENALTIES | BIASES | MASK;
}

impl Sampling {
    /// What a device takes.
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=100.0;
    pub const PROBABILITIES: RangeInclusive<f32> = 0.0..=1.0;
    pub const REPETITION_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;
    /// For presence and for frequency.
    pub const PENALTIES: RangeInclusive<f32> = -100.0..=100.0;

    /// A set of [`needs`].
    pub fn needs(&self) -> u32 {
        let penalties = [self.repetition_penalty, self.presence_penalty, self.frequency_penalty] != [1.0, 0.0, 0.0];
        (u32::from(self.temperature > 0.0) * needs::DRAW)
            | (u32::from(penalties) * needs::PENALTIES)
            | (u32::from(self.top_logprobs > 0) * needs::TOP_LOGPROBS)
    }
}

impl Default for Sampling {
    /// Greedy, with no penalties.
    fn default() -> Sampling {
        Sampling {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            top_logprobs: 0,
            seed: [0; 2],
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Event {
    pub slot: u32,
    /// One of [`finish`].
    pub finish: u32,
    /// How many positions of the slot have been fed.
    pub fed: u32,
    pub top_count: u32,
    pub chosen: Candidate,
    pub top: [Candidate; MAX_TOP_LOGPROBS],
    /// On the first token of a round: how many drafts the round had.
    pub drafted: u32,
    /// 1 if the token was drafted.
    pub accepted: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Candidate {
    pub token: u32,
    /// By the model's own distribution, before penalties and temperature.
    pub logprob: f32,
}

pub mod finish {
    pub const NOT_YET: u32 = 0;
    pub const STOP_TOKEN: u32 = 1;
    pub const LENGTH: u32 = 2;
    /// The event carries no token.
    pub const CANCELLED: u32 = 3;
    /// Only from the sampler to the scheduler: the row's mask was not there, so it has no token.
    pub const LATE: u32 = 4;
}

/// What the scheduler broadcasts. It is followed by a [`Row`] for each row of the longest trace.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Step {
    /// The trace to run, or 0 to halt.
    pub trace: u32,
    pub rows: u32,
    pub samples: u32,
    /// How many slots begin this step with a copy of a page or of their windows.
    pub copies: u32,
    pub unused: [u32; 4],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    pub slot: u32,
    /// The versions of the state to read and to write. In a drafter's step, `state_from` says where the row's previous
    /// hidden values are.
    pub state_from: u32,
    pub state_to: u32,
    /// In entry n: the row that is the nth to want logits.
    pub sampled_row: u32,
    /// In entry n: the [`Request::needs`] of that row's slot.
    pub needs: u32,
    pub unused: u32,
}

impl Row {
    /// Where the nth is in the step.
    #[inline]
    pub const fn offset(index: usize) -> usize {
        size_of::<Step>() + index * size_of::<Row>()
    }

    /// `None` if the step is too short to have it.
    pub fn of_step(step: &[u8], index: u32) -> Option<Row> {
        Some(Row::read_from_prefix(step.get(Row::offset(index as usize)..)?).ok()?.0)
    }
}
