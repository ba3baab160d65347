//! The routes, and who is let in.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use vttc_engine::{Model, Monitor};

use crate::error::ApiError;
use crate::metrics::{Metrics, Outcome};
use crate::prepare::prepare;
use crate::request::{self, Route};
use crate::response::{self, Answer};
use crate::worker::{Client, Order};

const MAX_BODY_BYTES: usize = 8 << 20;
const BODY_PATIENCE: Duration = Duration::from_secs(60);
const DISCARD_PATIENCE: Duration = Duration::from_secs(2);

pub struct Server {
    pub model: Arc<Model>,
    pub metrics: Arc<Metrics>,
    pub monitor: Arc<dyn Monitor>,
    pub orders: SyncSender<Order>,
    /// One for each slot and each place in the queue: `capacity` in all.
    pub places: Arc<Semaphore>,
    pub capacity: usize,
    pub api_key: Option<String>,
    pub started: u64,
}

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(|State(server), body| complete(server, Route::Chat, body)))
        .route("/v1/completions", post(|State(server), body| complete(server, Route::Completions, body)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/metrics", get(metrics))
        .route("/health", get(health))
        .method_not_allowed_fallback(async || ApiError::WrongMethod)
        .fallback(async |uri: Uri| ApiError::NotFound(format!("route {}; the API is under /v1", uri.path())))
        .layer(middleware::from_fn_with_state(server.clone(), guard))
        .with_state(server)
}

impl Server {
    pub fn open_requests(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    fn readiness(&self) -> Result<(), ApiError> {
        match self.metrics.failure() {
            Some(failure) => Err(ApiError::DeviceFailed(failure)),
            None => self.monitor.check().map_err(|_| ApiError::Draining),
        }
    }

    fn describe_model(&self) -> Value {
        let context = self.model.plan.manifest().context;
        // OpenAI has no field for the context, and clients look for one or the other of these.
        json!({
            "id": self.model.name,
            "object": "model",
            "created": self.started,
            "owned_by": "vttc",
            "max_model_len": context,
            "context_length": context,
        })
    }
}

/// Load balancers probe `/health` without a key.
async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    let has_key = server.api_key.as_ref().is_none_or(|key| given.is_some_and(|given| same_secret(given, key)));
    if has_key || request.uri().path() == "/health" {
        next.run(request).await
    } else {
        ApiError::Unauthorized.into_response()
    }
}

/// Takes as long wherever the two differ.
fn same_secret(a: &str, b: &str) -> bool {
    a.bytes().zip(b.bytes()).fold(a.len() ^ b.len(), |seen, (a, b)| std::hint::black_box(seen | usize::from(a ^ b)))
        == 0
}

async fn health(State(server): Shared) -> Result<Response, ApiError> {
    server.readiness().map(|()| response::json(&json!({"status": "ok"})))
}

async fn metrics(State(server): Shared) -> impl IntoResponse {
    let text = server.metrics.render(server.open_requests(), server.readiness().is_ok());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn models(State(server): Shared) -> Response {
    response::json(&json!({"object": "list", "data": [server.describe_model()]}))
}

async fn model(State(server): Shared, name: Result<Path<String>, PathRejection>) -> Result<Response, ApiError> {
    let Path(name) = name.map_err(|error| ApiError::invalid(None, error))?;
    let found = (name == server.model.name).then(|| response::json(&server.describe_model()));
    found.ok_or_else(|| ApiError::NotFound(format!("model {name:?}; this server has {:?}", server.model.name)))
}

async fn complete(server: Arc<Server>, route: Route, body: Body) -> Response {
    match admit(&server, route, body).await {
        Ok(answer) => answer.send().await,
        Err(error) => {
            let full = matches!(error, ApiError::QueueFull);
            server.metrics.count(if full { Outcome::QueueFull } else { Outcome::Refused });
            error.into_response()
        }
    }
}

/// Everything that can refuse a request happens here, before any of its answer is sent.
async fn admit(server: &Server, route: Route, body: Body) -> Result<Answer, ApiError> {
    let body = timeout(BODY_PATIENCE, read(body)).await.map_err(|_| ApiError::SlowBody(BODY_PATIENCE.as_secs()))??;
    server.readiness()?;
    let place = server.places.clone().try_acquire_owned().map_err(|_| ApiError::QueueFull)?;
    let (model, arrived) = (server.model.clone(), Instant::now());
    let prepared = tokio::task::spawn_blocking(move || {
        let request = request::parse(route, &body)?;
        let form = request.form;
        let (job, reply) = prepare(&model, request)?;
        // A piece for each token and one for a cancellation, and then the end.
        let (events, receiver) = mpsc::channel(job.max_tokens.min(model.plan.manifest().context as usize) + 2);
        Ok((Order { job, client: Client { reply, events, place, arrived } }, Answer::new(model, form, receiver)))
    });
    let (order, answer) = prepared.await.map_err(|error| ApiError::Internal(error.to_string()))??;
    // The channel has room for every holder of a place.
    server.orders.try_send(order).map_err(|error| ApiError::Internal(error.to_string()))?;
    Ok(answer)
}

async fn read(body: Body) -> Result<Vec<u8>, ApiError> {
    let declared = body.size_hint().lower();
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while declared.max(bytes.len() as u64) <= MAX_BODY_BYTES as u64 {
        let Some(chunk) = chunks.next().await else { return Ok(bytes) };
        bytes.extend_from_slice(&chunk.map_err(|error| ApiError::invalid(None, format_args!("bad body: {error}")))?);
    }
    // A client that is cut off while it still writes sees a reset and not the reason.
    _ = timeout(DISCARD_PATIENCE, async { while let Some(Ok(_)) = chunks.next().await {} }).await;
    Err(ApiError::TooLarge(MAX_BODY_BYTES))
}
