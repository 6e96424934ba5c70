//! Loading the trainer and the data of a new or a resumed run.

use isobit_core::{Error, Result};
use isobit_formats::FolderLock;
use isobit_lm::{Model, SaveOptions};
use isobit_runtime::Device;

use super::hyperparameters::DataOrder;
use super::overwrite::OverwriteMarker;
use super::validation::Validation;
use super::{DATA_NOTE, RunMessage, RunOptions};
use crate::checkpoint::mismatch;
use crate::workers::Facts;
use crate::{Checkpoint, Dataset, TrainOptions, Trainer};

/// All that a worker gets ready alone. No file has changed yet.
pub(super) struct Loaded {
    pub(super) trainer: Trainer,
    pub(super) data: Dataset,
    pub(super) order: DataOrder,
    pub(super) last_step: usize,
    pub(super) validation: Option<Validation>,
    pub(super) checkpoint: Option<Checkpoint>,
    /// Present if the folder holds a run that this one overwrites.
    pub(super) marker: Option<OverwriteMarker>,
    /// Only the first worker has the folder.
    pub(super) lock: Option<FolderLock>,
}

impl Loaded {
    pub(super) fn new(
        options: &RunOptions,
        open_device: impl FnOnce() -> Result<Device>,
    ) -> Result<Self> {
        // What the folder holds can change until it is locked, so nothing is read or checked before this.
        let lock = options.is_first_worker().then(|| options.lock_output()).transpose()?;
        options.check_paths()?;
        let overwrites = lock.is_some() && options.finds_another_run();
        let marker = overwrites.then(|| OverwriteMarker::create(&options.output)).transpose()?;

        let checkpoint = options.open_checkpoint()?;
        let known_last_step = options.length.known_steps();
        let settings = resolve(options, checkpoint.as_ref(), known_last_step)?;
        let order = options.hyperparameters.data_order(checkpoint.as_ref())?;
        let (model, data) = match &checkpoint {
            Some(checkpoint) => resume(options, checkpoint, settings.tokens, open_device)?,
            None => start(options, open_device)?,
        };
        // One of these notes says what to do if the trainer runs out of memory, so they come first.
        for note in data.notes() {
            options.send(RunMessage::Note(note.clone()));
        }

        let last_step = options.last_step(data.sequence_count(), settings.batch);
        let settings =
            resolve(options, checkpoint.as_ref(), Some(last_step))?.tokens(data.sequence_tokens());
        let trainer = match &checkpoint {
            Some(checkpoint) => Trainer::restore(checkpoint, &model, &settings)?,
            None => Trainer::build(&model, &settings)?,
        };
        if lock.is_some() {
            trainer.model().check_save_folder(&options.output, &SaveOptions::new())?;
        }
        if options.energy {
            // This finds a bad energy model before the log is touched.
            trainer.model().device().meter()?;
        }
        let validation = Validation::open(options, &trainer)?;
        Ok(Self {
            trainer,
            data: order.apply(data),
            order,
            last_step,
            validation,
            checkpoint,
            marker,
            lock,
        })
    }

    /// What the workers of a run must agree on, besides what their trainers compare.
    pub(super) fn facts(&self, options: &RunOptions) -> Facts {
        let mut facts = vec![
            ("2 data", Some(self.data.hash().to_string())),
            ("2 order of the data", Some(self.order.to_string())),
            ("6 last step", Some(self.last_step.to_string())),
            ("6 use of --resume", self.checkpoint.as_ref().map(|_| "it".into())),
            ("6 --checkpoint-every", options.checkpoint_every.map(|steps| steps.to_string())),
        ];
        if let Some(validation) = &self.validation {
            facts.push(("6 validation data", Some(validation.hash.to_string())));
            facts.push(("7 --validate-every", Some(validation.interval.to_string())));
        }
        facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    /// Tells the caller what is about to be trained.
    pub(super) fn announce(&self, options: &RunOptions) -> Result<()> {
        let Self { trainer, data, .. } = self;
        let model = trainer.model();
        if self.checkpoint.is_some() {
            options.send(RunMessage::Status(format!(
                "resuming after step {}",
                trainer.losses().len()
            )));
        }
        let bounded_kernels = trainer.planned_bounded_kernels();
        if !bounded_kernels.is_empty() {
            options.send(RunMessage::Note(format!(
                "results are not exact, since these bounded kernels run: {}",
                bounded_kernels.join(", ")
            )));
        }
        for setting in model.unapplied_adapter_settings() {
            options.send(RunMessage::Note(format!(
                "the adapter has {setting}, but is trained as plain LoRA without dropout"
            )));
        }
        let mut status = format!(
            "{}: training on {} sequences of up to {} tokens, {} a step",
            model.device(),
            data.sequence_count(),
            data.sequence_tokens(),
            trainer.options().batch
        );
        if model.has_adapter() {
            status += &format!(", with an adapter of {} weights", model.parameter_count()?);
        }
        if let Some(workers) = &options.workers {
            status += &format!(", among {} workers", workers.count());
        }
        options.send(RunMessage::Status(status));
        Ok(())
    }
}

/// The trainer's options. It is an error if they do not go on from the checkpoint.
fn resolve(
    options: &RunOptions,
    checkpoint: Option<&Checkpoint>,
    last_step: Option<usize>,
) -> Result<TrainOptions> {
    let Some(checkpoint) = checkpoint else { return options.train_options(None, last_step) };
    let saved_step = checkpoint.losses().len();
    if last_step.is_some_and(|last_step| saved_step > last_step) {
        let end = options.length;
        let problem = format!("is at step {saved_step}, past {end}, which counts from the start");
        return Err(Error::io(&checkpoint.path, problem));
    }
    let settings = options.train_options(Some(checkpoint), last_step)?;
    checkpoint
        .expect_same_settings(&settings)
        .map_err(|error| error.about(checkpoint.path.display()))?;
    Ok(settings)
}

fn start(
    options: &RunOptions,
    open_device: impl FnOnce() -> Result<Device>,
) -> Result<(Model, Dataset)> {
    let Some(name) = options.model_name() else {
        return Err(Error::invalid("a new run needs a model; name one, or resume a checkpoint"));
    };
    let device = open_device()?;
    // The checkpoint needs the hashes of the model's files. Taking them now also shows if a file changes later.
    let model_options = options.model_options.clone().for_receipts(true);
    let model = Model::load_with(name, &device, &model_options)?;
    let data = match options.hyperparameters.tokens {
        Some(tokens) => Dataset::read(&options.data, &model, tokens)?,
        None => Dataset::read_whole(&options.data, &model)?,
    };
    Ok((model, data))
}

fn resume(
    options: &RunOptions,
    checkpoint: &Checkpoint,
    tokens: usize,
    open_device: impl FnOnce() -> Result<Device>,
) -> Result<(Model, Dataset)> {
    checkpoint.expect_named_model(&options.model_options)?;
    let model = checkpoint.load_model(&open_device()?, &options.model_options)?;
    let data = Dataset::read_again(&options.data, &model, tokens)?;
    if checkpoint.note(DATA_NOTE) != Some(&data.hash().to_string()) {
        return Err(mismatch(data.explain_mismatch("of the run that the checkpoint is from")));
    }
    Ok((model, data))
}
