//! Reads a checkpoint's `tokenizer.json` and `tokenizer_config.json`.

use foldhash::HashMap;
use serde::Deserialize;
use serde_json::Value;

use crate::sentence_piece::{SPACE, byte_of};
use crate::vocabulary::{BYTE_LEVEL, MAX_ENTRIES, SENTENCE_PIECE, kind};
use crate::{Error, Vocabulary};

/// The pattern of the `Split` step, by llama.cpp's name for it.
const SPLIT_PATTERNS: &[(&str, &str)] = &[
    (
        "llama-bpe",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "qwen2",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "qwen35",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "tekken",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];

#[derive(Deserialize)]
struct File {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
struct Model {
    #[serde(rename = "type")]
    kind: Option<String>,
    /// A map for BPE, but a list for other kinds, which deserve a better message than a type error.
    vocab: Value,
    #[serde(default)]
    merges: Vec<Merge>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
    unk_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Deserialize)]
struct AddedToken {
    id: u64,
    content: String,
    #[serde(default)]
    special: bool,
}

fn refuse(reason: impl ToString) -> Error {
    Error::HuggingFace { file: "tokenizer.json", reason: reason.to_string() }
}

impl Vocabulary {
    /// Reads byte-level BPE, or SentencePiece-style BPE with byte fallback, and pads it with unused tokens to the
    /// model's `vocab_size`. The result is checked. As with a GGUF file, text is not normalised to NFC.
    pub fn from_hugging_face(
        tokenizer_json: &str,
        tokenizer_config_json: Option<&str>,
        vocab_size: usize,
    ) -> Result<Self, Error> {
        let mut file: File = serde_json::from_str(tokenizer_json).map_err(refuse)?;
        let config: Value = serde_json::from_str(tokenizer_config_json.unwrap_or("{}"))
            .map_err(|error| Error::HuggingFace { file: "tokenizer_config.json", reason: error.to_string() })?;
        if let Some(other) = file.model.kind.as_deref().filter(|&kind| kind != "BPE") {
            return Err(refuse(format!("the model type {other:?} is not supported (supported: BPE)")));
        }
        let merges = file.model.merges.drain(..).map(|merge| match merge {
            Merge::Joined(merge) => merge,
            Merge::Pair(left, right) => format!("{left} {right}"),
        });
        let merges: Vec<String> = merges.collect();
        let (tokens, token_types) = file.tokens(vocab_size)?;
        let mut vocabulary = Self {
            tokens,
            token_types,
            chat_template: chat_template(&config, "default"),
            tool_template: chat_template(&config, "tool_use"),
            ..Self::default()
        };
        if file.model.byte_fallback {
            vocabulary.model = SENTENCE_PIECE.into();
            vocabulary.add_space_prefix = Some(file.space_prefix()?);
            vocabulary.scores = scores(&vocabulary.tokens, &merges);
        } else {
            vocabulary.model = BYTE_LEVEL.into();
            vocabulary.pre = file.pre_tokenizer_name()?.into();
            vocabulary.merges = merges;
        }

        let id = |text: &str| vocabulary.tokens.iter().rposition(|token| token == text).map(|id| id as u32);
        let named = |key: &str| config[key].as_str().or(config[key]["content"].as_str()).and_then(id);
        let template = steps(&file.post_processor, "processors").iter().find_map(|step| step["single"].as_array());
        let added = |entry: Option<&Value>| entry.and_then(|entry| entry["SpecialToken"]["id"].as_str()).and_then(id);
        let (added_first, added_last) = template.map_or((None, None), |list| (added(list.first()), added(list.last())));
        let unknown = file.model.unk_token.as_deref().and_then(id).or(named("unk_token"));
        let (bos, eos) = (added_first.or(named("bos_token")), named("eos_token").or(added_last));
        (vocabulary.bos, vocabulary.eos, vocabulary.unknown) = (bos, eos, unknown);
        vocabulary.add_bos = Some(config["add_bos_token"].as_bool().unwrap_or(added_first.is_some()));
        vocabulary.check()?;
        Ok(vocabulary)
    }
}

impl File {
    fn tokens(&self, vocab_size: usize) -> Result<(Vec<String>, Vec<u8>), Error> {
        if vocab_size > MAX_ENTRIES {
            return Err(refuse(format!("the model's vocab_size is {vocab_size}, more than {MAX_ENTRIES}")));
        }
        let mut entries = vec![None; vocab_size];
        let mut place = |id: Option<u64>, text: &str, kind: u8| {
            let entry = id.and_then(|id| entries.get_mut(usize::try_from(id).ok()?)).ok_or_else(|| {
                refuse(format!("the token {text:?} has no id below the model's vocab_size of {vocab_size}"))
            })?;
            *entry = Some((text.to_owned(), kind));
            Ok(())
        };
        for (text, id) in self.model.vocab.as_object().ok_or_else(|| refuse("model.vocab is not a map"))? {
            let is_byte = self.model.byte_fallback && byte_of(text).is_some();
            place(id.as_u64(), text, if is_byte { kind::BYTE } else { kind::NORMAL })?;
        }
        for AddedToken { id, content, special } in &self.added_tokens {
            // Checkpoints often forget to flag these; llama.cpp's converter makes the same repair.
            let is_control = *special || (content.starts_with("<|") && content.ends_with("|>"));
            place(Some(*id), content, if is_control { kind::CONTROL } else { kind::USER_DEFINED })?;
        }
        let padded = entries.into_iter().enumerate();
        Ok(padded.map(|(id, entry)| entry.unwrap_or_else(|| (format!("[PAD{id}]"), kind::UNUSED))).unzip())
    }

    fn pre_tokenizer_name(&self) -> Result<&'static str, Error> {
        if steps(&self.normalizer, "normalizers").iter().any(|step| step["type"] != "NFC") {
            return Err(refuse(format!("the normalizer {} is not supported (supported: NFC)", self.normalizer)));
        }
        let is_byte_level = |step: &Value, with_pattern: bool| {
            step["type"] == "ByteLevel"
                && step["add_prefix_space"] != true
                && step["use_regex"].as_bool().unwrap_or(true) == with_pattern
        };
        let name = match steps(&self.pre_tokenizer, "pretokenizers") {
            [bytes] if is_byte_level(bytes, true) => Some("gpt-2"),
            [digits, bytes] if digits["individual_digits"] == true && is_byte_level(bytes, true) => Some("smollm"),
            [split, bytes] if split["behavior"] == "Isolated" && is_byte_level(bytes, false) => {
                SPLIT_PATTERNS.iter().find(|(_, pattern)| split["pattern"]["Regex"] == *pattern).map(|&(name, _)| name)
            }
            _ => None,
        };
        match name {
            Some("llama-bpe") if !self.model.ignore_merges => Ok("smaug-bpe"),
            Some(name) => Ok(name),
            None => Err(refuse(format!(
                "the pre-tokenizer {} is not supported (supported: those of GPT-2, SmolLM, Llama 3, Qwen 2 to 3.5 \
                 and Tekken)",
                self.pre_tokenizer
            ))),
        }
    }

    /// Whether a space goes before the text. Older files say so in the normalizer, newer ones in the pre-tokenizer.
    fn space_prefix(&self) -> Result<bool, Error> {
        let mut prefix = false;
        for step in [steps(&self.normalizer, "normalizers"), steps(&self.pre_tokenizer, "pretokenizers")].concat() {
            match step["type"].as_str() {
                Some("Prepend") if step["prepend"] == SPACE => prefix = true,
                Some("Replace") if step["content"] == SPACE => {}
                Some("Metaspace") => prefix |= step["prepend_scheme"] != "never" && step["add_prefix_space"] != false,
                _ => return Err(refuse(format!("the step {step} is not supported with byte fallback"))),
            }
        }
        Ok(prefix)
    }
}

/// The steps of a stage, which is absent, one step, or a sequence under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match stage[key].as_array() {
        Some(sequence) => sequence,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

/// The file lists merges in the order of their results' scores, so a token scores by the first merge that makes it.
fn scores(tokens: &[String], merges: &[String]) -> Vec<f32> {
    let first: HashMap<String, usize> =
        merges.iter().enumerate().rev().map(|(rank, merge)| (merge.replacen(' ', "", 1), rank)).collect();
    tokens.iter().map(|token| -(first.get(token).copied().unwrap_or(merges.len()) as f32)).collect()
}

fn chat_template(config: &Value, name: &str) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        single if name == "default" => single,
        _ => return None,
    };
    template.as_str().map(str::to_owned)
}
