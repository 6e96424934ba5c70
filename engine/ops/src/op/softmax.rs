//! Softmax and its logarithm.

use super::last_axis::{self, reduce};
use super::prelude::*;
use crate::functions::{CutExp, build};

/// Each value less its row's maximum.
pub(super) fn centred(g: &mut Graph, x: Value) -> Result<Value> {
    let max = reduce(g, "max", x)?;
    g.sub(x, max)
}

fn softmax(g: &mut Graph, centred: Value) -> Result<Value> {
    let powers = g.exp(centred)?;
    let total = reduce(g, "sum", powers)?;
    g.div(powers, total)
}

fn log_softmax(g: &mut Graph, centred: Value) -> Result<Value> {
    let powers = build::<CutExp>(g, centred)?;
    let total = reduce(g, "sum", powers)?;
    let log_total = g.log(total)?;
    g.sub(centred, log_total)
}

fn softmax_gradient(g: &mut Graph, y: Value, up: Value) -> Result<Value> {
    let mean = last_axis::mul_sum(g, up, y)?;
    Ok(expression!(g, mul(y, sub(up, mean))))
}

fn log_softmax_gradient(g: &mut Graph, y: Value, up: Value) -> Result<Value> {
    let (total, p) = (reduce(g, "sum", up)?, build::<CutExp>(g, y)?);
    Ok(expression!(g, sub(up, mul(p, total))))
}

/// An op's name, what it does with the centred values, and its gradient from its output and the output's.
struct Normalise(
    &'static str,
    fn(&mut Graph, Value) -> Result<Value>,
    fn(&mut Graph, Value, Value) -> Result<Value>,
);

impl Op for Normalise {
    fn name(&self) -> &str {
        self.0
    }

    fn kind(&self) -> OpKind {
        OpKind::Composite
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        1..=1
    }

    fn attributes(&self) -> &[AttrSpec] {
        const { &[AttrSpec::new("axis", AttrKind::Int).or("-1")] }
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        shape::axis_of(call)?;
        one(common_dtype(call.inputs(), &[F32])?, call.inputs()[0].shape())
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        last_axis::rewrite(g, call, inputs)
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let centred = centred(g, inputs[0])?;
        Ok(vec![self.1(g, centred)?])
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        b.give(0, self.2(g, b.outputs()[0], b.upstream()[0])?);
        Ok(())
    }
}

register_op! {
    Normalise("softmax", softmax, softmax_gradient),
    Normalise("log_softmax", log_softmax, log_softmax_gradient),
}
