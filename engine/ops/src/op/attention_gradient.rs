//! The gradient of attention. The probabilities are recomputed, so the forward pass need not keep them.
//!
//! All the query heads of one KV head are stacked into one matrix, so the gradients of its keys and values are single
//! matmuls. With `P = softmax(Q·Kᵀ × scale)`:
//!
//! ```text
//! dP = dY·Vᵀ    dS = P × (dP - rowsum(dP × P)) × scale    dQ = dS·K    dK = dSᵀ·Q    dV = Pᵀ·dY
//! ```
//!
//! A training step takes the rows in tiles, so its memory grows with the length of a sequence and not with its square.

use isobit_core::Source;

use super::last_axis::{mul_sum, reduce};
use super::prelude::*;
use super::softmax::subtract_max;
use crate::DOT_CHUNK;
use crate::functions::{CutExp, build};
use crate::shape::AttentionShape;

/// Exchanges the axis of a KV head's query heads with the axis of queries, in a tensor of five axes.
const SWAP_HEADS_AND_QUERIES: [usize; 5] = [0, 1, 3, 2, 4];

/// A tile has 128 queries, or more if that is needed to give it this many scores.
const MIN_TILE_SCORES: usize = 1 << 19;

pub(super) fn gradient(g: &mut Graph, backward: &mut Backward) -> Result<()> {
    gradient_in_tiles(g, backward, usize::MAX)
}

/// [`gradient`], with the same bits from other nodes. So it is not for a user's graph, whose hash is fixed.
pub(crate) fn tiled_gradient(g: &mut Graph, backward: &mut Backward) -> Result<()> {
    let dims = AttentionShape::of(backward.call())?;
    let chunk_scores = dims.batches * dims.kv_heads * DOT_CHUNK * dims.keys;
    let chunks = dims.group().max(MIN_TILE_SCORES / chunk_scores.max(1));
    gradient_in_tiles(g, backward, chunks * DOT_CHUNK)
}

/// For each KV head of each batch, the matrices that the gradient is computed from.
#[derive(Clone, Copy)]
struct Stacked {
    q: Value,
    dy: Value,
    k: Value,
    v: Value,
    /// How many keys each row sees.
    visible: Value,
    key_indices: Value,
}

fn gradient_in_tiles(g: &mut Graph, backward: &mut Backward, tile_rows: usize) -> Result<()> {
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
    let stacked = Stacked { q, dy, k, v, visible, key_indices: g.arange(keys)? };

    let gradients = if queries * group <= tile_rows {
        stacked.gradients(g, &dims)?
    } else {
        let reach = keys_in_reach(g, &dims, backward.inputs()[3])?;
        stacked.tiled_gradients(g, &dims, tile_rows, &reach)?
    };
    for (input, gradient) in gradients.into_iter().enumerate() {
        let gradient = g.reshape(gradient, backward.call().inputs()[input].shape())?;
        backward.give(input, gradient);
    }
    Ok(())
}

/// For each query, how many keys it or an earlier one may see.
fn keys_in_reach(g: &Graph, dims: &AttentionShape, visible: Value) -> Result<Vec<usize>> {
    let Source::Constant(visible) = g.source(visible)? else {
        return Ok(vec![dims.keys; dims.queries]);
    };
    let visible = visible.load()?;
    let visible = visible.values::<i32>()?;
    let mut most = 1;
    let mut reach = Vec::new();
    for query in 0..dims.queries {
        most = visible
            .iter()
            .skip(query)
            .step_by(dims.queries)
            .fold(most, |most, &count| most.max(count));
        reach.push((most as usize).next_multiple_of(DOT_CHUNK).min(dims.keys));
    }
    Ok(reach)
}

impl Stacked {
    /// The gradients of the queries, the keys and the values.
    fn gradients(self, g: &mut Graph, dims: &AttentionShape) -> Result<[Value; 3]> {
        let [p, ds] = self.probabilities_and_score_gradients(g, dims)?;
        let seen_keys = self.seen_keys(g, dims)?;
        let dq = g.matmul(ds, seen_keys)?;
        let dq = unstack_query_heads(g, dims, dq)?;
        let transpose_a = Attrs::new().with("transpose_a", true);
        let dk = g.op("matmul", &[ds, self.q], &transpose_a)?;
        let dv = g.op("matmul", &[p, self.dy], &transpose_a)?;
        Ok([dq, dk, dv])
    }

    /// `tile_rows` is a multiple of the chunk of rule 3 (dot product). A tile leaves out the keys past its `reach`, whose
    /// terms are trailing zeros. Under a causal mask, that is half the work.
    fn tiled_gradients(
        self,
        g: &mut Graph,
        dims: &AttentionShape,
        tile_rows: usize,
        reach: &[usize],
    ) -> Result<[Value; 3]> {
        let rows = dims.queries * dims.group();
        let whole_chunks_end = rows / DOT_CHUNK * DOT_CHUNK;
        let mut edges: Vec<usize> = (0..whole_chunks_end).step_by(tile_rows).collect();
        edges.extend([whole_chunks_end, rows]);
        edges.dedup();

        let seen_keys = self.seen_keys(g, dims)?;
        let heads = dims.batches * dims.kv_heads;
        let mut dq_tiles = Vec::new();
        let mut dk = g.full(&[heads, 0, dims.size], 0.0)?;
        let mut dv = g.full(&[heads, 0, dims.value_size], 0.0)?;
        for edge in edges.windows(2) {
            let keys = reach[(edge[1] - 1) / dims.group()];
            let mut tile = self;
            for by_row in [&mut tile.q, &mut tile.dy, &mut tile.visible] {
                *by_row = g.slice(*by_row, 2, edge[0] as i64, edge[1] as i64)?;
            }
            let mut tile_keys = seen_keys;
            for by_key in [&mut tile.k, &mut tile.v, &mut tile_keys] {
                *by_key = g.slice(*by_key, 2, 0, keys as i64)?;
            }
            tile.key_indices = g.arange(keys)?;

            let [p, ds] = tile.probabilities_and_score_gradients(g, dims)?;
            dq_tiles.push(g.matmul(ds, tile_keys)?);
            dk = extend_keys(g, dk, keys)?;
            dk = add_chunk_products(g, dk, ds, tile.q)?;
            dv = extend_keys(g, dv, keys)?;
            dv = add_chunk_products(g, dv, p, tile.dy)?;
        }
        let dq = g.concat(&dq_tiles, 2)?;
        let dq = unstack_query_heads(g, dims, dq)?;
        Ok([dq, extend_keys(g, dk, dims.keys)?, extend_keys(g, dv, dims.keys)?])
    }

    fn probabilities_and_score_gradients(
        self,
        g: &mut Graph,
        dims: &AttentionShape,
    ) -> Result<[Value; 2]> {
        let mask = g.less(self.key_indices, self.visible)?;
        let dots = g.linear(self.q, self.k)?;
        let scores = expression!(g, select(mask, mul(dots, [dims.scale]), [f32::NEG_INFINITY]));
        let shifted = subtract_max(g, scores)?;
        let exponentials = build::<CutExp>(g, shifted)?;
        let total = reduce(g, "sum", exponentials)?;
        let p = expression!(g, select(mask, div(exponentials, total), 0.0));

        let dp = g.linear(self.dy, self.v)?;
        let dp = expression!(g, select(mask, dp, 0.0));
        let mean = mul_sum(g, dp, p)?;
        let ds = expression!(g, select(mask, mul(mul(p, sub(dp, mean)), [dims.scale]), 0.0));
        Ok([p, ds])
    }

    /// A key that no query sees may hold anything, and 0 × NaN is not 0. So such keys are replaced by zeros.
    fn seen_keys(self, g: &mut Graph, dims: &AttentionShape) -> Result<Value> {
        let over_rows = Attrs::new().with("axis", 2).with("keepdims", true);
        let most_visible = g.op("max", &[self.visible], &over_rows)?;
        let key_indices = g.reshape(self.key_indices, &[dims.keys, 1])?;
        let k = self.k;
        Ok(expression!(g, select(less(key_indices, most_visible), k, 0.0)))
    }
}

/// Pads a total of `[heads, keys, width]` with +0, to this many keys.
fn extend_keys(g: &mut Graph, total: Value, keys: usize) -> Result<Value> {
    let shape = g.ty(total)?.shape().to_vec();
    if shape[1] == keys {
        return Ok(total);
    }
    let zeros = g.full(&shape::resized(&shape, 1, keys - shape[1]), 0.0)?;
    if shape[1] == 0 { Ok(zeros) } else { g.concat(&[total, zeros], 1) }
}

/// Goes on with `aᵀ·b` by rule 3 (dot product): each chunk of these rows has its own product, and those are added to
/// each head's `total` in ascending order. The rows are whole chunks, or the last chunk alone.
fn add_chunk_products(g: &mut Graph, total: Value, a: Value, b: Value) -> Result<Value> {
    let &[heads, keys, width] = g.ty(total)?.shape() else {
        return Err(Error::invalid("the total must have three axes"));
    };
    let rows = g.ty(a)?.shape()[2];
    let chunks = rows.div_ceil(DOT_CHUNK);
    let a = g.reshape(a, &[heads * chunks, rows / chunks, keys])?;
    let b = g.reshape(b, &[heads * chunks, rows / chunks, width])?;
    let products = g.op("matmul", &[a, b], &Attrs::new().with("transpose_a", true))?;
    let owners = integers(TensorType::new(I32, [heads * chunks])?, |i| (i / chunks) as i32)?;
    let owners = g.constant(owners);
    g.scatter_add(total, owners, products)
}

fn unstack_query_heads(g: &mut Graph, dims: &AttentionShape, dq: Value) -> Result<Value> {
    let dq =
        g.reshape(dq, &[dims.batches, dims.kv_heads, dims.queries, dims.group(), dims.size])?;
    g.transpose(dq, &SWAP_HEADS_AND_QUERIES)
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
