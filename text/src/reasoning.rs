//! The block of reasoning with which some models start a reply.

use crate::ReplyPart;
use crate::stop::possible_start;

/// What stands around the reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
}

impl Default for ReasoningTags {
    fn default() -> Self {
        Self { open: "<think>", close: "</think>" }
    }
}

impl ReasoningTags {
    pub const MISTRAL: Self = Self { open: "[THINK]", close: "[/THINK]" };
    pub const GEMMA: Self = Self { open: "<|channel>thought", close: "<channel|>" };

    pub(crate) fn of_template(source: &str) -> Self {
        [Self::MISTRAL, Self::GEMMA].into_iter().find(|tags| source.contains(tags.close)).unwrap_or_default()
    }

    /// The parts of them that may be control tokens.
    pub(crate) fn tokens(self) -> [&'static str; 2] {
        [self.open.split_inclusive('>').next().unwrap_or(self.open), self.close]
    }

    /// A reply's reasoning and its answer, which is empty if the block was never closed.
    pub(crate) fn split(self, reply: &str) -> Option<(&str, &str)> {
        let inside = reply.trim_start().strip_prefix(self.open)?;
        let (reasoning, answer) = inside.split_once(self.close).unwrap_or((inside, ""));
        Some((reasoning.trim_matches('\n'), answer.trim_start_matches('\n')))
    }
}

/// Takes the reasoning out of a streamed reply. The tags, and the newlines beside them, are dropped.
#[derive(Clone, Debug, Default)]
pub struct ReasoningSplitter {
    tags: ReasoningTags,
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
    pub fn new(tags: ReasoningTags) -> Self {
        Self { tags, ..Self::default() }
    }

    /// The parts that this one decides. A call ends the reasoning, even without a closing tag.
    pub fn push(&mut self, part: ReplyPart) -> Vec<ReplyPart> {
        let ReplyPart::Text(text) = part else {
            let mut parts = self.finish();
            parts.push(part);
            return parts;
        };
        self.held += &text;
        if self.place == Place::Start {
            match self.held.trim_start().strip_prefix(self.tags.open) {
                Some(inside) => (self.held, self.place, self.after_tag) = (inside.into(), Place::Reasoning, true),
                None if self.tags.open.starts_with(self.held.trim_start()) => return Vec::new(),
                None => self.place = Place::Answer,
            }
        }
        let mut parts = Vec::new();
        if self.place == Place::Reasoning {
            let close = self.held.find(self.tags.close);
            let end = close.unwrap_or_else(|| possible_start(&self.held, self.tags.close));
            let length = self.held[..end].trim_end_matches('\n').len();
            parts.extend(self.release(length));
            let Some(close) = close else { return parts };
            self.held.drain(..close - length + self.tags.close.len());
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
