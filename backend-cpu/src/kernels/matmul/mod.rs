//! The matmul kernels: the outer loops of the GEMM that [`crate::gemm`] describes.
//!
//! A task computes one block of C over the whole of `k`, in one of two ways:
//!
//! - **Streaming**, for a GEMV or a few rows against weights. Memory bandwidth is the limit, so each panel
//!   goes straight from memory to the registers, and idle threads prefetch the first panels before the launch.
//! - **Packing**, otherwise. The FMA units are the limit, so `KC × NR` of B is widened once into L2, and reused by
//!   every row of the block.
//!
//! The kernels differ only in how B is stored, which [`MatrixB`] hides. Those for floats also serve `matmul_chain`.

mod matrix_b;
mod transposed_b;

use std::marker::PhantomData;
use std::ops::Range;

use isobit_core::{DType, Error, Lowering, Result, Site, register_kernel};
use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::MatmulShape;

use self::matrix_b::{MatrixB, Position, PrepackedB, QuantisedB, StridedB, UnpackedB};
use self::transposed_b::TransposedB;
use super::epilogue::{Block, Epilogue};
use super::partition::{TASKS_PER_THREAD, balanced_range};
use super::{CpuKernel, block_format};
use crate::driver::CpuDriver;
use crate::gemm::{
    FloatPanels, Gemm, MR, NR, PanelBuffer, QuantisedPanels, transpose, with_stored_float,
};
use crate::simd::{Simd, with_simd};
use crate::{Task, Work};

/// The most rows in a block of C. They amortise the cost of packing B.
const MC: usize = 96 * MR;
/// [`MC`] for a transposed A, whose block is packed into scratch memory too.
const MC_TRANSPOSED: usize = 32 * MR;
/// The fewest rows that are worth a block of their own, since every block packs B again.
const MC_MIN: usize = 8 * MR;
/// The same where B is wide enough for the threads to divide its panels instead.
const MC_MIN_WIDE: usize = 21 * MR;
const MIN_PANELS_PER_THREAD: usize = 4;
/// The most steps of `k` that are packed at a time. `KC × NR` of B stays in L2, and `MR × KC` of A in L1. A multiple
/// of [`DOT_CHUNK`], so that `k` is only cut where rule 3 (dot product) cuts it.
const KC: usize = 5 * DOT_CHUNK;
/// The fewest FMAs that make a task worth another thread.
const MIN_TASK_FMAS: usize = 16 << 10;
/// [`TASKS_PER_THREAD`] for a transposed A, which every task packs again.
const TASKS_PER_THREAD_TRANSPOSED: usize = 6;

fn is_a_transposed(shape: &MatmulShape) -> bool {
    shape.a_strides[1] != 1
}

/// How one matmul is cut into blocks. Tasks are numbered by batch, then by row block, then by column block.
struct Blocking {
    row_blocks: usize,
    column_blocks: usize,
    /// At most [`KC`], and chosen so that the slices of `k` are nearly equal.
    kc: usize,
}

impl Blocking {
    fn new(shape: &MatmulShape, threads: usize) -> Self {
        let &MatmulShape { batches, m, n, k, .. } = shape;
        let (mc, tasks_per_thread) = if is_a_transposed(shape) {
            (MC_TRANSPOSED, TASKS_PER_THREAD_TRANSPOSED)
        } else {
            (MC, TASKS_PER_THREAD)
        };

        // A thread starts on consecutive tasks. So with a row block for each thread, a thread finds in its own cache
        // the rows of A that it computed in the launches before.
        let has_panels_for_threads = n / NR >= MIN_PANELS_PER_THREAD * threads;
        let fewest_rows = if has_panels_for_threads { MC_MIN_WIDE } else { MC_MIN };
        let row_blocks_for_threads = threads.div_ceil(batches).min(m / fewest_rows);
        let row_blocks = m.div_ceil(mc).max(row_blocks_for_threads);

        let wanted = (threads * tasks_per_thread).div_ceil(batches * row_blocks);
        let worthwhile = m.div_ceil(row_blocks) * n * k / MIN_TASK_FMAS;
        let column_blocks = wanted.min(worthwhile).clamp(1, n.div_ceil(NR));

        let k_slices = k.div_ceil(KC).max(1);
        let kc = k.div_ceil(k_slices).next_multiple_of(DOT_CHUNK).max(DOT_CHUNK);
        Self { row_blocks, column_blocks, kc }
    }
}

/// One task's block of C, and the operands that it is computed from.
struct OutputBlock<'a, Bits> {
    rows: usize,
    columns: Range<usize>,
    /// The batch's A, from the block's first row on.
    a: &'a [f32],
    /// The batch's B.
    b: &'a [Bits],
    /// Column 0 of the block's first row of C.
    c: *mut f32,
    /// The first element of all the batches' C, and the block's first row among all their rows.
    output: *mut f32,
    first_row: usize,
}

impl<Bits> OutputBlock<'_, Bits> {
    /// Some of the block's columns, for an epilogue.
    fn part(&self, columns: Range<usize>) -> Block {
        let &Self { output, first_row, rows, .. } = self;
        Block { output, first_row, rows, first_column: columns.start, columns: columns.len() }
    }

    /// The columns of each of the block's panels.
    fn panels(&self) -> impl Iterator<Item = Range<usize>> {
        let end = self.columns.end;
        self.columns.clone().step_by(NR).map(move |start| start..end.min(start + NR))
    }
}

struct MatmulKernel<S, B> {
    simd: S,
    shape: MatmulShape,
    matrix_b: B,
    blocking: Blocking,
    epilogue: Option<Epilogue>,
}

impl<S: Simd, B: MatrixB> MatmulKernel<S, B> {
    fn work(
        simd: S,
        shape: MatmulShape,
        matrix_b: B,
        epilogue: Option<Epilogue>,
        threads: usize,
    ) -> Work {
        let blocking = Blocking::new(&shape, threads);
        let tasks = shape.batches * blocking.row_blocks * blocking.column_blocks;
        let kernel = Self { simd, shape, matrix_b, blocking, epilogue };
        let is_streaming = kernel.is_streaming();
        let packed_bytes = (kernel.packed_b_len() + kernel.packed_a_len()) * size_of::<f32>();
        let epilogue_bytes = kernel.epilogue_bytes();

        let work = Work::new(tasks, move |task| kernel.run(task));
        if is_streaming {
            work.with_streamed_input(1).with_scratch(epilogue_bytes)
        } else {
            work.with_scratch(packed_bytes + epilogue_bytes)
        }
    }

    fn is_streaming(&self) -> bool {
        self.shape.m <= B::MAX_STREAMING_ROWS && !is_a_transposed(&self.shape)
    }

    fn epilogue_bytes(&self) -> usize {
        self.epilogue.as_ref().map_or(0, Epilogue::scratch_bytes)
    }

    fn packed_b_len(&self) -> usize {
        self.blocking.kc * NR
    }

    fn packed_a_len(&self) -> usize {
        if is_a_transposed(&self.shape) { MC_TRANSPOSED * self.blocking.kc } else { 0 }
    }

    fn run(&self, task: &mut Task<'_>) {
        let shape = &self.shape;
        let Blocking { row_blocks, column_blocks, .. } = self.blocking;
        let column_block = task.index() % column_blocks;
        let row_block = task.index() / column_blocks % row_blocks;
        let batch = task.index() / column_blocks / row_blocks;

        let rows = balanced_range(shape.m, MR, row_blocks, row_block);
        let (a_start, b_start) = shape.offsets(batch);
        let output = task.output_ptr::<f32>(0, shape.batches * shape.m * shape.n);
        let block = OutputBlock {
            rows: rows.len(),
            columns: balanced_range(shape.n, NR, column_blocks, column_block),
            // A is empty if `k` is 0.
            a: task.input(0).get(a_start + rows.start * shape.a_strides[0]..).unwrap_or_default(),
            b: &task.input(1)[b_start..],
            c: output.wrapping_add((batch * shape.m + rows.start) * shape.n),
            output,
            first_row: batch * shape.m + rows.start,
        };

        // SAFETY: the block lies inside the output, and the blocks of different tasks are disjoint.
        unsafe {
            if self.is_streaming() {
                self.run_streaming(&block, task);
            } else {
                self.run_packing(&block, task);
            }
        }
    }

    /// # Safety
    /// The block's elements of C are valid, and nothing else uses them during the call.
    unsafe fn run_streaming(&self, block: &OutputBlock<'_, B::Bits>, task: &mut Task<'_>) {
        for panel in block.panels() {
            // SAFETY: the panel's columns are inside the block, which has all the rows since they are so few.
            unsafe {
                let c = block.c.add(panel.start);
                self.matrix_b.stream_panel(self.simd, &self.shape, block.a, block.b, panel, c);
            }
        }
        if let Some(epilogue) = &self.epilogue {
            let scratch = task.scratch(epilogue.scratch_bytes());
            // SAFETY: the caller's duty.
            unsafe { epilogue.apply(self.simd, task, scratch, block.part(block.columns.clone())) };
        }
    }

    /// # Safety
    /// The block's elements of C are valid, and nothing else uses them during the call.
    unsafe fn run_packing(&self, block: &OutputBlock<'_, B::Bits>, task: &mut Task<'_>) {
        let simd = self.simd;
        let shape = &self.shape;
        let packed_b = task.scratch::<f32>(self.packed_b_len());
        let packed_a = task.scratch::<f32>(self.packed_a_len());
        let scratch = task.scratch(self.epilogue_bytes());

        // If `k` is 0, one empty slice still writes zeros to C.
        for k_start in (0..shape.k.max(1)).step_by(self.blocking.kc) {
            let kc = self.blocking.kc.min(shape.k - k_start);
            let (a, a_row_stride) = if is_a_transposed(shape) {
                let src = &block.a[k_start * shape.a_strides[1]..];
                transpose(simd, src, shape.a_strides[1], [kc, block.rows], packed_a, kc);
                (&*packed_a, kc)
            } else {
                (&block.a[k_start..], shape.a_strides[0])
            };

            for panel in block.panels() {
                let position = Position { row: k_start, column: panel.start };
                let buffer = PanelBuffer::new(simd, packed_b, kc);
                let buffer = self.matrix_b.pack(simd, shape, block.b, position, buffer);

                let next = if panel.end < block.columns.end {
                    Position { row: k_start, column: panel.end }
                } else if k_start + kc < shape.k {
                    Position { row: k_start + kc, column: block.columns.start }
                } else {
                    // The next task starts here, and will most likely run on this thread too.
                    Position { row: 0, column: panel.end }
                };
                let prefetch = if next.column < shape.n {
                    self.matrix_b.bytes_to_prefetch(shape, block.b, next, self.blocking.kc)
                } else {
                    &[]
                };

                let gemm = Gemm {
                    accumulate: k_start > 0,
                    prefetch,
                    ..buffer.gemm(block.rows, panel.len(), a, a_row_stride)
                };
                // SAFETY: the panel's columns are inside the block.
                unsafe {
                    match self.epilogue.as_ref().filter(|_| k_start + kc == shape.k) {
                        Some(epilogue) => {
                            epilogue.run_after(simd, task, scratch, &gemm, block.part(panel))
                        }
                        None => gemm.run_raw(simd, block.c.add(panel.start), shape.n),
                    }
                }
            }
        }
    }
}

fn lower(site: &Site<'_>, matrix_b: impl MatrixB) -> Result<Lowering> {
    let cpu = site.driver::<CpuDriver>()?;
    let shape = MatmulShape::of(site.call())?;
    let epilogue = Epilogue::of(cpu.isa, site.call(), shape.n)?;
    let work = with_simd!(cpu.isa, |simd| MatmulKernel::work(
        simd,
        shape,
        matrix_b,
        epilogue,
        cpu.threads
    ));
    work.lower(site)
}

fn lower_strided(site: &Site<'_>) -> Result<Lowering> {
    let b = &site.call().inputs()[1];
    let dtype = b.dtype();
    if dtype == DType::F32 && b.rank() == 2 && !b.is_empty() && site.call().attr("transpose_b")? {
        return lower(site, UnpackedB);
    }
    with_stored_float!(dtype, |F| lower(site, StridedB::<F>(PhantomData))?)
}

fn lower_prepacked(site: &Site<'_>) -> Result<Lowering> {
    let b = &site.call().inputs()[1];
    if !site.is_constant(1) || b.rank() != 2 {
        return Err(Error::unsupported("`b` is not a constant matrix"));
    }
    let lowering = with_stored_float!(b.dtype(), |F| lower(site, PrepackedB::<F>(PhantomData))?)?;
    Ok(lowering.with_layout(1, FloatPanels { transposed: site.call().attr("transpose_b")? }))
}

fn lower_quantised(site: &Site<'_>) -> Result<Lowering> {
    let format = block_format(site.call().inputs()[1].dtype())?;
    Ok(lower(site, QuantisedB(format))?.with_layout(1, QuantisedPanels(format)))
}

/// The layouts are those that the forward pass asks for, so both passes share one copy of the weight.
fn lower_transposed(site: &Site<'_>) -> Result<Lowering> {
    if !site.is_constant(1) {
        return Err(Error::unsupported("`b` is not a constant"));
    }
    let shape = MatmulShape::of(site.call())?;
    let lowering = with_stored_float!(site.call().inputs()[1].dtype(), |F| {
        lower(site, TransposedB::new(PrepackedB::<F>(PhantomData), &shape))?
    })?;
    let transposed = !site.call().attr::<bool>("transpose_b")?;
    Ok(lowering.with_layout(1, FloatPanels { transposed }))
}

fn lower_transposed_quantised(site: &Site<'_>) -> Result<Lowering> {
    let format = block_format(site.call().inputs()[1].dtype())?;
    let matrix_b = TransposedB::new(QuantisedB(format), &MatmulShape::of(site.call())?);
    Ok(lower(site, matrix_b)?.with_layout(1, QuantisedPanels(format)))
}

register_kernel! {
    CpuKernel::new("linear_transpose", lower_transposed),
    CpuKernel::quantised("linear_transpose-blocks", "linear_transpose", lower_transposed_quantised),
    CpuKernel::new("matmul", lower_strided),
    CpuKernel::prepacked("matmul-packed", "matmul", lower_prepacked),
    CpuKernel::quantised("matmul-blocks", "matmul", lower_quantised),
    CpuKernel::new("matmul_chain", lower_strided),
    CpuKernel::prepacked("matmul_chain-packed", "matmul_chain", lower_prepacked),
}
