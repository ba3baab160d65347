//! The `<think>` block with which some models start a reply.

use crate::{Decoder, Tokenizer};

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";
/// Room for the tag and some white space, even at a token for each byte.
const TAIL_TOKENS: usize = 16;

/// The end of a prompt from its `<think>` on, if the template has opened the block for the model. A reply needs this in
/// front of it to be whole.
pub fn opened_reasoning(tokenizer: &Tokenizer, prompt: &[u32]) -> String {
    let (mut decoder, tail) = (Decoder::new(false), &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..]);
    let tail: String = tail.iter().map(|&id| decoder.push(tokenizer, id)).collect();
    tail.trim_end().strip_suffix(OPEN).map_or("", |before| &tail[before.len()..]).to_owned()
}

/// A reply's reasoning and its answer, which is empty if the block was never closed.
pub fn split(reply: &str) -> Option<(&str, &str)> {
    let inside = reply.trim_start().strip_prefix(OPEN)?;
    let (reasoning, answer) = inside.split_once(CLOSE).unwrap_or((inside, ""));
    Some((reasoning.trim_matches('\n'), answer.trim_start_matches('\n')))
}
