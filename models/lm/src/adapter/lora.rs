//! The settings of a new adapter.

use std::collections::BTreeSet;

use isobit_core::{Hasher, Result, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::LinearLayers;
use super::config::{ALL_LINEAR, ends_with_name};

const MAX_RANK: usize = 4096;

/// A new LoRA adapter. Each layer that it targets gains `alpha / rank · B·A`, and only A and B are trained.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lora {
    rank: usize,
    alpha: f32,
    /// Empty for every linear layer but the head.
    #[serde(deserialize_with = "read_targets")]
    targets: BTreeSet<String>,
    #[serde(serialize_with = "write_seed", deserialize_with = "read_seed")]
    pub(super) seed: u64,
}

impl Lora {
    /// An adapter of this rank on every linear layer but the head, with `alpha` equal to the rank.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f32, targets: BTreeSet::new(), seed: 0 }
    }

    /// The adapter's product is multiplied by `alpha / rank`.
    #[must_use]
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts only the layers whose names end in one of these, such as `q_proj`. `all-linear` is the default.
    #[must_use]
    pub fn targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut targets: BTreeSet<String> = names.into_iter().map(Into::into).collect();
        if targets.len() == 1 {
            targets.remove(ALL_LINEAR);
        }
        Self { targets, ..self }
    }

    /// The seed of the initial weights. The default is 0.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The same settings with another rank. `alpha` stays.
    #[doc(hidden)]
    #[must_use]
    pub fn with_rank(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// An error if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        let Self { rank, alpha, .. } = self;
        ensure!(
            (1..=MAX_RANK).contains(rank),
            "LoRA's rank must be from 1 to {MAX_RANK}, not {rank}"
        );
        ensure!((1e-6..=1e6).contains(alpha), "LoRA's alpha must be from 1e-6 to 1e6, not {alpha}");
        Ok(())
    }

    /// Writes the settings in the layout that receipts hash.
    #[doc(hidden)]
    pub fn write_to(&self, hasher: &mut Hasher) {
        hasher.number(self.rank as u64).number(self.alpha.to_bits().into()).number(self.seed);
        hasher.number(self.targets.len() as u64);
        for target in &self.targets {
            hasher.text(target);
        }
    }

    /// The contents of `adapter_config.json`, but for the base model's name.
    pub(super) fn peft_config(&self, linears: &LinearLayers, has_conv1d: bool) -> Result<Value> {
        self.check()?;
        let kinds: BTreeSet<&str> =
            linears.keys().filter_map(|layer| layer.rsplit('.').next()).collect();
        for target in &self.targets {
            ensure!(
                linears.keys().any(|layer| ends_with_name(layer, target)),
                "LoRA cannot target {target:?}; the model's linear layers are {}",
                Vec::from_iter(kinds).join(", ")
            );
        }
        Ok(json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.rank,
            "lora_alpha": if self.alpha.fract() == 0.0 { json!(self.alpha as u64) } else { json!(self.alpha) },
            "lora_dropout": 0.0,
            "target_modules": if self.targets.is_empty() { json!(kinds) } else { json!(self.targets) },
            "fan_in_fan_out": has_conv1d,
            "bias": "none",
            "inference_mode": true,
        }))
    }
}

/// A seed is decimal text, since many readers of JSON round integers past 2^53.
fn write_seed<S: Serializer>(seed: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(seed)
}

fn read_seed<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let text = String::deserialize(deserializer)?;
    let seed = text.parse().ok().filter(|seed: &u64| seed.to_string() == text);
    seed.ok_or_else(|| D::Error::custom(format!("{text:?} is not a seed")))
}

/// A receipt has one spelling for each setting.
fn read_targets<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<String>, D::Error> {
    let names = Vec::<String>::deserialize(deserializer)?;
    if !names.is_sorted_by(|a, b| a < b) {
        return Err(D::Error::custom("`targets` must be sorted, with no name twice"));
    }
    Ok(names.into_iter().collect())
}
