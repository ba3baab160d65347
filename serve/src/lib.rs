//! The HTTP server for one plan on one device: OpenAI's Completions and Responses APIs, and Anthropic's Messages.
//!
//! One thread speaks HTTP (`http`) and another drives the device (`worker`), which never waits for the first. Each API
//! (`api`) only translates: from its JSON to a `Request`, and from the worker's events back to its JSON.

mod api;
mod constrain;
mod error;
mod health;
mod http;
mod log;
mod metrics;
mod prepare;
mod request;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use vttc_engine::{Dispatcher, Model, Monitor};
use vttc_runtime::Sampling;

use crate::api::Route;
use crate::health::Health;
pub use crate::health::PlanCheck;
use crate::http::Server;
use crate::log::Log;
use crate::metrics::Metrics;

pub struct Options {
    pub api_key: Option<String>,
    /// How many requests may wait for a slot.
    pub queue: usize,
    /// The web pages that may call the server, each as a browser writes its origin, or `*`.
    pub origins: Vec<String>,
    pub defaults: Defaults,
    pub plan_check: Option<PlanCheck>,
}

/// What holds where a request does not say otherwise.
#[derive(Clone, Default)]
pub struct Defaults {
    /// All but the seed.
    pub sampling: Sampling,
    pub seed: Option<u64>,
    /// Variables of the chat template.
    pub switches: Map<String, Value>,
    /// Where `/v1/chat/completions` puts a model's reasoning.
    pub chat_reasoning: Reasoning,
    /// The same for `/v1/responses` and `/v1/messages`.
    pub other_reasoning: Reasoning,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reasoning {
    /// In the text, with its tags.
    #[default]
    Inline,
    /// In the API's own place for it.
    Separate,
}

/// Serves until the monitor has interrupted and every request is answered. Fails then if the device or the plan has.
pub fn serve(
    listener: TcpListener,
    dispatcher: Dispatcher,
    model: Model,
    mut options: Options,
    monitor: Arc<dyn Monitor>,
) -> Result<()> {
    let (model, log) = (Arc::new(model), Log::start(monitor.clone())?);
    let health = Arc::new(Health::new(options.plan_check.take(), monitor, log.clone()));
    let metrics = Arc::new(Metrics::new(dispatcher.slots(), options.queue));
    metrics.follow(dispatcher.engine());
    // The server's places bound what this can hold.
    let (orders, inbox) = mpsc::channel();
    let server = Server::new(model.clone(), options, dispatcher.slots(), orders, (&health, &metrics, &log));
    let http = std::thread::Builder::new().name("http".into()).spawn(move || http::run(listener, server))?;
    // The device stays on the thread that opened it. Its work ends when the HTTP thread drops `orders`.
    worker::run(dispatcher, &model.tokenizer, &inbox, (&health, &metrics, &log));
    let listened = http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    log.flush();
    listened.context("the server cannot listen")?;
    health.failure().map_or(Ok(()), |failure| Err(anyhow::anyhow!(failure.to_owned())))
}

/// For fuzzers: whether the chat, completions, responses and messages routes accept a body. It must never panic.
pub fn accepts_request(body: &[u8]) -> [bool; 4] {
    let routes = [Route::Chat, Route::Completions, Route::Responses, Route::Messages];
    routes.map(|route| route.read(body, &Defaults::default()).is_ok())
}
