//! The graphs of a training step. One gives the gradients of a group of sequences, and runs for each group in turn.
//! Another then applies them. So neither grows with the batch.
//!
//! Groups are the micro-batches of gradient accumulation. By rule 9 (gradients), each sequence's gradient is computed
//! as if it were alone and added to a running total in ascending order, so the size of a group changes no bit.

use std::collections::BTreeMap;

use isobit_core::DType::{Bool, F32, I32};
use isobit_core::{Element, Error, Graph, Result, TensorType, Value, ensure};
use isobit_lm::Model;
use isobit_lm::decoder::Network;
use isobit_ops::autograd::sequence_gradients;
use isobit_ops::{Ops, expression};
use isobit_runtime::Instance;

use crate::TrainOptions;
use crate::statistics::ParameterGroups;

/// The start of the name of the state that holds a parameter's gradient.
pub(crate) const GRADIENT_PREFIX: &str = "isobit.gradient.";

/// The model's forward pass over one group of sequences, for a [loss](TrainOptions::loss) to build on.
///
/// Where a token is not scored, its logits and log-probability are 0 and pass no gradient back. So padding changes no
/// sum along a sequence, and a formula may be undefined there.
#[derive(Debug)]
#[non_exhaustive]
pub struct Forward<'a> {
    /// What the model read, as i32 `[sequences, tokens]`.
    pub tokens: Value,
    /// Which targets are scored, as bool `[sequences, tokens]`.
    pub mask: Value,
    /// The model's output, as f32 `[sequences, tokens, vocabulary]`.
    pub logits: Value,
    /// The token that follows each position, as i32 `[sequences, tokens]`.
    pub targets: Value,
    /// The log-probability of each target, with the bits that sampling and scoring give.
    pub logprobs: Value,
    shape: [usize; 2],
    attached: &'a mut BTreeMap<String, Value>,
}

impl Forward<'_> {
    /// What each sequence [attached](crate::Sequence::values) under a name, as f32 `[sequences, tokens]`.
    pub fn values(&mut self, g: &mut Graph, name: &str) -> Result<Value> {
        if !self.attached.contains_key(name) {
            let input = g.input(&attached_input_name(name), F32, self.shape)?;
            self.attached.insert(name.into(), input);
        }
        Ok(self.attached[name])
    }
}

/// What the state of a parameter's gradient holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Accumulation {
    /// The running total, which each group adds to.
    OnDevice,
    /// Each of a group's sequences has a row, for the workers to add up. They leave the total in the first row.
    ByWorkers,
}

pub(crate) struct StepGraphs {
    pub(crate) gradients: Graph,
    pub(crate) update: Graph,
    /// Sets the running totals to +0.
    pub(crate) clear: Option<Graph>,
    /// The sorted names of the attached values that the loss reads.
    pub(crate) attached_names: Vec<String>,
    /// The groups whose statistics are among the update's outputs.
    pub(crate) parameter_groups: ParameterGroups,
}

/// What a step's graphs are built from.
pub(crate) struct StepBuilder<'a> {
    pub(crate) model: &'a Model,
    pub(crate) options: &'a TrainOptions,
    /// The sequences in a group.
    pub(crate) group: usize,
    pub(crate) accumulation: Accumulation,
}

/// A graph with the parameters and their gradients as state.
struct ParameterGraph {
    graph: Graph,
    names: Vec<String>,
    weights: Vec<Value>,
    gradients: Vec<Value>,
}

impl StepBuilder<'_> {
    pub(crate) fn build(&self) -> Result<StepGraphs> {
        self.model.network().check_length(self.options.tokens)?;
        let (gradients, attached_names) = self.gradient_graph()?;
        let (update, parameter_groups) = self.update_graph()?;
        let clear = match self.accumulation {
            Accumulation::OnDevice => Some(self.clear_graph()?),
            Accumulation::ByWorkers => None,
        };
        Ok(StepGraphs { gradients, update, clear, attached_names, parameter_groups })
    }

    fn parameter_graph(&self) -> Result<ParameterGraph> {
        let mut graph = Graph::new();
        let (names, weights): (Vec<_>, Vec<_>) =
            self.model.parameters(&mut graph)?.into_iter().unzip();
        let mut gradients = Vec::new();
        for (name, &weight) in names.iter().zip(&weights) {
            let mut shape = graph.ty(weight)?.shape().to_vec();
            if self.accumulation == Accumulation::ByWorkers {
                shape.insert(0, self.group);
            }
            gradients.push(graph.state(&format!("{GRADIENT_PREFIX}{name}"), F32, shape)?);
        }
        Ok(ParameterGraph { graph, names, weights, gradients })
    }

    /// Also gives the names of the attached values that the loss reads.
    fn gradient_graph(&self) -> Result<(Graph, Vec<String>)> {
        let ParameterGraph { mut graph, weights, gradients, .. } = self.parameter_graph()?;
        let g = &mut graph;
        let mut attached = BTreeMap::new();
        let losses = self.forward(g, &mut attached)?;

        let recomputed = if self.options.recomputes { Network::block_nodes(g) } else { Vec::new() };
        let totals = (self.accumulation == Accumulation::OnDevice).then_some(&gradients[..]);
        let next = sequence_gradients(g, losses, &weights, totals, &recomputed)?;
        for (&state, next) in gradients.iter().zip(next) {
            let next =
                next.ok_or_else(|| Error::invalid("the model does not use all its weights"))?;
            g.assign(state, next)?;
        }
        Ok((graph, attached.into_keys().collect()))
    }

    /// Adds a group's inputs, its forward pass and its outputs. Gives each sequence's term of the batch's loss.
    fn forward(&self, g: &mut Graph, attached: &mut BTreeMap<String, Value>) -> Result<Value> {
        let shape = [self.group, self.options.tokens];
        let tokens = g.input("tokens", I32, shape)?;
        let targets = g.input("targets", I32, shape)?;
        let mask = g.input("mask", Bool, shape)?;
        let weights = g.input("weights", F32, shape)?;
        // The number of scored tokens in the whole batch.
        let count = g.input("count", F32, [])?;
        let logits = self.model.forward(g, tokens)?;

        g.set_label("loss");
        let logprobs = g.log_prob(logits, targets)?;
        let logits_mask = g.reshape(mask, &[self.group, self.options.tokens, 1])?;
        let masked_logits = expression!(g, select(logits_mask, logits, 0.0));
        let masked_logprobs = expression!(g, select(mask, logprobs, 0.0));
        let token_losses = match &self.options.loss {
            Some(custom_loss) => {
                let mut forward = Forward {
                    tokens,
                    mask,
                    logits: masked_logits,
                    targets,
                    logprobs: masked_logprobs,
                    shape,
                    attached,
                };
                custom_loss(g, &mut forward).map_err(|error| error.about("the loss"))?
            }
            None => g.neg(masked_logprobs)?,
        };
        let expected_type = TensorType::new(F32, shape)?;
        let found_type = g.ty(token_losses)?;
        ensure!(
            *found_type == expected_type,
            "the loss is {found_type}, not one for each token, {expected_type}"
        );

        let losses = expression!(g, div(sum(select(mask, mul(token_losses, weights), 0.0)), count));
        g.output("losses", losses)?;
        g.output("logprobs", logprobs)?;
        Ok(losses)
    }

    fn update_graph(&self) -> Result<(Graph, ParameterGroups)> {
        let ParameterGraph { mut graph, names, weights, mut gradients } = self.parameter_graph()?;
        let g = &mut graph;
        g.set_label("loss");
        let losses = g.input("losses", F32, [self.options.batch])?;
        let loss = g.sum(losses, 0)?;
        if self.accumulation == Accumulation::ByWorkers {
            for (gradient, &weight) in gradients.iter_mut().zip(&weights) {
                let shape = g.ty(weight)?.shape().to_vec();
                let first_row = g.slice(*gradient, 0, 0, 1)?;
                *gradient = g.reshape(first_row, &shape)?;
            }
        }

        // The weights are measured first, so that the update can then be in place.
        let parameter_groups =
            ParameterGroups::new(if self.options.statistics { &names } else { &[] });
        parameter_groups.measure_weights(g, &weights, &gradients)?;
        let is_finite = expression!(g, less(abs(loss), [f32::INFINITY]));
        let update =
            self.options.optimizer.steer(g, &weights, &gradients, None, Some(is_finite))?;
        parameter_groups.measure_moments(g, &update.moments)?;

        g.output("loss", loss)?;
        g.output("rate", update.rate)?;
        g.output("gradient_norm", update.gradient_norm)?;
        g.output("clip_limit", update.clip_limit)?;
        g.output("applied", update.applied)?;
        Ok((graph, parameter_groups))
    }

    fn clear_graph(&self) -> Result<Graph> {
        let ParameterGraph { mut graph, gradients, .. } = self.parameter_graph()?;
        graph.set_label("clearing gradients");
        for total in gradients {
            let shape = graph.ty(total)?.shape().to_vec();
            let zeros = graph.full(&shape, 0.0)?;
            graph.assign(total, zeros)?;
        }
        Ok(graph)
    }
}

/// The name of the input that holds the values attached under `name`.
pub(crate) fn attached_input_name(name: &str) -> String {
    format!("values.{name}")
}

/// Reads an output that has one element.
pub(crate) fn read_scalar<T: Element + Default>(instance: &Instance, output: &str) -> Result<T> {
    let mut value = [T::default()];
    instance.get_values(output, &mut value)?;
    Ok(value[0])
}
