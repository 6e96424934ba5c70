//! How an endpoint writes its choices, and the pieces that chats and completions write alike.

use std::hash::{BuildHasher, RandomState};

use isobit::models::{Completion, Model, Stop, Token};
use serde_json::{Value, json};

/// What OpenAI gives for a probability of 0, since JSON has no infinity.
const LEAST_LOGPROB: f64 = -9999.0;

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
