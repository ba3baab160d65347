//! What a chat template is given.

use serde_json::{Map, Value};

use super::fit::fit;
use crate::Error;

/// The arguments of `apply_chat_template`.
#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    /// Objects with a `role` and a `content`. A template that has no `developer` role gets `system` for it, and an
    /// earlier reply's reasoning goes where the template reads it.
    pub messages: Vec<Value>,
    /// Function definitions in OpenAI's form.
    pub tools: Vec<Value>,
    /// Whether to open the assistant's turn at the end.
    pub add_generation_prompt: bool,
    /// Whether to end the prompt inside the last message, so that the model goes on with it.
    pub continue_final_message: bool,
    /// Further variables of the template, such as `enable_thinking`.
    pub switches: Map<String, Value>,
}

impl Conversation {
    /// The variables that no switch can set.
    pub const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

    /// Asks for the assistant's next turn, with no tools or switches.
    pub fn new(messages: Vec<Value>) -> Self {
        Self {
            messages,
            tools: Vec::new(),
            add_generation_prompt: true,
            continue_final_message: false,
            switches: Map::new(),
        }
    }

    /// Like [`Conversation::new`], for the messages of an OpenAI request. Templates expect each content as one string,
    /// and the arguments of an earlier tool call as an object rather than as JSON text.
    pub fn from_openai(mut messages: Vec<Value>) -> Result<Self, Error> {
        let faults = messages.iter_mut().enumerate();
        let faults = faults.filter_map(|(index, message)| Some(format!("messages[{index}] {}", adapt(message).err()?)));
        let faults: Vec<_> = faults.collect();
        if faults.is_empty() { Ok(Self::new(messages)) } else { Err(Error::Messages(faults)) }
    }

    /// Sets the variables by which templates take OpenAI's `reasoning_effort`, unless they are set already.
    pub fn set_reasoning_effort(&mut self, effort: &str) {
        self.switches.entry("reasoning_effort").or_insert(effort.into());
        self.set_thinking(effort != "none");
    }

    /// The same for whether to reason at all. Qwen and GLM use the first name, DeepSeek and Granite the second.
    pub fn set_thinking(&mut self, on: bool) {
        for name in ["enable_thinking", "thinking"] {
            self.switches.entry(name).or_insert(on.into());
        }
    }

    pub(super) fn context(&self, template: &str) -> Map<String, Value> {
        let mut context = self.switches.clone();
        context.insert("messages".into(), self.messages.clone().into());
        context.insert("tools".into(), (!self.tools.is_empty()).then(|| self.tools.clone()).into());
        context.insert("add_generation_prompt".into(), self.add_generation_prompt.into());
        context.entry("documents").or_insert(Value::Null);
        fit(&mut context, template);
        context
    }
}

fn adapt(message: &mut Value) -> Result<(), &'static str> {
    let fields = message.as_object_mut().ok_or("is not an object")?;
    // Some templates ask only whether a key is there.
    fields.retain(|key, value| {
        !(value.is_null() || (key == "tool_calls" && value.as_array().is_some_and(Vec::is_empty)))
    });
    // Some write the role between `<|` and `|>`.
    let role = fields.get("role").and_then(Value::as_str).ok_or("has no role")?;
    if !["system", "developer", "user", "assistant", "tool"].contains(&role) {
        return Err("has a role other than system, developer, user, assistant or tool");
    }
    if fields.contains_key("function_call") {
        return Err("has a function_call, which is not supported; give it in tool_calls");
    }
    let content = fields.entry("content").or_insert("".into());
    if let Value::Array(parts) = content {
        let texts: Option<Vec<_>> = parts.iter().map(|part| part["text"].as_str()).collect();
        *content = texts.ok_or("has a content part that is not text; only text is supported")?.join("\n").into();
    }
    if !content.is_string() {
        return Err("has a content that is neither a string nor a list of parts");
    }
    let calls = fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(text) = arguments.as_str() {
            // Clients send back calls that were cut short, and would go on doing so if that were refused.
            *arguments = serde_json::from_str::<Map<_, _>>(text).unwrap_or_default().into();
        }
    }
    Ok(())
}
