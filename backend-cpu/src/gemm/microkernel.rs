//! The microkernel: one tile of C, accumulated in registers by rank-1 updates.

use isobit_ops::DOT_CHUNK;

use super::{MR, StoredFloat, full_tile_spans_panel};
use crate::simd::{CACHE_LINE, LANES, Simd, prefetch};

/// The steps of `k` in one iteration of the inner loop.
const UNROLL: usize = 2;

/// The microkernel's arguments: the fields of a [`Gemm`](super::Gemm), with pointers to one tile's first elements.
#[derive(Clone, Copy)]
pub(super) struct Tile<B> {
    pub(super) k: usize,
    pub(super) a: *const f32,
    pub(super) a_row_stride: usize,
    pub(super) b: *const B,
    pub(super) b_row_stride: usize,
    pub(super) b_vector_stride: usize,
    pub(super) c: *mut f32,
    pub(super) c_row_stride: usize,
    pub(super) accumulate: bool,
    /// The start of the memory that this tile prefetches.
    pub(super) prefetch: *const u8,
    /// The bytes to prefetch for each vector of the tile's width.
    pub(super) prefetch_bytes_per_vector: usize,
}

/// Whether the vectors in a row of B are always adjacent. Their stride is then a constant, which frees the registers
/// that their addresses would take. Only the f32 micro-panels of a [`PanelBuffer`](super::PanelBuffer) lie apart.
pub(super) const fn has_contiguous_rows<S: Simd, F: StoredFloat>() -> bool {
    full_tile_spans_panel::<S>() || size_of::<F::Bits>() < size_of::<f32>()
}

/// Computes a tile of fewer than [`LANES`] columns, at the right edge of C, in a temporary of full width. Returns
/// `columns`.
///
/// # Safety
/// As for [`microkernel`] on `rows` rows and one vector, except that only `columns` columns of C need be valid.
pub(super) unsafe fn edge_tile<S: Simd, F: StoredFloat>(
    simd: S,
    tile: Tile<F::Bits>,
    rows: usize,
    columns: usize,
) -> usize {
    let mut temporary = [[0.0; LANES]; MR];
    // SAFETY: only `columns` elements of each row of C are touched, and `temporary` holds a whole tile.
    unsafe {
        if tile.accumulate {
            for (i, row) in temporary.iter_mut().enumerate().take(rows) {
                tile.c.add(i * tile.c_row_stride).copy_to_nonoverlapping(row.as_mut_ptr(), columns);
            }
        }
        let padded = Tile { c: temporary.as_mut_ptr().cast(), c_row_stride: LANES, ..tile };
        widest_tile::<S, F>(simd, padded, rows, 1);
        for (i, row) in temporary.iter().enumerate().take(rows) {
            tile.c.add(i * tile.c_row_stride).copy_from_nonoverlapping(row.as_ptr(), columns);
        }
    }
    columns
}

/// Computes the widest tile of `rows` rows that fits the registers and has at most `vectors` vectors. Returns the
/// number of columns that it computed.
///
/// # Safety
/// As for [`microkernel`] on `rows` rows and `vectors` vectors, where `rows` is from 1 to [`MR`].
#[inline(always)]
pub(super) unsafe fn widest_tile<S: Simd, F: StoredFloat>(
    simd: S,
    tile: Tile<F::Bits>,
    rows: usize,
    vectors: usize,
) -> usize {
    macro_rules! widest {
        ($rows:literal) => {
            if const { S::TILE_VECTORS[$rows - 1] >= 4 } && vectors >= 4 {
                microkernel::<S, F, $rows, 4>(simd, tile)
            } else if const { S::TILE_VECTORS[$rows - 1] >= 2 } && vectors >= 2 {
                microkernel::<S, F, $rows, 2>(simd, tile)
            } else {
                microkernel::<S, F, $rows, 1>(simd, tile)
            }
        };
    }
    // SAFETY: the chosen tile is no larger than the one that the caller guarantees.
    unsafe {
        match rows {
            1 => widest!(1),
            2 => widest!(2),
            3 => widest!(3),
            4 => widest!(4),
            5 => widest!(5),
            _ => widest!(6),
        }
    }
}

/// Computes `ROWS` rows by `VECTORS` vectors of C by rule 3 (dot product). A chunk's sum is in the accumulators, and
/// the total of the chunks is in C. Returns the number of columns that it computed.
///
/// # Safety
/// The tile's rows of A and vectors of B are readable for `tile.k` steps, and its part of C is readable and writable.
unsafe fn microkernel<S: Simd, F: StoredFloat, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: Tile<F::Bits>,
) -> usize {
    let Tile {
        k,
        a,
        a_row_stride,
        b,
        b_row_stride,
        b_vector_stride,
        c,
        c_row_stride,
        accumulate,
        ..
    } = tile;
    // Without `black_box`, the compiler derives each row's address from the previous row's at every step of `k`.
    let a_rows: [*const f32; ROWS] =
        std::hint::black_box(std::array::from_fn(|row| a.wrapping_add(row * a_row_stride)));
    simd.vectorize(
        #[inline(always)]
        // SAFETY: every access is to a row below `ROWS`, a vector below `VECTORS` and a step below `k`.
        move || unsafe {
            let b_vector_stride =
                if const { has_contiguous_rows::<S, F>() } { LANES } else { b_vector_stride };

            // The tile's prefetches are spread evenly over its iterations, and are at most a cache line apart.
            let prefetches = const { prefetches_per_iteration::<F>(ROWS, VECTORS) };
            let mut prefetch_address = tile.prefetch;
            let prefetch_stride = (UNROLL * VECTORS * tile.prefetch_bytes_per_vector)
                .div_ceil(k.max(1) * prefetches)
                .min(CACHE_LINE);

            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    prefetch(c.add(row * c_row_stride + vector * LANES).cast());
                }
            }

            // If `k` is 0, one empty chunk still writes C.
            for chunk_start in (0..k.max(1)).step_by(DOT_CHUNK) {
                let chunk_end = k.min(chunk_start + DOT_CHUNK);
                let mut accumulators = [[simd.zero(); VECTORS]; ROWS];
                let mut p = chunk_start;
                while p + UNROLL <= chunk_end {
                    for _ in 0..prefetches {
                        prefetch(prefetch_address);
                        prefetch_address = prefetch_address.wrapping_add(prefetch_stride);
                    }
                    for offset in 0..UNROLL {
                        let p = p + offset;
                        let b_row = b.add(p * b_row_stride);
                        rank_1_update::<S, F, ROWS, VECTORS>(
                            simd,
                            &a_rows,
                            p,
                            b_row,
                            b_vector_stride,
                            &mut accumulators,
                        );
                    }
                    p += UNROLL;
                }
                for p in p..chunk_end {
                    let b_row = b.add(p * b_row_stride);
                    rank_1_update::<S, F, ROWS, VECTORS>(
                        simd,
                        &a_rows,
                        p,
                        b_row,
                        b_vector_stride,
                        &mut accumulators,
                    );
                }

                // The first chunk is added to +0 rather than stored, since that turns a sum of -0 into +0.
                for (row, sums) in accumulators.iter().enumerate() {
                    for (vector, &sum) in sums.iter().enumerate() {
                        let c_vector = &mut *c.add(row * c_row_stride + vector * LANES).cast();
                        let total = if accumulate || chunk_start > 0 {
                            simd.load(c_vector)
                        } else {
                            simd.zero()
                        };
                        simd.store(simd.add(total, sum), c_vector);
                    }
                }
            }
        },
    );
    VECTORS * LANES
}

/// A tile that may be streaming B from memory prefetches as many cache lines as it reads. A full f32 tile normally
/// reads a packed panel from L2, and many such tiles divide the next panel between them, so one line is enough.
const fn prefetches_per_iteration<F: StoredFloat>(rows: usize, vectors: usize) -> usize {
    if rows == MR && size_of::<F::Bits>() == size_of::<f32>() {
        1
    } else {
        (UNROLL * vectors * LANES * size_of::<F::Bits>()).div_ceil(CACHE_LINE)
    }
}

/// Step `p` of `k`: `accumulators[i][j] = fma(A[i][p], B[p][j], accumulators[i][j])` for the whole tile.
///
/// # Safety
/// Element `p` of each of `a_rows` is readable, and so are `VECTORS` vectors from `b_row` on.
#[inline(always)]
unsafe fn rank_1_update<S: Simd, F: StoredFloat, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a_rows: &[*const f32; ROWS],
    p: usize,
    b_row: *const F::Bits,
    b_vector_stride: usize,
    accumulators: &mut [[S::Vector; VECTORS]; ROWS],
) {
    let mut b = [simd.zero(); VECTORS];
    for (vector, b) in b.iter_mut().enumerate() {
        let src = b_row.wrapping_add(vector * b_vector_stride);
        // SAFETY: the caller guarantees that this vector of B is readable.
        *b = F::load(simd, unsafe { &*src.cast() });
    }
    for (a_row, sums) in a_rows.iter().zip(accumulators) {
        // SAFETY: the caller guarantees that this element of A is readable.
        let a = simd.splat(unsafe { *a_row.add(p) });
        for vector in 0..VECTORS {
            sums[vector] = simd.fma(a, b[vector], sums[vector]);
        }
    }
}
