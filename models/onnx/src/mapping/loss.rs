//! Losses.

use super::prelude::*;
use super::{Mapping, op};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("NegativeLogLikelihoodLoss", 12, 3, "ignore_index reduction", "`-x * weight` at each target. A mean is `sum` of those over `sum` of the weights", Float(negative_log_likelihood)),
    op("SoftmaxCrossEntropyLoss", 12, 3, "ignore_index reduction", "`NegativeLogLikelihoodLoss` of `LogSoftmax`", Many(cross_entropy)),
];

fn negative_log_likelihood(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    log_probabilities: Value,
) -> Result<Value> {
    let shape = &n.input(0)?.shape;
    let targets = n.input(1)?;
    let fits = shape.len() >= 2 && targets.shape == [&shape[..1], &shape[2..]].concat();
    ensure!(fits, "targets of {:?} do not fit scores of {shape:?}", targets.shape);
    let mut ids = g.value(targets)?;
    let mut is_counted = g.full(&targets.shape, true)?;
    if let Some(ignored) =
        n.optional_int("ignore_index")?.and_then(|ignored| i32::try_from(ignored).ok())
    {
        is_counted = expression!(g, not_equal(ids, [ignored]));
        ids = expression!(g, select(is_counted, ids, 0));
    }
    let mut weights = g.scalar(1.0);
    if let Some(table) = n.optional(2) {
        let table = g.value(&table.reshape([shape[1]])?)?;
        weights = g.gather(table, ids)?;
    }
    let column = g.reshape(ids, &shape::resized(shape, 1, 1))?;
    let chosen = g.take_along_axis(log_probabilities, column, 1)?;
    let chosen = g.reshape(chosen, &targets.shape)?;
    let losses = expression!(g, select(is_counted, mul(neg(chosen), weights), 0.0));

    let reduction = n.choice("reduction", &["mean", "sum", "none"])?;
    if reduction == "none" {
        return Ok(losses);
    }
    let losses = g.flatten(losses)?;
    let total = g.sum(losses, 0)?;
    if reduction == "sum" {
        return Ok(total);
    }
    let weights = expression!(g, select(is_counted, weights, 0.0));
    let weights = g.flatten(weights)?;
    Ok(expression!(g, div(total, sum(weights))))
}

fn cross_entropy(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let input = n.float_input(0)?;
    let scores = g.value(input)?;
    let log_probabilities = super::reduce::log_softmax(g, scores, 1)?;
    let loss = negative_log_likelihood(g, n, log_probabilities)?;
    Ok(vec![g.computed(input.element, loss)?, g.computed(input.element, log_probabilities)?])
}
