//! A tensor repeated to fill a shape, by NumPy's broadcasting rules.

use super::prelude::*;

struct BroadcastTo;

impl Op for BroadcastTo {
    signature!("broadcast_to", Primitive, 1..=1, "shape": Ints);
    passes_gradient!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let sizes = call.attr::<&[i64]>("shape")?;
        ensure!(sizes.iter().all(|&size| size >= 0), "{sizes:?} is not a shape");
        let shape: Vec<_> = sizes.iter().map(|&size| size as usize).collect();
        shape::expect_broadcast(call.inputs()[0].shape(), &shape)?;
        one_output(call.inputs()[0].dtype(), shape)
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        // A broadcast that repeats nothing is a reshape, which needs no kernel.
        if call.inputs()[0].len() != call.outputs()[0].len() {
            return Ok(None);
        }
        Ok(Some(vec![g.reshape(inputs[0], call.outputs()[0].shape())?]))
    }
}

register_op!(BroadcastTo);
register_bound!(BroadcastTo => Bound::Movement);
