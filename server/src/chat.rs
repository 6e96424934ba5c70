//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use isobit::internal::CallParser;
use isobit::models::{Completion, Model, Token, ToolCall, TopLogprob};
use serde_json::{Value, json};

use crate::access::Caller;
use crate::answers::Answers;
use crate::app::App;
use crate::asked::{Asked, take_chat, take_setting};
use crate::body::{Fields, Received};
use crate::error::{ApiError, ApiResult};
use crate::layout::{Layout, finish_reason, logprob_json, random_number, token_name};
use crate::tools::Tools;

pub(crate) async fn handle(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    body: Received,
) -> ApiResult<Response> {
    app.read(move |app| submit(app, caller, body.fields()?)).await?.respond(app).await
}

fn submit(app: &App, caller: Caller, mut fields: Fields) -> ApiResult<Answers<ChatLayout>> {
    let language = app.language_for(&mut fields)?;
    let model = &language.model;
    let mut asked = Asked::take(&mut fields)?;
    let request = &mut asked.request;
    let max_tokens = take_setting(&mut fields, "max_completion_tokens", "max_tokens")?.max_tokens;
    if max_tokens.zip(request.max_tokens).is_some_and(|(new, old)| new != old) {
        return Err(ApiError::field("max_completion_tokens", "differs from `max_tokens`"));
    }
    request.max_tokens = max_tokens.or(request.max_tokens).or(Some(model.context()));
    request.top_logprobs = take_setting(&mut fields, "top_logprobs", "top_logprobs")?.top_logprobs;
    asked.has_logprobs = fields.flag("logprobs")?;
    if request.top_logprobs.is_some_and(|count| count > 0) && !asked.has_logprobs {
        return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
    }

    let chat = take_chat(&mut fields, model)?;
    let tools = Tools::take(&mut fields, model, request)?;
    fields.allow_only("store", false)?;
    fields.allow_only("modalities", json!(["text"]))?;
    fields.finish()?;

    let has_logprobs = asked.has_logprobs;
    Answers::submit(language, caller, asked, vec![chat], |choices, _| {
        Ok(ChatLayout {
            model: model.clone(),
            has_logprobs,
            parsers: vec![tools.as_ref().map(|tools| tools.parser.clone()); choices.len()],
            max_calls: tools.map_or(0, |tools| tools.max_calls),
        })
    })
}

struct ChatLayout {
    model: Model,
    has_logprobs: bool,
    /// For each choice, if it may call tools.
    parsers: Vec<Option<CallParser>>,
    max_calls: usize,
}

impl ChatLayout {
    fn push(&mut self, index: usize, text: &str) -> String {
        self.parsers[index].as_mut().map_or_else(|| text.into(), |parser| parser.push(text))
    }

    /// The text that was held back, the calls, and the reason for ending.
    fn finish(
        &mut self,
        index: usize,
        completion: &Completion,
    ) -> (String, Vec<Value>, &'static str) {
        let (text, calls) =
            self.parsers[index].as_mut().map(CallParser::finish).unwrap_or_default();
        let calls: Vec<Value> = calls.into_iter().take(self.max_calls).map(call_json).collect();
        let reason = finish_reason(completion);
        let reason = if reason == "stop" && !calls.is_empty() { "tool_calls" } else { reason };
        (text, calls, reason)
    }

    fn logprobs<'a>(&self, tokens: impl Iterator<Item = (u32, f32, &'a [TopLogprob])>) -> Value {
        if !self.has_logprobs {
            return Value::Null;
        }
        let entry = |id: u32, logprob: f32| {
            let bytes = self.model.tokenizer().token_bytes(id);
            json!({ "token": token_name(&self.model, id), "logprob": logprob_json(logprob), "bytes": bytes })
        };
        let content = tokens.map(|(id, logprob, top)| {
            let mut own = entry(id, logprob);
            own["top_logprobs"] = top.iter().map(|other| entry(other.id, other.logprob)).collect();
            own
        });
        json!({ "content": Vec::from_iter(content), "refusal": null })
    }
}

fn call_json(ToolCall { name, arguments, .. }: ToolCall) -> Value {
    let id = format!("call_{:014x}", random_number());
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn delta(delta: Value) -> Value {
    json!({ "delta": delta, "logprobs": null, "finish_reason": null })
}

impl Layout for ChatLayout {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn whole(&mut self, index: usize, completion: &Completion) -> Value {
        let shown = self.push(index, completion.text());
        let (held, calls, reason) = self.finish(index, completion);
        let content = Some(shown + &held).filter(|text| !text.is_empty() || calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let tokens = completion.tokens().iter().zip(completion.logprobs()).enumerate();
        let top = |step: usize| completion.top_logprobs().get(step).map_or(&[][..], |top| top);
        let logprobs =
            self.logprobs(tokens.map(|(step, (&id, &logprob))| (id, logprob, top(step))));
        json!({ "message": message, "logprobs": logprobs, "finish_reason": reason })
    }

    fn first_chunk(&mut self, _: usize) -> Option<Value> {
        Some(delta(json!({ "role": "assistant", "content": "" })))
    }

    fn token_chunk(&mut self, index: usize, token: &Token) -> Option<Value> {
        let text = self.push(index, &token.text);
        if text.is_empty() && !self.has_logprobs {
            return None;
        }
        let mut chunk = delta(json!({ "content": text }));
        chunk["logprobs"] =
            self.logprobs([(token.id, token.logprob, &token.top_logprobs[..])].into_iter());
        Some(chunk)
    }

    fn last_chunks(&mut self, index: usize, completion: &Completion) -> Vec<Value> {
        let (held, calls, reason) = self.finish(index, completion);
        let mut chunks = Vec::new();
        if !held.is_empty() {
            chunks.push(delta(json!({ "content": held })));
        }
        for (number, mut call) in calls.into_iter().enumerate() {
            call["index"] = number.into();
            chunks.push(delta(json!({ "tool_calls": [call] })));
        }
        chunks.push(json!({ "delta": {}, "logprobs": null, "finish_reason": reason }));
        chunks
    }
}
