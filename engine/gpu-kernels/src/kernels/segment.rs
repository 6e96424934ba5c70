//! Segmented reductions across the threads of a workgroup, and rule 4 (sum) on top of them.
//!
//! Rule 4 sums a *block* of up to 1024 values as a warp would: each of 32 lanes adds every 32nd value, and a butterfly
//! adds the lanes. The sums of several blocks are then summed by the same rule.
//!
//! These functions have barriers, so every thread of the workgroup must call them.

use isobit_ops::{SUM_BLOCK, SUM_LANES};

use crate::float::{F32, exact_region};
use crate::lang::{
    SharedArray, U32, Var, Word, barrier, fold_range, for_range, if_then, param, shuffle_xor,
    target, thread_id, workgroup_size,
};

/// The lanes of rule 4 (sum), which is also the size of a warp on a target with shuffles.
pub(super) const WARP_SIZE: u32 = SUM_LANES as u32;
/// The values in a block of rule 4 (sum).
pub(super) const SUM_BLOCK_LEN: u32 = SUM_BLOCK as u32;
/// The longest row whose block sums themselves fit one block.
pub(super) const MAX_TWO_LEVEL_SUM: usize = SUM_BLOCK * SUM_BLOCK;

/// The size of a segment that has a thread for each of `len` values, up to `max_threads`.
pub(super) fn segment_size(len: usize, max_threads: u32) -> usize {
    len.next_power_of_two().min(max_threads as usize)
}

/// Consecutive threads that reduce together, like a tiled partition in CUDA's cooperative groups.
///
/// A workgroup is divided into segments of one size, a power of two that may be smaller or larger than a warp. The size
/// is a parameter of the dispatch, so several short rows can share a workgroup without a shader of their own.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    /// `size`, as the host knows it.
    threads: usize,
    pub(super) log2_size: U32,
    pub(super) size: U32,
    /// The segment's index in the workgroup.
    pub(super) index: U32,
    /// The thread's index in the segment.
    pub(super) lane: U32,
}

impl Segment {
    /// The current thread's segment, when the workgroup is divided into segments of `threads`.
    pub(super) fn new(threads: usize) -> Self {
        let log2_size = param(threads.ilog2() as usize);
        let size = param(threads);
        let index = thread_id() >> log2_size;
        let lane = thread_id() & (size - 1);
        Self { threads, log2_size, size, index, lane }
    }

    pub(super) fn whole_workgroup() -> Self {
        Self::new(workgroup_size() as usize)
    }

    /// Reduces one value from each lane by a butterfly, and gives the result to every lane.
    ///
    /// The distance between partners halves at each level, as in the tree of rule 4 (sum). Levels within a warp use
    /// shuffles if the target has them, and the others exchange through shared memory. `combine` must be commutative.
    pub(super) fn all_reduce<T: Word>(self, value: T, combine: impl Fn(T, T) -> T) -> T {
        let has_shuffles = target().warp_shuffles;
        let shuffle_levels =
            if has_shuffles { self.log2_size.min(WARP_SIZE.ilog2()) } else { U32::ZERO };
        // The `min` gives the loop a bound that `for_range` can prove.
        let shared_levels = self.log2_size.min(self.log2_size - shuffle_levels);
        let distance = |level: U32| self.size >> (level + 1);

        // The exchange is double-buffered, so that a level needs one barrier and not two.
        let exchange = SharedArray::new(2 * workgroup_size());
        let value = fold_range(0, shared_levels, 1, value, |value, level| {
            let buffer = (level & 1) * workgroup_size();
            exchange.store(buffer + thread_id(), value);
            barrier();
            let partner = thread_id() ^ distance(level);
            combine(value, exchange.load(buffer + partner))
        });
        barrier();
        if !has_shuffles {
            return value;
        }
        fold_range(shared_levels, self.log2_size, 1, value, |value, level| {
            combine(value, shuffle_xor(value, distance(level)))
        })
    }

    /// Rule 4 (sum) for the first block of `value(0..count)`. Every lane gets the result.
    ///
    /// The segment has 32 lanes, or at least one for each value. The lanes that a smaller segment lacks would hold +0,
    /// which changes no sum.
    pub(super) fn block_sum(self, count: U32, value: impl Fn(U32) -> F32) -> F32 {
        let count = count.min(SUM_BLOCK_LEN);
        let lane_sum = exact_region(|| {
            fold_range(self.lane, count, WARP_SIZE, F32::ZERO, |sum, i| sum + value(i))
        });
        self.all_reduce(lane_sum, |a, b| a + b)
    }

    /// Rule 4 (sum) for `value(0..count)`, up to [`MAX_TWO_LEVEL_SUM`] values. Every lane gets the result.
    ///
    /// Each warp of the segment sums one block at a time into shared memory, and then every warp sums those results.
    /// If there is more than one block, the segment must be the whole workgroup.
    pub(super) fn sum(self, count: U32, value: impl Fn(U32) -> F32) -> F32 {
        let warp = Self::new(segment_size(self.threads, WARP_SIZE));
        // No values are one empty block, whose sum is +0.
        let blocks = count.div_ceil(SUM_BLOCK_LEN).max(1);
        // Indexed by block if there are several blocks, and by segment if there are several segments.
        let block_sums = SharedArray::new(SUM_BLOCK_LEN);
        let warps = param(self.threads / warp.threads);
        for_range(0, blocks, warps, |first_block| {
            let block = first_block + (self.lane >> warp.log2_size);
            let start = block * SUM_BLOCK_LEN;
            let remaining = count - start.min(count);
            let sum = warp.block_sum(remaining, |i| value(start + i));
            if_then(block.lt(blocks) & warp.lane.eq(0), || {
                block_sums.store(self.index + block, sum);
            });
        });
        barrier();
        let total = Var::new(block_sums.load(self.index));
        if_then(blocks.gt(1), || total.set(warp.block_sum(blocks, |block| block_sums.load(block))));
        total.get()
    }
}
