//! What drafting costs, and what it may gain.

use serde::Serialize;

/// The chances that a draft is right if those before it were. The middle one is near what others report for the 27B's block.
const ACCEPTANCE_RATES: [f64; 3] = [0.5, 0.85, 1.0];

#[derive(Serialize)]
pub struct Drafts {
    /// `mtp`, `lookup` or `model`.
    pub source: String,
    /// In a round.
    pub most: u32,
    /// Of DRAM.
    pub bytes: u64,
    /// How many of the first tokens can be drafted.
    pub vocabulary: u32,
    /// Estimated, like the speeds, for one sequence at a short context with all its drafts.
    pub round_s: f64,
    pub speeds: Vec<Speed>,
}

#[derive(Serialize)]
pub struct Speed {
    pub acceptance: f64,
    pub tokens_per_s: f64,
}

impl Drafts {
    pub fn of(notes: &vttc_codegen_tt::Drafts, most: u32) -> Drafts {
        let round_s = notes.estimated_round_s;
        let speeds = ACCEPTANCE_RATES.map(|acceptance| {
            let tokens: f64 = (0..=most as i32).map(|kept| acceptance.powi(kept)).sum();
            Speed { acceptance, tokens_per_s: tokens / round_s }
        });
        let (source, bytes, vocabulary) = (notes.source.clone(), notes.bytes, notes.vocabulary);
        Drafts { source, most, bytes, vocabulary, round_s, speeds: speeds.into() }
    }
}
