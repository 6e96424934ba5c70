//! Elementary functions. Those of rule 6 (functions) are ops, and the rest are identities that avoid cancellation.

use std::f32::consts::LN_2;

use super::prelude::*;
use super::{Mapping, op, with_sign};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Exp", 6, 1, "", "`exp`", Float(|g, _, x| g.exp(x))),
    op("Log", 6, 1, "", "`log`", Float(|g, _, x| g.log(x))),
    op("Sqrt", 6, 1, "", "`sqrt`", Float(|g, _, x| g.sqrt(x))),
    op("Reciprocal", 6, 1, "", "`1 / x`", Float(|g, _, x| Ok(expression!(g, div(1.0, x))))),
    op("Erf", 9, 1, "", "`erf`", Float(|g, _, x| g.erf(x))),
    op("Sin", 7, 1, "", "`sin`", Float(|g, _, x| g.sin(x))),
    op("Cos", 7, 1, "", "`cos`", Float(|g, _, x| g.cos(x))),
    op("Tan", 7, 1, "", "`sin(x) / cos(x)`", Float(|g, _, x| Ok(expression!(g, div(sin(x), cos(x)))))),
    op("Atan", 7, 1, "", "`atan`", Float(|g, _, x| g.atan(x))),
    op("Asin", 7, 1, "", "`atan(x / sqrt((1 - x) * (1 + x)))`", Float(asin)),
    op("Acos", 7, 1, "", "`2 * atan(sqrt((1 - x) / (1 + x)))`", Float(acos)),
    op("Tanh", 6, 1, "", "`tanh`", Float(|g, _, x| g.tanh(x))),
    op("Sinh", 9, 1, "", "With `h = Expm1(a)`: `signed(a < 80 ? 0.5 * (h + h / (h + 1)) : half_exp(a), x)`", Float(sinh)),
    op("Cosh", 9, 1, "", "With `e = exp(a)`: `a < 80 ? 0.5 * (e + 1 / e) : half_exp(a)`", Float(cosh)),
    op("Asinh", 9, 1, "", "`signed(a < 4096 ? Log1p(a + a * a / (1 + sqrt(1 + a * a))) : log(a) + ln 2, x)`", Float(asinh)),
    op("Acosh", 9, 1, "", "With `t = x - 1`: `x < 4096 ? Log1p(t + sqrt(t) * sqrt(t + 2)) : log(x) + ln 2`", Float(acosh)),
    op("Atanh", 9, 1, "", "`signed(0.5 * Log1p((a + a) / (1 - a)), x)`", Float(atanh)),
    op("Log1p", 29, 1, "", "With `u = 1 + x`: `u = 1 or x = ∞ ? x : log(u) * (x / (u - 1))`", Float(|g, _, x| log1p(g, x))),
    op("Expm1", 29, 1, "", "With `t = tanh(x * 0.5)`: `a < 2^-24 ? x : a < 0.5 ? (t + t) / (1 - t) : exp(x) - 1`", Float(|g, _, x| expm1(g, x))),
    op("Floor", 6, 1, "", "`round`", Float(|g, _, x| g.round(x, "floor"))),
    op("Ceil", 6, 1, "", "`round`", Float(|g, _, x| g.round(x, "ceil"))),
    op("Round", 11, 1, "", "`round`", Float(|g, _, x| g.round(x, "nearest"))),
];

/// Kahan's method: the quotient cancels the rounding of `1 + x`.
pub(super) fn log1p(g: &mut Builder<'_>, x: Value) -> Result<Value> {
    let u = expression!(g, add(1.0, x));
    let is_own_result = expression!(g, bitwise_or(equal(u, 1.0), equal(x, [f32::INFINITY])));
    Ok(expression!(g, select(is_own_result, x, mul(log(u), div(x, sub(u, 1.0))))))
}

pub(super) fn expm1(g: &mut Builder<'_>, x: Value) -> Result<Value> {
    let a = g.abs(x)?;
    let t = expression!(g, tanh(mul(x, 0.5)));
    let general =
        expression!(g, select(less(a, 0.5), div(add(t, t), sub(1.0, t)), sub(exp(x), 1.0)));
    Ok(expression!(g, select(less(a, [f32::EPSILON / 2.0]), x, general)))
}

fn asin(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    Ok(expression!(g, atan(div(x, sqrt(mul(sub(1.0, x), add(1.0, x)))))))
}

fn acos(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    Ok(expression!(g, mul(2.0, atan(sqrt(div(sub(1.0, x), add(1.0, x)))))))
}

/// `e^a / 2`, which is finite a little beyond `e^a`.
fn half_exp(g: &mut Builder<'_>, a: Value) -> Result<Value> {
    let root = expression!(g, exp(mul(a, 0.5)));
    Ok(expression!(g, mul(mul(0.5, root), root)))
}

fn sinh(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    let a = g.abs(x)?;
    let h = expm1(g, a)?;
    let far = half_exp(g, a)?;
    let magnitude =
        expression!(g, select(less(a, 80.0), mul(0.5, add(h, div(h, add(h, 1.0)))), far));
    with_sign(g, magnitude, x)
}

fn cosh(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    let a = g.abs(x)?;
    let e = g.exp(a)?;
    let far = half_exp(g, a)?;
    Ok(expression!(g, select(less(a, 80.0), mul(0.5, add(e, div(1.0, e))), far)))
}

fn asinh(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    let a = g.abs(x)?;
    let square = g.mul(a, a)?;
    let excess = expression!(g, add(a, div(square, add(1.0, sqrt(add(1.0, square))))));
    let near = log1p(g, excess)?;
    let magnitude = expression!(g, select(less(a, 4096.0), near, add(log(a), [LN_2])));
    with_sign(g, magnitude, x)
}

fn acosh(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    let t = expression!(g, sub(x, 1.0));
    let excess = expression!(g, add(t, mul(sqrt(t), sqrt(add(t, 2.0)))));
    let near = log1p(g, excess)?;
    Ok(expression!(g, select(less(x, 4096.0), near, add(log(x), [LN_2]))))
}

fn atanh(g: &mut Builder<'_>, _: &Node<'_>, x: Value) -> Result<Value> {
    let a = g.abs(x)?;
    let excess = expression!(g, div(add(a, a), sub(1.0, a)));
    let log = log1p(g, excess)?;
    let magnitude = expression!(g, mul(0.5, log));
    with_sign(g, magnitude, x)
}
