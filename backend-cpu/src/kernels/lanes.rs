//! Reductions of one row, written so that the compiler vectorises them. Call them inside
//! [`Simd::vectorize`].

use isobit_core::float::{from_rank, rank};
use isobit_ops::{SUM_BLOCK, SUM_LANES};

use crate::simd::Simd;

#[inline(always)]
pub(super) fn maximum(a: f32, b: f32) -> f32 {
    from_rank(rank(a).max(rank(b)))
}

#[inline(always)]
pub(super) fn minimum(a: f32, b: f32) -> f32 {
    -maximum(-a, -b)
}

/// The largest `f(x)`. Integer maxima have no order to keep.
#[inline(always)]
pub(super) fn largest<T: Copy>(row: &[T], f: impl Fn(T) -> i32) -> i32 {
    let mut largest = i32::MIN;
    for &x in row {
        largest = largest.max(f(x));
    }
    largest
}

#[inline(always)]
pub(super) fn max(row: &[f32]) -> f32 {
    from_rank(largest(row, rank))
}

/// The sum of `f(x)` by rule 4, whose 32 lanes are a few vectors.
#[inline(always)]
pub(super) fn sum<S: Simd>(simd: S, row: &[f32], f: impl Fn(f32) -> f32 + Copy) -> f32 {
    if row.len() > SUM_BLOCK {
        return sum_blocks(simd, row, f);
    }
    let (mut lanes, (whole, tail)) = ([0.0; SUM_LANES], row.as_chunks::<SUM_LANES>());
    for values in whole {
        for lane in 0..SUM_LANES {
            lanes[lane] += f(values[lane]);
        }
    }
    // A lane is never -0, so the zeros past the tail change nothing.
    let mut last = [0.0; SUM_LANES];
    for (last, &x) in last.iter_mut().zip(tail) {
        *last = f(x);
    }
    for lane in 0..SUM_LANES {
        lanes[lane] += last[lane];
    }
    fold(lanes)
}

/// Rule 4's levels from the top down: at most 1024 parts, each a power of 1024 long.
fn sum_blocks<S: Simd>(simd: S, row: &[f32], f: impl Fn(f32) -> f32 + Copy) -> f32 {
    let mut part = SUM_BLOCK;
    while row.len().div_ceil(part) > SUM_BLOCK {
        part *= SUM_BLOCK;
    }
    simd.vectorize(
        #[inline(always)]
        || {
            let mut lanes = [0.0; SUM_LANES];
            for (i, part) in row.chunks(part).enumerate() {
                lanes[i % SUM_LANES] += sum(simd, part, f);
            }
            fold(lanes)
        },
    )
}

#[inline(always)]
fn fold(lanes: [f32; SUM_LANES]) -> f32 {
    // Seeing the folds, the compiler would shape the caller's loop for the narrowest of them.
    let mut lanes = std::hint::black_box(lanes);
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] += lanes[lane + width];
        }
    }
    lanes[0]
}
