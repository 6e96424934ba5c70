//! The elementwise end of `matmul_chain` and `conv_chain`, which is applied to a block of the product in place.
//!
//! The usual ends, a bias and a residual and a ReLU, are one loop over each row. Any other program gathers a few rows
//! of each operand into a strip, and runs as a [`chain`](super::chain) does.

use isobit_core::{Call, DType, Result};
use isobit_ops::functions::{Function, Relu};
use isobit_ops::shape::IndexMap;
use isobit_ops::{chain, epilogue};

use super::chain::{FusedOp, MAX_VALUES, fused_ops, run_ops};
use super::movement::copy_strided;
use crate::Task;
use crate::gemm::{F32, Gemm, MR, NR};
use crate::simd::{CACHE_LINE, Isa, LANES, Simd, prefetch};

/// The launch's inputs that come before the epilogue's own.
const PRODUCT_INPUTS: usize = 2;
/// The rows of a panel that are multiplied and then finished together. They are one strip.
const GROUP_ROWS: usize = 2 * MR;
/// A bias and a residual.
const MAX_TERMS: usize = 2;
const STRIP_LEN: usize = GROUP_ROWS * NR;
const STRIP_BYTES: usize = STRIP_LEN * size_of::<f32>();

/// A block of an output that is viewed as a matrix.
#[derive(Clone, Copy)]
pub(super) struct Block {
    /// The output's first element.
    pub(super) output: *mut f32,
    pub(super) first_row: usize,
    pub(super) rows: usize,
    pub(super) first_column: usize,
    pub(super) columns: usize,
}

/// How an operand's elements lie along a row of the output.
#[derive(Clone, Copy, PartialEq)]
enum Along {
    Contiguous,
    Repeated,
    Irregular,
}

struct ChainInput {
    input: usize,
    element_size: usize,
    /// Maps an index of the output to an index of the operand.
    elements: IndexMap,
    /// Maps a row of the output to the index of its first element. It is unused for an irregular operand.
    rows: IndexMap,
    along: Along,
    /// Whether every row of the output meets the same elements.
    repeats_rows: bool,
}

impl ChainInput {
    fn new(call: &Call, input: usize, row_len: usize) -> Self {
        let ty = &call.inputs()[input];
        let elements = IndexMap::broadcast(ty.shape(), call.outputs()[0].shape());
        let (run_len, stride) = elements.run();
        let along = match stride {
            _ if !run_len.is_multiple_of(row_len) && row_len > 1 => Along::Irregular,
            0 => Along::Repeated,
            _ => Along::Contiguous,
        };
        let outer = elements.axes().split_last().map_or(&[][..], |(_, outer)| outer);
        let rows =
            IndexMap::new(outer.iter().copied().chain([(run_len / row_len, stride * row_len)]));
        let repeats_rows =
            along != Along::Irregular && rows.axes().iter().all(|&(_, stride)| stride == 0);
        Self { input, element_size: ty.dtype().size(), elements, rows, along, repeats_rows }
    }

    /// The operand's elements from a place in the output on.
    #[inline(always)]
    fn floats<'a>(&self, task: &Task<'a>, row: usize, column: usize) -> &'a [f32] {
        let column = if self.along == Along::Contiguous { column } else { 0 };
        &task.input(self.input)[self.rows.offset(row) + column..]
    }
}

enum Ending {
    /// Adds these operands in turn, and then perhaps applies a ReLU.
    Additions {
        operands: Vec<usize>,
        has_relu: bool,
    },
    Chain(Vec<FusedOp>),
}

pub(super) struct Epilogue {
    row_len: usize,
    operands: Vec<ChainInput>,
    program: Ending,
}

impl Epilogue {
    /// The epilogue of a call whose output is viewed as rows of `row_len`, if the call has one.
    pub(super) fn of(isa: Isa, call: &Call, row_len: usize) -> Result<Option<Self>> {
        if !call.attrs().has("program") {
            return Ok(None);
        }
        let chain = epilogue::chain_call(call)?;
        let inputs = PRODUCT_INPUTS..call.inputs().len();
        let operands: Vec<ChainInput> =
            inputs.map(|input| ChainInput::new(call, input, row_len)).collect();
        let ops = fused_ops(isa, &chain)?;
        let is_regular = operands.iter().all(|operand| operand.along != Along::Irregular)
            && chain.inputs().iter().all(|ty| ty.dtype() == DType::F32);
        let program = additions(&chain)?.filter(|_| is_regular).unwrap_or(Ending::Chain(ops));
        Ok(Some(Self { row_len, operands, program }))
    }

    /// The scratch memory that [`Self::apply`] needs.
    pub(super) fn scratch_bytes(&self) -> usize {
        match &self.program {
            Ending::Additions { .. } => 0,
            Ending::Chain(ops) => STRIP_BYTES * (1 + self.operands.len() + ops.len()),
        }
    }

    /// Runs the last slice of a block's GEMM a few rows at a time. Their operands are prefetched while they are
    /// multiplied, and they are finished while they are still in L1.
    ///
    /// # Safety
    /// As for [`Self::apply`]. The GEMM has the block's shape.
    pub(super) unsafe fn run_after<S: Simd>(
        &self,
        simd: S,
        task: &Task<'_>,
        scratch: &mut [u8],
        gemm: &Gemm<'_, F32>,
        block: Block,
    ) {
        let groups = (block.rows / GROUP_ROWS).max(1);
        let mut prefetches = gemm.prefetch.chunks(gemm.prefetch.len().div_ceil(groups).max(1));
        for group in 0..groups {
            let first = group * GROUP_ROWS;
            // The last group takes the odd rows too, so that no tile is very short.
            let rows = if group + 1 == groups { block.rows - first } else { GROUP_ROWS };
            let part = Block { first_row: block.first_row + first, rows, ..block };
            self.prefetch(task, part);
            let a = gemm.a.get(first * gemm.a_row_stride..).unwrap_or_default();
            let rows_of_gemm =
                Gemm { m: rows, a, prefetch: prefetches.next().unwrap_or_default(), ..*gemm };
            // SAFETY: the part lies inside the block.
            unsafe {
                rows_of_gemm.run_raw(
                    simd,
                    part.output.add(part.first_row * self.row_len + part.first_column),
                    self.row_len,
                );
                self.apply_to_rows(simd, task, scratch, part, group > 0);
            }
        }
    }

    /// Prefetches the block's operands, and the output's next rows.
    fn prefetch(&self, task: &Task<'_>, block: Block) {
        for row in block.first_row + block.rows..block.first_row + 2 * block.rows {
            let start = block.output.wrapping_add(row * self.row_len + block.first_column);
            prefetch_floats(start.cast(), NR);
        }
        self.prefetch_operands(task, block);
    }

    /// Prefetches the block's part of each operand that has other elements for every row, as a residual does.
    pub(super) fn prefetch_operands(&self, task: &Task<'_>, block: Block) {
        let is_matrix =
            |operand: &&ChainInput| operand.along == Along::Contiguous && !operand.repeats_rows;
        for operand in self.operands.iter().filter(is_matrix) {
            let elements = task.input::<u8>(operand.input).as_ptr();
            for row in block.first_row..block.first_row + block.rows {
                let start = (operand.rows.offset(row) + block.first_column) * operand.element_size;
                prefetch_floats(elements.wrapping_add(start), block.columns);
            }
        }
    }

    /// # Safety
    /// The block lies inside the output, and nothing else uses it during the call.
    pub(super) unsafe fn apply<S: Simd>(
        &self,
        simd: S,
        task: &Task<'_>,
        scratch: &mut [u8],
        block: Block,
    ) {
        for start in (0..block.columns).step_by(STRIP_LEN) {
            let columns = STRIP_LEN.min(block.columns - start);
            let part = Block { first_column: block.first_column + start, columns, ..block };
            // SAFETY: the part lies inside the block.
            unsafe { self.apply_to_rows(simd, task, scratch, part, false) };
        }
    }

    /// With `continues`, the last call with this scratch memory had the same columns, and filled a strip.
    ///
    /// # Safety
    /// As for [`Self::apply`]. The block is no wider than a strip.
    unsafe fn apply_to_rows<S: Simd>(
        &self,
        simd: S,
        task: &Task<'_>,
        scratch: &mut [u8],
        block: Block,
        continues: bool,
    ) {
        // SAFETY: the caller's duty.
        unsafe {
            match &self.program {
                Ending::Additions { operands, has_relu } => {
                    self.add(simd, task, operands, *has_relu, block)
                }
                Ending::Chain(ops) => self.run_chain(simd, task, ops, scratch, block, continues),
            }
        }
    }

    /// # Safety
    /// As for [`Self::apply`], and no other slice of this row is alive.
    #[inline(always)]
    unsafe fn row<'a>(&self, block: &Block, row: usize) -> &'a mut [f32] {
        // SAFETY: the caller's duty.
        unsafe {
            std::slice::from_raw_parts_mut(
                block.output.add(row * self.row_len + block.first_column),
                block.columns,
            )
        }
    }

    /// # Safety
    /// As for [`Self::apply`].
    unsafe fn add<S: Simd>(
        &self,
        simd: S,
        task: &Task<'_>,
        operands: &[usize],
        has_relu: bool,
        block: Block,
    ) {
        // Adding -0 changes nothing, so it stands for a term that the program lacks.
        let mut terms = [Term::Scalar(-0.0); MAX_TERMS];
        simd.vectorize(
            #[inline(always)]
            move || {
                for row in block.first_row..block.first_row + block.rows {
                    for (term, &operand) in terms.iter_mut().zip(operands) {
                        let operand = &self.operands[operand];
                        let floats = operand.floats(task, row, block.first_column);
                        *term = if operand.along == Along::Repeated {
                            Term::Scalar(floats[0])
                        } else {
                            Term::Row(floats)
                        };
                    }
                    // SAFETY: the caller's duty.
                    let (vectors, rest) = unsafe { self.row(&block, row) }.as_chunks_mut::<LANES>();
                    for (number, vector) in vectors.iter_mut().enumerate() {
                        add_terms::<S, LANES>(vector, &terms, number * LANES, has_relu);
                    }
                    for (column, element) in (vectors.len() * LANES..).zip(rest) {
                        add_terms::<S, 1>(std::array::from_mut(element), &terms, column, has_relu);
                    }
                }
            },
        );
    }

    /// # Safety
    /// As for [`Self::apply`]. The block is no wider than a strip.
    unsafe fn run_chain<S: Simd>(
        &self,
        simd: S,
        task: &Task<'_>,
        ops: &[FusedOp],
        scratch: &mut [u8],
        block: Block,
        continues: bool,
    ) {
        let rows_per_strip = (STRIP_LEN / block.columns).min(GROUP_ROWS);
        let end = block.first_row + block.rows;
        for first_row in (block.first_row..end).step_by(rows_per_strip) {
            let rows = first_row..end.min(first_row + rows_per_strip);
            let len = rows.len() * block.columns;
            let mut buffers = scratch.chunks_exact_mut(STRIP_BYTES);
            let mut next_buffer =
                |element_size: usize| &mut buffers.next().unwrap_or_default()[..len * element_size];

            let product = next_buffer(size_of::<f32>());
            for (row, copy) in
                rows.clone().zip(bytemuck::cast_slice_mut(product).chunks_exact_mut(block.columns))
            {
                // SAFETY: the caller's duty.
                copy.copy_from_slice(unsafe { self.row(&block, row) });
            }
            let mut values: [&[u8]; MAX_VALUES] = [&[]; MAX_VALUES];
            values[0] = product;
            for (value, operand) in values[1..].iter_mut().zip(&self.operands) {
                let strip = next_buffer(operand.element_size);
                // Each operand keeps its buffer, which may still hold the right elements.
                if first_row == block.first_row && !continues || !operand.repeats_rows {
                    self.gather(simd, task, operand, Block { first_row, ..block }, strip);
                }
                *value = strip;
            }

            let result = next_buffer(size_of::<f32>());
            run_ops(ops, &mut values, 1 + self.operands.len(), next_buffer, result);
            for (row, result) in rows.zip(bytemuck::cast_slice(result).chunks_exact(block.columns))
            {
                // SAFETY: the caller's duty.
                unsafe { self.row(&block, row) }.copy_from_slice(result);
            }
        }
    }

    /// Fills a strip with the operand's elements for the first rows of a block.
    fn gather<S: Simd>(
        &self,
        simd: S,
        task: &Task<'_>,
        operand: &ChainInput,
        block: Block,
        strip: &mut [u8],
    ) {
        let size = operand.element_size;
        if operand.along == Along::Irregular || size != size_of::<f32>() {
            for (row, part) in (block.first_row..).zip(strip.chunks_exact_mut(block.columns * size))
            {
                let first = row * self.row_len + block.first_column;
                copy_strided(&operand.elements, size, task.input(operand.input), first, part);
            }
            return;
        }
        simd.vectorize(
            #[inline(always)]
            || {
                let parts = bytemuck::cast_slice_mut(strip).chunks_exact_mut(block.columns);
                for (row, part) in (block.first_row..).zip(parts) {
                    let elements = operand.floats(task, row, block.first_column);
                    if operand.along == Along::Repeated {
                        part.fill(elements[0]);
                    } else {
                        part.copy_from_slice(&elements[..block.columns]);
                    }
                }
            },
        );
    }
}

/// Prefetches a run of floats, which need not start on a cache line.
#[inline(always)]
pub(super) fn prefetch_floats(start: *const u8, len: usize) {
    for line in 0..=len * size_of::<f32>() / CACHE_LINE {
        prefetch(start.wrapping_add(line * CACHE_LINE));
    }
}

/// What an operand adds to one row.
#[derive(Clone, Copy)]
enum Term<'a> {
    Scalar(f32),
    Row(&'a [f32]),
}

#[inline(always)]
fn add_terms<S: Simd, const N: usize>(
    out: &mut [f32; N],
    terms: &[Term<'_>; MAX_TERMS],
    column: usize,
    has_relu: bool,
) {
    let mut sums = *out;
    for &term in terms {
        let values = match term {
            Term::Scalar(value) => [value; N],
            Term::Row(row) => row[column..][..N].as_chunks().0[0],
        };
        for lane in 0..N {
            sums[lane] += values[lane];
        }
    }
    if has_relu {
        for sum in &mut sums {
            *sum = Relu::eval(&S::MACHINE, *sum);
        }
    }
    *out = sums;
}

/// The program of a chain that only adds its other inputs to the first, one after another, and may end in a ReLU.
fn additions(call: &Call) -> Result<Option<Ending>> {
    let graph = chain::graph(call)?;
    let inputs: Vec<_> = graph.values().take(call.inputs().len()).collect();
    let mut sum = inputs[0];
    let mut operands = Vec::new();
    let mut has_relu = false;
    for node in graph.nodes() {
        match (node.call().op().name(), node.inputs()) {
            ("add", &[a, b])
                if !has_relu && operands.len() < MAX_TERMS && (a == sum || b == sum) =>
            {
                let term = if a == sum { b } else { a };
                let Some(operand) = inputs[1..].iter().position(|&input| input == term) else {
                    return Ok(None);
                };
                operands.push(operand);
            }
            ("relu", &[x]) if x == sum => has_relu = true,
            _ => return Ok(None),
        }
        sum = node.outputs()[0];
    }
    Ok(Some(Ending::Additions { operands, has_relu }))
}
