//! The graph of one training step: forward and backward for each group of sequences, then the update.

use std::collections::BTreeMap;
use std::ops::Range;

use isobit_core::DType::{Bool, F32, I32};
use isobit_core::{Error, Graph, Result, TensorType, Value, ensure};
use isobit_lm::Model;
use isobit_ops::autograd::add_sequence_gradients;
use isobit_ops::{Ops, expression};

use crate::{TrainOptions, statistics};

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
    /// f32 `[sequences, tokens, vocabulary]`.
    pub logits: Value,
    /// The token that follows each position, as i32 `[sequences, tokens]`.
    pub targets: Value,
    /// The log-probability of each target, with the bits that sampling and scoring give.
    pub logprobs: Value,
    shape: [usize; 2],
    rows: Range<usize>,
    inputs: &'a mut BTreeMap<String, Value>,
}

impl Forward<'_> {
    /// What each sequence [attached](crate::Sequence::values) under a name, as f32 `[sequences, tokens]`.
    pub fn values(&mut self, g: &mut Graph, name: &str) -> Result<Value> {
        if !self.inputs.contains_key(name) {
            self.inputs.insert(name.into(), g.input(&value_input(name), F32, self.shape)?);
        }
        rows_of(g, self.inputs[name], &self.rows)
    }
}

pub(crate) fn value_input(name: &str) -> String {
    format!("values.{name}")
}

fn rows_of(g: &mut Graph, x: Value, rows: &Range<usize>) -> Result<Value> {
    g.slice(x, 0, rows.start as i64, rows.end as i64)
}

/// Gives the graph, and the sorted names of the values that its loss reads.
pub(crate) fn build(model: &Model, options: &TrainOptions) -> Result<(Graph, Vec<String>)> {
    model.network().check_length(options.tokens)?;
    let (mut graph, shape) = (Graph::new(), [options.batch, options.tokens]);
    let g = &mut graph;
    let (tokens, targets) = (g.input("tokens", I32, shape)?, g.input("targets", I32, shape)?);
    let (mask, weights) = (g.input("mask", Bool, shape)?, g.input("weights", F32, shape)?);
    let ones = g.cast(mask, I32)?;
    let count = expression!(g, sum(sum(ones)));
    let count = g.cast(count, F32)?;

    let (names, parameters): (Vec<_>, Vec<_>) = model.parameters(g)?.into_iter().unzip();
    let (mut totals, mut inputs) = (vec![None; parameters.len()], BTreeMap::new());
    let (mut all_losses, mut all_logprobs) = (Vec::new(), Vec::new());
    for start in (0..options.batch).step_by(options.group_size()) {
        let (rows, first) =
            (start..options.batch.min(start + options.group_size()), g.nodes().len());
        let (tokens, targets) = (rows_of(g, tokens, &rows)?, rows_of(g, targets, &rows)?);
        let (mask, weights) = (rows_of(g, mask, &rows)?, rows_of(g, weights, &rows)?);
        let logits = model.forward(g, tokens)?;
        g.set_label("loss");
        let logprobs = g.log_prob(logits, targets)?;
        let wanted = TensorType::new(F32, [rows.len(), options.tokens])?;
        let whole_rows = g.reshape(mask, &[rows.len(), options.tokens, 1])?;
        let (logits, scored) = (
            expression!(g, select(whole_rows, logits, 0.0)),
            expression!(g, select(mask, logprobs, 0.0)),
        );
        let mut forward = Forward {
            tokens,
            mask,
            logits,
            targets,
            logprobs: scored,
            shape,
            rows,
            inputs: &mut inputs,
        };
        let losses = match &options.loss {
            Some(loss) => loss(g, &mut forward).map_err(|error| error.about("the loss"))?,
            None => g.neg(scored)?,
        };
        ensure!(
            *g.ty(losses)? == wanted,
            "the loss is {}, not one for each token, {wanted}",
            g.ty(losses)?
        );
        let losses = expression!(g, div(sum(select(mask, mul(losses, weights), 0.0)), count));
        add_sequence_gradients(g, first, losses, &parameters, &mut totals)?;
        all_losses.push(losses);
        all_logprobs.push(logprobs);
    }
    let gradients: Option<Vec<Value>> = totals.into_iter().collect();
    let gradients =
        gradients.ok_or_else(|| Error::invalid("the model does not use all its weights"))?;

    g.set_label("loss");
    let (losses, logprobs) = (g.concat(&all_losses, 0)?, g.concat(&all_logprobs, 0)?);
    let loss = g.sum(losses, 0)?;
    // Weights are measured first, so that they can then be updated in place.
    let groups = if options.statistics { statistics::groups(&names) } else { BTreeMap::new() };
    statistics::before_update(g, &groups, &parameters, &gradients)?;
    let finite = expression!(g, less(abs(loss), [f32::INFINITY]));
    let update = options.optimizer.steer(g, &parameters, &gradients, None, Some(finite))?;
    statistics::after_update(g, &groups, &update.moments)?;
    for (name, value) in [
        ("loss", loss),
        ("logprobs", logprobs),
        ("rate", update.rate),
        ("gradient_norm", update.gradient_norm),
        ("clip_limit", update.clip_limit),
        ("applied", update.applied),
    ] {
        g.output(name, value)?;
    }
    Ok((graph, inputs.into_keys().collect()))
}
