//! Tokenizers and chat templates, built from the data that a model or a plan holds.
//!
//! A [`Tokenizer`] gives the ids that llama.cpp gives for the same [`Vocabulary`].

mod byte_level;
mod decoder;
mod error;
mod hugging_face;
mod merge;
mod pre_tokenizer;
mod sentence_piece;
mod special;
mod tokenizer;
mod vocabulary;

pub use decoder::Decoder;
pub use error::Error;
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;
