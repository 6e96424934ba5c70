use super::elementwise::{each, output_shape};
use super::prelude::*;

/// NumPy's `where`.
struct Select;

impl Op for Select {
    signature!("select", Primitive, 3..=3);
    elementwise!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        ensure!(call.inputs()[0].dtype() == Bool, "the condition must be bool");
        one(common_dtype(&call.inputs()[1..], &[F32, I32, Bool])?, output_shape(call)?)
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let (condition, up) = (b.inputs()[0], b.upstream()[0]);
        b.give(1, expression!(g, select(condition, up, 0.0)));
        b.give(2, expression!(g, select(condition, 0.0, up)));
        Ok(())
    }

    fn bound(&self, call: &Call, inputs: &[&[Interval]], _: &Rounding) -> Result<Bound> {
        Ok(each(call, inputs, |x| match (x[0].contains(1.0), x[0].contains(0.0)) {
            (true, true) => x[1].hull(x[2]),
            (true, false) => x[1],
            (false, _) => x[2],
        }))
    }
}

register_op!(Select);
