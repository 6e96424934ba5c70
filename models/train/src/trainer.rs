//! Taking a step on a batch, and keeping the history of the steps.

use std::collections::{BTreeMap, BTreeSet};

use isobit_core::{Error, ErrorKind, Hash, Hasher, Reason, Result, Tensor, ensure};
use isobit_lm::{Model, ModelFiles, PluginLog};
use isobit_runtime::{Program, State};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::graph::read_scalar;
use crate::memory::{MemoryNeed, all_remedies};
use crate::programs::{SequenceResult, StepPrograms};
use crate::workers::{Facts, Peers};
use crate::{GroupStatistics, Sequence, TrainOptions};

/// Fine-tunes a model. The weights, the gradients and the optimiser's state stay on the device.
pub struct Trainer {
    model: Model,
    options: TrainOptions,
    pub(crate) programs: StepPrograms,
    /// The other workers, once they have been joined.
    pub(crate) peers: Option<Peers>,
    pub(crate) losses: Vec<f32>,
    pub(crate) history: History,
    /// Saving a checkpoint adds to this, and does not borrow the trainer mutably.
    pub(crate) audit_trail: Mutex<AuditTrail>,
}

/// What a receipt needs to know of a run, from its first step. The field names are part of the checkpoint format.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct History {
    /// The files that the run started from. A trainable model has none.
    pub(crate) model: Option<ModelFiles>,
    /// The hash of each step.
    pub(crate) steps: Vec<String>,
    bounded_kernels: BTreeSet<String>,
}

/// The rest of what a receipt needs. The checkpoint format has no fields for it, so it is stored as a note.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditTrail {
    /// The trainer's hash at each checkpoint that was kept. One that the next replaces is of no use to an auditor, and
    /// listing it would make a run's files depend on where it was interrupted.
    pub checkpoints: BTreeMap<usize, String>,
    /// The plug-ins that any step has run with.
    pub plugins: PluginLog,
    /// Whether the run began in the first release. Its config and tokenizer are then the ones which that release kept.
    pub began_in_first_release: bool,
}

impl AuditTrail {
    /// Before the first step the state is the model's own, so there is nothing to record.
    pub(crate) fn add_checkpoint(&mut self, step: usize, hash: String) {
        if step > 0 {
            self.checkpoints.insert(step, hash);
        }
    }
}

/// What a step found. All but the moments' statistics are from before its update.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 1.
    pub step: usize,
    /// The weighted sum of the scored tokens' losses, over their count.
    pub loss: f32,
    /// The step's learning rate.
    pub rate: f32,
    /// The norm of all gradients together, before clipping.
    pub gradient_norm: f32,
    /// The norm that the gradients were clipped to, if there was a limit.
    pub clip_limit: Option<f32>,
    /// For each sequence, the log-probability of each token after its first.
    pub logprobs: Vec<Vec<f32>>,
    /// An entry for each group of parameters, if [statistics](TrainOptions::statistics) were asked for.
    pub statistics: Vec<GroupStatistics>,
}

impl Trainer {
    /// A trainer of a [trainable](Model::trainable) model, or of a trainable copy of any other.
    ///
    /// A run that cannot fit the device's memory is an error with [`Reason::OutOfMemory`].
    pub fn new(model: &Model, options: &TrainOptions) -> Result<Self> {
        Self::join(Self::build(model, options), options)
    }

    /// A trainer that has not yet met any other workers.
    pub(crate) fn build(model: &Model, options: &TrainOptions) -> Result<Self> {
        options.check()?;
        let is_trainable = model.weights().is_some();
        let is_lora = model.has_adapter() || options.lora.is_some();
        if !is_trainable && !is_lora {
            let free = model.device().free_memory();
            MemoryNeed::of_full_run(model, options)?.expect_fits(free, options, 1, is_lora)?;
        }
        // Not every device says how much memory it has.
        let with_remedy = |error: Error, group| match error.reason() {
            Some(Reason::OutOfMemory) => error.with_remedy(all_remedies(options, group, is_lora)),
            _ => error,
        };
        let files = if is_trainable { None } else { Some(ModelFiles::of(model)?) };
        let model = match &options.lora {
            Some(lora) => model.trainable_lora(lora),
            None if is_trainable => Ok(model.clone()),
            None => model.trainable(),
        };
        let model = model.map_err(|error| with_remedy(error, 1))?;

        let group = options.group_size(&model)?;
        let programs =
            StepPrograms::new(&model, options, group, |error| with_remedy(error, group))?;
        Ok(Self {
            model,
            options: options.clone(),
            programs,
            peers: None,
            losses: Vec::new(),
            history: History { model: files, steps: Vec::new(), bounded_kernels: BTreeSet::new() },
            audit_trail: Mutex::default(),
        })
    }

    /// Records that the model's adapter was made by this option.
    pub(crate) fn set_lora(&mut self, options: &TrainOptions) {
        self.options.lora.clone_from(&options.lora);
    }

    /// The model with the weights as they are now. It and its conversations follow every step, with no copy and
    /// no compilation. After a step on chats from a [`Dataset`](crate::Dataset), it stops where their turns end.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The options that the trainer was made with.
    pub fn options(&self) -> &TrainOptions {
        &self.options
    }

    /// The program of one group's forward and backward pass. Its plan shows the kernels in use.
    pub fn program(&self) -> &Program {
        &self.programs.program
    }

    /// The weights, the optimiser's state, and under `isobit.gradient.`, the gradients.
    pub fn state(&self) -> &State {
        self.programs.state()
    }

    /// The bounded kernels that a step runs, on any worker.
    #[doc(hidden)]
    pub fn planned_bounded_kernels(&self) -> Vec<String> {
        self.programs.bounded_kernels.iter().cloned().collect()
    }

    /// The loss of each step so far, including those before a checkpoint.
    pub fn losses(&self) -> &[f32] {
        &self.losses
    }

    /// For each step so far, the hash of its loss, its gradients' norm and its log-probabilities, in hexadecimal.
    pub fn step_hashes(&self) -> &[String] {
        &self.history.steps
    }

    /// The sorted ids of the bounded kernels that any step so far has used, including steps before a checkpoint.
    pub fn bounded_kernels(&self) -> Vec<String> {
        self.history.bounded_kernels.iter().cloned().collect()
    }

    /// The files that the first step's weights came from. A model that was already trainable has none.
    #[doc(hidden)]
    pub fn base_model_files(&self) -> Option<&ModelFiles> {
        self.history.model.as_ref()
    }

    /// The run's checkpoints and plug-ins so far.
    #[doc(hidden)]
    pub fn audit_trail(&self) -> AuditTrail {
        self.audit_trail.lock().clone()
    }

    /// The hash of the weights and the optimiser's state.
    pub fn hash(&self) -> Result<Hash> {
        let mut hashes = Vec::new();
        for name in &self.programs.state_names {
            hashes.push(self.state().get(name)?.hash());
        }
        Ok(Hash::of_all(hashes))
    }

    /// Trains on a batch, whose sequences may differ in length.
    ///
    /// If the loss or the gradients are not finite, this is an [`ErrorKind::Diverged`] error. Neither that nor a bad
    /// batch changes anything.
    pub fn step(&mut self, batch: &[Sequence]) -> Result<StepReport> {
        // A worker that refused its batch alone would leave the others waiting, so the batches are compared first.
        if let Some(peers) = &self.peers {
            peers.expect_same_input(Facts::from([
                ("step".into(), (self.losses.len() + 1).to_string()),
                ("batch".into(), batch_hash(batch).to_string()),
            ]))?;
        }
        self.check_batch(batch)?;
        let results = match self.peers {
            Some(_) => self.share_step(batch)?,
            None => self.programs.accumulate(batch)?,
        };
        let mut losses: Vec<f32> = results.iter().map(|result| result.loss).collect();
        losses.resize(self.options.batch, 0.0);
        self.programs.update.set_values("losses", &losses)?;
        self.programs.update.step()?;
        self.record_step(batch, results)
    }

    fn check_batch(&self, batch: &[Sequence]) -> Result<()> {
        ensure!(
            (1..=self.options.batch).contains(&batch.len()),
            "the batch has {} sequences, not from 1 to {}",
            batch.len(),
            self.options.batch
        );
        for (index, sequence) in batch.iter().enumerate() {
            let in_sequence = |error: Error| error.about(format_args!("sequence {index}"));
            sequence
                .check(self.options.tokens, &self.programs.attached_names)
                .map_err(in_sequence)?;
            self.model.check_ids(&sequence.tokens).map_err(in_sequence)?;
        }
        ensure!(
            batch.iter().any(|sequence| sequence.mask.contains(&true)),
            "the batch has no scored token"
        );
        Ok(())
    }

    /// Reads the outputs of the update that has just run, and adds its step to the history.
    fn record_step(
        &mut self,
        batch: &[Sequence],
        results: Vec<SequenceResult>,
    ) -> Result<StepReport> {
        let update = &self.programs.update;
        let step = self.losses.len() + 1;
        let loss: f32 = read_scalar(update, "loss")?;
        let gradient_norm: f32 = read_scalar(update, "gradient_norm")?;
        let is_applied: bool = read_scalar(update, "applied")?;
        if let Some(peers) = &self.peers {
            let outcome = format!("{loss} and {gradient_norm}");
            peers.expect_same_result(&format!("loss and gradient norm of step {step}"), outcome)?;
        }
        if !is_applied {
            return Err(divergence_error(step, loss, gradient_norm));
        }
        let clip_limit: f32 = read_scalar(update, "clip_limit")?;
        let report = StepReport {
            step,
            loss,
            rate: read_scalar(update, "rate")?,
            gradient_norm,
            clip_limit: clip_limit.is_finite().then_some(clip_limit),
            logprobs: results.into_iter().map(|result| result.logprobs).collect(),
            statistics: self.programs.parameter_groups.read(update)?,
        };

        self.history.steps.push(step_hash(&report)?.to_string());
        self.history.bounded_kernels.extend(self.programs.bounded_kernels.iter().cloned());
        self.audit_trail.get_mut().plugins.merge(&self.programs.plugins);
        self.losses.push(loss);
        for sequence in batch {
            if !sequence.turn_ends.is_empty() {
                self.model = self.model.with_stop_tokens(&sequence.turn_ends);
            }
        }
        Ok(report)
    }
}

fn batch_hash(batch: &[Sequence]) -> Hash {
    let mut hasher = Hasher::default();
    for sequence in batch {
        sequence.write_to(&mut hasher);
    }
    hasher.finish()
}

fn divergence_error(step: usize, loss: f32, gradient_norm: f32) -> Error {
    let problem = if loss.is_finite() {
        format!("the gradient's norm is {gradient_norm}")
    } else {
        format!("the loss is {loss}")
    };
    Error::new(ErrorKind::Diverged, format!("step {step}: {problem}, so no weight was changed"))
}

/// The hash of one f32 vector: the loss, the gradients' norm, and each sequence's log-probabilities.
fn step_hash(report: &StepReport) -> Result<Hash> {
    let mut values = vec![report.loss, report.gradient_norm];
    values.extend(report.logprobs.iter().flatten());
    Ok(Tensor::new([values.len()], &values)?.hash())
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Trainer({:?} after {} steps)", self.model, self.losses.len())
    }
}
