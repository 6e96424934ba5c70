//! The graph of one training step: forward and backward for each group of sequences, then the update.
//!
//! Groups are the micro-batches of gradient accumulation. By rule 9 (gradients), each sequence's gradient is computed
//! as if it were alone and added to a running total in ascending order, so the size of a group changes no bit. A
//! group's activations are dead before the next group starts, so memory grows with the group and not with the batch.

use std::collections::BTreeMap;
use std::ops::Range;

use isobit_core::DType::{Bool, F32, I32};
use isobit_core::{Element, Error, Graph, Result, TensorType, Value, ensure};
use isobit_lm::Model;
use isobit_ops::autograd::add_sequence_gradients;
use isobit_ops::{Ops, expression};
use isobit_runtime::Instance;

use crate::TrainOptions;
use crate::statistics::ParameterGroups;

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
    batch_shape: [usize; 2],
    /// The group's rows of the batch.
    rows: Range<usize>,
    attached: &'a mut BTreeMap<String, Value>,
}

impl Forward<'_> {
    /// What each sequence [attached](crate::Sequence::values) under a name, as f32 `[sequences, tokens]`.
    pub fn values(&mut self, g: &mut Graph, name: &str) -> Result<Value> {
        if !self.attached.contains_key(name) {
            let input = g.input(&attached_input_name(name), F32, self.batch_shape)?;
            self.attached.insert(name.into(), input);
        }
        slice_rows(g, self.attached[name], &self.rows)
    }
}

pub(crate) struct StepGraph {
    pub(crate) graph: Graph,
    /// The sorted names of the attached values that the loss reads.
    pub(crate) attached_names: Vec<String>,
    /// The groups whose statistics are among the outputs.
    pub(crate) parameter_groups: ParameterGroups,
}

impl StepGraph {
    pub(crate) fn build(model: &Model, options: &TrainOptions) -> Result<Self> {
        model.network().check_length(options.tokens)?;
        let mut graph = Graph::new();
        let g = &mut graph;
        let mut inputs = BatchInputs::new(g, options)?;
        let (names, parameters): (Vec<_>, Vec<_>) = model.parameters(g)?.into_iter().unzip();

        let mut gradient_totals = vec![None; parameters.len()];
        let mut losses = Vec::new();
        let mut logprobs = Vec::new();
        let group_size = options.group_size();
        for first_row in (0..options.batch).step_by(group_size) {
            let rows = first_row..options.batch.min(first_row + group_size);
            let first_node = g.nodes().len();
            let group = forward_group(g, model, options, &mut inputs, rows)?;
            add_sequence_gradients(g, first_node, group.losses, &parameters, &mut gradient_totals)?;
            losses.push(group.losses);
            logprobs.push(group.logprobs);
        }
        let Some(gradients) = gradient_totals.into_iter().collect::<Option<Vec<Value>>>() else {
            return Err(Error::invalid("the model does not use all its weights"));
        };

        g.set_label("loss");
        let losses = g.concat(&losses, 0)?;
        let logprobs = g.concat(&logprobs, 0)?;
        let loss = g.sum(losses, 0)?;

        // The weights are measured first, so that the update can then be in place.
        let parameter_groups = ParameterGroups::new(if options.statistics { &names } else { &[] });
        parameter_groups.measure_weights(g, &parameters, &gradients)?;
        let is_finite = expression!(g, less(abs(loss), [f32::INFINITY]));
        let update = options.optimizer.steer(g, &parameters, &gradients, None, Some(is_finite))?;
        parameter_groups.measure_moments(g, &update.moments)?;

        g.output("loss", loss)?;
        g.output("logprobs", logprobs)?;
        g.output("rate", update.rate)?;
        g.output("gradient_norm", update.gradient_norm)?;
        g.output("clip_limit", update.clip_limit)?;
        g.output("applied", update.applied)?;
        Ok(Self { graph, attached_names: inputs.attached.into_keys().collect(), parameter_groups })
    }
}

/// The step's inputs, each `[batch, tokens]`.
struct BatchInputs {
    tokens: Value,
    targets: Value,
    mask: Value,
    weights: Value,
    /// The attached values that the loss has asked for so far, by name.
    attached: BTreeMap<String, Value>,
    /// The number of scored tokens in the whole batch, as an f32 scalar.
    scored_count: Value,
}

impl BatchInputs {
    fn new(g: &mut Graph, options: &TrainOptions) -> Result<Self> {
        let shape = [options.batch, options.tokens];
        let tokens = g.input("tokens", I32, shape)?;
        let targets = g.input("targets", I32, shape)?;
        let mask = g.input("mask", Bool, shape)?;
        let weights = g.input("weights", F32, shape)?;
        let ones = g.cast(mask, I32)?;
        let scored_count = expression!(g, sum(sum(ones)));
        let scored_count = g.cast(scored_count, F32)?;
        Ok(Self { tokens, targets, mask, weights, attached: BTreeMap::new(), scored_count })
    }
}

struct GroupOutputs {
    /// Each sequence's term of the batch's loss, as `[sequences]`.
    losses: Value,
    /// The log-probability of every target, scored or not, as `[sequences, tokens]`.
    logprobs: Value,
}

/// Adds the forward pass and the loss of these rows of the batch.
fn forward_group(
    g: &mut Graph,
    model: &Model,
    options: &TrainOptions,
    inputs: &mut BatchInputs,
    rows: Range<usize>,
) -> Result<GroupOutputs> {
    let tokens = slice_rows(g, inputs.tokens, &rows)?;
    let targets = slice_rows(g, inputs.targets, &rows)?;
    let mask = slice_rows(g, inputs.mask, &rows)?;
    let weights = slice_rows(g, inputs.weights, &rows)?;
    let logits = model.forward(g, tokens)?;

    g.set_label("loss");
    let logprobs = g.log_prob(logits, targets)?;
    let expected_type = TensorType::new(F32, [rows.len(), options.tokens])?;
    let logits_mask = g.reshape(mask, &[rows.len(), options.tokens, 1])?;
    let masked_logits = expression!(g, select(logits_mask, logits, 0.0));
    let masked_logprobs = expression!(g, select(mask, logprobs, 0.0));
    let token_losses = match &options.loss {
        Some(custom_loss) => {
            let mut forward = Forward {
                tokens,
                mask,
                logits: masked_logits,
                targets,
                logprobs: masked_logprobs,
                batch_shape: [options.batch, options.tokens],
                rows,
                attached: &mut inputs.attached,
            };
            custom_loss(g, &mut forward).map_err(|error| error.about("the loss"))?
        }
        None => g.neg(masked_logprobs)?,
    };
    let found_type = g.ty(token_losses)?;
    ensure!(
        *found_type == expected_type,
        "the loss is {found_type}, not one for each token, {expected_type}"
    );

    let count = inputs.scored_count;
    let losses = expression!(g, div(sum(select(mask, mul(token_losses, weights), 0.0)), count));
    Ok(GroupOutputs { losses, logprobs })
}

fn slice_rows(g: &mut Graph, x: Value, rows: &Range<usize>) -> Result<Value> {
    g.slice(x, 0, rows.start as i64, rows.end as i64)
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
