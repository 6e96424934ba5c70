//! Comparisons. As in IEEE 754, -0 equals +0 and NaN is unordered.

use super::elementwise::{ElementBound, Elementwise, output_shape};
use super::prelude::*;

const fn comparison(name: &'static str, element_bound: ElementBound) -> Elementwise {
    Elementwise {
        name,
        inputs: 2,
        accepts: &[F32, I32],
        output_dtype: Some(Bool),
        element_bound: Some(element_bound),
        gradient: None,
    }
}

/// The results, as 0 and 1, that a comparison may give. The flags say whether the comparison holds for all pairs of
/// numbers in the intervals `x`, and for some pair. A NaN makes any comparison false.
fn possible_results(x: &[Interval], for_all: bool, for_some: bool) -> Interval {
    let may_be_true = for_some && !x.iter().any(|x| x.is_nan());
    let must_be_true = for_all && !x.iter().any(|x| x.may_be_nan());
    Interval::new(must_be_true.into(), may_be_true.into())
}

fn equal_bound(_: &Rounding, x: &[Interval]) -> Interval {
    let for_all = x[0].high() <= x[1].low() && x[1].high() <= x[0].low();
    let for_some = x[0].low() <= x[1].high() && x[1].low() <= x[0].high();
    possible_results(x, for_all, for_some)
}

fn less_bound(_: &Rounding, x: &[Interval]) -> Interval {
    possible_results(x, x[0].high() < x[1].low(), x[0].low() < x[1].high())
}

fn less_equal_bound(_: &Rounding, x: &[Interval]) -> Interval {
    possible_results(x, x[0].high() <= x[1].low(), x[0].low() <= x[1].high())
}

/// A comparison that is rewritten to the primitive ones as the graph is built.
struct ComparisonAlias {
    name: &'static str,
    build: fn(&mut Graph, Value, Value) -> Result<Value>,
}

impl Op for ComparisonAlias {
    fn name(&self) -> &str {
        self.name
    }

    fn kind(&self) -> OpKind {
        OpKind::Alias
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        2..=2
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(call.inputs(), &[F32, I32])?;
        one_output(Bool, output_shape(call)?)
    }

    fn rewrite(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Rewritten {
        Ok(Some(vec![(self.build)(g, inputs[0], inputs[1])?]))
    }
}

fn not_equal(g: &mut Graph, a: Value, b: Value) -> Result<Value> {
    Ok(expression!(g, bitwise_xor(equal(a, b), true)))
}

register_op! {
    const { comparison("equal", equal_bound) },
    const { comparison("less", less_bound) },
    const { comparison("less_equal", less_equal_bound) },
    ComparisonAlias { name: "not_equal", build: not_equal },
    ComparisonAlias { name: "greater", build: |g, a, b| g.less(b, a) },
    ComparisonAlias { name: "greater_equal", build: |g, a, b| g.less_equal(b, a) },
}
