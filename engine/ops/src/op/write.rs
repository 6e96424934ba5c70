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

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let (axis, part) = (shape::axis_of(b.call())?, b.call().inputs()[1].shape().to_vec());
        let (up, position, zeros) = (b.upstream()[0], b.inputs()[2], g.full(&part, 0.0)?);
        b.give(0, g.write(up, zeros, position, axis as i64)?);
        // Exchanging two axes undoes itself.
        let mut exchange: Vec<usize> = (0..part.len()).collect();
        exchange.swap(0, axis);
        let (rows, offsets) = (g.transpose(up, &exchange)?, g.arange(part[axis])?);
        let start = g.reshape(position, &[])?;
        let written = expression!(g, gather(rows, add(offsets, start)));
        b.give(1, g.transpose(written, &exchange)?);
        Ok(())
    }
}

register_op!(Write);
