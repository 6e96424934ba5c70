//! How one operand of the tiled GEMM gets from global memory, through shared memory, to the microkernel.
//!
//! In global memory an operand is K-major, in its stored type. In shared memory a k-tile is widened to
//! f32, as 128-bit vectors `[k / 4][row]`, which are stored and loaded whole. There are two such buffers, and k-tile `t`
//! uses buffer `t % 2`.

use super::tiled::Tiling;
use crate::float::{F32, RangeTracker, Role};
use crate::kernels::matrix::{DeviceMatrix, MatrixRow};
use crate::kernels::panels::K_UNROLL;
use crate::lang::{Bool, SharedArray, U32, if_then, load_or_zeros, param, thread_id};

/// The rows of A or of Bᵀ that a workgroup's tile needs.
#[derive(Clone, Copy)]
pub(super) struct TileRows {
    pub(super) batch: U32,
    pub(super) first: U32,
    /// The last row of the matrix. A tile that reaches past it repeats this row, and those outputs are not stored.
    pub(super) last: U32,
}

/// One [slice](MatrixRow::load_slice) that the current thread copies for every k-tile.
struct SliceCopy {
    /// False in the spare threads, when a k-tile has fewer slices than the workgroup has threads.
    is_active: Bool,
    row: MatrixRow,
    /// The slice's index along K, within a k-tile.
    slice: U32,
    /// Where the slice's first vector goes, within a shared buffer.
    shared_offset: U32,
}

/// The registers that hold a thread's part of a k-tile: the words of each [`SliceCopy`].
pub(super) struct Prefetched(Vec<Vec<U32>>);

pub(super) struct TileLoader {
    tiling: Tiling,
    shared: SharedArray<F32>,
    copies: Vec<SliceCopy>,
    /// The slices in one row of a k-tile.
    slices_per_k_tile: u32,
    /// The slices in one whole row of the matrix.
    slices_per_row: U32,
    range_check: Option<(RangeTracker, Role)>,
}

/// The vectors from one four of K to the next in shared memory. The padding spreads a row's stores over the banks.
fn shared_stride(tiling: Tiling) -> u32 {
    tiling.tile_size + 32 / tiling.tile_k
}

fn vectors_per_buffer(tiling: Tiling) -> u32 {
    tiling.tile_k / 4 * shared_stride(tiling)
}

impl TileLoader {
    /// Divides the slices of a k-tile among the workgroup's threads. `k_iterations` is K in units of [`K_UNROLL`].
    pub(super) fn new(
        tiling: Tiling,
        matrix: DeviceMatrix,
        rows: TileRows,
        k_iterations: U32,
    ) -> Self {
        let slice_len = matrix.slice_len();
        let slices_per_k_tile = tiling.tile_k / slice_len;
        let slices = tiling.tile_size * slices_per_k_tile;
        let has_spare_threads = slices < tiling.workgroup_size();
        let is_interleaved = param(matrix.has_interleaved_rows().into()).eq(1);

        let mut copies = Vec::new();
        for first_index in (0..slices).step_by(tiling.workgroup_size() as usize) {
            // Consecutive threads take slices that are consecutive in memory, so that the loads coalesce: across the
            // rows of a packed panel, and otherwise along K.
            let index = thread_id() + first_index;
            let (packed_slice, packed_row) = index.div_rem(tiling.tile_size);
            let (plain_row, plain_slice) = index.div_rem(slices_per_k_tile);
            let row = is_interleaved.select(packed_row, plain_row);
            let slice = is_interleaved.select(packed_slice, plain_slice);
            copies.push(SliceCopy {
                is_active: if has_spare_threads { index.lt(slices) } else { Bool::TRUE },
                row: matrix.row(rows.batch, (rows.first + row).min(rows.last)),
                slice,
                shared_offset: slice * (slice_len / 4 * shared_stride(tiling)) + row,
            });
        }
        Self {
            tiling,
            shared: SharedArray::new(2 * 4 * vectors_per_buffer(tiling)),
            copies,
            slices_per_k_tile,
            slices_per_row: k_iterations * (K_UNROLL / slice_len),
            range_check: None,
        }
    }

    /// Gives each element to `tracker`, if there is one, as the element is stored to shared memory.
    pub(super) fn tracked_by(self, tracker: Option<RangeTracker>, role: Role) -> Self {
        Self { range_check: tracker.map(|tracker| (tracker, role)), ..self }
    }

    fn slice_in_row(&self, k_tile: U32, copy: &SliceCopy) -> U32 {
        k_tile * self.slices_per_k_tile + copy.slice
    }

    /// Loads this thread's part of a k-tile from global memory. Past the end of K, it gives zeros.
    pub(super) fn prefetch(&self, k_tile: U32) -> Prefetched {
        let load = |copy: &SliceCopy| {
            let slice = self.slice_in_row(k_tile, copy);
            let is_loaded = copy.is_active & slice.lt(self.slices_per_row);
            load_or_zeros(is_loaded, copy.row.slice_words(), || copy.row.load_slice(slice))
        };
        Prefetched(self.copies.iter().map(load).collect())
    }

    /// Where the shared buffer of a k-tile starts.
    pub(super) fn buffer_start(&self, k_tile: U32) -> U32 {
        (k_tile & 1) * vectors_per_buffer(self.tiling)
    }

    /// Widens what [`Self::prefetch`] loaded, and stores it. Other threads may read it after a barrier.
    pub(super) fn store_to_shared(&self, k_tile: U32, prefetched: Prefetched) {
        for (copy, words) in self.copies.iter().zip(prefetched.0) {
            if_then(copy.is_active, || {
                let start = self.buffer_start(k_tile) + copy.shared_offset;
                let values = copy.row.widen_slice(self.slice_in_row(k_tile, copy), &words);
                for (four, &vector) in (0..).zip(values.as_chunks().0) {
                    self.shared.store_vec4(start + four * shared_stride(self.tiling), vector);
                }
                if let Some((tracker, role)) = self.range_check {
                    values.into_iter().for_each(|value| tracker.track(role, value));
                }
            });
        }
    }

    /// Loads the four elements from `4 * four` of a k-tile, in the row at `start + row` of its shared buffer.
    pub(super) fn load_vector(&self, start: U32, row: u32, four: u32) -> [F32; 4] {
        self.shared.load_vec4(start + (four * shared_stride(self.tiling) + row))
    }
}
