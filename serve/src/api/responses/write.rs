//! Its answer, which is a list of items, and the events that build that list.

use std::collections::HashMap;

use serde_json::{Value, json};
use vttc_engine::Ending;
use vttc_text::{ReplyPart, ToolCall};

use super::Form;
use crate::api::{Chunk, Writer, append, new_id, now};
use crate::worker::{Event, Usage};

pub struct Answer {
    /// All but its `output`.
    response: Value,
    namespaced: HashMap<String, (String, String)>,
    output: Vec<Value>,
    /// The kind of the last item, while text can still be added to it.
    growing: Option<Kind>,
    /// For the next [`Writer::take`] to return.
    chunks: Vec<Chunk>,
    sequence_number: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Reasoning,
    Message,
}

impl Writer for Answer {
    fn open(&mut self) -> Vec<Chunk> {
        self.emit_response("response.created");
        self.emit_response("response.in_progress");
        std::mem::take(&mut self.chunks)
    }

    fn take(&mut self, event: Event) -> Vec<Chunk> {
        match event {
            Event::Piece { piece, .. } => piece.parts.into_iter().for_each(|part| match part {
                ReplyPart::Reasoning(text) => self.add_text(Kind::Reasoning, &text),
                ReplyPart::Text(text) => self.add_text(Kind::Message, &text),
                ReplyPart::Call(call) => self.add_call(call),
            }),
            Event::Ended { ending, .. } => self.end(ending),
            Event::Done(Usage { prompt, cached, completion, reasoning }) => {
                self.response["usage"] = json!({
                    "input_tokens": prompt,
                    "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                    "output_tokens": completion,
                    "output_tokens_details": {"reasoning_tokens": reasoning},
                    "total_tokens": prompt + completion,
                });
                let is_complete = self.response["status"] == "completed";
                self.emit_response(if is_complete { "response.completed" } else { "response.incomplete" });
            }
            Event::Failed(error) => {
                self.response["status"] = "failed".into();
                self.response["error"] = json!({"code": "server_error", "message": error.to_string()});
                self.emit_response("response.failed");
            }
        }
        std::mem::take(&mut self.chunks)
    }

    fn whole(&mut self) -> Value {
        let mut response = self.response.clone();
        response["output"] = self.output.clone().into();
        response
    }
}

impl Answer {
    pub fn new(model: &str, Form { settings, namespaced }: Form) -> Answer {
        let own = json!({
            "id": new_id("resp_"), "object": "response", "created_at": now(), "model": model, "status": "in_progress",
            "error": null, "incomplete_details": null, "usage": null,
        });
        let response = merged(own, settings);
        Answer { response, namespaced, output: Vec::new(), growing: None, chunks: Vec::new(), sequence_number: 0 }
    }

    fn emit(&mut self, name: &'static str, fields: Value) {
        let data = merged(json!({"type": name, "sequence_number": self.sequence_number}), fields).to_string();
        self.chunks.push(Chunk { name: Some(name), data });
        self.sequence_number += 1;
    }

    fn emit_response(&mut self, name: &'static str) {
        let response = self.whole();
        self.emit(name, json!({"response": response}));
    }

    /// An event about the inside of the last item.
    fn emit_within(&mut self, name: &'static str, fields: Value) {
        let index = self.output.len() - 1;
        self.emit(name, merged(json!({"item_id": self.output[index]["id"], "output_index": index}), fields));
    }

    fn item(&mut self) -> &mut Value {
        self.output.last_mut().expect("an item has been opened")
    }

    fn open_item(&mut self, item: Value) {
        let item = merged(item, json!({"status": "in_progress"}));
        self.emit("response.output_item.added", json!({"output_index": self.output.len(), "item": item}));
        self.output.push(item);
    }

    fn close_item(&mut self, status: &str) {
        self.item()["status"] = status.into();
        self.emit(
            "response.output_item.done",
            json!({"output_index": self.output.len() - 1, "item": self.output.last()}),
        );
    }

    fn open_text(&mut self, kind: Kind) {
        self.close_text("completed");
        let (item, part) = match kind {
            Kind::Reasoning => (
                json!({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}),
                json!({"type": "reasoning_text", "text": ""}),
            ),
            Kind::Message => (
                json!({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}),
                json!({"type": "output_text", "text": "", "annotations": []}),
            ),
        };
        self.open_item(item);
        self.emit_within("response.content_part.added", json!({"content_index": 0, "part": part}));
        (self.item()["content"], self.growing) = (json!([part]), Some(kind));
    }

    fn add_text(&mut self, kind: Kind, text: &str) {
        if self.growing != Some(kind) {
            self.open_text(kind);
        }
        append(&mut self.item()["content"][0]["text"], text);
        let fields = json!({"content_index": 0, "delta": text});
        match kind {
            Kind::Reasoning => self.emit_within("response.reasoning_text.delta", fields),
            Kind::Message => self.emit_within("response.output_text.delta", merged(fields, json!({"logprobs": []}))),
        }
    }

    fn close_text(&mut self, status: &str) {
        let Some(kind) = self.growing.take() else { return };
        let part = self.item()["content"][0].clone();
        let fields = json!({"content_index": 0, "text": part["text"]});
        match kind {
            Kind::Reasoning => self.emit_within("response.reasoning_text.done", fields),
            Kind::Message => self.emit_within("response.output_text.done", merged(fields, json!({"logprobs": []}))),
        }
        self.emit_within("response.content_part.done", json!({"content_index": 0, "part": part}));
        self.close_item(status);
    }

    fn add_call(&mut self, ToolCall { name, arguments }: ToolCall) {
        self.close_text("completed");
        let item = json!({"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_"), "arguments": ""});
        let names = match self.namespaced.get(&name) {
            Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
            None => json!({"name": name}),
        };
        self.open_item(merged(item, names));
        self.emit_within("response.function_call_arguments.delta", json!({"delta": arguments}));
        self.emit_within("response.function_call_arguments.done", json!({"arguments": arguments}));
        self.item()["arguments"] = arguments.into();
        self.close_item("completed");
    }

    fn end(&mut self, ending: Ending) {
        let is_cut = matches!(ending, Ending::MaxTokens | Ending::ContextFull);
        let status = if is_cut { "incomplete" } else { "completed" };
        // Agents take an answer with neither a message nor a call for a turn that has not ended.
        if !is_cut && self.output.iter().all(|item| item["type"] == "reasoning") {
            self.open_text(Kind::Message);
        }
        self.close_text(status);
        self.response["status"] = status.into();
        self.response["incomplete_details"] = json!(is_cut.then(|| json!({"reason": "max_output_tokens"})));
    }
}

/// One object with the fields of both.
fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}
