//! Softmax and its logarithm.

use super::last_axis::{self, reduce};
use super::prelude::*;
use crate::functions::{CutExp, build};

fn infer(call: &Call) -> Result<Vec<TensorType>> {
    shape::axis_of(call)?;
    one(common_dtype(call.inputs(), &[F32])?, call.inputs()[0].shape())
}

/// Each value less its row's maximum.
pub(super) fn centred(g: &mut Graph, x: Value) -> Result<Value> {
    let max = reduce(g, "max", x)?;
    g.sub(x, max)
}

struct Softmax;

impl Op for Softmax {
    signature!("softmax", Composite, 1..=1, "axis": Int = "-1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        infer(call)
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        last_axis::rewrite(g, call, inputs)
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let centred = centred(g, inputs[0])?;
        let powers = g.exp(centred)?;
        let total = reduce(g, "sum", powers)?;
        Ok(vec![g.div(powers, total)?])
    }
}

struct LogSoftmax;

impl Op for LogSoftmax {
    signature!("log_softmax", Composite, 1..=1, "axis": Int = "-1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        infer(call)
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        last_axis::rewrite(g, call, inputs)
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let centred = centred(g, inputs[0])?;
        let powers = build::<CutExp>(g, centred)?;
        let total = reduce(g, "sum", powers)?;
        let log_total = g.log(total)?;
        Ok(vec![g.sub(centred, log_total)?])
    }
}

register_op!(Softmax, LogSoftmax);
