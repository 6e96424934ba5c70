//! `/tokenize`, `/detokenize` and `/tokenizer_info`, as vLLM has them.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use isobit::models::Request;
use serde_json::json;

use crate::app::App;
use crate::body::Received;
use crate::error::{ApiResult, json_response};

pub(crate) async fn tokenize(State(app): State<Arc<App>>, body: Received) -> ApiResult<Response> {
    app.work(move |app| {
        let mut fields = body.fields()?;
        let model = &app.language_for(&mut fields)?.model;
        let tokens = if let Some(messages) = fields.take("messages")? {
            let mut chat = Request::default();
            chat.messages = Some(messages);
            chat.tools = fields.take("tools")?;
            chat.chat_template_kwargs = fields.take("chat_template_kwargs")?;
            chat.continue_final_message = fields.take("continue_final_message")?;
            fields
                .allow_only("add_generation_prompt", chat.continue_final_message != Some(true))?;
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
    app.work(move |app| {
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
