//! Operations on the bits of integers, and `bitcast`.

use super::elementwise::Elementwise;
use super::prelude::*;

const fn bitwise(name: &'static str, accepts: &'static [DType]) -> Elementwise {
    Elementwise {
        name,
        inputs: 2,
        accepts,
        output_dtype: None,
        element_bound: None,
        gradient: None,
    }
}

/// Reads f32 bits as i32, or i32 bits as f32.
struct Bitcast;

impl Op for Bitcast {
    signature!("bitcast", Primitive, 1..=1);
    elementwise!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let from = common_dtype(call.inputs(), &[F32, I32])?;
        let to = if from == F32 { I32 } else { F32 };
        one_output(to, call.inputs()[0].shape())
    }
}

register_op! {
    const { bitwise("bitwise_and", &[I32, Bool]) },
    const { bitwise("bitwise_or", &[I32, Bool]) },
    const { bitwise("bitwise_xor", &[I32, Bool]) },
    const { bitwise("shift_left", &[I32]) },
    const { bitwise("shift_right", &[I32]) },
    const { bitwise("shift_right_logical", &[I32]) },
    const { bitwise("mul_high", &[I32]) },
    Bitcast,
}
