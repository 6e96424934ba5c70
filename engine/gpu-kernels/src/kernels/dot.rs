//! Rule 3 (dot product), in one thread or split along K across a workgroup.
//!
//! The rule cuts the inner axis, K, into *chunks* of 128. A chunk is one chain of `fma` from +0, and the chunks' sums
//! are added in ascending order. So different threads may compute different chunks without changing a bit.

use isobit_ops::DOT_CHUNK;

use crate::float::{F32, exact_region};
use crate::lang::{
    Bool, SharedArray, U32, Var, barrier, fold_range, for_range, if_then, param, thread_id,
    workgroup_size,
};

/// The terms in a chunk of rule 3 (dot product).
pub(super) const CHUNK_LEN: u32 = DOT_CHUNK as u32;

/// A dot product, as a loop along K that is unrolled so that each iteration can use vector loads.
pub(super) struct DotProduct<'a> {
    /// The iterations of the loop: K divided by `unroll`.
    pub(super) iterations: U32,
    /// The terms in an iteration, a power of two.
    pub(super) unroll: u32,
    /// Loads the `unroll` pairs of factors of one iteration.
    pub(super) load: &'a dyn Fn(U32) -> Vec<(F32, F32)>,
}

impl DotProduct<'_> {
    fn iterations_per_chunk(&self) -> u32 {
        CHUNK_LEN / self.unroll
    }

    fn chunks(&self) -> U32 {
        self.iterations.div_ceil(self.iterations_per_chunk())
    }

    pub(super) fn chunk_sum(&self, chunk: U32) -> F32 {
        let first = chunk * self.iterations_per_chunk();
        // The inner `min`, here and in `SplitK`, gives the loop a bound that `for_range` can prove.
        let count = (self.iterations - first).min(self.iterations.min(self.iterations_per_chunk()));
        exact_region(|| {
            fold_range(0, count, 1, F32::ZERO, |mut sum, i| {
                for (a, b) in (self.load)(first + i) {
                    sum = a.dot_fma(b, sum);
                }
                sum
            })
        })
    }

    /// Computes the whole dot product in the current thread.
    pub(super) fn compute(&self) -> F32 {
        exact_region(|| {
            fold_range(0, self.chunks(), 1, F32::ZERO, |total, chunk| total + self.chunk_sum(chunk))
        })
    }
}

/// Deterministic split-K within a workgroup: several threads share each dot product, and take a chunk each.
///
/// The workgroup is a grid of `splits` × outputs. Consecutive threads have consecutive outputs, so that their loads
/// coalesce.
#[derive(Clone, Copy)]
pub(super) struct SplitK {
    log2_outputs: U32,
    /// The threads that share an output.
    splits: U32,
    /// Which of those threads this one is.
    split: U32,
    /// Which of the workgroup's outputs this thread works on.
    pub(super) output: U32,
}

impl SplitK {
    /// Divides the workgroup among `outputs` dot products: a power of two, and at most the workgroup's size.
    pub(super) fn new(outputs: usize) -> Self {
        let log2_outputs = param(outputs.ilog2() as usize);
        let splits = param(workgroup_size() as usize / outputs);
        let (split, output) = thread_id().div_rem_pow2(log2_outputs);
        Self { log2_outputs, splits, split, output }
    }

    /// Whether this is the one thread of its output in which [`Self::accumulate`] keeps the total.
    pub(super) fn is_leader(self) -> Bool {
        self.split.eq(0)
    }

    /// Adds the chunks of each output's `dot` to its leader's `total`, in order.
    ///
    /// In each round, every thread writes one chunk's sum to shared memory, and the leaders add those up. All threads
    /// of the workgroup must call this, and those whose output is not `in_bounds` only take part in the barriers.
    pub(super) fn accumulate(self, total: Var<F32>, dot: &DotProduct<'_>, in_bounds: Bool) {
        let chunks = dot.chunks();
        let partial_sums = SharedArray::new(workgroup_size());
        for_range(0, chunks, self.splits, |first_chunk| {
            let active_splits = (chunks - first_chunk).min(chunks.min(self.splits));
            if_then(in_bounds & self.split.lt(active_splits), || {
                partial_sums.store(thread_id(), dot.chunk_sum(first_chunk + self.split));
            });
            barrier();
            if_then(in_bounds & self.is_leader(), || {
                total.set(exact_region(|| {
                    fold_range(0, active_splits, 1, total.get(), |sum, split| {
                        sum + partial_sums.load((split << self.log2_outputs) + self.output)
                    })
                }));
            });
            barrier();
        });
    }
}
