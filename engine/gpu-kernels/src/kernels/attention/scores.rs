//! The first dispatch of attention: `dot(q, k) * scale` for a tile and a chunk, and each query's maximum.
//!
//! A thread has its warp's four queries, and the four keys that are its lane's modulo 32.

use isobit_core::Result;

use super::tile::{
    self, FloatMatrix, Tile, WARP_SLOTS, WORKGROUP_SIZE, any_needs_fallback, first_slot_and_lane,
    stage_len, zeros,
};
use super::{Pass, SLOTS};
use crate::Arithmetic;
use crate::float::{F32, RangeTracker, Role, in_soft_float, is_guarded, with_caller_range_check};
use crate::job::JobBuilder;
use crate::kernels::dot::{CHUNK_LEN, DotProduct};
use crate::kernels::segment::{Segment, WARP_SIZE, segment_size};
use crate::lang::{
    Bool, SharedArray, U32, Var, barrier, fold_range, for_range, if_rarely, if_then, param,
    select_element, select_run, target, thread_id,
};

const KEYS_PER_THREAD: u32 = CHUNK_LEN / WARP_SIZE;
/// From one vector of every key to the next in shared memory. The padding spreads a key's stores over the banks.
const KEY_STRIDE: u32 = CHUNK_LEN + 1;

pub(super) fn dispatch(job: &mut JobBuilder<'_>, pass: &Pass) -> Result<()> {
    let name = format!("{}_scores", job.call.op().name());
    job.dispatch(&name, pass.workgroups, WORKGROUP_SIZE, || {
        let q = FloatMatrix::new(pass.q, pass.shape.size);
        let k = FloatMatrix::new(pass.k, pass.shape.size);
        let scale = F32::param(pass.shape.scale);
        let (first_slot, lane) = first_slot_and_lane();
        // With fewer keys than a warp has lanes, only its first segment has any.
        let warp = Segment::new(segment_size(pass.shape.keys, WARP_SIZE));
        tile::for_each_chunk(pass, |tile| {
            let (dots, needs_soft_float) = if target().arithmetic == Arithmetic::Integer {
                (vec![F32::ZERO; (WARP_SLOTS * KEYS_PER_THREAD) as usize], Bool::TRUE)
            } else {
                let tracker = is_guarded().then(RangeTracker::new);
                let dots = with_caller_range_check(|| multiply(tile, q, k, tracker));
                (dots, tracker.map_or(!Bool::TRUE, any_needs_fallback))
            };

            // Every warp takes part in each reduction, since that may have barriers.
            for_range(0, tile.slots.min(WARP_SLOTS), 1, |slot| {
                let query = tile.query(first_slot + slot);
                let dots = select_run(&dots, KEYS_PER_THREAD as usize, slot);
                let start = query.index * param(pass.shape.keys) + tile.first_key;
                let largest = fold_range(lane, query.keys, WARP_SIZE, U32::ZERO, |largest, key| {
                    let dot = Var::new(select_element(&dots, key.div_rem(WARP_SIZE).0));
                    if_rarely(needs_soft_float, || {
                        dot.set(dot_in_soft_float(q, query.row, k, tile.kv_row(key)));
                    });
                    let score = dot.get() * scale;
                    pass.scratch.scores.store(start + key, score);
                    largest.max(score.sort_key())
                });
                let largest = warp.all_reduce(largest, U32::max);
                if_then(lane.eq(0) & query.keys.gt(0), || {
                    pass.scratch
                        .maxima
                        .store(query.index * param(pass.chunks) + tile.chunk, largest);
                });
            });
        });
    })
}

fn dot_in_soft_float(q: FloatMatrix, q_row: U32, k: FloatMatrix, k_row: U32) -> F32 {
    let load = |i| vec![(q.load(q_row, i), k.load(k_row, i))];
    in_soft_float(|| DotProduct { iterations: q.len, unroll: 1, load: &load }.compute())
}

/// A thread's dot products by rule 3, in order of slot and then of key.
fn multiply(
    tile: &Tile<'_>,
    q: FloatMatrix,
    k: FloatMatrix,
    tracker: Option<RangeTracker>,
) -> Vec<F32> {
    let stage_vectors = stage_len() / 4;
    // Both are vectors `[vector of the stage][slot or key]`.
    let shared_q = SharedArray::new(4 * stage_vectors * SLOTS);
    let shared_k = SharedArray::new(4 * stage_vectors * KEY_STRIDE);
    let track = |role, values: [F32; 4]| {
        if let Some(tracker) = tracker {
            values.into_iter().for_each(|value| tracker.track(role, value));
        }
    };

    // Consecutive threads stage consecutive vectors of a row.
    let (staged_row, staged_vector) = thread_id().div_rem(stage_vectors);
    let q_row = tile.query(staged_row).row;
    let key_steps = (0..CHUNK_LEN).step_by((WORKGROUP_SIZE / stage_vectors) as usize);
    let keys: Vec<_> = key_steps.map(|step| staged_row + step).collect();
    let k_rows: Vec<_> = keys.iter().map(|&key| tile.kv_row(key)).collect();
    let stage = |first_vector: U32| {
        let vector = first_vector + staged_vector;
        let loaded: Vec<_> = k_rows.iter().map(|&row| k.load_vector(row, vector)).collect();
        if_then(staged_row.lt(SLOTS), || {
            let values = q.load_vector(q_row, vector);
            track(Role::LeftFactor, values);
            shared_q.store_vec4(staged_vector * SLOTS + staged_row, values);
        });
        for (&key, values) in keys.iter().zip(loaded) {
            track(Role::RightFactor, values);
            shared_k.store_vec4(staged_vector * KEY_STRIDE + key, values);
        }
    };

    let (first_slot, lane) = first_slot_and_lane();
    let add_vector = |vector: U32, sums: &[Var<F32>]| {
        let first_key = vector * KEY_STRIDE + lane;
        let keys: Vec<_> =
            (0..KEYS_PER_THREAD).map(|i| shared_k.load_vec4(first_key + i * WARP_SIZE)).collect();
        for (slot, sums) in (0..).zip(sums.chunks(keys.len())) {
            let query = shared_q.load_vec4(vector * SLOTS + first_slot + slot);
            for (sum, key) in sums.iter().zip(&keys) {
                sum.set(query.iter().zip(key).fold(sum.get(), |sum, (&a, &b)| a.fma(b, sum)));
            }
        }
    };

    let totals = zeros();
    let vectors_per_chunk = CHUNK_LEN / 4;
    for_range(0, k.vectors, vectors_per_chunk, |chunk_start| {
        let sums = zeros();
        let vectors = (k.vectors - chunk_start).min(k.vectors.min(vectors_per_chunk));
        for_range(0, vectors, stage_vectors, |first| {
            stage(chunk_start + first);
            barrier();
            if_then(first_slot.lt(tile.slots), || {
                for_range(0, (vectors - first).min(stage_vectors), 1, |vector| {
                    add_vector(vector, &sums)
                });
            });
            barrier();
        });
        for (total, sum) in totals.iter().zip(sums) {
            total.set(total.get() + sum.get());
        }
    });
    totals.into_iter().map(Var::get).collect()
}
