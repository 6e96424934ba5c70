//! A few rows against an f32 `[n, k]` matrix that cannot be prepacked, such as a weight that is being trained.
//!
//! Memory bandwidth is the limit, so the matrix is read once, in order. Two vectors' columns of one chunk of `k` are
//! transposed into L1 and multiplied there, while both steps prefetch the next columns.

use isobit_ops::DOT_CHUNK;

use super::{F32, Gemm, transpose};
use crate::simd::{CACHE_LINE, LANES, Simd, prefetch};

/// Two vectors hide half of an FMA's latency, and their chunk still leaves room in L1.
const COLUMNS: usize = 2 * LANES;
/// The columns that are transposed between two bursts of prefetches, and their steps of `k`.
const BURST: [usize; 2] = [8, 32];

#[repr(align(64))]
struct Chunk([f32; DOT_CHUNK * COLUMNS]);

/// `C = A · Bᵀ`, for `m` rows of `a` and the first `n` rows of `b`, each of `k` floats, where `k` is not 0.
///
/// # Safety
/// The `m × n` elements at `c` are valid, and nothing else uses them during the call.
pub(crate) unsafe fn multiply_unpacked<S: Simd>(
    simd: S,
    [m, n, k]: [usize; 3],
    a: &[f32],
    b: &[f32],
    c: *mut f32,
    c_row_stride: usize,
) {
    let mut chunk = Chunk([0.0; DOT_CHUNK * COLUMNS]);
    for column in (0..n).step_by(COLUMNS) {
        let columns = COLUMNS.min(n - column);
        for k_start in (0..k).step_by(DOT_CHUNK) {
            let steps = DOT_CHUNK.min(k - k_start);
            let ahead = b.get((column + COLUMNS) * k + k_start * COLUMNS..).unwrap_or_default();
            let ahead: &[u8] = bytemuck::cast_slice(&ahead[..ahead.len().min(steps * COLUMNS)]);
            // Transposing takes about as long as multiplying 8 rows. Under 4 rows, FMAs wait for each other.
            let (early, late) = ahead.split_at(ahead.len() * 8 / (8 + m.max(4)));

            let mut lines = early.chunks(CACHE_LINE);
            let bursts = columns.div_ceil(BURST[0]) * steps.div_ceil(BURST[1]);
            let lines_per_burst = lines.len().div_ceil(bursts);
            for first in (0..columns).step_by(BURST[0]) {
                for step in (0..steps).step_by(BURST[1]) {
                    lines.by_ref().take(lines_per_burst).for_each(|line| prefetch(line.as_ptr()));
                    let src = &b[(column + first) * k + k_start + step..];
                    let shape = [BURST[0].min(columns - first), BURST[1].min(steps - step)];
                    transpose(simd, src, k, shape, &mut chunk.0[step * COLUMNS + first..], COLUMNS);
                }
            }
            let gemm = Gemm::<F32> {
                m,
                n: columns,
                k: steps,
                a: &a[k_start..],
                a_row_stride: k,
                b: &chunk.0,
                b_row_stride: COLUMNS,
                b_vector_stride: LANES,
                accumulate: k_start > 0,
                prefetch: late,
            };
            // SAFETY: the columns are among the caller's.
            unsafe { gemm.run_raw(simd, c.add(column), c_row_stride) };
        }
    }
}
