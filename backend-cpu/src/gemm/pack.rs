//! Packing one panel of B as f32, in scratch memory that the microkernel then reads from L2.

use super::{F32, Gemm, NR, NR_VECTORS, StoredFloat, full_tile_spans_panel, transpose};
use crate::simd::{CACHE_LINE, LANES, Simd, prefetch};

/// How many rows ahead a strided B is prefetched. Its rows are too far apart for the hardware prefetcher.
const PREFETCH_ROWS: usize = 12;

/// A packed panel: `k × NR` floats of B, laid out so that a tile of `MR` rows reads one sequential stream.
///
/// Where that tile is `NR` wide, the layout is row-major. Where it is one vector wide, the layout is a `k × LANES`
/// micro-panel for each tile, one after another.
///
/// The packing methods take and return the buffer by value, so that its fields can stay in registers in their loops.
pub(crate) struct PanelBuffer<'a, S> {
    simd: S,
    floats: &'a mut [f32],
    k: usize,
}

/// See [`PanelBuffer::rows_of_vector`].
pub(super) struct VectorRows<'a> {
    floats: &'a mut [f32],
    stride: usize,
}

impl VectorRows<'_> {
    #[inline(always)]
    pub(super) fn get(&mut self, row: usize) -> &mut [f32; LANES] {
        &mut self.floats[row * self.stride..][..LANES].as_chunks_mut().0[0]
    }
}

impl<'a, S: Simd> PanelBuffer<'a, S> {
    /// A panel of `k` rows at the start of `scratch`, with nothing packed yet.
    pub(crate) fn new(simd: S, scratch: &'a mut [f32], k: usize) -> Self {
        Self { simd, floats: &mut scratch[..k * NR], k }
    }

    pub(crate) fn rows(&self) -> usize {
        self.k
    }

    #[inline(always)]
    fn row_stride(&self) -> usize {
        if const { full_tile_spans_panel::<S>() } { NR } else { LANES }
    }

    #[inline(always)]
    fn vector_stride(&self) -> usize {
        if const { full_tile_spans_panel::<S>() } { LANES } else { LANES * self.k }
    }

    /// One of the vectors in a row of the panel.
    #[inline(always)]
    pub(crate) fn vector_mut(&mut self, row: usize, vector: usize) -> &mut [f32; LANES] {
        let start = row * self.row_stride() + vector * self.vector_stride();
        &mut self.floats[start..][..LANES].as_chunks_mut().0[0]
    }

    /// One of the vectors in each of the rows from `first_row` on that are `step` apart: a list that starts with the first,
    /// and the distance between them in it.
    pub(crate) fn strided_vectors(
        &mut self,
        first_row: usize,
        step: usize,
        vector: usize,
    ) -> (&mut [[f32; LANES]], usize) {
        let stride = self.row_stride();
        let start = first_row * stride + vector * self.vector_stride();
        (self.floats[start..].as_chunks_mut().0, step * stride / LANES)
    }

    /// One of the vectors in each of `ROWS` rows, with their bounds checked once.
    #[inline(always)]
    pub(super) fn rows_of_vector<const ROWS: usize>(
        &mut self,
        first_row: usize,
        vector: usize,
    ) -> VectorRows<'_> {
        let stride = self.row_stride();
        let start = first_row * stride + vector * self.vector_stride();
        VectorRows { floats: &mut self.floats[start..][..(ROWS - 1) * stride + LANES], stride }
    }

    /// The GEMM of `m` rows of `a` with the first `n` columns of this panel. It overwrites C and prefetches nothing.
    pub(crate) fn gemm<'g>(
        &'g self,
        m: usize,
        n: usize,
        a: &'g [f32],
        a_row_stride: usize,
    ) -> Gemm<'g, F32> {
        Gemm {
            m,
            n,
            k: self.k,
            a,
            a_row_stride,
            b: self.floats,
            b_row_stride: self.row_stride(),
            b_vector_stride: self.vector_stride(),
            accumulate: false,
            prefetch: &[],
        }
    }

    /// Widens the first rows of `src`, which is part of a prepacked panel of `width` columns.
    pub(crate) fn pack_prepacked<F: StoredFloat>(mut self, src: &[F::Bits], width: usize) -> Self {
        let simd = self.simd;
        simd.vectorize(
            #[inline(always)]
            move || {
                for (row, src) in src.chunks_exact(width).take(self.k).enumerate() {
                    for (vector, src) in src.as_chunks().0.iter().take(NR_VECTORS).enumerate() {
                        simd.store(F::load(simd, src), self.vector_mut(row, vector));
                    }
                }
                self
            },
        )
    }

    /// Fills `rows` rows from `first_row` on with the transpose of the first `rows` columns of `tile`.
    pub(crate) fn insert_transposed(
        &mut self,
        first_row: usize,
        rows: usize,
        tile: &PanelBuffer<'_, S>,
    ) {
        let row_stride = self.row_stride();
        let vector_stride = self.vector_stride();
        for (vector, column) in (0..tile.k).step_by(LANES).enumerate() {
            let lanes = LANES.min(tile.k - column);
            if lanes < LANES {
                // Stale subnormals in the unused lanes would slow the FMAs.
                for row in first_row..first_row + rows {
                    self.vector_mut(row, vector).fill(0.0);
                }
            }
            for (tile_vector, row) in (0..rows).step_by(LANES).enumerate() {
                let src = &tile.floats[column * row_stride + tile_vector * tile.vector_stride()..];
                let dst =
                    &mut self.floats[(first_row + row) * row_stride + vector * vector_stride..];
                let src_shape = [lanes, LANES.min(rows - row)];
                transpose(self.simd, src, row_stride, src_shape, dst, row_stride);
            }
        }
    }

    /// Packs `columns` columns of a matrix whose element `(row, column)` is
    /// `src[row * row_stride + column * column_stride]`.
    pub(crate) fn pack_strided<F: StoredFloat>(
        mut self,
        src: &[F::Bits],
        [row_stride, column_stride]: [usize; 2],
        columns: usize,
    ) -> Self {
        if self.k == 0 {
            return self;
        }
        // The unused lanes of the last vector are zeroed, since stale subnormals there would slow the FMAs.
        let whole_vectors = columns / LANES;
        if whole_vectors * LANES < columns {
            for row in 0..self.k {
                self.vector_mut(row, whole_vectors).fill(0.0);
            }
        }
        if row_stride == 1 && size_of::<F::Bits>() == size_of::<f32>() {
            return self.pack_transposed(bytemuck::cast_slice(src), column_stride, columns);
        }

        let contiguous_vectors = if column_stride == 1 { whole_vectors } else { 0 };
        self.simd.vectorize(
            #[inline(always)]
            move || {
                for row in 0..self.k {
                    let src = &src[row * row_stride..];
                    let ahead = src.as_ptr().wrapping_add(PREFETCH_ROWS * row_stride).cast::<u8>();
                    // The range is inclusive because a row need not start on a cache line.
                    for line in 0..=NR * size_of::<F::Bits>() / CACHE_LINE {
                        prefetch(ahead.wrapping_add(line * CACHE_LINE));
                    }

                    let vectors = &src.as_chunks::<LANES>().0[..contiguous_vectors];
                    for (vector, src) in vectors.iter().enumerate() {
                        let mut floats = [0.0; LANES];
                        for (float, &bits) in floats.iter_mut().zip(src) {
                            *float = F::widen(bits);
                        }
                        *self.vector_mut(row, vector) = floats;
                    }
                    for column in contiguous_vectors * LANES..columns {
                        self.vector_mut(row, column / LANES)[column % LANES] =
                            F::widen(src[column * column_stride]);
                    }
                }
                self
            },
        )
    }

    /// Packs a column-major f32 matrix, by transposing one vector's columns at a time.
    #[inline(always)]
    fn pack_transposed(self, src: &[f32], column_stride: usize, columns: usize) -> Self {
        let row_stride = self.row_stride();
        let vector_stride = self.vector_stride();
        for (vector, column) in (0..columns).step_by(LANES).enumerate() {
            let src = &src[column * column_stride..];
            let src_shape = [LANES.min(columns - column), self.k];
            let dst = &mut self.floats[vector * vector_stride..];
            transpose(self.simd, src, column_stride, src_shape, dst, row_stride);
        }
        self
    }
}
