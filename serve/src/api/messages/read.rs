//! Its parameters, blocks and tools.

use serde::Deserialize;
use serde_json::Value;

use crate::api::demands;
use crate::api::fields::{EFFORTS, Fields, is_effort};
use crate::api::turns::{Turns, function, text_of};
use crate::request::{Chat, Input, Request};

#[derive(Deserialize)]
struct Thinking {
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Value>,
}

pub fn read(fields: &mut Fields) -> Option<Request> {
    fields.require("max_tokens");
    let (max_tokens, stops) = (fields.token_limit("max_tokens").unwrap_or(usize::MAX), fields.stops("stop_sequences"));
    let input = chat(fields).map(Input::Chat);
    fields.request(input, max_tokens, stops)
}

/// All that goes into the prompt.
pub fn chat(fields: &mut Fields) -> Option<Box<Chat>> {
    fields.ignore(&[
        "cache_control",
        "context_management",
        "inference_geo",
        "speed",
        "user_profile_id",
        "workspace_id",
    ]);
    let messages = messages(fields);
    let listed = fields.take::<Vec<Value>>("tools", "a list of tools").unwrap_or_default();
    let mut tools = fields.check("tools", listed.iter().map(tool).collect::<Result<Vec<_>, _>>()).unwrap_or_default();
    let calls = demands::anthropic_calls(fields, &mut tools, demands::strict_names(listed.iter()));

    let thinking = fields.take::<Thinking>("thinking", "an object with a type");
    let has_effort = |config: &OutputConfig| config.effort.as_deref().is_none_or(is_effort);
    let config = fields.take_if("output_config", &format!("an object whose effort is {EFFORTS}"), has_effort);
    let (OutputConfig { effort, format }, older) =
        (config.unwrap_or_default(), fields.take("output_format", "anything"));
    let format = demands::format(fields, "output_config", format).or(demands::format(fields, "output_format", older));
    let conversation = fields.conversation(("messages", messages), tools, |conversation| {
        // A conversation that ends with the assistant's words asks for the rest of them.
        let is_begun = |last: &Value| last["role"] == "assistant" && last["tool_calls"].is_null();
        conversation.continue_final_message = conversation.messages.last().is_some_and(is_begun);
        conversation.add_generation_prompt = !conversation.continue_final_message;
        if let Some(thinking) = thinking {
            conversation.set_thinking(thinking.kind != "disabled");
        }
        if let Some(effort) = effort {
            conversation.set_reasoning_effort(&effort);
        }
    })?;
    let reasoning = fields.defaults.other_reasoning;
    Some(Box::new(Chat { conversation, calls, format, reasoning, parameter: "messages" }))
}

fn messages(fields: &mut Fields) -> Option<Vec<Value>> {
    let mut turns = Turns::default();
    let system = fields.take::<Value>("system", "text").unwrap_or_default();
    if let Some(text) = fields.check("system", text_of(&system)).filter(|text| !text.is_empty()) {
        turns.say("system", &text);
    }
    fields.require("messages");
    let messages =
        fields.take_if("messages", "a list of at least one message", |list: &Vec<Value>| !list.is_empty())?;
    // Messages of one role that follow each other are one turn.
    let mut index = 0;
    for turn in messages.chunk_by(|one, next| one["role"] == next["role"]) {
        fields.check("messages", add_turn(&mut turns, turn).map_err(|what| format!("item {index} {what}")));
        index += turn.len();
    }
    Some(turns.0)
}

fn add_turn(turns: &mut Turns, messages: &[Value]) -> Result<(), &'static str> {
    let role = messages[0]["role"].as_str().filter(|role| ["user", "assistant", "system"].contains(role));
    let role = role.ok_or("needs the role user, assistant or system")?;
    let mut texts = Vec::new();
    for content in messages.iter().map(|message| &message["content"]) {
        let Value::Array(blocks) = content else {
            texts.push(content.as_str().ok_or("has a content that is neither a string nor a list of blocks")?);
            continue;
        };
        for block in blocks {
            let text = |key: &str| block[key].as_str().ok_or("has a block that lacks its text or its name");
            match (block["type"].as_str().unwrap_or_default(), role) {
                ("text", _) => texts.push(text("text")?),
                ("thinking", "assistant") => turns.reason(text("thinking")?),
                ("redacted_thinking", "assistant") => {}
                ("tool_use", "assistant") if block["input"].is_object() => {
                    turns.call(&block["id"], text("name")?, &block["input"])
                }
                ("tool_result", "user") => turns.result(&block["tool_use_id"], &text_of(&block["content"])?),
                _ => return Err("has a block other than text, the assistant's thinking or tool_use, or a tool_result"),
            }
        }
    }
    if !texts.is_empty() {
        turns.say(role, &texts.join("\n"));
    }
    Ok(())
}

fn tool(tool: &Value) -> Result<Value, &'static str> {
    let name = tool["name"].as_str().filter(|_| tool["input_schema"].is_object());
    let name =
        name.ok_or("must each have a name and an input_schema; the tools that Anthropic defines are not supported")?;
    Ok(function(name, &tool["description"], &tool["input_schema"]))
}
