//! The pieces that the programs of several ops share.

pub mod ahead;
pub mod cache;
pub mod limits;
pub mod packed;
pub mod plane;
pub mod quantise;
pub mod recurrence;
pub mod rotation;
pub mod runs;
