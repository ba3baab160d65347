//! A tokenizer as plain data.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::pre_tokenizer::PreTokenizer;

/// Token types, as GGUF numbers them.
pub(crate) mod kind {
    pub const NORMAL: u8 = 1;
    pub const UNKNOWN: u8 = 2;
    pub const CONTROL: u8 = 3;
    pub const USER_DEFINED: u8 = 4;
    pub const UNUSED: u8 = 5;
    pub const BYTE: u8 = 6;
}

pub(crate) const BYTE_LEVEL: &str = "gpt2";
pub(crate) const SENTENCE_PIECE: &str = "llama";
pub(crate) const CHARACTERS: &str = "gemma4";

/// Far above any real vocabulary, and low enough that ids and ranks fit in 32 bits.
pub(crate) const MAX_ENTRIES: usize = 1 << 22;
/// Bounds the work per byte of input.
const MAX_TOKEN_BYTES: usize = 2048;

/// The `tokenizer.*` keys of a GGUF file, or the same of a checkpoint. Nothing here is trusted before
/// [`Vocabulary::check`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vocabulary {
    /// `gpt2` for byte-level BPE, `llama` for SentencePiece, `gemma4` for BPE on characters.
    pub model: String,
    /// llama.cpp's name for the pre-tokenizer. Empty means `default`; SentencePiece has none.
    pub pre: String,
    pub tokens: Vec<String>,
    /// One per token, in GGUF's numbering; empty means that all are normal.
    pub token_types: Vec<u8>,
    /// One per token; empty means that all are zero.
    pub scores: Vec<f32>,
    /// Two symbols with a space between them, in the order in which the merges are preferred.
    pub merges: Vec<String>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub unknown: Option<u32>,
    /// Tokens that end generation, besides `eos` and those known by their text.
    pub end_of_turn: Vec<u32>,
    /// `None` leaves this switch and the next two to the tokenizer's kind.
    pub add_bos: Option<bool>,
    pub add_eos: Option<bool>,
    pub add_space_prefix: Option<bool>,
    /// White space after a special token is dropped, as Phi-3 has it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub strips_after_specials: bool,
    pub chat_template: Option<String>,
    /// The template named `tool_use`, for conversations with tools.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_template: Option<String>,
    #[serde(default, skip_serializing_if = "SuggestedSampling::is_empty")]
    pub sampling: SuggestedSampling,
    /// A checkpoint's `tokenizer.json`. If there is one, it alone turns text into ids, and `model` says only how the
    /// tokens are spelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer_json: Option<String>,
}

/// How the model's makers would have it sampled. It is used only on request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SuggestedSampling {
    pub temperature: Option<f32>,
    pub top_k: Option<f32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl SuggestedSampling {
    /// `keys` are the file's names for the fields, in their order.
    pub fn read(keys: [&str; 5], number: impl Fn(&str) -> Option<f32>) -> Self {
        let [temperature, top_k, top_p, min_p, repetition_penalty] =
            keys.map(|key| number(key).filter(|x| x.is_finite()));
        Self { temperature, top_k, top_p, min_p, repetition_penalty }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Vocabulary {
    /// Refuses, with every reason, a vocabulary from which no tokenizer can be built.
    pub fn check(&self) -> Result<(), Error> {
        let mut faults = Vec::new();
        match self.model.as_str() {
            BYTE_LEVEL if self.pre_tokenizer().is_none() => faults.push(format!(
                "the pre-tokenizer {:?} is not supported (supported: {})",
                self.pre,
                Self::pre_tokenizers().collect::<Vec<_>>().join(", ")
            )),
            BYTE_LEVEL | SENTENCE_PIECE | CHARACTERS => {}
            other => faults.push(format!(
                "the tokenizer model {other:?} is not supported (supported: {BYTE_LEVEL}, {SENTENCE_PIECE}, {CHARACTERS})"
            )),
        }
        self.check_tables(&mut faults);
        self.check_ids(&mut faults);
        if faults.is_empty() { Ok(()) } else { Err(Error::Vocabulary(faults)) }
    }

    /// The supported values of `pre`.
    pub fn pre_tokenizers() -> impl Iterator<Item = &'static str> {
        PreTokenizer::names()
    }

    fn check_tables(&self, faults: &mut Vec<String>) {
        let count = self.tokens.len();
        if !(1..=MAX_ENTRIES).contains(&count) {
            faults.push(format!("it has {count} tokens, not 1 to {MAX_ENTRIES}"));
        }
        if self.merges.len() > MAX_ENTRIES {
            faults.push(format!("it has {} merges, more than {MAX_ENTRIES}", self.merges.len()));
        }
        for (name, length) in [("token types", self.token_types.len()), ("scores", self.scores.len())] {
            if length != 0 && length != count {
                faults.push(format!("it has {length} {name} for {count} tokens"));
            }
        }
        let too_long = format!("tokens longer than {MAX_TOKEN_BYTES} bytes");
        faults.extend(offenders(&too_long, &self.tokens, |token| token.len() > MAX_TOKEN_BYTES));
        faults.extend(offenders("tokens of an unknown type", &self.token_types, |&kind| kind > kind::BYTE));
        faults.extend(offenders("tokens whose score is not finite", &self.scores, |score| !score.is_finite()));
        faults.extend(offenders("merges that are not two symbols", &self.merges, |merge| halves(merge).is_none()));
    }

    fn check_ids(&self, faults: &mut Vec<String>) {
        let named = [("start", self.bos), ("end", self.eos), ("unknown", self.unknown)];
        let turns = self.end_of_turn.iter().map(|&id| ("end-of-turn", Some(id)));
        for (name, id) in named.into_iter().chain(turns) {
            if let Some(id) = id.filter(|&id| id as usize >= self.tokens.len()) {
                faults.push(format!("its {name} token is {id}, but it has only {} tokens", self.tokens.len()));
            }
        }
        if self.adds_bos() && self.bos_id().is_none() {
            faults.push("it asks for a start token but names none".into());
        }
        if self.add_eos == Some(true) && self.eos_id().is_none() {
            faults.push("it asks for an end token but names none".into());
        }
    }

    /// `None` for SentencePiece, and for an unknown name.
    pub(crate) fn pre_tokenizer(&self) -> Option<&'static PreTokenizer> {
        let name = if self.pre.is_empty() { "default" } else { &self.pre };
        PreTokenizer::named(name).filter(|_| self.model == BYTE_LEVEL)
    }

    pub(crate) fn adds_bos(&self) -> bool {
        let usual = self.model == SENTENCE_PIECE || self.pre_tokenizer().is_some_and(|pre| pre.adds_bos);
        // Early files of Gemma 4 wrongly say no, and llama.cpp overrules them.
        self.model == CHARACTERS || self.add_bos.unwrap_or(usual)
    }

    pub(crate) fn unknown_id(&self) -> Option<u32> {
        self.unknown.or(self.sentence_piece_default(0))
    }

    pub(crate) fn bos_id(&self) -> Option<u32> {
        self.bos.or(self.sentence_piece_default(1))
    }

    pub(crate) fn eos_id(&self) -> Option<u32> {
        self.eos.or(self.sentence_piece_default(2))
    }

    fn sentence_piece_default(&self, id: u32) -> Option<u32> {
        (self.model == SENTENCE_PIECE && (id as usize) < self.tokens.len()).then_some(id)
    }
}

/// The two symbols of a merge. The first may itself be a space.
pub(crate) fn halves(merge: &str) -> Option<(&[u8], &[u8])> {
    let merge = merge.as_bytes();
    let space = 1 + merge.iter().skip(1).position(|&byte| byte == b' ')?;
    Some((&merge[..space], &merge[space + 1..]))
}

fn offenders<T>(what: &str, entries: &[T], is_bad: impl Fn(&T) -> bool) -> Option<String> {
    const SHOWN: usize = 8;
    let mut bad = entries.iter().enumerate().filter(|(_, entry)| is_bad(entry));
    let shown: Vec<_> = bad.by_ref().take(SHOWN).map(|(index, _)| index.to_string()).collect();
    let more = match bad.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    (!shown.is_empty()).then(|| format!("{what}: {}{more}", shown.join(", ")))
}
