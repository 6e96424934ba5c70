//! The int8 product on tensor cores.
//!
//! A workgroup of four warps has a tile of 64 × 64 outputs, and each warp 32 × 32 of them. For each chunk of 256:
//!
//! 1. A thread takes half the chunk of one row and of one column. It unpacks the weights to signed bytes, and puts those, the
//!    row's quants and all their scales in shared memory.
//! 2. For each group, a warp makes 2 × 4 [matrix products](matrix_product) of 16 × 8, and each thread scales its 32 sums.
//!
//! A matrix product does not care which row or column is where, or about the order of K within a group. So the quants of
//! a row or column lie at a *slot* that gives a thread 4 consecutive rows and 8 consecutive columns. Their scales are then
//! whole vectors, and so are the outputs.

use isobit_core::{BlockFormat, Result};

use super::{QuantisedRows, QuantisedRun, ROUNDER_BITS, RUNS_PER_CHUNK, add_group};
use crate::float::F32;
use crate::job::JobBuilder;
use crate::kernels::blocks::scales::GroupScale;
use crate::kernels::blocks::{RUN_LEN, codes};
use crate::kernels::matrix::{DeviceMatrix, FETCH_PIECES, MatrixRow};
use crate::kernels::segment::WARP_SIZE;
use crate::lang::{
    GlobalArray, SharedArray, U32, Var, barrier, for_range, if_then, load_or_zeros, matrix_product,
    param, thread_id, workgroup_id,
};

/// The rows in a panel of the quantised input: one for each thread of a warp.
pub(super) const PANEL_ROWS: u32 = WARP_SIZE;
const TILE_SIZE: u32 = 64;
const WORKGROUP_SIZE: u32 = 128;
const THREAD_ROWS: usize = 4;
const THREAD_COLUMNS: usize = 8;

pub(super) fn dispatch(
    job: &mut JobBuilder<'_>,
    x: &QuantisedRows,
    weights: DeviceMatrix,
    n: usize,
) -> Result<()> {
    let out = job.output(0);
    let [row_tiles, column_tiles] = [x.rows, n].map(|size| size.div_ceil(TILE_SIZE as usize));
    job.dispatch("linear_int8_tiled", row_tiles * column_tiles, WORKGROUP_SIZE, || {
        // Workgroups that run together read the same weights.
        let (column_tile, row_tile) = workgroup_id().div_rem_size(row_tiles);
        let first_row = row_tile * TILE_SIZE;
        let first_column = column_tile * TILE_SIZE;

        // What this thread stages. A tile that reaches past the last row or column repeats it.
        let (half, slot) = thread_id().div_rem(TILE_SIZE);
        let (eighth, g) = (slot & 31).div_rem(8);
        let row = (slot & 32) + g * 4 + eighth;
        let column = (slot & 32) + (g >> 1) * 8 + eighth * 2 + (g & 1);
        let x_row = (first_row + row).min(param(x.rows - 1));
        let weight_row = weights.row(U32::ZERO, (first_column + column).min(param(n - 1)));
        let format = weight_row.format().expect("the op takes only blocks");

        let stage = Stage::new(format);
        let thread = ThreadOutputs::new();
        let reader = x.reader();
        let runs = param(x.runs);
        let totals = zeros();
        for_range(0, runs, RUNS_PER_CHUNK, |chunk_start| {
            let first_run = chunk_start + half * FETCH_PIECES;
            let load_run = |piece| {
                let run = first_run + piece;
                let load = || reader.load_words(x_row, run);
                QuantisedRun::from_words(&load_or_zeros(run.lt(runs), QuantisedRun::WORDS, load))
            };
            let x_runs: Vec<_> = (0..FETCH_PIECES).map(load_run).collect();
            stage.put_weights(weight_row, first_run.div_rem(FETCH_PIECES).0, half, slot, column);
            stage.put_row(&x_runs, half, slot, row);
            barrier();

            // A run past the end has quants and scales of 0, which change no total.
            let sums = zeros();
            let pairs = (runs - chunk_start).min(RUNS_PER_CHUNK).div_ceil(2);
            for_range(0, pairs, 1, |pair| stage.multiply_pair(thread, pair, &sums));
            for (total, sum) in totals.iter().zip(sums) {
                total.set(total.get() + sum.get());
            }
            barrier();
        });
        let totals: Vec<_> = totals.into_iter().map(Var::get).collect();
        store(out, [x.rows, n], first_row + thread.row, first_column + thread.column, &totals);
    })
}

fn zeros() -> Vec<Var<F32>> {
    (0..THREAD_ROWS * THREAD_COLUMNS).map(|_| Var::new(F32::ZERO)).collect()
}

/// Where a thread's operands and outputs are in the workgroup's tile.
#[derive(Clone, Copy)]
struct ThreadOutputs {
    /// The first of the four slots of rows, 8 apart, of which the thread loads a part.
    row_slot: U32,
    column_slot: U32,
    /// Which part of a slot that is.
    part: U32,
    row: U32,
    column: U32,
}

impl ThreadOutputs {
    fn new() -> Self {
        let (warp, lane) = thread_id().div_rem(WARP_SIZE);
        let (g, part) = lane.div_rem(4);
        let first_row = (warp >> 1) * 32;
        let first_column = (warp & 1) * 32;
        Self {
            row_slot: first_row + g,
            column_slot: first_column + g,
            part,
            row: first_row + g * 4,
            column: first_column + part * 8,
        }
    }
}

/// The quants of a chunk in shared memory, as vectors `[pair of runs][slot][part]`.
///
/// Part t holds word t of each of the pair's four halves of a run, which is what one lane gives to the matrix products.
#[derive(Clone, Copy)]
struct SharedQuants(SharedArray<U32>);

impl SharedQuants {
    fn new() -> Self {
        Self(SharedArray::new(TILE_SIZE * RUNS_PER_CHUNK * codes::QUADS_PER_RUN))
    }

    /// The XOR spreads the stores of consecutive slots over the banks.
    fn index(pair: U32, slot: U32, part: U32) -> U32 {
        (pair * TILE_SIZE + slot) * 4 + (part ^ ((slot >> 1) & 3))
    }

    /// Stores the words of one half of the chunk.
    fn store(self, half: U32, slot: U32, words: &[U32]) {
        for (pair, words) in (0..).zip(words.chunks(16)) {
            for part in 0..4 {
                let index = Self::index(half * 2 + pair, slot, (part as u32).into());
                self.0.store_vec4(index, [0, 4, 8, 12].map(|first| words[first + part]));
            }
        }
    }

    /// A thread's part of four slots, which are 8 apart.
    fn load(self, pair: U32, first_slot: U32, part: U32) -> [[U32; 4]; 4] {
        let first = Self::index(pair, first_slot, part);
        [0, 1, 2, 3].map(|i| self.0.load_vec4(first + i * 8 * 4))
    }
}

/// A float for each run or group of a chunk, and each row or column of the tile, in shared memory.
#[derive(Clone, Copy)]
struct SharedFloats(SharedArray<F32>);

impl SharedFloats {
    fn new(groups: u32) -> Self {
        Self(SharedArray::new(groups * TILE_SIZE))
    }

    fn store(self, group: U32, position: U32, value: F32) {
        self.0.store(group * TILE_SIZE + position, value);
    }

    fn load(self, group: U32, first: U32, len: usize) -> Vec<F32> {
        let start = (group * TILE_SIZE + first) >> 2;
        (0..len as u32 / 4).flat_map(|vector| self.0.load_vec4(start + vector)).collect()
    }
}

/// One chunk of the tile's operands, in shared memory.
struct Stage {
    format: BlockFormat,
    groups_per_run: u32,
    x: SharedQuants,
    weights: SharedQuants,
    steps: SharedFloats,
    scales: SharedFloats,
    /// The weights' offsets, and the sums of the rows' quants that they multiply.
    offsets: Option<[SharedFloats; 2]>,
}

impl Stage {
    fn new(format: BlockFormat) -> Self {
        let coding = format.coding();
        let groups_per_run = RUN_LEN / coding.group_len as u32;
        let for_each_group = || SharedFloats::new(RUNS_PER_CHUNK * groups_per_run);
        Self {
            format,
            groups_per_run,
            x: SharedQuants::new(),
            weights: SharedQuants::new(),
            steps: SharedFloats::new(RUNS_PER_CHUNK),
            scales: for_each_group(),
            offsets: coding.has_offset.then(|| [for_each_group(), for_each_group()]),
        }
    }

    /// The number in the chunk of a group of a run in one half of it.
    fn group_index(&self, half: U32, run: u32, group: u32) -> U32 {
        (half * FETCH_PIECES + run) * self.groups_per_run + group
    }

    fn put_weights(&self, weights: MatrixRow, fetch: U32, half: U32, slot: U32, column: U32) {
        let words = weights.fetch(fetch);
        let header = weights.fetch_header(fetch, FETCH_PIECES).expect("the op takes only blocks");
        let runs = words.chunks(weights.piece_words());
        let quants: Vec<_> = runs.flat_map(|run| codes::signed_quants(self.format, run)).collect();
        self.weights.store(half, slot, &quants);
        for run in 0..FETCH_PIECES {
            for group in 0..self.groups_per_run {
                let GroupScale { scale, offset } = header.group(run.into(), group.into());
                let index = self.group_index(half, run, group);
                self.scales.store(index, column, scale);
                if let (Some([offsets, _]), Some(offset)) = (self.offsets, offset) {
                    offsets.store(index, column, offset);
                }
            }
        }
    }

    fn put_row(&self, runs: &[QuantisedRun], half: U32, slot: U32, row: U32) {
        let quants: Vec<_> = runs.iter().flat_map(|run| run.quants.clone()).collect();
        self.x.store(half, slot, &quants);
        for (number, run) in (0..).zip(runs) {
            self.steps.store(half * FETCH_PIECES + number, row, run.step);
            let Some([_, sums]) = self.offsets else { continue };
            for group in 0..self.groups_per_run {
                let sum = run.sum_of_group(group as usize, self.groups_per_run as usize);
                sums.store(self.group_index(half, number, group), row, sum);
            }
        }
    }

    /// Adds the groups of two runs to a thread's sums, which are in row-major order.
    fn multiply_pair(&self, thread: ThreadOutputs, pair: U32, accumulators: &[Var<F32>]) {
        let x = self.x.load(pair, thread.row_slot, thread.part);
        let weights = self.weights.load(pair, thread.column_slot, thread.part);
        let mut sums: Vec<_> = accumulators.iter().map(|sum| sum.get()).collect();
        // A group has one word of each vector for each 16 of its elements.
        let words_per_group = 2 / self.groups_per_run as usize;
        for group in 0..2 * self.groups_per_run {
            let words = group as usize * words_per_group..(group as usize + 1) * words_per_group;
            let index = pair * (2 * self.groups_per_run) + group;
            let run = pair * 2 + group / self.groups_per_run;
            let steps = self.steps.load(run, thread.row, THREAD_ROWS);
            let scales = self.scales.load(index, thread.column, THREAD_COLUMNS);
            let offsets = self.offsets.map(|[offsets, quants_sums]| {
                let offsets = offsets.load(index, thread.column, THREAD_COLUMNS);
                (offsets, quants_sums.load(index, thread.row, THREAD_ROWS))
            });
            for (i, rows) in x.chunks(2).enumerate() {
                let a: Vec<_> =
                    words.clone().flat_map(|word| [rows[0][word], rows[1][word]]).collect();
                for (j, column) in weights.iter().enumerate() {
                    let dots = matrix_product(&a, &column[words.clone()], ROUNDER_BITS.into());
                    for (place, dot) in dots.into_iter().enumerate() {
                        let row = 2 * i + place / 2;
                        let column = 2 * j + place % 2;
                        let offset = offsets.as_ref().map(|(offsets, _)| offsets[column]);
                        let quants_sum = offsets.as_ref().map_or(F32::ZERO, |(_, sums)| sums[row]);
                        let group = GroupScale { scale: scales[column], offset };
                        let sum = &mut sums[row * THREAD_COLUMNS + column];
                        *sum = add_group(*sum, dot, group, steps[row], quants_sum);
                    }
                }
            }
        }
        for (accumulator, sum) in accumulators.iter().zip(sums) {
            accumulator.set(sum);
        }
    }
}

/// Stores those of a thread's outputs that are inside the `[m, n]` of the product, as vectors if its rows are aligned.
fn store(out: GlobalArray, size: [usize; 2], first_row: U32, first_column: U32, totals: &[F32]) {
    let [m, n] = size.map(param);
    let is_aligned = (n & 3).eq(0);
    for (i, values) in (0..).zip(totals.chunks(THREAD_COLUMNS)) {
        let row = first_row + i;
        for (j, &vector) in (0..).zip(values.as_chunks::<4>().0) {
            let column = first_column + 4 * j;
            let index = row * n + column;
            if_then(row.lt(m) & column.lt(n), || {
                if_then(is_aligned, || out.store_vec4(index >> 2, vector));
                if_then(!is_aligned, || {
                    for (place, value) in (0..).zip(vector) {
                        if_then((column + place).lt(n), || out.store(index + place, value));
                    }
                });
            });
        }
    }
}
