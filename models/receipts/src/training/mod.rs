//! A training run's part of a receipt.
//!
//! | Module | Job |
//! |---|---|
//! | `stretch` | Which steps to replay, and the checkpoint that they start from |
//! | `replay` | Finding the data, and training again |
//! | `result` | Comparing a delivered model's files with the run's |
//! | `describe` | What the verdict says of a run that holds |

mod describe;
mod replay;
mod result;
mod stretch;

use std::collections::BTreeMap;

use isobit_core::{DType, Error, Hasher, Result};
use isobit_formats::folder::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, DOCUMENTS, WEIGHTS};
use isobit_lm::{Lora, SaveOptions};
use isobit_ops::optim::Optimizer;
use isobit_train::{Dataset, TrainOptions, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::replay::TrainingReplay;
use crate::provenance::Provenance;
use crate::receipt::AddedField;
use crate::verdict::Check;
use crate::{Cause, parse_seed};

/// The hash of each file of a model, by name.
type FileHashes = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TrainingRecord {
    /// The path that the data was read from.
    data: String,
    /// The hash of that file's bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data_file_hash: Option<String>,
    /// The hash of its tokens and masks.
    data_hash: String,
    settings: TrainingSettings,
    input_hash: String,
    losses: Vec<f32>,
    /// The [hash of each step](Trainer::step_hashes).
    steps: Vec<String>,
    /// In ascending order of steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checkpoints: Option<Vec<CheckpointRecord>>,
    /// The hash of the final weights and optimiser state.
    hash: String,
    /// The files of the finished model. A run that began in the first release has none, since a replay might save
    /// another config or tokenizer than that release kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    result: Option<FileHashes>,
    /// The type of the finished model's weights, if it is not f32.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    result_dtype: Option<ResultDtype>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ResultDtype {
    Bf16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct CheckpointRecord {
    step: usize,
    /// The hash of the weights and optimiser state after that step.
    hash: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TrainingSettings {
    batch: usize,
    tokens: usize,
    /// `None` if the data was not shuffled.
    seed: Option<String>,
    optimizer: Value,
    /// Present if the run made a new adapter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lora: Option<Lora>,
}

impl TrainingSettings {
    fn of(options: &TrainOptions, data: &Dataset) -> Result<Self> {
        if options.has_custom_loss() {
            return Err(Error::unsupported("a receipt cannot record a custom loss"));
        }
        let optimizer = serde_json::from_str(&options.get_optimizer().to_json()?)
            .map_err(|error| Error::invalid(error.to_string()).with_source(error))?;
        Ok(Self {
            batch: options.get_batch(),
            tokens: options.get_tokens(),
            seed: data.seed().map(|seed| seed.to_string()),
            optimizer,
            lora: options.get_lora().cloned(),
        })
    }

    /// Gives the trainer's options, and the seed of the data's order.
    fn parse(&self) -> Result<(TrainOptions, Option<u64>)> {
        let optimizer = Optimizer::from_json(&self.optimizer.to_string())
            .map_err(|error| error.about("`optimizer`"))?;
        let mut options =
            TrainOptions::new().batch(self.batch).tokens(self.tokens).optimizer(optimizer);
        if let Some(lora) = &self.lora {
            options = options.lora(lora.clone());
        }
        options.check()?;
        let seed = self.seed.as_deref().map(parse_seed).transpose()?;
        Ok((options, seed))
    }
}

impl TrainingRecord {
    pub(crate) fn of(
        trainer: &Trainer,
        data: &Dataset,
        save_dtype: DType,
        provenance: &Provenance,
    ) -> Result<Self> {
        let settings = TrainingSettings::of(trainer.options(), data)?;
        let trail = trainer.audit_trail();
        let checkpoints =
            trail.checkpoints.into_iter().map(|(step, hash)| CheckpointRecord { step, hash });
        let result = if trail.began_in_first_release {
            None
        } else {
            let options =
                SaveOptions::new().dtype(save_dtype).naming_base(trainer.base_model_files());
            Some(trainer.model().saved_file_hashes(&options)?)
        };
        let mut record = Self {
            data: data.path().into(),
            data_file_hash: Some(data.file_hash().to_string()),
            data_hash: data.hash().to_string(),
            settings,
            input_hash: String::new(),
            losses: trainer.losses().to_vec(),
            steps: trainer.step_hashes().to_vec(),
            checkpoints: Some(checkpoints.collect()),
            hash: trainer.hash()?.to_string(),
            result,
            result_dtype: (save_dtype == DType::BF16).then_some(ResultDtype::Bf16),
        };
        record.input_hash = record.hash_input(trainer.options().get_optimizer(), provenance);
        Ok(record)
    }

    pub(crate) fn added_fields(&self) -> [AddedField; 5] {
        [
            AddedField::required("data_file_hash", &self.data_file_hash),
            AddedField::required("checkpoints", &self.checkpoints),
            AddedField::optional("result", &self.result),
            AddedField::optional("result_dtype", &self.result_dtype),
            AddedField::optional("lora", &self.settings.lora),
        ]
    }

    fn save_dtype(&self) -> DType {
        if self.result_dtype.is_some() { DType::BF16 } else { DType::F32 }
    }

    /// `optimizer` is the parsed form of the settings' own, so the hash does not depend on how its JSON is written.
    fn hash_input(&self, optimizer: &Optimizer, provenance: &Provenance) -> String {
        let mut hasher = Hasher::default();
        hasher.text(&self.data_hash);
        hasher.number(self.settings.batch as u64);
        hasher.number(self.settings.tokens as u64);
        hasher.text(self.settings.seed.as_deref().unwrap_or_default());
        optimizer.write_to(&mut hasher);
        provenance.write_to(&mut hasher);
        if let Some(file_hash) = &self.data_file_hash {
            hasher.text(&self.data).text(file_hash);
        }
        if let Some(lora) = &self.settings.lora {
            lora.write_to(hasher.text("lora"));
        }
        if self.result_dtype.is_some() {
            hasher.text(self.save_dtype().name());
        }
        hasher.finish().to_string()
    }

    pub(crate) fn data_path(&self) -> &str {
        &self.data
    }

    /// The context that a replay needs.
    pub(crate) fn context(&self) -> usize {
        self.settings.tokens.max(1)
    }

    pub(crate) fn may_be_from_first_release(&self) -> bool {
        self.result.is_none()
    }

    fn checkpoints(&self) -> &[CheckpointRecord] {
        self.checkpoints.as_deref().unwrap_or_default()
    }

    /// The hash of the weights and optimiser state after a step, if the receipt has it.
    fn state_hash(&self, step: usize) -> Option<&str> {
        if step == self.steps.len() {
            return Some(&self.hash);
        }
        let checkpoints = self.checkpoints();
        let index = checkpoints.binary_search_by_key(&step, |checkpoint| checkpoint.step).ok()?;
        Some(&checkpoints[index].hash)
    }

    /// The checks that need no other file. Gives the trainer's options, and the seed of the data's order.
    pub(crate) fn check_alone(
        &self,
        provenance: &Provenance,
    ) -> Check<(TrainOptions, Option<u64>)> {
        let (options, seed) = self.settings.parse().map_err(|error| Cause::Input.halt(error))?;
        if self.hash_input(options.get_optimizer(), provenance) != self.input_hash {
            let detail =
                "a setting, a name or the data's hash is not what the receipt was made with";
            return Err(Cause::Input.halt(detail));
        }
        let steps = self.steps.len();
        if self.losses.len() != steps {
            let detail = format!("it lists {} losses and {steps} steps", self.losses.len());
            return Err(Cause::Output.halt_at(steps.min(self.losses.len()) + 1, detail));
        }
        if steps == 0 {
            return Err(Cause::Output.halt("it has no steps, so it shows no training"));
        }
        let mut previous = 0;
        for CheckpointRecord { step, hash } in self.checkpoints() {
            if !(previous + 1..=steps).contains(step) {
                let detail = format!(
                    "its checkpoint at step {step} is out of order, or not in its {steps} steps"
                );
                return Err(Cause::Output.halt(detail));
            }
            if *step == steps && *hash != self.hash {
                return Err(Cause::Output.halt("its `hash` is not that of its last checkpoint"));
            }
            previous = *step;
        }
        // The replay would find such a name too, but only at its end.
        for name in self.result.iter().flat_map(BTreeMap::keys) {
            if !DOCUMENTS
                .iter()
                .chain(&[WEIGHTS, ADAPTER_CONFIG, ADAPTER_WEIGHTS])
                .any(|known| known == name)
            {
                return Err(
                    Cause::Output.halt(format!("its `result` lists {name:?}, which no run saves"))
                );
            }
        }
        Ok((options, seed))
    }
}
