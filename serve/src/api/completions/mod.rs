//! OpenAI's `/v1/chat/completions` and `/v1/completions`.

mod read;
mod write;

pub use read::{chat, read_chat, read_text};
pub use write::Answer;

#[derive(Clone, Copy)]
pub struct Form {
    is_chat: bool,
    /// Whether a stream ends with the counts of tokens.
    usage: bool,
    logprobs: bool,
}
