//! The first `count` Philox words of each key, by rule 7 (random bits).

use super::prelude::*;

struct RandomBits;

impl Op for RandomBits {
    signature!("random_bits", Primitive, 1..=1, "count": Int = "1");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let key = &call.inputs()[0];
        ensure!(
            key.dtype() == I32 && key.row_len() == 4,
            "a key is i32[.., 4]: seed low, seed high, stream, position"
        );
        one_output(I32, shape::resized(key.shape(), key.rank() - 1, call.attr("count")?))
    }
}

register_op!(RandomBits);
