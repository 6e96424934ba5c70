//! Resizing along one axis: each output is a weighted sum of a few inputs, by rule 3 (dot product).
//!
//! The caller's tables say which inputs and what weights, so one op serves every filter and every alignment.

use super::formula::Formula;
use super::prelude::*;
use crate::DOT_CHUNK;

const ATTRIBUTES: &[AttrSpec] = &[AttrSpec::new("axis", AttrKind::Int).or("-1")];

fn resample(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let [x, ids, weights] = [0, 1, 2].map(|input| call.inputs()[input].clone());
    let fits = ids.rank() == 2 && ids.shape() == weights.shape();
    ensure!(fits, "the indices and the weights must both be [outputs, taps]");
    common_dtype(&[x.clone(), weights], &[F32])?;
    let axis = shape::axis_of(call)?;
    let outputs = ids.shape()[0];
    let taps = ids.shape()[1];
    let along_axis = shape::resized(&vec![1; x.rank()], axis, outputs);

    let zero = g.scalar(0.0);
    let mut total = zero;
    for chunk in (0..taps).step_by(DOT_CHUNK) {
        let mut sum = zero;
        for tap in chunk as i64..taps.min(chunk + DOT_CHUNK) as i64 {
            let ids = g.slice(inputs[1], 1, tap, tap + 1)?;
            let ids = g.flatten(ids)?;
            let weight = g.slice(inputs[2], 1, tap, tap + 1)?;
            let weight = g.reshape(weight, &along_axis)?;
            let taken = g.take(inputs[0], ids, axis as i64)?;
            sum = g.fma(weight, taken, sum)?;
        }
        total = g.add(total, sum)?;
    }
    Ok(vec![g.broadcast_to(total, &shape::resized(x.shape(), axis, outputs))?])
}

register_op!(const { Formula::new("resample", 3..=3, resample).with_attributes(ATTRIBUTES) });
