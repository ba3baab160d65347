//! What an engine is asked for, and what it gives back.

use std::sync::Arc;

use vttc_plan::Manifest;
use vttc_plan::mailbox::{self, Candidate, Sampling, needs, port};

use crate::{Bias, Error, Grammar, MAX_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
    /// At most one for each token.
    pub biases: Vec<Bias>,
    pub grammar: Option<Arc<dyn Grammar>>,
    /// Tokens that the answer must start with, so as to get their logprobs. They count in `max_tokens`, but for stop tokens
    /// and penalties they are part of the prompt.
    pub given: Vec<u32>,
    /// Whether to take up from an earlier job's cache where the prompts agree. The tokens are the same either way.
    pub reuse: bool,
    /// How much of this prompt the next one is likely to start with, or 0 if that is not known. A model with recurrent
    /// layers or windows keeps a copy of its state from there.
    pub checkpoint: usize,
    /// For benchmarks: treat this many tokens as fed, whatever the cache holds.
    #[doc(hidden)]
    pub skip: usize,
    /// For benchmarks and checks: one of [`mailbox::drafting`].
    #[doc(hidden)]
    pub drafting: u32,
}

impl Job {
    /// Greedy, with no stop tokens.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Job {
        Job {
            prompt,
            max_tokens,
            stop_tokens: Vec::new(),
            sampling: Sampling::default(),
            biases: Vec::new(),
            grammar: None,
            given: Vec::new(),
            reuse: false,
            checkpoint: 0,
            skip: 0,
            drafting: mailbox::drafting::ADAPTIVE,
        }
    }

    /// A set of [`needs`].
    pub(crate) fn needs(&self) -> u32 {
        self.sampling.needs() | self.steering_needs()
    }

    fn steering_needs(&self) -> u32 {
        (u32::from(self.grammar.is_some()) * needs::MASK)
            | (u32::from(!self.biases.is_empty()) * needs::BIASES)
            | (u32::from(!self.given.is_empty()) * needs::GIVEN)
    }

    pub(crate) fn validate(&self, manifest: &Manifest) -> Result<(), Error> {
        let (context, size) = (manifest.context, manifest.vocabulary_size);
        let biased = self.biases.iter().map(|bias| &bias.token);
        if let Some(&token) = self.prompt.iter().chain(&self.given).chain(biased).find(|&&token| token >= size) {
            return Err(Error::UnknownToken { token, size });
        }
        match self.prompt.len() + self.given.len() {
            _ if self.prompt.is_empty() => Err(Error::EmptyPrompt),
            tokens if tokens > context as usize => Err(Error::PromptTooLong { tokens, context }),
            _ if self.steering_needs() != 0 && !manifest.ports.contains_key(port::STEERING) => Err(Error::Unsteerable),
            _ => {
                self.broken_rule().or_else(|| out_of_range(&self.sampling)).map_or(Ok(()), |it| Err(Error::BadJob(it)))
            }
        }
    }

    fn broken_rule(&self) -> Option<String> {
        let rules = [
            (self.max_tokens > 0, "at least one token must be asked for"),
            (self.skip < self.prompt.len(), "the whole prompt cannot be skipped"),
            (self.stop_tokens.len() <= MAX_STOP_TOKENS, "there may be at most 16 stop tokens"),
            (self.sampling.top_logprobs as usize <= MAX_TOP_LOGPROBS, "there may be at most 20 top logprobs"),
            (self.biases.len() <= MAX_BIASES, "there may be at most 1024 logit biases"),
            (self.biases.iter().all(|bias| bias.amount.abs() <= 100.0), "a logit bias must be from -100 to 100"),
            (self.given.is_empty() || self.grammar.is_none(), "a prompt's logprobs cannot go with a grammar"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule.into())
    }
}

fn out_of_range(sampling: &Sampling) -> Option<String> {
    let settings = [
        ("the temperature", sampling.temperature, Sampling::TEMPERATURES),
        ("top-p", sampling.top_p, Sampling::PROBABILITIES),
        ("min-p", sampling.min_p, Sampling::PROBABILITIES),
        ("the repetition penalty", sampling.repetition_penalty, Sampling::REPETITION_PENALTIES),
        ("the presence penalty", sampling.presence_penalty, Sampling::PENALTIES),
        ("the frequency penalty", sampling.frequency_penalty, Sampling::PENALTIES),
    ];
    let (name, _, range) = settings.into_iter().find(|(_, value, range)| !range.contains(value))?;
    Some(format!("{name} must be from {} to {}", range.start(), range.end()))
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    pub id: u32,
    pub logprob: f32,
    /// As many of the likeliest tokens as were asked for, likeliest first.
    pub top: Vec<Candidate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    StopToken,
    MaxTokens,
    ContextFull,
    Cancelled,
    /// The job's [`Grammar`] could not say which tokens may come next.
    GrammarFailed,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    pub slot: usize,
    /// Absent only when the job was cancelled, or its grammar failed.
    pub token: Option<Token>,
    /// Set on a job's last update, after which its slot is free.
    pub finish: Option<Finish>,
}
