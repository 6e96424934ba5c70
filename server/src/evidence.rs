//! A choice's `isobit` field, with which anyone can compute it again.

use isobit::models::{Completion, Receipt, Request};
use serde_json::{Value, json};

use crate::error::{ApiError, ApiResult};

/// What is known of a choice before it is generated.
#[derive(Default)]
pub(crate) struct Evidence {
    pub(crate) request: Request,
    pub(crate) note: Option<String>,
    pub(crate) wants_receipt: bool,
    /// What a receipt has in place of any path on the server.
    pub(crate) alias: Option<String>,
}

impl Evidence {
    pub(crate) fn to_json(&self, completion: &Completion) -> ApiResult<Value> {
        let hash = completion.hash().filter(|_| !completion.tokens().is_empty());
        let mut evidence = json!({
            "hash": hash.map(|hash| hash.to_string()),
            "seed": self.request.seed,
            "choice": self.request.choice.unwrap_or(0),
            "tokens": completion.tokens(),
            "stop": completion.stop(),
            "activations": completion.model().activations(),
            "bounded_kernels": completion.model().bounded_kernels(),
        });
        if let Some(hash) = completion.prompt_logprobs_hash() {
            evidence["prompt_logprobs_hash"] = hash.to_string().into();
        }
        if let Some(note) = &self.note {
            evidence["note"] = note.as_str().into();
        }
        if self.wants_receipt {
            let receipt = Receipt::of_request_as(&self.request, completion, self.alias.as_deref())
                .map_err(ApiError::internal)?;
            evidence["receipt"] =
                serde_json::from_str(&receipt.to_json()).map_err(ApiError::internal)?;
        }
        Ok(evidence)
    }
}
