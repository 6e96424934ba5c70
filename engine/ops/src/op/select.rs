//! Elementwise choice between two tensors, as NumPy's `where`.

use super::elementwise::{bound_each_element, output_shape};
use super::prelude::*;

struct Select;

impl Op for Select {
    signature!("select", Primitive, 3..=3);
    elementwise!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        ensure!(call.inputs()[0].dtype() == Bool, "the condition must be bool");
        let dtype = common_dtype(&call.inputs()[1..], &[F32, I32, Bool])?;
        one_output(dtype, output_shape(call)?)
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let condition = backward.inputs()[0];
        let dy = backward.upstream()[0];
        backward.give(1, expression!(g, select(condition, dy, 0.0)));
        backward.give(2, expression!(g, select(condition, 0.0, dy)));
        Ok(())
    }
}

impl Select {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], _: &Rounding) -> Result<Bound> {
        Ok(bound_each_element(call, inputs, |x| {
            let may_be_true = x[0].contains(1.0);
            let may_be_false = x[0].contains(0.0);
            match (may_be_true, may_be_false) {
                (true, true) => x[1].hull(x[2]),
                (true, false) => x[1],
                (false, _) => x[2],
            }
        }))
    }
}

register_op!(Select);
register_bound!(Select);
