//! The settings that decide a generation's tokens, and where it ends.

use isobit_core::{Hasher, Result};
use isobit_lm::{Adjustments, GenerateOptions, Model};
use isobit_ops::Sampling;
use serde::{Deserialize, Serialize};

use crate::parse_seed;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct GenerationSettings {
    pub(super) temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: String,
    pub(super) stream: u32,
    max_tokens: Option<usize>,
    pub(super) context: usize,
    ignore_stops: bool,
    /// A replay stops at these, at those that the model's configs declare unless `ignore_stops`, and at no others.
    stop_tokens: Vec<u32>,
    /// Absent if there are none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) stop_strings: Option<Vec<String>>,
    /// Absent if all have their defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) adjustments: Option<Adjustments>,
    /// Its text, since the order of its keys decides the masks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) json_schema: Option<String>,
}

impl GenerationSettings {
    pub(super) fn of(model: &Model, options: &GenerateOptions) -> Self {
        let (temperature, top_k, top_p) = options.sampling.settings();
        let mut stop_tokens = options.stop_tokens.clone();
        if !options.ignore_stops {
            let undeclared = model.added_stops().into_iter();
            stop_tokens.extend(undeclared.filter(|id| !options.stop_tokens.contains(id)));
        }
        Self {
            temperature,
            top_k,
            top_p,
            seed: options.seed.to_string(),
            stream: options.stream,
            max_tokens: options.max_tokens,
            context: model.context(),
            ignore_stops: options.ignore_stops,
            stop_tokens,
            stop_strings: Some(options.stop_strings.clone()).filter(|strings| !strings.is_empty()),
            adjustments: Some(options.adjustments.clone())
                .filter(|set| *set != Adjustments::default()),
            json_schema: options.json_schema.as_ref().map(|schema| schema.as_str().into()),
        }
    }

    /// The options of a replay. They list every stop token, so that none which `model` has gained since then counts.
    pub(super) fn to_options(&self, model: &Model) -> Result<GenerateOptions> {
        let mut stop_tokens = self.stop_tokens.clone();
        if !self.ignore_stops {
            let declared = model.config().stops.iter();
            stop_tokens.extend(declared.filter(|&&id| (id as usize) < model.vocabulary()));
        }
        let mut options = GenerateOptions::new()
            .hash(true)
            .sampling(Sampling::temperature(self.temperature).top_k(self.top_k).top_p(self.top_p))
            .seed(parse_seed(&self.seed)?)
            .stream(self.stream)
            .ignore_stops(true)
            .stop_tokens(stop_tokens)
            .stop_strings(self.stop_strings.iter().flatten());
        options.adjustments = self.adjustments.clone().unwrap_or_default();
        options.json_schema = self.json_schema.as_deref().map(str::parse).transpose()?;
        if let Some(max_tokens) = self.max_tokens {
            options = options.max_tokens(max_tokens);
        }
        Ok(options)
    }

    pub(super) fn write_to(&self, hasher: &mut Hasher) {
        hasher.number(self.temperature.to_bits().into());
        hasher.number(self.top_k as u64);
        hasher.number(self.top_p.to_bits().into());
        hasher.text(&self.seed);
        hasher.number(self.stream.into());
        hasher.list(self.max_tokens.iter().map(|&tokens| tokens as u64));
        hasher.number(self.context as u64);
        hasher.number(self.ignore_stops.into());
        hasher.list(self.stop_tokens.iter().map(|&id| id.into()));
    }
}
