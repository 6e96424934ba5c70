//! The trainer.

use std::collections::BTreeSet;

use isobit_core::{Element, Error, ErrorKind, Hash, Result, Source, Tensor, ensure};
use isobit_lm::Model;
use isobit_lm::ModelFiles;
use isobit_runtime::{Instance, Program, State, Trace};
use serde::{Deserialize, Serialize};

use crate::single;
use crate::statistics::{self, Groups};
use crate::{GroupStatistics, Sequence, TrainOptions, graph};

/// Fine-tunes a model. A step is one program: forward, backward and update, with all its state on the device.
pub struct Trainer {
    model: Model,
    #[doc(hidden)]
    pub options: TrainOptions,
    program: Program,
    instance: Instance,
    /// The names of the values that the loss reads.
    values: Vec<String>,
    groups: Groups,
    /// The sorted names of the step's state.
    pub(crate) tensors: Vec<String>,
    pub(crate) losses: Vec<f32>,
    #[doc(hidden)]
    pub history: History,
}

/// What a receipt needs to know of a run, from its first step.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[doc(hidden)]
pub struct History {
    /// The files that it started from, if it started from files.
    pub model: Option<ModelFiles>,
    pub steps: Vec<String>,
    pub bounded_kernels: BTreeSet<String>,
}

/// What a step found. All but the moments' statistics are from before its update.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// Its number, from 1.
    pub step: usize,
    /// The weighted sum of the scored tokens' losses, over their count.
    pub loss: f32,
    /// Its learning rate.
    pub rate: f32,
    /// The norm of all gradients together, before clipping.
    pub gradient_norm: f32,
    /// The norm that they were clipped to, if there was a limit.
    pub clip_limit: Option<f32>,
    /// For each sequence, the log-probability of each token after its first.
    pub logprobs: Vec<Vec<f32>>,
    /// Each group of parameters, if [statistics](TrainOptions::statistics) were asked for.
    pub statistics: Vec<GroupStatistics>,
}

impl Trainer {
    /// A trainer of a [trainable](Model::trainable) model, or of a trainable copy of any other.
    pub fn new(model: &Model, options: &TrainOptions) -> Result<Self> {
        options.check()?;
        let files = model.weights().is_none().then(|| ModelFiles::of(model)).transpose()?;
        let history = History { model: files, steps: Vec::new(), bounded_kernels: BTreeSet::new() };
        let model = if model.weights().is_some() { model.clone() } else { model.trainable()? };
        let (graph, values) = graph::build(&model, options)?;
        let name = |value| {
            if let Ok(Source::State(name)) = graph.source(value) {
                Some(name.clone())
            } else {
                None
            }
        };
        let tensors: Vec<String> =
            graph.values().filter_map(name).collect::<BTreeSet<_>>().into_iter().collect();
        let (shared, weights) = (model.new_state()?.names(), model.parameter_names());
        if let Some(name) =
            tensors.iter().find(|name| shared.contains(name) && !weights.contains(name))
        {
            return Err(Error::invalid(format!(
                "the model's weights already hold `{name}`; give the optimiser another name"
            )));
        }
        let program = model.compile(&graph)?;
        let instance = program.bind(&model.new_state()?)?;
        let names = if options.statistics { model.parameter_names() } else { Vec::new() };
        let (options, groups) = (options.clone(), statistics::groups(&names));
        Ok(Self {
            model,
            options,
            program,
            instance,
            values,
            groups,
            tensors,
            losses: Vec::new(),
            history,
        })
    }

    /// The model with the weights as they are now. It and its conversations follow every step, with no copy and
    /// no compilation. After a step on chats from a [`Dataset`](crate::Dataset), it stops where their turns end.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The program of a step. Its plan shows the kernels in use.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The weights and the optimiser's state.
    pub fn state(&self) -> &State {
        self.instance.state()
    }

    /// The loss of each step so far, including those before a checkpoint.
    pub fn losses(&self) -> &[f32] {
        &self.losses
    }

    /// The hash of the weights and the optimiser's state.
    pub fn hash(&self) -> Result<Hash> {
        let hashes = self.tensors.iter().map(|name| Ok(self.state().get(name)?.hash()));
        Ok(Hash::of_all(hashes.collect::<Result<Vec<_>>>()?))
    }

    /// Trains on a batch, whose sequences may differ in length.
    ///
    /// If the loss or the gradients are not finite, this is an [`ErrorKind::Diverged`] error. Neither that nor a bad
    /// batch changes anything.
    pub fn step(&mut self, batch: &[Sequence]) -> Result<StepReport> {
        self.set_inputs(batch)?;
        self.instance.step()?;
        self.report(batch)
    }

    /// A step that also gives the time by op kind.
    pub fn step_traced(&mut self, batch: &[Sequence]) -> Result<(StepReport, Trace)> {
        self.set_inputs(batch)?;
        let trace = self.instance.step_traced()?;
        Ok((self.report(batch)?, trace))
    }

    fn set_inputs(&mut self, batch: &[Sequence]) -> Result<()> {
        let (most, given) = (self.options.batch, batch.len());
        ensure!(
            (1..=most).contains(&given),
            "the batch has {given} sequences, not from 1 to {most}"
        );
        for (i, sequence) in batch.iter().enumerate() {
            let checked = sequence.check(self.options.tokens, &self.values);
            checked
                .and_then(|()| self.model.check_ids(&sequence.tokens))
                .map_err(|error| error.about(format_args!("sequence {i}")))?;
        }
        ensure!(
            batch.iter().any(|sequence| sequence.mask.contains(&true)),
            "the batch has no scored token"
        );

        let ids = |tokens: &[u32]| tokens.iter().map(|&token| token as i32).collect::<Vec<_>>();
        self.set_rows("tokens", batch.iter().map(|s| ids(&s.tokens[..s.mask.len()])))?;
        self.set_rows("targets", batch.iter().map(|s| ids(&s.tokens[1..])))?;
        self.set_rows("mask", batch.iter().map(|s| &s.mask))?;
        let scored = |s: &Sequence| {
            s.weights
                .iter()
                .zip(&s.mask)
                .map(|(&w, &scored)| if scored { w } else { 0.0 })
                .collect::<Vec<_>>()
        };
        self.set_rows("weights", batch.iter().map(scored))?;
        for name in self.values.clone() {
            self.set_rows(&graph::value_input(&name), batch.iter().map(|s| &s.values[&name]))?;
        }
        Ok(())
    }

    /// Rows are padded with zeros. Those are masked and come last, so they change no bit.
    fn set_rows<T: Element + Default>(
        &mut self,
        input: &str,
        rows: impl Iterator<Item = impl AsRef<[T]>>,
    ) -> Result<()> {
        let mut padded = vec![T::default(); self.options.batch * self.options.tokens];
        for (to, row) in padded.chunks_mut(self.options.tokens).zip(rows) {
            to[..row.as_ref().len()].copy_from_slice(row.as_ref());
        }
        self.instance.set_values(input, &padded)
    }

    fn report(&mut self, batch: &[Sequence]) -> Result<StepReport> {
        let (step, done) = (self.losses.len() + 1, &self.instance);
        let (loss, gradient_norm) =
            (single::<f32>(done, "loss")?, single::<f32>(done, "gradient_norm")?);
        if !single::<bool>(done, "applied")? {
            let (what, value) =
                if loss.is_finite() { ("gradient's norm", gradient_norm) } else { ("loss", loss) };
            let message = format!("step {step}: the {what} is {value}, so no weight was changed");
            return Err(Error::new(ErrorKind::Diverged, message));
        }
        self.losses.push(loss);
        for sequence in batch.iter().filter(|sequence| !sequence.turn_ends.is_empty()) {
            self.model = self.model.with_stop_tokens(&sequence.turn_ends);
        }
        let logprobs = done.get("logprobs")?;
        let rows = logprobs.values::<f32>()?.chunks(self.options.tokens).zip(batch);
        let logprobs: Vec<Vec<f32>> =
            rows.map(|(row, sequence)| row[..sequence.mask.len()].to_vec()).collect();
        let found = [&[loss, gradient_norm][..], &logprobs.concat()].concat();
        self.history.steps.push(Tensor::new([found.len()], &found)?.hash().to_string());
        self.history.bounded_kernels.extend(self.program.plan().bounded_kernels());
        Ok(StepReport {
            step,
            loss,
            rate: single(done, "rate")?,
            gradient_norm,
            clip_limit: Some(single::<f32>(done, "clip_limit")?).filter(|limit| limit.is_finite()),
            logprobs,
            statistics: statistics::read(done, &self.groups)?,
        })
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Trainer({:?} after {} steps)", self.model, self.losses.len())
    }
}
