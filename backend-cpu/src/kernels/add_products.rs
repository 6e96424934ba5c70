//! A linear layer's gradient: `total + a[0]ᵀ·b[0] + a[1]ᵀ·b[1] + …`.
//!
//! A task has a block of the total, which stays in the second-level cache while every sequence adds to it. Each
//! product is finished by rule 3 before it is added.

use isobit_core::{Call, register_kernel};
use isobit_ops::DOT_CHUNK;

use super::matmul::part;
use crate::gemm::{BAND, F32, Product, Staged, TILE_ROWS, transpose};
use crate::simd::Simd;
use crate::{Task, Work};

const BLOCK_ROWS: usize = 32 * TILE_ROWS;
const BLOCK_COLUMNS: usize = 5 * BAND;

struct AddProducts<S> {
    simd: S,
    /// The sequences, and the sizes of `[m, k] × [k, n]`.
    sizes: [usize; 4],
}

impl<S: Simd> AddProducts<S> {
    /// The floats for a chunk of `a`, a chunk of `b`, and one product.
    const SCRATCH: [usize; 3] =
        [BLOCK_ROWS * DOT_CHUNK, DOT_CHUNK * BAND, BLOCK_ROWS * BLOCK_COLUMNS];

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
        let columns = part(n, BAND, across, task.index() % across);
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
                for column in (0..width).step_by(BAND) {
                    let (from, count) =
                        (&b[first * n + columns.start + column..], BAND.min(width - column));
                    let staged =
                        Staged::new(simd, staged_b, depth).strided::<F32>(from, [n, 1], count);
                    let tiles = Product {
                        resume: start > 0,
                        ..staged.product([rows.len(), count], staged_a, depth)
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
