//! The routes, and what their handlers share.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use isobit::models::{Embedder, Model};
use isobit::{Error, Result};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::access::Access;
use crate::body::{Fields, MAX_BODY_BYTES};
use crate::error::{ApiError, ApiResult, json_response};
use crate::metrics::Metrics;
use crate::queue::Queue;
use crate::scheduler::Scheduler;
use crate::{Models, Named, chat, completions, embeddings, metrics, tokenizer};

/// How many requests are parsed and tokenised at a time, and how many responses are written.
const WORKERS: usize = 4;
const MAX_WAITING_BODY_BYTES: usize = 64 * MAX_BODY_BYTES;

pub(crate) struct Language {
    pub(crate) name: String,
    /// What a receipt has in place of any path.
    pub(crate) alias: Option<String>,
    pub(crate) model: Model,
    pub(crate) queue: Queue,
    pub(crate) scheduler: Scheduler,
}

pub(crate) struct App {
    pub(crate) language: Option<Language>,
    embedding: Option<Named<Embedder>>,
    access: Access,
    pub(crate) timeout: Duration,
    pub(crate) metrics: Metrics,
    pub(crate) body_bytes: Arc<Semaphore>,
    readers: Arc<Semaphore>,
    writers: Arc<Semaphore>,
    /// Texts are embedded for one request at a time.
    pub(crate) embedding_turn: Semaphore,
    started: u64,
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl App {
    pub(crate) fn new(models: Models, access: Access, timeout: Duration) -> Result<Self> {
        let mut device = models.embedding.as_ref().map(|named| named.model.device().clone());
        let mut language = None;
        if let Some(Named { name, model }) = models.language {
            device = Some(model.device().clone());
            language = Some(Language {
                alias: models.hides_paths.then(|| name.clone()),
                name,
                queue: Queue::new(),
                scheduler: Scheduler::start(&model, models.width)?,
                model,
            });
        }
        Ok(Self {
            language,
            embedding: models.embedding,
            access,
            timeout,
            metrics: Metrics::new(device.filter(|_| models.meters_energy))?,
            body_bytes: Arc::new(Semaphore::new(MAX_WAITING_BODY_BYTES)),
            readers: Arc::new(Semaphore::new(WORKERS)),
            writers: Arc::new(Semaphore::new(WORKERS)),
            embedding_turn: Semaphore::new(1),
            started: unix_time(),
        })
    }

    /// Why no more can be answered, if that is so.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.language.as_ref()?.scheduler.failure()
    }

    /// Works on a request, away from the thread that serves HTTP. If the client leaves before its turn, that is not done.
    pub(crate) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        self.in_turn(&self.readers, work).await
    }

    /// Works on a response likewise. It does not wait for requests that are slow to read.
    pub(crate) async fn write<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        self.in_turn(&self.writers, work).await
    }

    async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        workers: &Arc<Semaphore>,
        work: impl FnOnce(&Self) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let turn = workers.clone().acquire_owned().await;
        let app = self.clone();
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&app)
        });
        done.await.map_err(ApiError::internal)?
    }

    pub(crate) fn language(&self) -> ApiResult<&Language> {
        self.language
            .as_ref()
            .ok_or_else(|| not_found("this server has no language model; start it with --model"))
    }

    /// The language model, if that is the request's `model` or it names none.
    pub(crate) fn language_for(&self, fields: &mut Fields) -> ApiResult<&Language> {
        let language = self.language()?;
        expect_name(fields, &language.name).map(|()| language)
    }

    pub(crate) fn embedding_for(&self, fields: &mut Fields) -> ApiResult<&Named<Embedder>> {
        let Some(embedding) = &self.embedding else {
            return Err(not_found(
                "this server has no embedding model; start it with --embedding-model",
            ));
        };
        expect_name(fields, &embedding.name).map(|()| embedding)
    }

    fn models(&self) -> impl Iterator<Item = Value> {
        let language = self.language.iter().map(|own| (&own.name, own.model.context()));
        let embedding = self.embedding.iter().map(|own| (&own.name, own.model.max_tokens()));
        language.chain(embedding).map(|(name, context)| {
            json!({ "id": name, "object": "model", "created": self.started, "owned_by": "isobit", "max_model_len": context })
        })
    }
}

fn not_found(message: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, message).code("model_not_found")
}

fn expect_name(fields: &mut Fields, name: &str) -> ApiResult<()> {
    match fields.take::<String>("model")? {
        Some(given) if given != name => {
            Err(not_found(&format!("the model for this is {name:?}, not {given:?}")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(one_model))
        .route("/v1/chat/completions", post(chat::handle))
        .route("/v1/completions", post(completions::handle))
        .route("/v1/embeddings", post(embeddings::handle))
        .route("/tokenize", post(tokenizer::tokenize))
        .route("/detokenize", post(tokenizer::detokenize))
        .route("/tokenizer_info", get(tokenizer::info))
        .route("/health", get(async || json_response(&json!({ "status": "ok" }))))
        .route("/metrics", get(metrics::handle))
        .fallback(async |uri: Uri| {
            let hint =
                "there are /v1/chat/completions, /v1/completions, /v1/embeddings and /v1/models";
            ApiError::new(
                StatusCode::NOT_FOUND,
                format!("there is no endpoint {}; {hint}", uri.path()),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not take {method}", uri.path()),
            )
        })
        .layer(middleware::from_fn_with_state(app.clone(), admit))
        .with_state(app)
}

async fn admit(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let admitted = app.access.refuse_browsers(request.headers()).and_then(|()| {
        if request.uri().path() != "/health" {
            let caller = app.access.caller(request.headers())?;
            request.extensions_mut().insert(caller);
        }
        Ok(())
    });
    let response = match admitted {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    app.metrics.count_response(response.status());
    response
}

async fn list_models(State(app): State<Arc<App>>) -> Response {
    json_response(&json!({ "object": "list", "data": Vec::from_iter(app.models()) }))
}

async fn one_model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, axum::extract::rejection::PathRejection>,
) -> ApiResult<Response> {
    let found = name.ok().and_then(|Path(name)| app.models().find(|model| model["id"] == name));
    Ok(json_response(&found.ok_or_else(|| not_found("there is no such model; see /v1/models"))?))
}
