//! The arguments that say how a token is picked.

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
    /// Divide the positive logits of tokens in the prompt or the output by this, and multiply the negative ones
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_negative_numbers = true, value_parser = between(0.01, 100.0))]
    repetition_penalty: f32,
    /// Take this off the logit of each token in the output
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true, value_parser = between(-100.0, 100.0))]
    presence_penalty: f32,
    /// Take this off a token's logit for each time that it is in the output
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true, value_parser = between(-100.0, 100.0))]
    frequency_penalty: f32,
    /// The same seed draws the same tokens on every device [default: a new one each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

fn between(least: f32, most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("give a number from {least} to {most}"))
    }
}

impl SamplingArguments {
    pub fn sampling(&self) -> Sampling {
        Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: Some(self.repetition_penalty),
            presence_penalty: Some(self.presence_penalty),
            frequency_penalty: Some(self.frequency_penalty),
            seed: self.seed,
        }
    }
}
