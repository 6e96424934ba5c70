//! The identity, as a value that no gradient passes through.

use super::prelude::*;

struct StopGradient;

impl Op for StopGradient {
    signature!("stop_gradient", View, 1..=1);
    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        Ok(call.inputs().to_vec())
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        Ok(())
    }
}

register_op!(StopGradient);
