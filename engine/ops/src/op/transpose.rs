//! A permutation of a tensor's axes. By default the axes are reversed.

use super::prelude::*;

struct Transpose;

/// For each axis of a transpose's output, the axis of its input.
pub fn permutation(call: &Call) -> Result<Vec<usize>> {
    let rank = call.inputs()[0].rank();
    if !call.attrs().has("axes") {
        return Ok((0..rank).rev().collect());
    }
    let given = call.attr::<&[i64]>("axes")?;
    let axes = given.iter().map(|&axis| shape::axis(axis, rank)).collect::<Result<Vec<_>>>()?;
    let complete = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
    ensure!(complete, "{given:?} does not name each axis once");
    Ok(axes)
}

impl Op for Transpose {
    signature!("transpose", Primitive, 1..=1, "axes": Ints);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let input = &call.inputs()[0];
        let shape: Vec<_> = permutation(call)?.iter().map(|&axis| input.shape()[axis]).collect();
        one_output(input.dtype(), shape)
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        // A transpose that moves only axes of size 1 is a reshape, which needs no kernel.
        let mut axes = permutation(call)?;
        axes.retain(|&axis| call.inputs()[0].shape()[axis] != 1);
        if !axes.is_sorted() {
            return Ok(None);
        }
        Ok(Some(vec![g.reshape(inputs[0], call.outputs()[0].shape())?]))
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let axes = permutation(backward.call())?;
        let mut inverse: Vec<usize> = (0..axes.len()).collect();
        inverse.sort_by_key(|&axis| axes[axis]);
        backward.give(0, g.transpose(backward.upstream()[0], &inverse)?);
        Ok(())
    }
}

register_op!(Transpose);
register_bound!(Transpose => Bound::Movement);
