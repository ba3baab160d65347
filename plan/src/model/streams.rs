//! The weights that each core reads ahead from DRAM.

use serde::{Deserialize, Serialize};

use super::Word;

/// The weights of one core. They lie in one bank, and each [`super::Phase`] names the segments that it takes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stream {
    pub bank: u32,
    /// Every core has equally many. Some may be empty.
    pub segments: Vec<Segment>,
}

/// Weights that lie back to back, in the order in which the core multiplies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub offset: u64,
    pub bytes: u64,
    /// With a choice, alternative n starts at `offset + n * bytes`.
    pub choice: Option<Choice>,
}

/// One of several matrices of the same shape, picked while the step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Choice {
    pub by: Word,
    pub alternatives: u32,
}

impl Choice {
    /// The alternative for a value of the word. Too large a value means the last, so none leads outside the weights.
    pub fn alternative(self, word: u32) -> u32 {
        word.min(self.alternatives.saturating_sub(1))
    }
}

impl Stream {
    /// What a step reads of it, if no phase is skipped.
    pub fn bytes(&self) -> u64 {
        self.segments.iter().fold(0, |sum, segment| sum.saturating_add(segment.bytes))
    }
}
