//! A training run's part of a receipt.
//!
//! It is replayed by training again from the first step. Each step must give the recorded loss and hash, and the last
//! must leave the recorded weights and optimiser state.

use std::path::Path;

use isobit_core::{Error, ErrorKind, Hasher, Result, ensure};
use isobit_lm::Model;
use isobit_ops::optim::Optimizer;
use isobit_train::{Dataset, TrainOptions, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Verdict, parse_seed};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TrainingRecord {
    /// The path that the data was read from.
    data: String,
    data_hash: String,
    settings: TrainingSettings,
    input_hash: String,
    losses: Vec<f32>,
    /// The [hash of each step](Trainer::step_hashes).
    steps: Vec<String>,
    /// The hash of the final weights and optimiser state.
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
        })
    }

    /// Gives the trainer's options, and the seed of the data's order.
    fn parse(&self) -> Result<(TrainOptions, Option<u64>)> {
        let optimizer = Optimizer::from_json(&self.optimizer.to_string())
            .map_err(|error| error.about("`optimizer`"))?;
        let options =
            TrainOptions::new().batch(self.batch).tokens(self.tokens).optimizer(optimizer);
        options.check()?;
        let seed = self.seed.as_deref().map(parse_seed).transpose()?;
        Ok((options, seed))
    }
}

impl TrainingRecord {
    pub(crate) fn of(trainer: &Trainer, data: &Dataset) -> Result<Self> {
        let settings = TrainingSettings::of(trainer.options(), data)?;
        let mut record = Self {
            data: data.path().into(),
            data_hash: data.hash().to_string(),
            settings,
            input_hash: String::new(),
            losses: trainer.losses().to_vec(),
            steps: trainer.step_hashes().to_vec(),
            hash: trainer.hash()?.to_string(),
        };
        record.input_hash = record.hash_input(trainer.options().get_optimizer());
        Ok(record)
    }

    /// `optimizer` is the parsed form of the settings' own, so the hash does not depend on how its JSON is written.
    fn hash_input(&self, optimizer: &Optimizer) -> String {
        let mut hasher = Hasher::default();
        hasher.text(&self.data_hash);
        hasher.number(self.settings.batch as u64);
        hasher.number(self.settings.tokens as u64);
        hasher.text(self.settings.seed.as_deref().unwrap_or_default());
        optimizer.write_to(&mut hasher);
        hasher.finish().to_string()
    }

    pub(crate) fn data_path(&self) -> &str {
        &self.data
    }

    /// The context that a replay needs.
    pub(crate) fn context(&self) -> usize {
        self.settings.tokens.max(1)
    }

    pub(crate) fn replay(&self, model: &Model, data_path: Option<&Path>) -> Result<Verdict> {
        let data_path = match data_path {
            Some(path) => path,
            None => self.recorded_data_file()?,
        };
        let (options, seed) = match self.settings.parse() {
            Ok(parsed) => parsed,
            Err(error) => return Ok(Verdict::input_differs(None, error)),
        };
        let replayed = self.replay_on_file(model, data_path, &options, seed);
        // A changed setting explains every other difference, and any failure to replay.
        if self.hash_input(options.get_optimizer()) != self.input_hash {
            let step = replayed.ok().and_then(|verdict| verdict.step());
            let detail = "a setting or the data's hash is not what the receipt was made with";
            return Ok(Verdict::input_differs(step, detail));
        }
        replayed
    }

    /// A path that the receipt chose could be a device that never ends, so it must be a regular file.
    fn recorded_data_file(&self) -> Result<&Path> {
        let path = Path::new(&self.data);
        if !path.is_file() {
            return Err(Error::not_found(
                path,
                "there is no such file; --data says where the run's data is",
            ));
        }
        Ok(path)
    }

    /// Data that differs is replayed too, to find the first step that it changes.
    fn replay_on_file(
        &self,
        model: &Model,
        path: &Path,
        options: &TrainOptions,
        seed: Option<u64>,
    ) -> Result<Verdict> {
        let mut data = Dataset::read_again(path, model, options.get_tokens())?;
        if let Some(seed) = seed {
            data = data.shuffled(seed);
        }
        let verdict = self.replay_steps(model, options, &data)?;
        if data.hash().to_string() != self.data_hash {
            let detail = data.explain_mismatch("that the receipt was made with");
            return Ok(Verdict::input_differs(verdict.step(), detail));
        }
        Ok(verdict)
    }

    fn replay_steps(
        &self,
        model: &Model,
        options: &TrainOptions,
        data: &Dataset,
    ) -> Result<Verdict> {
        let mut trainer = Trainer::new(model, options)?;
        // If one list is shorter than the other, the first step that it lacks differs.
        let steps = self.steps.len().max(self.losses.len());
        for (index, batch) in data.batches(options.get_batch(), 0).take(steps).enumerate() {
            let differs = |detail: String| Verdict::output_differs(Some(index + 1), detail);
            let report = match trainer.step(&batch) {
                Ok(report) => report,
                Err(error) if error.kind() == ErrorKind::Diverged => {
                    return Ok(differs(error.to_string()));
                }
                Err(error) => return Err(error),
            };
            if self.losses.get(index) != Some(&report.loss) {
                return Ok(differs(format!("its loss is {}", report.loss)));
            }
            if self.steps.get(index) != trainer.step_hashes().last() {
                return Ok(differs("its hash differs".into()));
            }
        }

        let hash = trainer.hash()?;
        let bounded_kernels = trainer.bounded_kernels();
        ensure!(
            bounded_kernels.is_empty(),
            "verifying needs exact kernels, but these ran: {}",
            bounded_kernels.join(", ")
        );
        if hash.to_string() != self.hash {
            let detail = format!("the weights and the optimiser's state end with hash {hash}");
            return Ok(Verdict::output_differs(None, detail));
        }
        Ok(Verdict::Holds { steps, finished: true })
    }
}
