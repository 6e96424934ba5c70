//! Loss functions. They are aliases, so their gradients reuse the forward pass's intermediate values.

use super::formula::Formula;
use super::last_axis::flat_indices;
use super::prelude::*;

/// Each row's log-probability of its target class.
fn log_prob(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(&call.inputs()[..1], &[F32])?;
    let (classes, rows) = shape::split_last(&call.inputs()[0])?;
    let wanted = TensorType::new(I32, rows)?;
    ensure!(call.inputs()[1] == wanted, "the targets must be {wanted}, one class for each row");
    ensure!(classes > 0, "there are no logits");
    // This lookup changes no target, but checks its range. As a flat index, a bad target would just reach another row.
    let class_numbers = g.arange(classes)?;
    let targets = g.gather(class_numbers, inputs[1])?;
    let log_probs = g.log_softmax(inputs[0], -1)?;
    let log_probs = g.flatten(log_probs)?;
    let indices = flat_indices(g, targets, rows, classes)?;
    Ok(vec![g.gather(log_probs, indices)?])
}

fn cross_entropy(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let chosen = log_prob(g, call, inputs)?[0];
    let flat = g.flatten(chosen)?;
    Ok(vec![expression!(g, neg(mean(flat)))])
}

fn mse_loss(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    ensure!(call.inputs()[0] == call.inputs()[1], "the shapes differ");
    let error = g.sub(inputs[0], inputs[1])?;
    let flat = g.flatten(error)?;
    Ok(vec![expression!(g, mean(mul(flat, flat)))])
}

register_op! {
    const { Formula::new("log_prob", 2..=2, log_prob).alias() },
    const { Formula::new("cross_entropy", 2..=2, cross_entropy).alias() },
    const { Formula::new("mse_loss", 2..=2, mse_loss).alias() },
}
