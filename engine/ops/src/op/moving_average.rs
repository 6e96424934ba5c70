//! A moving average that follows a change quickly and noise slowly.
//!
//! On noise, the variance V about the mean and half the variance D of successive differences are equal. After
//! a change V is the larger. So `1 - D/V` is the share of the variance that is signal: a Wiener gain.

use super::formula::Formula;
use super::last_axis::unstack;
use super::prelude::*;

const SMOOTHING: f32 = 1.0 / 16.0;
const LEAST_GAIN: f32 = 1.0 / 64.0;

/// From slots `[4, ..]`, samples `[..]` and optional resets, to the next slots, the means and the gains.
///
/// A slot holds its mean, V, D and last sample. Zeros are an empty slot.
fn moving_average(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(&call.inputs()[..2], &[F32])?;
    let (x, shape) = (inputs[1], call.inputs()[1].shape());
    let wanted = [&[4], shape].concat();
    ensure!(call.inputs()[0].shape() == wanted, "the slots must have shape {wanted:?}");
    let mut slots = inputs[0];
    if let Some(&reset) = inputs.get(2) {
        shape::expect_broadcast(call.inputs()[2].shape(), shape)?;
        slots = expression!(g, select(reset, 0.0, slots));
    }
    let [mean, v, d, last] = unstack(g, slots)?;

    let (error, change) = (g.sub(x, mean)?, g.sub(x, last)?);
    let v_next = expression!(g, fma(sub(mul(error, error), v), [SMOOTHING], v));
    let d_next = expression!(g, fma(sub(mul(mul(change, change), 0.5), d), [SMOOTHING], d));
    let share = expression!(g, select(less(d_next, v_next), sub(1.0, div(d_next, v_next)), 0.0));
    let gain = expression!(g, maximum(share, [LEAST_GAIN]));
    let mean_next = g.fma(gain, error, mean)?;

    let is_first = expression!(g, equal(last, 0.0));
    let size = g.abs(x)?;
    let counts = expression!(g, bitwise_and(less(0.0, size), less(size, [f32::INFINITY])));
    let (zero, one) = (g.scalar(0.0), g.scalar(1.0));
    let choices = [
        [x, mean_next, mean],
        [zero, v_next, v],
        [zero, d_next, d],
        [x, x, last],
        [one, gain, zero],
    ];
    let mut chosen = Vec::new();
    for [first, later, ignored] in choices {
        chosen.push(expression!(g, select(counts, select(is_first, first, later), ignored)));
    }
    let row = [&[1], shape].concat();
    let rows = chosen[..4].iter().map(|&part| g.reshape(part, &row)).collect::<Result<Vec<_>>>()?;
    Ok(vec![g.concat(&rows, 0)?, chosen[0], chosen[4]])
}

register_op!(const { Formula::new("moving_average", 2..=3, moving_average) });
