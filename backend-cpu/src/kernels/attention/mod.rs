//! Fused attention by rule 5 (attention), for both prefill and decode.
//!
//! A *row* is one query of one query head. A task takes up to [`BLOCK_ROWS`] rows that share a KV head, so with
//! grouped-query attention even a decode step multiplies several rows by each key. The task computes:
//!
//! 1. `S = Q · Kᵀ` for the whole block. Each panel of keys is transposed once, and used by every tile of rows.
//! 2. For each tile of [`MR`] rows, `P = cut_exp(S · scale - max)` in place, and the sum of each row of P.
//! 3. For the same tile, `O = P · V`, with V read in place. Each row of O is then divided by its sum.
//!
//! Both products use [`crate::gemm`]. Unlike FlashAttention, there is no online softmax, because rescaling by a running
//! maximum would round differently. The block's scores stay whole in scratch memory instead.
//!
//! Each row sees a prefix of the keys, whose length is in the input `visible`. A tile stops at the longest prefix of
//! its rows, so causal attention skips nearly all the masked work. Within a tile, a masked key gets a weight of 0.
//!
//! A decode step would have only one such task for each KV head, so [`split`] divides its keys too.
//!
//! `paged_attention` is the same kernel. Its queries come in one flat list, and neighbours with equal page tables share a
//! block, so a prompt's chunk reads its keys as few times as it would alone.

mod cache;
mod split;

use isobit_core::float::{from_rank, rank};
use isobit_core::{Error, Lowering, Result, Site, register_kernel};
use isobit_ops::DOT_CHUNK;
use isobit_ops::functions::{CutExp, Function};
use isobit_ops::shape::{AttentionShape, PagedShape};

use self::cache::{HeadCache, page_table};
use super::CpuKernel;
use super::reduce::{max_key, sum};
use crate::driver::CpuDriver;
use crate::gemm::{F32, Gemm, MR, NR, PanelBuffer, lookahead};
use crate::simd::{LANES, Simd, prefetch, with_simd};
use crate::{Task, Work};

/// The most rows in a task. They amortise the cost of transposing the keys.
const BLOCK_ROWS: usize = 8 * MR;

struct AttentionKernel<S> {
    simd: S,
    shape: AttentionShape,
    paging: Option<PagedShape>,
    /// A KV head's rows are ordered by query and then by query head, so that neighbours see nearly the same keys.
    rows_per_kv_head: usize,
    blocks_per_kv_head: usize,
}

/// The floats in each of a task's scratch buffers.
struct ScratchLens {
    /// The block's rows of Q, gathered from their heads.
    queries: usize,
    /// A panel of keys, or the last columns of a chunk of values.
    panel: usize,
    /// O, before it is divided.
    outputs: usize,
    /// S, and then P.
    scores: usize,
}

impl<S: Simd> AttentionKernel<S> {
    fn work(simd: S, shape: AttentionShape, paging: Option<PagedShape>, threads: usize) -> Work {
        let queries = if paging.is_some() { shape.batches } else { shape.queries };
        let rows_per_kv_head = queries * shape.group();
        let blocks_per_kv_head =
            if paging.is_some() { 1 } else { rows_per_kv_head.div_ceil(BLOCK_ROWS) };
        let tasks = shape.batches * shape.kv_heads * blocks_per_kv_head;
        let kernel = Self { simd, shape, paging, rows_per_kv_head, blocks_per_kv_head };

        // Each buffer takes whole cache lines.
        let ScratchLens { queries, panel, outputs, scores } = kernel.scratch_lens();
        let scratch_bytes = [queries, panel, outputs, scores]
            .iter()
            .map(|floats| floats.next_multiple_of(LANES) * size_of::<f32>())
            .sum();
        let work = match split::parts(&kernel.shape, paging.is_some(), threads) {
            Some(parts) => split::work(kernel, parts),
            None => Work::new(tasks, move |task| kernel.run(task)),
        };
        work.with_scratch(scratch_bytes).concurrent()
    }

    fn scratch_lens(&self) -> ScratchLens {
        let AttentionShape { keys, size: head_dim, value_size: value_dim, .. } = self.shape;
        let rows = self.rows_per_kv_head.min(BLOCK_ROWS);
        ScratchLens {
            queries: rows * head_dim,
            panel: NR * head_dim.max(DOT_CHUNK),
            outputs: rows * value_dim,
            scores: rows * score_row_stride(keys),
        }
    }

    fn run(&self, task: &mut Task<'_>) {
        let lens = self.scratch_lens();
        let mut scratch =
            [lens.queries, lens.panel, lens.outputs, lens.scores].map(|len| task.scratch(len));
        match self.paging {
            None => self.run_block(task, &mut scratch),
            Some(paging) => self.run_paged(task, paging, &mut scratch),
        }
    }

    fn run_block(&self, task: &Task<'_>, scratch: &mut [&mut [f32]; 4]) {
        let shape = &self.shape;
        // KV heads are counted across the batch. Late queries see the most keys, so their blocks are scheduled first.
        let kv_heads = shape.batches * shape.kv_heads;
        let kv_head = task.index() % kv_heads;
        let first_row = (self.blocks_per_kv_head - 1 - task.index() / kv_heads) * BLOCK_ROWS;
        let rows = BLOCK_ROWS.min(self.rows_per_kv_head - first_row);

        // Q and the output are ordered by head and then by query.
        let tensor_row = |row: usize| {
            let head = kv_head * shape.group() + (first_row + row) % shape.group();
            let query = (first_row + row) / shape.group();
            head * shape.queries + query
        };
        self.attend(task, HeadCache::of(task, shape, None, kv_head), rows, &tensor_row, scratch);
    }

    /// Each query has a task for each KV head, which runs the blocks that start at that query. A block starts where the page
    /// table changes, and at each multiple of [`BLOCK_ROWS`].
    fn run_paged(&self, task: &Task<'_>, paging: PagedShape, scratch: &mut [&mut [f32]; 4]) {
        let shape = &self.shape;
        let group = shape.group();
        let query = shape.batches - 1 - task.index() % shape.batches;
        let kv_head = task.index() / shape.batches;
        let table = page_table(task, paging, query);
        let shares_table = |other: usize| page_table(task, paging, other) == table;

        let mut first_row = query * group;
        if query > 0 && shares_table(query - 1) {
            first_row = first_row.next_multiple_of(BLOCK_ROWS);
        }
        while first_row < (query + 1) * group {
            let limit = (first_row + 1).next_multiple_of(BLOCK_ROWS).min(self.rows_per_kv_head);
            let next_sequence =
                (query + 1..limit.div_ceil(group)).find(|&other| !shares_table(other));
            let end = next_sequence.map_or(limit, |other| other * group);

            // Q and the output are ordered by query and then by head.
            let tensor_row = |row: usize| {
                let query = (first_row + row) / group;
                query * shape.heads + kv_head * group + (first_row + row) % group
            };
            let caches = HeadCache::of(task, shape, self.paging, query * shape.kv_heads + kv_head);
            self.attend(task, caches, end - first_row, &tensor_row, scratch);
            first_row = end;
        }
    }

    /// Computes a block of `rows`. `tensor_row` maps each to its row in Q and in the output.
    fn attend(
        &self,
        task: &Task<'_>,
        [keys, values]: [HeadCache<'_>; 2],
        rows: usize,
        tensor_row: &dyn Fn(usize) -> usize,
        [queries, panel, outputs, scores]: &mut [&mut [f32]; 4],
    ) {
        let shape = &self.shape;
        let head_dim = shape.size;
        let value_dim = shape.value_size;

        // The KV cache is cold when a step reaches it, and no GEMM runs before the first panel to prefetch that panel.
        for line in keys.at(0).chunks(LANES).take(shape.keys.min(NR) * head_dim / LANES) {
            prefetch(line.as_ptr().cast());
        }

        let mut visible = [0; BLOCK_ROWS];
        for (row, count) in visible[..rows].iter_mut().enumerate() {
            let (visible_index, _) = shape.sources(tensor_row(row));
            *count = task.input::<i32>(3)[visible_index] as usize;
            let query = &task.input(0)[tensor_row(row) * head_dim..][..head_dim];
            queries[row * head_dim..][..head_dim].copy_from_slice(query);
        }
        let visible = &visible[..rows];

        let stride = score_row_stride(longest_prefix(visible));
        self.multiply_keys(queries, [keys, values], visible, panel, scores, stride);

        for (tile, visible) in visible.chunks(MR).enumerate() {
            let tile_keys = longest_prefix(visible);
            let weights = &mut scores[tile * MR * stride..];
            let mut denominators = [0.0; MR];
            for (row, &count) in visible.iter().enumerate() {
                let scores = &mut weights[row * stride..][..tile_keys.next_multiple_of(LANES)];
                self.exponentiate(scores, count, self.max_rank(&scores[..count]));
                denominators[row] = self.denominator(&scores[..count]);
            }

            self.multiply_values(
                weights,
                stride,
                [visible.len(), tile_keys],
                values,
                panel,
                outputs,
            );

            for (row, &count) in visible.iter().enumerate() {
                let numerators = &mut outputs[row * value_dim..][..value_dim];
                // A masked key's weight of 0 changes nothing unless its value is infinite or NaN, which gives NaN.
                // The row is then computed again, over its own keys only.
                if count < tile_keys && has_nan(numerators) {
                    let weights = &weights[row * stride..];
                    self.multiply_values(weights, stride, [1, count], values, panel, numerators);
                }

                let start = tensor_row(tile * MR + row) * value_dim;
                // SAFETY: each row of the output belongs to one task.
                let out = unsafe { task.output::<f32>(0, start..start + value_dim) };
                let denominator = denominators[row];
                self.simd.vectorize(
                    #[inline(always)]
                    || {
                        for (out, numerator) in out.iter_mut().zip(numerators) {
                            *out = *numerator / denominator;
                        }
                    },
                );
            }
        }
    }

    /// `scores = queries · keysᵀ`. Each row gets at least its `visible` scores, and `stride` floats of room.
    /// `afterwards` is the memory that the caller reads next.
    fn multiply_keys(
        &self,
        queries: &[f32],
        [keys, afterwards]: [HeadCache<'_>; 2],
        visible: &[usize],
        panel: &mut [f32],
        scores: &mut [f32],
        stride: usize,
    ) {
        let head_dim = self.shape.size;
        let block_keys = longest_prefix(visible);
        for first_key in (0..block_keys).step_by(NR) {
            let panel = PanelBuffer::new(self.simd, panel, head_dim).pack_strided::<F32>(
                keys.at(first_key),
                [1, head_dim],
                NR.min(block_keys - first_key),
            );

            // The first tile prefetches the next panel of keys or, after the last panel, what follows.
            let next_key = first_key + NR;
            let next = if next_key < block_keys {
                &keys.at(next_key)[..NR.min(block_keys - next_key) * head_dim]
            } else {
                afterwards.at(0)
            };
            let mut prefetch: &[u8] = bytemuck::cast_slice(&next[..next.len().min(NR * head_dim)]);

            for (tile, visible) in visible.chunks(MR).enumerate() {
                // Rounding up to whole vectors avoids the slower edge tile.
                let columns = longest_prefix(visible)
                    .saturating_sub(first_key)
                    .next_multiple_of(LANES)
                    .min(NR);
                let queries = &queries[tile * MR * head_dim..];
                let gemm =
                    Gemm { prefetch, ..panel.gemm(visible.len(), columns, queries, head_dim) };
                gemm.run(self.simd, &mut scores[tile * MR * stride + first_key..], stride);
                prefetch = &[];
            }
        }
    }

    /// The [`rank`] of the largest scaled score.
    fn max_rank(&self, scores: &[f32]) -> i32 {
        let scale = self.shape.scale;
        self.simd.vectorize(
            #[inline(always)]
            move || max_key(scores, |score| rank(score * scale)),
        )
    }

    /// Turns the first `visible` scores of a row into softmax numerators, and the rest into zeros. The row's length is
    /// a multiple of [`LANES`].
    fn exponentiate(&self, row: &mut [f32], visible: usize, max_rank: i32) {
        let scale = self.shape.scale;
        self.simd.vectorize(
            #[inline(always)]
            move || {
                let max = from_rank(max_rank);
                // Rounding up to whole vectors leaves the loop no scalar tail.
                for score in &mut row[..visible.div_ceil(LANES) * LANES] {
                    *score = CutExp::eval(&S::MACHINE, *score * scale - max);
                }
                row[visible..].fill(0.0);
            },
        );
    }

    /// The sum of a row's weights. A query that sees no key gives +0, so its denominator is 1.
    fn denominator(&self, weights: &[f32]) -> f32 {
        let simd = self.simd;
        simd.vectorize(
            #[inline(always)]
            move || if weights.is_empty() { 1.0 } else { sum(simd, weights, |weight| weight) },
        )
    }

    /// `outputs = weights · values`, where `weights` is `rows × keys` with rows `stride` apart.
    ///
    /// V is row-major, so the microkernel reads it in place. Only the columns past its last whole vector are packed.
    fn multiply_values(
        &self,
        weights: &[f32],
        stride: usize,
        [rows, keys]: [usize; 2],
        values: HeadCache<'_>,
        panel: &mut [f32],
        outputs: &mut [f32],
    ) {
        let value_dim = self.shape.value_size;
        let vector_columns = value_dim / LANES * LANES;
        let edge_columns = value_dim - vector_columns;

        // V is taken one chunk of keys at a time, so that the chunk is still in cache for each tile across its width.
        // If there are no keys, one empty chunk still writes zeros.
        for first_key in (0..keys.max(1)).step_by(DOT_CHUNK) {
            let kc = DOT_CHUNK.min(keys - first_key);
            let values = values.at(first_key);
            let weights = &weights[first_key..];
            let accumulate = first_key > 0;
            let gemm = Gemm::<F32> {
                m: rows,
                n: vector_columns,
                k: kc,
                a: weights,
                a_row_stride: stride,
                b: values,
                b_row_stride: value_dim,
                b_vector_stride: LANES,
                accumulate,
                // Few rows mean a decode step, which streams V from memory.
                prefetch: if rows < MR { lookahead(values, kc * value_dim) } else { &[] },
            };
            gemm.run(self.simd, outputs, value_dim);

            if edge_columns > 0 {
                let edge = values.get(vector_columns..).unwrap_or_default();
                let panel = PanelBuffer::new(self.simd, panel, kc).pack_strided::<F32>(
                    edge,
                    [value_dim, 1],
                    edge_columns,
                );
                let gemm = Gemm { accumulate, ..panel.gemm(rows, edge_columns, weights, stride) };
                gemm.run(self.simd, &mut outputs[vector_columns..], value_dim);
            }
        }
    }
}

/// The most keys that any of these rows sees.
fn longest_prefix(visible: &[usize]) -> usize {
    visible.iter().copied().max().unwrap_or(0)
}

/// Room for whole vectors of scores. An odd number of cache lines keeps the rows from aliasing to the same cache sets.
fn score_row_stride(keys: usize) -> usize {
    (keys.div_ceil(LANES) | 1) * LANES
}

/// Unlike `Iterator::any`, this loop has no early exit, so it vectorises.
#[inline(always)]
fn has_nan(values: &[f32]) -> bool {
    values.iter().fold(false, |found, x| found | x.is_nan())
}

fn lower(site: &Site<'_>) -> Result<Lowering> {
    let cpu = site.driver::<CpuDriver>()?;
    let shape = AttentionShape::of(site.call())?;
    let paging = PagedShape::of(site.call())?;
    if paging.is_some_and(|paging| !paging.page_len.is_multiple_of(DOT_CHUNK)) {
        return Err(Error::unsupported(format!("a page must hold a multiple of {DOT_CHUNK} keys")));
    }
    with_simd!(cpu.isa, |simd| AttentionKernel::work(simd, shape, paging, cpu.threads)).lower(site)
}

register_kernel!(CpuKernel::new("attention", lower), CpuKernel::new("paged_attention", lower));
