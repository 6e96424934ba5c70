//! Rule 5 (attention), fused into one dispatch: `softmax(q · Kᵀ * scale) · V`, with no scores in global memory.
//!
//! A workgroup has one query of one head, and up to 256 columns of its output. It walks the visible keys twice, in
//! tiles of 1024 whose scores are kept in shared memory:
//!
//! 1. Threads take one key each, compute its score, and keep a running maximum. The workgroup then reduces the maxima.
//! 2. For each tile, threads turn scores into weights, `exp(score - max)`, which the contract makes +0 below -32. The
//!    first warp adds the weights to the softmax's denominator, and the whole workgroup adds `weights · V` to the
//!    output, with split-K over the keys.
//!
//! The output is divided by the denominator at the end. With one tile, the second pass finds the scores still in shared
//! memory. With more, it computes them again.
//!
//! FlashAttention's online softmax would save the first pass, but its rescaling makes the bits depend on the tile size,
//! and the contract subtracts the true maximum. A tile of 1024 is one block of rule 4 (sum) and eight whole chunks of
//! rule 3 (dot product), so tiling changes neither order. Queries do not share loads of K or V.
//!
//! `paged_attention` differs only in looking up each key's page.

use isobit_core::{Error, Result};
use isobit_ops::functions::CutExp;
use isobit_ops::shape::{AttentionShape, PagedShape};

use super::dot::{DotProduct, SplitK};
use super::segment::{MAX_TWO_LEVEL_SUM, SUM_BLOCK_LEN, Segment, WARP_SIZE, segment_size};
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::lang::{
    GlobalArray, SharedArray, U32, Var, Word, barrier, for_range, if_then, param, thread_id,
    workgroup_id, workgroup_size,
};

/// The keys whose scores are in shared memory at one time.
const KEY_TILE: u32 = SUM_BLOCK_LEN;
const MAX_WORKGROUP_SIZE: u32 = 256;

pub(super) fn attention(job: &mut JobBuilder<'_>) -> Result<()> {
    let shape = AttentionShape::of(job.call)?;
    if shape.keys > MAX_TWO_LEVEL_SUM {
        return Err(Error::unsupported(format!("it takes at most {MAX_TWO_LEVEL_SUM} keys")));
    }
    let paging = PagedShape::of(job.call)?;
    if paging.is_some_and(|paging| !paging.page_len.is_power_of_two()) {
        return Err(Error::unsupported("a page's length must be a power of two"));
    }
    let tables = paging.map(|paging| (paging, job.input(4)));
    let [q, k, v, visible_keys] = [0, 1, 2, 3].map(|index| job.input(index));
    let out = job.output(0);

    let value_dim = shape.value_size;
    let fits_one_warp = shape.keys.max(value_dim) <= WARP_SIZE as usize;
    let threads = if fits_one_warp { WARP_SIZE } else { MAX_WORKGROUP_SIZE };
    // A value that is wider than the workgroup is cut into slices of columns, each with a workgroup of its own.
    let slice_width = value_dim.next_power_of_two().min(threads as usize);
    let slices = value_dim.div_ceil(slice_width);
    let query_rows = out.len / value_dim;

    job.dispatch(job.call.op().name(), query_rows * slices, threads, || {
        let (query_row, slice) = workgroup_id().div_rem(param(slices));
        let query = Query::new(&shape, [q, k, visible_keys], tables, query_row);
        let scores = SharedArray::new(KEY_TILE);

        // First pass: the maximum score.
        let max_score = query.max_score(scores);

        // Second pass: the softmax's denominator, and the weighted sum of the values.
        // With fewer keys than a warp has lanes, only part of the warp sums them.
        let warp = Segment::new(segment_size(shape.keys, WARP_SIZE));
        let split_k = SplitK::new(slice_width);
        let value_dim = param(value_dim);
        let column = slice * param(slice_width) + split_k.output;
        let weighted_sum = Var::new(F32::ZERO);
        let denominator = Denominator::new(warp);
        for_range(0, query.visible_keys, KEY_TILE, |tile_start| {
            let tile_len = query.tile_len(tile_start);
            let weights = query.exponentiate_tile(scores, tile_start, tile_len, max_score);
            denominator.add_tile(weights, tile_start, tile_len);

            let load_weight_and_value = |key| {
                let weight = weights.load(key);
                let value = v.load_f32(query.kv_row(tile_start + key) * value_dim + column);
                vec![(weight, value)]
            };
            let dot = DotProduct { iterations: tile_len, unroll: 1, load: &load_weight_and_value };
            // This ends with a barrier, after which the next tile may overwrite the weights.
            split_k.accumulate(weighted_sum, &dot, column.lt(value_dim));
        });

        // Normalise. A query that sees no key gives +0.
        let denominator = denominator.broadcast();
        if_then(split_k.is_leader() & column.lt(value_dim), || {
            let sees_no_key = query.visible_keys.eq(0);
            let normalised = weighted_sum.get() / denominator.load(0);
            let result = sees_no_key.select(F32::ZERO, normalised);
            out.store(query_row * value_dim + column, result);
        });
    })
}

/// A workgroup's query, and the keys that it attends to.
struct Query<'a> {
    shape: &'a AttentionShape,
    /// `[batch × heads × queries, head_dim]`.
    q: GlobalArray,
    /// `[batch × kv_heads × keys, head_dim]`.
    k: GlobalArray,
    /// The query's row in `q` and in the output.
    row: U32,
    /// The first row of the query's KV head, in K and in V.
    first_kv_row: U32,
    pages: Option<PageTable>,
    /// The query attends to this many keys from the first. Causal masks and padding both come down to this length.
    visible_keys: U32,
}

/// The pages of one query's sequence.
#[derive(Clone, Copy)]
struct PageTable {
    tables: GlobalArray,
    first_entry: U32,
    /// The base-2 logarithm of a page's length.
    shift: U32,
}

impl<'a> Query<'a> {
    /// `visible_keys` is `[batch, queries]`, since all heads have the same mask.
    fn new(
        shape: &'a AttentionShape,
        [q, k, visible_keys]: [GlobalArray; 3],
        tables: Option<(PagedShape, GlobalArray)>,
        row: U32,
    ) -> Self {
        // `head` and `kv_head` count across the whole batch.
        let (head, query_index) = row.div_rem(param(shape.queries));
        let (batch, head_in_batch) = head.div_rem(param(shape.heads));
        let mask_index = batch * param(shape.queries) + query_index;
        // Grouped-query attention: consecutive query heads share a KV head.
        let kv_head = |head: U32| head.div_rem(param(shape.group())).0;
        let (first_kv_row, pages) = match tables {
            None => (kv_head(head) * param(shape.keys), None),
            Some((paging, tables)) => {
                let (table, _) = batch.div_rem(param(paging.rows_per_table));
                let first_entry = table * param(paging.width);
                let shift = param(paging.page_len.ilog2() as usize);
                let first_kv_row = kv_head(head_in_batch) * param(paging.pages * paging.page_len);
                (first_kv_row, Some(PageTable { tables, first_entry, shift }))
            }
        };
        let visible_keys = visible_keys.load(mask_index).min(param(shape.keys));
        Self { shape, q, k, row, first_kv_row, pages, visible_keys }
    }

    /// The row in K and in V of a visible key.
    fn kv_row(&self, key: U32) -> U32 {
        let Some(PageTable { tables, first_entry, shift }) = self.pages else {
            return self.first_kv_row + key;
        };
        let entry = key >> shift;
        let page = tables.load(first_entry + entry);
        self.first_kv_row + ((page - entry) << shift) + key
    }

    /// The visible keys in the tile that starts at key `tile_start`.
    fn tile_len(&self, tile_start: U32) -> U32 {
        // The inner `min` gives the loops over a tile a bound that `for_range` can prove.
        (self.visible_keys - tile_start).min(self.visible_keys.min(KEY_TILE))
    }

    /// `dot(q, k[key]) * scale`, in the current thread. Loads are 128 bits wide if `head_dim` allows.
    fn score(&self, key: U32) -> F32 {
        let key_row = self.kv_row(key);
        let head_dim = self.shape.size;
        let vector_width = if head_dim.is_multiple_of(4) { 4 } else { 1 };
        let vectors_per_row = param(head_dim / vector_width as usize);
        let scale = F32::param(self.shape.scale);

        let load_vector = |matrix: GlobalArray, row: U32, i: U32| -> Vec<F32> {
            let index = row * vectors_per_row + i;
            if vector_width == 4 {
                matrix.load_vec4(index).map(F32::from_bits).into()
            } else {
                vec![matrix.load_f32(index)]
            }
        };
        let load = |i| {
            let q = load_vector(self.q, self.row, i);
            let k = load_vector(self.k, key_row, i);
            q.into_iter().zip(k).collect()
        };
        let dot = DotProduct { iterations: vectors_per_row, unroll: vector_width, load: &load };
        exact_region(|| dot.compute() * scale)
    }

    /// The first pass. Gives every thread the largest score, and leaves the last tile's scores in `scores`.
    fn max_score(&self, scores: SharedArray<F32>) -> F32 {
        // Scores are compared as integer sort keys, so that a NaN wins on every device.
        let thread_max = Var::new(U32::ZERO);
        for_range(0, self.visible_keys, KEY_TILE, |tile_start| {
            for_range(thread_id(), self.tile_len(tile_start), workgroup_size(), |key| {
                let score = self.score(tile_start + key);
                scores.store(key, score);
                thread_max.set(thread_max.get().max(score.sort_key()));
            });
        });
        // With fewer keys than threads, only the first segment has any scores, and only its threads use the result.
        let segment = Segment::new(segment_size(self.shape.keys, workgroup_size()));
        F32::from_sort_key(segment.all_reduce(thread_max.get(), U32::max))
    }

    /// Overwrites `scores` with a tile's unnormalised softmax weights, and gives the array back for any thread to read.
    fn exponentiate_tile(
        &self,
        scores: SharedArray<F32>,
        tile_start: U32,
        tile_len: U32,
        max_score: F32,
    ) -> SharedArray<F32> {
        // A thread has the same keys as in the first pass, so it reads only scores that it stored itself.
        for_range(thread_id(), tile_len, workgroup_size(), |key| {
            let has_several_tiles = self.visible_keys.gt(KEY_TILE);
            if_then(has_several_tiles, || scores.store(key, self.score(tile_start + key)));
            let weight = exact_region(|| (scores.load(key) - max_score).apply::<CutExp>());
            scores.store(key, weight);
        });
        barrier();
        scores
    }
}

/// The softmax's denominator: the sum of all the weights by rule 4 (sum), which the first warp computes.
///
/// A tile is one block of that rule. The rule's second level sums the blocks' sums, so lane `t % 32` accumulates the
/// sum of tile `t`, and a last butterfly adds the lanes.
struct Denominator {
    warp: Segment,
    lane_sum: Var<F32>,
}

impl Denominator {
    fn new(warp: Segment) -> Self {
        Self { warp, lane_sum: Var::new(F32::ZERO) }
    }

    fn add_tile(&self, weights: SharedArray<F32>, tile_start: U32, tile_len: U32) {
        // The other warps sum nothing, but must reach the reduction's barriers.
        let count = self.warp.index.eq(0).select_u32(tile_len, 0);
        let tile_sum = self.warp.block_sum(count, |key| weights.load(key));
        let (tile, _) = tile_start.div_rem(KEY_TILE);
        let (_, lane) = tile.div_rem(WARP_SIZE);
        if_then(self.warp.lane.eq(lane), || self.lane_sum.set(self.lane_sum.get() + tile_sum));
    }

    /// Finishes the sum, and gives it to the whole workgroup as element 0 of a shared array.
    fn broadcast(self) -> SharedArray<F32> {
        let total = self.warp.all_reduce(self.lane_sum.get(), |a, b| a + b);
        let shared = SharedArray::new(1);
        if_then(thread_id().eq(0), || shared.store(0, total));
        barrier();
        shared
    }
}
