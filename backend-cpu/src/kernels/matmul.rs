//! Matmul. Tasks are blocks of the output, and the inner axis is only ever cut between rule 3's
//! chunks, in order, within one task.

use std::marker::PhantomData;
use std::ops::Range;

use isobit_core::{DType, Error, Lowering, Result, Site, register_kernel};
use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::MatmulShape;

use super::CpuKernel;
use super::operand::{Blocks, Operand, Packed, Plain};
use crate::driver::Cpu;
use crate::gemm::{BAND, Bands, BlockBands, Product, Staged, TILE_ROWS, transpose, with_storage};
use crate::simd::{Simd, with_simd};
use crate::{Task, Work};

/// Rows in a task, at most. They share the cost of staging `b`.
const BLOCK_ROWS: usize = 96 * TILE_ROWS;
/// The same when `a` is transposed, and so is staged too.
const TURNED_ROWS: usize = 32 * TILE_ROWS;
/// The fewest rows that are worth staging `b` again for, so that a thread has rows of its own.
const OWN_ROWS: usize = 8 * TILE_ROWS;
/// The most of the inner axis that is staged at a time. A band of it stays in the second-level cache, and a tile's rows
/// of `a` in the first.
const DEPTH: usize = 5 * DOT_CHUNK;
/// Multiply-adds below which a task is not worth another thread.
const TASK_WORK: usize = 16 << 10;

struct Matmul<S, B> {
    simd: S,
    shape: MatmulShape,
    b: B,
    /// How many parts `m` and `n` are cut into.
    parts: [usize; 2],
    /// The part of the inner axis that is staged at a time.
    depth: usize,
}

/// Part `index` of `parts` nearly equal ones, cut at multiples of `unit`.
pub(super) fn part(size: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| (size.div_ceil(unit) * index / parts * unit).min(size);
    edge(index)..edge(index + 1)
}

fn is_turned(shape: &MatmulShape) -> bool {
    shape.a_strides[1] != 1
}

/// A thread's tasks are consecutive. So if rows are cut for each thread, it finds in its own cache what it computed
/// in the launches before.
fn parts(s: &MatmulShape, threads: usize) -> [usize; 2] {
    let (most_rows, spare) = if is_turned(s) { (TURNED_ROWS, 6) } else { (BLOCK_ROWS, 32) };
    let row_parts = s.m.div_ceil(most_rows).max(threads.div_ceil(s.batches).min(s.m / OWN_ROWS));
    // Spare tasks even out threads of unequal speed.
    let wanted = (threads * spare).div_ceil(s.batches * row_parts);
    let worthwhile = s.m.div_ceil(row_parts) * s.n * s.k / TASK_WORK;
    [row_parts, wanted.min(worthwhile).clamp(1, s.n.div_ceil(BAND))]
}

impl<S: Simd, B: Operand> Matmul<S, B> {
    fn work(simd: S, shape: MatmulShape, b: B, threads: usize) -> Work {
        let parts = parts(&shape, threads);
        let depth = shape
            .k
            .div_ceil(shape.k.div_ceil(DEPTH).max(1))
            .next_multiple_of(DOT_CHUNK)
            .max(DOT_CHUNK);
        let matmul = Self { simd, shape, b, parts, depth };
        let (tasks, scratch) = (matmul.shape.batches * parts[0] * parts[1], matmul.scratch());
        let streams = matmul.is_direct();
        let work = Work::new(tasks, move |task| matmul.run(task));
        work.with_scratch((scratch[0] + scratch[1]) * size_of::<f32>())
            .streaming(streams.then_some(1))
    }

    /// Whether there are so few rows that memory sets the pace, and weights go straight to the registers.
    fn is_direct(&self) -> bool {
        self.shape.m <= B::DIRECT_ROWS && !is_turned(&self.shape)
    }

    /// The floats for staging `b` and `a`.
    fn scratch(&self) -> [usize; 2] {
        let rows = if is_turned(&self.shape) { TURNED_ROWS } else { 0 };
        [BAND, rows].map(|width| if self.is_direct() { 0 } else { width * self.depth })
    }

    fn run(&self, task: &mut Task<'_>) {
        let (simd, s, [row_parts, column_parts]) = (self.simd, &self.shape, self.parts);
        let (block, batch) = (task.index() / column_parts, task.index() / column_parts / row_parts);
        let rows = part(s.m, TILE_ROWS, row_parts, block % row_parts);
        let columns = part(s.n, BAND, column_parts, task.index() % column_parts);
        let output = task
            .output_ptr::<f32>(0, s.batches * s.m * s.n)
            .wrapping_add((batch * s.m + rows.start) * s.n);
        let (a_start, b_start) = s.offsets(batch);
        let a =
            task.input::<f32>(0).get(a_start + rows.start * s.a_strides[0]..).unwrap_or_default();
        let b = &task.input::<B::Bits>(1)[b_start..];
        let bands = columns.clone().step_by(BAND).map(|first| first..columns.end.min(first + BAND));

        if self.is_direct() {
            // SAFETY: these rows and columns of the output are this task's alone.
            return bands.for_each(|band| unsafe {
                self.b.multiply(simd, s, a, b, band.clone(), output.add(band.start))
            });
        }
        let [staged_b, staged_a] = self.scratch().map(|floats| task.scratch::<f32>(floats));
        for start in (0..s.k.max(1)).step_by(self.depth) {
            let depth = self.depth.min(s.k - start);
            let (a, a_stride) = if is_turned(s) {
                let from = &a[start * s.a_strides[1]..];
                transpose(simd, from, s.a_strides[1], [depth, rows.len()], staged_a, depth);
                (&*staged_a, depth)
            } else {
                (&a[start..], s.a_strides[0])
            };
            for band in bands.clone() {
                let staged = self.b.stage(
                    simd,
                    s,
                    b,
                    [start, band.start],
                    Staged::new(simd, staged_b, depth),
                );
                // After this task's last piece comes the next task's first, which is most likely this thread's too.
                let next = if band.end < columns.end {
                    [start, band.end]
                } else if start + depth < s.k {
                    [start + depth, columns.start]
                } else {
                    [0, band.end]
                };
                let ahead = if next[1] < s.n { self.b.bytes(s, b, next, self.depth) } else { &[] };
                let product = Product {
                    resume: start > 0,
                    ahead,
                    ..staged.product([rows.len(), band.len()], a, a_stride)
                };
                // SAFETY: these rows and columns of the output are this task's alone.
                unsafe { product.store_raw(simd, output.add(band.start), s.n) };
            }
        }
    }
}

fn lower(site: &Site<'_>, b: impl Operand) -> Result<Lowering> {
    let (cpu, shape) = (site.driver::<Cpu>()?, MatmulShape::of(site.call())?);
    with_simd!(cpu.isa, |simd| Matmul::work(simd, shape, b, cpu.threads)).lower(site)
}

fn dtype(site: &Site<'_>) -> DType {
    site.call().inputs()[1].dtype()
}

fn lower_plain(site: &Site<'_>) -> Result<Lowering> {
    with_storage!(dtype(site), |W| lower(site, Plain::<W>(PhantomData)))
}

fn lower_packed(site: &Site<'_>) -> Result<Lowering> {
    if !site.is_constant(1) || site.call().inputs()[1].rank() != 2 {
        return Err(Error::unsupported("`b` is not a constant matrix"));
    }
    let lowering = with_storage!(dtype(site), |W| lower(site, Packed::<W>(PhantomData)))?;
    Ok(lowering.with_layout(1, Bands { transposed: site.call().attr("transpose_b")? }))
}

fn lower_blocks(site: &Site<'_>) -> Result<Lowering> {
    Ok(lower(site, Blocks(dtype(site)))?.with_layout(1, BlockBands))
}

register_kernel! {
    CpuKernel { name: "matmul", op: "matmul", priority: 0, lower: lower_plain },
    CpuKernel { name: "matmul-packed", op: "matmul", priority: 1, lower: lower_packed },
    CpuKernel { name: "matmul-blocks", op: "matmul", priority: 0, lower: lower_blocks },
}
