//! Anthropic's `/v1/messages`.

mod read;
mod write;

pub use read::{chat, read};
pub use write::Answer;
