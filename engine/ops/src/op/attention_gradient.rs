//! The gradient of attention. The probabilities are recomputed, so the forward pass need not keep them.
//!
//! All the query heads of one KV head are stacked into one matrix, so the gradients of its keys and values are single
//! matmuls. With `P = softmax(Q·Kᵀ × scale)`:
//!
//! ```text
//! dP = dY·Vᵀ    dS = P × (dP - rowsum(dP × P)) × scale    dQ = dS·K    dK = dSᵀ·Q    dV = Pᵀ·dY
//! ```

use super::last_axis::{mul_sum, reduce};
use super::prelude::*;
use super::softmax::subtract_max;
use crate::functions::{CutExp, build};
use crate::shape::AttentionShape;

/// Exchanges the axis of a KV head's query heads with the axis of queries, in a tensor of five axes.
const SWAP_HEADS_AND_QUERIES: [usize; 5] = [0, 1, 3, 2, 4];

pub(super) fn gradient(g: &mut Graph, backward: &mut Backward) -> Result<()> {
    let dims = AttentionShape::of(backward.call())?;
    let AttentionShape { batches, kv_heads, queries, keys, size: head_dim, value_size, .. } = dims;
    if keys == 0 || queries == 0 {
        return Ok(());
    }
    let group = dims.group();
    let q = stack_query_heads(g, &dims, backward.inputs()[0], head_dim)?;
    let dy = stack_query_heads(g, &dims, backward.upstream()[0], value_size)?;
    let k = g.reshape(backward.inputs()[1], &[batches, kv_heads, keys, head_dim])?;
    let v = g.reshape(backward.inputs()[2], &[batches, kv_heads, keys, value_size])?;

    let visible = g.reshape(backward.inputs()[3], &[batches, queries, 1])?;
    let visible = g.broadcast_to(visible, &[batches, queries, group])?;
    let visible = g.reshape(visible, &[batches, 1, queries * group, 1])?;
    let key_indices = g.arange(keys)?;
    let mask = g.less(key_indices, visible)?;

    let dots = g.linear(q, k)?;
    let scores = expression!(g, select(mask, mul(dots, [dims.scale]), [f32::NEG_INFINITY]));
    let shifted = subtract_max(g, scores)?;
    let exponentials = build::<CutExp>(g, shifted)?;
    let total = reduce(g, "sum", exponentials)?;
    let p = expression!(g, select(mask, div(exponentials, total), 0.0));

    let dp = g.linear(dy, v)?;
    let dp = expression!(g, select(mask, dp, 0.0));
    let mean = mul_sum(g, dp, p)?;
    let ds = expression!(g, select(mask, mul(mul(p, sub(dp, mean)), [dims.scale]), 0.0));

    // A key that no query sees may hold anything, and 0 × NaN is not 0. So such keys are replaced by zeros.
    let over_rows = Attrs::new().with("axis", 2).with("keepdims", true);
    let most_visible = g.op("max", &[visible], &over_rows)?;
    let key_indices = g.reshape(key_indices, &[keys, 1])?;
    let dq = expression!(g, matmul(ds, select(less(key_indices, most_visible), k, 0.0)));
    let dq = g.reshape(dq, &[batches, kv_heads, queries, group, head_dim])?;
    let dq = g.transpose(dq, &SWAP_HEADS_AND_QUERIES)?;

    let transpose_a = Attrs::new().with("transpose_a", true);
    let dk = g.op("matmul", &[ds, q], &transpose_a)?;
    let dv = g.op("matmul", &[p, dy], &transpose_a)?;
    for (input, gradient) in [dq, dk, dv].into_iter().enumerate() {
        let gradient = g.reshape(gradient, backward.call().inputs()[input].shape())?;
        backward.give(input, gradient);
    }
    Ok(())
}

/// Rearranges `[.., heads, queries, width]` into one matrix for each KV head.
///
/// The rows go by query and then by head, so padding a sequence only adds trailing terms to the sums over rows.
fn stack_query_heads(
    g: &mut Graph,
    dims: &AttentionShape,
    x: Value,
    width: usize,
) -> Result<Value> {
    let by_head =
        g.reshape(x, &[dims.batches, dims.kv_heads, dims.group(), dims.queries, width])?;
    let by_query = g.transpose(by_head, &SWAP_HEADS_AND_QUERIES)?;
    g.reshape(by_query, &[dims.batches, dims.kv_heads, dims.queries * dims.group(), width])
}
