//! A tensor with a slice replaced, at a position known only when the step runs. This is how a KV cache grows.

use super::concat::joining_axis;
use super::prelude::*;

struct Write;

impl Op for Write {
    signature!("write", Primitive, 3..=3, "axis": Int = "0");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let [target, part, position] = [0, 1, 2].map(|input| &call.inputs()[input]);
        let axis = joining_axis(call, &call.inputs()[..2])?;
        ensure!(part.shape()[axis] <= target.shape()[axis], "the part is longer than the target");
        ensure!(position.dtype() == I32 && position.len() == 1, "the position must be one i32");
        Ok(vec![target.clone()])
    }

    fn in_place(&self) -> usize {
        1
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        let axis = shape::axis_of(call)?;
        let room = call.inputs()[0].shape()[axis] - call.inputs()[1].shape()[axis];
        Ok(vec![IndexRange::new(2, "position", 0..=room as i32)])
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        Ok(Cost::of_copying(&call.inputs()[1]))
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let axis = shape::axis_of(backward.call())?;
        let part_shape = backward.call().inputs()[1].shape().to_vec();
        let position = backward.inputs()[2];
        let dy = backward.upstream()[0];

        // The target's overwritten elements have no effect.
        let zeros = g.full(&part_shape, 0.0)?;
        backward.give(0, g.write(dy, zeros, position, axis as i64)?);

        // The part's gradient is a slice of `dy` at a dynamic position. Only `gather` can take one, along axis 0.
        let mut swap_axes: Vec<usize> = (0..part_shape.len()).collect();
        swap_axes.swap(0, axis);
        let rows = g.transpose(dy, &swap_axes)?;
        let offsets = g.arange(part_shape[axis])?;
        let start = g.reshape(position, &[])?;
        let written = expression!(g, gather(rows, add(offsets, start)));
        backward.give(1, g.transpose(written, &swap_axes)?);
        Ok(())
    }
}

register_op!(Write);
register_bound!(Write => Bound::Movement);
