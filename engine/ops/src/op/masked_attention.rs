//! Attention with any additive mask. It is rule 5 (attention) with one more addition, and holds all its scores.

use super::formula::Formula;
use super::last_axis::reduce;
use super::prelude::*;
use crate::functions::{CutExp, build};
use crate::shape::AttentionShape;

const ATTRIBUTES: &[AttrSpec] = &[AttrSpec::new("scale", AttrKind::Float)];

fn masked_attention(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let dims = AttentionShape::of(call)?;
    let [q, k, v, mask] = [0, 1, 2, 3].map(|input| inputs[input]);
    let shape = call.inputs()[0].shape();
    let scores_shape = shape::resized(shape, shape.len() - 1, dims.keys);
    let output_shape = shape::resized(shape, shape.len() - 1, dims.value_size);
    shape::expect_broadcast(call.inputs()[3].shape(), &scores_shape)?;
    if dims.keys == 0 {
        return Ok(vec![g.full(&output_shape, 0.0)?]);
    }

    // The query heads that share a KV head become more rows.
    let kv_heads = dims.batches * dims.kv_heads;
    let rows = dims.group() * dims.queries;
    let q = g.reshape(q, &[kv_heads, rows, dims.size])?;
    let k = g.reshape(k, &[kv_heads, dims.keys, dims.size])?;
    let v = g.reshape(v, &[kv_heads, dims.keys, dims.value_size])?;
    let products = g.linear(q, k)?;
    let products = g.reshape(products, &scores_shape)?;
    let scores = expression!(g, add(mul(products, [dims.scale]), mask));

    let max = reduce(g, "max", scores)?;
    let max = g.stop_gradient(max)?;
    let is_blind = expression!(g, equal(max, [f32::NEG_INFINITY]));
    let shifted = expression!(g, sub(scores, select(is_blind, 0.0, max)));
    let weights = build::<CutExp>(g, shifted)?;
    let total = reduce(g, "sum", weights)?;
    let weights = g.reshape(weights, &[kv_heads, rows, dims.keys])?;
    let mixed = g.matmul(weights, v)?;
    let mixed = g.reshape(mixed, &output_shape)?;
    Ok(vec![expression!(g, div(mixed, select(is_blind, 1.0, total)))])
}

fn cost(call: &Call) -> Cost {
    let [q, k, v] = [0, 1, 2].map(|input| &call.inputs()[input]);
    let keys = k.shape()[k.rank() - 2];
    let queries = q.len() / q.row_len().max(1);
    let products = queries as f64 * keys as f64 * (k.row_len() + v.row_len()) as f64;
    Cost::of_one_pass(call).with_products(products)
}

register_op!(
    const {
        Formula::new("masked_attention", 4..=4, masked_attention)
            .with_attributes(ATTRIBUTES)
            .with_cost(cost)
    }
);
