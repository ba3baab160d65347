//! What a request asks for, whichever API it came through.

use serde_json::Value;
use vttc_runtime::{Bias, Sampling};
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
    pub biases: Vec<Bias>,
    pub stream: bool,
}

pub enum Input {
    Prompts { prompts: Vec<Prompt>, echo: Echo, format: Option<Format> },
    Chat(Box<Chat>),
}

/// Whether each answer starts with its prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Echo {
    No,
    Text,
    WithLogprobs,
}

/// An answer must be JSON that is valid under this schema.
pub struct Format {
    pub schema: Value,
    /// For errors to name.
    pub parameter: &'static str,
}

/// What a request demands of calls.
#[derive(Default)]
pub struct CallRules {
    /// The names of the tools whose arguments must be valid.
    pub strict: Vec<String>,
    /// If only some tools may be called.
    pub only: Option<Vec<String>>,
    pub is_forced: bool,
    pub just_one: bool,
}

pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

pub struct Chat {
    pub conversation: Conversation,
    pub calls: CallRules,
    pub format: Option<Format>,
    pub reasoning: Reasoning,
    /// The parameter that holds the messages, for errors to name.
    pub parameter: &'static str,
}

impl Request {
    pub fn choices(&self) -> usize {
        self.copies * if let Input::Prompts { prompts, .. } = &self.input { prompts.len() } else { 1 }
    }
}
