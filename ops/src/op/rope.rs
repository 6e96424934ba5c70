use super::prelude::*;

/// Rotary position embedding, pairing the two halves of the last axis.
struct Rope;

impl Op for Rope {
    signature!("rope", Composite, 3..=3);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(call.inputs(), &[F32])?;
        let [x, cos, sin] = [0, 1, 2].map(|input| &call.inputs()[input]);
        let (size, _) = shape::split_last(x)?;
        ensure!(size.is_multiple_of(2), "the head size must be even");
        ensure!(
            cos == sin && shape::split_last(cos)?.0 == size / 2,
            "cos and sin must have one shape, [.., {}]",
            size / 2
        );
        shape::expect_broadcast(cos.shape(), &shape::resized(x.shape(), x.rank() - 1, size / 2))?;
        one(F32, x.shape())
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let (x, cos, sin) = (inputs[0], inputs[1], inputs[2]);
        let half = call.inputs()[1].row_len() as i64;
        let (a, b) = (g.slice(x, -1, 0, half)?, g.slice(x, -1, half, 2 * half)?);
        let (a_cos, b_sin, b_cos, a_sin) =
            (g.mul(a, cos)?, g.mul(b, sin)?, g.mul(b, cos)?, g.mul(a, sin)?);
        let halves = [g.sub(a_cos, b_sin)?, g.add(b_cos, a_sin)?];
        Ok(vec![g.concat(&halves, -1)?])
    }
}

register_op!(Rope);
