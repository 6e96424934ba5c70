//! The GEMV: a few rows times the transpose of one to three matrices, with each weight read once for every 16 rows.
//!
//! A dot product is cut into chunks whose sums are added in order, so a thread can take any one chunk. It streams that
//! chunk of one or two columns of weights in 16-byte loads, and multiplies it by each row. The workgroup then adds up the
//! chunks through shared memory, and applies any epilogue. It has 8 or more columns, so that its loads use whole sectors,
//! and as many chunks at once as its threads allow. So one row times 4096 columns is 512 workgroups.
//!
//! | Module | Holds |
//! |---|---|
//! | `plan` | How the work is divided |
//! | `float_rows` | A chunk of rule 3 (dot product) |
//! | `int8_rows` | A chunk of rule 10 (int8 activations) |

mod float_rows;
mod int8_rows;
mod plan;

use isobit_core::Result;

pub(super) use self::float_rows::FloatRows;
use self::plan::{Place, Plan};
use super::matmul::SATURATING_TILES;
use super::matrix::{DeviceMatrix, MatrixRow};
use crate::Arithmetic;
use crate::float::{
    F32, RangeTracker, exact_region, in_soft_float, is_guarded, with_caller_range_check,
};
use crate::job::JobBuilder;
use crate::lang::{
    Bool, GlobalArray, SharedArray, U32, Var, barrier, fold_range, for_range, if_rarely, if_then,
    param, select_element, target,
};

/// Up to this many rows, most of a tile of the tiled kernels would be padding.
const FEW_ROWS: usize = 32;
/// Past this many rows, the GEMV's loads cost more than a small grid of tiles does.
const MAX_ROWS: usize = 128;
/// A thread skips the rows that it lacks in groups of this many.
const ROW_GROUP: usize = 4;

/// Whether `m` rows times `n` columns of weights are better done here than in tiles of 64 × 64.
pub(super) fn suits(job: &JobBuilder<'_>, m: usize, n: usize) -> bool {
    // Only CUDA's GPUs are taken to be large enough for so few tiles to leave much of them idle.
    let has_few_tiles = m.div_ceil(64) * n.div_ceil(64) < SATURATING_TILES && !job.is_sample;
    m <= FEW_ROWS || (m <= MAX_ROWS && has_few_tiles && job.target.large_tiles)
}

/// The left operand, and how a chunk of its rows is multiplied by weights.
pub(super) trait Rows {
    /// The rows.
    fn count(&self) -> usize;

    /// The chunks in a row.
    fn chunks(&self) -> usize;

    /// The most threads in a workgroup.
    fn max_threads(&self) -> u32;

    /// Adds a chunk's terms to the tile's sums with native instructions, and gives their operands to its tracker.
    fn accumulate(&self, tile: &ThreadTile, chunk: U32);

    /// The sum of one chunk for one output. This is the code for soft float, so it is short and not fast.
    fn chunk_sum(&self, row: U32, column: MatrixRow, chunk: U32) -> F32;
}

/// One output matrix, with `n` columns.
pub(super) struct Product {
    /// One matrix, or two whose products an epilogue joins.
    pub(super) weights: Vec<DeviceMatrix>,
    pub(super) n: usize,
    pub(super) out: GlobalArray,
}

/// From an output's index and its product with each matrix of weights, to the value that is stored.
pub(super) type Epilogue<'a> = &'a dyn Fn(U32, &[F32]) -> F32;

/// The outputs of which a thread has one chunk.
pub(super) struct ThreadTile {
    columns: Vec<MatrixRow>,
    /// Those past the last row repeat it.
    rows: Vec<U32>,
    row_count: U32,
    /// For each row, a sum for each column.
    sums: Vec<Vec<Var<F32>>>,
    tracker: Option<RangeTracker>,
}

impl ThreadTile {
    /// Whether loops over a chunk are unrolled. That is for one row, whose loop would spend much of its time in finding
    /// its weights among the registers.
    fn is_unrolled(&self) -> bool {
        self.rows.len() == 1 && target().large_tiles
    }

    /// Runs `body` with each row and its sums.
    fn for_each_row(&self, body: impl Fn(U32, &[Var<F32>])) {
        let groups = self.rows.chunks(ROW_GROUP).zip(self.sums.chunks(ROW_GROUP));
        for (first, (rows, sums)) in (0..).step_by(ROW_GROUP).zip(groups) {
            let is_needed = if first == 0 { Bool::TRUE } else { self.row_count.gt(first) };
            if_then(is_needed, || rows.iter().zip(sums).for_each(|(&row, sums)| body(row, sums)));
        }
    }
}

/// Adds the one dispatch that computes all the products. They have the same number of weights.
pub(super) fn dispatch(
    job: &mut JobBuilder<'_>,
    x: &dyn Rows,
    products: &[Product],
    epilogue: Option<Epilogue<'_>>,
) -> Result<()> {
    let plan = Plan::new(job.target, x, products);
    let name = format!("{}_gemv", job.call.op().name());
    job.dispatch(&name, plan.workgroups(), plan.threads, || {
        let gemv = Gemv {
            x,
            products,
            epilogue,
            plan: &plan,
            place: plan.place_of_thread(),
            chunk_sums: SharedArray::new(plan.threads * plan.rows * plan.columns),
        };
        let chunks = param(x.chunks());
        let place = &gemv.place;
        let totals: Vec<_> = (0..plan.columns).map(|_| Var::new(F32::ZERO)).collect();
        // With no chunks there is still one round, which stores zeros.
        for_range(0, chunks.max(1), place.splits, |first_chunk| {
            let active_splits = (chunks - first_chunk).min(chunks.min(place.splits));
            let is_active = place.split.lt(active_splits) & place.column.lt(place.n);
            for (index, product) in (0..).zip(products) {
                let chunk = first_chunk + place.split;
                if_then(is_active & place.has_product(index), || gemv.multiply(product, chunk));
            }
            barrier();
            let is_last_round = (first_chunk + place.splits).ge(chunks);
            if_then(place.column.lt(place.n), || {
                gemv.add_up(&totals, active_splits, is_last_round)
            });
            barrier();
        });
    })
}

struct Gemv<'a> {
    x: &'a dyn Rows,
    products: &'a [Product],
    epilogue: Option<Epilogue<'a>>,
    plan: &'a Plan,
    place: Place,
    /// `[column of the thread][row][thread]`.
    chunk_sums: SharedArray<F32>,
}

impl Gemv<'_> {
    fn shared_index(&self, column: u32, row: U32, thread: U32) -> U32 {
        (row + column * self.plan.rows) * self.plan.threads + thread
    }

    /// Puts the sums of one chunk of this thread's outputs in shared memory.
    fn multiply(&self, product: &Product, chunk: U32) {
        let place = &self.place;
        let mut columns = Vec::new();
        for matrix in &product.weights {
            for copy in 0..self.plan.columns_per_matrix() {
                let column = (place.column + place.lanes * copy).min(place.n - 1);
                columns.push(matrix.row(U32::ZERO, column));
            }
        }
        let thread = place.thread_of(place.split);
        let in_integers = || {
            for_range(0, place.row_count, 1, |row| {
                for (index, &column) in (0..).zip(&columns) {
                    let sum =
                        in_soft_float(|| self.x.chunk_sum(place.first_row + row, column, chunk));
                    self.chunk_sums.store(self.shared_index(index, row, thread), sum);
                }
            });
        };
        if target().arithmetic == Arithmetic::Integer {
            return in_integers();
        }

        let zeros = |_| columns.iter().map(|_| Var::new(F32::ZERO)).collect();
        let row = |row: u32| place.first_row + (place.row_count - 1).min(row);
        let tile = ThreadTile {
            columns: columns.clone(),
            rows: (0..self.plan.rows).map(row).collect(),
            row_count: place.row_count,
            sums: (0..self.plan.rows).map(zeros).collect(),
            tracker: is_guarded().then(RangeTracker::new),
        };
        with_caller_range_check(|| self.x.accumulate(&tile, chunk));
        for (row, sums) in (0u32..).zip(&tile.sums) {
            for (column, sum) in (0..).zip(sums) {
                self.chunk_sums.store(self.shared_index(column, row.into(), thread), sum.get());
            }
        }
        if let Some(tracker) = tile.tracker {
            if_rarely(tracker.range().needs_fallback(), in_integers);
        }
    }

    /// Adds a round's chunks to the totals, in order, and stores the outputs after the last.
    ///
    /// A column's threads share out its rows. If there are several rounds, each thread has at most one row.
    fn add_up(&self, totals: &[Var<F32>], active_splits: U32, is_last_round: Bool) {
        let place = &self.place;
        for_range(place.split, place.row_count, place.splits, |row| {
            let mut sums = Vec::new();
            for (column, total) in (0..).zip(totals) {
                let sum = exact_region(|| {
                    fold_range(0, active_splits, 1, total.get(), |sum, split| {
                        let index = self.shared_index(column, row, place.thread_of(split));
                        sum + self.chunk_sums.load(index)
                    })
                });
                total.set(is_last_round.select(F32::ZERO, sum));
                sums.push(sum);
            }
            if_then(is_last_round, || {
                let row = place.first_row + row;
                match self.plan.columns_per_matrix() {
                    1 => self.store(row, place.column, &sums),
                    copies => for_range(0, copies, 1, |copy| {
                        let column = place.column + place.lanes * copy;
                        let sum = select_element(&sums, copy);
                        if_then(column.lt(place.n), || self.store(row, column, &[sum]));
                    }),
                }
            });
        });
    }

    fn store(&self, row: U32, column: U32, sums: &[F32]) {
        let index = row * self.place.n + column;
        let value = self.epilogue.map_or(sums[0], |epilogue| epilogue(index, sums));
        for (number, product) in (0..).zip(self.products) {
            if_then(self.place.has_product(number), || product.out.store(index, value));
        }
    }
}
