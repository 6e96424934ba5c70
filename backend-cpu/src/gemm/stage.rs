//! Copies of a block of an operand into the f32 panels that tiles read from the first-level cache.

use super::Storage;
use crate::simd::{Simd, WIDTH};

/// Widens rows of a packed panel.
pub(crate) fn stage_packed<S: Simd, W: Storage>(simd: S, from: &[W::Bits], panel: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        || {
            for (from, to) in from.as_chunks().0.iter().zip(panel.as_chunks_mut().0) {
                simd.store(W::load(simd, from), to);
            }
        },
    );
}

/// Widens `columns` of a matrix whose elements are `strides` apart along `k` and along `n`.
/// The panel's other columns become zeros, so that they cost no time as subnormals.
pub(crate) fn stage_strided<S: Simd, W: Storage>(
    simd: S,
    from: &[W::Bits],
    strides: [usize; 2],
    columns: usize,
    panel: &mut [f32],
) {
    let depth = panel.len() / WIDTH;
    if columns < WIDTH {
        panel.fill(0.0);
    }
    if strides[0] == 1 && size_of::<W::Bits>() == size_of::<f32>() {
        return transpose(
            simd,
            bytemuck::cast_slice(from),
            strides[1],
            [columns, depth],
            panel,
            WIDTH,
        );
    }
    simd.vectorize(
        #[inline(always)]
        || {
            for (k, row) in panel.as_chunks_mut::<WIDTH>().0.iter_mut().enumerate() {
                let from = &from[k * strides[0]..];
                if strides[1] == 1 && columns == WIDTH {
                    row.iter_mut().zip(&from[..WIDTH]).for_each(|(to, &bits)| *to = W::widen(bits));
                } else {
                    (0..columns).for_each(|j| row[j] = W::widen(from[j * strides[1]]));
                }
            }
        },
    );
}

/// `to[j][i] = from[i][j]`, for `rows` values of `i` and `columns` of `j`.
pub(crate) fn transpose<S: Simd>(
    simd: S,
    from: &[f32],
    from_stride: usize,
    [rows, columns]: [usize; 2],
    to: &mut [f32],
    to_stride: usize,
) {
    if rows == 0 || columns == 0 {
        return;
    }
    assert!(
        (rows - 1) * from_stride + columns <= from.len()
            && (columns - 1) * to_stride + rows <= to.len()
    );
    let (whole_rows, whole_columns) = (rows / 8 * 8, columns / 8 * 8);
    simd.vectorize(
        #[inline(always)]
        || {
            for i in (0..whole_rows).step_by(8) {
                for j in (0..whole_columns).step_by(8) {
                    // SAFETY: the 8 by 8 block lies inside both matrices, by the assertion.
                    unsafe {
                        let row = |r: usize| &*from.as_ptr().add((i + r) * from_stride + j).cast();
                        let block = simd.transpose([
                            row(0),
                            row(1),
                            row(2),
                            row(3),
                            row(4),
                            row(5),
                            row(6),
                            row(7),
                        ]);
                        for (c, column) in block.iter().enumerate() {
                            *to.as_mut_ptr().add((j + c) * to_stride + i).cast() = *column;
                        }
                    }
                }
            }
        },
    );
    for i in 0..rows {
        for j in if i < whole_rows { whole_columns } else { 0 }..columns {
            to[j * to_stride + i] = from[i * from_stride + j];
        }
    }
}
