//! The arctangent, by rule 6 (functions). It has no kernels, so it is not a link of `chain`.

use super::elementwise::bound_each_element;
use super::prelude::*;
use crate::functions::{self, build};

struct Atan;

impl Op for Atan {
    signature!("atan", Composite, 1..=1);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        one_output(common_dtype(call.inputs(), &[F32])?, call.inputs()[0].shape())
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(vec![build::<functions::Atan>(g, inputs[0])?])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let x = backward.inputs()[0];
        let dy = backward.upstream()[0];
        backward.give(0, expression!(g, div(dy, fma(x, x, 1.0))));
        Ok(())
    }
}

impl Atan {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        Ok(bound_each_element(call, inputs, |x| rounding.function(x[0], |x| x.map(libm::atan))))
    }
}

register_op!(Atan);
register_bound!(Atan);
