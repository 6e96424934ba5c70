//! `adapter_config.json`, as PEFT 0.22 reads it. A setting that changes the maths is honoured or refused, never ignored.

use std::collections::BTreeMap;

use isobit_core::float::with_standard_mode;
use isobit_core::{Error, Result, ensure};
use isobit_formats::ConfigMap;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::{LinearLayers, LowRank};

/// PEFT's word for every linear layer but the head.
pub(super) const ALL_LINEAR: &str = "all-linear";

/// The settings that are read here.
#[rustfmt::skip]
const READ: &[&str] = &[
    "peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules",
    "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights", "base_model_name_or_path",
    "revision", "bias",
];
/// The settings that do not change what a trained adapter computes. PEFT itself corrects `fan_in_fan_out`.
#[rustfmt::skip]
const WITHOUT_EFFECT: &[&str] = &[
    "peft_version", "auto_mapping", "inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core",
    "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying", "velora_config",
];
/// The initialisations that leave the base model's weights alone.
const PLAIN_INITIALISATIONS: &[&str] = &["gaussian", "eva", "orthogonal", "mica", "nora"];

pub(super) struct AdapterConfig {
    rank: usize,
    alpha: f64,
    is_rank_stabilised: bool,
    ranks: Vec<(Regex, usize)>,
    alphas: Vec<(Regex, f64)>,
    targets: Selection,
    excluded: Selection,
    /// If not empty, only the blocks with these numbers are adapted.
    blocks: Vec<usize>,
    /// Each finds a block's number in a layer's name, and the first that matches decides.
    block_patterns: Vec<Regex>,
    /// The base model's name, with any `@revision`.
    pub(super) base: Option<String>,
    /// The settings that change only how PEFT would train the adapter, each with its value.
    pub(super) training_settings: Vec<String>,
}

enum Selection {
    /// Whole names, or their last parts.
    Names(Vec<String>),
    Pattern(Regex),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(item) => vec![item],
            Self::Many(items) => items,
        }
    }
}

impl AdapterConfig {
    pub(super) fn parse(settings: &ConfigMap) -> Result<Self> {
        settings.require::<&str>("peft_type")?;
        settings.expect("peft_type", "LORA".into())?;
        settings.expect("task_type", "CAUSAL_LM".into())?;
        settings.expect("bias", "none".into())?;
        expect_plain_lora(settings)?;
        let Some(targets) = Selection::read(settings, "target_modules")? else {
            return Err(Error::invalid("`target_modules` is missing"));
        };
        let base: Option<&str> = settings.get("base_model_name_or_path")?;
        let revision: Option<&str> = settings.get("revision")?;
        Ok(Self {
            rank: settings.size("r", Some(8))?,
            alpha: settings.get("lora_alpha")?.unwrap_or(8.0),
            is_rank_stabilised: settings.get("use_rslora")?.unwrap_or(false),
            ranks: read_patterns(settings, "rank_pattern")?,
            alphas: read_patterns(settings, "alpha_pattern")?,
            targets,
            excluded: Selection::read(settings, "exclude_modules")?
                .unwrap_or(Selection::Names(Vec::new())),
            blocks: settings.get("layers_to_transform")?.map_or(Vec::new(), OneOrMany::into_vec),
            block_patterns: read_block_patterns(settings)?,
            training_settings: training_settings(settings),
            base: base.filter(|name| !name.is_empty()).map(|name| match revision {
                Some(revision) if !std::path::Path::new(name).exists() => {
                    format!("{name}@{revision}")
                }
                _ => name.into(),
            }),
        })
    }

    /// The rank and the scale of each layer that is adapted.
    pub(super) fn choose_layers(
        &self,
        linears: &LinearLayers,
    ) -> Result<BTreeMap<String, LowRank>> {
        let mut layers = BTreeMap::new();
        for layer in linears.keys().filter(|layer| self.is_adapted(layer)) {
            let rank = for_layer(&self.ranks, layer, "rank_pattern")?.unwrap_or(self.rank);
            let alpha = for_layer(&self.alphas, layer, "alpha_pattern")?.unwrap_or(self.alpha);
            let scale = with_standard_mode(|| {
                let divisor =
                    if self.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
                (alpha / divisor) as f32
            });
            ensure!(scale.is_finite(), "`{layer}` cannot have rank {rank} and alpha {alpha}");
            layers.insert(layer.clone(), LowRank { rank, scale });
        }
        ensure!(
            !layers.is_empty(),
            "`target_modules` names none of the linear layers in the model's blocks"
        );
        Ok(layers)
    }

    fn is_adapted(&self, layer: &str) -> bool {
        if self.excluded.has(layer) || !self.targets.has(layer) {
            return false;
        }
        match &self.targets {
            Selection::Names(names)
                if !self.blocks.is_empty() && !names.iter().any(|name| name == layer) =>
            {
                let found = self.block_patterns.iter().find_map(|pattern| pattern.captures(layer));
                let block = found.and_then(|found| found.name("idx")?.as_str().parse().ok());
                block.is_some_and(|block| self.blocks.contains(&block))
            }
            _ => true,
        }
    }
}

/// `layers_pattern` says what comes before a block's number. Without it, any name may.
fn read_block_patterns(settings: &ConfigMap) -> Result<Vec<Regex>> {
    const NAME: &str = "layers_pattern";
    let mut lists =
        settings.get::<OneOrMany<String>>(NAME)?.map_or(Vec::new(), OneOrMany::into_vec);
    if lists.iter().all(String::is_empty) {
        lists = vec!["[^.]*".into()];
    }
    lists.iter().map(|list| compile(NAME, &format!(r"^(?:|.*?\.){list}\.(?P<idx>\d+)\."))).collect()
}

fn training_settings(settings: &ConfigMap) -> Vec<String> {
    let is_on = |name: &str, value: &Value| match name {
        "lora_dropout" => value.as_f64().is_some_and(|rate| rate != 0.0),
        "init_lora_weights" => value == "mica",
        "velora_config" => !value.is_null(),
        _ => false,
    };
    let found = settings.0.iter().filter(|(name, value)| is_on(name, value));
    found.map(|(name, value)| format!("`{name}` {value}")).collect()
}

/// Refuses every variant of LoRA, known or not, by the setting that turns it on.
fn expect_plain_lora(settings: &ConfigMap) -> Result<()> {
    if let Some(Value::String(name)) = settings.get("init_lora_weights")?
        && !PLAIN_INITIALISATIONS.contains(&name.to_lowercase().as_str())
    {
        return Err(Error::unsupported(format!(
            "`init_lora_weights` is {name:?}, which also changes the base model's weights; convert the adapter to \
             plain LoRA in PEFT"
        )));
    }
    for (name, value) in &settings.0 {
        let is_off = match value {
            Value::Null | Value::Bool(false) => true,
            Value::Array(list) => list.is_empty(),
            Value::Object(map) => map.is_empty(),
            _ => false,
        };
        if !is_off && !READ.contains(&name.as_str()) && !WITHOUT_EFFECT.contains(&name.as_str()) {
            return Err(Error::unsupported(format!(
                "`{name}` is {value}, which is not supported; merge the adapter with PEFT's `merge_and_unload`"
            )));
        }
    }
    Ok(())
}

impl Selection {
    fn read(settings: &ConfigMap, name: &str) -> Result<Option<Self>> {
        Ok(match settings.get::<OneOrMany<String>>(name)? {
            None => None,
            Some(OneOrMany::Many(names)) => Some(Self::Names(names)),
            Some(OneOrMany::One(text)) => {
                let pattern = if text.eq_ignore_ascii_case(ALL_LINEAR) { ".*" } else { &text };
                Some(Self::Pattern(compile(name, &format!("^(?:{pattern})$"))?))
            }
        })
    }

    fn has(&self, layer: &str) -> bool {
        match self {
            Self::Names(names) => names.iter().any(|name| ends_with_name(layer, name)),
            Self::Pattern(pattern) => pattern.is_match(layer),
        }
    }
}

/// Whether `name` is all of a layer's name, or its last parts.
pub(super) fn ends_with_name(layer: &str, name: &str) -> bool {
    layer.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

fn read_patterns<T>(settings: &ConfigMap, name: &str) -> Result<Vec<(Regex, T)>>
where
    T: for<'de> Deserialize<'de>,
{
    let mut patterns = Vec::new();
    for (key, value) in settings.get::<BTreeMap<String, T>>(name)?.unwrap_or_default() {
        patterns.push((compile(name, &format!(r"^(.*\.)?({key})$"))?, value));
    }
    Ok(patterns)
}

/// PEFT takes the first pattern that matches, and sorts the keys when it saves them. So where two disagree, the file no
/// longer shows which one the adapter was trained with.
fn for_layer<T: Copy + PartialEq>(
    patterns: &[(Regex, T)],
    layer: &str,
    setting: &str,
) -> Result<Option<T>> {
    let mut values = patterns.iter().filter(|(pattern, _)| pattern.is_match(layer));
    let first = values.next().map(|&(_, value)| value);
    ensure!(
        values.all(|&(_, value)| Some(value) == first),
        "`{setting}` gives `{layer}` two values; leave one pattern that matches it"
    );
    Ok(first)
}

fn compile(setting: &str, pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| {
        Error::unsupported(format!("`{setting}`: {error}; list the layers' names in its place"))
    })
}
