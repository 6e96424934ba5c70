//! A whole training run: the loop, and the files that let it stop at any moment and go on.
//!
//! Opening a run does the cheap work first, so a bad request is refused before a model is loaded or a file is changed.
//! It locks the output folder, checks every path, reads the checkpoint's header and resolves the settings. Only then
//! does it open the device and load the model and the data.
//!
//! | Module | Job |
//! |---|---|
//! | `options`, `hyperparameters` | What the caller asks for, on top of a checkpoint's settings |
//! | `paths` | Checking the files that a run reads and writes |
//! | `load` | The trainer and the data of a new or a resumed run |
//! | `schedule`, `kept` | The steps after which a checkpoint is written, and keeping each one |
//! | `overwrite` | Keeping a run that is being replaced apart from the new one |
//! | `stats_log`, `log_contents` | The statistics log, and what an existing log holds |
//! | `validation` | The loss on held-out data |
//! | `summary` | The result, with its speed and energy |

mod hyperparameters;
mod kept;
mod load;
mod log_contents;
mod options;
mod overwrite;
mod paths;
mod schedule;
mod stats_log;
mod summary;
mod validation;

use std::path::PathBuf;
use std::time::Instant;

use isobit_core::{DType, ErrorKind, Hash, Result};
use isobit_energy::{MeanEnergy, median};
use isobit_formats::{FolderLock, Transaction};
use isobit_lm::SaveOptions;
use isobit_runtime::{Detail, Device, Recording};

use self::hyperparameters::DataOrder;
use self::kept::KeptCheckpoints;
use self::load::Loaded;
pub use self::options::{RunMessage, RunOptions};
pub(crate) use self::overwrite::expect_no_overwrite_pending;
use self::schedule::CheckpointSchedule;
use self::stats_log::{ReplaceLog, StatsLog};
pub use self::summary::RunSummary;
pub use self::validation::ValidationLoss;
use self::validation::{VALIDATION_NOTE, Validation, ValidationHistory};
use crate::data::Batcher;
use crate::workers::Peers;
use crate::{Dataset, StepReport, Trainer};

/// The checkpoint's note that holds the hash of the tokenised data.
const DATA_NOTE: &str = "data";
/// The checkpoint's note that holds the [`DataOrder`].
const ORDER_NOTE: &str = "order";
/// The checkpoint's note that holds the finished model's type, if that is not f32.
const SAVE_DTYPE_NOTE: &str = "isobit.save_dtype";

/// Fine-tunes a model on a data file, and keeps checkpoints and the tuned model in a folder. This is what
/// `isobit train` runs, so either can resume the other's folder.
///
/// A run prints nothing and handles no signals. On Unix it locks its folder until it is dropped. Dropping it is like
/// killing the command: the last checkpoint stays, and later steps are lost. To stop early and lose nothing, call
/// [`Self::save_checkpoint`] first.
pub struct Run {
    options: RunOptions,
    trainer: Trainer,
    data: Dataset,
    data_hash: Hash,
    order: DataOrder,
    last_step: usize,
    save_dtype: DType,
    validation: Option<Validation>,
    validation_history: ValidationHistory,
    batcher: Batcher,
    schedule: CheckpointSchedule,
    kept: Option<KeptCheckpoints>,
    log: Option<StatsLog>,
    /// The step of the latest checkpoint, which may be the one that was resumed.
    saved_step: Option<usize>,
    /// The trainer's hash, if this `Run` has written a checkpoint since its last step.
    saved_hash: Option<Hash>,
    keeps_earlier_run: bool,
    has_noted_zero_rate: bool,
    step_seconds: Vec<f64>,
    /// Lasts from the first step to the last, and then becomes `energy`.
    recording: Option<Recording>,
    energy: Option<MeanEnergy>,
    /// Declared last, so that the folder stays locked until the log is closed.
    _lock: Option<FolderLock>,
}

impl Run {
    /// Opens a run, takes all its steps, and saves the model.
    pub fn train(options: &RunOptions, device: &Device) -> Result<RunSummary> {
        Self::open(options, device)?.finish()
    }

    /// Locks the output folder, checks the options, and loads the model and the data. No step is taken yet.
    ///
    /// A folder or a log that another run is using gives [`Reason::InUse`](isobit_core::Reason::InUse).
    pub fn open(options: &RunOptions, device: &Device) -> Result<Self> {
        Self::open_with(options, || Ok(device.clone()))
    }

    /// Like [`Self::open`], but opens the device only once the folder is locked and the paths and settings are checked.
    pub fn open_with(
        options: &RunOptions,
        open_device: impl FnOnce() -> Result<Device>,
    ) -> Result<Self> {
        let loaded = Loaded::new(options, open_device);
        let loaded = match &options.workers {
            Some(workers) => {
                let (peers, mut loaded) = Peers::meet(workers, loaded)?;
                let facts = loaded.facts(options);
                loaded.trainer.join_peers(peers, facts)?;
                loaded
            }
            None => loaded?,
        };
        loaded.announce(options)?;
        // On an error these are dropped from last to first, so the marker goes while the folder is still locked.
        let Loaded { lock, marker, trainer, data, order, last_step, validation, checkpoint } =
            loaded;
        // Every worker must know this, or a signal to another than the first would replace the earlier run.
        let keeps_earlier_run = match &trainer.peers {
            Some(peers) => peers.is_any("opening the folder", marker.is_some())?,
            None => marker.is_some(),
        };
        let saved_dtype =
            checkpoint.as_ref().and_then(|saved| saved.note(SAVE_DTYPE_NOTE)?.parse().ok());
        let save_dtype = options.save_dtype.or(saved_dtype).unwrap_or(DType::F32);
        let schedule = CheckpointSchedule::new(options.checkpoint_every, &trainer)?;
        let validation_history =
            ValidationHistory::resume(options, checkpoint.as_ref(), validation.as_ref());

        let mut kept = None;
        let mut log = None;
        if options.is_first_worker() {
            kept = KeptCheckpoints::open(options, &trainer, checkpoint.as_ref())?;
            log = open_log(options, trainer.losses(), keeps_earlier_run)?;
            match marker {
                Some(marker) => marker.keep(),
                // The run goes on with the folder's checkpoint, if there is one, which calls off any earlier overwrite.
                None => isobit_formats::remove(&overwrite::marker_path(&options.output))?,
            }
        }
        Ok(Self {
            options: options.clone(),
            batcher: Batcher::new(trainer.options().batch),
            trainer,
            data_hash: data.hash(),
            data,
            order,
            last_step,
            save_dtype,
            validation,
            validation_history,
            schedule,
            kept,
            log,
            saved_step: checkpoint.map(|checkpoint| checkpoint.losses().len()),
            saved_hash: None,
            keeps_earlier_run,
            has_noted_zero_rate: false,
            step_seconds: Vec::new(),
            recording: None,
            energy: None,
            _lock: lock,
        })
    }

    /// Takes the next step, logs it, and writes a checkpoint if one is due. Gives `None` once all steps are taken.
    ///
    /// A loss, a gradient or a weight that is not finite is an [`ErrorKind::Diverged`] error. After any error the last
    /// checkpoint stays, so drop the run and resume from there.
    pub fn step(&mut self) -> Result<Option<StepReport>> {
        if self.steps_taken() >= self.last_step {
            return Ok(None);
        }
        let result = self.timed_step();
        let report = self.keep_log_if_diverged(result)?;
        if report.rate == 0.0 && !self.has_noted_zero_rate {
            self.has_noted_zero_rate = true;
            self.options.send(RunMessage::Note(format!(
                "the learning rate is 0 from step {}, so the weights no longer change",
                report.step
            )));
        }
        // The last validation and checkpoint are not metered, and that checkpoint is left to `finish`.
        let is_last = report.step == self.last_step;
        if is_last {
            self.end_recording();
        }
        let is_due =
            |validation: &&Validation| is_last || report.step.is_multiple_of(validation.interval);
        let validation_loss = self
            .validation
            .as_ref()
            .filter(is_due)
            .map(|validation| validation.loss(&self.trainer))
            .transpose()?;
        if let Some(loss) = validation_loss {
            self.validation_history.losses.push(ValidationLoss { step: report.step, loss });
        }
        if let Some(log) = &mut self.log {
            log.append(&report, validation_loss)?;
        }
        if !is_last && self.schedule.is_due(report.step, self.saved_step.unwrap_or(0)) {
            self.save_checkpoint()?;
        }
        Ok(Some(report))
    }

    /// Writes a checkpoint of the steps so far, unless this run has just written it. Gives the trainer's hash.
    ///
    /// The run can then go on, or be dropped and [resumed](RunOptions::resume) later.
    pub fn save_checkpoint(&mut self) -> Result<Hash> {
        if let Some(hash) = self.saved_hash {
            return Ok(hash);
        }
        self.trainer.check_workers()?;
        let mut result = if self.options.is_first_worker() {
            self.commit_checkpoint()
        } else {
            self.trainer.hash()
        };
        // A launcher stops every worker once one ends, so none may end before the checkpoint is written.
        if let Some(peers) = &self.trainer.peers {
            result = peers.share_outcome("saving a checkpoint", result);
        }
        let hash = self.keep_log_if_diverged(result)?;
        self.saved_step = Some(self.steps_taken());
        self.saved_hash = Some(hash);
        self.keeps_earlier_run = false;
        Ok(hash)
    }

    /// Takes any steps that are left, and then writes the last checkpoint and the model.
    pub fn finish(&mut self) -> Result<RunSummary> {
        while self.step()?.is_some() {}
        let hash = self.save_checkpoint()?;
        if self.options.is_first_worker() {
            let options = SaveOptions::new()
                .dtype(self.save_dtype())
                .naming_base(self.trainer.base_model_files());
            self.trainer.model().save_with(&self.options.output, &options)?;
        }
        Ok(RunSummary {
            bounded_kernels: self.trainer.planned_bounded_kernels(),
            energy: self.energy.clone(),
            hash,
            losses: self.trainer.losses().to_vec(),
            seconds_per_step: median(&mut self.step_seconds),
            validation: self.validation_losses().into(),
            workers: self.options.workers.as_ref().map(|workers| workers.count()),
        })
    }

    /// Whether this worker or any other `wants` to stop, so that all stop after the same step. Every worker must call it.
    pub fn agree_to_stop(&self, wants: bool) -> Result<bool> {
        match &self.trainer.peers {
            Some(peers) => peers.is_any("asking whether to stop", wants),
            None => Ok(wants),
        }
    }

    /// The step that the run ends after.
    pub fn last_step(&self) -> usize {
        self.last_step
    }

    /// The losses on held-out data so far, including those before a resumed checkpoint.
    pub fn validation_losses(&self) -> &[ValidationLoss] {
        &self.validation_history.losses
    }

    /// The type of the finished model's weights.
    pub fn save_dtype(&self) -> DType {
        self.save_dtype
    }

    /// The trainer, with the model and the losses so far. A receipt is made from this and the [data](Self::data).
    pub fn trainer(&self) -> &Trainer {
        &self.trainer
    }

    /// The data, with the order in which the run takes it.
    pub fn data(&self) -> &Dataset {
        &self.data
    }

    /// The number of steps so far, including those before a resumed checkpoint.
    pub fn steps_taken(&self) -> usize {
        self.trainer.losses().len()
    }

    /// The step of the run's latest checkpoint, which may be the one that it resumed.
    pub fn saved_step(&self) -> Option<usize> {
        self.saved_step
    }

    /// The file that the run writes its checkpoints to.
    pub fn checkpoint_path(&self) -> PathBuf {
        self.options.checkpoint_path()
    }

    /// Whether the folder still holds the checkpoint of a run that is being [overwritten](RunOptions::overwrite). This
    /// run's first checkpoint replaces it.
    pub fn keeps_earlier_run(&self) -> bool {
        self.keeps_earlier_run
    }

    fn timed_step(&mut self) -> Result<StepReport> {
        if self.options.energy && self.recording.is_none() {
            self.recording = Some(self.trainer.model().device().record(Detail::Totals)?);
        }
        let index = self.steps_taken();
        let batch = self.batcher.batch(&self.data, index as u128);
        let start = Instant::now();
        let report = self.trainer.step(&batch)?;
        self.step_seconds.push(start.elapsed().as_secs_f64());
        self.saved_hash = None;
        Ok(report)
    }

    fn end_recording(&mut self) {
        if let Some(recording) = self.recording.take() {
            self.energy =
                MeanEnergy::new(recording.finish().energy, self.step_seconds.len(), "step");
        }
    }

    /// Writes the checkpoint together with the files that must agree with it. Only `SIGKILL` can come between them.
    fn commit_checkpoint(&mut self) -> Result<Hash> {
        let data_hash = self.data_hash.to_string();
        let order = self.order.to_string();
        let validation = self.validation_history.to_note();
        let mut notes = vec![(DATA_NOTE, data_hash.as_str()), (ORDER_NOTE, order.as_str())];
        notes.extend(
            (self.save_dtype != DType::F32).then(|| (SAVE_DTYPE_NOTE, self.save_dtype.name())),
        );
        notes.extend(validation.as_deref().map(|note| (VALIDATION_NOTE, note)));

        let mut transaction = Transaction::default();
        let hash = self.trainer.stage_checkpoint(
            &mut transaction,
            &self.checkpoint_path(),
            &notes,
            self.kept.is_some(),
        )?;
        if let Some(log) = &self.log {
            log.stage_with_checkpoint(&mut transaction)?;
        }
        transaction.remove(&overwrite::marker_path(&self.options.output));
        if let Some(kept) = &self.kept {
            kept.stage(&mut transaction, &self.checkpoint_path(), self.steps_taken())?;
        }
        transaction.commit()?;
        if let Some(log) = &mut self.log {
            log.mark_saved();
        }
        if let Some(kept) = &mut self.kept {
            kept.finish_saving()?;
        }
        Ok(hash)
    }

    /// The log of a run that diverged shows why, so the next run must not replace it unasked.
    fn keep_log_if_diverged<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error) = &result
            && error.kind() == ErrorKind::Diverged
            && let Some(log) = &self.log
        {
            log.keep();
        }
        result
    }
}

fn open_log(
    options: &RunOptions,
    losses: &[f32],
    keeps_earlier_run: bool,
) -> Result<Option<StatsLog>> {
    let Some(path) = &options.stats else { return Ok(None) };
    let replace = if keeps_earlier_run {
        ReplaceLog::AtCheckpoint
    } else if options.overwrite {
        ReplaceLog::Now
    } else {
        ReplaceLog::Never
    };
    let log = StatsLog::open(path, losses, replace)?;
    if let Some(note) = log.note() {
        options.send(RunMessage::Note(note));
    }
    Ok(Some(log))
}

impl std::fmt::Debug for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let folder = self.options.output.display();
        write!(f, "Run({folder} after {} of {} steps)", self.steps_taken(), self.last_step)
    }
}
