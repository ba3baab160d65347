//! The arguments that say how a token is picked.

use anyhow::{Result, ensure};
use vttc_engine::Monitor;
use vttc_text::{SuggestedSampling, Tokenizer};

use crate::Sampling;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling options")]
pub struct SamplingArguments {
    /// Draw tokens at random, more evenly the higher this is; 0 takes the likeliest [default: 0, or 1 with --top-k,
    /// --top-p or --min-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = between(0.0, 100.0))]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Draw from the fewest likeliest tokens that together have this probability
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = between(0.0, 1.0))]
    top_p: Option<f32>,
    /// Draw from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = between(0.0, 1.0))]
    min_p: Option<f32>,
    /// Divide the positive logits of tokens in the prompt or the output by this, and multiply the negative ones [default: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = between(0.01, 100.0))]
    repetition_penalty: Option<f32>,
    /// Take this off the logit of each token in the output [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = between(-100.0, 100.0))]
    presence_penalty: Option<f32>,
    /// Take this off a token's logit for each time that it is in the output [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = between(-100.0, 100.0))]
    frequency_penalty: Option<f32>,
    /// The same seed draws the same tokens on every device [default: a new one each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Take what is not given here from the settings that the model's makers suggest
    #[arg(long)]
    model_sampling: bool,
}

fn between(least: f32, most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("give a number from {least} to {most}"))
    }
}

impl SamplingArguments {
    pub fn sampling(&self, tokenizer: &Tokenizer, monitor: &dyn Monitor) -> Result<Sampling> {
        let suggested = if self.model_sampling { tokenizer.suggested_sampling() } else { SuggestedSampling::default() };
        if self.model_sampling && suggested.is_empty() {
            monitor.note(format_args!("the model suggests no sampling settings, so the usual defaults hold"));
        }
        let either = |given: Option<f32>, suggested: Option<f32>, option: &str, least: f32, most: f32| {
            let value = given.or(suggested);
            let is_sound = value.is_none_or(|value| (least..=most).contains(&value));
            ensure!(is_sound, "what the model suggests for {option} is not from {least} to {most}; give that option");
            Ok(value)
        };
        Ok(Sampling {
            temperature: either(self.temperature, suggested.temperature, "--temperature", 0.0, 100.0)?,
            // Files write 0 or -1 for no limit.
            top_k: self.top_k.or(suggested.top_k.map(|count| count as u32)),
            top_p: either(self.top_p, suggested.top_p, "--top-p", 0.0, 1.0)?,
            min_p: either(self.min_p, suggested.min_p, "--min-p", 0.0, 1.0)?,
            repetition_penalty: either(
                self.repetition_penalty,
                suggested.repetition_penalty,
                "--repetition-penalty",
                0.01,
                100.0,
            )?,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
        })
    }
}
