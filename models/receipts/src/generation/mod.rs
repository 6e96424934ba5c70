//! A generation's part of a receipt.
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `request` | How tokens were drawn, and what the prompt was made from |
//! | `replay` | Recomputing the steps |
//! | `describe` | What the verdict says of a generation that holds |

mod describe;
mod replay;
mod request;
mod settings;

use isobit_core::{Error, Hash, Hasher, Result};
use isobit_lm::{Activations, Completion, Request, Stop};
use serde::{Deserialize, Serialize};

use self::request::RequestRecord;
use self::settings::GenerationSettings;
use crate::Cause;
use crate::provenance::Provenance;
use crate::receipt::AddedField;
use crate::verdict::Check;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GenerationRecord {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    request: Option<RequestRecord>,
    prompt: Option<String>,
    prompt_tokens: Vec<u32>,
    settings: GenerationSettings,
    /// Absent for f32.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    activations: Option<Activations>,
    input_hash: String,
    tokens: Vec<u32>,
    text: String,
    stop: String,
    /// The hash of each step's logits.
    steps: Vec<String>,
    hash: String,
    /// Under a schema, the hash of each step's mask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    masks: Option<Vec<String>>,
}

impl GenerationRecord {
    pub(crate) fn of(
        completion: &Completion,
        prompt: Option<&str>,
        request: Option<&Request>,
        provenance: &Provenance,
    ) -> Result<Self> {
        let Some(hash) = completion.hash() else {
            return Err(Error::invalid("a receipt needs a generation that is hashed"));
        };
        let has_schema = completion.options().json_schema.is_some();
        let mut record = Self {
            request: request.map(RequestRecord::of),
            prompt: prompt.map(Into::into),
            prompt_tokens: completion.prompt().to_vec(),
            settings: GenerationSettings::of(completion.model(), completion.options()),
            activations: Some(completion.model().activations())
                .filter(|&chosen| chosen != Activations::F32),
            input_hash: String::new(),
            tokens: completion.tokens().to_vec(),
            text: completion.text().into(),
            stop: stop_name(completion.stop()).into(),
            steps: completion.step_hashes().iter().map(Hash::to_string).collect(),
            hash: hash.to_string(),
            masks: has_schema
                .then(|| completion.mask_hashes().iter().map(Hash::to_string).collect()),
        };
        record.input_hash = record.hash_input(provenance);
        Ok(record)
    }

    pub(crate) fn added_fields(&self) -> [AddedField; 6] {
        [
            AddedField::optional("request", &self.request),
            AddedField::optional("activations", &self.activations),
            AddedField::optional("stop_strings", &self.settings.stop_strings),
            AddedField::optional("adjustments", &self.settings.adjustments),
            AddedField::optional("json_schema", &self.settings.json_schema),
            AddedField::optional("masks", &self.masks),
        ]
    }

    pub(crate) fn activations(&self) -> Activations {
        self.activations.unwrap_or_default()
    }

    /// This hash binds even the settings that do not change the output, such as the seed of a greedy run.
    fn hash_input(&self, provenance: &Provenance) -> String {
        let mut hasher = Hasher::default();
        write_optional_text(&mut hasher, self.prompt.as_deref());
        hasher.list(self.prompt_tokens.iter().map(|&id| id.into()));
        self.settings.write_to(&mut hasher);
        provenance.write_to(&mut hasher);
        if let Some(request) = &self.request {
            // An optional part starts with its name, so that it cannot be taken for another.
            hasher.text("request");
            request.write_to(&mut hasher);
        }
        if let Some(activations) = self.activations {
            hasher.text("activations").text(activations.name());
        }
        if let Some(strings) = &self.settings.stop_strings {
            hasher.text("stop_strings").number(strings.len() as u64);
            for string in strings {
                hasher.text(string);
            }
        }
        if let Some(set) = &self.settings.adjustments {
            hasher.text("adjustments");
            for value in
                [set.repetition_penalty, set.frequency_penalty, set.presence_penalty, set.min_p]
            {
                hasher.number(value.to_bits().into());
            }
            hasher.number(set.logit_bias.len() as u64);
            for &(id, bias) in &set.logit_bias {
                hasher.number(id.into()).number(bias.to_bits().into());
            }
        }
        if let Some(schema) = &self.settings.json_schema {
            hasher.text("json_schema").text(schema);
        }
        if let Some(masks) = &self.masks {
            hasher.text("masks").number(masks.len() as u64);
            for mask in masks {
                hasher.text(mask);
            }
        }
        hasher.finish().to_string()
    }

    /// The context that a replay needs. The last generated token is never an input.
    pub(crate) fn context(&self) -> usize {
        let inputs = self.prompt_tokens.len() + self.tokens.len().saturating_sub(1);
        inputs.min(self.settings.context).max(1)
    }

    /// The checks that need no model.
    pub(crate) fn check_alone(&self, provenance: &Provenance) -> Check {
        if self.hash_input(provenance) != self.input_hash {
            let detail = "the prompt, a setting or a name is not what the receipt was made with";
            return Err(Cause::Input.halt(detail));
        }
        if self.prompt_tokens.len() > self.settings.context {
            return Err(Cause::Input.halt("its prompt is longer than its context"));
        }
        if self.tokens.is_empty() {
            return Err(Cause::Output.halt("it has no tokens, so it shows nothing of the model"));
        }
        let tokens = self.tokens.len();
        let steps = self.steps.len();
        if tokens != steps {
            let detail = format!("it lists {tokens} tokens and {steps} steps");
            return Err(Cause::Output.halt_at(tokens.min(steps) + 1, detail));
        }
        if self.masks.as_ref().map(Vec::len) != self.settings.json_schema.as_ref().map(|_| steps) {
            return Err(Cause::Output
                .halt("it must have a mask for each step under a schema, and none otherwise"));
        }
        Ok(())
    }
}

fn write_optional_text(hasher: &mut Hasher, text: Option<&str>) {
    hasher.number(text.is_some().into());
    hasher.text(text.unwrap_or_default());
}

/// The stored name of an ending. A replay cannot show why a generation was broken off, so those share one name.
fn stop_name(stop: Option<Stop>) -> &'static str {
    match stop {
        None | Some(Stop::Cancelled | Stop::Failed) => "unfinished",
        Some(stop) => stop.name(),
    }
}
