//! The weights that each core reads ahead from DRAM.

use serde::{Deserialize, Serialize};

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
}

impl Stream {
    /// What a step reads of it, if no phase is skipped.
    pub fn bytes(&self) -> u64 {
        self.segments.iter().fold(0, |sum, segment| sum.saturating_add(segment.bytes))
    }
}
