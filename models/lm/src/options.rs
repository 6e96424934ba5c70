//! Settings for loading and for generating.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use isobit_core::{Error, Result, ensure};
use isobit_hub::{Download, OnDownload};
use isobit_ops::Sampling;
use isobit_runtime::CompileOptions;
use serde::{Deserialize, Serialize};

use crate::{AdapterSource, Adjustments, RawJson};

const MAX_TOP_LOGPROBS: usize = 100;

/// The arithmetic of a model's quantised matrices. Either gives the same bits on every exact backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Activations {
    /// The weights are dequantised, so the results are those of their f32 copies.
    #[default]
    F32,
    /// Each matrix's input is rounded to 8 bits first, as llama.cpp does. This is faster, and changes the results.
    Int8,
}

impl Activations {
    /// The name on the command line and in receipts.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Int8 => "int8",
        }
    }
}

impl std::str::FromStr for Activations {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = [Self::F32, Self::Int8].into_iter().find(|known| known.name() == name);
        found
            .ok_or_else(|| Error::invalid(format!("unknown activations `{name}`; use f32 or int8")))
    }
}

/// How to load a model.
#[derive(Clone, Default)]
pub struct ModelOptions {
    pub(crate) context: Option<usize>,
    pub(crate) context_up_to: Option<usize>,
    pub(crate) activations: Activations,
    pub(crate) adapter: Option<AdapterChoice>,
    #[doc(hidden)]
    pub shard_bytes: Option<usize>,
    pub(crate) cache_bytes: Option<u64>,
    pub(crate) for_receipts: bool,
    #[doc(hidden)]
    pub compile: CompileOptions,
    pub(crate) on_download: Option<Arc<OnDownload>>,
}

#[derive(Clone)]
pub(crate) enum AdapterChoice {
    Folder(PathBuf),
    Stored(AdapterSource),
}

impl ModelOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens in a conversation. The default is the model's own limit, up to 8192.
    /// It changes no result that fits it.
    #[must_use]
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// A context of this many tokens, or the model's limit if that is less.
    #[must_use]
    pub fn context_up_to(self, tokens: usize) -> Self {
        Self { context: None, context_up_to: Some(tokens), ..self }
    }

    /// The most memory for the KV cache of each [batch](crate::Model::batch), which must hold one context. When it is full,
    /// prompts wait. The default is a context for each prompt that runs, up to 4 GiB. It never changes a result.
    #[must_use]
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { cache_bytes: Some(bytes), ..self }
    }

    /// The arithmetic of the quantised matrices. With [`Activations::Int8`], a model that has none is an error.
    #[must_use]
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// Applies the LoRA adapter in a folder, in PEFT's format. A tokenizer or a chat template there replaces the model's.
    #[must_use]
    pub fn lora_adapter(self, folder: impl Into<PathBuf>) -> Self {
        Self { adapter: Some(AdapterChoice::Folder(folder.into())), ..self }
    }

    /// Applies a checkpoint's adapter, or none, in place of any other.
    #[doc(hidden)]
    #[must_use]
    pub fn stored_adapter(self, source: Option<AdapterSource>) -> Self {
        Self { adapter: source.map(AdapterChoice::Stored), ..self }
    }

    /// The value of [`Self::lora_adapter`].
    #[doc(hidden)]
    pub fn adapter_folder(&self) -> Option<&Path> {
        match &self.adapter {
            Some(AdapterChoice::Folder(folder)) => Some(folder),
            _ => None,
        }
    }

    /// For a backend that cuts a model into shards, the most bytes of weights in a shard, which always holds at least
    /// one layer. The default is 900 MiB.
    #[must_use]
    pub fn shard_bytes(self, bytes: usize) -> Self {
        Self { shard_bytes: Some(bytes), ..self }
    }

    /// Hashes the model's files on another thread as it loads. A receipt otherwise does that when it is first made or
    /// verified.
    #[must_use]
    pub fn for_receipts(self, for_receipts: bool) -> Self {
        Self { for_receipts, ..self }
    }

    /// How the model's graphs are compiled.
    #[must_use]
    pub fn compile(self, compile: CompileOptions) -> Self {
        Self { compile, ..self }
    }

    /// Calls `report` as a download advances. The library itself prints nothing.
    #[must_use]
    pub fn on_download(self, report: impl Fn(&Download<'_>) + Send + Sync + 'static) -> Self {
        Self { on_download: Some(Arc::new(report)), ..self }
    }
}

impl std::fmt::Debug for ModelOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ModelOptions")
            .field("context", &self.context)
            .field("activations", &self.activations)
            .field("compile", &self.compile)
            .finish_non_exhaustive()
    }
}

/// How to generate. The default is greedy, until a stop token or the end of the context.
#[derive(Clone, Debug, Default)]
pub struct GenerateOptions {
    #[doc(hidden)]
    pub max_tokens: Option<usize>,
    #[doc(hidden)]
    pub sampling: Sampling,
    #[doc(hidden)]
    pub seed: u64,
    #[doc(hidden)]
    pub stream: u32,
    #[doc(hidden)]
    pub hash: bool,
    #[doc(hidden)]
    pub ignore_stops: bool,
    #[doc(hidden)]
    pub stop_tokens: Vec<u32>,
    #[doc(hidden)]
    pub stop_strings: Vec<String>,
    #[doc(hidden)]
    pub adjustments: Adjustments,
    #[doc(hidden)]
    pub json_schema: Option<RawJson>,
    pub(crate) top_logprobs: usize,
    pub(crate) prompt_logprobs: bool,
    pub(crate) cache_scope: u64,
    pub(crate) cancel: Cancel,
}

impl GenerateOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stops after this many tokens.
    #[must_use]
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// How each token is drawn.
    #[must_use]
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Drops the tokens whose probability is below this share of the largest, after top-k and top-p. 0 keeps all.
    #[must_use]
    pub fn min_p(mut self, share: f32) -> Self {
        self.adjustments.min_p = share;
        self
    }

    /// Adds a number from -100 to 100 to the logit of each of these tokens.
    #[must_use]
    pub fn logit_bias(mut self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        self.adjustments.logit_bias = biases.into_iter().collect();
        self.adjustments.logit_bias.sort_by_key(|&(id, _)| id);
        self
    }

    /// For each token in the prompt or the answer, divides a positive logit by this and multiplies a negative one.
    #[must_use]
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.adjustments.repetition_penalty = penalty;
        self
    }

    /// Subtracts this, from -2 to 2, from a token's logit for each time that the answer has it.
    #[must_use]
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.adjustments.frequency_penalty = penalty;
        self
    }

    /// Subtracts this, from -2 to 2, from the logit of each token that the answer has.
    #[must_use]
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.adjustments.presence_penalty = penalty;
        self
    }

    /// Also gives this many of the likeliest tokens at each step, up to 100.
    #[must_use]
    pub fn top_logprobs(self, count: usize) -> Self {
        Self { top_logprobs: count, ..self }
    }

    /// Also gives the [log-probabilities of the prompt](crate::Completion::prompt_logprobs), all of which is then read anew.
    #[must_use]
    pub fn prompt_logprobs(self, wanted: bool) -> Self {
        Self { prompt_logprobs: wanted, ..self }
    }

    /// Allows only tokens that keep the answer on its way to a value of this JSON Schema. It needs the cargo feature
    /// `json-schema`.
    #[must_use]
    pub fn json_schema(self, schema: RawJson) -> Self {
        Self { json_schema: Some(schema), ..self }
    }

    /// In a batch, shares cached prefixes only with prompts of the same scope. A prompt that is answered sooner shows that
    /// another began alike, so give each user who must not learn that a scope of their own.
    #[must_use]
    pub fn cache_scope(self, scope: u64) -> Self {
        Self { cache_scope: scope, ..self }
    }

    /// The seed of the draws.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Gives independent draws under one seed, such as one stream for each sample of a prompt.
    #[must_use]
    pub fn stream(self, stream: u32) -> Self {
        Self { stream, ..self }
    }

    /// Hashes each step's logits.
    #[must_use]
    pub fn hash(self, hash: bool) -> Self {
        Self { hash, ..self }
    }

    /// Goes on past the model's stop tokens.
    #[must_use]
    pub fn ignore_stops(self, ignore: bool) -> Self {
        Self { ignore_stops: ignore, ..self }
    }

    /// Also stops at any of these tokens.
    #[must_use]
    pub fn stop_tokens(self, tokens: impl Into<Vec<u32>>) -> Self {
        Self { stop_tokens: tokens.into(), ..self }
    }

    /// Also stops once the generated text holds any of these strings. The text then ends before it.
    #[must_use]
    pub fn stop_strings(self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { stop_strings: strings.into_iter().map(Into::into).collect(), ..self }
    }

    /// Ends the generation when `cancel` is triggered.
    #[must_use]
    pub fn cancelled_by(self, cancel: &Cancel) -> Self {
        Self { cancel: cancel.clone(), ..self }
    }

    /// Finds what is wrong without a model.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.top_logprobs <= MAX_TOP_LOGPROBS,
            "there can be up to {MAX_TOP_LOGPROBS} top log-probabilities, not {}",
            self.top_logprobs
        );
        crate::stop_strings::check(&self.stop_strings)?;
        if let Some(schema) = &self.json_schema {
            crate::grammar::check(schema).map_err(|error| error.about("the JSON schema"))?;
        }
        self.adjustments.check()?;
        self.sampling.check()
    }
}

/// Ends a generation from any thread, after the current token or chunk of the prompt.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// A flag that has not been triggered.
    pub fn new() -> Self {
        Self::default()
    }

    /// Triggers it and all its clones, for good.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether it has been triggered.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
