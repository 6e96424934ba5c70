//! Maxima and sums of one row, written so that the compiler vectorises them. Call them inside [`Simd::vectorize`].
//!
//! Floats are compared through [`rank`], which maps them to integers in the total order of rule 7 (order and ties). An
//! integer maximum is associative, so the compiler may compute it in any order.

use isobit_core::float::{from_rank, rank};
use isobit_ops::{SUM_BLOCK, SUM_LANES};

use crate::simd::Simd;

#[inline(always)]
pub(super) fn maximum(a: f32, b: f32) -> f32 {
    from_rank(rank(a).max(rank(b)))
}

/// NaN has the highest rank, so a minimum that propagates NaN is the maximum of the negations.
#[inline(always)]
pub(super) fn minimum(a: f32, b: f32) -> f32 {
    -maximum(-a, -b)
}

/// The largest `key(x)` in the row, or `i32::MIN` if the row is empty.
#[inline(always)]
pub(super) fn max_key<T: Copy>(row: &[T], key: impl Fn(T) -> i32) -> i32 {
    let mut max = i32::MIN;
    for &x in row {
        max = max.max(key(x));
    }
    max
}

#[inline(always)]
pub(super) fn max(row: &[f32]) -> f32 {
    from_rank(max_key(row, rank))
}

/// The first index with the largest `key(x)`. A vectorised pass finds the first block that holds the maximum, and a
/// scalar search finds the maximum in that block.
#[inline(always)]
pub(super) fn argmax<T: Copy>(row: &[T], key: impl Fn(T) -> i32 + Copy) -> i32 {
    const BLOCK: usize = 256;
    let mut best = i32::MIN;
    let mut best_start = 0;
    for (block, values) in row.chunks(BLOCK).enumerate() {
        let block_max = max_key(values, key);
        if block_max > best {
            best = block_max;
            best_start = block * BLOCK;
        }
    }
    let offset = row[best_start..].iter().take_while(|&&x| key(x) != best).count();
    (best_start + offset) as i32
}

/// The sum of `term(x)` by rule 4 (sum), whose [`SUM_LANES`] partial sums fill a few SIMD registers.
#[inline(always)]
pub(super) fn sum<S: Simd>(simd: S, row: &[f32], term: impl Fn(f32) -> f32 + Copy) -> f32 {
    if row.len() > SUM_BLOCK {
        return sum_long_row(simd, row, term);
    }
    let (groups, tail) = row.as_chunks::<SUM_LANES>();
    let mut lanes = [0.0; SUM_LANES];
    for values in groups {
        for lane in 0..SUM_LANES {
            lanes[lane] += term(values[lane]);
        }
    }
    // A partial sum is never -0, so padding the tail with +0 changes nothing.
    let mut padded_tail = [0.0; SUM_LANES];
    for (padded, &x) in padded_tail.iter_mut().zip(tail) {
        *padded = term(x);
    }
    for lane in 0..SUM_LANES {
        lanes[lane] += padded_tail[lane];
    }
    horizontal_sum(lanes)
}

/// Rule 4 (sum) adds blocks, and then adds the list of their sums by the same rule. This function walks that tree from
/// its root, so it needs no memory for the lists. The root has at most [`SUM_BLOCK`] subtrees, each of which covers a
/// power of `SUM_BLOCK` elements.
fn sum_long_row<S: Simd>(simd: S, row: &[f32], term: impl Fn(f32) -> f32 + Copy) -> f32 {
    let mut subtree_len = SUM_BLOCK;
    while row.len().div_ceil(subtree_len) > SUM_BLOCK {
        subtree_len *= SUM_BLOCK;
    }
    simd.vectorize(
        #[inline(always)]
        || {
            let mut lanes = [0.0; SUM_LANES];
            for (i, subtree) in row.chunks(subtree_len).enumerate() {
                lanes[i % SUM_LANES] += sum(simd, subtree, term);
            }
            horizontal_sum(lanes)
        },
    )
}

/// Adds the upper half of the partial sums to the lower half, until one is left.
#[inline(always)]
fn horizontal_sum(lanes: [f32; SUM_LANES]) -> f32 {
    // Without `black_box`, the compiler would vectorise the caller's loop only as wide as the narrowest step here.
    let mut lanes = std::hint::black_box(lanes);
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] += lanes[lane + width];
        }
    }
    lanes[0]
}
