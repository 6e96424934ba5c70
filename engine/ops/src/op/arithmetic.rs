//! The operations of rule 1 (arithmetic), with `maximum` and `minimum`.

use super::elementwise::{ElementBound, Elementwise, Gradient};
use super::prelude::*;

const fn arithmetic(
    name: &'static str,
    inputs: usize,
    accepts: &'static [DType],
    gradient: Gradient,
    element_bound: ElementBound,
) -> Elementwise {
    Elementwise {
        name,
        inputs,
        accepts,
        output_dtype: None,
        element_bound: Some(element_bound),
        gradient: Some(gradient),
    }
}

register_op! {
    const { arithmetic("add", 2, &[F32, I32], gradient::add, bound::add) },
    const { arithmetic("sub", 2, &[F32, I32], gradient::sub, bound::sub) },
    const { arithmetic("mul", 2, &[F32, I32], gradient::mul, bound::mul) },
    const { arithmetic("div", 2, &[F32], gradient::div, bound::div) },
    const { arithmetic("fma", 3, &[F32], gradient::fma, bound::fma) },
    const { arithmetic("sqrt", 1, &[F32], gradient::sqrt, bound::sqrt) },
    const { arithmetic("neg", 1, &[F32, I32], gradient::neg, bound::neg) },
    const { arithmetic("abs", 1, &[F32, I32], gradient::abs, bound::abs) },
    const { arithmetic("maximum", 2, &[F32, I32], gradient::extremum, bound::maximum) },
    const { arithmetic("minimum", 2, &[F32, I32], gradient::extremum, bound::minimum) },
}

/// The [`Gradient`] of each op.
mod gradient {
    use crate::op::elementwise::Partial;
    use crate::op::prelude::*;

    pub(super) fn add(_: &mut Graph, Partial { dy, .. }: Partial) -> Result<Value> {
        Ok(dy)
    }

    pub(super) fn sub(g: &mut Graph, Partial { input, dy, .. }: Partial) -> Result<Value> {
        if input == 0 { Ok(dy) } else { g.neg(dy) }
    }

    pub(super) fn mul(g: &mut Graph, Partial { input, x, dy, .. }: Partial) -> Result<Value> {
        g.mul(dy, x[1 - input])
    }

    pub(super) fn fma(g: &mut Graph, partial: Partial) -> Result<Value> {
        if partial.input == 2 { add(g, partial) } else { mul(g, partial) }
    }

    pub(super) fn div(g: &mut Graph, Partial { input, x, y, dy }: Partial) -> Result<Value> {
        let quotient = g.div(dy, x[1])?;
        Ok(if input == 0 { quotient } else { expression!(g, neg(mul(quotient, y))) })
    }

    pub(super) fn sqrt(g: &mut Graph, Partial { y, dy, .. }: Partial) -> Result<Value> {
        Ok(expression!(g, div(dy, add(y, y))))
    }

    pub(super) fn neg(g: &mut Graph, Partial { dy, .. }: Partial) -> Result<Value> {
        g.neg(dy)
    }

    /// The subgradient at zero is 0.
    pub(super) fn abs(g: &mut Graph, Partial { x, dy, .. }: Partial) -> Result<Value> {
        let x = x[0];
        Ok(expression!(g, select(equal(x, 0.0), 0.0, select(less(x, 0.0), neg(dy), dy))))
    }

    /// The input that was chosen gets the gradient. Equal inputs get half each.
    pub(super) fn extremum(g: &mut Graph, Partial { input, x, y, dy }: Partial) -> Result<Value> {
        let own = x[input];
        let other = x[1 - input];
        Ok(expression!(g, select(equal(own, y), select(equal(other, y), mul(dy, 0.5), dy), 0.0)))
    }
}

/// The [`ElementBound`] of each op.
mod bound {
    use crate::bound::{Interval, Rounding};

    pub(super) fn add(rounding: &Rounding, x: &[Interval]) -> Interval {
        rounding.round(x[0] + x[1])
    }

    pub(super) fn sub(rounding: &Rounding, x: &[Interval]) -> Interval {
        rounding.round(x[0] + -x[1])
    }

    pub(super) fn mul(rounding: &Rounding, x: &[Interval]) -> Interval {
        rounding.round(x[0] * x[1])
    }

    pub(super) fn div(rounding: &Rounding, x: &[Interval]) -> Interval {
        rounding.divide(x[0], x[1])
    }

    /// A bounded kernel may round the product too.
    pub(super) fn fma(rounding: &Rounding, x: &[Interval]) -> Interval {
        rounding.round(rounding.round(x[0] * x[1]) + x[2])
    }

    /// Hardware often forms a root from a reciprocal root, so `sqrt` gets a quotient's slack.
    pub(super) fn sqrt(rounding: &Rounding, x: &[Interval]) -> Interval {
        rounding.within(2.0, x[0].map_from_zero(f64::sqrt))
    }

    pub(super) fn neg(_: &Rounding, x: &[Interval]) -> Interval {
        -x[0]
    }

    pub(super) fn abs(_: &Rounding, x: &[Interval]) -> Interval {
        x[0].max(-x[0]).max(Interval::point(0.0))
    }

    pub(super) fn maximum(_: &Rounding, x: &[Interval]) -> Interval {
        x[0].max(x[1])
    }

    pub(super) fn minimum(_: &Rounding, x: &[Interval]) -> Interval {
        -(-x[0]).max(-x[1])
    }
}
