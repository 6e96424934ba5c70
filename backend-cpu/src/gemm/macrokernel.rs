//! The macrokernel: the two loops that cover a block of C with register tiles.

use super::microkernel::{Tile, edge_tile, has_contiguous_rows, widest_tile};
use super::{MR, PREFETCH_DISTANCE, StoredFloat};
use crate::simd::{LANES, Simd};

/// One block of `C = A · B`, by rule 3 (dot product). Strides count elements.
pub(crate) struct Gemm<'a, F: StoredFloat> {
    pub(crate) m: usize,
    pub(crate) n: usize,
    pub(crate) k: usize,
    /// Row-major, `m × k`.
    pub(crate) a: &'a [f32],
    pub(crate) a_row_stride: usize,
    /// `k` rows of whole vectors, even where `n` ends inside a vector.
    pub(crate) b: &'a [F::Bits],
    pub(crate) b_row_stride: usize,
    /// The distance from one vector in a row of B to the next.
    pub(crate) b_vector_stride: usize,
    /// Whether to add to C (β = 1) rather than overwrite it (β = 0). C must then hold the total of whole chunks of `k`.
    pub(crate) accumulate: bool,
    /// Memory that the caller reads next. The tiles divide it between them, and prefetch it between their FMAs.
    pub(crate) prefetch: &'a [u8],
}

/// The [`Gemm::prefetch`] that stays a fixed distance ahead of one pass over the first `len` elements of `stream`.
pub(crate) fn lookahead<T: bytemuck::Pod>(stream: &[T], len: usize) -> &[u8] {
    let ahead = bytemuck::cast_slice(stream).get(PREFETCH_DISTANCE..).unwrap_or_default();
    &ahead[..ahead.len().min(len * size_of::<T>())]
}

impl<F: StoredFloat> Gemm<'_, F> {
    /// Computes the block into the start of `c`.
    pub(crate) fn run<S: Simd>(&self, simd: S, c: &mut [f32], c_row_stride: usize) {
        assert!(self.m == 0 || (self.m - 1) * c_row_stride + self.n <= c.len());
        // SAFETY: the block lies inside `c`, which is borrowed mutably.
        unsafe { self.run_raw(simd, c.as_mut_ptr(), c_row_stride) }
    }

    /// Computes the block into a matrix whose other columns may belong to other threads.
    ///
    /// # Safety
    /// The `m × n` elements at `c` are valid, and nothing else uses them during the call.
    pub(crate) unsafe fn run_raw<S: Simd>(&self, simd: S, c: *mut f32, c_row_stride: usize) {
        let &Self { m, n, k, a_row_stride, b_row_stride, b_vector_stride, accumulate, .. } = self;
        if m > 0 && n > 0 && k > 0 {
            assert!((m - 1) * a_row_stride + k <= self.a.len());
            assert!(b_vector_stride == LANES || !has_contiguous_rows::<S, F>());
            let last_vector = (k - 1) * b_row_stride + (n - 1) / LANES * b_vector_stride;
            assert!(last_vector + LANES <= self.b.len());
        }

        let vectors_in_all_tiles = m.div_ceil(MR) * n.div_ceil(LANES);
        let prefetch_bytes_per_vector = self.prefetch.len() / vectors_in_all_tiles.max(1);
        let mut prefetch = self.prefetch.as_ptr();

        let mut row = 0;
        while row < m {
            let rows = tile_height(m - row);
            let mut column = 0;
            while column < n {
                let tile = Tile {
                    k,
                    a: self.a.as_ptr().wrapping_add(row * a_row_stride),
                    a_row_stride,
                    b: self.b.as_ptr().wrapping_add(column / LANES * b_vector_stride),
                    b_row_stride,
                    b_vector_stride,
                    c: c.wrapping_add(row * c_row_stride + column),
                    c_row_stride,
                    accumulate,
                    prefetch,
                    prefetch_bytes_per_vector,
                };
                // SAFETY: the assertions cover A and B, and the caller guarantees C.
                let columns = unsafe {
                    match (n - column) / LANES {
                        0 => edge_tile::<S, F>(simd, tile, rows, n - column),
                        vectors => widest_tile::<S, F>(simd, tile, rows, vectors),
                    }
                };
                column += columns;
                prefetch =
                    prefetch.wrapping_add(columns.div_ceil(LANES) * prefetch_bytes_per_vector);
            }
            row += rows;
        }
    }
}

/// The rows of the next tile. The last two tiles split their rows evenly, since 4 + 3 rows are faster than 6 + 1.
#[inline(always)]
fn tile_height(rows_left: usize) -> usize {
    if rows_left < 2 * MR { rows_left.div_ceil(rows_left.div_ceil(MR)) } else { MR }
}
