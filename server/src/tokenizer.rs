//! `/tokenize`, `/detokenize` and `/tokenizer_info`, as vLLM has them.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::json;

use crate::app::App;
use crate::asked::take_chat;
use crate::body::Received;
use crate::error::{ApiResult, json_response};

pub(crate) async fn tokenize(State(app): State<Arc<App>>, body: Received) -> ApiResult<Response> {
    app.read(move |app| {
        let mut fields = body.fields()?;
        let model = &app.language_for(&mut fields)?.model;
        let tokens = if fields.has("messages") {
            let mut chat = take_chat(&mut fields, model)?;
            chat.tools = fields.take("tools")?;
            fields.allow_only("add_special_tokens", false)?;
            fields.finish()?;
            chat.encode(model)?.tokens
        } else {
            let text: String = fields.require("prompt")?;
            let adds_affixes = fields.take("add_special_tokens")?.unwrap_or(true);
            fields.finish()?;
            if adds_affixes { model.encode(&text)? } else { model.tokenizer().encode(&text)? }
        };
        Ok(json_response(
            &json!({ "count": tokens.len(), "max_model_len": model.context(), "tokens": tokens }),
        ))
    })
    .await
}

pub(crate) async fn detokenize(State(app): State<Arc<App>>, body: Received) -> ApiResult<Response> {
    app.read(move |app| {
        let mut fields = body.fields()?;
        let model = &app.language_for(&mut fields)?.model;
        let tokens: Vec<u32> = fields.require("tokens")?;
        fields.finish()?;
        model.check_ids(&tokens)?;
        Ok(json_response(&json!({ "prompt": model.tokenizer().spell(&tokens)? })))
    })
    .await
}

pub(crate) async fn info(State(app): State<Arc<App>>) -> ApiResult<Response> {
    let model = &app.language()?.model;
    let mut info = json!({
        "bos_token": null,
        "eos_token": null,
        "pad_token": null,
        "chat_template": model.templates().ok().and_then(|templates| templates.source()),
        "model_max_length": model.context(),
        "vocab_size": model.vocabulary(),
    });
    for (name, text) in model.tokenizer().named_tokens() {
        info[name] = text.as_str().into();
    }
    Ok(json_response(&info))
}
