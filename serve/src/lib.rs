//! An OpenAI-compatible server for one plan on one device.
//!
//! One thread speaks HTTP and another drives the device. They meet in bounded channels on which the device never waits.

mod error;
mod metrics;
mod prepare;
mod request;
mod response;
mod routes;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use tokio::sync::{Semaphore, oneshot};
use vttc_engine::{Dispatcher, Model, Monitor};

use self::metrics::Metrics;
use self::request::Route;
use self::routes::Server;

/// How often the HTTP thread looks for a signal, and then for the end of the last request.
const GLANCE: Duration = Duration::from_millis(100);
/// How long clients have to read their answers once the last is complete.
const LAST_CALL: Duration = Duration::from_secs(10);
/// Threads that parse, render and tokenize.
const PREPARERS: usize = 4;

pub struct Options {
    pub api_key: Option<String>,
    /// How many requests may wait for a slot.
    pub queue: usize,
}

/// Serves until the monitor has interrupted and every request is answered. Fails then if the device has.
pub fn serve(
    listener: TcpListener,
    dispatcher: Dispatcher,
    model: Model,
    options: Options,
    monitor: Arc<dyn Monitor>,
) -> Result<()> {
    let (model, slots) = (Arc::new(model), dispatcher.slots());
    let capacity = slots + options.queue;
    let (orders, inbox) = mpsc::sync_channel(capacity);
    let metrics = Arc::new(Metrics::new(slots, options.queue));
    let server = Server {
        model: model.clone(),
        metrics: metrics.clone(),
        monitor: monitor.clone(),
        orders,
        places: Arc::new(Semaphore::new(capacity)),
        capacity,
        api_key: options.api_key,
        started: response::now(),
    };
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(PREPARERS).build()?;
    let http = std::thread::Builder::new().name("http".into());
    let http = http.spawn(move || runtime.block_on(listen(listener, Arc::new(server))))?;
    // The device stays on the thread that opened it. Its work ends when the HTTP thread drops `orders`.
    let worked = worker::run(dispatcher, &model.tokenizer, &inbox, &metrics, &*monitor);
    http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).context("the server cannot listen")?;
    worked
}

async fn listen(listener: TcpListener, server: Arc<Server>) -> std::io::Result<()> {
    // Nagle's algorithm would hold tokens back.
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
    let (close, closed) = oneshot::channel::<()>();
    let serving =
        axum::serve(listener, routes::router(server.clone())).with_graceful_shutdown(async { _ = closed.await });
    let serving = tokio::spawn(serving.into_future());
    while server.monitor.check().is_ok() {
        tokio::time::sleep(GLANCE).await;
    }
    if server.open_requests() > 0 {
        server
            .monitor
            .note(format_args!("finishing {} open requests; a second signal ends them now", server.open_requests()));
    }
    while server.open_requests() > 0 {
        tokio::time::sleep(GLANCE).await;
    }
    drop(close);
    _ = tokio::time::timeout(LAST_CALL, serving).await;
    Ok(())
}

/// For fuzzers: whether the chat route and the completions route accept a body. It must never panic.
pub fn accepts_request(body: &[u8]) -> [bool; 2] {
    [Route::Chat, Route::Completions].map(|route| request::parse(route, body).is_ok())
}
