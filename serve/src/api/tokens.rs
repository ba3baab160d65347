//! The routes that only count or convert tokens. `/tokenize` and `/detokenize` take the names of both llama.cpp's server
//! and vLLM's.

use serde::Serialize;
use serde_json::{Value, json};
use vttc_engine::Model;

use super::fields::Fields;
use super::{completions, messages};
use crate::error::ApiError;
use crate::{Defaults, prepare};

/// A token's text can take far more memory than its id, so only so many are spelt out.
const MAX_SPELT_TOKENS: usize = 1 << 18;

#[derive(Serialize)]
pub struct Tokenized {
    tokens: Tokens,
    count: usize,
    max_model_len: u32,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Tokens {
    Ids(Vec<u32>),
    Pieces(Vec<Value>),
}

pub fn count_tokens(body: &[u8], model: &Model, defaults: &Defaults) -> Result<Value, ApiError> {
    let mut fields = Fields::new(body, defaults)?;
    let chat = messages::chat(&mut fields);
    Ok(json!({"input_tokens": prepare::chat_ids(model, &*fields.finish(chat)?)?.len()}))
}

pub fn tokenize(body: &[u8], model: &Model, defaults: &Defaults) -> Result<Tokenized, ApiError> {
    let (mut fields, tokenizer) = (Fields::new(body, defaults)?, &model.tokenizer);
    let with_pieces = fields.flag("with_pieces").unwrap_or(false);
    let adds_special = ["add_special", "add_special_tokens"].map(|name| fields.flag(name));
    let ids = if fields.peek("messages").is_some() {
        let chat = completions::chat(&mut fields);
        prepare::chat_ids(model, &*fields.finish(chat)?)?
    } else {
        // vLLM, whose text is a `prompt`, adds the start token by default, and llama.cpp does not.
        let name = if fields.peek("prompt").is_some() { "prompt" } else { "content" };
        fields.require(name);
        let (text, parses_special) = (fields.take::<String>(name, "a string"), fields.flag("parse_special"));
        let text = fields.finish(text)?;
        let literal = Vec::from_iter((parses_special == Some(false)).then_some(0..text.len()));
        let ids =
            tokenizer.encode_bare(text.as_bytes(), &literal).map_err(|error| ApiError::invalid(Some(name), error))?;
        if adds_special[0].or(adds_special[1]).unwrap_or(name == "prompt") { tokenizer.enclose(ids) } else { ids }
    };
    let piece = |&id: &u32| {
        let bytes = tokenizer.piece(id);
        json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| Value::from(bytes), Value::from)})
    };
    let count = ids.len();
    let tokens = match with_pieces {
        true if count > MAX_SPELT_TOKENS => {
            let why = format!("`with_pieces` takes at most {MAX_SPELT_TOKENS} tokens, and the text has {count}");
            return Err(ApiError::invalid(Some("with_pieces"), why));
        }
        true => Tokens::Pieces(ids.iter().map(piece).collect()),
        false => Tokens::Ids(ids),
    };
    Ok(Tokenized { tokens, count, max_model_len: model.plan.manifest().context })
}

pub fn detokenize(body: &[u8], model: &Model, defaults: &Defaults) -> Result<Value, ApiError> {
    let (mut fields, size) = (Fields::new(body, defaults)?, model.plan.manifest().vocabulary_size);
    fields.require("tokens");
    let fits = |ids: &Vec<u32>| ids.len() <= MAX_SPELT_TOKENS && ids.iter().all(|&id| id < size);
    let ids = fields.take_if("tokens", &format!("a list of at most {MAX_SPELT_TOKENS} ids below {size}"), fits);
    let text = model.tokenizer.decode(&fields.finish(ids)?, true);
    Ok(json!({"content": text, "prompt": text}))
}
