//! The tiled GEMM.
//!
//! A workgroup computes a square tile of C, and each thread a register tile of MR × NR of its outputs. The main loop
//! walks K one *k-tile* at a time, through double-buffered shared memory:
//!
//! 1. Prefetch the next k-tile of A and of B from global memory into registers.
//! 2. For each four of K in the current k-tile, load MR vectors of A and NR of B from shared memory, and add their four
//!    outer products to the accumulators.
//! 3. Widen the prefetched values to f32, store them in the other shared buffer, and wait at one barrier.
//!
//! Each output has its own accumulator and takes its terms in order of k, so the tiling cannot change a bit. Rule 3
//! (dot product) restarts the accumulator every 128 terms, so each output also needs a second register for its total.
//!
//! Under guarded arithmetic, operands are range-checked once each, on their way into shared memory, and the main loop
//! has no checks. If any was out of range, the workgroup computes its tile again in soft float.

use isobit_core::Result;

use super::tile_loader::{TileLoader, TileRows};
use super::{Matmul, SATURATING_TILES};
use crate::float::{
    ExponentRange, F32, RangeTracker, Role, in_soft_float, is_guarded, with_caller_range_check,
};
use crate::job::JobBuilder;
use crate::kernels::dot::CHUNK_LEN;
use crate::kernels::segment::Segment;
use crate::lang::{
    GlobalArray, U32, Var, barrier, for_range, if_rarely, if_then, param, thread_id, workgroup_id,
};

/// The sizes of the workgroup's tile and of a thread's register tile.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// The rows, and also the columns, of a workgroup's tile of C.
    pub(super) tile_size: u32,
    /// The length of a k-tile.
    pub(super) tile_k: u32,
    /// The rows of a thread's register tile: 4 or 8.
    mr: u32,
    /// The columns of a thread's register tile: 4 or 8.
    nr: u32,
}

impl Tiling {
    /// For devices whose number of registers is not known.
    const PORTABLE: Self = Self { tile_size: 64, tile_k: 16, mr: 4, nr: 4 };
    const MEDIUM: Self = Self { tile_size: 64, tile_k: 16, mr: 8, nr: 4 };
    const LARGE: Self = Self { tile_size: 128, tile_k: 8, mr: 8, nr: 8 };

    fn choose(job: &JobBuilder<'_>, matmul: &Matmul) -> Self {
        let exceeds_medium = matmul.shape.m.min(matmul.shape.n) > Self::MEDIUM.tile_size as usize;
        let saturates = job.is_sample || Self::LARGE.workgroups(matmul) >= SATURATING_TILES;
        if !job.target.large_tiles {
            Self::PORTABLE
        } else if exceeds_medium && saturates {
            Self::LARGE
        } else {
            Self::MEDIUM
        }
    }

    /// The tiles that cover `size` rows or columns.
    fn tiles(self, size: usize) -> usize {
        size.div_ceil(self.tile_size as usize)
    }

    fn workgroups(self, matmul: &Matmul) -> usize {
        matmul.shape.batches * self.tiles(matmul.shape.m) * self.tiles(matmul.shape.n)
    }

    fn threads_along_m(self) -> u32 {
        self.tile_size / self.mr
    }

    fn threads_along_n(self) -> u32 {
        self.tile_size / self.nr
    }

    pub(super) fn workgroup_size(self) -> u32 {
        self.threads_along_m() * self.threads_along_n()
    }

    fn outputs_per_thread(self) -> u32 {
        self.mr * self.nr
    }
}

pub(super) fn dispatch(job: &mut JobBuilder<'_>, matmul: &Matmul) -> Result<()> {
    let tiling = Tiling::choose(job, matmul);
    let name = if job.input(1).dtype.is_block() { "matmul_blocks_tiled" } else { "matmul_tiled" };
    job.dispatch(name, tiling.workgroups(matmul), tiling.workgroup_size(), || {
        let tile = OutputTile::of_workgroup(tiling, matmul);
        let [a_batch, b_batch] = matmul.operand_batches(tile.batch);
        let tracker = is_guarded().then(RangeTracker::new);

        let a_rows = TileRows { batch: a_batch, first: tile.first_row, last: tile.m - 1 };
        let a = TileLoader::new(tiling, matmul.a, a_rows, matmul.k_iterations())
            .tracked_by(tracker, Role::LeftFactor);
        let b_rows = TileRows { batch: b_batch, first: tile.first_column, last: tile.n - 1 };
        let b = TileLoader::new(tiling, matmul.b, b_rows, matmul.k_iterations())
            .tracked_by(tracker, Role::RightFactor);

        let thread = RegisterTile::of_thread(tiling);
        let totals = with_caller_range_check(|| main_loop(thread, &a, &b, matmul.shape.k));
        for (output, total) in (0..tiling.outputs_per_thread()).zip(totals) {
            tile.store(thread, output.into(), |_, _| total.get());
        }

        // The fallback of guarded arithmetic. Threads use operands that others loaded, so the whole workgroup decides.
        let Some(tracker) = tracker else { return };
        let range = Segment::whole_workgroup().all_reduce(tracker.range(), ExponentRange::union);
        if_rarely(range.needs_fallback(), || {
            for_range(0, tiling.outputs_per_thread(), 1, |output| {
                tile.store(thread, output, |row, column| {
                    let a = matmul.a.row(a_batch, row);
                    let b = matmul.b.row(b_batch, column);
                    in_soft_float(|| matmul.with_dot_product(a, b, |dot| dot.compute()))
                });
            });
        });
    })
}

/// Computes a thread's register tile by rule 3 (dot product), and gives its outputs in row-major order.
fn main_loop(thread: RegisterTile, a: &TileLoader, b: &TileLoader, k: usize) -> Vec<Var<F32>> {
    let tiling = thread.tiling;
    let zeros =
        || -> Vec<_> { (0..tiling.outputs_per_thread()).map(|_| Var::new(F32::ZERO)).collect() };
    let k_tiles = param(k.div_ceil(tiling.tile_k as usize));
    let k_tiles_per_chunk = CHUNK_LEN / tiling.tile_k;

    a.store_to_shared(U32::ZERO, a.prefetch(U32::ZERO));
    b.store_to_shared(U32::ZERO, b.prefetch(U32::ZERO));
    barrier();

    let totals = zeros();
    for_range(0, k_tiles, k_tiles_per_chunk, |chunk_start| {
        let accumulators = zeros();
        for_range(0, (k_tiles - chunk_start).min(k_tiles_per_chunk), 1, |i| {
            let k_tile = chunk_start + i;
            let next_a = a.prefetch(k_tile + 1);
            let next_b = b.prefetch(k_tile + 1);
            multiply_k_tile(thread, a, b, k_tile, &accumulators);
            a.store_to_shared(k_tile + 1, next_a);
            b.store_to_shared(k_tile + 1, next_b);
            barrier();
        });
        for (total, accumulator) in totals.iter().zip(accumulators) {
            total.set(total.get() + accumulator.get());
        }
    });
    totals
}

/// The microkernel: one rank-1 update of the register tile for each k of a k-tile, fully unrolled.
fn multiply_k_tile(
    thread: RegisterTile,
    a: &TileLoader,
    b: &TileLoader,
    k_tile: U32,
    accumulators: &[Var<F32>],
) {
    let tiling = thread.tiling;
    let a_start = a.buffer_start(k_tile) + thread.y;
    let b_start = b.buffer_start(k_tile) + thread.x;
    let mut sums: Vec<F32> = accumulators.iter().map(|accumulator| accumulator.get()).collect();
    for four in 0..tiling.tile_k / 4 {
        let load_column = |j| b.load_vector(b_start, j * tiling.threads_along_n(), four);
        let columns: Vec<_> = (0..tiling.nr).map(load_column).collect();
        for (i, sums) in (0..).zip(sums.chunks_mut(tiling.nr as usize)) {
            let row = a.load_vector(a_start, i * tiling.threads_along_m(), four);
            for (k, a) in row.into_iter().enumerate() {
                for (sum, column) in sums.iter_mut().zip(&columns) {
                    *sum = a.fma(column[k], *sum);
                }
            }
        }
    }
    for (accumulator, sum) in accumulators.iter().zip(sums) {
        accumulator.set(sum);
    }
}

/// A thread's MR × NR outputs within the workgroup's tile.
///
/// Along each axis, the outputs of all threads interleave. So consecutive threads read consecutive vectors of shared
/// memory, without bank conflicts, and their stores coalesce.
#[derive(Clone, Copy)]
struct RegisterTile {
    tiling: Tiling,
    /// The thread's position along M.
    y: U32,
    /// The thread's position along N.
    x: U32,
}

impl RegisterTile {
    fn of_thread(tiling: Tiling) -> Self {
        let (y, x) = thread_id().div_rem(tiling.threads_along_n());
        Self { tiling, y, x }
    }

    /// The row of the workgroup's tile that is row `i` of this register tile.
    fn row(self, i: U32) -> U32 {
        self.y + i * self.tiling.threads_along_m()
    }

    /// The column of the workgroup's tile that is column `j` of this register tile.
    fn column(self, j: U32) -> U32 {
        self.x + j * self.tiling.threads_along_n()
    }
}

/// A workgroup's tile of C.
struct OutputTile {
    out: GlobalArray,
    batch: U32,
    first_row: U32,
    first_column: U32,
    /// The rows and columns of the whole of C.
    m: U32,
    n: U32,
}

impl OutputTile {
    fn of_workgroup(tiling: Tiling, matmul: &Matmul) -> Self {
        // Tiles are numbered down M first, so workgroups that run together read the same part of B, which is usually
        // the larger operand.
        let (rest, tile_row) = workgroup_id().div_rem_size(tiling.tiles(matmul.shape.m));
        let (batch, tile_column) = rest.div_rem_size(tiling.tiles(matmul.shape.n));
        Self {
            out: matmul.out,
            batch,
            first_row: tile_row * tiling.tile_size,
            first_column: tile_column * tiling.tile_size,
            m: param(matmul.shape.m),
            n: param(matmul.shape.n),
        }
    }

    /// Stores `value(row, column)` as output number `output` of a thread, unless that lies past the edge of C.
    fn store(&self, thread: RegisterTile, output: U32, value: impl FnOnce(U32, U32) -> F32) {
        let (i, j) = output.div_rem(thread.tiling.nr);
        let row = self.first_row + thread.row(i);
        let column = self.first_column + thread.column(j);
        if_then(row.lt(self.m) & column.lt(self.n), || {
            let index = (self.batch * self.m + row) * self.n + column;
            self.out.store(index, value(row, column));
        });
    }
}
