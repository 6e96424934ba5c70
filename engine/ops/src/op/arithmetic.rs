//! The arithmetic of rule 1, with `maximum` and `minimum`.

use super::elementwise::{Elementwise, Rule, Slope};
use super::prelude::*;

const fn arithmetic(
    name: &'static str,
    inputs: usize,
    accepts: &'static [DType],
    slope: Slope,
    rule: Rule,
) -> Elementwise {
    Elementwise { name, inputs, accepts, gives: None, rule: Some(rule), slope: Some(slope) }
}

register_op! {
    const { arithmetic("add", 2, &[F32, I32], slope::add, |r, x| r.round(x[0] + x[1])) },
    const { arithmetic("sub", 2, &[F32, I32], slope::sub, |r, x| r.round(x[0] + -x[1])) },
    const { arithmetic("mul", 2, &[F32, I32], slope::mul, |r, x| r.round(x[0] * x[1])) },
    const { arithmetic("div", 2, &[F32], slope::div, |r, x| r.divide(x[0], x[1])) },
    // A bounded kernel may round the product too.
    const { arithmetic("fma", 3, &[F32], slope::mul, |r, x| r.round(r.round(x[0] * x[1]) + x[2])) },
    // Hardware often forms a root from a reciprocal root, so it gets a quotient's slack.
    const { arithmetic("sqrt", 1, &[F32], slope::sqrt, |r, x| r.within(2.0, x[0].map_from_zero(f64::sqrt))) },
    const { arithmetic("neg", 1, &[F32, I32], slope::neg, |_, x| -x[0]) },
    const { arithmetic("abs", 1, &[F32, I32], slope::abs, |_, x| x[0].max(-x[0]).max(Interval::point(0.0))) },
    const { arithmetic("maximum", 2, &[F32, I32], slope::extreme, |_, x| x[0].max(x[1])) },
    const { arithmetic("minimum", 2, &[F32, I32], slope::extreme, |_, x| -(-x[0]).max(-x[1])) },
}

/// The [`Slope`] of each op.
mod slope {
    use crate::op::prelude::*;

    pub(super) fn add(_: &mut Graph, _: usize, _: &[Value], _: Value, up: Value) -> Result<Value> {
        Ok(up)
    }

    pub(super) fn sub(g: &mut Graph, i: usize, _: &[Value], _: Value, up: Value) -> Result<Value> {
        if i == 0 { Ok(up) } else { g.neg(up) }
    }

    /// It serves `fma` too.
    pub(super) fn mul(g: &mut Graph, i: usize, x: &[Value], _: Value, up: Value) -> Result<Value> {
        if i == 2 { Ok(up) } else { g.mul(up, x[1 - i]) }
    }

    pub(super) fn div(g: &mut Graph, i: usize, x: &[Value], y: Value, up: Value) -> Result<Value> {
        let quotient = g.div(up, x[1])?;
        Ok(if i == 0 { quotient } else { expression!(g, neg(mul(quotient, y))) })
    }

    pub(super) fn sqrt(g: &mut Graph, _: usize, _: &[Value], y: Value, up: Value) -> Result<Value> {
        Ok(expression!(g, div(up, add(y, y))))
    }

    pub(super) fn neg(g: &mut Graph, _: usize, _: &[Value], _: Value, up: Value) -> Result<Value> {
        g.neg(up)
    }

    pub(super) fn abs(g: &mut Graph, _: usize, x: &[Value], _: Value, up: Value) -> Result<Value> {
        let x = x[0];
        Ok(expression!(g, select(equal(x, 0.0), 0.0, select(less(x, 0.0), neg(up), up))))
    }

    /// Equal inputs get half each.
    pub(super) fn extreme(
        g: &mut Graph,
        i: usize,
        x: &[Value],
        y: Value,
        up: Value,
    ) -> Result<Value> {
        let (own, other) = (x[i], x[1 - i]);
        Ok(expression!(g, select(equal(own, y), select(equal(other, y), mul(up, 0.5), up), 0.0)))
    }
}
