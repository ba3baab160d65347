//! The answers of both routes. A whole answer and a chunk of a stream are written from the same pieces.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use vttc_engine::{Ending, Model, Piece};
use vttc_runtime::Token;
use vttc_text::ReplyPart;

use super::Form;
use crate::api::{Chunk, Writer, new_id, now};
use crate::request::Request;
use crate::worker::{Event, Usage};

/// What OpenAI reports for a token that cannot occur, since JSON has no infinity.
const LOWEST_LOGPROB: f32 = -9999.0;

pub struct Answer {
    model: Arc<Model>,
    form: Form,
    streams: bool,
    id: String,
    created: u64,
    choices: Vec<Choice>,
    usage: Usage,
}

#[derive(Default)]
struct Choice {
    /// Those that have not been written.
    pieces: Vec<Piece>,
    ending: Option<Ending>,
    calls_written: usize,
}

fn chunk(data: impl ToString) -> Chunk {
    Chunk { name: None, data: data.to_string() }
}

impl Writer for Answer {
    fn open(&mut self) -> Vec<Chunk> {
        let count = if self.form.is_chat { self.choices.len() } else { 0 };
        let opening = |index| {
            let mut choice = self.choice(index);
            choice["delta"] = json!({"role": "assistant", "content": ""});
            chunk(self.envelope(vec![choice], None))
        };
        (0..count).map(opening).collect()
    }

    fn take(&mut self, event: Event) -> Vec<Chunk> {
        let index = match event {
            Event::Piece { piece, .. }
                if piece.parts.is_empty()
                    && !(self.form.logprobs && piece.token.is_some())
                    && piece.unscored.is_none()
                    && self.streams =>
            {
                return Vec::new();
            }
            Event::Piece { choice, piece } => {
                self.choices[choice].pieces.push(piece);
                choice
            }
            Event::Ended { choice, ending, .. } => {
                self.choices[choice].ending = Some(ending);
                choice
            }
            Event::Done(usage) => {
                self.usage = usage;
                let counts = self.form.usage.then(|| chunk(self.envelope(Vec::new(), Some(usage))));
                return counts.into_iter().chain([chunk("[DONE]")]).collect();
            }
            Event::Failed(error) => return vec![chunk(error.for_openai())],
        };
        let choice = self.streams.then(|| self.choice(index));
        Vec::from_iter(choice.map(|choice| chunk(self.envelope(vec![choice], None))))
    }

    fn whole(&mut self) -> Value {
        let choices = (0..self.choices.len()).map(|index| self.choice(index)).collect();
        self.envelope(choices, Some(self.usage))
    }
}

impl Answer {
    pub fn new(model: Arc<Model>, form: Form, request: &Request) -> Answer {
        Answer {
            model,
            form,
            streams: request.stream,
            id: new_id(if form.is_chat { "chatcmpl-" } else { "cmpl-" }),
            created: now(),
            choices: (0..request.choices()).map(|_| Choice::default()).collect(),
            usage: Usage::default(),
        }
    }

    fn envelope(&self, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let object = match (self.form.is_chat, self.streams) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let usage = usage.map(|Usage { prompt, cached, completion, reasoning }| {
            let mut usage = json!({
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": cached},
            });
            if reasoning > 0 {
                usage["completion_tokens_details"] = json!({"reasoning_tokens": reasoning});
            }
            usage
        });
        json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": self.model.name,
            "choices": choices,
            "usage": usage,
        })
    }

    /// Writes what a choice has gathered since it was last written.
    fn choice(&mut self, index: usize) -> Value {
        let own = &mut self.choices[index];
        let pieces = std::mem::take(&mut own.pieces);
        let (mut text, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
        for part in pieces.iter().flat_map(|piece| &piece.parts) {
            match part {
                ReplyPart::Text(more) => text += more,
                ReplyPart::Reasoning(more) => reasoning += more,
                ReplyPart::Call(call) => {
                    let function = json!({"name": call.name, "arguments": call.arguments});
                    let mut call = json!({"id": new_id("call_"), "type": "function", "function": function});
                    if self.streams {
                        call["index"] = own.calls_written.into();
                    }
                    calls.push(call);
                    own.calls_written += 1;
                }
            }
        }
        let reason = own.ending.map(|ending| match ending {
            Ending::Stop | Ending::Cancelled | Ending::GrammarFailed => "stop",
            Ending::ToolCalls => "tool_calls",
            Ending::MaxTokens | Ending::ContextFull => "length",
        });
        let logprobs = (self.form.logprobs && !pieces.is_empty()).then(|| self.logprobs(&pieces));
        let mut choice = json!({"index": index, "logprobs": logprobs, "finish_reason": reason});
        let (key, mut message) = match (self.form.is_chat, self.streams) {
            (false, _) => ("text", text.into()),
            (true, true) if text.is_empty() => ("delta", json!({})),
            (true, true) => ("delta", json!({"content": text})),
            (true, false) => {
                let content = (!text.is_empty() || calls.is_empty()).then_some(text);
                ("message", json!({"role": "assistant", "content": content}))
            }
        };
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        choice[key] = message;
        choice
    }

    fn logprobs(&self, pieces: &[Piece]) -> Value {
        let tokens = || pieces.iter().filter_map(|piece| piece.token.as_ref());
        if self.form.is_chat {
            let entry = |token: &Token| {
                let mut entry = self.scored(token.id, token.logprob);
                entry["top_logprobs"] = token.top.iter().map(|top| self.scored(top.token, top.logprob)).collect();
                entry
            };
            return json!({"content": tokens().map(entry).collect::<Value>()});
        }
        let likeliest = |token: &Token| {
            let mut by_spelling = Map::new();
            // On this route OpenAI lists the chosen token even where it is not among the likeliest.
            for (id, logprob) in token.top.iter().map(|top| (top.token, top.logprob)).chain([(token.id, token.logprob)])
            {
                by_spelling.entry(self.spelling(id)).or_insert(logprob.max(LOWEST_LOGPROB).into());
            }
            by_spelling
        };
        let mut columns: [Vec<Value>; 4] = Default::default();
        for piece in pieces {
            let unscored = piece.unscored.map(|id| [self.spelling(id).into(), Value::Null, Value::Null, 0.into()]);
            let scored = piece.token.as_ref().map(|token| {
                let logprob = token.logprob.max(LOWEST_LOGPROB);
                [self.spelling(token.id).into(), logprob.into(), likeliest(token).into(), piece.offset.into()]
            });
            for row in unscored.into_iter().chain(scored) {
                columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
            }
        }
        Value::from_iter(["tokens", "token_logprobs", "top_logprobs", "text_offset"].into_iter().zip(columns))
    }

    fn scored(&self, id: u32, logprob: f32) -> Value {
        let bytes = self.model.tokenizer.piece(id);
        json!({"token": self.spelling(id), "logprob": logprob.max(LOWEST_LOGPROB), "bytes": bytes})
    }

    /// A token's text, or `bytes:\xe2\x82` for a part of a character.
    fn spelling(&self, id: u32) -> String {
        let bytes = self.model.tokenizer.piece(id);
        let escaped = || bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
        str::from_utf8(bytes).map_or_else(|_| escaped(), String::from)
    }
}
