//! Judges a device's numbers against the f32 reference; see `docs/check.md`.

pub mod arms;
pub mod bisect;
pub mod drafts;
pub mod dump;
pub mod gate;
pub mod html;
pub mod probe;
pub mod record;
pub mod reference;
pub mod routing;
pub mod run_file;
#[cfg(test)]
mod tests;
pub mod text;

use serde::Serialize;

use self::bisect::{Bisection, Verdict};
use self::gate::Gate;

pub const PROMPTS: &str = include_str!("prompts.txt");

const BAD_NOTES: &str = "the plan's notes do not describe it; compile it again";

#[derive(Serialize)]
pub struct Findings {
    pub passed: bool,
    /// `None` for another engine's tokens.
    device: Option<String>,
    #[serde(flatten)]
    gate: Gate,
    pub bisection: Option<Bisected>,
    #[serde(skip_serializing_if = "Option::is_none")]
    drafts: Option<drafts::Findings>,
}

#[derive(Serialize)]
pub struct Bisected {
    /// Both are counted from 1.
    pub prompt: usize,
    pub token: usize,
    #[serde(flatten)]
    pub bisection: Bisection,
}

impl Findings {
    pub fn new(device: Option<String>, gate: Gate, bisection: Option<Bisected>) -> Findings {
        let sound = bisection.as_ref().is_none_or(|own| matches!(own.bisection.verdict, Verdict::DiffuseDrift { .. }));
        Findings { passed: gate.passed() && sound, device, gate, bisection, drafts: None }
    }

    pub fn with_drafts(self, drafts: Option<drafts::Findings>) -> Findings {
        Findings { passed: self.passed && drafts.as_ref().is_none_or(|drafts| drafts.passed), drafts, ..self }
    }
}
