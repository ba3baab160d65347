//! The APIs. Each reads its JSON into a [`Request`], and writes the worker's events in its own form.
//!
//! Nothing here knows the network. Reading knows no model either, so that it can be fuzzed.

mod completions;
mod demands;
mod fields;
mod messages;
mod responses;
mod tokens;
mod turns;

use std::sync::Arc;
use std::time::SystemTime;

use serde_json::Value;
use vttc_engine::Model;

use self::fields::Fields;
pub use self::tokens::{count_tokens, detokenize, tokenize};
use crate::Defaults;
use crate::error::ApiError;
use crate::request::Request;
use crate::worker::Event;

/// The routes that generate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    Messages,
}

/// What a request has said about how its answer is to be written.
pub enum Form {
    Completions(completions::Form),
    Responses(responses::Form),
    Messages,
}

/// One server-sent event.
pub struct Chunk {
    pub name: Option<&'static str>,
    pub data: String,
}

/// A stream and a whole answer are written from the same events, so they cannot differ.
pub trait Writer: Send {
    /// The chunks that start a stream.
    fn open(&mut self) -> Vec<Chunk>;

    /// The chunks that an event adds to a stream.
    fn take(&mut self, event: Event) -> Vec<Chunk>;

    /// The answer to a request that does not stream, once it has taken [`Event::Done`].
    fn whole(&mut self) -> Value;
}

impl Route {
    pub fn path(self) -> &'static str {
        match self {
            Route::Chat => "/v1/chat/completions",
            Route::Completions => "/v1/completions",
            Route::Responses => "/v1/responses",
            Route::Messages => "/v1/messages",
        }
    }

    /// Names every parameter that is wrong, unknown or not supported.
    pub fn read(self, body: &[u8], defaults: &Defaults) -> Result<(Request, Form), ApiError> {
        let mut fields = Fields::new(body, defaults)?;
        let read = match self {
            Route::Chat => completions::read_chat(&mut fields),
            Route::Completions => completions::read_text(&mut fields),
            Route::Responses => responses::read(&mut fields),
            Route::Messages => messages::read(&mut fields).map(|request| (request, Form::Messages)),
        };
        fields.finish(read)
    }
}

impl Form {
    pub fn writer(self, model: Arc<Model>, request: &Request, prompt_tokens: usize) -> Box<dyn Writer> {
        match self {
            Form::Completions(form) => Box::new(completions::Answer::new(model, form, request)),
            Form::Responses(form) => Box::new(responses::Answer::new(&model.name, form)),
            Form::Messages => Box::new(messages::Answer::new(&model.name, prompt_tokens)),
        }
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", vttc_engine::random())
}

/// Adds text to a JSON string.
fn append(string: &mut Value, more: &str) {
    if let Value::String(text) = string {
        *text += more;
    }
}
