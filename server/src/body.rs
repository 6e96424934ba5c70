//! A request's body, and its fields. Each field is taken by whatever uses it, and one that is left is refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::CONTENT_ENCODING;
use http_body_util::BodyExt;
use hyper::body::Body;
use isobit::internal::files::json::{UniqueMap, problem_of};
use isobit::internal::files::text::read_text;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::OwnedSemaphorePermit;

use crate::app::App;
use crate::error::{ApiError, ApiResult};

pub(crate) const MAX_BODY_BYTES: usize = 4 << 20;

/// A whole body, which counts against the bytes that may wait to be parsed.
pub(crate) struct Received {
    bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

impl FromRequest<Arc<App>> for Received {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> ApiResult<Self> {
        if request.headers().get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            let message = "the body cannot have a `Content-Encoding`";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        let too_slow =
            |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive");
        tokio::time::timeout(app.timeout, Self::receive(request.into_body(), app))
            .await
            .map_err(too_slow)?
    }
}

impl Received {
    async fn receive(mut body: axum::body::Body, app: &App) -> ApiResult<Self> {
        let take = |len: usize| {
            app.body_bytes.clone().try_acquire_many_owned(len as u32).map_err(|_| ApiError::busy())
        };
        let mut received = Self { bytes: Vec::new(), room: take(0)? };
        while body.size_hint().lower().saturating_add(received.bytes.len() as u64)
            <= MAX_BODY_BYTES as u64
        {
            let Some(frame) = body.frame().await else { return Ok(received) };
            let frame = frame.map_err(|error| {
                ApiError::invalid(format!("the body could not be read: {error}"))
            })?;
            if let Some(data) = frame.data_ref() {
                received.room.merge(take(data.len())?);
                received.bytes.extend(data);
            }
        }
        Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body has over {} MiB", MAX_BODY_BYTES >> 20),
        ))
    }

    pub(crate) fn fields(self) -> ApiResult<Fields> {
        let text = read_text(&self.bytes[..], MAX_BODY_BYTES as u64)
            .map_err(|error| ApiError::invalid(format!("the body: {error}")))?;
        Fields::parse(&text, "")
            .map_err(|error| ApiError::invalid(format!("the body must be a JSON object: {error}")))
    }
}

/// The fields of an object that have not been taken yet. One that is null is absent.
pub(crate) struct Fields {
    values: BTreeMap<String, Box<RawValue>>,
    /// What goes before a field's name in errors.
    path: String,
}

impl Fields {
    fn parse(json: &str, path: &str) -> serde_json::Result<Self> {
        let UniqueMap::<String, Box<RawValue>>(mut values) = serde_json::from_str(json)?;
        values.retain(|_, value| value.get() != "null");
        Ok(Self { values, path: path.into() })
    }

    /// The fields of an object that is the field `name`.
    pub(crate) fn of(json: &RawValue, name: &str) -> ApiResult<Self> {
        Self::parse(json.get(), &format!("{name}.")).map_err(|error| {
            ApiError::field(name, format_args!("is wrong: {}", problem_of(&error)))
        })
    }

    pub(crate) fn error(&self, name: &str, problem: impl std::fmt::Display) -> ApiError {
        ApiError::field(&format!("{}{name}", self.path), problem)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    pub(crate) fn take_raw(&mut self, name: &str) -> Option<Box<RawValue>> {
        self.values.remove(name)
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<Option<T>> {
        let value = self.take_raw(name).map(|json| serde_json::from_str(json.get()));
        value
            .transpose()
            .map_err(|error| self.error(name, format_args!("is wrong: {}", problem_of(&error))))
    }

    pub(crate) fn require<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "is required"))
    }

    pub(crate) fn flag(&mut self, name: &str) -> ApiResult<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub(crate) fn object(&mut self, name: &str) -> ApiResult<Option<Self>> {
        self.take_raw(name).map(|json| Self::of(&json, &format!("{}{name}", self.path))).transpose()
    }

    /// Takes a field that is supported only with the value that asks for nothing.
    pub(crate) fn allow_only(&mut self, name: &str, neutral: impl Into<Value>) -> ApiResult<()> {
        let neutral = neutral.into();
        match self.take::<Value>(name)? {
            Some(value) if value != neutral => {
                Err(self.error(name, format_args!("is supported only as {neutral}")))
            }
            _ => Ok(()),
        }
    }

    /// Takes the fields with which OpenAI's clients label a request. They change no answer.
    pub(crate) fn drop_labels(&mut self) {
        for name in ["user", "safety_identifier", "prompt_cache_key", "metadata"] {
            self.take_raw(name);
        }
    }

    pub(crate) fn finish(self) -> ApiResult<()> {
        match self.values.keys().next() {
            Some(name) => Err(self.error(name, "is not supported").code("unsupported_parameter")),
            None => Ok(()),
        }
    }
}
