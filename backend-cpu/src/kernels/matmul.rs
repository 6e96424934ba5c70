//! Matmul. Tasks are blocks of the output, and the inner axis is only ever cut between rule 3's
//! chunks, in order, within one task.

use std::ops::Range;

use isobit_core::{Error, Lowering, Result, Site, register_kernel};
use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::MatmulShape;

use super::CpuKernel;
use crate::driver::Cpu;
use crate::gemm::{
    F32, Panels, Product, Storage, TILE_ROWS, stage_packed, stage_strided, transpose, with_storage,
};
use crate::simd::{Simd, WIDTH, with_simd};
use crate::{Task, Work};

/// Rows in a task, at most. With [`STAGED`], this keeps its part of `a` in the second-level cache.
pub(super) const BLOCK_ROWS: usize = 32 * TILE_ROWS;
/// Floats of `b` that are staged at a time, for the first-level cache.
const STAGED: usize = 2 * DOT_CHUNK * WIDTH;
/// Up to this many rows, memory sets the pace, and packed weights go straight to the registers.
pub(super) const THIN_ROWS: usize = 2 * TILE_ROWS;
/// Multiply-adds below which a task is not worth another thread.
const TASK_WORK: usize = 16 << 10;

struct Matmul<S> {
    simd: S,
    shape: MatmulShape,
    packed: bool,
    /// How many parts `m` and `n` are cut into.
    parts: [usize; 2],
}

/// Part `index` of `parts` nearly equal ones, cut at multiples of `unit`.
pub(super) fn part(size: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| (size.div_ceil(unit) * index / parts * unit).min(size);
    edge(index)..edge(index + 1)
}

/// How many parts `m` and `n` are cut into, when columns go in groups.
pub(super) fn parts(shape: &MatmulShape, group: usize, threads: usize) -> [usize; 2] {
    let row_parts = shape.m.div_ceil(BLOCK_ROWS);
    // Spare tasks even out threads of unequal speed, but each restarts the stream of weights.
    let wanted = threads * if shape.m <= THIN_ROWS { 1 } else { 6 };
    let worthwhile = shape.m.min(BLOCK_ROWS) * shape.n * shape.k / TASK_WORK;
    [
        row_parts,
        wanted
            .div_ceil(shape.batches * row_parts)
            .min(worthwhile)
            .clamp(1, shape.n.div_ceil(group)),
    ]
}

impl<S: Simd> Matmul<S> {
    /// The columns that a full tile covers.
    const GROUP: usize = S::PANELS[TILE_ROWS - 1] * WIDTH;
    /// The part of the inner axis that is staged at a time.
    const DEPTH: usize = (STAGED / Self::GROUP).next_multiple_of(DOT_CHUNK);

    fn work<W: Storage>(simd: S, shape: MatmulShape, packed: bool, threads: usize) -> Work {
        let [row_parts, column_parts] = parts(&shape, Self::GROUP, threads);
        let blocks = shape.batches * row_parts;
        let scratch =
            Self::DEPTH * (Self::GROUP + if shape.a_strides[1] == 1 { 0 } else { BLOCK_ROWS });
        let matmul = Self { simd, shape, packed, parts: [row_parts, column_parts] };
        Work::new(blocks * column_parts, move |task| matmul.run::<W>(task))
            .with_scratch(scratch * size_of::<f32>())
    }

    fn run<W: Storage>(&self, task: &mut Task<'_>) {
        let (s, [row_parts, column_parts]) = (&self.shape, self.parts);
        let (block, batch) = (task.index() / column_parts, task.index() / column_parts / row_parts);
        let rows = part(s.m, TILE_ROWS, row_parts, block % row_parts);
        let columns = part(s.n, Self::GROUP, column_parts, task.index() % column_parts);
        let output = task
            .output_ptr::<f32>(0, s.batches * s.m * s.n)
            .wrapping_add((batch * s.m + rows.start) * s.n);
        let (a_start, b_start) = s.offsets(batch);
        let a =
            task.input::<f32>(0).get(a_start + rows.start * s.a_strides[0]..).unwrap_or_default();
        let b = &task.input::<W::Bits>(1)[b_start..];

        if s.k == 0 || self.packed && s.m <= THIN_ROWS && s.a_strides[1] == 1 {
            // More than one tile of rows would fetch each panel twice if they did not take turns on it.
            let step = if s.m <= TILE_ROWS { columns.len() } else { Self::GROUP };
            for column in columns.clone().step_by(step) {
                let product = Product::<W> {
                    rows: rows.len(),
                    columns: step.min(columns.end - column),
                    depth: s.k,
                    a,
                    a_stride: s.a_strides[0],
                    b: &b[column * s.k..],
                    b_strides: [WIDTH, WIDTH * s.k],
                    resume: false,
                };
                // SAFETY: these rows and columns of the output are this task's alone.
                unsafe { product.store_raw(self.simd, output.add(column), s.n) };
            }
            return;
        }

        let staged_b = task.scratch::<f32>(Self::DEPTH * Self::GROUP);
        let staged_a =
            task.scratch::<f32>(if s.a_strides[1] == 1 { 0 } else { Self::DEPTH * BLOCK_ROWS });
        for start in (0..s.k).step_by(Self::DEPTH) {
            let depth = Self::DEPTH.min(s.k - start);
            let (a, a_stride) = if s.a_strides[1] == 1 {
                (&a[start..], s.a_strides[0])
            } else {
                transpose(
                    self.simd,
                    &a[start * s.a_strides[1]..],
                    s.a_strides[1],
                    [depth, rows.len()],
                    staged_a,
                    depth,
                );
                (&*staged_a, depth)
            };
            for column in columns.clone().step_by(Self::GROUP) {
                let end = columns.end.min(column + Self::GROUP);
                for (first, panel) in
                    (column..end).step_by(WIDTH).zip(staged_b.chunks_exact_mut(depth * WIDTH))
                {
                    if self.packed {
                        stage_packed::<S, W>(self.simd, &b[first * s.k + start * WIDTH..], panel);
                    } else {
                        let from = &b[start * s.b_strides[0] + first * s.b_strides[1]..];
                        stage_strided::<S, W>(
                            self.simd,
                            from,
                            s.b_strides,
                            WIDTH.min(end - first),
                            panel,
                        );
                    }
                }
                let product = Product::<F32> {
                    rows: rows.len(),
                    columns: end - column,
                    depth,
                    a,
                    a_stride,
                    b: staged_b,
                    b_strides: [WIDTH, WIDTH * depth],
                    resume: start > 0,
                };
                // SAFETY: these rows and columns of the output are this task's alone.
                unsafe { product.store_raw(self.simd, output.add(column), s.n) };
            }
        }
    }
}

fn lower(site: &Site<'_>, packed: bool) -> Result<Lowering> {
    let (cpu, shape) = (site.driver::<Cpu>()?, MatmulShape::of(site.call())?);
    let dtype = site.call().inputs()[1].dtype();
    with_simd!(cpu.isa, |simd| with_storage!(dtype, |W| Matmul::work::<W>(
        simd,
        shape,
        packed,
        cpu.threads
    )))
    .lower(site)
}

fn lower_packed(site: &Site<'_>) -> Result<Lowering> {
    if !site.is_constant(1) || site.call().inputs()[1].rank() != 2 {
        return Err(Error::unsupported("`b` is not a constant matrix"));
    }
    Ok(lower(site, true)?.with_layout(1, Panels { transposed: site.call().attr("transpose_b")? }))
}

register_kernel! {
    CpuKernel { name: "matmul", op: "matmul", priority: 0, lower: |site| lower(site, false) },
    CpuKernel { name: "matmul-packed", op: "matmul", priority: 1, lower: lower_packed },
}
