//! The gradients of the functions and activations: `dy` times each one's derivative.

use super::prelude::*;

const TWO_OVER_SQRT_PI: f32 = f32::from_bits(0x3f90_6ebb);
const SQRT_HALF: f32 = f32::from_bits(0x3f35_04f3);
const ONE_OVER_SQRT_TAU: f32 = f32::from_bits(0x3ecc_422a);
const SQRT_TWO_OVER_PI: f32 = f32::from_bits(0x3f4c_422a);
/// 0.044715, the coefficient of `x³` in GELU's tanh approximation.
const CUBIC: f32 = f32::from_bits(0x3d37_2713);

/// Builds the gradient of a function's input.
pub(super) type UnaryGradient = fn(&mut Graph, UnaryNode) -> Result<Value>;

/// A function's input, its output, and the output's gradient.
pub(super) struct UnaryNode {
    x: Value,
    y: Value,
    dy: Value,
}

impl UnaryNode {
    pub(super) fn of(backward: &Backward) -> Self {
        Self { x: backward.inputs()[0], y: backward.outputs()[0], dy: backward.upstream()[0] }
    }
}

pub(super) fn exp(g: &mut Graph, UnaryNode { y, dy, .. }: UnaryNode) -> Result<Value> {
    Ok(expression!(g, mul(dy, y)))
}

pub(super) fn log(g: &mut Graph, UnaryNode { x, dy, .. }: UnaryNode) -> Result<Value> {
    Ok(expression!(g, div(dy, x)))
}

pub(super) fn tanh(g: &mut Graph, UnaryNode { y, dy, .. }: UnaryNode) -> Result<Value> {
    Ok(expression!(g, mul(dy, fma(neg(y), y, 1.0))))
}

pub(super) fn erf(g: &mut Graph, UnaryNode { x, dy, .. }: UnaryNode) -> Result<Value> {
    Ok(expression!(g, mul(dy, mul(exp(neg(mul(x, x))), [TWO_OVER_SQRT_PI]))))
}

pub(super) fn sin(g: &mut Graph, UnaryNode { x, dy, .. }: UnaryNode) -> Result<Value> {
    Ok(expression!(g, mul(dy, cos(x))))
}

pub(super) fn cos(g: &mut Graph, UnaryNode { x, dy, .. }: UnaryNode) -> Result<Value> {
    Ok(expression!(g, neg(mul(dy, sin(x)))))
}

pub(super) fn sigmoid(g: &mut Graph, UnaryNode { y, dy, .. }: UnaryNode) -> Result<Value> {
    Ok(expression!(g, mul(dy, mul(y, sub(1.0, y)))))
}

pub(super) fn silu(g: &mut Graph, UnaryNode { x, dy, .. }: UnaryNode) -> Result<Value> {
    let gate = g.sigmoid(x)?;
    Ok(expression!(g, mul(dy, mul(gate, fma(x, sub(1.0, gate), 1.0)))))
}

pub(super) fn relu(g: &mut Graph, UnaryNode { x, dy, .. }: UnaryNode) -> Result<Value> {
    Ok(expression!(g, select(less_equal(x, 0.0), 0.0, dy)))
}

/// GELU is `x` times the normal distribution's CDF, so its derivative is `cdf + x · pdf`.
pub(super) fn gelu_erf(g: &mut Graph, UnaryNode { x, dy, .. }: UnaryNode) -> Result<Value> {
    let cdf = expression!(g, mul(add(erf(mul(x, [SQRT_HALF])), 1.0), 0.5));
    let pdf = expression!(g, mul(exp(mul(mul(x, x), [-0.5])), [ONE_OVER_SQRT_TAU]));
    Ok(expression!(g, mul(dy, fma(x, pdf, cdf))))
}

/// With `t = tanh(√(2/π) · (x + 0.044715 x³))`, the derivative is `(x · t' + t + 1) / 2`.
pub(super) fn gelu_tanh(g: &mut Graph, UnaryNode { x, dy, .. }: UnaryNode) -> Result<Value> {
    // Past ±16 the derivative is exactly 0 or 1, and clamping keeps the cubic from overflowing.
    let x = expression!(g, minimum(maximum(x, [-16.0]), 16.0));
    let square = expression!(g, mul(mul(x, x), [CUBIC]));
    let t = expression!(g, tanh(mul(fma(square, x, x), [SQRT_TWO_OVER_PI])));
    let inner_derivative = expression!(g, mul(fma(square, 3.0, 1.0), [SQRT_TWO_OVER_PI]));
    let t_derivative = expression!(g, mul(inner_derivative, fma(neg(t), t, 1.0)));
    Ok(expression!(g, mul(dy, mul(fma(x, t_derivative, add(t, 1.0)), 0.5))))
}
