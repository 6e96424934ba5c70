//! The gradients of the functions and activations, from the input, the output and the output's gradient.

use super::prelude::*;

const TWO_OVER_ROOT_PI: f32 = f32::from_bits(0x3f90_6ebb);
const ROOT_HALF: f32 = f32::from_bits(0x3f35_04f3);
const ONE_OVER_ROOT_TAU: f32 = f32::from_bits(0x3ecc_422a);
const ROOT_TWO_OVER_PI: f32 = f32::from_bits(0x3f4c_422a);
const CUBIC: f32 = f32::from_bits(0x3d37_2713);

pub(super) fn exp(g: &mut Graph, [_, y, up]: [Value; 3]) -> Result<Value> {
    Ok(expression!(g, mul(up, y)))
}

pub(super) fn log(g: &mut Graph, [x, _, up]: [Value; 3]) -> Result<Value> {
    Ok(expression!(g, div(up, x)))
}

pub(super) fn tanh(g: &mut Graph, [_, y, up]: [Value; 3]) -> Result<Value> {
    Ok(expression!(g, mul(up, fma(neg(y), y, 1.0))))
}

pub(super) fn erf(g: &mut Graph, [x, _, up]: [Value; 3]) -> Result<Value> {
    Ok(expression!(g, mul(up, mul(exp(neg(mul(x, x))), [TWO_OVER_ROOT_PI]))))
}

pub(super) fn sin(g: &mut Graph, [x, _, up]: [Value; 3]) -> Result<Value> {
    Ok(expression!(g, mul(up, cos(x))))
}

pub(super) fn cos(g: &mut Graph, [x, _, up]: [Value; 3]) -> Result<Value> {
    Ok(expression!(g, neg(mul(up, sin(x)))))
}

pub(super) fn sigmoid(g: &mut Graph, [_, y, up]: [Value; 3]) -> Result<Value> {
    Ok(expression!(g, mul(up, mul(y, sub(1.0, y)))))
}

pub(super) fn silu(g: &mut Graph, [x, _, up]: [Value; 3]) -> Result<Value> {
    let s = g.sigmoid(x)?;
    Ok(expression!(g, mul(up, mul(s, fma(x, sub(1.0, s), 1.0)))))
}

pub(super) fn relu(g: &mut Graph, [x, _, up]: [Value; 3]) -> Result<Value> {
    Ok(expression!(g, select(less_equal(x, 0.0), 0.0, up)))
}

pub(super) fn gelu_erf(g: &mut Graph, [x, _, up]: [Value; 3]) -> Result<Value> {
    let gate = expression!(g, mul(add(erf(mul(x, [ROOT_HALF])), 1.0), 0.5));
    let density = expression!(g, mul(exp(mul(mul(x, x), [-0.5])), [ONE_OVER_ROOT_TAU]));
    Ok(expression!(g, mul(up, fma(x, density, gate))))
}

pub(super) fn gelu_tanh(g: &mut Graph, [x, _, up]: [Value; 3]) -> Result<Value> {
    // Past 16 the slope is exactly 0 or 1, and the cubic would overflow in the end.
    let x = expression!(g, minimum(maximum(x, [-16.0]), 16.0));
    let square = expression!(g, mul(mul(x, x), [CUBIC]));
    let t = expression!(g, tanh(mul(fma(square, x, x), [ROOT_TWO_OVER_PI])));
    let inner =
        expression!(g, mul(mul(fma(square, 3.0, 1.0), [ROOT_TWO_OVER_PI]), fma(neg(t), t, 1.0)));
    Ok(expression!(g, mul(up, mul(fma(x, inner, add(t, 1.0)), 0.5))))
}
