//! The second dispatch of attention: the weights of a tile and a chunk, and their products with V.
//!
//! The chunk is one of rule 3 (dot product), so its sum does not depend on the others. A thread has its warp's four queries
//! and four consecutive columns, and the workgroup 128 columns at a time.

use isobit_core::Result;
use isobit_ops::functions::CutExp;

use super::tile::{
    self, FloatMatrix, Query, Tile, WARP_SLOTS, WORKGROUP_SIZE, any_needs_fallback,
    first_slot_and_lane, stage_len, zeros,
};
use super::{Pass, SLOTS};
use crate::Arithmetic;
use crate::float::{
    F32, RangeTracker, Role, exact_region, in_soft_float, is_guarded, with_caller_range_check,
};
use crate::job::JobBuilder;
use crate::kernels::dot::CHUNK_LEN;
use crate::kernels::segment::{Segment, WARP_SIZE, segment_size};
use crate::lang::{
    SharedArray, U32, Var, barrier, fold_range, for_range, if_rarely, if_then, param, target,
    thread_id,
};

pub(super) fn dispatch(job: &mut JobBuilder<'_>, pass: &Pass) -> Result<()> {
    let name = format!("{}_values", job.call.op().name());
    job.dispatch(&name, pass.workgroups, WORKGROUP_SIZE, || {
        let v = FloatMatrix::new(pass.v, pass.shape.value_size);
        let chunks = param(pass.chunks);
        let (first_slot, lane) = first_slot_and_lane();
        tile::for_each_chunk(pass, |tile| {
            let tracker = is_guarded().then(RangeTracker::new);
            let weights = weights(pass, tile, tracker);
            let first_vector = |query: Query| (query.index * chunks + tile.chunk) * v.vectors;
            for_range(0, v.vectors, WARP_SIZE, |first_column| {
                let vector = first_column + lane;
                let in_integers = || {
                    let slots = tile.slots.saturating_sub(first_slot).min(WARP_SLOTS);
                    for_range(0, vector.lt(v.vectors).select_u32(slots * 4, 0), 1, |output| {
                        let (slot, place) = output.div_rem(4);
                        let query = tile.query(first_slot + slot);
                        let column = vector * 4 + place;
                        if_then(query.keys.gt(0) & column.lt(v.len), || {
                            let sum = fold_range(0, query.keys, 1, F32::ZERO, |sum, key| {
                                let weight = weights.load(key * SLOTS + first_slot + slot);
                                in_soft_float(|| weight.fma(v.load(tile.kv_row(key), column), sum))
                            });
                            pass.scratch.chunk_sums.store(first_vector(query) * 4 + column, sum);
                        });
                    });
                };
                if target().arithmetic == Arithmetic::Integer {
                    return in_integers();
                }

                let queries = [0, 1, 2, 3].map(|slot| tile.query(first_slot + slot));
                let product = Product { tile, weights, v, vector, queries, tracker };
                let sums = with_caller_range_check(|| product.multiply());
                for (query, &sums) in queries.into_iter().zip(sums.as_chunks::<4>().0) {
                    if_then(query.keys.gt(0) & vector.lt(v.vectors), || {
                        pass.scratch.chunk_sums.store_vec4(first_vector(query) + vector, sums);
                    });
                }
                if let Some(tracker) = tracker {
                    if_rarely(any_needs_fallback(tracker), in_integers);
                }
            });
        });
    })
}

/// Each slot's maximum over all its chunks, in shared memory.
fn maxima(pass: &Pass, tile: &Tile<'_>) -> SharedArray<F32> {
    let segment = Segment::new(segment_size(pass.chunks, WORKGROUP_SIZE / SLOTS));
    let query = tile.query(segment.index);
    let start = query.index * param(pass.chunks);
    let chunks = query.visible.div_ceil(CHUNK_LEN);
    let own = fold_range(segment.lane, chunks, segment.size, U32::ZERO, |largest, chunk| {
        largest.max(pass.scratch.maxima.load(start + chunk))
    });
    let largest = F32::from_sort_key(segment.all_reduce(own, U32::max));
    let maxima = SharedArray::new(SLOTS);
    if_then(segment.lane.eq(0) & segment.index.lt(SLOTS), || maxima.store(segment.index, largest));
    barrier();
    maxima
}

/// Replaces the tile's scores by their weights, and gives those in shared memory as `[key][slot]`. A thread has one key.
fn weights(pass: &Pass, tile: &Tile<'_>, tracker: Option<RangeTracker>) -> SharedArray<F32> {
    let maxima = maxima(pass, tile);
    let weights = SharedArray::new(CHUNK_LEN * SLOTS);
    let key = thread_id();
    let slots_of_busy_warps = tile.slots.div_ceil(WARP_SLOTS) * WARP_SLOTS;
    if_then(key.lt(tile.keys), || {
        for_range(0, slots_of_busy_warps, 1, |slot| {
            let query = tile.query(slot);
            let weight = Var::new(F32::ZERO);
            if_then(key.lt(query.keys), || {
                let index = query.index * param(pass.shape.keys) + tile.first_key + key;
                let score = pass.scratch.scores.load_f32(index);
                let maximum = maxima.load(slot);
                weight.set(exact_region(|| (score - maximum).apply::<CutExp>()));
                pass.scratch.scores.store(index, weight.get());
            });
            weights.store(key * SLOTS + slot, weight.get());
            if let Some(tracker) = tracker {
                tracker.track(Role::LeftFactor, weight.get());
            }
        });
    });
    barrier();
    weights
}

/// A thread's part of the product of a tile's weights and 128 columns of V.
struct Product<'a> {
    tile: &'a Tile<'a>,
    weights: SharedArray<F32>,
    v: FloatMatrix,
    /// The thread's vector in a row of V.
    vector: U32,
    queries: [Query; 4],
    tracker: Option<RangeTracker>,
}

impl Product<'_> {
    /// The thread's sums, in order of slot and then of column.
    fn multiply(&self) -> Vec<F32> {
        let stage_keys = stage_len();
        let shared = SharedArray::new(stage_keys * 4 * WARP_SIZE);
        let (first_slot, lane) = first_slot_and_lane();
        // The sums of a query that sees nothing here are not stored, so it needs no mask.
        let seen = |query: &Query| query.keys.eq(0).select(self.tile.keys, query.keys);
        let seen_by_all = self.queries.iter().map(seen).fold(self.tile.keys, U32::min);

        let sums = zeros();
        for_range(0, self.tile.keys, stage_keys, |first_key| {
            self.stage(shared, first_key);
            barrier();
            // A weight of 0 would not hide an infinity or a NaN, so a key that only some of the queries see is masked.
            let add_key = |key_in_stage: U32, is_masked: bool| {
                let key = first_key + key_in_stage;
                let values = shared.load_vec4(key_in_stage * WARP_SIZE + lane);
                let weights = self.weights.load_vec4((key * SLOTS + first_slot) >> 2);
                for ((query, weight), sums) in self.queries.iter().zip(weights).zip(sums.chunks(4))
                {
                    let is_seen = is_masked.then(|| key.lt(query.keys));
                    for (sum, value) in sums.iter().zip(values) {
                        let old = sum.get();
                        let new = weight.fma(value, old);
                        sum.set(is_seen.map_or(new, |is_seen| is_seen.select(new, old)));
                    }
                }
            };
            if_then(first_slot.lt(self.tile.slots) & self.vector.lt(self.v.vectors), || {
                let [unmasked, end] = [seen_by_all, self.tile.keys]
                    .map(|keys| keys.saturating_sub(first_key).min(stage_keys));
                for_range(0, unmasked, 1, |key| add_key(key, false));
                for_range(unmasked, end, 1, |key| add_key(key, true));
            });
            barrier();
        });
        sums.into_iter().map(Var::get).collect()
    }

    /// Copies the next rows of V into shared memory, as vectors `[key][lane]`. A warp loads a row at a time.
    fn stage(&self, shared: SharedArray<F32>, first_key: U32) {
        let warps = WORKGROUP_SIZE / WARP_SIZE;
        let (warp, _) = thread_id().div_rem(WARP_SIZE);
        let steps = (0..stage_len()).step_by(warps as usize);
        if_then(self.vector.lt(self.v.vectors), || {
            let load =
                |step| self.v.load_vector(self.tile.kv_row(first_key + warp + step), self.vector);
            let loaded: Vec<_> = steps.clone().map(load).collect();
            for (step, values) in steps.clone().zip(loaded) {
                shared.store_vec4(thread_id() + step * WARP_SIZE, values);
                if let Some(tracker) = self.tracker {
                    values.into_iter().for_each(|value| tracker.track(Role::RightFactor, value));
                }
            }
        });
    }
}
