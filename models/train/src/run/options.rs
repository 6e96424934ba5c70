//! What a caller asks of a [`Run`](super::Run), and the messages that it gets back.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::{DType, Result, ensure};
use isobit_lm::{ModelOptions, SaveOptions};
use isobit_ops::optim::Clip;

use super::hyperparameters::{CosineEnd, DataOrder, Hyperparameters};
use crate::{Checkpoint, TrainOptions, Workers};

/// A sentence for the user from a [`Run`](super::Run). It prints as `isobit train` shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RunMessage {
    /// What the run is doing, such as the step that it resumes after.
    Status(String),
    /// Something that the user may not expect, such as records that were left out.
    Note(String),
}

impl fmt::Display for RunMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(text) => f.write_str(text),
            Self::Note(text) => write!(f, "note: {text}"),
        }
    }
}

/// What a [`Run`](super::Run) trains, and where it writes. Errors name these options by the flags of `isobit train`.
///
/// A hyperparameter that is not set has its default in a new run, and the checkpoint's value in a resumed one. Resuming
/// with a value that differs from the checkpoint's is an error.
#[derive(Clone)]
pub struct RunOptions {
    pub(super) data: PathBuf,
    pub(super) output: PathBuf,
    pub(super) length: Length,
    pub(super) model: Option<PathBuf>,
    default_model: Option<PathBuf>,
    pub(super) model_options: ModelOptions,
    /// A checkpoint, or a folder that holds one.
    pub(super) resume: Option<PathBuf>,
    pub(super) overwrite: bool,
    pub(super) hyperparameters: Hyperparameters,
    group: Option<usize>,
    recomputes: bool,
    pub(super) workers: Option<Arc<dyn Workers>>,
    pub(super) validation: Option<PathBuf>,
    pub(super) validate_every: Option<usize>,
    pub(super) save_dtype: Option<DType>,
    pub(super) checkpoint_every: Option<usize>,
    pub(super) keep_checkpoints: bool,
    pub(super) stats: Option<PathBuf>,
    pub(super) receipt: Option<ReservedReceipt>,
    pub(super) trace: Option<PathBuf>,
    pub(super) energy: bool,
    on_message: Option<Arc<OnMessage>>,
}

/// Where a run ends, counted from its start. It prints as the command's flag.
#[derive(Clone, Copy, Debug)]
pub(super) enum Length {
    Steps(usize),
    Epochs(f64),
}

impl Length {
    /// `None` if it depends on the data.
    pub(super) fn known_steps(self) -> Option<usize> {
        match self {
            Self::Steps(steps) => Some(steps),
            Self::Epochs(_) => None,
        }
    }
}

impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps(steps) => write!(f, "--steps {steps}"),
            Self::Epochs(epochs) => write!(f, "--epochs {epochs}"),
        }
    }
}

type OnMessage = dyn Fn(&RunMessage) + Send + Sync;

#[derive(Clone)]
pub(super) struct ReservedReceipt {
    pub(super) path: PathBuf,
    /// Receipts are defined above this crate, so the caller says how to tell whether one may go there.
    pub(super) check: fn(&Path) -> Result<()>,
}

impl RunOptions {
    /// Trains on the file `data` until step `steps`, which counts those before a checkpoint, and writes to the folder
    /// `output`. A new run also needs a [model](Self::model).
    pub fn new(data: impl Into<PathBuf>, output: impl Into<PathBuf>, steps: usize) -> Self {
        Self {
            data: data.into(),
            output: output.into(),
            length: Length::Steps(steps),
            model: None,
            default_model: None,
            model_options: ModelOptions::new(),
            resume: None,
            overwrite: false,
            hyperparameters: Hyperparameters::default(),
            group: None,
            recomputes: false,
            workers: None,
            validation: None,
            validate_every: None,
            save_dtype: None,
            checkpoint_every: None,
            keep_checkpoints: false,
            stats: None,
            receipt: None,
            trace: None,
            energy: false,
            on_message: None,
        }
    }

    /// In place of the steps given to [`Self::new`], the fewest that take the data this many times.
    #[must_use]
    pub fn epochs(self, epochs: f64) -> Self {
        Self { length: Length::Epochs(epochs), ..self }
    }

    /// The model to start from, named as for [`Model::load`](isobit_lm::Model::load). A resumed run needs one only if
    /// an adapter's frozen model has moved. It checks that one which is given has the files that the run started from.
    #[must_use]
    pub fn model(self, name: impl Into<PathBuf>) -> Self {
        Self { model: Some(name.into()), ..self }
    }

    /// The model of a new run if [`Self::model`] names none. A resumed run does not compare it with the checkpoint's.
    #[must_use]
    pub fn default_model(self, name: impl Into<PathBuf>) -> Self {
        Self { default_model: Some(name.into()), ..self }
    }

    /// How the model is loaded and compiled.
    #[must_use]
    pub fn model_options(self, model_options: ModelOptions) -> Self {
        Self { model_options, ..self }
    }

    /// Goes on from the checkpoint in the output folder.
    #[must_use]
    pub fn resume(self) -> Self {
        Self { resume: Some(self.output.clone()), ..self }
    }

    /// Goes on from a checkpoint file, or from the checkpoint in a folder.
    #[must_use]
    pub fn resume_from(self, checkpoint: impl Into<PathBuf>) -> Self {
        Self { resume: Some(checkpoint.into()), ..self }
    }

    /// Lets the run replace another run's checkpoint, log or model. The checkpoint and the log stay until this run's
    /// first checkpoint, and the model until this run finishes.
    #[must_use]
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// The sequences in a step. The default is 4.
    #[must_use]
    pub fn batch(mut self, sequences: usize) -> Self {
        self.hyperparameters.batch = Some(sequences);
        self
    }

    /// The tokens that a sequence predicts. The default is 128, or as many as the longest prompt and its answer need.
    #[must_use]
    pub fn tokens(mut self, tokens: usize) -> Self {
        self.hyperparameters.tokens = Some(tokens);
        self
    }

    /// The update rule: `adamw`, which is the default, or `sgd`.
    #[must_use]
    pub fn optimizer(mut self, rule: &str) -> Self {
        self.hyperparameters.rule = Some(rule.into());
        self
    }

    /// The learning rate. The default is 1e-4.
    #[must_use]
    pub fn learning_rate(mut self, rate: f32) -> Self {
        self.hyperparameters.learning_rate = Some(rate);
        self
    }

    /// Decoupled weight decay. The default is 0.01 for AdamW, and 0 for SGD.
    #[must_use]
    pub fn weight_decay(mut self, decay: f32) -> Self {
        self.hyperparameters.weight_decay = Some(decay);
        self
    }

    /// Raises the learning rate linearly over this many steps.
    #[must_use]
    pub fn warmup(mut self, steps: u32) -> Self {
        self.hyperparameters.warmup = Some(steps);
        self
    }

    /// After the warmup, lowers the learning rate to 0 along a cosine that ends at step `end`.
    #[must_use]
    pub fn cosine(mut self, end: u32) -> Self {
        self.hyperparameters.cosine_end = Some(CosineEnd::Step(end));
        self
    }

    /// A [cosine](Self::cosine) that ends at the run's last step.
    #[must_use]
    pub fn cosine_to_last_step(mut self) -> Self {
        self.hyperparameters.cosine_end = Some(CosineEnd::LastStep);
        self
    }

    /// Trains a new [adapter](isobit_lm::Lora) of this rank, whose initial weights come from the run's seed.
    #[must_use]
    pub fn lora(mut self, rank: usize) -> Self {
        self.hyperparameters.lora_rank = Some(rank);
        self
    }

    /// The new adapter's product is multiplied by `alpha / rank`. The default is the rank.
    #[must_use]
    pub fn lora_alpha(mut self, alpha: f32) -> Self {
        self.hyperparameters.lora_alpha = Some(alpha);
        self
    }

    /// The layers that the new adapter is for, such as `q_proj`. The default is every linear layer but the head.
    #[must_use]
    pub fn lora_targets(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.hyperparameters.lora_targets = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// How gradients are clipped. By default they are not.
    #[must_use]
    pub fn clip(mut self, clip: Clip) -> Self {
        self.hyperparameters.clip = Some(clip);
        self
    }

    /// Shuffles each epoch's sequences with this seed. The default is 0.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.hyperparameters.order = Some(DataOrder::Shuffled { seed });
        self
    }

    /// Takes the sequences in the file's order, in place of any [seed](Self::seed).
    #[must_use]
    pub fn no_shuffle(mut self) -> Self {
        self.hyperparameters.order = Some(DataOrder::Sequential);
        self
    }

    /// How many sequences run at once, as in [`TrainOptions::group`]. It changes no bit, so it may differ on resuming.
    #[must_use]
    pub fn group(self, sequences: usize) -> Self {
        Self { group: Some(sequences), ..self }
    }

    /// As [`TrainOptions::recompute`]. It changes no bit, so it may differ on resuming.
    #[must_use]
    pub fn recompute(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// Shares each step with other processes, which must make the same calls on their own runs. Only the first worker
    /// writes files and sends messages. Their number changes no bit, so it may differ on resuming.
    #[must_use]
    pub fn workers(self, workers: Arc<dyn Workers>) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// A file of held-out data, whose loss is computed now and then, and after the last step.
    #[must_use]
    pub fn validation(self, path: impl Into<PathBuf>) -> Self {
        Self { validation: Some(path.into()), ..self }
    }

    /// The steps between validations. By default, those that train on four times as many sequences as the file has.
    #[must_use]
    pub fn validate_every(self, steps: usize) -> Self {
        Self { validate_every: Some(steps), ..self }
    }

    /// The type of the finished model's weights: f32 or bf16. The default is f32, or the resumed run's. Checkpoints stay f32.
    #[must_use]
    pub fn save_dtype(self, save_dtype: DType) -> Self {
        Self { save_dtype: Some(save_dtype), ..self }
    }

    /// The steps between checkpoints. The default is 100, and grows in a long run of a small model.
    #[must_use]
    pub fn checkpoint_every(self, steps: usize) -> Self {
        Self { checkpoint_every: Some(steps), ..self }
    }

    /// Also keeps each checkpoint as `checkpoint-STEP.isobit`, so that an auditor can replay any stretch of the run.
    #[must_use]
    pub fn keep_checkpoints(self, keep_checkpoints: bool) -> Self {
        Self { keep_checkpoints, ..self }
    }

    /// Logs each step's statistics to a JSON Lines file, which is kept in agreement with the checkpoint.
    #[must_use]
    pub fn stats(self, path: impl Into<PathBuf>) -> Self {
        Self { stats: Some(path.into()), ..self }
    }

    /// Names the file that the caller will write the run's receipt to, so that a bad path is refused before the work
    /// starts. Pass `Receipt::check_path` as `check`. The run calls it once the output folder exists.
    #[must_use]
    pub fn reserve_receipt(self, path: impl Into<PathBuf>, check: fn(&Path) -> Result<()>) -> Self {
        Self { receipt: Some(ReservedReceipt { path: path.into(), check }), ..self }
    }

    /// Names the file that the caller will write a timeline to, so that a bad path is refused before the work starts.
    #[must_use]
    pub fn reserve_trace(self, path: impl Into<PathBuf>) -> Self {
        Self { trace: Some(path.into()), ..self }
    }

    /// Meters or estimates the device's energy, for the [summary](super::RunSummary::energy). It is off by default.
    #[must_use]
    pub fn energy(self, energy: bool) -> Self {
        Self { energy, ..self }
    }

    /// Calls `report` with each sentence for the user. The library itself prints nothing.
    #[must_use]
    pub fn on_message(self, report: impl Fn(&RunMessage) + Send + Sync + 'static) -> Self {
        Self { on_message: Some(Arc::new(report)), ..self }
    }

    /// Whether this is the only worker or the first, which alone writes files and sends messages.
    pub(super) fn is_first_worker(&self) -> bool {
        self.workers.as_ref().is_none_or(|workers| workers.rank() == 0)
    }

    pub(super) fn send(&self, message: RunMessage) {
        if let Some(report) = self.on_message.as_ref().filter(|_| self.is_first_worker()) {
            report(&message);
        }
    }

    /// The step that the run ends after, if an epoch is `sequences` and a step is `batch` of them.
    pub(super) fn last_step(&self, sequences: usize, batch: usize) -> usize {
        match self.length {
            Length::Steps(steps) => steps,
            // 0.1 × 30 is just over 3, which must not add a step.
            Length::Epochs(epochs) => {
                (epochs * sequences as f64 / batch as f64 - 1e-6).ceil().max(1.0) as usize
            }
        }
    }

    pub(super) fn model_name(&self) -> Option<&Path> {
        self.model.as_deref().or(self.default_model.as_deref())
    }

    /// The trainer's options: these on top of the checkpoint's or the defaults. A value out of range is an error.
    pub(super) fn train_options(
        &self,
        checkpoint: Option<&Checkpoint>,
        last_step: Option<usize>,
    ) -> Result<TrainOptions> {
        ensure!(self.checkpoint_every != Some(0), "checkpoints must be 1 or more steps apart");
        ensure!(self.validate_every != Some(0), "validations must be 1 or more steps apart");
        ensure!(
            self.validate_every.is_none() || self.validation.is_some(),
            "--validate-every needs --validation"
        );
        if let Length::Epochs(epochs) = self.length {
            ensure!(
                epochs > 0.0 && epochs <= 1e6,
                "--epochs must be above 0 and at most 1e6, not {epochs}"
            );
        }
        SaveOptions::new().dtype(self.save_dtype.unwrap_or(DType::F32)).check()?;
        let mut options = self.hyperparameters.resolve(checkpoint, last_step)?;
        options.statistics = self.stats.is_some() && self.is_first_worker();
        options.group = self.group;
        options.recomputes = self.recomputes;
        options.workers.clone_from(&self.workers);
        options.check()?;
        Ok(options)
    }
}

impl fmt::Debug for RunOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions")
            .field("data", &self.data)
            .field("output", &self.output)
            .field("length", &self.length)
            .field("model", &self.model_name())
            .field("resume", &self.resume)
            .field("overwrite", &self.overwrite)
            .field("hyperparameters", &self.hyperparameters)
            .finish_non_exhaustive()
    }
}
