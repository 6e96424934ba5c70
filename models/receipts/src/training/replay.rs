//! Training again. Each step must give the recorded loss and hash, and leave any state whose hash is recorded.

use std::path::{Path, PathBuf};

use isobit_core::{Error, ErrorKind};
use isobit_lm::{Model, SaveOptions};
use isobit_train::{Dataset, TrainOptions, Trainer};

use super::TrainingRecord;
use super::result::Delivery;
use super::stretch::Stretch;
use crate::paths::find_recorded;
use crate::provenance::Provenance;
use crate::scope::Scope;
use crate::verdict::{Check, expect_exact};
use crate::{Cause, VerifyOptions};

/// A replay that has passed every check that needs no model.
pub(crate) struct TrainingReplay<'a> {
    pub(super) record: &'a TrainingRecord,
    verify_options: &'a VerifyOptions,
    pub(super) train_options: TrainOptions,
    save_options: SaveOptions,
    seed: Option<u64>,
    data_path: PathBuf,
    pub(super) stretch: Stretch,
    pub(super) delivery: Option<Delivery<'a>>,
}

impl<'a> TrainingReplay<'a> {
    /// `receipt_folder` is where a relative path is tried second.
    pub(crate) fn prepare(
        record: &'a TrainingRecord,
        provenance: &Provenance,
        options: &'a VerifyOptions,
        receipt_folder: Option<&Path>,
    ) -> Check<Self> {
        let (train_options, seed) = record.check_alone(provenance)?;
        // A replay may have less memory than the run had.
        let train_options = train_options.recompute(options.recomputes);
        let stretch = Stretch::choose(record, &train_options, options)?;
        let data_path = match &options.data {
            Some(given) => given.clone(),
            None => find_data(&record.data, receipt_folder)?,
        };
        let mut replay = Self {
            record,
            verify_options: options,
            train_options,
            save_options: SaveOptions::new()
                .dtype(record.save_dtype())
                .naming_base(Some(&provenance.model.to_files())),
            seed,
            data_path,
            stretch,
            delivery: None,
        };

        // A pipe can be read only once, so its hash is compared when it is tokenised.
        if record.data_file_hash.is_some() && replay.data_path.is_file() {
            replay.compare_data_file(&Dataset::hash_file(&replay.data_path)?.to_string())?;
        }
        if let Some(folder) = &options.result {
            let delivery = Delivery::open(folder)?;
            if let Some(recorded) = &record.result {
                delivery.compare(recorded)?;
            }
            replay.delivery = Some(delivery);
        }
        Ok(replay)
    }

    /// Gives the trainer after the stretch's last step.
    pub(crate) fn run(&self, model: &Model, scope: &mut Scope) -> Check<Trainer> {
        let limit = model.config().max_positions;
        if self.record.settings.tokens > limit {
            let detail = format!("its sequences are longer than the model's {limit} tokens");
            return Err(Cause::Input.halt(detail));
        }
        let data = self.read_data(model)?;
        let mut trainer = Trainer::new(model, &self.train_options)?;
        expect_exact(&trainer.planned_bounded_kernels())?;
        self.stretch.enter(self.record, &mut trainer)?;
        self.replay_steps(&mut trainer, &data)?;
        let other_files =
            if self.reaches_end() { self.compare_result(&trainer)? } else { Vec::new() };
        self.describe(&data, &other_files, scope)?;
        Ok(trainer)
    }

    /// The number of steps that are replayed.
    pub(crate) fn steps(&self) -> usize {
        self.stretch.last - self.stretch.skipped
    }

    pub(crate) fn reaches_end(&self) -> bool {
        self.stretch.last == self.record.steps.len()
    }

    /// The found hash is not shown, since the receipt may have named any file of the auditor's.
    fn compare_data_file(&self, found: &str) -> Check {
        if self.record.data_file_hash.as_ref().is_some_and(|recorded| recorded != found) {
            let path = &self.data_path;
            let detail =
                format!("{path:?} is not, byte for byte, the data that the receipt was made with");
            return Err(Cause::Input.halt(detail));
        }
        Ok(())
    }

    fn read_data(&self, model: &Model) -> Check<Dataset> {
        let may_be_misread = self.record.may_be_from_first_release();
        let tokens = self.record.settings.tokens;
        let data = if may_be_misread {
            Dataset::read_again(&self.data_path, model, tokens)?
        } else {
            Dataset::read(&self.data_path, model, tokens)?
        };
        self.compare_data_file(&data.file_hash().to_string())?;
        if data.hash().to_string() != self.record.data_hash {
            let detail = if may_be_misread {
                data.explain_mismatch("that the receipt was made with")
            } else {
                format!("{:?} does not give the tokens that the receipt records", self.data_path)
            };
            return Err(Cause::Input.halt(detail));
        }
        Ok(match self.seed {
            Some(seed) => data.shuffled(seed),
            None => data,
        })
    }

    fn replay_steps(&self, trainer: &mut Trainer, data: &Dataset) -> Check {
        let Stretch { skipped, last, .. } = self.stretch;
        let batches = data.batches(self.record.settings.batch, skipped);
        for (step, batch) in (skipped + 1..=last).zip(batches) {
            let differs = |detail: String| Err(Cause::Output.halt_at(step, detail));
            let report = match trainer.step(&batch) {
                Ok(report) => report,
                Err(error) if error.kind() == ErrorKind::Diverged => {
                    return differs(error.to_string());
                }
                Err(error) => return Err(error.into()),
            };
            if self.record.losses[step - 1] != report.loss {
                return differs(format!("its loss is {}", report.loss));
            }
            if trainer.step_hashes().last() != Some(&self.record.steps[step - 1]) {
                return differs("its hash differs".into());
            }
            if let Some(recorded) = self.record.state_hash(step) {
                let hash = trainer.hash()?.to_string();
                if hash != recorded {
                    let detail = format!(
                        "after step {step}, the weights and the optimiser's state have hash {hash}"
                    );
                    return Err(Cause::Output.halt(detail));
                }
            }
            self.verify_options.report_step(step - skipped, self.steps());
        }
        Ok(())
    }

    /// Gives the names of any delivered files that were not checked.
    fn compare_result(&self, trainer: &Trainer) -> Check<Vec<String>> {
        if self.record.result.is_none() && self.delivery.is_none() {
            return Ok(Vec::new());
        }
        let saved = trainer.model().saved_file_hashes(&self.save_options)?;
        // These are checked even if no model was delivered, since an auditor may later compare one with them.
        if let Some(recorded) = &self.record.result {
            let mut names = saved.keys().chain(recorded.keys());
            if let Some(name) = names.find(|&name| saved.get(name) != recorded.get(name)) {
                let detail =
                    format!("its `result` does not have {name:?} as the run's model is saved");
                return Err(Cause::Output.halt(detail));
            }
        }
        match &self.delivery {
            Some(delivery) => delivery.compare(&saved),
            None => Ok(Vec::new()),
        }
    }
}

/// A path that the receipt chose could be a device or a pipe that never ends, so it must be a regular file. Those under
/// `/proc` pass for regular, but have no length.
fn find_data(recorded: &str, receipt_folder: Option<&Path>) -> isobit_core::Result<PathBuf> {
    const REMEDY: &str = "--data says where the run's data is";
    let path = find_recorded(Path::new(recorded), receipt_folder)
        .map_err(|error| error.with_remedy(REMEDY))?;
    let Ok(metadata) = path.metadata() else {
        return Err(Error::not_found(&path, "there is no such file").with_remedy(REMEDY));
    };
    if !metadata.is_file() || metadata.len() == 0 {
        return Err(Error::io(&path, "is empty, or not a regular file").with_remedy(REMEDY));
    }
    Ok(path)
}
