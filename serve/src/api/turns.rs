//! Gathers the items or blocks of the other APIs into the messages that chat templates expect.

use serde_json::{Value, json};

use super::append;

const REASONING: &str = "reasoning_content";

#[derive(Default)]
pub struct Turns(pub Vec<Value>);

impl Turns {
    pub fn say(&mut self, role: &str, text: &str) {
        if role == "assistant" {
            join(&mut self.assistant()["content"], text);
        } else {
            self.0.push(json!({"role": role, "content": text}));
        }
    }

    pub fn reason(&mut self, text: &str) {
        if !text.is_empty() {
            join(&mut self.assistant()[REASONING], text);
        }
    }

    /// `arguments` is an object, or one as text.
    pub fn call(&mut self, id: &Value, name: &str, arguments: &Value) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.assistant()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    pub fn result(&mut self, id: &Value, text: &str) {
        self.0.push(json!({"role": "tool", "tool_call_id": id, "content": text}));
    }

    /// All that the assistant does between two others' messages is one message.
    fn assistant(&mut self) -> &mut Value {
        if self.0.last().is_none_or(|last| last["role"] != "assistant") {
            self.0.push(json!({"role": "assistant"}));
        }
        self.0.last_mut().expect("one was just added")
    }
}

fn join(string: &mut Value, text: &str) {
    match string {
        Value::String(_) => append(string, &format!("\n{text}")),
        _ => *string = text.into(),
    }
}

/// A string, or a list of parts that each have a `text`.
pub fn text_of(content: &Value) -> Result<String, &'static str> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts: Option<Vec<_>> =
                parts.iter().map(|part| part["text"].as_str().or(part["refusal"].as_str())).collect();
            Ok(texts.ok_or("has a part that is not text; only text is supported")?.join("\n"))
        }
        _ => Err("has a content that is neither a string nor a list of parts"),
    }
}

/// A tool's definition in the form of `/v1/chat/completions`.
pub fn function(name: &str, description: &Value, parameters: &Value) -> Value {
    // Many templates print the description without asking whether there is one.
    let description = description.as_str().unwrap_or_default();
    let parameters = if parameters.is_null() { &json!({"type": "object", "properties": {}}) } else { parameters };
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}
