//! `/v1/embeddings`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use isobit::models::{EmbedOptions, Embedder, EncodedText};
use isobit::{Reason, Tensor};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::app::App;
use crate::body::{Fields, Received};
use crate::error::{ApiError, ApiResult, json_response};

/// OpenAI's limit.
const MAX_TEXTS: usize = 2048;
/// Other requests get a turn after this many texts, and one whose client has left ends there.
const TEXTS_PER_TURN: usize = 64;

struct Job {
    name: String,
    embedder: Embedder,
    texts: Vec<EncodedText>,
    is_base64: bool,
}

pub(crate) async fn handle(State(app): State<Arc<App>>, body: Received) -> ApiResult<Response> {
    let job = Arc::new(app.read(move |app| read(app, body.fields()?)).await?);
    let mut vectors: Vec<f32> = Vec::new();
    for start in (0..job.texts.len()).step_by(TEXTS_PER_TURN) {
        let _turn = app.embedding_turn.acquire().await;
        let job = job.clone();
        let embedded = app.write(move |_| {
            let end = job.texts.len().min(start + TEXTS_PER_TURN);
            job.embedder.embed_tokens(&job.texts[start..end]).map_err(ApiError::internal)
        });
        vectors.extend(embedded.await?.values::<f32>()?);
    }
    app.write(move |_| respond(&job, &vectors)).await
}

fn read(app: &App, mut fields: Fields) -> ApiResult<Job> {
    let named = app.embedding_for(&mut fields)?;
    let embedder = named.model.clone();
    let input: Box<RawValue> = fields.require("input")?;
    let is_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(ApiError::field("encoding_format", "must be float or base64")),
    };
    fields.allow_only("dimensions", embedder.size())?;
    let mut options = EmbedOptions::new().truncate(fields.flag("truncate")?);
    if let Some(name) = fields.take::<String>("prompt_name")? {
        options = options.prompt_name(name);
    }
    fields.drop_labels();
    fields.finish()?;

    let mut texts = Vec::new();
    for (index, text) in read_texts(&input)?.iter().enumerate() {
        texts.push(embedder.encode(text, &options).map_err(|error| match error.reason() {
            Some(&Reason::ContextTooLong { tokens, context, .. }) => error.map_message(|_| {
                format!(r#"`input[{index}]` has {tokens} tokens, but the model reads {context}; split it, or give "truncate": true"#)
            }),
            _ => error.about(format_args!("`input[{index}]`")),
        })?);
    }
    Ok(Job { name: named.name.clone(), embedder, texts, is_base64 })
}

/// Clients that send ids make them with OpenAI's tokenizer, so their vectors here would be those of another text.
fn read_texts(input: &RawValue) -> ApiResult<Vec<String>> {
    let one = serde_json::from_str(input.get()).map(|text| vec![text]);
    let texts = one.or_else(|_| serde_json::from_str(input.get())).map_err(|_| {
        let problem = "must be a text or a list of texts, and not token ids; in LangChain, set check_embedding_ctx_length=False";
        ApiError::field("input", problem)
    })?;
    if !(1..=MAX_TEXTS).contains(&texts.len()) {
        return Err(ApiError::field(
            "input",
            format_args!("must have from 1 to {MAX_TEXTS} texts"),
        ));
    }
    Ok(texts)
}

fn respond(job: &Job, vectors: &[f32]) -> ApiResult<Response> {
    let mut data = Vec::new();
    for (index, (vector, text)) in vectors.chunks(job.embedder.size()).zip(&job.texts).enumerate() {
        let tensor = Tensor::new([vector.len()], vector)?;
        let embedding: Value = if job.is_base64 {
            base64::engine::general_purpose::STANDARD.encode(tensor.bytes()).into()
        } else {
            vector.into()
        };
        let evidence = json!({
            "hash": tensor.hash().to_string(),
            "truncated_tokens": text.truncated_tokens,
            "bounded_kernels": job.embedder.bounded_kernels(),
        });
        data.push(json!({ "object": "embedding", "index": index, "embedding": embedding, "isobit": evidence }));
    }
    let tokens: usize = job.texts.iter().map(|text| text.tokens.len()).sum();
    let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
    Ok(json_response(&json!({ "object": "list", "model": job.name, "data": data, "usage": usage })))
}
