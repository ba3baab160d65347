//! Refusals and failures, in the shapes that OpenAI's and Anthropic's clients read.

use axum::http::StatusCode;
use serde_json::{Value, json};

#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{message}")]
    Invalid { parameter: Option<String>, message: String },
    #[error("{0}")]
    PromptTooLong(String),
    #[error("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")]
    Unauthorized,
    #[error("a page from {0} may not call this server; to let it, start the server with --allow-origin")]
    CrossSite(String),
    #[error("there is no {0}")]
    NotFound(String),
    #[error("this route does not take that method")]
    WrongMethod,
    #[error("the request's body did not go on arriving for {0} seconds")]
    StalledBody(u64),
    #[error("the request's body did not arrive within {0} seconds")]
    SlowBody(u64),
    #[error("the request's body is larger than {0} bytes")]
    TooLarge(usize),
    #[error("every slot is busy and the queue is full; try again, or raise --queue or --batch")]
    QueueFull,
    #[error("{0}")]
    Internal(String),
    #[error("too many large requests are arriving at once; try again")]
    Overloaded,
    #[error("{0}; restart the server")]
    DeviceFailed(String),
    #[error("the server is shutting down")]
    Draining,
}

impl ApiError {
    pub fn invalid(parameter: Option<&str>, message: impl ToString) -> ApiError {
        ApiError::Invalid { parameter: parameter.map(String::from), message: message.to_string() }
    }

    pub fn status(&self) -> StatusCode {
        self.status_and_code().0
    }

    fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            ApiError::Invalid { .. } => (StatusCode::BAD_REQUEST, "invalid_request"),
            ApiError::PromptTooLong(_) => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            ApiError::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            ApiError::CrossSite(_) => (StatusCode::FORBIDDEN, "cross_site"),
            ApiError::NotFound(_) => (StatusCode::NOT_FOUND, "not_found"),
            ApiError::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            ApiError::StalledBody(_) | ApiError::SlowBody(_) => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            ApiError::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            ApiError::QueueFull => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            ApiError::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
            ApiError::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            ApiError::DeviceFailed(_) => (StatusCode::SERVICE_UNAVAILABLE, "device_failed"),
            ApiError::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        }
    }

    /// For the log. The message about an invalid request can quote the prompt, so it is left out.
    pub fn summary(&self) -> String {
        let code = self.status_and_code().1;
        match self {
            ApiError::Invalid { parameter: Some(parameter), .. } => format!("{code} in `{parameter}`"),
            ApiError::Invalid { .. } => code.into(),
            _ => format!("{code}: {self}"),
        }
    }

    pub fn for_openai(&self) -> Value {
        let (status, code) = self.status_and_code();
        let kind = match self {
            ApiError::QueueFull => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let parameter = if let ApiError::Invalid { parameter, .. } = self { parameter.as_deref() } else { None };
        json!({"error": {"message": self.to_string(), "type": kind, "param": parameter, "code": code}})
    }

    pub fn for_anthropic(&self) -> Value {
        let kind = match self {
            ApiError::Unauthorized => "authentication_error",
            ApiError::CrossSite(_) => "permission_error",
            ApiError::NotFound(_) => "not_found_error",
            ApiError::QueueFull => "rate_limit_error",
            ApiError::Overloaded | ApiError::Draining => "overloaded_error",
            _ if self.status().is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.to_string()}})
    }
}
