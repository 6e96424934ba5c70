//! Tensors joined along an axis.

use super::prelude::*;

struct Concat;

/// The axis along which the inputs of a call may differ, after checking that they agree elsewhere.
pub(super) fn joining_axis(call: &Call, parts: &[TensorType]) -> Result<usize> {
    common_dtype(parts, &[F32, I32, Bool])?;
    let axis = shape::axis_of(call)?;
    let first = &parts[0];
    let agrees = |ty: &TensorType| {
        ty.rank() == first.rank()
            && shape::resized(ty.shape(), axis, first.shape()[axis]) == first.shape()
    };
    ensure!(parts.iter().all(agrees), "the shapes may differ only along axis {axis}");
    Ok(axis)
}

impl Op for Concat {
    signature!("concat", Primitive, 1..=usize::MAX, "axis": Int = "0");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let axis = joining_axis(call, call.inputs())?;
        let first = &call.inputs()[0];
        let size = call.inputs().iter().map(|ty| ty.shape()[axis]).sum();
        one_output(first.dtype(), shape::resized(first.shape(), axis, size))
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let axis = shape::axis_of(backward.call())?;
        let mut start = 0;
        for input in 0..backward.inputs().len() {
            let end = start + backward.call().inputs()[input].shape()[axis] as i64;
            backward.give(input, g.slice(backward.upstream()[0], axis as i64, start, end)?);
            start = end;
        }
        Ok(())
    }
}

register_op!(Concat);
register_bound!(Concat => Bound::Movement);
