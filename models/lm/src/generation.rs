//! The stream of generated tokens.

use isobit_core::{Hash, Result};

use crate::{Completion, Conversation};

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// The token's id.
    pub id: u32,
    /// The text that it completes. This is empty for a stop token, inside a character, or while it may start a stop string.
    pub text: String,
    /// Its log-probability under the model, before any setting of the sampler.
    pub logprob: f32,
    /// The likeliest tokens in its place, if they were [asked for](crate::GenerateOptions::top_logprobs).
    pub top_logprobs: Vec<TopLogprob>,
    /// The hash of the logits that it was drawn from, if hashing was asked for.
    pub logits_hash: Option<Hash>,
}

/// One of the likeliest tokens at a step.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct TopLogprob {
    /// The token's id.
    pub id: u32,
    /// Its [log-probability](Token::logprob).
    #[serde(serialize_with = "widened")]
    pub logprob: f32,
}

fn widened<S: serde::Serializer>(value: &f32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64((*value).into())
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The model gave a stop token, which was the last token of the stream.
    StopToken,
    /// The text reached a [stop string](crate::GenerateOptions::stop_strings), which it leaves out.
    StopString,
    /// The text is a whole value of its [schema](crate::GenerateOptions::json_schema), and nothing could follow it.
    SchemaComplete,
    /// The limit on tokens was reached.
    MaxTokens,
    /// There is no room for another token.
    ContextFull,
    /// A [`Cancel`](crate::Cancel) was triggered.
    Cancelled,
    /// The last item of the stream was an error.
    Failed,
}

impl serde::Serialize for Stop {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl Stop {
    /// The name in JSON, such as `max_tokens`.
    pub fn name(self) -> &'static str {
        match self {
            Self::StopToken => "stop_token",
            Self::StopString => "stop_string",
            Self::SchemaComplete => "schema_complete",
            Self::MaxTokens => "max_tokens",
            Self::ContextFull => "context_full",
            Self::Cancelled => "cancelled",
            Self::Failed => "failed",
        }
    }
}

/// An iterator that computes a token each time it is asked. Dropping it early is safe.
#[derive(Debug)]
pub struct Generation<'a> {
    pub(crate) conversation: &'a mut Conversation,
    pub(crate) completion: Completion,
}

impl Generation<'_> {
    /// The prompt, and all that has been generated so far.
    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    /// The prompt's ids.
    pub fn prompt(&self) -> &[u32] {
        self.completion.prompt()
    }

    /// The ids generated so far.
    pub fn tokens(&self) -> &[u32] {
        self.completion.tokens()
    }

    /// The hash over each step's logits so far, if hashing was asked for.
    pub fn hash(&self) -> Option<Hash> {
        self.completion.hash()
    }

    /// Why the generation ended, once it has.
    pub fn stop(&self) -> Option<Stop> {
        self.completion.stop()
    }

    /// Runs to the end, and gives the text from here on.
    pub fn text(&mut self) -> Result<String> {
        self.map(|token| Ok(token?.text)).collect()
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        self.conversation.advance(&mut self.completion).transpose()
    }
}
