//! Each op's gradient, against its pinned hash and against central differences of its f64 definition.

use isobit_core::{Attr, Attrs, DType, Graph, Result, Tensor, Value};
use isobit_ops::Ops;
use isobit_runtime::Device;

use super::pinned::{self, Vector};
use super::{Miss, Verdict};
use crate::oracle::{numbers, truth_at};

/// The stream of the weights that the loss gives the first output.
const WEIGHTS_STREAM: u32 = 100;
const STEP: f64 = 1e-6;
/// The error allowed, as a fraction of the input's largest gradient.
const TOLERANCE: f64 = 1e-5;

pub(crate) fn check(device: &Device) -> Verdict<usize> {
    let mut count = 0;
    // An `edge` is where differences do not apply: a kink, a rounding, or a gradient that is stopped.
    for (kind, is_smooth) in [("gradient", true), ("edge", false)] {
        for vector in pinned::vectors(Some(kind)) {
            let vector = vector?;
            let (weights, gradients) = run(device, &vector)?;
            if is_smooth {
                expect_differences(&vector, &weights, &gradients)?;
            }
            vector.expect(&gradients)?;
            count += 1;
        }
    }
    Ok(count)
}

fn is_float(dtype: DType) -> bool {
    dtype.widened() == DType::F32
}

/// Each output's weights in the loss, which are zeros for integers, and each float input's gradient.
fn run(device: &Device, vector: &Vector) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let mut g = Graph::new();
    let inputs: Vec<Value> = vector.inputs.iter().map(|input| g.constant(input.clone())).collect();
    let (mut loss, mut all_weights) = (g.scalar(0.0), Vec::new());
    for (output, stream) in
        g.apply_named(vector.op, &inputs, &vector.attrs)?.into_iter().zip(WEIGHTS_STREAM..)
    {
        let ty = g.ty(output)?.clone();
        if !is_float(ty.dtype()) {
            all_weights.push(Tensor::zeros(ty)?);
            continue;
        }
        let weights = pinned::uniform(ty.shape(), 1.0, stream)?;
        let constant = g.constant(weights.clone());
        let weighted = g.mul(output, constant)?;
        let flat = g.flatten(weighted)?;
        loss = isobit_ops::expression!(g, add(loss, sum(flat)));
        all_weights.push(weights);
    }
    let floats = inputs.iter().zip(&vector.inputs).filter(|(_, input)| is_float(input.dtype()));
    let floats: Vec<Value> = floats.map(|(&value, _)| value).collect();
    for (i, gradient) in g.gradients(loss, &floats)?.into_iter().enumerate() {
        g.output(&i.to_string(), gradient)?;
    }
    Ok((all_weights, device.compile(&g)?.run(&[])?))
}

fn expect_differences(vector: &Vector, weights: &[Tensor], gradients: &[Tensor]) -> Verdict {
    let floats = (0..vector.inputs.len()).filter(|&input| is_float(vector.inputs[input].dtype()));
    let mut values: Vec<Vec<f64>> = vector.inputs.iter().map(numbers).collect();
    let attrs = vector
        .attrs
        .iter()
        .fold(Attrs::new(), |all, (name, text)| all.with(name, typed(&text.to_string())));
    let factors: Vec<f64> = weights.iter().flat_map(numbers).collect();
    for (input, gradient) in floats.zip(gradients) {
        let loss = |values: &[Vec<f64>]| {
            let outputs = truth_at(vector.op, &vector.inputs, values, &attrs, weights);
            outputs.map_or(f64::NAN, |outputs| {
                outputs.concat().iter().zip(&factors).map(|(y, w)| y * w).sum()
            })
        };
        let expected = differences(&mut values, input, loss);
        expect_near(&numbers(gradient), &expected).map_err(|detail| {
            Miss::Failed("f64", format!("`{}`, input {input}: {detail}", vector.call))
        })?;
    }
    Ok(())
}

/// The f64 definitions share nothing with the ops, not even the kinds of their attributes.
fn typed(text: &str) -> Attr {
    let list =
        || text.split(',').map(|item| item.parse().ok()).collect::<Option<_>>().map(Attr::Ints);
    let single = text.parse().map(Attr::Bool).ok().or(text.parse().map(Attr::Int).ok());
    single.or_else(list).or(text.parse().map(Attr::Float).ok()).unwrap_or(text.into())
}

/// The central difference of `loss` for each element of one of its arguments.
pub(super) fn differences(
    values: &mut [Vec<f64>],
    which: usize,
    loss: impl Fn(&[Vec<f64>]) -> f64,
) -> Vec<f64> {
    let count = values[which].len();
    let derivative = |i: usize| {
        let centre = values[which][i];
        let [above, below] = [STEP, -STEP].map(|step| {
            values[which][i] = centre + step;
            loss(values)
        });
        values[which][i] = centre;
        (above - below) / (2.0 * STEP)
    };
    (0..count).map(derivative).collect()
}

/// A gradient of all zeros would show nothing, so it fails too.
pub(super) fn expect_near(got: &[f64], expected: &[f64]) -> std::result::Result<(), String> {
    let allowed = TOLERANCE * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
    match got
        .iter()
        .zip(expected)
        .map(|(got, expected)| (got - expected).abs() < allowed)
        .position(|near| !near)
    {
        Some(i) => Err(format!(
            "element {i} of the gradient is {:e}, but differences give {:e}",
            got[i], expected[i]
        )),
        None => Ok(()),
    }
}
