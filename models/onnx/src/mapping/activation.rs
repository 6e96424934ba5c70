//! Activations.

use super::arithmetic::alike_values;
use super::functions::{expm1, log1p};
use super::prelude::*;
use super::{Mapping, op};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Relu", 6, 1, "", "`relu`", One(relu)),
    op("LeakyRelu", 6, 1, "alpha", "`leaky_relu`", Float(|g, n, x| g.leaky_relu(x, n.float("alpha", 0.01)?))),
    op("PRelu", 7, 2, "", "`x < 0 ? x * slope : x`", Float(prelu)),
    op("ThresholdedRelu", 10, 1, "alpha", "`alpha < x ? x : 0`", Float(thresholded_relu)),
    op("Shrink", 9, 1, "bias lambd", "`x < -lambd ? x + bias : lambd < x ? x - bias : 0`, for floats", Float(shrink)),
    op("Elu", 6, 1, "alpha", "`x < 0 ? alpha * Expm1(x) : x`", Float(|g, n, x| elu(g, x, x, n.float("alpha", 1.0)?))),
    op("Celu", 12, 1, "alpha", "`x < 0 ? alpha * Expm1(x / alpha) : x`", Float(celu)),
    op("Selu", 6, 1, "alpha gamma", "`gamma * Elu(x)`", Float(selu)),
    op("Sigmoid", 6, 1, "", "`sigmoid`", Float(|g, _, x| g.sigmoid(x))),
    op("HardSigmoid", 6, 1, "alpha beta", "`maximum(minimum(x * alpha + beta, 1), 0)`", Float(|g, n, x| hard_sigmoid(g, x, n.float("alpha", 0.2)?, n.float("beta", 0.5)?))),
    op("HardSwish", 14, 1, "", "`x * HardSigmoid(x)`", Float(hard_swish)),
    op("Softplus", 1, 1, "", "`relu(x) + Log1p(exp(-a))`", Float(|g, _, x| softplus(g, x))),
    op("Softsign", 1, 1, "", "`x / (1 + a)`", Float(|g, _, x| Ok(expression!(g, div(x, add(1.0, abs(x))))))),
    op("Mish", 18, 1, "", "`x * tanh(Softplus(x))`", Float(mish)),
    op("Swish", 24, 1, "alpha", "`x * sigmoid(alpha * x)`", Float(swish)),
    op("Gelu", 20, 1, "approximate", "`gelu`", Float(gelu)),
    op("SwiGLU", 28, 2, "alpha", "`Swish(A) * B`", Float(|g, n, x| gated(g, n, x, swish))),
    op("GeGLU", 29, 2, "approximate", "`gelu(A) * B`", Float(|g, n, x| gated(g, n, x, gelu))),
];

type Activation = fn(&mut Builder<'_>, &Node<'_>, Value) -> Result<Value>;

fn relu(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (element, values) = alike_values(g, n, 1)?;
    let x = values[0];
    let y = if element.is_float() { g.relu(x)? } else { expression!(g, maximum(x, 0)) };
    g.moved(element, y)
}

fn prelu(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    shape::expect_broadcast(&n.input(1)?.shape, &n.input(0)?.shape)?;
    let slope = g.value(n.input(1)?)?;
    Ok(expression!(g, select(less(x, 0.0), mul(x, slope), x)))
}

fn thresholded_relu(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    Ok(expression!(g, select(less([n.float("alpha", 1.0)?], x), x, 0.0)))
}

fn shrink(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let bias = g.scalar(n.float("bias", 0.0)?);
    let limit = n.float("lambd", 0.5)?;
    Ok(expression!(
        g,
        select(less(x, [-limit]), add(x, bias), select(less([limit], x), sub(x, bias), 0.0))
    ))
}

fn elu(g: &mut Builder<'_>, x: Value, exponent: Value, alpha: f32) -> Result<Value> {
    let curve = expm1(g, exponent)?;
    Ok(expression!(g, select(less(x, 0.0), mul([alpha], curve), x)))
}

fn celu(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let alpha = n.float("alpha", 1.0)?;
    let exponent = expression!(g, div(x, [alpha]));
    elu(g, x, exponent, alpha)
}

fn selu(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    let elu = elu(g, x, x, n.float("alpha", 1.673_263_2)?)?;
    Ok(expression!(g, mul([n.float("gamma", 1.050_701)?], elu)))
}

fn hard_sigmoid(g: &mut Builder<'_>, x: Value, alpha: f32, beta: f32) -> Result<Value> {
    Ok(expression!(g, maximum(minimum(add(mul(x, [alpha]), [beta]), 1.0), 0.0)))
}

fn hard_swish(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    let gate = hard_sigmoid(g, x, 1.0 / 6.0, 0.5)?;
    g.mul(x, gate)
}

fn softplus(g: &mut Builder<'_>, x: Value) -> Result<Value> {
    let small = expression!(g, exp(neg(abs(x))));
    let log = log1p(g, small)?;
    Ok(expression!(g, add(relu(x), log)))
}

fn mish(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    let softplus = softplus(g, x)?;
    Ok(expression!(g, mul(x, tanh(softplus))))
}

fn swish(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    Ok(expression!(g, mul(x, sigmoid(mul([n.float("alpha", 1.0)?], x)))))
}

fn gelu(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    g.op(
        "gelu",
        &[x],
        &Attrs::new().with("approximate", n.choice("approximate", &["none", "tanh"])?),
    )
}

fn gated(g: &mut Builder<'_>, n: &Node<'_>, x: Value, activation: Activation) -> Result<Value> {
    ensure!(n.input(0)?.shape == n.input(1)?.shape, "its inputs must have one shape");
    let gate = activation(g, n, x)?;
    let linear = g.value(n.input(1)?)?;
    g.mul(gate, linear)
}
