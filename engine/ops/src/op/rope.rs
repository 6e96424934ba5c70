//! Rotary position embedding (RoPE). Element `i` of the last axis is paired with element `i + head_dim / 2`.

use super::prelude::*;

struct Rope;

impl Op for Rope {
    signature!("rope", Composite, 3..=3);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        common_dtype(call.inputs(), &[F32])?;
        let [x, cos, sin] = [0, 1, 2].map(|input| &call.inputs()[input]);
        let (head_dim, _) = shape::split_last(x)?;
        ensure!(head_dim.is_multiple_of(2), "the head size must be even");
        let pairs = head_dim / 2;
        ensure!(
            cos == sin && shape::split_last(cos)?.0 == pairs,
            "cos and sin must have one shape, [.., {pairs}]"
        );
        shape::expect_broadcast(cos.shape(), &shape::resized(x.shape(), x.rank() - 1, pairs))?;
        one_output(F32, x.shape())
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let [x, cos, sin] = [0, 1, 2].map(|input| inputs[input]);
        let [x0, x1] = halves(g, x)?;
        let x0_cos = g.mul(x0, cos)?;
        let x1_sin = g.mul(x1, sin)?;
        let x1_cos = g.mul(x1, cos)?;
        let x0_sin = g.mul(x0, sin)?;
        let y0 = g.sub(x0_cos, x1_sin)?;
        let y1 = g.add(x1_cos, x0_sin)?;
        Ok(vec![g.concat(&[y0, y1], -1)?])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let [x, cos, sin] = [0, 1, 2].map(|input| backward.inputs()[input]);
        let dy = backward.upstream()[0];
        // The transpose of a rotation is the rotation by the opposite angle.
        backward.give(0, expression!(g, rope(dy, cos, neg(sin))));
        if backward.wants(1) || backward.wants(2) {
            let [x0, x1] = halves(g, x)?;
            let [dy0, dy1] = halves(g, dy)?;
            backward.give(1, expression!(g, add(mul(dy0, x0), mul(dy1, x1))));
            backward.give(2, expression!(g, sub(mul(dy1, x0), mul(dy0, x1))));
        }
        Ok(())
    }
}

/// The first and the second half of the last axis.
fn halves(g: &mut Graph, x: Value) -> Result<[Value; 2]> {
    let half = g.ty(x)?.row_len() as i64 / 2;
    Ok([g.slice(x, -1, 0, half)?, g.slice(x, -1, half, 2 * half)?])
}

register_op!(Rope);
