//! Loads and replays plans.

pub mod chip;
