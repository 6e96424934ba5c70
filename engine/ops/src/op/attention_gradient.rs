//! The gradient of attention. It computes the weights again, so the forward pass keeps none.

use super::last_axis::reduce;
use super::prelude::*;
use super::softmax::centred;
use crate::functions::{CutExp, build};
use crate::shape::AttentionShape;

pub(super) fn gradient(g: &mut Graph, b: &mut Backward) -> Result<()> {
    let (s, types) = (AttentionShape::of(b.call())?, b.call().inputs().to_vec());
    if s.keys == 0 || s.queries == 0 {
        return Ok(());
    }
    let (outer, group) = ([s.batches, s.kv_heads], s.group());
    let matrix = |g: &mut Graph, x, rows, size| g.reshape(x, &[outer[0], outer[1], rows, size]);
    // The rows of a KV head go by query and then by head, so that padding only adds trailing terms.
    let by_query = |g: &mut Graph, x, size| {
        let split = g.reshape(x, &[outer[0], outer[1], group, s.queries, size])?;
        let turned = g.transpose(split, &[0, 1, 3, 2, 4])?;
        matrix(g, turned, s.queries * group, size)
    };
    let (q, upstream) =
        (by_query(g, b.inputs()[0], s.size)?, by_query(g, b.upstream()[0], s.value_size)?);
    let (k, v) = (
        matrix(g, b.inputs()[1], s.keys, s.size)?,
        matrix(g, b.inputs()[2], s.keys, s.value_size)?,
    );

    let visible = g.reshape(b.inputs()[3], &[s.batches, s.queries, 1])?;
    let visible = g.broadcast_to(visible, &[s.batches, s.queries, group])?;
    let (visible, keys) =
        (g.reshape(visible, &[s.batches, 1, s.queries * group, 1])?, g.arange(s.keys)?);
    let seen = g.less(keys, visible)?;

    let dots = g.linear(q, k)?;
    let scores = expression!(g, select(seen, mul(dots, [s.scale]), [f32::NEG_INFINITY]));
    let gaps = centred(g, scores)?;
    let powers = build::<CutExp>(g, gaps)?;
    let total = reduce(g, "sum", powers)?;
    let p = expression!(g, select(seen, div(powers, total), 0.0));

    let dp = g.linear(upstream, v)?;
    let dp = expression!(g, select(seen, dp, 0.0));
    let mean = super::last_axis::mul_sum(g, dp, p)?;
    let ds = expression!(g, select(seen, mul(mul(p, sub(dp, mean)), [s.scale]), 0.0));

    // A key that no query sees may hold anything, and 0 × NaN is not 0.
    let most = g.op("max", &[visible], &Attrs::new().with("axis", 2).with("keepdims", true))?;
    let keys = g.reshape(keys, &[s.keys, 1])?;
    let dq = expression!(g, matmul(ds, select(less(keys, most), k, 0.0)));
    let dq = g.reshape(dq, &[outer[0], outer[1], s.queries, group, s.size])?;
    let dq = g.transpose(dq, &[0, 1, 3, 2, 4])?;
    let turned = Attrs::new().with("transpose_a", true);
    let (dk, dv) = (g.op("matmul", &[ds, q], &turned)?, g.op("matmul", &[p, upstream], &turned)?);
    for (input, gradient) in [dq, dk, dv].into_iter().enumerate() {
        b.give(input, g.reshape(gradient, types[input].shape())?);
    }
    Ok(())
}
