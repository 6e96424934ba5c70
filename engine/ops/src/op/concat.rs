use super::prelude::*;

struct Concat;

/// The axis along which the inputs of a call may differ, after checking that they agree elsewhere.
pub(super) fn joining_axis(call: &Call, parts: &[TensorType]) -> Result<usize> {
    common_dtype(parts, &[F32, I32, Bool])?;
    let (axis, first) = (shape::axis_of(call)?, &parts[0]);
    let agrees = |ty: &TensorType| {
        ty.rank() == first.rank()
            && shape::resized(ty.shape(), axis, first.shape()[axis]) == first.shape()
    };
    ensure!(parts.iter().all(agrees), "the shapes may differ only along axis {axis}");
    Ok(axis)
}

impl Op for Concat {
    signature!("concat", Primitive, 1..=usize::MAX, "axis": Int = "0");
    moves_elements!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let (axis, first) = (joining_axis(call, call.inputs())?, &call.inputs()[0]);
        let size = call.inputs().iter().map(|ty| ty.shape()[axis]).sum();
        one(first.dtype(), shape::resized(first.shape(), axis, size))
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let (axis, mut start) = (shape::axis_of(b.call())?, 0);
        for input in 0..b.inputs().len() {
            let end = start + b.call().inputs()[input].shape()[axis] as i64;
            b.give(input, g.slice(b.upstream()[0], axis as i64, start, end)?);
            start = end;
        }
        Ok(())
    }
}

register_op!(Concat);
