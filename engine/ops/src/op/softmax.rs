//! Softmax and its logarithm. Both first subtract each row's maximum, so that no exponential overflows.

use super::last_axis::{self, mul_sum, reduce};
use super::prelude::*;
use crate::functions::{CutExp, build};

/// Each value less its row's maximum.
pub(super) fn subtract_max(g: &mut Graph, x: Value) -> Result<Value> {
    let max = reduce(g, "max", x)?;
    g.sub(x, max)
}

fn softmax(g: &mut Graph, x: Value) -> Result<Value> {
    let shifted = subtract_max(g, x)?;
    let exponentials = g.exp(shifted)?;
    let total = reduce(g, "sum", exponentials)?;
    g.div(exponentials, total)
}

fn log_softmax(g: &mut Graph, x: Value) -> Result<Value> {
    let shifted = subtract_max(g, x)?;
    let exponentials = build::<CutExp>(g, shifted)?;
    let total = reduce(g, "sum", exponentials)?;
    let log_total = g.log(total)?;
    g.sub(shifted, log_total)
}

fn softmax_gradient(g: &mut Graph, y: Value, dy: Value) -> Result<Value> {
    let mean = mul_sum(g, dy, y)?;
    Ok(expression!(g, mul(y, sub(dy, mean))))
}

fn log_softmax_gradient(g: &mut Graph, y: Value, dy: Value) -> Result<Value> {
    let total = reduce(g, "sum", dy)?;
    let probabilities = build::<CutExp>(g, y)?;
    Ok(expression!(g, sub(dy, mul(probabilities, total))))
}

/// `softmax` or `log_softmax`.
struct Softmax {
    name: &'static str,
    /// Builds the op along the last axis.
    forward: fn(&mut Graph, Value) -> Result<Value>,
    /// Builds the input's gradient from `y` and `dy`.
    gradient: fn(&mut Graph, Value, Value) -> Result<Value>,
}

impl Op for Softmax {
    fn name(&self) -> &str {
        self.name
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        1..=1
    }

    fn attributes(&self) -> &[AttrSpec] {
        const { &[AttrSpec::new("axis", AttrKind::Int).or("-1")] }
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        shape::axis_of(call)?;
        one_output(common_dtype(call.inputs(), &[F32])?, call.inputs()[0].shape())
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        last_axis::rewrite(g, call, inputs)
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(vec![(self.forward)(g, inputs[0])?])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let dx = (self.gradient)(g, backward.outputs()[0], backward.upstream()[0])?;
        backward.give(0, dx);
        Ok(())
    }
}

register_op! {
    Softmax { name: "softmax", forward: softmax, gradient: softmax_gradient },
    Softmax { name: "log_softmax", forward: log_softmax, gradient: log_softmax_gradient },
}
