//! From a request's prompts to one response, or to a stream of chunks.

use std::sync::Arc;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use isobit::models::{Completion, Request};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::access::Caller;
use crate::app::{App, Language, unix_time};
use crate::asked::Asked;
use crate::error::{ApiError, ApiResult, json_response_holding};
use crate::evidence::Evidence;
use crate::layout::{Layout, random_number};
use crate::queue::Queued;
use crate::scheduler::{Event, Events};

/// A request that the scheduler has.
pub(crate) struct Answers<L> {
    events: Events,
    /// The request keeps its places in the queue until its response has been sent.
    room: OwnedSemaphorePermit,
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
    evidence: Vec<Evidence>,
    choices_per_prompt: usize,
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
        asked: Asked,
        prompts: Vec<Request>,
        layout: impl FnOnce(&[Completion], &[Evidence]) -> ApiResult<L>,
    ) -> ApiResult<Self> {
        if asked.wants_receipts && asked.request.max_tokens == Some(0) {
            return Err(ApiError::field("receipt", "needs at least one token"));
        }
        let choices_per_prompt = asked.request.n.unwrap_or(1) as usize;
        let alias = language.alias.as_deref();
        let Queued { evidence, completions, room } =
            language.queue.admit(&language.model, alias, caller, &asked, prompts)?;
        let layout = layout(&completions, &evidence)?;
        let envelope = json!({
            "id": format!("{}{:014x}", L::ID_PREFIX, random_number()),
            "object": if asked.streams { L::CHUNK_OBJECT } else { L::OBJECT },
            "created": unix_time(),
            "model": language.name,
        });
        let Asked { streams, includes_usage, .. } = asked;
        Ok(Self {
            events: language.scheduler.submit(completions, streams),
            room,
            writer: Writer {
                layout,
                envelope,
                evidence,
                choices_per_prompt,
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
        while ended.len() < self.writer.evidence.len() {
            if let (index, Event::Ended(completion)) = self.events.next().await? {
                ended.push((index, completion));
            }
        }
        ended.sort_by_key(|&(index, _)| index);
        let Self { mut writer, room, .. } = self;
        app.write(move |_| {
            let mut choices = Vec::new();
            for (index, completion) in ended {
                let mut choice = writer.layout.whole(index, &completion);
                choice["index"] = index.into();
                choice["isobit"] = writer.evidence[index].to_json(&completion)?;
                writer.count(index, &completion);
                choices.push(choice);
            }
            writer.envelope["choices"] = choices.into();
            writer.envelope["usage"] = writer.usage.to_json();
            Ok(json_response_holding(&writer.envelope, room))
        })
        .await
    }

    fn stream(mut self, app: Arc<App>) -> Response {
        let count = self.writer.evidence.len();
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
        let evidence = std::mem::take(&mut writer.evidence[index]);
        if let Some(last) = chunks.last_mut() {
            last["isobit"] = if evidence.wants_receipt {
                app.write(move |_| evidence.to_json(&completion)).await?
            } else {
                evidence.to_json(&completion)?
            };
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
