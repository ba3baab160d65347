//! Refusals and failures, in the shape that OpenAI's clients read.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{message}")]
    Invalid { parameter: Option<String>, message: String },
    #[error("{0}")]
    PromptTooLong(String),
    #[error("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")]
    Unauthorized,
    #[error("there is no {0}")]
    NotFound(String),
    #[error("this route does not take that method")]
    WrongMethod,
    #[error("the request's body did not arrive within {0} seconds")]
    SlowBody(u64),
    #[error("the request's body is larger than {0} bytes")]
    TooLarge(usize),
    #[error("every slot is busy and the queue is full; try again, or raise --queue or --batch")]
    QueueFull,
    #[error("{0}")]
    Internal(String),
    #[error("{0}; restart the server")]
    DeviceFailed(String),
    #[error("the server is shutting down")]
    Draining,
}

impl ApiError {
    pub fn invalid(parameter: Option<&str>, message: impl ToString) -> ApiError {
        ApiError::Invalid { parameter: parameter.map(String::from), message: message.to_string() }
    }

    fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            ApiError::Invalid { .. } => (StatusCode::BAD_REQUEST, "invalid_request"),
            ApiError::PromptTooLong(_) => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            ApiError::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            ApiError::NotFound(_) => (StatusCode::NOT_FOUND, "not_found"),
            ApiError::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            ApiError::SlowBody(_) => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            ApiError::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            ApiError::QueueFull => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            ApiError::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
            ApiError::DeviceFailed(_) => (StatusCode::SERVICE_UNAVAILABLE, "device_failed"),
            ApiError::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        }
    }

    pub fn to_json(&self) -> Value {
        let (status, code) = self.status_and_code();
        let kind = match self {
            ApiError::QueueFull => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let parameter = if let ApiError::Invalid { parameter, .. } = self { parameter.as_deref() } else { None };
        json!({"error": {"message": self.to_string(), "type": kind, "param": parameter, "code": code}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status_and_code().0, crate::response::json(&self.to_json())).into_response();
        response.headers_mut().extend(match self {
            ApiError::QueueFull => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            ApiError::Unauthorized => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}
