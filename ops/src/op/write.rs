use super::concat::joining_axis;
use super::prelude::*;

/// A tensor with a part replaced, at a position known only when the step runs.
struct Write;

impl Op for Write {
    signature!("write", Primitive, 3..=3, "axis": Int = "0");
    moves_elements!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let [target, part, position] = [0, 1, 2].map(|input| &call.inputs()[input]);
        let axis = joining_axis(call, &call.inputs()[..2])?;
        ensure!(part.shape()[axis] <= target.shape()[axis], "the part is longer than the target");
        ensure!(position.dtype() == I32 && position.len() == 1, "the position must be one i32");
        Ok(vec![target.clone()])
    }

    fn works_in_place(&self) -> bool {
        true
    }

    fn index_ranges(&self, call: &Call) -> Result<Vec<IndexRange>> {
        let axis = shape::axis_of(call)?;
        let room = call.inputs()[0].shape()[axis] - call.inputs()[1].shape()[axis];
        Ok(vec![IndexRange::new(2, "position", 0..=room as i32)])
    }
}

register_op!(Write);
