//! A training run's receipt. It is replayed by training again.

use std::path::Path;

use isobit_core::{Error, ErrorKind, Hasher, Result};
use isobit_lm::Model;
use isobit_ops::optim::Optimizer;
use isobit_train::{Dataset, TrainOptions, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Verdict;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TrainingRecord {
    data: String,
    data_hash: String,
    settings: Settings,
    input_hash: String,
    losses: Vec<f32>,
    steps: Vec<String>,
    hash: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    batch: usize,
    tokens: usize,
    /// As text, and absent if the data was not shuffled.
    seed: Option<String>,
    optimizer: Value,
}

impl TrainingRecord {
    pub(crate) fn of(trainer: &Trainer, data: &Dataset) -> Result<Self> {
        let options = &trainer.options;
        if options.loss.is_some() {
            return Err(Error::unsupported("a receipt cannot record a custom loss"));
        }
        let optimizer = serde_json::from_str(&options.get_optimizer().to_json()?)
            .map_err(|error| Error::invalid(error.to_string()))?;
        let seed = data.seed.map(|seed| seed.to_string());
        let record = Self {
            data: data.path.clone(),
            data_hash: data.hash().to_string(),
            settings: Settings {
                batch: options.get_batch(),
                tokens: options.get_tokens(),
                seed,
                optimizer,
            },
            input_hash: String::new(),
            losses: trainer.losses().to_vec(),
            steps: trainer.history.steps.clone(),
            hash: trainer.hash()?.to_string(),
        };
        Ok(Self { input_hash: record.hash_input(options.get_optimizer()), ..record })
    }

    fn hash_input(&self, optimizer: &Optimizer) -> String {
        let (s, mut hasher) = (&self.settings, Hasher::default());
        hasher.text(&self.data_hash).number(s.batch as u64).number(s.tokens as u64);
        optimizer.write_to(hasher.text(s.seed.as_deref().unwrap_or_default()));
        hasher.finish().to_string()
    }

    pub(crate) fn data(&self) -> &str {
        &self.data
    }

    pub(crate) fn context(&self) -> usize {
        self.settings.tokens.max(1)
    }

    fn options(&self) -> Result<(TrainOptions, Option<u64>)> {
        let s = &self.settings;
        let options = TrainOptions::new().batch(s.batch).tokens(s.tokens).optimizer(
            Optimizer::from_json(&s.optimizer.to_string())
                .map_err(|error| error.about("`optimizer`"))?,
        );
        let parse = |seed: &String| {
            seed.parse().map_err(|_| Error::invalid(format!("`{seed}` is not a seed")))
        };
        options.check()?;
        Ok((options, s.seed.as_ref().map(parse).transpose()?))
    }

    pub(crate) fn replay(&self, model: &Model, path: Option<&Path>) -> Result<Verdict> {
        // A path that the receipt chose could be a device that never ends.
        let named = Some(Path::new(&self.data)).filter(|path| path.is_file());
        let missing =
            || Error::io(self.data.as_ref(), "there is no such file; say where the run's data is");
        let path = path.or(named).ok_or_else(missing)?;
        let (options, seed) = match self.options() {
            Ok(found) => found,
            Err(error) => return Ok(Verdict::input(None, error)),
        };
        let replayed = Dataset::read_again(path, model, options.get_tokens()).and_then(|data| {
            let data = seed.into_iter().fold(data, Dataset::shuffled);
            Ok((self.replay_steps(model, &options, &data)?, data))
        });
        if self.hash_input(options.get_optimizer()) != self.input_hash {
            let step = replayed.ok().and_then(|(verdict, _)| verdict.step());
            return Ok(Verdict::input(
                step,
                "a setting or the data's hash is not what the receipt was made with",
            ));
        }
        let (verdict, data) = replayed?;
        if data.hash().to_string() != self.data_hash {
            return Ok(Verdict::input(
                verdict.step(),
                data.mismatch("that the receipt was made with"),
            ));
        }
        Ok(verdict)
    }

    fn replay_steps(
        &self,
        model: &Model,
        options: &TrainOptions,
        data: &Dataset,
    ) -> Result<Verdict> {
        let (mut trainer, steps) =
            (Trainer::new(model, options)?, self.steps.len().max(self.losses.len()));
        for (index, batch) in data.batches(options.get_batch(), 0).take(steps).enumerate() {
            let detail = match trainer.step(&batch) {
                Err(error) if error.kind() == ErrorKind::Diverged => error.to_string(),
                Err(error) => return Err(error),
                Ok(report) if self.losses.get(index) != Some(&report.loss) => {
                    format!("its loss is {}", report.loss)
                }
                Ok(_) if self.steps.get(index) != trainer.history.steps.last() => {
                    "its hash differs".into()
                }
                Ok(_) => continue,
            };
            return Ok(Verdict::output(Some(index + 1), detail));
        }
        let (hash, bounded) = (trainer.hash()?, &trainer.history.bounded_kernels);
        isobit_core::ensure!(
            bounded.is_empty(),
            "verifying needs exact kernels, but these ran: {bounded:?}"
        );
        if hash.to_string() != self.hash {
            return Ok(Verdict::output(
                None,
                format!("the weights and the optimiser's state end with hash {hash}"),
            ));
        }
        Ok(Verdict::Holds { steps, finished: true })
    }
}
