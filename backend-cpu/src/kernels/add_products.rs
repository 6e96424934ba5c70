//! The gradient of a linear layer's weights over a batch: `total + a[0]ᵀ·b[0] + a[1]ᵀ·b[1] + …`, in place.
//!
//! A task owns one block of the total, which stays in L2 while every sequence is added to it. Each sequence's product
//! is finished by rule 3 (dot product) in scratch memory, and only then added. Accumulating its chunks straight into
//! the total would round differently.

use std::ops::Range;

use isobit_core::{Call, register_kernel};
use isobit_ops::DOT_CHUNK;

use super::partition::balanced_range;
use crate::gemm::{F32, Gemm, MR, NR, PanelBuffer, transpose};
use crate::simd::Simd;
use crate::{Task, Work};

/// The most rows in a block of the total.
const MC: usize = 32 * MR;
/// The most columns in a block of the total.
const NC: usize = 5 * NR;
/// The steps of `k` that are packed at a time.
const KC: usize = DOT_CHUNK;

const PACKED_A_LEN: usize = MC * KC;
const PACKED_B_LEN: usize = KC * NR;
const PRODUCT_LEN: usize = MC * NC;

/// `a` is `[sequences, k, m]`, `b` is `[sequences, k, n]`, and the total is `[m, n]`.
struct AddProductsKernel<S> {
    simd: S,
    sequences: usize,
    m: usize,
    n: usize,
    k: usize,
}

impl<S: Simd> AddProductsKernel<S> {
    fn work(simd: S, call: &Call) -> Work {
        let a_shape = call.inputs()[1].shape();
        let kernel = Self {
            simd,
            sequences: a_shape[0],
            m: a_shape[2],
            n: call.outputs()[0].row_len(),
            k: a_shape[1],
        };
        let tasks = kernel.m.div_ceil(MC) * kernel.n.div_ceil(NC);
        Work::new(tasks, move |task| kernel.run(task))
            .with_scratch((PACKED_A_LEN + PACKED_B_LEN + PRODUCT_LEN) * size_of::<f32>())
    }

    /// The rows and the columns of a task's block.
    fn block(&self, task: usize) -> (Range<usize>, Range<usize>) {
        let row_blocks = self.m.div_ceil(MC);
        let column_blocks = self.n.div_ceil(NC);
        let rows = balanced_range(self.m, MR, row_blocks, task / column_blocks);
        let columns = balanced_range(self.n, NR, column_blocks, task % column_blocks);
        (rows, columns)
    }

    fn run(&self, task: &mut Task<'_>) {
        let &Self { simd, sequences, m, n, k } = self;
        let (rows, columns) = self.block(task.index());
        let width = columns.len();
        let a = task.input::<f32>(1);
        let b = task.input::<f32>(2);
        let packed_a = task.scratch::<f32>(PACKED_A_LEN);
        let packed_b = task.scratch::<f32>(PACKED_B_LEN);
        let product = task.scratch::<f32>(PRODUCT_LEN);
        if k == 0 {
            product.fill(0.0);
        }

        for sequence in 0..sequences {
            for k_start in (0..k).step_by(KC) {
                let kc = KC.min(k - k_start);
                let token = sequence * k + k_start;
                transpose(simd, &a[token * m + rows.start..], m, [kc, rows.len()], packed_a, kc);
                for column in (0..width).step_by(NR) {
                    let src = &b[token * n + columns.start + column..];
                    let panel_columns = NR.min(width - column);
                    let panel = PanelBuffer::new(simd, packed_b, kc).pack_strided::<F32>(
                        src,
                        [n, 1],
                        panel_columns,
                    );
                    let gemm = Gemm {
                        accumulate: k_start > 0,
                        ..panel.gemm(rows.len(), panel_columns, packed_a, kc)
                    };
                    gemm.run(simd, &mut product[column..], width);
                }
            }

            for (row, product_row) in rows.clone().zip(product.chunks_exact(width)) {
                let start = row * n + columns.start;
                // SAFETY: the blocks of different tasks are disjoint.
                let total_row = unsafe { task.output::<f32>(0, start..start + width) };
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for (total, x) in total_row.iter_mut().zip(product_row) {
                            *total += x;
                        }
                    },
                );
            }
        }
    }
}

register_kernel!(kernel!("add_products", |simd, call| AddProductsKernel::work(simd, call)));
