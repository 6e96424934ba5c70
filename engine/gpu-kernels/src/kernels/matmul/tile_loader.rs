//! How one operand of the tiled GEMM gets from global memory, through shared memory, to the microkernel.
//!
//! In global memory an operand is K-major, in its stored type. In shared memory a k-tile is transposed and widened, as
//! f32 `[tile_k][tile_size + 4]`, so that the values that a thread needs for one k are 128-bit vectors. There are two
//! such buffers, and k-tile `t` uses buffer `t % 2`.

use super::tiled::Tiling;
use crate::float::{F32, RangeTracker, Role};
use crate::kernels::matrix::{DeviceMatrix, MatrixRow};
use crate::kernels::panels::K_UNROLL;
use crate::lang::{Bool, SharedArray, U32, Var, if_then, param, thread_id};

/// The rows of A or of Bᵀ that a workgroup's tile needs.
#[derive(Clone, Copy)]
pub(super) struct TileRows {
    pub(super) batch: U32,
    pub(super) first: U32,
    /// The last row of the matrix. A tile that reaches past it repeats this row, and those outputs are not stored.
    pub(super) last: U32,
}

/// One 16-byte vector that the current thread copies for every k-tile.
struct VectorCopy {
    /// False in the spare threads, when a k-tile has fewer vectors than the workgroup has threads.
    is_active: Bool,
    row: MatrixRow,
    /// The vector's index along K, within a k-tile.
    vector: U32,
    /// Where the vector's first element goes, within a shared buffer.
    shared_offset: U32,
}

/// The registers that hold a thread's part of a k-tile: one vector for each [`VectorCopy`].
pub(super) struct Prefetched(Vec<[Var<U32>; 4]>);

pub(super) struct TileLoader {
    tiling: Tiling,
    shared: SharedArray<F32>,
    copies: Vec<VectorCopy>,
    /// The vectors in one row of a k-tile.
    vectors_per_k_tile: u32,
    /// The vectors in one whole row of the matrix.
    vectors_per_row: U32,
    range_check: Option<(RangeTracker, Role)>,
}

/// The elements from one k to the next in shared memory. The padding spreads the transposing stores over the banks.
fn shared_stride(tiling: Tiling) -> u32 {
    tiling.tile_size + 4
}

fn shared_buffer_len(tiling: Tiling) -> u32 {
    tiling.tile_k * shared_stride(tiling)
}

impl TileLoader {
    /// Divides the vectors of a k-tile among the workgroup's threads. `k_iterations` is K in units of [`K_UNROLL`].
    pub(super) fn new(
        tiling: Tiling,
        matrix: DeviceMatrix,
        rows: TileRows,
        k_iterations: U32,
    ) -> Self {
        let elements_per_vector = matrix.elements_per_vector();
        let vectors_per_k_tile = tiling.tile_k / elements_per_vector;
        let vectors = tiling.tile_size * vectors_per_k_tile;
        let has_spare_threads = vectors < tiling.workgroup_size();
        let is_interleaved = param(matrix.has_interleaved_rows().into()).eq(1);

        let mut copies = Vec::new();
        for first_index in (0..vectors).step_by(tiling.workgroup_size() as usize) {
            // Consecutive threads take vectors that are consecutive in memory, so that the loads coalesce: across the
            // rows of a packed panel, and otherwise along K.
            let index = thread_id() + first_index;
            let (packed_vector, packed_row) = index.div_rem(tiling.tile_size);
            let (plain_row, plain_vector) = index.div_rem(vectors_per_k_tile);
            let row = is_interleaved.select(packed_row, plain_row);
            let vector = is_interleaved.select(packed_vector, plain_vector);
            copies.push(VectorCopy {
                is_active: if has_spare_threads { index.lt(vectors) } else { Bool::TRUE },
                row: matrix.row(rows.batch, (rows.first + row).min(rows.last)),
                vector,
                shared_offset: vector * (elements_per_vector * shared_stride(tiling)) + row,
            });
        }
        Self {
            tiling,
            shared: SharedArray::new(2 * shared_buffer_len(tiling)),
            copies,
            vectors_per_k_tile,
            vectors_per_row: k_iterations * (K_UNROLL / elements_per_vector),
            range_check: None,
        }
    }

    /// Gives each element to `tracker`, if there is one, as the element is stored to shared memory.
    pub(super) fn tracked_by(self, tracker: Option<RangeTracker>, role: Role) -> Self {
        Self { range_check: tracker.map(|tracker| (tracker, role)), ..self }
    }

    /// Loads this thread's part of a k-tile from global memory. Past the end of K, it gives zeros.
    pub(super) fn prefetch(&self, k_tile: U32) -> Prefetched {
        let mut vectors = Vec::new();
        for copy in &self.copies {
            let vector = k_tile * self.vectors_per_k_tile + copy.vector;
            let registers = std::array::from_fn(|_| Var::new(U32::ZERO));
            if_then(copy.is_active & vector.lt(self.vectors_per_row), || {
                for (register, word) in registers.iter().zip(copy.row.load_vector(vector)) {
                    register.set(word);
                }
            });
            vectors.push(registers);
        }
        Prefetched(vectors)
    }

    /// Where the shared buffer of a k-tile starts.
    fn buffer_start(&self, k_tile: U32) -> U32 {
        (k_tile & 1) * shared_buffer_len(self.tiling)
    }

    /// Widens what [`Self::prefetch`] loaded, and stores it transposed. Other threads may read it after a barrier.
    pub(super) fn store_to_shared(&self, k_tile: U32, prefetched: Prefetched) {
        for (copy, registers) in self.copies.iter().zip(prefetched.0) {
            if_then(copy.is_active, || {
                let start = self.buffer_start(k_tile) + copy.shared_offset;
                let values = copy.row.widen(registers.map(Var::get));
                for (k, value) in (0..).zip(values) {
                    self.shared.store(start + k * shared_stride(self.tiling), value);
                    if let Some((tracker, role)) = self.range_check {
                        tracker.track(role, value);
                    }
                }
            });
        }
    }

    /// The first shared vector of a k-tile for the thread at position `thread` along this operand's axis of the tile.
    pub(super) fn fragment_start(&self, k_tile: U32, thread: U32) -> U32 {
        (self.buffer_start(k_tile) >> 2) + thread
    }

    /// Loads the `len` values, MR or NR, that a thread multiplies at one `k`. `start` is its [`Self::fragment_start`].
    pub(super) fn load_fragment(&self, start: U32, k: u32, len: u32) -> Vec<F32> {
        let vectors_per_k = shared_stride(self.tiling) / 4;
        let threads = self.tiling.tile_size / len;
        (0..len / 4)
            .flat_map(|run| self.shared.load_vec4(start + (k * vectors_per_k + run * threads)))
            .collect()
    }
}
