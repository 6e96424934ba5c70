//! Comparisons. As in IEEE 754, -0 equals +0 and NaN is unordered.

use super::elementwise::{Elementwise, Rule, output_shape};
use super::prelude::*;

const fn comparison(name: &'static str, rule: Rule) -> Elementwise {
    Elementwise {
        name,
        inputs: 2,
        accepts: &[F32, I32],
        gives: Some(Bool),
        rule: Some(rule),
        slope: None,
    }
}

/// The truth values of a comparison of `x` that holds for all its numbers, or for some.
fn truth(x: &[Interval], for_all: bool, for_some: bool) -> Interval {
    let possible = for_some && !x.iter().any(|x| x.is_nan());
    let certain = for_all && !x.iter().any(|x| x.may_be_nan());
    Interval::new(certain.into(), possible.into())
}

fn equal(_: &Rounding, x: &[Interval]) -> Interval {
    let (a, b) = (x[0], x[1]);
    truth(x, a.high() <= b.low() && b.high() <= a.low(), a.low() <= b.high() && b.low() <= a.high())
}

/// A comparison that is another one in disguise.
struct Derived(&'static str, fn(&mut Graph, Value, Value) -> Result<Value>);

impl Op for Derived {
    fn name(&self) -> &str {
        self.0
    }

    fn kind(&self) -> OpKind {
        OpKind::Alias
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        2..=2
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(call.inputs(), &[F32, I32])?;
        one(Bool, output_shape(call)?)
    }

    fn rewrite(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Rewritten {
        Ok(Some(vec![self.1(g, inputs[0], inputs[1])?]))
    }
}

fn not_equal(g: &mut Graph, a: Value, b: Value) -> Result<Value> {
    let (equal, yes) = (g.equal(a, b)?, g.scalar(true));
    g.bitwise_xor(equal, yes)
}

register_op! {
    const { comparison("equal", equal) },
    const { comparison("less", |_, x| truth(x, x[0].high() < x[1].low(), x[0].low() < x[1].high())) },
    const { comparison("less_equal", |_, x| truth(x, x[0].high() <= x[1].low(), x[0].low() <= x[1].high())) },
    Derived("not_equal", not_equal),
    Derived("greater", |g, a, b| g.less(b, a)),
    Derived("greater_equal", |g, a, b| g.less_equal(b, a)),
}
