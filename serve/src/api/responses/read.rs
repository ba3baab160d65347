//! Its parameters, items and tools.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Form;
use crate::api;
use crate::api::demands::{self, full_name};
use crate::api::fields::{EFFORTS, Fields, is_effort};
use crate::api::turns::{Turns, function, text_of};
use crate::request::{Chat, Input, Request};

/// Tools that OpenAI runs itself. Agents offer some of them by default, and a model is free not to use a tool, so they
/// are left out and not refused.
const HOSTED_TOOLS: [&str; 5] = ["web_search", "file_search", "code_interpreter", "image_generation", "tool_search"];

#[derive(Default, Deserialize)]
struct ReasoningOptions {
    effort: Option<String>,
}

#[derive(Deserialize)]
struct TextOptions {
    format: Option<Value>,
}

pub fn read(fields: &mut Fields) -> Option<(Request, api::Form)> {
    let given = |name, absent: Value| fields.peek(name).cloned().unwrap_or(absent);
    let mut settings =
        json!({"store": false, "tools": given("tools", json!([])), "tool_choice": given("tool_choice", json!("auto"))});
    for name in ["instructions", "max_output_tokens", "temperature", "top_p", "text"] {
        settings[name] = given(name, Value::Null);
    }
    settings["parallel_tool_calls"] = given("parallel_tool_calls", true.into());

    let (messages, mut namespaced) = (messages(fields), HashMap::new());
    let listed = fields.take::<Vec<Value>>("tools", "a list of tools").unwrap_or_default();
    let (mut tools, strict) = fields.check("tools", tools(&listed, &mut namespaced)).unwrap_or_default();
    let calls = demands::openai_calls(fields, &mut tools, strict);
    let text = fields.take::<TextOptions>("text", "an object");
    let format = demands::format(fields, "text", text.and_then(|text| text.format));

    let has_effort = |options: &ReasoningOptions| options.effort.as_deref().is_none_or(is_effort);
    let reasoning = fields.take_if("reasoning", &format!("an object whose effort is {EFFORTS}"), has_effort);
    let conversation = fields.conversation(("input", messages), tools, |conversation| {
        if let Some(effort) = reasoning.unwrap_or_default().effort {
            conversation.set_reasoning_effort(&effort);
        }
    });
    refuse_the_impossible(fields);
    let reasoning = fields.defaults.other_reasoning;
    let input = conversation
        .map(|conversation| Input::Chat(Box::new(Chat { conversation, calls, format, reasoning, parameter: "input" })));
    let max_tokens = fields.token_limit("max_output_tokens").unwrap_or(usize::MAX);
    Some((fields.request(input, max_tokens, Vec::new())?, api::Form::Responses(Form { settings, namespaced })))
}

fn refuse_the_impossible(fields: &mut Fields) {
    for name in ["previous_response_id", "conversation"] {
        if fields.take::<Value>(name, "anything").is_some() {
            fields.fault(name, "is not supported, since nothing is stored; send the whole conversation as `input`");
        }
    }
    // What else can be included belongs to hosted tools, to images or to encrypted reasoning, and there are none.
    let has_no_logprobs = |list: &Vec<String>| !list.iter().any(|name| name.ends_with(".logprobs"));
    fields.take_if("include", "a list without logprobs, which /v1/chat/completions gives", has_no_logprobs);
    fields.only_as(json!({"background": false, "truncation": "disabled", "top_logprobs": 0}));
    fields.ignore(&["stream_options", "max_tool_calls", "client_metadata"]);
}

fn messages(fields: &mut Fields) -> Option<Vec<Value>> {
    let mut turns = Turns::default();
    if let Some(instructions) = fields.take::<String>("instructions", "a string").filter(|text| !text.is_empty()) {
        turns.say("system", &instructions);
    }
    fields.require("input");
    let is_input = |input: &Value| input.is_string() || input.as_array().is_some_and(|items| !items.is_empty());
    match fields.take_if("input", "a string or a list of at least one item", is_input)? {
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                fields.check("input", add_item(&mut turns, item).map_err(|what| format!("item {index} {what}")));
            }
        }
        text => turns.say("user", text.as_str()?),
    }
    Some(turns.0)
}

fn add_item(turns: &mut Turns, item: &Value) -> Result<(), &'static str> {
    match item["type"].as_str().unwrap_or("message") {
        "message" => {
            let role = item["role"].as_str().filter(|role| ["system", "developer", "user", "assistant"].contains(role));
            turns.say(role.ok_or("needs the role system, developer, user or assistant")?, &text_of(&item["content"])?);
        }
        "reasoning" => {
            let whole = text_of(&item["content"])?;
            turns.reason(&if whole.is_empty() { text_of(&item["summary"])? } else { whole });
        }
        "function_call" => {
            let name = full_name(item["namespace"].as_str(), item["name"].as_str().ok_or("has no name")?);
            turns.call(
                &item["call_id"],
                &name,
                &item["arguments"].as_str().ok_or("has no arguments as a string")?.into(),
            );
        }
        "function_call_output" => turns.result(&item["call_id"], &text_of(&item["output"])?),
        "item_reference" => return Err("refers to a stored item, and nothing is stored; send the item itself"),
        _ => return Err("has a type other than message, reasoning, function_call or function_call_output"),
    }
    Ok(())
}

/// Their definitions, and the names of the strict ones.
fn tools(
    listed: &[Value],
    namespaced: &mut HashMap<String, (String, String)>,
) -> Result<(Vec<Value>, Vec<String>), &'static str> {
    let (mut functions, mut strict) = (Vec::new(), Vec::new());
    for entry in listed {
        let (namespace, members) = match (entry["type"].as_str().unwrap_or_default(), &entry["tools"]) {
            ("namespace", Value::Array(members)) => (entry["name"].as_str(), members.as_slice()),
            (kind, _) if HOSTED_TOOLS.iter().any(|hosted| kind.starts_with(hosted)) => continue,
            _ => (None, std::slice::from_ref(entry)),
        };
        for tool in members {
            let name = tool["name"].as_str().filter(|_| tool["type"] == "function");
            let name =
                name.ok_or(r#"must be a list of {"type": "function", "name": ...}, or of namespaces of those"#)?;
            let known_as = full_name(namespace, name);
            strict.extend((tool["strict"] == true).then(|| known_as.clone()));
            functions.push(function(&known_as, &tool["description"], &tool["parameters"]));
            namespaced.extend(namespace.map(|namespace| (known_as, (namespace.into(), name.into()))));
        }
    }
    Ok((functions, strict))
}
