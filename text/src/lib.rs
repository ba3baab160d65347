//! Tokenizers and chat templates, built from the data that a model or a plan holds.
//!
//! A [`Tokenizer`] gives the ids that llama.cpp gives for a GGUF file's [`Vocabulary`], and those of the `tokenizers`
//! library for a checkpoint's. A [`ChatTemplate`] turns a [`Conversation`] into a prompt. A reply streams through a
//! [`Decoder`], a [`StopFilter`], a [`ToolCallParser`] and a [`ReasoningSplitter`], in that order; none of them lets
//! the result depend on where the stream was cut. The template's [`Dialect`] says which tags those look for, and writes the
//! grammar that holds a reply to some [`Demands`].

mod byte_level;
mod channels;
mod characters;
mod chat;
mod decoder;
mod dialect;
mod error;
mod grammar;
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

pub use channels::ChannelParser;
pub use chat::{ChatTemplate, Conversation, Renderer, render_order};
pub use decoder::Decoder;
pub use dialect::Dialect;
pub use error::{Error, printable, printable_lines};
pub use grammar::{Calls, Demands, Tool};
pub use reasoning::{ReasoningSplitter, ReasoningTags};
pub use stop::StopFilter;
pub use tokenizer::Tokenizer;
pub use tool_calls::{ReplyPart, ToolCall, ToolCallParser, ToolSyntax};
pub use vocabulary::{SuggestedSampling, Vocabulary};
