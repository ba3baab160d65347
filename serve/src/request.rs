//! What a request asks for, whichever API it came through.

use vttc_runtime::Sampling;
use vttc_text::Conversation;

use crate::Reasoning;

/// A request may ask for this many answers, over all its prompts.
pub const MAX_CHOICES: usize = 128;

pub struct Request {
    pub input: Input,
    /// Answers for each prompt.
    pub copies: usize,
    pub max_tokens: usize,
    pub stops: Vec<String>,
    pub ignore_eos: bool,
    /// All but the seed.
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub stream: bool,
}

pub enum Input {
    /// With `echo`, each answer starts with its prompt.
    Prompts {
        prompts: Vec<Prompt>,
        echo: bool,
    },
    Chat(Chat),
}

pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

pub struct Chat {
    pub conversation: Conversation,
    pub parallel_calls: bool,
    pub reasoning: Reasoning,
    /// The parameter that holds the messages, for errors to name.
    pub parameter: &'static str,
}

impl Request {
    pub fn choices(&self) -> usize {
        self.copies * if let Input::Prompts { prompts, .. } = &self.input { prompts.len() } else { 1 }
    }
}
