//! A chunk of rule 10 (int8 activations) in the GEMV: 256 quants of each row, times the weights' own, four at a time.

use super::{Rows, ThreadTile};
use crate::float::{F32, Role};
use crate::kernels::blocks::scales::GroupScale;
use crate::kernels::blocks::{RUN_LEN, codes};
use crate::kernels::int8::{QuantisedRows, QuantisedRun, ROUNDER_BITS, RUNS_PER_CHUNK, add_group};
use crate::kernels::matrix::{FETCH_PIECES, Header, MatrixRow};
use crate::lang::{U32, fold_range, for_range, param, repeat, select_run};

/// One run of one column of weights.
struct WeightRun {
    quants: Vec<U32>,
    /// One or two.
    groups: Vec<GroupScale>,
}

impl WeightRun {
    /// `run` counts from the first that `header` has.
    fn new(column: MatrixRow, codes: &[U32], header: &Header, run: U32) -> Self {
        let format = column.format().expect("the op takes only blocks");
        let groups = RUN_LEN / format.coding().group_len as u32;
        Self {
            quants: codes::signed_quants(format, codes),
            groups: (0..groups).map(|half| header.group(run, half.into())).collect(),
        }
    }

    fn add_product(&self, x: &QuantisedRun, mut sum: F32) -> F32 {
        let quads = self.quants.len() / self.groups.len();
        let quants = x.quants.chunks(quads).zip(self.quants.chunks(quads));
        for (half, ((x_quants, own), &group)) in quants.zip(&self.groups).enumerate() {
            let pairs = x_quants.iter().zip(own);
            let dot = pairs.fold(ROUNDER_BITS.into(), |dot, (&a, &b)| a.dot_bytes(b, dot));
            sum = add_group(sum, dot, group, x.step, x.sum_of_group(half, self.groups.len()));
        }
        sum
    }
}

fn fetch_header(column: MatrixRow, index: U32, runs: u32) -> Header {
    column.fetch_header(index, runs).expect("the op takes only blocks")
}

impl QuantisedRows {
    fn runs_in_chunk(&self, chunk: U32) -> U32 {
        (param(self.runs) - chunk * RUNS_PER_CHUNK).min(RUNS_PER_CHUNK)
    }
}

impl Rows for QuantisedRows {
    fn count(&self) -> usize {
        self.rows
    }

    fn chunks(&self) -> usize {
        self.runs.div_ceil(RUNS_PER_CHUNK as usize)
    }

    /// A chunk is twice as long as rule 3's, so half the threads have as many columns.
    fn max_threads(&self) -> u32 {
        128
    }

    /// A group's product with its scale and offset is a multiple of the last place of one of those, and below 2^21 times
    /// the larger. So for the range check they stand in for it, as the left factors.
    fn accumulate(&self, tile: &ThreadTile, chunk: U32) {
        let track =
            |role, value| tile.tracker.iter().for_each(|tracker| tracker.track(role, value));
        let reader = self.reader();
        let runs = self.runs_in_chunk(chunk);
        let fetches = RUNS_PER_CHUNK / FETCH_PIECES;
        let headers: Vec<_> = tile
            .columns
            .iter()
            .map(|&column| fetch_header(column, chunk, RUNS_PER_CHUNK))
            .collect();
        let add_fetch = |fetch: U32| {
            let words: Vec<_> =
                tile.columns.iter().map(|column| column.fetch(chunk * fetches + fetch)).collect();
            let runs_before = fetch * FETCH_PIECES;
            repeat(runs - runs_before, FETCH_PIECES, tile.is_unrolled(), |piece| {
                let run = runs_before + piece;
                let mut weights = Vec::new();
                for ((&column, words), header) in tile.columns.iter().zip(&words).zip(&headers) {
                    let codes = select_run(words, column.piece_words(), piece);
                    weights.push(WeightRun::new(column, &codes, header, run));
                }
                for group in weights.iter().flat_map(|column| &column.groups) {
                    group.floats().into_iter().for_each(|value| track(Role::LeftFactor, value));
                }
                tile.for_each_row(|row, sums| {
                    let x = reader.load_run(row, chunk * RUNS_PER_CHUNK + run);
                    track(Role::RightFactor, x.step);
                    for (sum, column) in sums.iter().zip(&weights) {
                        sum.set(column.add_product(&x, sum.get()));
                    }
                });
            });
        };
        for_range(0, runs.div_ceil(FETCH_PIECES), 1, add_fetch);
    }

    fn chunk_sum(&self, row: U32, column: MatrixRow, chunk: U32) -> F32 {
        let reader = self.reader();
        fold_range(0, self.runs_in_chunk(chunk), 1, F32::ZERO, |sum, run| {
            let run = chunk * RUNS_PER_CHUNK + run;
            let header = fetch_header(column, run, 1);
            let weights = WeightRun::new(column, &column.load_run(run), &header, U32::ZERO);
            weights.add_product(&reader.load_run(row, run), sum)
        })
    }
}
