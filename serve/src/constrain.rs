//! Turns a request's format and its rules for calls into a grammar.

use std::sync::Arc;

use serde_json::{Value, json};
use vttc_engine::{Grammars, Model};
use vttc_runtime::Grammar;
use vttc_text::{Calls, Demands, Dialect, Tool};

use crate::error::ApiError;
use crate::request::{CallRules, Chat, Format};

fn grammars(model: &Model) -> Result<&Grammars, ApiError> {
    model.grammars().map_err(|why| ApiError::invalid(None, format_args!("output cannot be constrained: {why}")))
}

pub fn of_format(format: &Format) -> Demands {
    Demands { format: Some(format.schema.clone()), ..Demands::default() }
}

/// `None` if any reply will do.
pub fn of_chat(model: &Model, chat: &Chat) -> Result<Option<Demands>, ApiError> {
    let CallRules { strict, only, is_forced, just_one } = &chat.calls;
    let mut demands = chat.format.as_ref().map(of_format).unwrap_or_default();
    if *is_forced {
        demands.calls = if *just_one { Calls::One } else { Calls::AtLeastOne };
    }
    if chat.conversation.continue_final_message && !demands.is_empty() {
        let why = "the last message cannot be continued when the answer has a format or a call is forced";
        return Err(ApiError::invalid(Some(chat.parameter), why));
    }
    for function in chat.conversation.tools.iter().map(|tool| &tool["function"]) {
        let name = function["name"].as_str().unwrap_or_default().to_owned();
        if only.as_ref().is_some_and(|only| !only.contains(&name)) {
            continue;
        }
        let is_strict = strict.contains(&name);
        let schema = match arguments_schema(&function["parameters"]) {
            None if is_strict => return Err(unenforceable(&name, "its parameters must be an object")),
            schema if is_strict => schema,
            // A call that the model did not choose to make needs all the guidance that can be had.
            Some(schema) if *is_forced && grammars(model)?.check(&schema, &model.tokenizer).is_ok() => Some(schema),
            _ => is_forced.then(|| json!({"type": "object"})),
        };
        demands.tools.push(Tool { name, schema });
    }
    Ok((!demands.is_empty() || only.is_some()).then_some(demands))
}

/// `None` unless they are an object.
fn arguments_schema(parameters: &Value) -> Option<Value> {
    let none = json!({"type": "object", "properties": {}, "additionalProperties": false});
    let mut schema = if parameters.is_null() { none } else { parameters.as_object()?.clone().into() };
    if schema["type"].is_null() && schema["$ref"].is_null() {
        schema["type"] = "object".into();
    }
    (schema["type"].is_null() || schema["type"] == "object").then_some(schema)
}

fn unenforceable(tool: &str, why: &str) -> ApiError {
    ApiError::invalid(Some("tools"), format_args!("`tools` has {tool:?}, whose schema cannot be enforced: {why}"))
}

/// `format` is where the demands' own comes from.
pub fn compile(
    model: &Model,
    demands: &Demands,
    format: Option<&Format>,
    dialect: &Dialect,
    prompt: &[u32],
) -> Result<Arc<dyn Grammar>, ApiError> {
    let (grammars, tokenizer) = (grammars(model)?, &model.tokenizer);
    let why = match grammars.compile(demands, dialect, tokenizer, prompt) {
        Ok(grammar) => return Ok(grammar),
        Err(why) => why,
    };
    // Only now is it worth finding which schema is at fault.
    if let Some(&Format { ref schema, parameter }) = format
        && let Err(why) = grammars.check(schema, tokenizer)
    {
        return Err(ApiError::invalid(
            Some(parameter),
            format_args!("`{parameter}` has a schema that cannot be enforced: {why}"),
        ));
    }
    let fault = |tool: &Tool| Some(unenforceable(&tool.name, &grammars.check(tool.schema.as_ref()?, tokenizer).err()?));
    let together = || ApiError::invalid(Some("tools"), format_args!("`tools` cannot be enforced: {why}"));
    Err(demands.tools.iter().find_map(fault).unwrap_or_else(together))
}
