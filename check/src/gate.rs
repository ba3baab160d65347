//! Scores tokens against the reference, which is fed those same tokens. All figures are in millinats.

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::arms::Run;
use crate::reference::Reference;
use crate::routing::{Follower, Tally};

/// 4 GiB of logits from the reference, and as many from the device.
const MAX_LOGITS: usize = 1 << 30;

#[derive(Serialize)]
pub struct Scored {
    /// Counted from 1.
    pub prompt: usize,
    #[serde(flatten)]
    pub run: Run,
    /// For each token: how much likelier the reference finds its own choice than the run's.
    pub gaps: Vec<f64>,
    /// The reference's own choices.
    pub reference_ids: Vec<u32>,
    /// The reference's logprobs for the run's tokens, in nats.
    pub reference_logprobs: Vec<f64>,
    /// The KL divergence of the device's distribution from the reference's. Empty where the device's logits were not read.
    pub kl: Vec<f64>,
    /// The first position at which the device's experts are no near-tie with the reference's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub misrouted: Option<usize>,
    #[serde(skip)]
    logit_deviations: Vec<f64>,
}

#[derive(Serialize)]
pub struct Summary {
    pub prompts: usize,
    pub prompts_beyond_band: usize,
    pub tokens: usize,
    /// Tokens that are not the reference's choice, but inside the band.
    pub near_ties: usize,
    pub divergences: usize,
    pub worst_gap: f64,
    pub mean_logprob_difference: Option<f64>,
    pub worst_logprob_difference: Option<f64>,
    pub mean_kl: Option<f64>,
    /// The standard deviation of the reference's logits, in nats.
    pub logit_deviation: f64,
    /// Tokens whose logprob is NaN or infinite.
    pub not_finite: usize,
    pub arms: Option<Arms>,
    /// If the model has experts, and the device's were read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routing: Option<Tally>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Arms {
    pub different_tokens: usize,
    /// Tokens that differ, or whose logprobs differ in any bit.
    pub different_bits: usize,
}

#[derive(Serialize)]
pub struct Gate {
    pub band: f64,
    pub summary: Summary,
    /// The captured arm, or another engine's runs.
    pub runs: Vec<Scored>,
    /// Those that are not the same as the captured ones.
    pub eager_runs: Vec<Scored>,
}

impl Gate {
    pub fn passed(&self) -> bool {
        let Summary { prompts_beyond_band, not_finite, arms, routing, .. } = self.summary;
        let routes_well = routing.is_none_or(|tally| tally.divergences == 0);
        prompts_beyond_band == 0 && not_finite == 0 && routes_well && arms.is_none_or(|arms| arms.different_bits == 0)
    }
}

pub fn ensure_room(tokens: usize, vocabulary: usize) -> Result<()> {
    let most = MAX_LOGITS / vocabulary.max(1);
    ensure!(tokens <= most, "{tokens} tokens are too many to score at once; use at most {most} with this vocabulary");
    Ok(())
}

/// Scores both arms in one pass over the weights.
pub fn score(reference: Reference, mut runs: Vec<Run>, eager: Option<Vec<Run>>, band: f64) -> Result<Gate> {
    let prompts = runs.len();
    let mut arms = eager.as_ref().map(|_| Arms { different_tokens: 0, different_bits: 0 });
    let mut numbers: Vec<usize> = (1..=prompts).collect();
    for (index, eager) in eager.into_iter().flatten().enumerate() {
        let captured = &mut runs[index];
        let tokens = 0..captured.ids.len().max(eager.ids.len());
        let different_bits = tokens.clone().filter(|&token| !captured.agrees_at(&eager, token)).count();
        if let Some(arms) = &mut arms {
            arms.different_tokens += tokens.filter(|&token| captured.ids.get(token) != eager.ids.get(token)).count();
            arms.different_bits += different_bits;
        }
        if different_bits == 0 {
            (captured.logits, captured.choices) = (eager.logits, eager.choices);
        } else {
            runs.push(eager);
            numbers.push(index + 1);
        }
    }

    let (mut sequences, mut rows, mut start) = (Vec::new(), Vec::new(), 0);
    for run in &runs {
        let sequence = [&run.prompt_ids[..], &run.ids[..run.ids.len().saturating_sub(1)]].concat();
        start += sequence.len();
        rows.extend(start - run.ids.len()..start);
        sequences.push(sequence);
    }
    let mut follower = Follower::new(reference, &runs, sequences.iter().map(Vec::len), band);
    let sequences: Vec<&[u32]> = sequences.iter().map(Vec::as_slice).collect();
    let logits = reference.run(&sequences, &rows, &mut |value, rows| follower.observe(value, rows))?;
    let Follower { tally, first_divergences, .. } = follower;
    let mut logits = logits.chunks(reference.vocabulary());
    let mut runs: Vec<Scored> =
        numbers.into_iter().zip(runs).map(|(n, run)| Scored::new(n, run, &mut logits)).collect();
    runs.iter_mut().zip(first_divergences).for_each(|(run, position)| run.misrouted = position);

    let summary = Summary { routing: (tally.routes > 0).then_some(tally), ..summarise(&runs, prompts, arms, band) };
    let eager_runs = runs.split_off(prompts);
    Ok(Gate { band, summary, runs, eager_runs })
}

impl Scored {
    fn new<'a>(prompt: usize, mut run: Run, logits: &mut impl Iterator<Item = &'a [f32]>) -> Scored {
        let (mut gaps, mut reference_ids, mut reference_logprobs) = (Vec::new(), Vec::new(), Vec::new());
        let (mut kl, mut logit_deviations) = (Vec::new(), Vec::new());
        let mut own_logits = std::mem::take(&mut run.logits).into_iter();
        for (&id, logits) in run.ids.iter().zip(logits) {
            let expected = log_softmax(logits);
            let best = likeliest(logits);
            // If the reference has overflowed, the token cannot be checked, and so fails.
            let gap = 1000.0 * (expected[best] - expected[id as usize]);
            gaps.push(if gap.is_nan() { f64::INFINITY } else { gap });
            reference_ids.push(best as u32);
            reference_logprobs.push(expected[id as usize]);
            logit_deviations.push(deviation(logits.iter().map(|&logit| logit.into())));
            kl.extend(own_logits.next().map(|own| {
                1000.0 * expected.iter().zip(log_softmax(&own)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()
            }));
        }
        Scored { prompt, run, gaps, reference_ids, reference_logprobs, kl, misrouted: None, logit_deviations }
    }

    /// How far each of the run's logprobs is from the reference's.
    pub fn differences(&self) -> impl Iterator<Item = f64> + Clone {
        let pairs = self.run.logprobs.iter().zip(&self.reference_logprobs);
        pairs.map(|(&own, expected)| 1000.0 * (f64::from(own) - expected).abs())
    }
}

fn summarise(all: &[Scored], prompts: usize, arms: Option<Arms>, band: f64) -> Summary {
    let gaps = all[..prompts].iter().flat_map(|run| run.gaps.iter().copied());
    let differences = all[..prompts].iter().flat_map(Scored::differences);
    let beyond = |prompt: &usize| all.iter().any(|run| run.prompt == *prompt && run.gaps.iter().any(|&gap| gap > band));
    Summary {
        prompts,
        prompts_beyond_band: (1..=prompts).filter(beyond).count(),
        tokens: gaps.clone().count(),
        near_ties: gaps.clone().filter(|&gap| gap > 0.0 && gap <= band).count(),
        divergences: gaps.clone().filter(|&gap| gap > band).count(),
        worst_gap: gaps.fold(0.0, f64::max),
        mean_logprob_difference: mean(differences.clone()),
        worst_logprob_difference: differences.reduce(f64::max),
        mean_kl: mean(all.iter().flat_map(|run| run.kl.iter().copied())),
        logit_deviation: mean(all.iter().flat_map(|run| run.logit_deviations.iter().copied())).unwrap_or(0.0),
        not_finite: all[..prompts].iter().flat_map(|run| &run.run.logprobs).filter(|x| !x.is_finite()).count(),
        arms,
        routing: None,
    }
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0u64), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / count as f64)
}

/// The standard deviation.
pub fn deviation(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let centre = mean(values.clone()).unwrap_or(0.0);
    mean(values.map(|value| (value - centre).powi(2))).unwrap_or(0.0).sqrt()
}

/// A tie goes to the lower id.
pub fn likeliest(logits: &[f32]) -> usize {
    (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0)
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let highest = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let offset = highest + logits.iter().map(|&logit| (f64::from(logit) - highest).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - offset).collect()
}
