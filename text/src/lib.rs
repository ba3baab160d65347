//! Tokenizers and chat templates, built from the data that a model or a plan holds.
//!
//! A [`Tokenizer`] gives the ids that llama.cpp gives for a GGUF file's [`Vocabulary`], and those of the `tokenizers`
//! library for a checkpoint's. A [`ChatTemplate`] turns a [`Conversation`] into a prompt. A reply streams through a
//! [`Decoder`], a [`StopFilter`], a [`ToolCallParser`] and a [`ReasoningSplitter`], in that order; none of them lets
//! the result depend on where the stream was cut.

mod byte_level;
mod characters;
mod chat;
mod decoder;
mod error;
mod hugging_face;
mod merge;
mod pipeline;
mod pre_tokenizer;
mod reasoning;
mod sentence_piece;
mod special;
mod stop;
mod symbols;
mod tokenizer;
mod tool_calls;
mod vocabulary;

pub use chat::{ChatTemplate, Conversation, Renderer, render_order};
pub use decoder::Decoder;
pub use error::Error;
pub use reasoning::{ReasoningSplitter, opened_reasoning};
pub use stop::StopFilter;
pub use tokenizer::Tokenizer;
pub use tool_calls::{ReplyPart, ToolCall, ToolCallParser, ToolSyntax};
pub use vocabulary::{SuggestedSampling, Vocabulary};
