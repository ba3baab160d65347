//! The HTTP thread: connections, who is let in, the routes, and how answers are sent.

mod access;
mod answer;
mod body;
mod connections;
mod report;
mod routes;
mod socket;

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use hyper_util::server::graceful::GracefulShutdown;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use vttc_engine::Model;

use self::socket::{Busy, Connection};
use crate::error::ApiError;
use crate::health::Health;
use crate::log::Log;
use crate::metrics::Metrics;
use crate::worker::Order;
use crate::{Options, api};

/// How often the thread looks for a signal, and then for the end of the last request.
const GLANCE: Duration = Duration::from_millis(100);
/// How long clients have to read their answers once the last is complete.
const LAST_CALL: Duration = Duration::from_secs(10);
/// Threads that parse, render and tokenize.
const PREPARERS: usize = 4;

pub struct Server {
    model: Arc<Model>,
    options: Options,
    health: Arc<Health>,
    metrics: Arc<Metrics>,
    log: Log,
    orders: Sender<Order>,
    /// One for each slot and each place in the queue: `capacity` in all.
    places: Arc<Semaphore>,
    capacity: usize,
    preparers: Arc<Semaphore>,
    bodies: body::Budget,
    started: u64,
}

/// A request's place in a slot or in the queue.
pub struct Place {
    _permit: OwnedSemaphorePermit,
    _busy: Busy,
}

impl Server {
    pub fn new(
        model: Arc<Model>,
        options: Options,
        slots: usize,
        orders: Sender<Order>,
        (health, metrics, log): (&Arc<Health>, &Arc<Metrics>, &Log),
    ) -> Server {
        let capacity = slots + options.queue;
        Server {
            model,
            options,
            health: health.clone(),
            metrics: metrics.clone(),
            log: log.clone(),
            orders,
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
            preparers: Arc::new(Semaphore::new(PREPARERS)),
            bodies: body::Budget::new(),
            started: api::now(),
        }
    }

    fn open_requests(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    fn take_place(&self, connection: &Connection) -> Result<Place, ApiError> {
        let permit = self.places.clone().try_acquire_owned().map_err(|_| ApiError::QueueFull)?;
        Ok(Place { _permit: permit, _busy: connection.activity.busy() })
    }

    /// Runs slow work off this thread. Until a preparer is free, dropping the future drops the work too.
    async fn prepare<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Server) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (preparer, server) = (self.preparers.clone().acquire_owned().await, self.clone());
        let done = tokio::task::spawn_blocking(move || {
            let _preparer = preparer;
            work(&server)
        });
        done.await.map_err(|error| ApiError::Internal(error.to_string()))?
    }
}

/// Returns once a signal has come and every request is answered.
pub fn run(listener: TcpListener, server: Server) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    let (runtime, server) = (tokio::runtime::Builder::new_current_thread().enable_all().build()?, Arc::new(server));
    runtime.block_on(async {
        let (listener, shutdown) = (tokio::net::TcpListener::from_std(listener)?, GracefulShutdown::new());
        let accepting = connections::accept(listener, routes::router(server.clone()), server.capacity, &shutdown);
        futures_util::future::select(Box::pin(accepting), Box::pin(drained(&server))).await;
        _ = tokio::time::timeout(LAST_CALL, shutdown.shutdown()).await;
        Ok(())
    })
}

async fn drained(server: &Server) {
    while !server.health.is_draining() {
        tokio::time::sleep(GLANCE).await;
    }
    if let open @ 1.. = server.open_requests() {
        server.log.line(format_args!("finishing {open} open requests; a second signal ends them now"));
    }
    while server.open_requests() > 0 {
        tokio::time::sleep(GLANCE).await;
    }
}

fn json(value: &impl Serialize) -> Response {
    let text = serde_json::to_string(value).expect("an answer is plain data");
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}
