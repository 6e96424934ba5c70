//! `linear_int8`, in two stages: quantising the activations into shared memory, and then the GEMM.
//!
//! The activations are stored as `[row block][chunk][row]`, so a task reads those of its row block as one stream. It
//! adds up a panel's totals in scratch memory, since the output's rows may all fall into the same cache sets.

use std::ops::Range;

use isobit_core::{BlockFormat, Lowering, Result, Site, register_kernel};
use isobit_ops::INT8_CHUNK;

use super::partition::{TASKS_PER_THREAD, balanced_range};
use super::{CpuKernel, block_format};
use crate::driver::CpuDriver;
use crate::gemm::{Int8Gemm, NR, QuantisedChunk, QuantisedPanel, QuantisedPanels, quantise_chunk};
use crate::simd::{ByteDot, with_byte_dot};
use crate::{Task, Work};

/// The most rows in a block. They amortise decoding the scales and reading the weights.
const BLOCK_ROWS: usize = 128;
/// The rows of the tallest tile.
const TILE_ROWS: usize = 4;
/// The chunks of activations that make a task worth another thread.
const CHUNKS_PER_TASK: usize = 64;
/// The fewest products that make a task worth another thread.
const MIN_TASK_PRODUCTS: usize = 32 << 10;

const CHUNK_WORDS: usize = size_of::<QuantisedChunk>() / size_of::<u32>();

#[derive(Clone, Copy)]
struct LinearInt8<D> {
    dot: D,
    format: BlockFormat,
    m: usize,
    n: usize,
    k: usize,
    /// The chunks in a row.
    chunks: usize,
    row_blocks: usize,
    /// The tasks that quantise one row block.
    row_parts: usize,
    column_blocks: usize,
}

impl<D: ByteDot> LinearInt8<D> {
    fn work(dot: D, format: BlockFormat, [m, n, k]: [usize; 3], threads: usize) -> Work {
        let chunks = k.div_ceil(INT8_CHUNK);
        let row_blocks = m.div_ceil(BLOCK_ROWS);
        let block_rows = m.min(BLOCK_ROWS);
        let row_parts = (block_rows * chunks / CHUNKS_PER_TASK).clamp(1, block_rows);
        let wanted = (threads * TASKS_PER_THREAD).div_ceil(row_blocks);
        let worthwhile = block_rows * n * k / MIN_TASK_PRODUCTS;
        let column_blocks = wanted.min(worthwhile).clamp(1, n.div_ceil(NR));
        let kernel = Self { dot, format, m, n, k, chunks, row_blocks, row_parts, column_blocks };

        let work = Work::new(row_blocks * row_parts, move |task| kernel.quantise(task))
            .then(row_blocks * column_blocks, move |task| kernel.multiply(task))
            .with_shared(m * chunks * size_of::<QuantisedChunk>())
            .with_scratch(block_rows * NR * size_of::<f32>());
        if row_blocks == 1 { work.with_streamed_input(1) } else { work }
    }

    fn rows_of(&self, row_block: usize) -> Range<usize> {
        balanced_range(self.m, TILE_ROWS, self.row_blocks, row_block)
    }

    fn quantise(&self, task: &mut Task<'_>) {
        let block = self.rows_of(task.index() / self.row_parts);
        for row in balanced_range(block.len(), 1, self.row_parts, task.index() % self.row_parts) {
            let x = &task.input::<f32>(0)[(block.start + row) * self.k..][..self.k];
            for (chunk, x) in x.chunks(INT8_CHUNK).enumerate() {
                let start = (block.start * self.chunks + chunk * block.len() + row) * CHUNK_WORDS;
                // SAFETY: each row belongs to one task.
                let words = unsafe { task.shared_mut::<u32>(start..start + CHUNK_WORDS) };
                let quantised = &mut bytemuck::cast_slice_mut(words)[0];
                quantise_chunk(self.dot, self.format.coding(), x, quantised);
            }
        }
    }

    fn multiply(&self, task: &mut Task<'_>) {
        let rows = self.rows_of(task.index() / self.column_blocks);
        let columns =
            balanced_range(self.n, NR, self.column_blocks, task.index() % self.column_blocks);
        let row_words = self.chunks * CHUNK_WORDS;
        // SAFETY: this stage does not write shared memory.
        let activations =
            unsafe { task.shared::<u32>(rows.start * row_words..rows.end * row_words) };
        let totals = task.scratch::<f32>(rows.len() * NR).as_chunks_mut().0;

        for column in columns.step_by(NR) {
            let gemm = Int8Gemm {
                panel: QuantisedPanel::containing(task.input(1), self.format, self.k, column),
                activations: bytemuck::cast_slice(activations),
                chunk_stride: rows.len(),
            };
            gemm.run(self.dot, totals);

            let width = NR.min(self.n - column);
            for (row, totals) in rows.clone().zip(&*totals) {
                let start = row * self.n + column;
                // SAFETY: the tasks' blocks of the output are disjoint.
                unsafe { task.output(0, start..start + width) }.copy_from_slice(&totals[..width]);
            }
        }
    }
}

fn lower(site: &Site<'_>) -> Result<Lowering> {
    let cpu = site.driver::<CpuDriver>()?;
    let x = &site.call().inputs()[0];
    let weight = &site.call().inputs()[1];
    let format = block_format(weight.dtype())?;
    let sizes = [x.shape()[0], weight.shape()[0], x.row_len()];
    let work = with_byte_dot!(cpu.dot, |dot| LinearInt8::work(dot, format, sizes, cpu.threads));
    Ok(work.lower(site)?.with_layout(1, QuantisedPanels(format)))
}

register_kernel!(CpuKernel::quantised("linear_int8", "linear_int8", lower));
