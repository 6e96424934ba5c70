//! The inclusive prefix sum of integers. Integer addition wraps, so a parallel scan gives the same bits as a loop.

use super::last_axis;
use super::prelude::*;

struct Cumsum;

impl Op for Cumsum {
    signature!("cumsum", Primitive, 1..=1, "axis": Int = "-1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        shape::axis_of(call)?;
        one_output(common_dtype(call.inputs(), &[I32])?, call.inputs()[0].shape())
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        last_axis::rewrite(g, call, inputs)
    }
}

register_op!(Cumsum);
