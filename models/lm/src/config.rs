//! `config.json`. A setting that changes the maths is honoured or refused, never ignored.

use isobit_core::{Error, Result, ensure};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Folder};
use isobit_ops::host::RopeTable;
use serde_json::Value;

use crate::architecture::{self, Architecture};

/// The sizes and settings of a model.
#[derive(Clone)]
pub struct Config {
    pub(crate) architecture: &'static Architecture,
    /// The number of token ids.
    pub vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    /// The longest context that the model allows.
    pub max_positions: usize,
    pub(crate) eps: f32,
    pub(crate) rope: Option<RopeTable>,
    /// Whether the embedding matrix is also the language-model head.
    pub(crate) tie_embeddings: bool,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    /// The stop tokens that the files declare.
    pub stops: Vec<u32>,
    /// The architecture's default `eos_token_id`, if the files leave that unset.
    pub(crate) default_stop: Option<u32>,
    /// How the first release misread the model, if it did. This explains why a receipt or a checkpoint of its fails.
    pub misread: Option<&'static str>,
}

impl Config {
    /// The most tokens of a prompt in one step. A wide model takes fewer, since a step's memory grows with both.
    pub(crate) fn prefill_chunk(&self) -> usize {
        if self.intermediate_size > 4096 { 256 } else { 512 }
    }

    /// About how many bytes of activations a token of a training step holds.
    pub fn training_bytes_per_token(&self, recomputes: bool) -> usize {
        let layer = 8 * self.hidden_size + 4 * self.intermediate_size;
        let kept = if recomputes { 2 * self.hidden_size } else { layer };
        self.layers
            .saturating_mul(kept)
            .saturating_add(layer + 3 * self.vocab_size)
            .saturating_mul(4)
    }

    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        if folder.has(folder::ADAPTER_CONFIG) {
            let error = Error::unsupported(
                "it is unclear whether the model beside it includes this adapter; keep each in a folder of its own, and give the \
                 adapter's to --lora-adapter",
            );
            return Err(error.in_file(&folder.path(folder::ADAPTER_CONFIG)));
        }
        let settings: ConfigMap = folder.json(folder::CONFIG)?;
        let mut config =
            Self::parse(&settings).map_err(|error| error.in_file(&folder.path(folder::CONFIG)))?;
        if settings.has("eos_token_id") || folder.has(folder::GENERATION_CONFIG) {
            config.default_stop = None;
        }
        let generation: ConfigMap = folder.optional_json(folder::GENERATION_CONFIG)?;
        let more_stops = read_stops(&generation)
            .map_err(|error| error.in_file(&folder.path(folder::GENERATION_CONFIG)))?;
        config.stops.extend(more_stops);
        Ok(config)
    }

    fn parse(settings: &ConfigMap) -> Result<Self> {
        let architecture = architecture::named("model_type", settings.require("model_type")?)?;
        settings.expect("quantization_config", Value::Null)?;
        settings.expect("is_causal", true.into())?;
        settings.expect_any("transformers_weights", &[folder::WEIGHTS, folder::WEIGHTS_INDEX])?;
        (architecture.configure)(settings)
    }
}

/// The epsilon of a norm.
pub(crate) fn read_eps(settings: &ConfigMap, name: &str, default: f32) -> Result<f32> {
    let eps: f32 = settings.get(name)?.unwrap_or(default);
    ensure!(eps >= 0.0 && eps.is_finite(), "`{name}` cannot be {eps}");
    Ok(eps)
}

/// `eos_token_id`, which is an id or a list of them. Some converters write -1 for none.
pub(crate) fn read_stops(settings: &ConfigMap) -> Result<Vec<u32>> {
    let ids: Vec<i64> = match settings.0.get("eos_token_id") {
        Some(Value::Array(_)) => settings.require("eos_token_id")?,
        _ => settings.get("eos_token_id")?.into_iter().collect(),
    };
    Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
}
