//! Convolution as an implicit GEMM. For one image and one group, A is the weight, `filters × (channels · taps)`, and is
//! read in place. B has a column for each output position. It never exists whole: each panel is packed from the image.

use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::ConvShape;

use super::im2col::Windows;
use super::{Axes, product, three_axes};
use crate::gemm::{Gemm, MR, NR, PanelBuffer};
use crate::kernels::epilogue::{Block, Epilogue};
use crate::kernels::partition::balanced_range;
use crate::simd::{LANES, Simd};
use crate::{Task, Work};

/// The most steps of the inner axis that are packed at a time. A multiple of [`DOT_CHUNK`].
const KC: usize = 5 * DOT_CHUNK;
/// The fewest filters that are worth a block of their own, since every block packs B again.
const MIN_BLOCK_ROWS: usize = 8 * MR;
/// The tasks to aim for on each thread.
const TASKS_PER_THREAD: usize = 2;
/// The fewest FMAs that are worth a task.
const MIN_TASK_FMAS: usize = 256 << 10;

/// Tasks are numbered by image and group, then by row block, then by column block.
struct ConvKernel<S> {
    simd: S,
    axes: Axes,
    matrices: usize,
    groups: usize,
    channels: usize,
    m: usize,
    k: usize,
    n: usize,
    kc: usize,
    row_blocks: usize,
    column_blocks: usize,
    epilogue: Option<Epilogue>,
}

pub(super) fn work<S: Simd>(
    simd: S,
    shape: &ConvShape,
    epilogue: Option<Epilogue>,
    threads: usize,
) -> Work {
    let axes = three_axes(&shape.axes);
    let matrices = shape.images * shape.groups;
    let m = shape.filters;
    let k = shape.channels * shape.taps();
    let n = product(&axes, |axis| axis.output);

    let column_blocks =
        n.div_ceil(NR).min(m.saturating_mul(k).saturating_mul(n) / MIN_TASK_FMAS).max(1);
    let wanted_tasks = if threads == 1 { 1 } else { threads * TASKS_PER_THREAD };
    let row_blocks = wanted_tasks.div_ceil(matrices * column_blocks).min(m / MIN_BLOCK_ROWS).max(1);
    let kc = k.div_ceil(k.div_ceil(KC).max(1)).next_multiple_of(DOT_CHUNK).max(DOT_CHUNK);

    let scratch = kc * NR * size_of::<f32>() + epilogue.as_ref().map_or(0, Epilogue::scratch_bytes);
    let &ConvShape { groups, channels, .. } = shape;
    let kernel = ConvKernel {
        simd,
        axes,
        matrices,
        groups,
        channels,
        m,
        k,
        n,
        kc,
        row_blocks,
        column_blocks,
        epilogue,
    };
    Work::new(matrices * row_blocks * column_blocks, move |task| kernel.run(task))
        .with_scratch(scratch)
}

impl<S: Simd> ConvKernel<S> {
    fn run(&self, task: &mut Task<'_>) {
        let &Self { simd, m, k, n, .. } = self;
        let columns =
            balanced_range(n, LANES, self.column_blocks, task.index() % self.column_blocks);
        let rows = balanced_range(
            m,
            MR,
            self.row_blocks,
            task.index() / self.column_blocks % self.row_blocks,
        );
        let matrix = task.index() / self.column_blocks / self.row_blocks;

        let image_len = self.channels * product(&self.axes, |axis| axis.input);
        let image = &task.input::<f32>(0)[matrix * image_len..][..image_len];
        let weight = &task.input::<f32>(1)[(matrix % self.groups * m + rows.start) * k..];
        let output = task.output_ptr::<f32>(0, self.matrices * m * n);
        let first_row = matrix * m + rows.start;
        let packed = task.scratch::<f32>(self.kc * NR);
        let scratch = task.scratch(self.epilogue.as_ref().map_or(0, Epilogue::scratch_bytes));

        for first_column in columns.clone().step_by(NR) {
            let width = NR.min(columns.end - first_column);
            let windows = Windows::new(&self.axes, first_column, width);
            // If `k` is 0, one empty slice still writes zeros.
            for k_start in (0..k.max(1)).step_by(self.kc) {
                let kc = self.kc.min(k - k_start);
                let buffer = windows.pack(simd, image, k_start, PanelBuffer::new(simd, packed, kc));
                let gemm = Gemm {
                    accumulate: k_start > 0,
                    ..buffer.gemm(rows.len(), width, &weight[k_start..], k)
                };
                let block =
                    Block { output, first_row, rows: rows.len(), first_column, columns: width };
                // SAFETY: the block lies inside the output, and the blocks of different tasks are disjoint.
                unsafe {
                    match self.epilogue.as_ref().filter(|_| k_start + kc == k) {
                        Some(epilogue) => epilogue.run_after(simd, task, scratch, &gemm, block),
                        None => gemm.run_raw(simd, output.add(first_row * n + first_column), n),
                    }
                }
            }
        }
    }
}
