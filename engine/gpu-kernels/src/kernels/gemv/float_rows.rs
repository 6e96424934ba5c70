//! A chunk of rule 3 (dot product) in the GEMV: 128 floats of each row, times weights that are widened or dequantised in
//! registers.

use isobit_core::Result;
use isobit_ops::DOT_CHUNK;

use super::{Rows, ThreadTile};
use crate::float::{F32, Role};
use crate::job::JobBuilder;
use crate::kernels::blocks::{RUN_LEN, codes, dequantise};
use crate::kernels::dot::{CHUNK_LEN, DotProduct};
use crate::kernels::matrix::{DeviceMatrix, FETCH_PIECES, Header, MatrixRow};
use crate::kernels::panels::{K_UNROLL, StridedMatrix};
use crate::lang::{U32, Word, for_range, param, repeat, select_run};

/// A *step* is the [`K_UNROLL`] terms that are added to every sum at once.
const STEPS_PER_CHUNK: u32 = CHUNK_LEN / K_UNROLL;
const STEPS_PER_RUN: u32 = RUN_LEN / K_UNROLL;

/// Rows of f32, each in consecutive vectors.
pub(crate) struct FloatRows {
    matrix: DeviceMatrix,
    source: StridedMatrix,
}

impl FloatRows {
    /// The node's first input.
    pub(crate) fn new(job: &mut JobBuilder<'_>, source: StridedMatrix) -> Result<Self> {
        Ok(Self { matrix: DeviceMatrix::row_major(job, 0, source)?, source })
    }

    fn steps(&self) -> U32 {
        param(self.source.k.div_ceil(K_UNROLL as usize))
    }

    fn load_step(&self, row_start: U32, step: U32) -> Vec<F32> {
        let vectors = K_UNROLL / 4;
        let words = self.matrix.array.load_vectors(row_start + step * vectors, 0..vectors);
        words.into_iter().map(F32::from_bits).collect()
    }

    /// Adds one step's terms, given each column's weights.
    fn add_step(&self, tile: &ThreadTile, row_len: U32, step: U32, weights: &[Vec<F32>]) {
        let track = |role, values: &[F32]| {
            if let Some(tracker) = tile.tracker {
                values.iter().for_each(|&value| tracker.track(role, value));
            }
        };
        weights.iter().for_each(|column| track(Role::RightFactor, column));
        tile.for_each_row(|row, sums| {
            let x = self.load_step(row * row_len, step);
            track(Role::LeftFactor, &x);
            for (sum, column) in sums.iter().zip(weights) {
                sum.set(x.iter().zip(column).fold(sum.get(), |sum, (&x, &w)| x.fma(w, sum)));
            }
        });
    }
}

/// One column's weights for a run of 32 terms, in registers.
enum RunOfWeights<'a> {
    Floats(MatrixRow, Vec<U32>),
    /// Its codes, and the scales of the chunk that it is in.
    Blocks(isobit_core::BlockFormat, Vec<U32>, &'a Header, U32),
}

/// One column's weights for a chunk. Blocks are loaded at once, and floats a run at a time.
struct ChunkOfWeights {
    column: MatrixRow,
    chunk: U32,
    blocks: Option<(Vec<U32>, Header)>,
}

impl ChunkOfWeights {
    fn new(column: MatrixRow, chunk: U32) -> Self {
        let header = column.fetch_header(chunk, FETCH_PIECES);
        Self { column, chunk, blocks: header.map(|header| (column.fetch(chunk), header)) }
    }

    fn run(&self, run: U32) -> RunOfWeights<'_> {
        match (&self.blocks, self.column.format()) {
            (Some((words, header)), Some(format)) => {
                let codes = select_run(words, self.column.piece_words(), run);
                RunOfWeights::Blocks(format, codes, header, run)
            }
            _ => {
                let words = self.column.fetch(self.chunk * (CHUNK_LEN / RUN_LEN) + run);
                RunOfWeights::Floats(self.column, words)
            }
        }
    }
}

impl RunOfWeights<'_> {
    fn step(&self, step: U32) -> Vec<F32> {
        match self {
            Self::Floats(column, words) => {
                column.widen_floats(&select_run(words, column.piece_words(), step))
            }
            Self::Blocks(format, words, header, run) => {
                let group = header.group(*run, step >> 1);
                let quad = |quad| codes::quad_of_run(*format, words, step * 2 + quad);
                (0..2).flat_map(|index| dequantise(*format, quad(index), group)).collect()
            }
        }
    }
}

impl Rows for FloatRows {
    fn count(&self) -> usize {
        self.source.rows
    }

    fn chunks(&self) -> usize {
        self.source.k.div_ceil(DOT_CHUNK)
    }

    fn max_threads(&self) -> u32 {
        256
    }

    fn accumulate(&self, tile: &ThreadTile, chunk: U32) {
        let row_len = param(self.matrix.vectors_per_row);
        let first_step = chunk * STEPS_PER_CHUNK;
        let steps = (self.steps() - first_step).min(STEPS_PER_CHUNK);
        let columns: Vec<_> =
            tile.columns.iter().map(|&column| ChunkOfWeights::new(column, chunk)).collect();
        let has_floats = columns.iter().any(|column| column.blocks.is_none());
        let add_run = |run: U32| {
            let weights: Vec<_> = columns.iter().map(|column| column.run(run)).collect();
            let steps_before = run * STEPS_PER_RUN;
            // Blocks have whole runs.
            let count = if has_floats { steps - steps_before } else { STEPS_PER_RUN.into() };
            repeat(count, STEPS_PER_RUN, tile.is_unrolled(), |step| {
                let weights: Vec<_> = weights.iter().map(|column| column.step(step)).collect();
                self.add_step(tile, row_len, first_step + steps_before + step, &weights);
            });
        };
        let runs = steps.div_ceil(STEPS_PER_RUN);
        if has_floats {
            for_range(0, runs, 1, add_run);
        } else {
            repeat(runs, CHUNK_LEN / RUN_LEN, tile.is_unrolled(), add_run);
        }
    }

    fn chunk_sum(&self, row: U32, column: MatrixRow, chunk: U32) -> F32 {
        let row_start = row * param(self.matrix.vectors_per_row);
        let load = |step| {
            self.load_step(row_start, step).into_iter().zip(column.load_unrolled(step)).collect()
        };
        DotProduct { iterations: self.steps(), unroll: K_UNROLL, load: &load }.chunk_sum(chunk)
    }
}
