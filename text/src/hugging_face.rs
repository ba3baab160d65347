//! Reads a checkpoint's `tokenizer.json` and `tokenizer_config.json`.

use foldhash::HashSet;
use serde_json::{Value, json};

use crate::pipeline::{self, Pipeline, refuse};
use crate::sentence_piece::byte_of;
use crate::vocabulary::{BYTE_LEVEL, MAX_ENTRIES, SENTENCE_PIECE, kind};
use crate::{Error, Vocabulary};

impl Vocabulary {
    /// Reads byte-level BPE, or BPE with byte fallback, and pads it with unused tokens to the model's `vocab_size`.
    /// Added tokens that the model has no row for are left out. The result is checked.
    pub fn from_hugging_face(
        tokenizer_json: &str,
        tokenizer_config_json: Option<&str>,
        vocab_size: usize,
    ) -> Result<Self, Error> {
        if vocab_size > MAX_ENTRIES {
            return Err(refuse(format!("the model's vocab_size is {vocab_size}, more than {MAX_ENTRIES}")));
        }
        let config: Value = serde_json::from_str(tokenizer_config_json.unwrap_or("{}"))
            .map_err(|error| Error::HuggingFace { file: "tokenizer_config.json", reason: error.to_string() })?;
        let canonical = tokenizers::canonicalize_str(tokenizer_json).map_err(refuse)?;
        let mut file: Value = serde_json::from_str(&canonical).map_err(refuse)?;
        drop(canonical);
        let model = spelling(&file["model"])?;
        adapt(&mut file, vocab_size);
        let json = file.to_string();
        drop(file);

        let Pipeline { tokenizer, .. } = Pipeline::new(&json, vocab_size)?;
        let (tokens, token_types) = table(&tokenizer, model, vocab_size);
        let named = |role: &str| {
            let text = config[role].as_str().or(config[role]["content"].as_str());
            tokenizer.token_to_id(text.or(tokenizer.get_token_for_role(role))?)
        };
        let template = tokenizer.get_post_processor().single();
        if template.prefix.len() > 1 {
            return Err(refuse("a post-processor that puts more than one token before the text is not supported"));
        }
        let [first, last] = [template.prefix.first(), template.suffix.last()].map(|added| Some(added?.0.id()));
        let vocabulary = Self {
            model: model.into(),
            tokens,
            token_types,
            bos: first.or(named("bos_token")),
            eos: named("eos_token").or(last),
            add_bos: Some(config["add_bos_token"].as_bool().unwrap_or(first.is_some())),
            chat_template: chat_template(&config, "default"),
            tool_template: chat_template(&config, "tool_use"),
            tokenizer_json: Some(json),
            ..Self::default()
        };
        vocabulary.check()?;
        Ok(vocabulary)
    }
}

/// How tokens spell their bytes. Only these two ways let a reply be decoded a token at a time.
fn spelling(model: &Value) -> Result<&'static str, Error> {
    let has_affix = |key: &str| model[key].as_str().is_some_and(|affix| !affix.is_empty());
    if model["type"] != "BPE" {
        Err(refuse(format!("the model type {} is not supported (supported: BPE)", model["type"])))
    } else if has_affix("continuing_subword_prefix") || has_affix("end_of_word_suffix") {
        Err(refuse("BPE with a prefix or a suffix on its tokens is not supported"))
    } else if model["byte_level"] == true {
        Ok(BYTE_LEVEL)
    } else if model["byte_fallback"] == true {
        Ok(SENTENCE_PIECE)
    } else {
        Err(refuse("BPE that is neither byte-level nor has byte fallback is not supported"))
    }
}

/// Makes the changes that a [`Pipeline`] needs. None changes the ids of a text that the model could take before.
fn adapt(file: &mut Value, vocab_size: usize) {
    file["normalizer"] = pipeline::normalizer(file["normalizer"].take());
    // A prompt is never a pair of texts, so a fault in the template for pairs need not refuse the file.
    if let Some(pair) = file.pointer_mut("/post_processor/pair") {
        *pair = json!([{"seq": "A"}, {"seq": "B"}]);
    }
    let Some(added) = file["added_tokens"].as_array_mut() else { return };
    added.retain(|token| token["id"].as_u64().is_none_or(|id| id < vocab_size as u64));
    // Merges must not rebuild a special token from text that is to stay text.
    let specials = added.iter().filter(|token| token["special"] == true);
    let specials: HashSet<String> = specials.filter_map(|token| Some(token["content"].as_str()?.into())).collect();
    let result = |merge: &Value| [0, 1].map(|half| merge[half].as_str().unwrap_or_default()).concat();
    if let Some(merges) = file["model"]["merges"].as_array_mut() {
        merges.retain(|merge| !specials.contains(&result(merge)));
    }
}

/// Each id's text and type.
fn table(tokenizer: &tokenizers::Tokenizer, spelling: &str, vocab_size: usize) -> (Vec<String>, Vec<u8>) {
    let mut entries = vec![None; vocab_size];
    for (text, id) in tokenizer.get_vocab(false) {
        let is_byte = spelling == SENTENCE_PIECE && byte_of(&text).is_some();
        entries[id as usize] = Some((text, if is_byte { kind::BYTE } else { kind::NORMAL }));
    }
    for (id, token) in tokenizer.get_added_vocabulary().get_added_tokens_decoder() {
        // Checkpoints often forget to flag these; llama.cpp's converter makes the same repair.
        let looks_special = token.content.starts_with("<|") && token.content.ends_with("|>");
        let kind = if token.special || token.control || looks_special { kind::CONTROL } else { kind::USER_DEFINED };
        entries[id as usize] = Some((token.content, kind));
    }
    let padded = entries.into_iter().enumerate();
    padded.map(|(id, entry)| entry.unwrap_or_else(|| (format!("[PAD{id}]"), kind::UNUSED))).unzip()
}

fn chat_template(config: &Value, name: &str) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        single if name == "default" => single,
        _ => return None,
    };
    template.as_str().map(str::to_owned)
}
