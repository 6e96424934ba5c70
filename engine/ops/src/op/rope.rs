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

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let (x, cos, sin) = (inputs[0], inputs[1], inputs[2]);
        let [a, b] = halves(g, x)?;
        let (a_cos, b_sin, b_cos, a_sin) =
            (g.mul(a, cos)?, g.mul(b, sin)?, g.mul(b, cos)?, g.mul(a, sin)?);
        let halves = [g.sub(a_cos, b_sin)?, g.add(b_cos, a_sin)?];
        Ok(vec![g.concat(&halves, -1)?])
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let ([x, cos, sin], up) = ([0, 1, 2].map(|input| b.inputs()[input]), b.upstream()[0]);
        b.give(0, expression!(g, rope(up, cos, neg(sin))));
        if b.wants(1) || b.wants(2) {
            let ([x0, x1], [up0, up1]) = (halves(g, x)?, halves(g, up)?);
            b.give(1, expression!(g, add(mul(up0, x0), mul(up1, x1))));
            b.give(2, expression!(g, sub(mul(up1, x0), mul(up0, x1))));
        }
        Ok(())
    }
}

fn halves(g: &mut Graph, x: Value) -> Result<[Value; 2]> {
    let half = g.ty(x)?.row_len() as i64 / 2;
    Ok([g.slice(x, -1, 0, half)?, g.slice(x, -1, half, 2 * half)?])
}

register_op!(Rope);
