//! The same bytes in other memory. The compiler adds copies around state, and before work that is done in place.

use super::prelude::*;

struct Copy;

impl Op for Copy {
    signature!("copy", Primitive, 1..=1);
    passes_gradient!();
    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        Ok(call.inputs().to_vec())
    }
}

register_op!(Copy);
register_bound!(Copy => Bound::Movement);
