//! The `k` largest values along an axis, largest first, and their indices. Rule 7 (order and ties) ranks them.

use super::last_axis;
use super::prelude::*;

struct TopK;

impl Op for TopK {
    signature!("top_k", Primitive, 1..=1, "k": Int, "axis": Int = "-1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(call.inputs(), &[F32])?;
        let axis = shape::axis_of(call)?;
        let k: usize = call.attr("k")?;
        let input = call.inputs()[0].shape();
        ensure!(k <= input[axis], "k is {k}, but the axis has {} values", input[axis]);
        let shape = shape::resized(input, axis, k);
        Ok(vec![TensorType::new(F32, &shape[..])?, TensorType::new(I32, shape)?])
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        last_axis::rewrite(g, call, inputs)
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let input = backward.call().inputs()[0].clone();
        let rows = shape::resized(input.shape(), input.rank() - 1, 1);
        let indices = last_axis::flat_indices(g, backward.outputs()[1], &rows, input.row_len())?;
        let zeros = g.full(&[input.len()], 0.0)?;
        let flat = g.scatter_add(zeros, indices, backward.upstream()[0])?;
        backward.give(0, g.reshape(flat, input.shape())?);
        Ok(())
    }
}

register_op!(TopK);
