//! `/v1/completions`, which continues plain text or ids, and with `echo` scores them.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use isobit::models::{Completion, Model, Request, Token, TopLogprob};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::access::Caller;
use crate::answers::Answers;
use crate::app::App;
use crate::asked::{Asked, take_setting};
use crate::body::{Fields, Received};
use crate::error::{ApiError, ApiResult};
use crate::layout::{Layout, finish_reason, logprob_json, token_name};
use crate::queue::PLACES_PER_REQUEST;

/// OpenAI's.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(crate) async fn handle(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    body: Received,
) -> ApiResult<Response> {
    app.read(move |app| submit(app, caller, body.fields()?)).await?.respond(app).await
}

fn submit(app: &App, caller: Caller, mut fields: Fields) -> ApiResult<Answers<TextLayout>> {
    let language = app.language_for(&mut fields)?;
    let model = &language.model;
    let mut asked = Asked::take(&mut fields)?;
    let request = &mut asked.request;
    request.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    request.top_logprobs = take_setting(&mut fields, "logprobs", "top_logprobs")?.top_logprobs;
    let has_logprobs = request.top_logprobs.is_some();
    let echoes = fields.flag("echo")?;
    if echoes && has_logprobs && asked.streams {
        return Err(ApiError::field(
            "stream",
            "cannot be combined with both `echo` and `logprobs`",
        ));
    }
    request.prompt_logprobs = Some(echoes && has_logprobs);
    request.raw = Some(true);
    fields.allow_only("best_of", request.n.unwrap_or(1))?;
    fields.allow_only("suffix", "")?;
    asked.has_logprobs = has_logprobs;
    let prompts = read_prompts(&fields.require::<Box<RawValue>>("prompt")?)?;
    fields.finish()?;

    Answers::submit(language, caller, asked, prompts, |completions, evidence| {
        let mut choices = Vec::new();
        for (completion, evidence) in completions.iter().zip(evidence) {
            let (prompt, added_tokens) = match &evidence.request.prompt {
                Some(text) => (text.clone(), model.tokenizer().affixes().prefix.len()),
                None => (model.tokenizer().spell(completion.prompt())?, 0),
            };
            let offset = prompt.chars().count();
            choices.push(ChoiceText { echo: echoes.then_some(prompt), added_tokens, offset });
        }
        Ok(TextLayout { model: model.clone(), has_logprobs, choices })
    })
}

/// A text, a list of ids, or a list of either.
fn read_prompts(json: &RawValue) -> ApiResult<Vec<Request>> {
    let one = |json: &RawValue| {
        let mut request = Request::default();
        match serde_json::from_str(json.get()) {
            Ok(text) => request.prompt = Some(text),
            Err(_) => request.prompt_tokens = Some(serde_json::from_str(json.get()).ok()?),
        }
        Some(request)
    };
    let wrong =
        || ApiError::field("prompt", "must be a text, a list of token ids, or a list of either");
    if let Some(request) = one(json) {
        return Ok(vec![request]);
    }
    let items: Vec<&RawValue> = serde_json::from_str(json.get()).map_err(|_| wrong())?;
    if items.len() > PLACES_PER_REQUEST {
        return Err(ApiError::field(
            "prompt",
            format_args!("has over {PLACES_PER_REQUEST} prompts"),
        ));
    }
    items.into_iter().map(one).collect::<Option<_>>().ok_or_else(wrong)
}

struct TextLayout {
    model: Model,
    has_logprobs: bool,
    choices: Vec<ChoiceText>,
}

struct ChoiceText {
    /// The prompt, if it is to be echoed and has not been.
    echo: Option<String>,
    /// The start tokens that the tokenizer added, which are not in that text.
    added_tokens: usize,
    /// Where the next token starts, in characters from the start of the prompt.
    offset: usize,
}

/// OpenAI's parallel lists.
#[derive(Default, serde::Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Value>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl Logprobs {
    /// The first token of a prompt has no score.
    fn push(
        &mut self,
        model: &Model,
        offset: &mut usize,
        id: u32,
        score: Option<(f32, &[TopLogprob])>,
    ) {
        self.tokens.push(token_name(model, id));
        self.token_logprobs.push(score.map_or(Value::Null, |(logprob, _)| logprob_json(logprob)));
        self.top_logprobs.push(score.map(|(logprob, top)| {
            let mut entries = Map::new();
            for (id, logprob) in top.iter().map(|top| (top.id, top.logprob)).chain([(id, logprob)])
            {
                entries.entry(token_name(model, id)).or_insert(logprob_json(logprob));
            }
            entries
        }));
        self.text_offset.push(*offset);
        let starts_character = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        *offset += model.tokenizer().token_bytes(id).iter().filter(starts_character).count();
    }
}

fn scores<'a>(
    logprobs: &'a [f32],
    top: &'a [Vec<TopLogprob>],
) -> impl Iterator<Item = Option<(f32, &'a [TopLogprob])>> {
    let top = |place: usize| top.get(place).map_or(&[][..], |top| top);
    logprobs.iter().enumerate().map(move |(place, &logprob)| Some((logprob, top(place))))
}

fn choice(text: &str, logprobs: Option<Logprobs>, finish_reason: Option<&str>) -> Value {
    json!({ "text": text, "logprobs": logprobs, "finish_reason": finish_reason })
}

impl Layout for TextLayout {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn whole(&mut self, index: usize, completion: &Completion) -> Value {
        let ChoiceText { echo, added_tokens, offset } = &mut self.choices[index];
        let logprobs = self.has_logprobs.then(|| {
            let mut lists = Logprobs::default();
            if echo.is_some() {
                let later = scores(completion.prompt_logprobs(), completion.prompt_top_logprobs());
                let mut start = 0;
                for (place, score) in [None].into_iter().chain(later).enumerate() {
                    lists.push(&self.model, &mut start, completion.prompt()[place], score);
                    if place < *added_tokens {
                        start = 0;
                    }
                }
            }
            for (&id, score) in completion
                .tokens()
                .iter()
                .zip(scores(completion.logprobs(), completion.top_logprobs()))
            {
                lists.push(&self.model, offset, id, score);
            }
            lists
        });
        let text = echo.take().unwrap_or_default() + completion.text();
        choice(&text, logprobs, Some(finish_reason(completion)))
    }

    fn first_chunk(&mut self, index: usize) -> Option<Value> {
        Some(choice(&self.choices[index].echo.take()?, None, None))
    }

    fn token_chunk(&mut self, index: usize, token: &Token) -> Option<Value> {
        let logprobs = self.has_logprobs.then(|| {
            let mut lists = Logprobs::default();
            let score = Some((token.logprob, &token.top_logprobs[..]));
            lists.push(&self.model, &mut self.choices[index].offset, token.id, score);
            lists
        });
        (logprobs.is_some() || !token.text.is_empty()).then(|| choice(&token.text, logprobs, None))
    }

    fn last_chunks(&mut self, _: usize, completion: &Completion) -> Vec<Value> {
        vec![choice("", None, Some(finish_reason(completion)))]
    }
}
