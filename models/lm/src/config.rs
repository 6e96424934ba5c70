//! `config.json`. A setting that changes the maths is honoured or refused, never ignored.

use isobit_core::{Error, Result, ensure};
use isobit_ops::host::RopeTable;
use serde::Deserialize;
use serde_json::Value;

use crate::architecture::{self, Architecture};
use crate::folder::{self, Folder};

const DEFAULT_THETA: f32 = 10_000.0;

/// The sizes and settings of a model.
#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) architecture: &'static Architecture,
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) feed_forward: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    pub(crate) max_positions: usize,
    pub(crate) eps: f32,
    pub(crate) rope: Option<RopeTable>,
    pub(crate) tied: bool,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    /// The stop tokens that the files declare.
    pub(crate) stops: Vec<u32>,
    /// The architecture's own, if the files leave it to that.
    pub(crate) default_stop: Option<u32>,
    /// How the first release misread the model, if it did.
    pub(crate) misread: Option<&'static str>,
}

/// A JSON object in which null means absent.
#[derive(Clone, Default, Deserialize)]
pub(crate) struct Settings(serde_json::Map<String, Value>);

impl Settings {
    pub(crate) fn new(map: serde_json::Map<String, Value>) -> Self {
        Self(map)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Whether it is there, if only as null.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        let value = self.0.get(name).filter(|value| !value.is_null());
        value
            .map(T::deserialize)
            .transpose()
            .map_err(|error| Error::invalid(format!("`{name}`: {error}")))
    }

    pub(crate) fn require<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Error::invalid(format!("`{name}` is missing")))
    }

    pub(crate) fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = default
            .map_or_else(|| self.require(name), |default| Ok(self.get(name)?.unwrap_or(default)))?;
        ensure!((1..=i32::MAX as usize).contains(&size), "`{name}` cannot be {size}");
        Ok(size)
    }

    /// Refuses a setting unless it is absent or has the value that we implement.
    pub(crate) fn expect(&self, name: &str, implemented: Value) -> Result<()> {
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

    /// Refuses a setting unless it is absent or one of these names for the same thing.
    pub(crate) fn expect_any(&self, name: &str, names: &[&str]) -> Result<()> {
        match self.get::<&str>(name)? {
            Some(given) if names.contains(&given) => Ok(()),
            _ => self.expect(name, names[0].into()),
        }
    }

    pub(crate) fn eps(&self, name: &str, default: f32) -> Result<f32> {
        let eps: f32 = self.get(name)?.unwrap_or(default);
        ensure!(eps >= 0.0 && eps.is_finite(), "`{name}` cannot be {eps}");
        Ok(eps)
    }

    pub(crate) fn rope(&self, head_size: usize, max_positions: usize) -> Result<RopeTable> {
        rope(self, head_size, max_positions)
    }

    /// How the first release misread RoPE settings that are given in two places, if it did.
    pub(crate) fn rope_misreading(&self) -> Option<&'static str> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let number = |place: &str, name: &str| self.0.get(place)?[name].as_f64();
        let has_scaling = self
            .0
            .get("rope_scaling")
            .and_then(Value::as_object)
            .is_some_and(|all| !all.is_empty());
        let outer = |name: &str| self.0.get(name)?.as_f64();
        let theta = number("rope_parameters", "rope_theta").filter(|_| has_scaling);
        let original = number("rope_scaling", ORIGINAL).or(number("rope_parameters", ORIGINAL));
        if number("rope_scaling", "rope_theta").is_none()
            && theta
                .is_some_and(|theta| theta != outer("rope_theta").unwrap_or(DEFAULT_THETA.into()))
        {
            Some("took `rope_theta` from the `rope_parameters` that `rope_scaling` replaces")
        } else if original.zip(outer(ORIGINAL)).is_some_and(|(inner, outer)| inner != outer) {
            Some("passed over the outer `original_max_position_embeddings`")
        } else {
            None
        }
    }

    /// Some converters write -1 for none.
    pub(crate) fn stops(&self) -> Result<Vec<u32>> {
        let ids: Vec<i64> = match self.0.get("eos_token_id") {
            Some(Value::Array(_)) => self.require("eos_token_id")?,
            _ => self.get("eos_token_id")?.into_iter().collect(),
        };
        Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
    }
}

impl Config {
    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        let about = |file| move |error: Error| error.in_file(&folder.path(file));
        if folder.has(folder::ADAPTER_CONFIG) {
            return Err(about(folder::ADAPTER_CONFIG)(Error::unsupported(
                "an adapter is not supported; merge it into its base model, as PEFT's `merge_and_unload` does",
            )));
        }
        let settings: Settings = folder.json(folder::CONFIG)?;
        let mut config = Self::parse(&settings).map_err(about(folder::CONFIG))?;
        if settings.has("eos_token_id") || folder.has(folder::GENERATION_CONFIG) {
            config.default_stop = None;
        }
        let generation: Settings = folder.optional_json(folder::GENERATION_CONFIG)?;
        config.stops.extend(generation.stops().map_err(about(folder::GENERATION_CONFIG))?);
        Ok(config)
    }

    fn parse(settings: &Settings) -> Result<Self> {
        let architecture = architecture::named("model_type", settings.require("model_type")?)?;
        settings.expect("quantization_config", Value::Null)?;
        settings.expect("is_causal", true.into())?;
        settings.expect_any("transformers_weights", &[folder::WEIGHTS, folder::WEIGHTS_INDEX])?;
        (architecture.configure)(settings)
    }
}

/// Older files have `rope_theta` and `rope_scaling`. Newer ones put both in `rope_parameters`.
fn rope(settings: &Settings, head_size: usize, max_positions: usize) -> Result<RopeTable> {
    let scaling = settings.get::<Settings>("rope_scaling")?.filter(|scaling| !scaling.0.is_empty());
    let mut rope = scaling.or(settings.get("rope_parameters")?).unwrap_or_default();
    if let Some((kind, _)) = rope.0.iter().find(|(_, value)| value.is_object()) {
        return Err(Error::unsupported(format!(
            "RoPE settings for each kind of layer, such as `{kind}`, are not supported"
        )));
    }
    if let Some(original) = settings.get::<Value>("original_max_position_embeddings")? {
        rope.0.insert("original_max_position_embeddings".into(), original);
    }
    [settings, &rope]
        .iter()
        .try_for_each(|place| place.expect("partial_rotary_factor", 1.into()))?;
    let theta = rope.get("rope_theta")?.or(settings.get("rope_theta")?).unwrap_or(DEFAULT_THETA);
    let table = RopeTable::new(head_size, theta)?;
    match rope.get("rope_type")?.or(rope.get("type")?) {
        None if rope.0.contains_key("factor") => {
            Err(Error::invalid("the RoPE settings have a `factor` but no `rope_type`"))
        }
        // Dynamic scaling starts only past `max_position_embeddings`, where no context reaches.
        None | Some("default" | "dynamic") => Ok(table),
        Some("linear") => table.scaled_linearly(rope.require("factor")?),
        Some("llama3") => table.scaled_as_llama3(
            rope.require("factor")?,
            rope.require("low_freq_factor")?,
            rope.require("high_freq_factor")?,
            rope.size("original_max_position_embeddings", Some(max_positions))?,
        ),
        // With one list for every length and no scaling of attention, this is just a divisor for each frequency.
        Some("longrope")
            if rope.get("attention_factor")? == Some(1.0)
                && rope.0.get("short_factor") == rope.0.get("long_factor") =>
        {
            table.scaled_each(&rope.require::<Vec<f32>>("short_factor")?)
        }
        Some(other) => Err(Error::unsupported(format!(
            "RoPE type `{other}` is not supported; default, linear, dynamic and llama3 are"
        ))),
    }
}
