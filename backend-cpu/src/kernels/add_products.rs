//! A linear layer's gradient: `total + a[0]ᵀ·b[0] + a[1]ᵀ·b[1] + …`.
//!
//! A task has a block of the total, which stays in the second-level cache while every sequence adds to it. Each
//! product is finished by rule 3 before it is added.

use isobit_core::{Call, register_kernel};
use isobit_ops::DOT_CHUNK;

use super::matmul::part;
use crate::gemm::{F32, Product, TILE_ROWS, stage_strided, transpose};
use crate::simd::{Simd, WIDTH};
use crate::{Task, Work};

const BLOCK_ROWS: usize = 32 * TILE_ROWS;
const BLOCK_COLUMNS: usize = 18 * WIDTH;

struct AddProducts<S> {
    simd: S,
    /// The sequences, and the sizes of `[m, k] × [k, n]`.
    sizes: [usize; 4],
}

impl<S: Simd> AddProducts<S> {
    /// The columns that a full tile covers.
    const GROUP: usize = S::PANELS[TILE_ROWS - 1] * WIDTH;
    /// The floats for a chunk of `a`, a chunk of `b`, and one product.
    const SCRATCH: [usize; 3] = [
        BLOCK_ROWS * DOT_CHUNK,
        DOT_CHUNK * Self::GROUP,
        BLOCK_ROWS * BLOCK_COLUMNS.next_multiple_of(Self::GROUP),
    ];

    fn work(simd: S, call: &Call) -> Work {
        let (a, n) = (call.inputs()[1].shape(), call.outputs()[0].row_len());
        let kernel = Self { simd, sizes: [a[0], a[2], a[1], n] };
        Work::new(a[2].div_ceil(BLOCK_ROWS) * n.div_ceil(BLOCK_COLUMNS), move |task| {
            kernel.run(task)
        })
        .with_scratch(Self::SCRATCH.iter().sum::<usize>() * size_of::<f32>())
    }

    fn run(&self, task: &mut Task<'_>) {
        let (simd, [sequences, m, k, n]) = (self.simd, self.sizes);
        let across = n.div_ceil(BLOCK_COLUMNS);
        let rows = part(m, TILE_ROWS, m.div_ceil(BLOCK_ROWS), task.index() / across);
        let columns = part(n, Self::GROUP, across, task.index() % across);
        let [staged_a, staged_b, product] = Self::SCRATCH.map(|floats| task.scratch::<f32>(floats));
        let (a, b, width) = (task.input::<f32>(1), task.input::<f32>(2), columns.len());
        if k == 0 {
            product.fill(0.0);
        }
        for sequence in 0..sequences {
            for start in (0..k).step_by(DOT_CHUNK) {
                let (depth, first) = (DOT_CHUNK.min(k - start), sequence * k + start);
                transpose(
                    simd,
                    &a[first * m + rows.start..],
                    m,
                    [depth, rows.len()],
                    staged_a,
                    depth,
                );
                for column in (0..width).step_by(Self::GROUP) {
                    let end = width.min(column + Self::GROUP);
                    for (at, panel) in
                        (column..end).step_by(WIDTH).zip(staged_b.chunks_exact_mut(depth * WIDTH))
                    {
                        let from = &b[first * n + columns.start + at..];
                        stage_strided::<S, F32>(simd, from, [n, 1], WIDTH.min(end - at), panel);
                    }
                    let tiles = Product::<F32> {
                        rows: rows.len(),
                        columns: end - column,
                        depth,
                        a: staged_a,
                        a_stride: depth,
                        b: staged_b,
                        b_strides: [WIDTH, WIDTH * depth],
                        resume: start > 0,
                    };
                    tiles.store(simd, &mut product[column..], width);
                }
            }
            for (row, product) in rows.clone().zip(product.chunks_exact(width)) {
                // SAFETY: these rows and columns of the output are this task's alone.
                let total = unsafe {
                    task.output::<f32>(0, row * n + columns.start..row * n + columns.end)
                };
                simd.vectorize(
                    #[inline(always)]
                    || total.iter_mut().zip(product).for_each(|(total, x)| *total += x),
                );
            }
        }
    }
}

register_kernel!(kernel!("add_products", |s, call| AddProducts::work(s, call)));
