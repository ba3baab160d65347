//! The routes.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{Uri, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use vttc_engine::Model;

use super::answer::Answer;
use super::report::{self, LoggedByWorker};
use super::socket::Connection;
use super::{Server, access, json};
use crate::api::{self, Route};
use crate::error::ApiError;
use crate::metrics::{self, Outcome};
use crate::worker::{Client, Order};
use crate::{Defaults, prepare};

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    let mut router = Router::new();
    for route in [Route::Chat, Route::Completions, Route::Responses, Route::Messages] {
        let handler = move |State(server), Extension(connection), body| generate(server, route, connection, body);
        router = router.route(route.path(), post(handler));
    }
    router = router
        .route("/v1/messages/count_tokens", without_device(api::count_tokens))
        .route("/tokenize", without_device(api::tokenize))
        .route("/detokenize", without_device(api::detokenize))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/metrics", get(metrics))
        .route("/health", get(health))
        .method_not_allowed_fallback(async || ApiError::WrongMethod)
        .fallback(async |uri: Uri| ApiError::NotFound(format!("route {}; the API is under /v1", uri.path())))
        .layer(from_fn_with_state(server.clone(), access::require_key));
    // A browser sends its preflight without the key, so that is answered first.
    if let Some(cors) = access::cors(&server.options.origins) {
        router = router.layer(cors);
    }
    router
        .layer(from_fn_with_state(server.clone(), access::refuse_other_sites))
        .layer(from_fn_with_state(server.clone(), report::finish))
        .with_state(server)
}

async fn health(State(server): Shared) -> Result<Response, ApiError> {
    server.health.readiness().map(|()| json(&json!({"status": "ok"})))
}

async fn metrics(State(server): Shared) -> impl IntoResponse {
    let text = server.metrics.render(server.open_requests(), server.health.readiness().is_ok());
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text)
}

fn describe_model(server: &Server) -> Value {
    let context = server.model.plan.manifest().context;
    // OpenAI has no field for the context, and clients look for one or the other of these.
    json!({
        "id": server.model.name,
        "object": "model",
        "created": server.started,
        "owned_by": "vttc",
        "max_model_len": context,
        "context_length": context,
    })
}

async fn models(State(server): Shared) -> Response {
    json(&json!({"object": "list", "data": [describe_model(&server)]}))
}

async fn model(State(server): Shared, name: Result<Path<String>, PathRejection>) -> Result<Response, ApiError> {
    let Path(name) = name.map_err(|error| ApiError::invalid(None, error))?;
    let found = (name == server.model.name).then(|| json(&describe_model(&server)));
    found.ok_or_else(|| ApiError::NotFound(format!("model {name:?}; this server has {:?}", server.model.name)))
}

/// A route that needs no slot.
fn without_device<T: Serialize + 'static>(
    answer: fn(&[u8], &Model, &Defaults) -> Result<T, ApiError>,
) -> MethodRouter<Arc<Server>> {
    post(async move |State(server): Shared, body: Body| {
        let received = server.bodies.read(body).await?;
        server
            .prepare(move |server| Ok(json(&answer(received.bytes(), &server.model, &server.options.defaults)?)))
            .await
    })
}

async fn generate(server: Arc<Server>, route: Route, connection: Arc<Connection>, body: Body) -> Response {
    match admit(&server, route, connection, body).await {
        Ok((answer, true)) => (Extension(LoggedByWorker), answer.stream()).into_response(),
        Ok((answer, false)) => (Extension(LoggedByWorker), answer.whole().await).into_response(),
        Err(error) => {
            server.metrics.count(match error {
                ApiError::QueueFull => Outcome::QueueFull,
                ApiError::Internal(_) => Outcome::Failed,
                _ => Outcome::Refused,
            });
            error.into_response()
        }
    }
}

/// Everything that can refuse a request happens here, before any of its answer is sent. Also says whether it streams.
async fn admit(
    server: &Arc<Server>,
    route: Route,
    connection: Arc<Connection>,
    body: Body,
) -> Result<(Answer, bool), ApiError> {
    let received = server.bodies.read(body).await?;
    server.health.readiness()?;
    let (place, arrived) = (server.take_place(&connection)?, Instant::now());
    let prepared = server.prepare(move |server| {
        let (request, form) = route.read(received.bytes(), &server.options.defaults)?;
        let choices = prepare::choices(&server.model, &request)?;
        Ok((form.writer(server.model.clone(), &request, choices[0].job.prompt.len()), choices, request.stream))
    });
    let (writer, choices, streams) = prepared.await?;
    let (events, receiver) = mpsc::unbounded_channel();
    let order = Order { choices, client: Client { events, place, path: route.path(), arrived } };
    server.orders.send(order).map_err(|error| ApiError::Internal(error.to_string()))?;
    Ok((Answer::new(writer, receiver, connection), streams))
}
