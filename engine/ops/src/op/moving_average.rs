//! A moving average that follows a change quickly and noise slowly.
//!
//! On noise, the variance V about the mean and half the variance D of successive differences are equal. After
//! a change V is the larger. So `1 - D/V` is the fraction of the variance that is signal: a Wiener gain.

use super::formula::Formula;
use super::last_axis::unstack;
use super::prelude::*;

/// The weight of a new sample in the running estimates of V and D.
const SMOOTHING: f32 = 1.0 / 16.0;
/// The mean always moves at least this fraction of the way to a new sample.
const MIN_GAIN: f32 = 1.0 / 64.0;

/// Takes slots `[4, ..]`, samples `[..]` and optional resets, and gives the next slots, the means and the gains.
///
/// A slot holds its mean, V, D and last sample. Zeros are an empty slot.
fn moving_average(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(&call.inputs()[..2], &[F32])?;
    let x = inputs[1];
    let shape = call.inputs()[1].shape();
    let wanted = [&[4], shape].concat();
    ensure!(call.inputs()[0].shape() == wanted, "the slots must have shape {wanted:?}");
    let mut slots = inputs[0];
    if let Some(&reset) = inputs.get(2) {
        shape::expect_broadcast(call.inputs()[2].shape(), shape)?;
        slots = expression!(g, select(reset, 0.0, slots));
    }
    let [mean, v, d, last] = unstack(g, slots)?;

    let error = g.sub(x, mean)?;
    let change = g.sub(x, last)?;
    let v_next = expression!(g, fma(sub(mul(error, error), v), [SMOOTHING], v));
    let d_next = expression!(g, fma(sub(mul(mul(change, change), 0.5), d), [SMOOTHING], d));
    let signal = expression!(g, select(less(d_next, v_next), sub(1.0, div(d_next, v_next)), 0.0));
    let gain = expression!(g, maximum(signal, [MIN_GAIN]));
    let mean_next = g.fma(gain, error, mean)?;

    let is_first = expression!(g, equal(last, 0.0));
    let magnitude = g.abs(x)?;
    let is_valid =
        expression!(g, bitwise_and(less(0.0, magnitude), less(magnitude, [f32::INFINITY])));
    let zero = g.scalar(0.0);
    let one = g.scalar(1.0);
    // Chooses between the values for a slot's first sample, for a later one, and for a sample that is ignored.
    let mut choose = |first: Value, later: Value, ignored: Value| -> Result<Value> {
        Ok(expression!(g, select(is_valid, select(is_first, first, later), ignored)))
    };
    let mean = choose(x, mean_next, mean)?;
    let v = choose(zero, v_next, v)?;
    let d = choose(zero, d_next, d)?;
    let last = choose(x, x, last)?;
    let gain = choose(one, gain, zero)?;

    let row_shape = [&[1], shape].concat();
    let mut rows = Vec::new();
    for field in [mean, v, d, last] {
        rows.push(g.reshape(field, &row_shape)?);
    }
    Ok(vec![g.concat(&rows, 0)?, mean, gain])
}

register_op!(const { Formula::new("moving_average", 2..=3, moving_average) });
