//! `config.json`. A setting that changes the maths is honoured or refused, never ignored.

use isobit_core::{Error, Result, ensure};
use isobit_ops::host::RopeTable;
use serde::Deserialize;
use serde_json::Value;

use crate::folder::{self, Folder};

/// The sizes and settings of a Llama model.
#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) feed_forward: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    pub(crate) max_positions: usize,
    pub(crate) eps: f32,
    pub(crate) rope: RopeTable,
    pub(crate) tied: bool,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) stops: Vec<u32>,
}

/// A JSON object in which null means absent.
#[derive(Clone, Default, Deserialize)]
struct Settings(serde_json::Map<String, Value>);

impl Settings {
    fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        let value = self.0.get(name).filter(|value| !value.is_null());
        value
            .map(T::deserialize)
            .transpose()
            .map_err(|error| Error::invalid(format!("`{name}`: {error}")))
    }

    fn require<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Error::invalid(format!("`{name}` is missing")))
    }

    fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = default
            .map_or_else(|| self.require(name), |default| Ok(self.get(name)?.unwrap_or(default)))?;
        ensure!((1..=i32::MAX as usize).contains(&size), "`{name}` cannot be {size}");
        Ok(size)
    }

    /// Refuses a setting unless it is absent or has the value that we implement.
    fn expect(&self, name: &str, implemented: Value) -> Result<()> {
        match self.get::<Value>(name)? {
            Some(value)
                if value != implemented
                    && (value.as_f64().is_none() || value.as_f64() != implemented.as_f64()) =>
            {
                Err(Error::unsupported(format!(
                    "`{name}` is {value}, but only {implemented} is supported"
                )))
            }
            _ => Ok(()),
        }
    }

    fn stops(&self) -> Result<Vec<u32>> {
        match self.0.get("eos_token_id") {
            Some(Value::Array(_)) => self.require("eos_token_id"),
            _ => Ok(self.get("eos_token_id")?.into_iter().collect()),
        }
    }
}

impl Config {
    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        let about = |file| move |error: Error| error.about(folder.path(file).display());
        let mut config =
            Self::parse(&folder.json(folder::CONFIG)?).map_err(about(folder::CONFIG))?;
        let generation: Settings = folder.optional_json(folder::GENERATION_CONFIG)?;
        config.stops.extend(generation.stops().map_err(about(folder::GENERATION_CONFIG))?);
        Ok(config)
    }

    /// The defaults are those of `transformers`.
    fn parse(settings: &Settings) -> Result<Self> {
        settings.require::<&str>("model_type")?;
        settings.expect("model_type", "llama".into())?;
        settings.expect("hidden_act", "silu".into())?;
        settings.expect("rope_interleaved", false.into())?;
        settings.expect("quantization_config", Value::Null)?;

        let (width, heads) =
            (settings.size("hidden_size", None)?, settings.size("num_attention_heads", None)?);
        let kv_heads = settings.size("num_key_value_heads", Some(heads))?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} attention heads cannot share {kv_heads} key-value heads"
        );
        let head_size = settings.size("head_dim", Some(width / heads))?;
        let eps: f32 = settings.get("rms_norm_eps")?.unwrap_or(1e-6);
        ensure!(eps >= 0.0 && eps.is_finite(), "`rms_norm_eps` cannot be {eps}");
        Ok(Self {
            vocabulary: settings.size("vocab_size", None)?,
            width,
            feed_forward: settings.size("intermediate_size", None)?,
            layers: settings.size("num_hidden_layers", None)?,
            heads,
            kv_heads,
            head_size,
            max_positions: settings.size("max_position_embeddings", Some(2048))?,
            eps,
            rope: rope(settings, head_size)?,
            tied: settings.get("tie_word_embeddings")?.unwrap_or(false),
            attention_bias: settings.get("attention_bias")?.unwrap_or(false),
            mlp_bias: settings.get("mlp_bias")?.unwrap_or(false),
            stops: settings.stops()?,
        })
    }
}

/// Older files have `rope_theta` and `rope_scaling`. Newer ones put both in `rope_parameters`.
fn rope(settings: &Settings, head_size: usize) -> Result<RopeTable> {
    let mut rope: Settings = settings.get("rope_parameters")?.unwrap_or_default();
    rope.0.extend(settings.get::<Settings>("rope_scaling")?.unwrap_or_default().0);
    [settings, &rope]
        .iter()
        .try_for_each(|place| place.expect("partial_rotary_factor", 1.into()))?;
    let theta = rope.get("rope_theta")?.or(settings.get("rope_theta")?).unwrap_or(10_000.0);
    let table = RopeTable::new(head_size, theta)?;
    match rope.get("rope_type")?.or(rope.get("type")?) {
        None if rope.0.contains_key("factor") => {
            Err(Error::invalid("the RoPE settings have a `factor` but no `rope_type`"))
        }
        None | Some("default") => Ok(table),
        Some("linear") => table.scaled_linearly(rope.require("factor")?),
        Some("llama3") => table.scaled_as_llama3(
            rope.require("factor")?,
            rope.require("low_freq_factor")?,
            rope.require("high_freq_factor")?,
            rope.size("original_max_position_embeddings", None)?,
        ),
        Some(other) => Err(Error::unsupported(format!(
            "RoPE type `{other}` is not supported; default, linear and llama3 are"
        ))),
    }
}
