//! The fields that several endpoints have.

use isobit::internal::files::json::{Json, problem_of};
use isobit::models::{Model, RawJson, Request};

use crate::body::Fields;
use crate::error::{ApiError, ApiResult};
use crate::layout::random_number;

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

/// Takes a field as the field `own_name` of a [`Request`], into a request that has nothing else.
pub(crate) fn take_setting(fields: &mut Fields, name: &str, own_name: &str) -> ApiResult<Request> {
    let Some(value) = fields.take_raw(name) else { return Ok(Request::default()) };
    serde_json::from_str(&format!("{{\"{own_name}\":{value}}}")).map_err(|error| {
        let problem = problem_of(&error);
        fields.error(name, format_args!("is wrong: {problem}"))
    })
}

/// What a request asks for, besides its prompts.
pub(crate) struct Asked {
    /// It has no prompt yet.
    pub(crate) request: Request,
    pub(crate) streams: bool,
    pub(crate) includes_usage: bool,
    pub(crate) wants_receipts: bool,
    /// Only requests with the same one share cached prefixes.
    pub(crate) cache_salt: Option<String>,
    /// Whether the response has log-probabilities.
    pub(crate) has_logprobs: bool,
}

impl Asked {
    pub(crate) fn take(fields: &mut Fields) -> ApiResult<Self> {
        let mut request = Request::default();
        for name in SETTINGS {
            request = request.with_defaults(&take_setting(fields, name, name)?)?;
        }
        request.temperature.get_or_insert(1.0);
        request.seed.get_or_insert_with(random_number);
        request.n = take_setting(fields, "n", "n")?.n.filter(|&n| n != 1);
        request.choice = take_setting(fields, "choice", "choice")?.choice;
        request.json_schema = take_response_format(fields)?;

        let streams = fields.flag("stream")?;
        let mut includes_usage = false;
        if let Some(mut options) = fields.object("stream_options")? {
            if !streams {
                return Err(ApiError::field("stream_options", "needs `stream` to be true"));
            }
            includes_usage = options.flag("include_usage")?;
            options.allow_only("include_obfuscation", false)?;
            options.finish()?;
        }
        fields.drop_labels();
        let wants_receipts = fields.flag("receipt")?;
        let cache_salt = fields.take("cache_salt")?;
        Ok(Self {
            request,
            streams,
            includes_usage,
            wants_receipts,
            cache_salt,
            has_logprobs: false,
        })
    }
}

/// The schema that a `response_format` asks for, if any.
fn take_response_format(fields: &mut Fields) -> ApiResult<Option<RawJson>> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let schema = match &*format.require::<String>("type")? {
        "text" => None,
        "json_object" => Some(r#"{"type":"object"}"#.parse()?),
        "json_schema" => {
            let Some(mut named) = format.object("json_schema")? else {
                return Err(format.error("json_schema", "is required"));
            };
            // A schema is always followed strictly, and the model never reads it.
            named.take::<String>("name")?;
            named.take::<String>("description")?;
            named.flag("strict")?;
            let schema = named.require("schema")?;
            named.finish()?;
            Some(schema)
        }
        _ => return Err(format.error("type", "must be text, json_object or json_schema")),
    };
    format.finish().map(|()| schema)
}

/// A request with the fields that make a chat's prompt, but for its tools.
pub(crate) fn take_chat(fields: &mut Fields, model: &Model) -> ApiResult<Request> {
    let Ok(templates) = model.templates() else {
        return Err(ApiError::field(
            "messages",
            "needs a model with a chat template; give this one a `prompt`, as /v1/completions takes",
        ));
    };
    let mut messages: Json = fields.require("messages")?;
    for message in messages.as_list_mut().into_iter().flatten() {
        let Json::Object(message) = message else { continue };
        // The openai package adds this copy of the content to a message that it has parsed.
        message.take("parsed");
        if message.get("role").and_then(Json::as_str) == Some("developer")
            && !templates.mention("developer")
        {
            message.set("role", "system".into());
        }
    }
    let mut chat = Request::default();
    chat.messages = Some(serde_json::to_string(&messages).map_err(ApiError::internal)?.parse()?);
    chat.chat_template_kwargs = fields.take("chat_template_kwargs")?;
    chat.continue_final_message = fields.take("continue_final_message")?;
    fields.allow_only("add_generation_prompt", chat.continue_final_message != Some(true))?;
    Ok(chat)
}
