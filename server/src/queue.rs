//! Admitting a request's answers to a queue that is bounded by what they may cost in memory.

use std::sync::Arc;

use isobit::models::{Batch, Completion, Model, Prompt, Request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::access::Caller;
use crate::asked::Asked;
use crate::error::{ApiError, ApiResult};
use crate::evidence::Evidence;

const PLACES: usize = 16_384;
pub(crate) const PLACES_PER_REQUEST: usize = 2048;
/// An answer takes a place, or more if any of these gives more.
const PLACES_OF_SCHEMA: usize = 16;
const REQUEST_BYTES_PER_PLACE: usize = 8 << 10;
/// A value is a log-probability, or a step of a receipt.
const VALUES_PER_PLACE: usize = 512;

pub(crate) struct Queue(Arc<Semaphore>);

/// What is known of each choice, its empty completion, and their places.
pub(crate) struct Queued {
    pub(crate) evidence: Vec<Evidence>,
    pub(crate) completions: Vec<Completion>,
    pub(crate) room: OwnedSemaphorePermit,
}

impl Queue {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(PLACES)))
    }

    /// `prompts` hold only what the model reads.
    pub(crate) fn admit(
        &self,
        model: &Model,
        alias: Option<&str>,
        caller: Caller,
        asked: &Asked,
        prompts: Vec<Request>,
    ) -> ApiResult<Queued> {
        let count = prompts.len();
        let about = |number, error| Batch::about_request(error, number, count);
        let mut encoded = Vec::new();
        let mut places = 0;
        for (number, prompt) in prompts.into_iter().enumerate() {
            let request = prompt.with_defaults(&asked.request)?;
            let Prompt { tokens, note, .. } =
                request.encode(model).map_err(|error| about(number, error))?;
            model.check_prompt(&tokens).map_err(|error| about(number, error))?;
            places += request.n.unwrap_or(1) as usize
                * places_of_answer(model, asked, &request, tokens.len())?;
            if places > PLACES_PER_REQUEST {
                return Err(ApiError::invalid(
                    "the request asks for too much at once; lower `n`, the number or the size of its prompts, \
                     or with log-probabilities or receipts, `max_tokens`",
                ));
            }
            encoded.push((request, tokens, note));
        }

        let room =
            self.0.clone().try_acquire_many_owned(places as u32).map_err(|_| ApiError::busy())?;
        let mut queued = Queued { evidence: Vec::new(), completions: Vec::new(), room };
        let scope = caller.cache_scope(asked.cache_salt.as_deref());
        for (request, tokens, note) in encoded {
            for request in request.choices()? {
                let options = request.options().hash(true).cache_scope(scope);
                queued.completions.push(Completion::like(
                    queued.completions.first(),
                    model,
                    &tokens,
                    &options,
                )?);
                queued.evidence.push(Evidence {
                    request,
                    note: note.clone(),
                    wants_receipt: asked.wants_receipts,
                    alias: alias.map(Into::into),
                });
            }
        }
        Ok(queued)
    }
}

fn places_of_answer(
    model: &Model,
    asked: &Asked,
    request: &Request,
    prompt_len: usize,
) -> ApiResult<usize> {
    let generated = request.max_tokens.unwrap_or(0).min(model.context() + 1 - prompt_len);
    let echoed = if request.prompt_logprobs == Some(true) { prompt_len } else { 0 };
    let per_token = usize::from(asked.has_logprobs) * (1 + request.top_logprobs.unwrap_or(0));
    let values = (echoed + generated) * per_token + usize::from(asked.wants_receipts) * generated;
    let bytes = serde_json::to_string(request).map_err(ApiError::internal)?.len();
    let least = if request.json_schema.is_some() { PLACES_OF_SCHEMA } else { 1 };
    Ok(least.max(bytes.div_ceil(REQUEST_BYTES_PER_PLACE)).max(values.div_ceil(VALUES_PER_PLACE)))
}
