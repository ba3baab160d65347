//! Speed: by the wall clock on any device, or by the emulator's clock.

mod emulated;
mod prompt;
mod timeline;
mod wall;

use serde::Serialize;
use vttc_plan::Manifest;
use vttc_plan::mailbox::drafting;
use vttc_runtime::Job;

pub use emulated::emulate;
pub use wall::measure;

pub const DECODE_TOKENS: usize = 64;
pub const ROUNDS: usize = 12;
pub const PREFILL_TOKENS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// One sequence, a token at a time
    Decode,
    /// One prompt
    Prefill,
    /// A sequence in each slot, a token at a time
    Batch,
    /// One sequence, a round at a time, with all its drafts accepted
    Round,
}

#[derive(Clone)]
pub struct Settings {
    pub depth: usize,
    /// The tokens of a whole prompt to time.
    pub prompt: Option<usize>,
    /// On `emu`: run every layer of each of that prompt's steps.
    pub whole: bool,
    pub eager: bool,
    pub route: vttc_runtime::Route,
    pub phases: Vec<Phase>,
}

impl Settings {
    pub fn prompt_tokens(&self) -> usize {
        self.prompt.unwrap_or(PREFILL_TOKENS)
    }

    /// The jobs of a phase. They start at the depth, as if the cache held what comes before.
    fn jobs(&self, phase: Phase, manifest: &Manifest) -> Vec<Job> {
        let (round, is_replayed) = (1 + manifest.drafts as usize, manifest.is_recurrent());
        let (prompt, tokens, drafting) = match phase {
            Phase::Prefill => (self.prompt_tokens(), 1, drafting::ADAPTIVE),
            Phase::Decode | Phase::Batch => (1, DECODE_TOKENS, drafting::OFF),
            // With recurrent state a round also feeds the tokens of the one before.
            Phase::Round => (if is_replayed { round } else { 1 }, ROUNDS * round, drafting::TIMED),
        };
        let ids = (0..(self.depth + prompt) as u32).map(|index| index.wrapping_mul(7919) % manifest.vocabulary_size);
        let mut job = Job::new(ids.collect(), tokens);
        (job.skip, job.drafting) = (self.depth, drafting);
        vec![job; if phase == Phase::Batch { manifest.slots as usize } else { 1 }]
    }
}

#[derive(Default, Serialize)]
pub struct Figures {
    device: String,
    /// `measured`, `simulated` or `emulated`.
    basis: &'static str,
    /// How several chips were timed, if not all were run.
    #[serde(skip_serializing_if = "Option::is_none")]
    chips_method: Option<String>,
    /// How the experts were chosen, if not by the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    experts: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    decode_tokens_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prefill_tokens_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_token_s: Option<f64>,
    /// What was timed of a prompt, if not all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    batch_tokens_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    round_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    roofline_tokens_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    steps: Vec<StepTime>,
}

/// Where one emulated step's clocks went.
#[derive(Serialize)]
struct StepTime {
    phase: Phase,
    clocks: u64,
    by_cause: Causes,
    by_op: Vec<OpTime>,
}

/// Shares of the time, averaged over the cores.
#[derive(Serialize)]
struct Causes {
    compute: f64,
    dram: f64,
    waiting: f64,
}

/// The stages of this name in all layers, from one barrier's release to the next.
#[derive(Serialize)]
struct OpTime {
    name: String,
    stages: u64,
    clocks: u64,
    /// What the busiest core of each spent computing.
    compute_clocks: u64,
}

impl Figures {
    /// Notes that so many tokens, or rounds, took this long.
    fn note(&mut self, phase: Phase, count: f64, seconds: f64) {
        match phase {
            Phase::Decode => self.decode_tokens_per_s = Some(count / seconds),
            Phase::Prefill => self.prefill_tokens_per_s = Some(count / seconds),
            Phase::Batch => self.batch_tokens_per_s = Some(count / seconds),
            Phase::Round => self.round_s = Some(seconds / count),
        }
    }
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let experts = self.experts.map(|how| format!(", with the experts {how}")).unwrap_or_default();
        writeln!(f, "{} on {}{experts}", self.basis, self.device)?;
        self.chips_method.iter().try_for_each(|method| writeln!(f, "{method}"))?;
        let rates = [
            ("decode", self.decode_tokens_per_s),
            ("prefill", self.prefill_tokens_per_s),
            ("batch", self.batch_tokens_per_s),
        ];
        for (name, rate) in rates.into_iter().filter_map(|(name, rate)| Some((name, rate?))) {
            write!(f, "{name:8}{rate:9.1} tokens/s")?;
            match self.roofline_tokens_per_s.filter(|_| name == "decode") {
                Some(roofline) => writeln!(f, ", {:.1}% of the roofline of {roofline:.1}", 100.0 * rate / roofline)?,
                None => writeln!(f)?,
            }
        }
        if let Some(seconds) = self.round_s {
            writeln!(f, "round   {:9.2} ms", 1000.0 * seconds)?;
        }
        if let Some(seconds) = self.first_token_s {
            let method = self.prompt_method.as_ref().map_or(String::new(), |method| format!(", {method}"));
            writeln!(f, "the first token comes after {seconds:.3} s{method}")?;
        }
        for StepTime { phase, clocks, by_cause, by_op } in &self.steps {
            let [compute, dram, waiting] =
                [by_cause.compute, by_cause.dram, by_cause.waiting].map(|share| 100.0 * share);
            let phase = rates.get(*phase as usize).map_or("round", |(name, _)| name);
            writeln!(
                f,
                "\na {phase} step: {clocks} clocks; {compute:.0}% compute, {dram:.0}% DRAM, {waiting:.0}% waiting for other cores"
            )?;
            writeln!(f, " share  stages  clocks each  busiest core  ops")?;
            for op in by_op {
                let (share, each, busiest) =
                    (100.0 * op.clocks as f64 / *clocks as f64, op.clocks / op.stages, op.compute_clocks / op.stages);
                writeln!(f, "{share:5.1}% {:7} {each:12} {busiest:13}  {}", op.stages, op.name)?;
            }
        }
        Ok(())
    }
}
