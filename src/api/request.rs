use anyhow::Context;
use vttc_plan::Manifest;
use vttc_runtime::Job;
use vttc_text::Tokenizer;

/// What to generate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What to continue.
    pub prompt: Prompt,
    /// The most tokens to generate, at least 1.
    pub max_tokens: usize,
    /// Whether to go on past an end-of-text token.
    pub ignore_eos: bool,
    /// How many of the likeliest tokens to report at each step, up to 20.
    pub top_logprobs: u32,
    /// How each token is picked.
    pub sampling: Sampling,
}

/// What a request continues.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Any bytes. The start token is added if the model wants one, and a special token's text becomes that token.
    Text(Vec<u8>),
    /// Token ids, to which nothing is added.
    Ids(Vec<u32>),
}

/// How each token is picked. What is `None` is off, so the default takes the likeliest token.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Sampling {
    /// From 0, which takes the likeliest token, to 100. `None` is 0, or 1 if one of the next three is set.
    pub temperature: Option<f32>,
    /// Draws from this many of the likeliest tokens.
    pub top_k: Option<u32>,
    /// Draws from the fewest likeliest tokens that together have this probability.
    pub top_p: Option<f32>,
    /// Draws from the tokens whose probability is at least this share of the likeliest's.
    pub min_p: Option<f32>,
    /// Divides the positive logits of tokens in the prompt or the output, and multiplies the negative ones.
    pub repetition_penalty: Option<f32>,
    /// Comes off the logit of each token in the output.
    pub presence_penalty: Option<f32>,
    /// Comes off a token's logit for each time that it is in the output.
    pub frequency_penalty: Option<f32>,
    /// The same seed draws the same tokens on every device. `None` is a new one each time.
    pub seed: Option<u64>,
}

impl Request {
    /// Continues a text greedily, until an end-of-text token. No chat template is applied.
    pub fn text(text: impl Into<Vec<u8>>, max_tokens: usize) -> Request {
        Request::new(Prompt::Text(text.into()), max_tokens)
    }

    /// The same for token ids.
    pub fn ids(ids: impl Into<Vec<u32>>, max_tokens: usize) -> Request {
        Request::new(Prompt::Ids(ids.into()), max_tokens)
    }

    fn new(prompt: Prompt, max_tokens: usize) -> Request {
        Request { prompt, max_tokens, ignore_eos: false, top_logprobs: 0, sampling: Sampling::default() }
    }

    /// Jobs that the dispatcher will accept. Making them needs no device.
    pub(crate) fn jobs(requests: &[Request], manifest: &Manifest, tokenizer: &Tokenizer) -> anyhow::Result<Vec<Job>> {
        let checked = |(number, request): (usize, &Request)| {
            let context = || format!("prompt {number}");
            let job = request.job(tokenizer).with_context(context)?;
            vttc_engine::validate(manifest, &job).with_context(context).map(|()| job)
        };
        (1..).zip(requests).map(checked).collect()
    }

    fn job(&self, tokenizer: &Tokenizer) -> anyhow::Result<Job> {
        let prompt = match &self.prompt {
            Prompt::Text(text) => tokenizer.encode(text)?,
            Prompt::Ids(ids) => ids.clone(),
        };
        let mut job = Job::new(prompt, self.max_tokens);
        job.sampling = vttc_runtime::Sampling { top_logprobs: self.top_logprobs, ..self.sampling.for_engine() };
        if !self.ignore_eos {
            job.stop_tokens = tokenizer.end_tokens().to_vec();
        }
        Ok(job)
    }
}

impl Sampling {
    /// Without a seed, each call gives another.
    pub(crate) fn for_engine(&self) -> vttc_runtime::Sampling {
        let off = vttc_runtime::Sampling::default();
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        vttc_runtime::Sampling {
            temperature: self.temperature.unwrap_or(if filtered { 1.0 } else { off.temperature }),
            top_k: self.top_k.unwrap_or(off.top_k),
            top_p: self.top_p.unwrap_or(off.top_p),
            min_p: self.min_p.unwrap_or(off.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(off.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(off.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(off.frequency_penalty),
            seed: vttc_engine::seed(self.seed),
            ..off
        }
    }
}
