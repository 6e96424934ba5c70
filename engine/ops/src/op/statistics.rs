//! Means, entropy, and how a group of weights relates to its gradients.

use super::formula::Formula;
use super::last_axis::reduce;
use super::prelude::*;
use super::reduce::ATTRIBUTES;

/// Denominators are kept at least this large.
const MIN_DENOMINATOR: f32 = 1e-8;

fn mean(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let sum = g.op("sum", inputs, call.attrs())?;
    let count = call.inputs()[0].len().checked_div(g.ty(sum)?.len()).unwrap_or(1);
    Ok(vec![expression!(g, div(sum, [count as f32]))])
}

fn mean_abs(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let magnitudes = g.abs(inputs[0])?;
    mean(g, call, &[magnitudes])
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
pub(crate) fn total_of_products(g: &mut Graph, a: &[Value], b: &[Value]) -> Result<Value> {
    let mut tensor_sums = Vec::new();
    for (&a, &b) in a.iter().zip(b) {
        let a = as_matrix(g, a)?;
        let b = as_matrix(g, b)?;
        let row_sums = g.mul_sum(a, b)?;
        tensor_sums.push(reduce(g, "sum", row_sums)?);
    }
    let tensor_sums = g.concat(&tensor_sums, 0)?;
    g.sum(tensor_sums, 0)
}

/// The sum of `|x|` over all the tensors, in the same order as [`total_of_products`].
fn total_abs(g: &mut Graph, tensors: &[Value]) -> Result<Value> {
    let mut tensor_sums = Vec::new();
    for &x in tensors {
        let x = as_matrix(g, x)?;
        let row_sums = expression!(g, sum(abs(x)));
        tensor_sums.push(reduce(g, "sum", row_sums)?);
    }
    let tensor_sums = g.concat(&tensor_sums, 0)?;
    g.sum(tensor_sums, 0)
}

/// Reshapes a tensor to `[rows, last axis]`.
pub(super) fn as_matrix(g: &mut Graph, x: Value) -> Result<Value> {
    let ty = g.ty(x)?;
    let rows = ty.shape().iter().rev().skip(1).product();
    let shape = [rows, ty.row_len()];
    g.reshape(x, &shape)
}

/// Separates inputs that alternate between a weight and its gradient.
fn weights_and_gradients(call: &Call, inputs: &[Value]) -> Result<(Vec<Value>, Vec<Value>)> {
    common_dtype(call.inputs(), &[F32])?;
    let (pairs, rest) = call.inputs().as_chunks();
    let alternate = rest.is_empty() && pairs.iter().all(|[weight, gradient]| weight == gradient);
    ensure!(alternate, "each weight must be followed by a gradient of its shape");
    Ok(inputs.as_chunks().0.iter().map(|&[weight, gradient]| (weight, gradient)).unzip())
}

/// `|Σ w·g| / Σ w²`.
fn alignment(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let (weights, gradients) = weights_and_gradients(call, inputs)?;
    let dot = total_of_products(g, &weights, &gradients)?;
    let squared_norm = total_of_products(g, &weights, &weights)?;
    Ok(vec![expression!(g, div(abs(dot), maximum(squared_norm, [MIN_DENOMINATOR])))])
}

/// `mean|g| / mean|w| × (1 - H / ln K)`, where H is the entropy of the normalised norms of all K gradient columns.
fn l1_rate(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let (weights, gradients) = weights_and_gradients(call, inputs)?;
    let count = (call.inputs().iter().map(TensorType::len).sum::<usize>() / 2) as f32;
    let weight_total = total_abs(g, &weights)?;
    let gradient_total = total_abs(g, &gradients)?;
    let gradient_mean = expression!(g, div(gradient_total, [count]));
    let weight_mean = expression!(g, div(weight_total, [count]));
    let ratio = expression!(g, div(gradient_mean, maximum(weight_mean, [MIN_DENOMINATOR])));

    let mut norms = Vec::new();
    for gradient in gradients {
        let rows = as_matrix(g, gradient)?;
        let columns = g.transpose(rows, &[1, 0])?;
        norms.push(expression!(g, sqrt(mul_sum(columns, columns))));
    }
    let norms = g.concat(&norms, 0)?;
    let column_count = g.ty(norms)?.len() as f32;
    let entropy = expression!(g, entropy(div(norms, maximum(sum(norms), [MIN_DENOMINATOR]))));
    let evenness = expression!(g, div(entropy, maximum(log([column_count]), [MIN_DENOMINATOR])));
    Ok(vec![expression!(g, mul(ratio, sub(1.0, evenness)))])
}

register_op! {
    const { Formula::new("mean", 1..=1, mean).with_attributes(ATTRIBUTES) },
    const { Formula::new("mean_abs", 1..=1, mean_abs).with_attributes(ATTRIBUTES) },
    const { Formula::new("rms", 1..=1, rms).with_attributes(ATTRIBUTES) },
    const { Formula::new("entropy", 1..=1, entropy).with_attributes(ATTRIBUTES) },
    const { Formula::new("alignment", 2..=usize::MAX, alignment) },
    const { Formula::new("l1_rate", 2..=usize::MAX, l1_rate) },
}
