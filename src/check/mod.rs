//! Judges a device's numbers against the f32 reference; see `docs/check.md`.

pub mod arms;
pub mod gate;
pub mod probe;
pub mod reference;
pub mod text;

pub const PROMPTS: &str = include_str!("prompts.txt");

const BAD_NOTES: &str = "the plan's notes do not describe it; compile it again";
