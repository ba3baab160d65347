//! Puts messages and tools where a model's template will look for them.

use serde_json::{Map, Value, json};

use crate::{ReasoningTags, ToolSyntax};

const REASONING: &str = "reasoning_content";

pub fn fit(context: &mut Map<String, Value>, template: &str) {
    let (syntax, tags) = (ToolSyntax::of_template(template), ReasoningTags::of_template(template));
    let [has_developer, has_calls] = ["developer", "tool_calls"].map(|word| template.contains(word));
    let takes_reasoning_apart = template.contains(REASONING) || syntax == Some(ToolSyntax::Harmony);
    for message in context["messages"].as_array_mut().into_iter().flatten() {
        if message["role"] == "developer" && !has_developer {
            message["role"] = "system".into();
        }
        if message["role"] == "assistant"
            && takes_reasoning_apart
            && message[REASONING].is_null()
            && let Some((reasoning, answer)) = message["content"].as_str().and_then(|content| tags.split(content))
        {
            (message[REASONING], message["content"]) = (reasoning.into(), answer.into());
        }
        if tags == ReasoningTags::MISTRAL
            && !takes_reasoning_apart
            && let (Some(reasoning), Some(content)) = (message[REASONING].as_str(), message["content"].as_str())
        {
            message["content"] = [tags.open, reasoning, tags.close, content].concat().into();
        }
        match syntax {
            Some(ToolSyntax::Mistral) => fit_mistrals_ids(message),
            Some(ToolSyntax::Harmony) => {
                fold_words_beside_calls(message);
                if message[REASONING].is_string() && message["thinking"].is_null() {
                    message["thinking"] = message[REASONING].clone();
                }
            }
            Some(ToolSyntax::Gemma) => fold_words_beside_calls(message),
            Some(ToolSyntax::Phi) if !has_calls => write_phis_calls(message),
            _ => {}
        }
    }
    match syntax {
        Some(ToolSyntax::Harmony) => fit_harmonys_settings(context),
        Some(ToolSyntax::Phi) => hand_phi_its_tools(context),
        _ => {}
    }
}

fn fit_mistrals_ids(message: &mut Value) {
    message.get_mut("tool_call_id").into_iter().for_each(fit_mistrals_id);
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(|call| call.get_mut("id")).for_each(fit_mistrals_id);
}

/// Mistral's templates refuse a call's id unless it has nine characters. Ids differ at their ends.
fn fit_mistrals_id(id: &mut Value) {
    const LENGTH: usize = 9;
    if let Some(text) = id.as_str().filter(|text| text.chars().count() != LENGTH) {
        let kept: String = text.chars().filter(char::is_ascii_alphanumeric).collect();
        *id = format!("{:0>LENGTH$}", &kept[kept.len().saturating_sub(LENGTH)..]).into();
    }
}

/// Makes what was said before a call part of the reasoning. gpt-oss's template refuses to take both. Gemma's would put the
/// words after the call's result and end the turn there, so that the model is not asked to go on.
fn fold_words_beside_calls(message: &mut Value) {
    let words = message["content"].as_str().filter(|text| !text.is_empty() && message["tool_calls"].is_array());
    let Some(words) = words else { return };
    let reasoning = Vec::from_iter(message[REASONING].as_str().into_iter().chain([words])).join("\n");
    (message[REASONING], message["content"]) = (reasoning.into(), "".into());
}

/// The model knows three efforts, and the template prints each tool's description without asking whether there is one.
fn fit_harmonys_settings(context: &mut Map<String, Value>) {
    if let Some(effort) = context.get_mut("reasoning_effort") {
        match effort.as_str() {
            Some("none" | "minimal") => *effort = "low".into(),
            Some("xhigh" | "max") => *effort = "high".into(),
            _ => {}
        }
    }
    let tools = context["tools"].as_array_mut().into_iter().flatten();
    for function in tools.filter_map(|tool| tool.get_mut("function")).filter(|function| function.is_object()) {
        if function["description"].is_null() {
            function["description"] = "".into();
        }
    }
}

/// Phi's template shows only a message's content.
fn write_phis_calls(message: &mut Value) {
    let (Some(calls), Some(content)) = (message["tool_calls"].as_array(), message["content"].as_str()) else { return };
    let call = |call: &Value| json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]});
    let [open, close] = [ToolSyntax::Phi.open(), ToolSyntax::Phi.close()].map(Option::unwrap_or_default);
    message["content"] = format!("{content}{open}{}{close}", calls.iter().map(call).collect::<Value>()).into();
}

/// It takes them as JSON text, in the system message.
fn hand_phi_its_tools(context: &mut Map<String, Value>) {
    let Some(tools) = context["tools"].as_array() else { return };
    let functions: Value = tools.iter().map(|tool| tool.get("function").unwrap_or(tool).clone()).collect();
    let Some(messages) = context["messages"].as_array_mut() else { return };
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": "You are a helpful assistant with some tools."}));
    }
    messages[0]["tools"] = functions.to_string().into();
}
