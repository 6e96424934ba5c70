//! A few rows against an f32 `[n, k]` matrix that cannot be prepacked, such as a weight that is being trained.
//!
//! Memory bandwidth is the limit, so the matrix is read once, in order. A few columns of one chunk of `k` are transposed
//! into L1 and multiplied there, while each of those steps prefetches half as much of the next columns.

use isobit_ops::DOT_CHUNK;

use super::transpose::transpose_block;
use super::{F32, Gemm, transpose};
use crate::simd::{CACHE_LINE, LANES, Simd, prefetch};

/// Up to this many rows take one vector of columns at a time, which prefetches best. More take two, for fewer loads.
const FEW_ROWS: usize = 2;

#[repr(align(64))]
struct Chunk([f32; DOT_CHUNK * 2 * LANES]);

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
    let width = if m <= FEW_ROWS { LANES } else { 2 * LANES };
    let mut chunk = Chunk([0.0; _]);
    for column in (0..n).step_by(width) {
        let columns = width.min(n - column);
        for k_start in (0..k).step_by(DOT_CHUNK) {
            let steps = DOT_CHUNK.min(k - k_start);
            let ahead = b.get((column + width) * k + k_start * width..).unwrap_or_default();
            let ahead: &[u8] = bytemuck::cast_slice(&ahead[..ahead.len().min(steps * width)]);
            let (early, late) = ahead.split_at(ahead.len() / 2);

            let src = &b[column * k + k_start..];
            transpose_prefetching(
                simd,
                src,
                k,
                [columns, steps],
                &mut chunk.0,
                width,
                early.as_ptr(),
            );
            let gemm = Gemm::<F32> {
                m,
                n: columns,
                k: steps,
                a: &a[k_start..],
                a_row_stride: k,
                b: &chunk.0,
                b_row_stride: width,
                b_vector_stride: LANES,
                accumulate: k_start > 0,
                prefetch: late,
            };
            // SAFETY: the columns are among the caller's.
            unsafe { gemm.run_raw(simd, c.add(column), c_row_stride) };
        }
    }
}

/// [`transpose`], which prefetches two cache lines from `ahead` on for each block of four that it moves.
fn transpose_prefetching<S: Simd>(
    simd: S,
    src: &[f32],
    src_row_stride: usize,
    [rows, columns]: [usize; 2],
    dst: &mut [f32],
    dst_row_stride: usize,
    mut ahead: *const u8,
) {
    if !rows.is_multiple_of(8) || !columns.is_multiple_of(8) {
        return transpose(simd, src, src_row_stride, [rows, columns], dst, dst_row_stride);
    }
    assert!((rows - 1) * src_row_stride + columns <= src.len());
    assert!((columns - 1) * dst_row_stride + rows <= dst.len());
    let src = src.as_ptr();
    let dst = dst.as_mut_ptr();
    simd.vectorize(
        #[inline(always)]
        move || {
            for i in (0..rows).step_by(8) {
                for j in (0..columns).step_by(8) {
                    prefetch(ahead);
                    prefetch(ahead.wrapping_add(CACHE_LINE));
                    ahead = ahead.wrapping_add(2 * CACHE_LINE);
                    // SAFETY: by the assertions, the block lies inside both matrices.
                    unsafe {
                        let src = src.add(i * src_row_stride + j);
                        transpose_block(
                            simd,
                            src,
                            src_row_stride,
                            dst.add(j * dst_row_stride + i),
                            dst_row_stride,
                        );
                    }
                }
            }
        },
    );
}
