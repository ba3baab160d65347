//! The outermost layer: gives an error the body that its route's clients read, and logs the request.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Server;
use crate::api::Route;
use crate::error::ApiError;

/// Marks the response of a request that the worker logs when it ends.
#[derive(Clone)]
pub struct LoggedByWorker;

/// [`finish`] adds the body.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self {
            ApiError::QueueFull | ApiError::Overloaded => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            ApiError::Unauthorized => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        let mut response = (self.status(), Extension(self)).into_response();
        response.headers_mut().extend(advice);
        response
    }
}

pub async fn finish(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let mut response = next.run(request).await;
    let (status, error) = (response.status().as_u16(), response.extensions_mut().remove::<ApiError>());
    if let Some(error) = &error {
        let body = if path.starts_with(Route::Messages.path()) { error.for_anthropic() } else { error.for_openai() };
        *response.body_mut() = Body::from(body.to_string());
        response.headers_mut().remove(header::CONTENT_LENGTH);
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    // Probes come every few seconds, and would drown the rest.
    let is_probe = path == "/health" || (path == "/metrics" && error.is_none());
    if !is_probe && response.extensions().get::<LoggedByWorker>().is_none() {
        let why = error.map(|error| format!(" {}", error.summary())).unwrap_or_default();
        server.log.line(format_args!("{method} {path}: {status}{why}"));
    }
    response
}
