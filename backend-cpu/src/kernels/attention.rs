//! Fused attention.
//!
//! A task takes a block of the queries that share one KV head. Their scores stay in scratch memory,
//! whole, so each row gets its true maximum, and both products are the tiles of [`crate::gemm`].

use isobit_core::float::{from_rank, rank};
use isobit_core::register_kernel;
use isobit_ops::DOT_CHUNK;
use isobit_ops::functions::{CutExp, Function};
use isobit_ops::shape::AttentionShape;

use super::lanes::{largest, sum};
use crate::gemm::{BAND, F32, Product, Staged, TILE_ROWS, stream};
use crate::simd::{Simd, WIDTH, prefetch};
use crate::{Task, Work};

/// Queries in a task. They share the cost of transposing each block of keys.
const BLOCK_ROWS: usize = 8 * TILE_ROWS;

struct Attention<S> {
    simd: S,
    shape: AttentionShape,
    /// The rows of one KV head, ordered by query and then by head, so that neighbours see nearly the
    /// same keys.
    rows: usize,
    blocks: usize,
}

impl<S: Simd> Attention<S> {
    fn work(simd: S, shape: AttentionShape) -> Work {
        let rows = shape.queries * shape.group();
        let attention = Self { simd, shape, rows, blocks: rows.div_ceil(BLOCK_ROWS) };
        let scratch = attention
            .scratch()
            .map(|floats| floats.next_multiple_of(WIDTH) * size_of::<f32>())
            .iter()
            .sum();
        Work::new(shape.batches * shape.kv_heads * attention.blocks, move |task| {
            attention.run(task)
        })
        .with_scratch(scratch)
        .overlapping()
    }

    /// The floats for queries, staged keys or values, results and scores.
    fn scratch(&self) -> [usize; 4] {
        let (s, rows) = (&self.shape, self.rows.min(BLOCK_ROWS));
        [
            rows * s.size,
            BAND * s.size.max(DOT_CHUNK),
            rows * s.value_size,
            rows * score_stride(s.keys),
        ]
    }

    fn run(&self, task: &mut Task<'_>) {
        let s = &self.shape;
        // Late queries see the most keys, so they go first.
        let heads = s.batches * s.kv_heads;
        let (head, first) =
            (task.index() % heads, (self.blocks - 1 - task.index() / heads) * BLOCK_ROWS);
        let rows = BLOCK_ROWS.min(self.rows - first);
        let global_row = |row: usize| {
            (head * s.group() + (first + row) % s.group()) * s.queries + (first + row) / s.group()
        };
        let k = &task.input::<f32>(1)[head * s.keys * s.size..];
        let v = &task.input::<f32>(2)[head * s.keys * s.value_size..];
        let [queries, staged, results, scores] =
            self.scratch().map(|floats| task.scratch::<f32>(floats));

        // A cache is cold when a step reaches it, and its first keys are read across their rows.
        k.chunks(WIDTH)
            .take(s.keys.min(BAND) * s.size / WIDTH)
            .for_each(|line| prefetch(line.as_ptr().cast()));

        let mut visible = [0; BLOCK_ROWS];
        for (row, count) in visible[..rows].iter_mut().enumerate() {
            *count = task.input::<i32>(3)[s.sources(global_row(row)).0] as usize;
            queries[row * s.size..][..s.size]
                .copy_from_slice(&task.input(0)[global_row(row) * s.size..][..s.size]);
        }
        let visible = &visible[..rows];
        let stride = score_stride(most(visible));
        self.score(queries, [k, v], visible, staged, scores, stride);

        for (tile, visible) in visible.chunks(TILE_ROWS).enumerate() {
            let (keys, weights) = (most(visible), &mut scores[tile * TILE_ROWS * stride..]);
            let mut totals = [0.0; TILE_ROWS];
            for (row, &count) in visible.iter().enumerate() {
                totals[row] =
                    self.weigh(&mut weights[row * stride..][..keys.next_multiple_of(WIDTH)], count);
            }
            self.mix(weights, stride, [visible.len(), keys], v, staged, results);
            for (row, &count) in visible.iter().enumerate() {
                let result = &mut results[row * s.value_size..][..s.value_size];
                // A key hidden from this row had weight 0, which changes nothing unless its value is
                // infinite or NaN. Then the row is done again, alone.
                if count < keys && result.iter().fold(false, |any, x| any | x.is_nan()) {
                    self.mix(&weights[row * stride..], stride, [1, count], v, staged, result);
                }
                let start = global_row(tile * TILE_ROWS + row) * s.value_size;
                // SAFETY: each row of the output belongs to one task.
                let out = unsafe { task.output::<f32>(0, start..start + s.value_size) };
                let total = if count == 0 { 1.0 } else { totals[row] };
                self.simd.vectorize(
                    #[inline(always)]
                    || out.iter_mut().zip(result).for_each(|(out, x)| *out = *x / total),
                );
            }
        }
    }

    /// Each row's dot product with at least its visible keys.
    fn score(
        &self,
        queries: &[f32],
        [k, v]: [&[f32]; 2],
        visible: &[usize],
        staged: &mut [f32],
        scores: &mut [f32],
        stride: usize,
    ) {
        let (size, keys) = (self.shape.size, most(visible));
        for key in (0..keys).step_by(BAND) {
            let staged = Staged::new(self.simd, staged, size).strided::<F32>(
                &k[key * size..],
                [1, size],
                BAND.min(keys - key),
            );
            // After the last keys come the first values.
            let next = if key + BAND < keys { &k[(key + BAND) * size..keys * size] } else { v };
            let mut ahead: &[u8] = bytemuck::cast_slice(&next[..next.len().min(BAND * size)]);
            for (tile, visible) in visible.chunks(TILE_ROWS).enumerate() {
                let columns = most(visible).saturating_sub(key).next_multiple_of(WIDTH).min(BAND);
                let product = staged.product(
                    [visible.len(), columns],
                    &queries[tile * TILE_ROWS * size..],
                    size,
                );
                let product = Product { ahead: std::mem::take(&mut ahead), ..product };
                product.store(self.simd, &mut scores[tile * TILE_ROWS * stride + key..], stride);
            }
        }
    }

    /// In a row of whole panels, turns the first `visible` scores into weights and the rest into zeros. Gives the denominator.
    fn weigh(&self, row: &mut [f32], visible: usize) -> f32 {
        let (simd, scale) = (self.simd, self.shape.scale);
        simd.vectorize(
            #[inline(always)]
            move || {
                let max = from_rank(largest(&row[..visible], |score| rank(score * scale)));
                // Whole panels leave no tail to be done one at a time.
                for score in &mut row[..visible.div_ceil(WIDTH) * WIDTH] {
                    *score = CutExp::eval(&S::MACHINE, *score * scale - max);
                }
                row[visible..].fill(0.0);
                sum(simd, &row[..visible], |weight| weight)
            },
        )
    }

    /// `weights · v`. Rows of `v` already lie as panels do, except for a last, partial one.
    fn mix(
        &self,
        weights: &[f32],
        stride: usize,
        [rows, keys]: [usize; 2],
        v: &[f32],
        staged: &mut [f32],
        results: &mut [f32],
    ) {
        let width = self.shape.value_size;
        let whole = width / WIDTH * WIDTH;
        // A chunk of `v` at a time, so that it is still in cache for the next panel.
        for start in (0..keys.max(1)).step_by(DOT_CHUNK) {
            let (depth, v) = (DOT_CHUNK.min(keys - start), &v[start * width..]);
            let (a, a_stride, resume) = (&weights[start..], stride, start > 0);
            let product = Product::<F32> {
                rows,
                columns: whole,
                depth,
                a,
                a_stride,
                b: v,
                b_strides: [width, WIDTH],
                resume,
                ahead: if rows < TILE_ROWS { stream(v, depth * width) } else { &[] },
            };
            product.store(self.simd, results, width);
            if whole < width {
                let rest = v.get(whole..).unwrap_or_default();
                let staged = Staged::new(self.simd, staged, depth).strided::<F32>(
                    rest,
                    [width, 1],
                    width - whole,
                );
                let product =
                    Product { resume, ..staged.product([rows, width - whole], a, a_stride) };
                product.store(self.simd, &mut results[whole..], width);
            }
        }
    }
}

fn most(visible: &[usize]) -> usize {
    visible.iter().copied().max().unwrap_or(0)
}

/// Room for whole panels of scores. An odd number of them keeps rows out of each other's cache sets.
fn score_stride(keys: usize) -> usize {
    (keys.div_ceil(WIDTH) | 1) * WIDTH
}

register_kernel!(kernel!("attention", |s, call| Attention::work(s, AttentionShape::of(call)?)));
