//! Loading the trainer and the data of a new or a resumed run.

use isobit_core::{Error, Result};
use isobit_lm::Model;
use isobit_runtime::Device;

use super::{DATA_NOTE, RunMessage, RunOptions};
use crate::checkpoint::mismatch;
use crate::{Checkpoint, Dataset, TrainOptions, Trainer};

pub(super) fn start(
    options: &RunOptions,
    train_options: &TrainOptions,
    open_device: impl FnOnce() -> Result<Device>,
) -> Result<(Trainer, Dataset)> {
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
    // One of these notes says what to do if the trainer runs out of memory, so they come first.
    send_data_notes(options, &data);
    let trainer = Trainer::new(&model, &train_options.clone().tokens(data.sequence_tokens()))?;
    Ok((trainer, data))
}

pub(super) fn resume(
    options: &RunOptions,
    train_options: &TrainOptions,
    checkpoint: &Checkpoint,
    open_device: impl FnOnce() -> Result<Device>,
) -> Result<(Trainer, Dataset)> {
    if let Some(name) = &options.model {
        checkpoint.expect_model(name, &options.model_options)?;
    }
    let device = open_device()?;
    let trainer = Trainer::resume(checkpoint, &device, &options.model_options, train_options)?;
    let data = Dataset::read_again(&options.data, trainer.model(), train_options.tokens)?;
    if checkpoint.note(DATA_NOTE) != Some(&data.hash().to_string()) {
        return Err(mismatch(data.explain_mismatch("of the run that the checkpoint is from")));
    }
    send_data_notes(options, &data);
    options.send(RunMessage::Status(format!("resuming after step {}", trainer.losses().len())));
    Ok((trainer, data))
}

fn send_data_notes(options: &RunOptions, data: &Dataset) {
    for note in data.notes() {
        options.send(RunMessage::Note(note.clone()));
    }
}

/// Tells the caller what is about to be trained.
pub(super) fn announce(options: &RunOptions, trainer: &Trainer, data: &Dataset) {
    let bounded_kernels = trainer.program().plan().bounded_kernels();
    if !bounded_kernels.is_empty() {
        options.send(RunMessage::Note(format!(
            "results are not exact, since these bounded kernels run: {}",
            bounded_kernels.join(", ")
        )));
    }
    options.send(RunMessage::Status(format!(
        "{}: training on {} sequences of up to {} tokens, {} a step",
        trainer.model().device(),
        data.sequence_count(),
        data.sequence_tokens(),
        trainer.options().batch
    )));
}
