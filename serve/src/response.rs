//! A reply in OpenAI's JSON. A whole answer and a chunk of a stream are written from the same pieces.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use axum::http::header;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::Receiver;
use vttc_engine::{Ending, Model, Piece, random};
use vttc_runtime::Token;
use vttc_text::ReplyPart;

use crate::error::ApiError;
use crate::request::{Form, Route};
use crate::worker::{Event, Usage};

/// What OpenAI reports for a token that cannot occur, since JSON has no infinity.
const LOWEST_LOGPROB: f32 = -9999.0;

pub fn json(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Dropping it, as happens when the client goes, cancels the job.
pub struct Answer {
    model: Arc<Model>,
    form: Form,
    events: Receiver<Event>,
    id: u64,
    created: u64,
    calls: usize,
}

impl Answer {
    pub fn new(model: Arc<Model>, form: Form, events: Receiver<Event>) -> Answer {
        Answer { model, form, events, id: random(), created: now(), calls: 0 }
    }

    pub async fn send(self) -> Response {
        if self.form.stream { self.stream() } else { self.whole().await }
    }

    async fn next(&mut self) -> Event {
        self.events.recv().await.unwrap_or_else(|| Event::Failed(ApiError::Internal("the reply was lost".into())))
    }

    async fn whole(mut self) -> Response {
        let mut pieces = Vec::new();
        loop {
            match self.next().await {
                Event::Piece(piece) => pieces.push(piece),
                Event::End(ending, usage) => {
                    let choice = self.choice(&pieces, Some(ending));
                    return json(&self.envelope(Some(choice), Some(usage)));
                }
                Event::Failed(error) => return error.into_response(),
            }
        }
    }

    fn stream(mut self) -> Response {
        let opening = (self.form.route == Route::Chat).then(|| {
            let mut choice = self.choice(&[], None);
            choice["delta"] = json!({"role": "assistant", "content": ""});
            self.envelope(Some(choice), None).to_string()
        });
        let rest = stream::unfold(Some(self), |answer| async {
            let mut answer = answer?;
            let event = answer.next().await;
            let goes_on = matches!(event, Event::Piece(_));
            Some((stream::iter(answer.chunks(event)), goes_on.then_some(answer)))
        });
        let chunks = stream::iter(opening).chain(rest.flatten());
        let events = chunks.map(|chunk| Ok::<_, Infallible>(sse::Event::default().data(chunk)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    fn chunks(&mut self, event: Event) -> Vec<String> {
        match event {
            Event::Piece(piece) if piece.parts.is_empty() && !(self.form.logprobs && piece.token.is_some()) => vec![],
            Event::Piece(piece) => {
                let choice = self.choice(&[piece], None);
                vec![self.envelope(Some(choice), None).to_string()]
            }
            Event::End(ending, usage) => {
                let choice = self.choice(&[], Some(ending));
                let mut chunks = vec![self.envelope(Some(choice), None).to_string()];
                chunks.extend(self.form.usage.then(|| self.envelope(None, Some(usage)).to_string()));
                chunks.push("[DONE]".into());
                chunks
            }
            Event::Failed(error) => vec![error.to_json().to_string()],
        }
    }

    fn envelope(&self, choice: Option<Value>, usage: Option<Usage>) -> Value {
        let (prefix, object) = match self.form.route {
            Route::Chat if self.form.stream => ("chatcmpl", "chat.completion.chunk"),
            Route::Chat => ("chatcmpl", "chat.completion"),
            Route::Completions => ("cmpl", "text_completion"),
        };
        let usage = usage.map(|Usage { prompt, cached, completion }| {
            json!({
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": cached},
            })
        });
        json!({
            "id": format!("{prefix}-{:016x}", self.id),
            "object": object,
            "created": self.created,
            "model": self.model.name,
            "choices": Vec::from_iter(choice),
            "usage": usage,
        })
    }

    fn choice(&mut self, pieces: &[Piece], ending: Option<Ending>) -> Value {
        let (mut text, mut calls) = (String::new(), Vec::new());
        for part in pieces.iter().flat_map(|piece| &piece.parts) {
            match part {
                ReplyPart::Text(more) | ReplyPart::Reasoning(more) => text += more,
                ReplyPart::Call(call) => {
                    let function = json!({"name": call.name, "arguments": call.arguments});
                    let id = format!("call_{:016x}", random());
                    let mut call = json!({"id": id, "type": "function", "function": function});
                    if self.form.stream {
                        call["index"] = self.calls.into();
                    }
                    calls.push(call);
                    self.calls += 1;
                }
            }
        }
        let reason = ending.map(|ending| match ending {
            Ending::Stop | Ending::Cancelled => "stop",
            Ending::ToolCalls => "tool_calls",
            Ending::MaxTokens | Ending::ContextFull => "length",
        });
        let logprobs = (self.form.logprobs && !pieces.is_empty()).then(|| self.logprobs(pieces));
        let mut choice = json!({"index": 0, "logprobs": logprobs, "finish_reason": reason});
        let (key, mut message) = match self.form.route {
            Route::Completions => ("text", text.into()),
            Route::Chat if self.form.stream && text.is_empty() => ("delta", json!({})),
            Route::Chat if self.form.stream => ("delta", json!({"content": text})),
            Route::Chat => {
                let content = (!text.is_empty() || calls.is_empty()).then_some(text);
                ("message", json!({"role": "assistant", "content": content}))
            }
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        choice[key] = message;
        choice
    }

    fn logprobs(&self, pieces: &[Piece]) -> Value {
        let tokens = || pieces.iter().filter_map(|piece| piece.token.as_ref());
        if self.form.route == Route::Chat {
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
        json!({
            "tokens": tokens().map(|token| self.spelling(token.id)).collect::<Value>(),
            "token_logprobs": tokens().map(|token| token.logprob.max(LOWEST_LOGPROB)).collect::<Value>(),
            "top_logprobs": tokens().map(likeliest).collect::<Value>(),
            "text_offset": pieces.iter().filter(|piece| piece.token.is_some()).map(|piece| piece.offset).collect::<Value>(),
        })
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
