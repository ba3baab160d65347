//! Runs a `tokenizer.json` with the `tokenizers` crate, which defines what that file means.

use std::borrow::Cow;
use std::ops::Range;

use foldhash::HashMap;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::EncodeOptions;

use crate::Error;

/// Two noncharacters, which Unicode reserves for private use. Inside the text of an added token they keep it from being
/// found, and the normaliser then removes them, so the text is split and merged as any other.
const BREAK: &str = "\u{FDD1}\u{FDD2}";
const BREAK_START: char = '\u{FDD1}';

pub(crate) fn refuse(reason: impl ToString) -> Error {
    Error::HuggingFace { file: "tokenizer.json", reason: reason.to_string() }
}

/// The normaliser that a [`Pipeline`]'s file must have, given its own.
pub(crate) fn normalizer(own: Value) -> Value {
    let removal = json!({"type": "Replace", "pattern": {"String": BREAK}, "content": ""});
    if own.is_null() { removal } else { json!({"type": "Sequence", "normalizers": [removal, own]}) }
}

pub(crate) struct Pipeline {
    pub tokenizer: tokenizers::Tokenizer,
    /// Some added tokens are looked for after normalising, when a [`BREAK`] is gone.
    finds_tokens_late: bool,
}

impl Pipeline {
    /// Takes a file of version 2.0, all of whose ids must be below `count`.
    pub fn new(json: &str, count: usize) -> Result<Pipeline, Error> {
        // The crate sizes its tables by the largest id, so these are checked before it sees them.
        #[derive(Deserialize)]
        struct File<'a> {
            #[serde(borrow)]
            model: Model<'a>,
        }
        #[derive(Deserialize)]
        struct Model<'a> {
            #[serde(borrow)]
            vocab: HashMap<Cow<'a, str>, u64>,
        }
        let file: File = serde_json::from_str(json).map_err(refuse)?;
        ensure_below(file.model.vocab.into_iter(), count)?;
        let tokenizer = tokenizers::from_json(json).map_err(refuse)?;
        let added: Vec<_> = tokenizer.get_added_vocabulary().get_added_tokens_decoder().collect();
        ensure_below(added.iter().map(|(id, token)| (token.content.as_str().into(), u64::from(*id))), count)?;
        Ok(Pipeline { finds_tokens_late: added.iter().any(|(_, token)| token.normalized), tokenizer })
    }

    /// No added token is found across one of the `breaks`, which ascend. Bytes that are not UTF-8 become U+FFFD.
    pub fn encode(&self, text: &[u8], breaks: &[usize]) -> Result<Vec<u32>, Error> {
        let ends = breaks.iter().copied().chain([text.len()]);
        let pieces = ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end));
        // A break in the text itself survives by being broken.
        let escaped = |piece: Range<usize>| {
            String::from_utf8_lossy(&text[piece]).replace(BREAK_START, &format!("{BREAK_START}{BREAK}"))
        };
        let mut pieces: Vec<String> = pieces.map(escaped).collect();
        if !self.finds_tokens_late {
            pieces = vec![pieces.join(BREAK)];
        }
        let options = EncodeOptions::no_specials().without_padding().without_truncation();
        let encodings = self.tokenizer.encode(pieces, &options).wait();
        let encodings = encodings.map_err(|error| refuse(format!("it fails on this text: {error}")))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }
}

fn ensure_below<'a>(tokens: impl Iterator<Item = (Cow<'a, str>, u64)>, count: usize) -> Result<(), Error> {
    match tokens.map(|(text, id)| (id, text)).max() {
        Some((id, text)) if id >= count as u64 => {
            Err(refuse(format!("the token {text:?} has no id below the model's vocab_size of {count}")))
        }
        _ => Ok(()),
    }
}
