use super::prelude::*;

/// The same bytes in other memory. The compiler adds it around state and work done in place.
struct Copy;

impl Op for Copy {
    signature!("copy", Primitive, 1..=1);
    moves_elements!();
    passes_gradient!();

    reads_16_bits!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        Ok(call.inputs().to_vec())
    }
}

register_op!(Copy);
