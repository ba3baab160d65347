//! Its answer, which is a list of blocks, and the events that build that list.

use serde_json::{Value, json};
use vttc_engine::Ending;
use vttc_text::{ReplyPart, ToolCall};

use crate::api::{Chunk, Writer, append, new_id};
use crate::worker::{Event, Usage};

pub struct Answer {
    /// All but its `content`.
    message: Value,
    content: Vec<Value>,
    /// The type of the last block, while text can still be added to it. It is also the key of that text.
    growing: Option<&'static str>,
    /// For the next [`Writer::take`] to return.
    chunks: Vec<Chunk>,
}

impl Writer for Answer {
    fn open(&mut self) -> Vec<Chunk> {
        let message = self.whole();
        self.emit("message_start", json!({"message": message}));
        std::mem::take(&mut self.chunks)
    }

    fn take(&mut self, event: Event) -> Vec<Chunk> {
        match event {
            Event::Piece { piece, .. } => piece.parts.into_iter().for_each(|part| match part {
                ReplyPart::Reasoning(text) => self.add_text("thinking", &text),
                ReplyPart::Text(text) => self.add_text("text", &text),
                ReplyPart::Call(call) => self.add_call(call),
            }),
            Event::Ended { ending, stop_string, .. } => {
                self.close_text();
                let stop_string = stop_string.filter(|_| ending == Ending::Stop);
                self.message["stop_reason"] = Value::from(match ending {
                    Ending::Stop if stop_string.is_some() => "stop_sequence",
                    Ending::Stop | Ending::Cancelled | Ending::GrammarFailed => "end_turn",
                    Ending::ToolCalls => "tool_use",
                    Ending::MaxTokens => "max_tokens",
                    Ending::ContextFull => "model_context_window_exceeded",
                });
                self.message["stop_sequence"] = stop_string.into();
            }
            Event::Done(counts) => {
                self.message["usage"] = usage(counts);
                let delta =
                    json!({"stop_reason": self.message["stop_reason"], "stop_sequence": self.message["stop_sequence"]});
                self.emit("message_delta", json!({"delta": delta, "usage": usage(counts)}));
                self.emit("message_stop", json!({}));
            }
            Event::Failed(error) => self.emit("error", error.for_anthropic()),
        }
        std::mem::take(&mut self.chunks)
    }

    fn whole(&mut self) -> Value {
        let mut message = self.message.clone();
        message["content"] = self.content.clone().into();
        message
    }
}

/// Here `input_tokens` leaves the cached ones out.
fn usage(Usage { prompt, cached, completion, .. }: Usage) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": completion,
    })
}

impl Answer {
    pub fn new(model: &str, prompt_tokens: usize) -> Answer {
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": model,
            "stop_reason": null, "stop_sequence": null, "usage": usage(Usage { prompt: prompt_tokens, ..Usage::default() }),
        });
        Answer { message, content: Vec::new(), growing: None, chunks: Vec::new() }
    }

    fn emit(&mut self, name: &'static str, mut fields: Value) {
        fields["type"] = name.into();
        self.chunks.push(Chunk { name: Some(name), data: fields.to_string() });
    }

    fn open_block(&mut self, block: Value) {
        self.close_text();
        self.emit("content_block_start", json!({"index": self.content.len(), "content_block": block}));
        self.content.push(block);
    }

    /// Returns the block, for the same change to be made to it.
    fn emit_delta(&mut self, delta: Value) -> &mut Value {
        let index = self.content.len() - 1;
        self.emit("content_block_delta", json!({"index": index, "delta": delta}));
        &mut self.content[index]
    }

    fn close_block(&mut self) {
        self.emit("content_block_stop", json!({"index": self.content.len() - 1}));
    }

    fn add_text(&mut self, kind: &'static str, text: &str) {
        if self.growing != Some(kind) {
            let mut block = json!({"type": kind, kind: ""});
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.open_block(block);
            self.growing = Some(kind);
        }
        append(&mut self.emit_delta(json!({"type": format!("{kind}_delta"), kind: text}))[kind], text);
    }

    fn close_text(&mut self) {
        let Some(kind) = self.growing.take() else { return };
        if kind == "thinking" {
            // Some clients send thinking back only if it has a signature. None is checked.
            let signature = new_id("");
            self.emit_delta(json!({"type": "signature_delta", "signature": signature}))["signature"] =
                signature.as_str().into();
        }
        self.close_block();
    }

    fn add_call(&mut self, ToolCall { name, arguments }: ToolCall) {
        self.open_block(json!({"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}));
        let input = serde_json::from_str(&arguments).unwrap_or_else(|_| json!({}));
        self.emit_delta(json!({"type": "input_json_delta", "partial_json": arguments}))["input"] = input;
        self.close_block();
    }
}
