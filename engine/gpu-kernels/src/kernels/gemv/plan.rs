//! How a GEMV's rows, columns and chunks are divided among workgroups and threads.

use super::{Product, Rows};
use crate::lang::{Bool, U32, param, thread_id, workgroup_id};
use crate::{Arithmetic, Target};

/// The rows of a workgroup, unless there is only one.
const TILE_ROWS: u32 = 16;
/// Eight lanes load 128 consecutive bytes of weights, or a whole sector of headers.
const MIN_LANES: usize = 8;
/// With no more consecutive threads on one chunk than this, a warp has two consecutive chunks. They are the halves of a
/// block of 256, whose header is then loaded once.
const MAX_ADJACENT_LANES: usize = 16;

/// Two for each multiprocessor of an H100.
const SATURATING_WORKGROUPS: usize = 264;

pub(super) struct Plan {
    pub(super) threads: u32,
    /// The rows of a thread, which are also the workgroup's.
    pub(super) rows: u32,
    /// The columns of a thread, in all its matrices.
    pub(super) columns: u32,
    matrices: u32,
    /// The threads that take different chunks of one column. With fewer than there are chunks, it is at least `rows`.
    splits: usize,
    m: usize,
    /// Each product's columns.
    widths: Vec<usize>,
}

/// What the current thread works on.
pub(super) struct Place {
    /// Which product the workgroup has, if there are several.
    product: Option<U32>,
    /// That product's columns.
    pub(super) n: U32,
    pub(super) first_row: U32,
    pub(super) row_count: U32,
    /// The thread's first column. Its next in the same matrix is `lanes` further on.
    pub(super) column: U32,
    /// The threads that take different columns of one chunk.
    pub(super) lanes: U32,
    pub(super) splits: U32,
    pub(super) split: U32,
    /// The thread that has this one's columns and the first split, and the distance from one split's thread to the next.
    first_thread: U32,
    log2_adjacent_lanes: U32,
}

impl Plan {
    pub(super) fn new(target: Target, x: &dyn Rows, products: &[Product]) -> Self {
        let m = x.count();
        // In soft float a thread has one row, since loads are not its cost.
        let rows = if m == 1 || target.arithmetic == Arithmetic::Integer { 1 } else { TILE_ROWS };
        let matrices = products[0].weights.len() as u32;
        // With many rows, loading them costs more than the weights do. A second column halves that.
        let columns = if rows > 1 && target.large_tiles { 2 } else { matrices };
        let fitting_threads = target.shared_bytes / (4 * rows * columns);
        let threads = x.max_threads().min(1 << fitting_threads.ilog2());
        let widest = products.iter().map(|product| product.n).max().unwrap_or(1);
        let most_splits = threads as usize / widest.next_power_of_two().min(MIN_LANES);
        let splits = x.chunks().next_power_of_two().min(most_splits);
        let widths = products.iter().map(|product| product.n).collect();
        let mut plan = Self { threads, rows, columns, matrices, splits, m, widths };
        // A small matrix leaves threads idle so as to spread over more multiprocessors.
        while plan.workgroups() < SATURATING_WORKGROUPS && plan.splits < most_splits {
            plan.splits *= 2;
        }
        assert!(
            plan.splits >= x.chunks().min(rows as usize),
            "a thread carries one row between rounds"
        );
        plan
    }

    pub(super) fn columns_per_matrix(&self) -> u32 {
        self.columns / self.matrices
    }

    fn lanes(&self) -> usize {
        self.threads as usize / self.splits
    }

    fn tile_width(&self) -> usize {
        self.lanes() * self.columns_per_matrix() as usize
    }

    fn row_tiles(&self) -> usize {
        self.m.div_ceil(self.rows as usize)
    }

    pub(super) fn workgroups(&self) -> usize {
        let column_tiles: usize = self.widths.iter().map(|n| n.div_ceil(self.tile_width())).sum();
        column_tiles * self.row_tiles()
    }

    pub(super) fn place_of_thread(&self) -> Place {
        // Workgroups that read the same weights are neighbours, so that L2 serves all but the first.
        let (tile, row_tile) = workgroup_id().div_rem_size(self.row_tiles());
        let first_row = row_tile * self.rows;

        let mut product = U32::ZERO;
        let mut n = param(self.widths[0]);
        let mut tile_in_product = tile;
        let mut tiles_before = 0;
        for (number, widths) in (1..).zip(self.widths.windows(2)) {
            tiles_before += widths[0].div_ceil(self.tile_width());
            let first_tile = param(tiles_before);
            let is_reached = tile.ge(first_tile);
            product = is_reached.select_u32(number, product);
            n = is_reached.select(param(widths[1]), n);
            tile_in_product = is_reached.select(tile - first_tile, tile_in_product);
        }

        let log2_adjacent_lanes = param(self.lanes().min(MAX_ADJACENT_LANES).ilog2() as usize);
        let (rest, low_lane) = thread_id().div_rem_pow2(log2_adjacent_lanes);
        let (high_lane, split) = rest.div_rem_pow2(param(self.splits.ilog2() as usize));
        let lane = (high_lane << log2_adjacent_lanes) + low_lane;
        Place {
            product: (self.widths.len() > 1).then_some(product),
            n,
            first_row,
            row_count: (param(self.m) - first_row).min(self.rows),
            column: tile_in_product * param(self.tile_width()) + lane,
            lanes: param(self.lanes()),
            splits: param(self.splits),
            split,
            first_thread: thread_id() - (split << log2_adjacent_lanes),
            log2_adjacent_lanes,
        }
    }
}

impl Place {
    pub(super) fn has_product(&self, number: u32) -> Bool {
        self.product.map_or(Bool::TRUE, |product| product.eq(number))
    }

    /// The thread that has this one's columns and another split.
    pub(super) fn thread_of(&self, split: U32) -> U32 {
        self.first_thread + (split << self.log2_adjacent_lanes)
    }
}
