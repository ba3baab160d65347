//! The lane programs: every op but the product of block weights, written once for card and host.

pub mod attention;
pub mod cache;
pub mod conv;
pub mod delta;
pub mod dense;
pub mod gather;
pub mod heads;
mod packed;
mod plane;
pub mod quantise;
mod recurrence;
pub mod rowwise;
pub mod sample;
pub mod scheduler;
pub mod terms;
