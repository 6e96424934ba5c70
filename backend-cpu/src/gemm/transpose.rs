//! An out-of-place f32 transpose, in blocks of 8 × 8.

use crate::simd::Simd;

/// `dst[j][i] = src[i][j]`, where `src` is `rows × columns`. Both matrices are row-major.
pub(crate) fn transpose<S: Simd>(
    simd: S,
    src: &[f32],
    src_row_stride: usize,
    [rows, columns]: [usize; 2],
    dst: &mut [f32],
    dst_row_stride: usize,
) {
    if rows == 0 || columns == 0 {
        return;
    }
    assert!(
        (rows - 1) * src_row_stride + columns <= src.len()
            && (columns - 1) * dst_row_stride + rows <= dst.len()
    );
    // SAFETY: by the assertion.
    unsafe {
        transpose_raw(simd, src, src_row_stride, [rows, columns], dst.as_mut_ptr(), dst_row_stride)
    }
}

/// [`transpose`], into rows between which other threads may be writing.
///
/// # Safety
/// `src` holds its matrix, and the elements of the matrix at `dst_ptr` are writable.
pub(crate) unsafe fn transpose_raw<S: Simd>(
    simd: S,
    src: &[f32],
    src_row_stride: usize,
    [rows, columns]: [usize; 2],
    dst_ptr: *mut f32,
    dst_row_stride: usize,
) {
    let blocked_rows = rows / 8 * 8;
    let blocked_columns = columns / 8 * 8;
    let src_ptr = src.as_ptr();
    simd.vectorize(
        #[inline(always)]
        move || {
            for i in (0..blocked_rows).step_by(8) {
                for j in (0..blocked_columns).step_by(8) {
                    // SAFETY: the block lies inside both matrices.
                    unsafe {
                        let src = src_ptr.add(i * src_row_stride + j);
                        transpose_block(
                            simd,
                            src,
                            src_row_stride,
                            dst_ptr.add(j * dst_row_stride + i),
                            dst_row_stride,
                        );
                    }
                }
            }
        },
    );

    // The right and bottom edges move one element at a time.
    let first_row = if blocked_columns == columns { blocked_rows } else { 0 };
    for i in first_row..rows {
        let first_column = if i < blocked_rows { blocked_columns } else { 0 };
        for j in first_column..columns {
            // SAFETY: the element lies inside the matrix.
            unsafe { *dst_ptr.add(j * dst_row_stride + i) = src[i * src_row_stride + j] };
        }
    }
}

/// Moves one block of 8 × 8.
///
/// # Safety
/// The block lies inside both matrices.
#[inline(always)]
pub(super) unsafe fn transpose_block<S: Simd>(
    simd: S,
    src: *const f32,
    src_row_stride: usize,
    dst: *mut f32,
    dst_row_stride: usize,
) {
    // SAFETY: the caller's duty.
    unsafe {
        let row = |r: usize| &*src.add(r * src_row_stride).cast();
        let block = [row(0), row(1), row(2), row(3), row(4), row(5), row(6), row(7)];
        for (c, column) in simd.transpose_8x8(block).iter().enumerate() {
            *dst.add(c * dst_row_stride).cast() = *column;
        }
    }
}
