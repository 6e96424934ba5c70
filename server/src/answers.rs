//! What chats and completions share: their settings, and the way from requests to one response or to a stream.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use isobit::models::{Completion, Model, Receipt, Request, Stop, Token};
use serde_json::{Value, json};

use crate::access::Caller;
use crate::app::{App, Language, unix_time};
use crate::body::Fields;
use crate::error::{ApiError, ApiResult, json_response};
use crate::scheduler::{Event, Events};

/// The most log-probabilities that a response could have.
const MAX_LOGPROBS: usize = 1 << 20;
/// What OpenAI gives for a probability of 0, since JSON has no infinity.
const LEAST_LOGPROB: f64 = -9999.0;

/// The fields that are those of a [`Request`].
const SETTINGS: [&str; 13] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "seed",
    "stop",
    "stop_tokens",
    "ignore_eos",
    "max_tokens",
];

/// How an endpoint writes a choice. Its `index` is added.
pub(crate) trait Layout: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn whole(&mut self, index: usize, completion: &Completion) -> Value;

    /// The chunk that opens a choice's stream, if there is one.
    fn first_chunk(&mut self, index: usize) -> Option<Value>;

    fn token_chunk(&mut self, index: usize, token: &Token) -> Option<Value>;

    /// The last of these has the `finish_reason`.
    fn last_chunks(&mut self, index: usize, completion: &Completion) -> Vec<Value>;
}

/// A number that nobody chose, which a reader of JSON as floats keeps whole.
pub(crate) fn random_number() -> u64 {
    RandomState::new().hash_one(()) >> 11
}

pub(crate) fn finish_reason(completion: &Completion) -> &'static str {
    if matches!(completion.stop(), Some(Stop::MaxTokens | Stop::ContextFull)) {
        "length"
    } else {
        "stop"
    }
}

pub(crate) fn logprob_json(logprob: f32) -> Value {
    json!(if logprob.is_finite() { logprob.into() } else { LEAST_LOGPROB })
}

/// A token as OpenAI writes it, which for part of a character is `bytes:\xe2\x80`.
pub(crate) fn token_name(model: &Model, id: u32) -> String {
    String::from_utf8(model.tokenizer().token_bytes(id)).unwrap_or_else(|error| {
        let escapes: String =
            error.as_bytes().iter().map(|byte| format!("\\x{byte:02x}")).collect();
        format!("bytes:{escapes}")
    })
}

/// Takes a field as the field `own_name` of a [`Request`], into a request that has nothing else.
pub(crate) fn take_setting(fields: &mut Fields, name: &str, own_name: &str) -> ApiResult<Request> {
    let Some(value) = fields.take_raw(name) else { return Ok(Request::default()) };
    serde_json::from_str(&format!("{{\"{own_name}\":{value}}}")).map_err(|error| {
        let problem = isobit::internal::files::json::problem_of(&error);
        fields.error(name, format_args!("is wrong: {problem}"))
    })
}

/// What a request asks for, besides its prompts.
pub(crate) struct Settings {
    /// It has no prompt yet.
    pub(crate) request: Request,
    pub(crate) streams: bool,
    includes_usage: bool,
    wants_receipts: bool,
    /// Whether the response has log-probabilities.
    pub(crate) has_logprobs: bool,
}

impl Settings {
    pub(crate) fn take(fields: &mut Fields) -> ApiResult<Self> {
        let mut request = Request::default();
        for name in SETTINGS {
            request = request.with_defaults(&take_setting(fields, name, name)?)?;
        }
        request.temperature.get_or_insert(1.0);
        request.seed.get_or_insert_with(random_number);
        request.n = take_setting(fields, "n", "n")?.n.filter(|&n| n != 1);
        request.choice = take_setting(fields, "choice", "choice")?.choice;

        let streams = fields.flag("stream")?;
        let mut includes_usage = false;
        if let Some(mut options) = fields.object("stream_options")? {
            includes_usage = options.flag("include_usage")?;
            options.allow_only("include_obfuscation", false)?;
            options.finish()?;
        }
        fields.drop_labels();
        let wants_receipts = fields.flag("receipt")?;
        Ok(Self { request, streams, includes_usage, wants_receipts, has_logprobs: false })
    }
}

/// A request that the scheduler has.
pub(crate) struct Answers<L> {
    events: Events,
    writer: Writer<L>,
    streams: bool,
    includes_usage: bool,
}

/// Builds a response from its completions.
struct Writer<L> {
    layout: L,
    /// The fields of the response and of each chunk, but for their choices.
    envelope: Value,
    /// One for each choice.
    requests: Vec<Request>,
    choices_per_prompt: usize,
    wants_receipts: bool,
    usage: Usage,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
}

impl Usage {
    fn to_json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": { "cached_tokens": self.cached },
        })
    }
}

impl<L: Layout> Answers<L> {
    /// `prompts` hold only what the model reads. `layout` is given each choice.
    pub(crate) fn submit(
        language: &Language,
        caller: Caller,
        settings: Settings,
        prompts: Vec<Request>,
        layout: impl FnOnce(&[Completion], &[Request]) -> ApiResult<L>,
    ) -> ApiResult<Self> {
        if settings.wants_receipts && settings.request.max_tokens == Some(0) {
            return Err(ApiError::field("receipt", "needs at least one token"));
        }
        let choices_per_prompt = settings.request.n.unwrap_or(1) as usize;
        let count = prompts.len().saturating_mul(choices_per_prompt);
        let room = language.scheduler.reserve(count, settings.request.json_schema.is_some())?;
        let (requests, completions) = encode(&language.model, caller, &settings, prompts)?;
        let layout = layout(&completions, &requests)?;
        let envelope = json!({
            "id": format!("{}{:014x}", L::ID_PREFIX, random_number()),
            "object": if settings.streams { L::CHUNK_OBJECT } else { L::OBJECT },
            "created": unix_time(),
            "model": language.name,
        });
        let Settings { streams, includes_usage, wants_receipts, .. } = settings;
        Ok(Self {
            events: language.scheduler.submit(completions, room, streams),
            writer: Writer {
                layout,
                envelope,
                requests,
                choices_per_prompt,
                wants_receipts,
                usage: Usage::default(),
            },
            streams,
            includes_usage,
        })
    }

    pub(crate) async fn respond(self, app: Arc<App>) -> ApiResult<Response> {
        if self.streams { Ok(self.stream(app)) } else { self.collect(app).await }
    }

    async fn collect(mut self, app: Arc<App>) -> ApiResult<Response> {
        let mut ended = Vec::new();
        while ended.len() < self.writer.requests.len() {
            if let (index, Event::Ended(completion)) = self.events.next().await? {
                ended.push((index, completion));
            }
        }
        ended.sort_by_key(|&(index, _)| index);
        let mut writer = self.writer;
        app.work(move |_| {
            let mut choices = Vec::new();
            for (index, completion) in ended {
                let mut choice = writer.layout.whole(index, &completion);
                choice["index"] = index.into();
                choice["isobit"] =
                    evidence(&writer.requests[index], &completion, writer.wants_receipts)?;
                writer.count(index, &completion);
                choices.push(choice);
            }
            writer.envelope["choices"] = choices.into();
            writer.envelope["usage"] = writer.usage.to_json();
            Ok(json_response(&writer.envelope))
        })
        .await
    }

    fn stream(mut self, app: Arc<App>) -> Response {
        let count = self.writer.requests.len();
        let mut first = Vec::new();
        for index in 0..count {
            let chunk = self.writer.layout.first_chunk(index);
            first.extend(chunk.map(|chunk| self.writer.chunk(index, chunk)));
        }
        let rest = futures_util::stream::unfold((self, count), move |(mut answers, mut left)| {
            let app = app.clone();
            async move {
                if left == 0 {
                    return None;
                }
                let mut lines =
                    answers.next_chunks(&app, &mut left).await.unwrap_or_else(|error| {
                        left = 0;
                        vec![error.to_json().to_string()]
                    });
                if left == 0 {
                    lines.push("[DONE]".into());
                }
                Some((futures_util::stream::iter(lines), (answers, left)))
            }
        });
        let lines = futures_util::stream::iter(first).chain(rest.flatten());
        let events =
            lines.map(|line| Ok::<_, std::convert::Infallible>(sse::Event::default().data(line)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    /// `left` counts the choices that have not ended.
    async fn next_chunks(&mut self, app: &Arc<App>, left: &mut usize) -> ApiResult<Vec<String>> {
        let (index, event) = self.events.next().await?;
        let writer = &mut self.writer;
        let completion = match event {
            Event::Ended(completion) => completion,
            Event::Token(token) => {
                let chunk = writer.layout.token_chunk(index, &token);
                return Ok(Vec::from_iter(chunk.map(|chunk| writer.chunk(index, chunk))));
            }
        };
        *left -= 1;
        writer.count(index, &completion);
        let mut chunks = writer.layout.last_chunks(index, &completion);
        let request = std::mem::take(&mut writer.requests[index]);
        let wants_receipt = writer.wants_receipts;
        if let Some(last) = chunks.last_mut() {
            last["isobit"] =
                app.work(move |_| evidence(&request, &completion, wants_receipt)).await?;
        }
        let mut lines: Vec<String> =
            chunks.into_iter().map(|chunk| writer.chunk(index, chunk)).collect();
        if *left == 0 && self.includes_usage {
            writer.envelope["choices"] = json!([]);
            writer.envelope["usage"] = writer.usage.to_json();
            lines.push(writer.envelope.to_string());
        }
        Ok(lines)
    }
}

/// The request and the empty completion of each choice.
fn encode(
    model: &Model,
    caller: Caller,
    settings: &Settings,
    prompts: Vec<Request>,
) -> ApiResult<(Vec<Request>, Vec<Completion>)> {
    let mut requests = Vec::new();
    let mut completions = Vec::new();
    let mut logprobs = 0;
    let has_several = prompts.len() > 1;
    for (number, prompt) in prompts.into_iter().enumerate() {
        let about = |error: isobit::Error| {
            if has_several { error.about(format_args!("prompt {number}")) } else { error }
        };
        let request = prompt.with_defaults(&settings.request)?;
        let tokens = request.encode(model).map_err(about)?.tokens;
        for request in request.choices()? {
            let options = request.options().hash(true).cache_scope(caller.0);
            completions.push(Completion::new(model, &tokens, &options).map_err(about)?);
            if settings.has_logprobs {
                let generated =
                    request.max_tokens.unwrap_or(0).min(model.context() + 1 - tokens.len());
                let echoed = if request.prompt_logprobs == Some(true) { tokens.len() } else { 0 };
                logprobs += (echoed + generated) * (1 + request.top_logprobs.unwrap_or(0));
            }
            if logprobs > MAX_LOGPROBS {
                let problem = format!(
                    "could give over {MAX_LOGPROBS} values; ask for fewer, or lower `max_tokens`"
                );
                return Err(ApiError::field("logprobs", problem));
            }
            requests.push(request);
        }
    }
    Ok((requests, completions))
}

impl<L> Writer<L> {
    fn chunk(&mut self, index: usize, mut choice: Value) -> String {
        choice["index"] = index.into();
        self.envelope["choices"] = json!([choice]);
        self.envelope.to_string()
    }

    /// A prompt counts once, however many choices it has.
    fn count(&mut self, index: usize, completion: &Completion) {
        if index.is_multiple_of(self.choices_per_prompt) {
            self.usage.prompt += completion.prompt().len();
            self.usage.cached += completion.cached_tokens();
        }
        self.usage.completion += completion.tokens().len();
    }
}

/// A choice's `isobit` field, with which anyone can compute it again.
fn evidence(request: &Request, completion: &Completion, wants_receipt: bool) -> ApiResult<Value> {
    let mut evidence = json!({
        "hash": completion.hash().map(|hash| hash.to_string()),
        "seed": request.seed,
        "choice": request.choice.unwrap_or(0),
        "tokens": completion.tokens(),
        "stop": completion.stop(),
        "bounded_kernels": completion.model().bounded_kernels(),
    });
    if wants_receipt {
        let receipt = Receipt::of_request(request, completion).map_err(ApiError::internal)?;
        evidence["receipt"] =
            serde_json::from_str(&receipt.to_json()).map_err(ApiError::internal)?;
    }
    Ok(evidence)
}
