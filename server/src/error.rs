//! Errors in OpenAI's shape.

use axum::body::Bytes;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use isobit::{Error, ErrorKind, Reason};
use serde_json::{Value, json};

/// A message may quote the request, which can be long.
const MAX_MESSAGE_CHARS: usize = 1000;

pub(crate) type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

fn clipped(text: &str) -> String {
    text.chars().take(MAX_MESSAGE_CHARS).collect()
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl AsRef<str>) -> Self {
        Self { status, message: clipped(message.as_ref()), param: None, code: None }
    }

    /// `problem` follows the field's name in the message.
    pub(crate) fn field(name: &str, problem: impl std::fmt::Display) -> Self {
        let name = clipped(name);
        let error = Self::new(StatusCode::BAD_REQUEST, format!("`{name}` {problem}"));
        Self { param: Some(name), ..error }
    }

    pub(crate) fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn internal(error: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }

    pub(crate) fn busy() -> Self {
        let message = "the server's queue is full; try again";
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
    }

    pub(crate) fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(crate) fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match (error.kind(), error.reason()) {
            (_, Some(Reason::ContextTooLong { .. })) => {
                Self::invalid(error.to_string()).code("context_length_exceeded")
            }
            (ErrorKind::Invalid | ErrorKind::Unsupported, _) => Self::invalid(error.to_string()),
            _ => Self::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(&self.to_json())).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

pub(crate) fn json_response(value: &Value) -> Response {
    json_response_holding(value, ())
}

/// A response that keeps `held` until it has been sent.
pub(crate) fn json_response_holding(value: &Value, held: impl Send + 'static) -> Response {
    struct Owner<T>(String, T);
    impl<T> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    ([(CONTENT_TYPE, "application/json")], Bytes::from_owner(Owner(value.to_string(), held)))
        .into_response()
}
