//! Means, entropy, and how a group of weights relates to its gradients.

use super::formula::Formula;
use super::prelude::*;
use super::reduce::ATTRIBUTES;

/// Denominators are kept at least this large.
const FLOOR: f32 = 1e-8;

fn mean(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let sum = g.op("sum", inputs, call.attrs())?;
    let count = call.inputs()[0].len().checked_div(g.ty(sum)?.len()).unwrap_or(1);
    Ok(vec![expression!(g, div(sum, [count as f32]))])
}

fn mean_abs(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let sizes = g.abs(inputs[0])?;
    mean(g, call, &[sizes])
}

fn rms(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let squares = g.mul(inputs[0], inputs[0])?;
    let mean = mean(g, call, &[squares])?[0];
    Ok(vec![g.sqrt(mean)?])
}

/// `-Σ p log p`, in which a probability of 0 counts for nothing.
fn entropy(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let p = inputs[0];
    let terms = expression!(g, mul(p, log(select(equal(p, 0.0), 1.0, p))));
    let sum = g.op("sum", &[terms], call.attrs())?;
    Ok(vec![expression!(g, sub(0.0, sum))])
}

/// The sum of `a * b` over all the pairs: along each row, then over a tensor's rows, then over the tensors.
pub fn total_of_products(
    g: &mut Graph,
    pairs: impl IntoIterator<Item = (Value, Value)>,
) -> Result<Value> {
    let rows = |(a, b)| {
        let (a, b) = (as_matrix(g, a)?, as_matrix(g, b)?);
        let rows = g.mul_sum(a, b)?;
        sum_kept(g, rows)
    };
    let parts = pairs.into_iter().map(rows).collect::<Result<Vec<_>>>()?;
    sum_of_parts(g, &parts)
}

fn total_abs(g: &mut Graph, tensors: impl Iterator<Item = Value>) -> Result<Value> {
    let rows = |x| {
        let x = as_matrix(g, x)?;
        let rows = expression!(g, sum(abs(x)));
        sum_kept(g, rows)
    };
    let parts = tensors.map(rows).collect::<Result<Vec<_>>>()?;
    sum_of_parts(g, &parts)
}

fn sum_kept(g: &mut Graph, x: Value) -> Result<Value> {
    super::last_axis::reduce(g, "sum", x)
}

fn sum_of_parts(g: &mut Graph, parts: &[Value]) -> Result<Value> {
    let parts = g.concat(parts, 0)?;
    g.sum(parts, 0)
}

/// `[rows, last axis]`.
pub(super) fn as_matrix(g: &mut Graph, x: Value) -> Result<Value> {
    let ty = g.ty(x)?;
    let shape = [ty.shape().iter().rev().skip(1).product(), ty.row_len()];
    g.reshape(x, &shape)
}

/// The inputs as weights and their gradients.
fn pairs(call: &Call, inputs: &[Value]) -> Result<Vec<(Value, Value)>> {
    common_dtype(call.inputs(), &[F32])?;
    let (pairs, rest) = call.inputs().as_chunks();
    let alternate = rest.is_empty() && pairs.iter().all(|[weight, gradient]| weight == gradient);
    ensure!(alternate, "each weight must be followed by a gradient of its shape");
    Ok(inputs.as_chunks().0.iter().map(|&[weight, gradient]| (weight, gradient)).collect())
}

/// `|Σ w·g| / Σ w²`.
fn alignment(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let pairs = pairs(call, inputs)?;
    let along = total_of_products(g, pairs.iter().copied())?;
    let square = total_of_products(g, pairs.iter().map(|&(w, _)| (w, w)))?;
    Ok(vec![expression!(g, div(abs(along), maximum(square, [FLOOR])))])
}

/// `mean|g| / mean|w| × (1 - H / ln K)`. The K features are the columns of all the gradients.
fn l1_rate(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let pairs = pairs(call, inputs)?;
    let count = (call.inputs().iter().map(TensorType::len).sum::<usize>() / 2) as f32;
    let weights = total_abs(g, pairs.iter().map(|&(w, _)| w))?;
    let gradients = total_abs(g, pairs.iter().map(|&(_, gradient)| gradient))?;
    let ratio =
        expression!(g, div(div(gradients, [count]), maximum(div(weights, [count]), [FLOOR])));

    let norms = |&(_, gradient): &(Value, Value)| {
        let rows = as_matrix(g, gradient)?;
        let columns = g.transpose(rows, &[1, 0])?;
        Ok(expression!(g, sqrt(mul_sum(columns, columns))))
    };
    let norms = pairs.iter().map(norms).collect::<Result<Vec<_>>>()?;
    let norms = g.concat(&norms, 0)?;
    let features = g.ty(norms)?.len() as f32;
    let spread = expression!(g, entropy(div(norms, maximum(sum(norms), [FLOOR]))));
    let evenness = expression!(g, div(spread, maximum(log([features]), [FLOOR])));
    Ok(vec![expression!(g, mul(ratio, sub(1.0, evenness)))])
}

register_op! {
    const { Formula::new("mean", 1..=1, mean).with(ATTRIBUTES) },
    const { Formula::new("mean_abs", 1..=1, mean_abs).with(ATTRIBUTES) },
    const { Formula::new("rms", 1..=1, rms).with(ATTRIBUTES) },
    const { Formula::new("entropy", 1..=1, entropy).with(ATTRIBUTES) },
    const { Formula::new("alignment", 2..=usize::MAX, alignment) },
    const { Formula::new("l1_rate", 2..=usize::MAX, l1_rate) },
}
