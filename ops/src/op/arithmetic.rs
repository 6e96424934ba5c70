//! The arithmetic of rule 1, with `maximum` and `minimum`.

use super::elementwise::{Elementwise, Rule};
use super::prelude::*;

const fn arithmetic(
    name: &'static str,
    inputs: usize,
    accepts: &'static [DType],
    rule: Rule,
) -> Elementwise {
    Elementwise { name, inputs, accepts, gives: None, rule: Some(rule) }
}

register_op! {
    const { arithmetic("add", 2, &[F32, I32], |r, x| r.round(x[0] + x[1])) },
    const { arithmetic("sub", 2, &[F32, I32], |r, x| r.round(x[0] + -x[1])) },
    const { arithmetic("mul", 2, &[F32, I32], |r, x| r.round(x[0] * x[1])) },
    const { arithmetic("div", 2, &[F32], |r, x| r.divide(x[0], x[1])) },
    // A bounded kernel may round the product too.
    const { arithmetic("fma", 3, &[F32], |r, x| r.round(r.round(x[0] * x[1]) + x[2])) },
    // Hardware often forms a root from a reciprocal root, so it gets a quotient's slack.
    const { arithmetic("sqrt", 1, &[F32], |r, x| r.within(2.0, x[0].map_from_zero(f64::sqrt))) },
    const { arithmetic("neg", 1, &[F32, I32], |_, x| -x[0]) },
    const { arithmetic("abs", 1, &[F32, I32], |_, x| x[0].max(-x[0]).max(Interval::point(0.0))) },
    const { arithmetic("maximum", 2, &[F32, I32], |_, x| x[0].max(x[1])) },
    const { arithmetic("minimum", 2, &[F32, I32], |_, x| -(-x[0]).max(-x[1])) },
}
