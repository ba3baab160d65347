//! The arguments that say how a token is picked.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use vttc_engine::Monitor;
use vttc_runtime::Sampling as Ranges;
use vttc_text::{SuggestedSampling, Tokenizer};

use crate::Sampling;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling options")]
pub struct SamplingArguments {
    /// Draw tokens at random, more evenly the higher this is; 0 takes the likeliest [default: 0, or 1 with --top-k,
    /// --top-p or --min-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = within(Ranges::TEMPERATURES))]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Draw from the fewest likeliest tokens that together have this probability
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = within(Ranges::PROBABILITIES))]
    top_p: Option<f32>,
    /// Draw from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = within(Ranges::PROBABILITIES))]
    min_p: Option<f32>,
    /// Divide the positive logits of tokens in the prompt or the output by this, and multiply the negative ones [default: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = within(Ranges::REPETITION_PENALTIES))]
    repetition_penalty: Option<f32>,
    /// Take this off the logit of each token in the output [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = within(Ranges::PENALTIES))]
    presence_penalty: Option<f32>,
    /// Take this off a token's logit for each time that it is in the output [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = within(Ranges::PENALTIES))]
    frequency_penalty: Option<f32>,
    /// The same seed draws the same tokens on every device [default: a new one each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Take what is not given here from the settings that the model's makers suggest
    #[arg(long)]
    model_sampling: bool,
}

fn within(range: RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("give a number from {} to {}", range.start(), range.end()))
    }
}

impl SamplingArguments {
    pub fn sampling(&self, tokenizer: &Tokenizer, monitor: &dyn Monitor) -> Result<Sampling> {
        let suggested = if self.model_sampling { tokenizer.suggested_sampling() } else { SuggestedSampling::default() };
        if self.model_sampling && suggested.is_empty() {
            monitor.note(format_args!("the model suggests no sampling settings, so the usual defaults hold"));
        }
        let either = |given: Option<f32>, suggested: Option<f32>, option: &str, range: RangeInclusive<f32>| {
            let (value, least, most) = (given.or(suggested), range.start(), range.end());
            let is_sound = value.is_none_or(|value| range.contains(&value));
            ensure!(is_sound, "what the model suggests for {option} is not from {least} to {most}; give that option");
            Ok(value)
        };
        Ok(Sampling {
            temperature: either(self.temperature, suggested.temperature, "--temperature", Ranges::TEMPERATURES)?,
            // Files write 0 or -1 for no limit.
            top_k: self.top_k.or(suggested.top_k.map(|count| count as u32)),
            top_p: either(self.top_p, suggested.top_p, "--top-p", Ranges::PROBABILITIES)?,
            min_p: either(self.min_p, suggested.min_p, "--min-p", Ranges::PROBABILITIES)?,
            repetition_penalty: either(
                self.repetition_penalty,
                suggested.repetition_penalty,
                "--repetition-penalty",
                Ranges::REPETITION_PENALTIES,
            )?,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
        })
    }
}
