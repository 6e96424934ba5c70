//! The answer to a [`Request`], and how long it took.

use std::time::{Duration, Instant};

use isobit_core::{Hash, Result, ensure};
use isobit_energy::MeanEnergy;
use isobit_formats::json::{as_f64, as_hex};
use isobit_runtime::{Detail, Recording};
use isobit_text::{Prompt, ToolCall};
use serde::Serialize;

use crate::{
    Completion, Conversation, Generation, Model, RawJson, Request, Stop, Token, TopLogprob,
};

/// What to measure while answering. It changes no token. By default the logits are hashed, and energy is not metered.
#[derive(Clone, Copy, Debug)]
pub struct ResponseOptions {
    pub(crate) hash: bool,
    pub(crate) energy: bool,
}

impl Default for ResponseOptions {
    fn default() -> Self {
        Self { hash: true, energy: false }
    }
}

impl ResponseOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hashes each step's logits, which a receipt needs.
    #[must_use]
    pub fn hash(self, hash: bool) -> Self {
        Self { hash, ..self }
    }

    /// Meters or estimates the device's energy.
    #[must_use]
    pub fn energy(self, energy: bool) -> Self {
        Self { energy, ..self }
    }
}

/// What a request generated. In JSON it is what `isobit generate --json` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Response {
    /// The request's `id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<RawJson>,
    /// Which of the request's `n` answers this is, or its `choice`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub choice: Option<u32>,
    /// The arithmetic of the model's quantised matrices.
    pub activations: crate::Activations,
    /// The model's [bounded kernels](Model::bounded_kernels). With none, any exact backend gives this response.
    pub bounded_kernels: Vec<String>,
    /// The hash over each step's logits, unless hashing was turned off.
    #[serde(serialize_with = "as_hex")]
    pub hash: Option<Hash>,
    /// The [log-probability](Token::logprob) of each generated token.
    #[serde(serialize_with = "as_f64")]
    pub logprobs: Vec<f32>,
    /// The likeliest tokens in the place of each generated one. The JSON has them only if they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_logprobs: Vec<Vec<TopLogprob>>,
    /// The prompt's ids.
    pub prompt_tokens: Vec<u32>,
    /// The log-probability of each of those after the first. The JSON has them only if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "some_as_f64")]
    pub prompt_logprobs: Option<Vec<f32>>,
    /// Their hash, which `hash` does not cover.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_hex")]
    pub prompt_logprobs_hash: Option<Hash>,
    /// The likeliest tokens in their places, likewise.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_top_logprobs: Vec<Vec<TopLogprob>>,
    /// Why the generation ended.
    pub stop: Option<Stop>,
    /// The generated text.
    pub text: String,
    /// The calls to the request's tools that the text holds, in Qwen's or Llama 3's form. The JSON has them only if there are any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The generated ids.
    pub tokens: Vec<u32>,
    /// Speed and energy. A response from a batch has none, since its steps were shared.
    #[serde(flatten)]
    pub timings: Option<Timings>,
    /// The prompt's [note](Prompt::note) for the user. It is not in the JSON.
    #[serde(skip)]
    pub note: Option<String>,
}

/// How fast a response was computed. The first token comes from the prefill, so decoding is timed from there.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timings {
    /// Prompt tokens a second, if a token was generated. Those that were already cached do not count.
    pub prefill_tok_s: Option<f64>,
    /// Generated tokens a second, if more than one was.
    pub decode_tok_s: Option<f64>,
    /// Joules, if they were [asked for](ResponseOptions::energy).
    pub energy: Option<PhaseEnergy>,
}

/// The energy a token of each phase that ran.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PhaseEnergy {
    /// For each token of the prompt that was not already cached.
    pub prefill: Option<MeanEnergy>,
    /// For each generated token after the first.
    pub decode: Option<MeanEnergy>,
}

fn some_as_f64<S: serde::Serializer>(
    values: &Option<Vec<f32>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    as_f64(values.as_deref().unwrap_or_default(), serializer)
}

impl Response {
    pub(crate) fn new(completion: &Completion, request: &Request, note: Option<String>) -> Self {
        let scores_prompt = completion.options().prompt_logprobs;
        let tool_calls = match (&request.tools, completion.model().templates()) {
            (Some(tools), Ok(templates)) => templates.tool_calls(tools.as_str(), completion.text()),
            _ => Vec::new(),
        };
        Self {
            id: request.id.clone(),
            choice: request.choice,
            prompt_logprobs: scores_prompt.then(|| completion.prompt_logprobs().to_vec()),
            prompt_logprobs_hash: completion.prompt_logprobs_hash(),
            prompt_top_logprobs: completion.prompt_top_logprobs().to_vec(),
            activations: completion.model().activations(),
            bounded_kernels: completion.model().bounded_kernels(),
            hash: completion.hash(),
            logprobs: completion.logprobs().to_vec(),
            top_logprobs: completion.top_logprobs().to_vec(),
            prompt_tokens: completion.prompt().to_vec(),
            stop: completion.stop(),
            text: completion.text().into(),
            tokens: completion.tokens().to_vec(),
            tool_calls,
            timings: None,
            note,
        }
    }

    /// The response as one line of JSON.
    pub fn to_json(&self) -> String {
        to_json_line(self)
    }
}

/// An `id` is repeated as it was written, and any line breaks in it are only white space.
pub(crate) fn to_json_line(value: &impl Serialize) -> String {
    // Strings, numbers and structs of them cannot fail.
    serde_json::to_string(value).unwrap_or_default().replace(['\n', '\r'], " ")
}

/// An iterator over the tokens of a response, which times them as they are computed.
#[derive(Debug)]
pub struct ResponseStream<'a> {
    generation: Generation<'a>,
    request: Request,
    prompt: Prompt,
    /// The prompt's tokens that were not in the cache.
    prefill_tokens: usize,
    meters_energy: bool,
    /// The time spent computing each phase. The caller's own time between tokens is left out.
    prefill_time: Duration,
    decode_time: Duration,
    /// The recording of the phase that is running.
    recording: Option<Recording>,
    prefill_energy: Option<MeanEnergy>,
    decode_energy: Option<MeanEnergy>,
}

impl Model {
    /// Answers a request, in a conversation of its own.
    pub fn respond(&self, request: &Request) -> Result<Response> {
        self.conversation().respond(request, ResponseOptions::new())?.finish()
    }
}

impl Conversation {
    /// Streams the answer to a request. No step runs until the first token is asked for.
    pub fn respond(
        &mut self,
        request: &Request,
        options: ResponseOptions,
    ) -> Result<ResponseStream<'_>> {
        ensure!(
            request.n.is_none_or(|n| n == 1),
            "`n` asks for several responses; answer each of `Request::choices`"
        );
        let prompt = request.encode(self.model())?;
        let generation = self.complete(&prompt.tokens, &request.options().hash(options.hash))?;
        Ok(ResponseStream {
            prefill_tokens: prompt.tokens.len() - generation.completion().cached_tokens(),
            generation,
            request: request.clone(),
            prompt,
            meters_energy: options.energy,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
            recording: None,
            prefill_energy: None,
            decode_energy: None,
        })
    }
}

impl ResponseStream<'_> {
    /// The prompt as the model reads it.
    pub fn prompt(&self) -> &Prompt {
        &self.prompt
    }

    /// All that has been generated so far, from which a receipt is made.
    pub fn completion(&self) -> &Completion {
        self.generation.completion()
    }

    /// Computes any tokens that are left, and gives the whole response.
    pub fn finish(&mut self) -> Result<Response> {
        for token in &mut *self {
            token?;
        }
        let generated = self.completion().tokens().len();
        let energy = self.meters_energy.then(|| PhaseEnergy {
            prefill: self.prefill_energy.clone(),
            decode: self.decode_energy.clone(),
        });
        let timings = Timings {
            prefill_tok_s: (generated > 0)
                .then(|| self.prefill_tokens as f64 / self.prefill_time.as_secs_f64()),
            decode_tok_s: (generated > 1)
                .then(|| (generated - 1) as f64 / self.decode_time.as_secs_f64()),
            energy,
        };
        let response = Response::new(self.completion(), &self.request, self.prompt.note.clone());
        Ok(Response { timings: Some(timings), ..response })
    }

    fn next_token(&mut self) -> Result<Option<Token>> {
        if self.completion().stop().is_some() {
            return Ok(None);
        }
        if self.meters_energy && self.recording.is_none() {
            self.recording = Some(self.completion().model().device().record(Detail::Totals)?);
        }
        let is_prefill = self.completion().tokens().is_empty();
        let start = Instant::now();
        let token = self.generation.next().transpose()?;
        if is_prefill {
            self.prefill_time += start.elapsed();
            self.prefill_energy = self.end_recording(self.prefill_tokens);
        } else {
            self.decode_time += start.elapsed();
            if self.completion().stop().is_some() {
                self.decode_energy = self.end_recording(self.completion().tokens().len() - 1);
            }
        }
        Ok(token)
    }

    fn end_recording(&mut self, tokens: usize) -> Option<MeanEnergy> {
        MeanEnergy::new(self.recording.take()?.finish().energy, tokens, "token")
    }
}

impl Iterator for ResponseStream<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        self.next_token().transpose()
    }
}
