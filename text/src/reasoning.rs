//! The `<think>` block with which some models start a reply.

use crate::stop::possible_start;
use crate::{ReplyPart, Tokenizer};

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";
/// Room for the tag and some white space, even at a token for each byte.
const TAIL_TOKENS: usize = 16;

/// The end of a prompt from its `<think>` on, if the template has opened the block for the model. A reply needs this in
/// front of it to be whole.
pub fn opened_reasoning(tokenizer: &Tokenizer, prompt: &[u32]) -> String {
    let tail = tokenizer.decode(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..], true);
    tail.trim_end().strip_suffix(OPEN).map_or("", |before| &tail[before.len()..]).to_owned()
}

/// A reply's reasoning and its answer, which is empty if the block was never closed.
pub fn split(reply: &str) -> Option<(&str, &str)> {
    let inside = reply.trim_start().strip_prefix(OPEN)?;
    let (reasoning, answer) = inside.split_once(CLOSE).unwrap_or((inside, ""));
    Some((reasoning.trim_matches('\n'), answer.trim_start_matches('\n')))
}

/// Takes the reasoning out of a streamed reply. The tags, and the newlines beside them, are dropped.
#[derive(Clone, Debug, Default)]
pub struct ReasoningSplitter {
    place: Place,
    held: String,
    /// Whether nothing but newlines has come since the last tag.
    after_tag: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Start,
    Reasoning,
    Answer,
}

impl ReasoningSplitter {
    /// The tags that it must be shown, even where they are control tokens.
    pub const TAGS: [&str; 2] = [OPEN, CLOSE];

    /// The parts that this one decides. A call ends the reasoning, even without a closing tag.
    pub fn push(&mut self, part: ReplyPart) -> Vec<ReplyPart> {
        let ReplyPart::Text(text) = part else {
            let mut parts = self.finish();
            parts.push(part);
            return parts;
        };
        self.held += &text;
        if self.place == Place::Start {
            match self.held.trim_start().strip_prefix(OPEN) {
                Some(inside) => (self.held, self.place, self.after_tag) = (inside.into(), Place::Reasoning, true),
                None if OPEN.starts_with(self.held.trim_start()) => return Vec::new(),
                None => self.place = Place::Answer,
            }
        }
        let mut parts = Vec::new();
        if self.place == Place::Reasoning {
            let close = self.held.find(CLOSE);
            let end = close.unwrap_or_else(|| possible_start(&self.held, CLOSE));
            let length = self.held[..end].trim_end_matches('\n').len();
            parts.extend(self.release(length));
            let Some(close) = close else { return parts };
            self.held.drain(..close - length + CLOSE.len());
            (self.place, self.after_tag) = (Place::Answer, true);
        }
        parts.extend(self.release(self.held.len()));
        parts
    }

    /// Releases what was held back. Whatever comes later is the answer.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        let kept = if self.place == Place::Reasoning { self.held.trim_end_matches('\n') } else { &self.held };
        let part = self.release(kept.len());
        self.held.clear();
        self.place = Place::Answer;
        Vec::from_iter(part)
    }

    /// Whether the reply is inside its reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.place == Place::Reasoning
    }

    fn release(&mut self, length: usize) -> Option<ReplyPart> {
        let text: String = self.held.drain(..length).collect();
        let text = if self.after_tag { text.trim_start_matches('\n') } else { &text };
        if text.is_empty() {
            return None;
        }
        self.after_tag = false;
        Some(if self.is_reasoning() { ReplyPart::Reasoning(text.into()) } else { ReplyPart::Text(text.into()) })
    }
}
