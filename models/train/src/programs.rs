//! A step's programs, bound to the trainer's state: setting a group's inputs, and reading its outputs.

use std::collections::{BTreeMap, BTreeSet};

use isobit_core::{Element, Error, Graph, Result, Source, TensorType, ensure};
use isobit_lm::{Model, PluginLog};
use isobit_runtime::{Instance, Program, State};

use crate::graph::{Accumulation, GRADIENT_PREFIX, StepBuilder, attached_input_name};
use crate::memory::{MemoryNeed, is_on_host};
use crate::statistics::ParameterGroups;
use crate::{Sequence, TrainOptions};

pub(crate) struct StepPrograms {
    /// The forward and backward pass of one group.
    pub(crate) program: Program,
    gradients: Instance,
    pub(crate) update: Instance,
    clear: Option<Instance>,
    /// The sequences in a group, and the tokens that each predicts.
    pub(crate) group: usize,
    tokens: usize,
    /// The sorted names of the attached values that the loss reads.
    pub(crate) attached_names: Vec<String>,
    pub(crate) parameter_groups: ParameterGroups,
    /// The sorted names of the weights and of the optimiser's state.
    pub(crate) state_names: Vec<String>,
    pub(crate) bounded_kernels: BTreeSet<String>,
    pub(crate) plugins: PluginLog,
    /// What the first step will take.
    pub(crate) need: MemoryNeed,
}

/// What the forward pass found of one sequence.
#[derive(Clone, Default)]
pub(crate) struct SequenceResult {
    /// Its term of the batch's loss.
    pub(crate) loss: f32,
    pub(crate) logprobs: Vec<f32>,
}

impl StepPrograms {
    /// `explain` adds to the error of a failed allocation.
    pub(crate) fn new(
        model: &Model,
        options: &TrainOptions,
        group: usize,
        explain: impl Fn(Error) -> Error,
    ) -> Result<Self> {
        let accumulation = if options.workers.is_some() {
            Accumulation::ByWorkers
        } else {
            Accumulation::OnDevice
        };
        let graphs = StepBuilder { model, options, group, accumulation }.build()?;
        let state = model.new_state()?;
        let mut new_state = state_types(&graphs.update)?;
        let state_names =
            new_state.keys().filter(|name| !name.starts_with(GRADIENT_PREFIX)).cloned().collect();
        for name in model.parameter_names() {
            new_state.remove(&name);
        }
        // The trainer's state extends the model's, so a tensor whose name is already there would be shared.
        for name in state.names() {
            ensure!(
                !new_state.contains_key(&name),
                "the model's weights already hold `{name}`; give the optimiser another name"
            );
        }

        let program = model.compile(&graphs.gradients)?;
        let update = model.compile(&graphs.update)?;
        let clear = graphs.clear.as_ref().map(|graph| model.compile(graph)).transpose()?;
        let mut bounded_kernels = BTreeSet::new();
        let mut plugins = PluginLog::default();
        let mut activations = 0;
        for plan in [&program, &update].into_iter().chain(&clear).map(Program::plan) {
            bounded_kernels.extend(plan.bounded_kernels());
            plugins.add(model.device(), plan);
            activations += plan.arena_bytes() as u64;
        }
        let mut state_bytes = new_state.values().map(|ty| ty.byte_len() as u64).sum();
        if let Some(workers) = options.workers.as_ref().filter(|_| is_on_host(model)) {
            state_bytes +=
                model.parameter_count()? * size_of::<f32>() as u64 / workers.count().max(1) as u64;
        }
        let need = MemoryNeed { state: state_bytes, activations: Some(activations) };
        need.expect_fits(model.device().free_memory(), options, group, model.has_adapter())?;

        let bind = |program: &Program| program.bind(&state).map_err(&explain);
        Ok(Self {
            gradients: bind(&program)?,
            program,
            update: bind(&update)?,
            clear: clear.as_ref().map(bind).transpose()?,
            group,
            tokens: options.tokens,
            attached_names: graphs.attached_names,
            parameter_groups: graphs.parameter_groups,
            state_names,
            bounded_kernels,
            plugins,
            need,
        })
    }

    pub(crate) fn state(&self) -> &State {
        self.update.state()
    }

    /// Leaves the whole batch's gradients in the state, on a trainer that has no other workers.
    pub(crate) fn accumulate(&mut self, batch: &[Sequence]) -> Result<Vec<SequenceResult>> {
        if let Some(clear) = &mut self.clear {
            clear.step()?;
        }
        let scored = scored_tokens(batch);
        let mut results = Vec::new();
        for group in batch.chunks(self.group) {
            results.extend(self.run_group(group, scored)?);
        }
        Ok(results)
    }

    /// Runs the forward and backward pass of up to a group of sequences, from a batch with `scored` tokens.
    pub(crate) fn run_group(
        &mut self,
        group: &[Sequence],
        scored: usize,
    ) -> Result<Vec<SequenceResult>> {
        let as_i32 = |ids: &[u32]| ids.iter().map(|&id| id as i32).collect::<Vec<_>>();
        // An unused row repeats a real one, masked, so it cannot overflow unless that one does.
        let rows = group.iter().cycle().take(self.group);
        self.set_rows("tokens", rows.map(|row| as_i32(&row.tokens[..row.mask.len()])))?;
        self.set_rows("targets", group.iter().map(|row| as_i32(&row.tokens[1..])))?;
        self.set_rows("mask", group.iter().map(|row| &row.mask))?;
        self.set_rows("weights", group.iter().map(Sequence::masked_weights))?;
        for name in self.attached_names.clone() {
            self.set_rows(&attached_input_name(&name), group.iter().map(|row| &row.values[&name]))?;
        }
        let count = isobit_core::float::with_standard_mode(|| scored as f32);
        self.gradients.set_values("count", &[count])?;
        self.gradients.step()?;

        let losses = self.gradients.get("losses")?;
        let logprobs = self.gradients.get("logprobs")?;
        let rows = logprobs.values::<f32>()?.chunks(self.tokens);
        let mut results = Vec::new();
        for ((sequence, &loss), row) in group.iter().zip(losses.values()?).zip(rows) {
            results.push(SequenceResult { loss, logprobs: row[..sequence.mask.len()].to_vec() });
        }
        Ok(results)
    }

    /// Sets a `[group, tokens]` input, padded with zeros. The padding is masked and comes last, so it changes no bit.
    fn set_rows<T: Element + Default>(
        &mut self,
        input: &str,
        rows: impl Iterator<Item = impl AsRef<[T]>>,
    ) -> Result<()> {
        let mut padded = vec![T::default(); self.group * self.tokens];
        for (padded_row, row) in padded.chunks_mut(self.tokens).zip(rows) {
            let row = row.as_ref();
            padded_row[..row.len()].copy_from_slice(row);
        }
        self.gradients.set_values(input, &padded)
    }
}

pub(crate) fn scored_tokens(batch: &[Sequence]) -> usize {
    batch.iter().flat_map(|sequence| &sequence.mask).filter(|&&is_scored| is_scored).count()
}

fn state_types(graph: &Graph) -> Result<BTreeMap<String, TensorType>> {
    let mut types = BTreeMap::new();
    for value in graph.values() {
        if let Source::State(name) = graph.source(value)? {
            types.insert(name.clone(), graph.ty(value)?.clone());
        }
    }
    Ok(types)
}
