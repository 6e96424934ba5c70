//! The kernel of every elementwise op, and of `chain`, which is several of them fused.
//!
//! Fusion here is strip mining, with no code generation. Each op's precompiled [`ElementLoop`] runs over [`STRIP_LEN`]
//! elements in turn, so intermediate values stay in L1. An input that broadcasts is first expanded into a strip of its
//! own, so the loops only ever see slices of equal length.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::LazyLock;

use isobit_core::{Call, Error, Kernel, Lowering, Result, Site, TensorType, register_kernel};
use isobit_ops::chain::{self, MAX_INPUTS, MAX_LINKS};
use isobit_ops::elementwise_ops;
use isobit_ops::shape::IndexMap;

use super::CpuKernel;
use super::elementwise::{ElementLoop, element_loop};
use super::movement::copy_strided;
use super::partition::parallel_for;
use crate::Task;
use crate::driver::CpuDriver;
use crate::simd::{Isa, with_simd};

/// The elements in a strip.
const STRIP_LEN: usize = 512;
/// The scratch memory for one strip of the widest element type.
const STRIP_BYTES: usize = STRIP_LEN * size_of::<f32>();
/// A chain's values are numbered: first its inputs, and then each op's result.
pub(super) const MAX_VALUES: usize = MAX_INPUTS + MAX_LINKS;
/// Caps the cost of an element, which keeps the tasks of a long chain from getting small.
const MAX_COST: usize = 4;

struct ChainInput {
    element_size: usize,
    /// Maps an index of the output to an index of this input, if their sizes differ.
    broadcast: Option<IndexMap>,
    is_scalar: bool,
}

impl ChainInput {
    fn new(input: &TensorType, output: &TensorType) -> Self {
        let broadcasts = input.len() != output.len();
        Self {
            element_size: input.dtype().size(),
            broadcast: broadcasts.then(|| IndexMap::broadcast(input.shape(), output.shape())),
            is_scalar: input.len() == 1,
        }
    }
}

pub(super) struct FusedOp {
    element_loop: ElementLoop,
    /// The numbers of the values that the op reads.
    operands: Vec<usize>,
    result_element_size: usize,
}

impl FusedOp {
    fn new(isa: Isa, call: &Call, operands: Vec<usize>) -> Result<Self> {
        Ok(Self {
            element_loop: with_simd!(isa, |simd| element_loop(simd, call))?,
            operands,
            result_element_size: call.outputs()[0].dtype().size(),
        })
    }
}

/// The ops of a `chain` in order, or a single op as a chain of one.
pub(super) fn fused_ops(isa: Isa, call: &Call) -> Result<Vec<FusedOp>> {
    let inputs = call.inputs().len();
    if call.op().name() != "chain" {
        return Ok(vec![FusedOp::new(isa, call, (0..inputs).collect())?]);
    }

    let graph = chain::graph(call)?;
    let results = graph.nodes().iter().map(|node| node.outputs()[0]);
    let numbers: HashMap<_, _> = graph.values().take(inputs).chain(results).zip(0..).collect();

    // The builder's rewrites can add constants, add casts or remove ops. Such a chain is left to its decomposition.
    let has_constants = numbers.len() != graph.values().len();
    let is_supported = !has_constants
        && (inputs + 1..=MAX_VALUES).contains(&numbers.len())
        && numbers[&graph.outputs()[0].1] == numbers.len() - 1;
    if !is_supported {
        return Err(Error::unsupported("its links need constants or casts, or do nothing"));
    }

    let mut ops = Vec::new();
    for node in graph.nodes() {
        let operands = node.inputs().iter().map(|input| numbers[input]).collect();
        ops.push(FusedOp::new(isa, node.call(), operands)?);
    }
    Ok(ops)
}

struct ChainKernel {
    inputs: Vec<ChainInput>,
    ops: Vec<FusedOp>,
    output_element_size: usize,
    /// False for one op with no broadcasting, which runs over a task's whole range with no scratch memory.
    uses_strips: bool,
}

impl ChainKernel {
    fn new(isa: Isa, call: &Call) -> Result<Self> {
        let output = &call.outputs()[0];
        let ops = fused_ops(isa, call)?;
        let inputs: Vec<_> = call.inputs().iter().map(|ty| ChainInput::new(ty, output)).collect();
        let uses_strips = ops.len() > 1 || inputs.iter().any(|input| input.broadcast.is_some());
        Ok(Self { inputs, ops, output_element_size: output.dtype().size(), uses_strips })
    }

    fn scratch_bytes(&self) -> usize {
        if self.uses_strips { STRIP_BYTES * (self.inputs.len() + self.ops.len()) } else { 0 }
    }

    /// Computes the output's elements in `range` into `out`.
    fn run(&self, task: &mut Task<'_>, range: Range<usize>, out: &mut [u8]) {
        let scratch = task.scratch::<u8>(self.scratch_bytes());
        let task_start = range.start;
        let strip_len = if self.uses_strips { STRIP_LEN } else { range.len() };
        let out_strips = out.chunks_mut(strip_len * self.output_element_size);

        for (start, out) in range.step_by(strip_len).zip(out_strips) {
            let len = out.len() / self.output_element_size;
            // Buffers are taken in the same order for every strip, so each value keeps its buffer.
            let mut free = &mut *scratch;
            let mut next_buffer = |element_size: usize| {
                let (buffer, rest) = std::mem::take(&mut free).split_at_mut(STRIP_BYTES);
                free = rest;
                &mut buffer[..len * element_size]
            };

            let mut values: [&[u8]; MAX_VALUES] = [&[]; MAX_VALUES];
            for (i, input) in self.inputs.iter().enumerate() {
                let size = input.element_size;
                values[i] = match &input.broadcast {
                    None => &task.input(i)[start * size..][..len * size],
                    Some(map) => {
                        let expanded = next_buffer(size);
                        // A scalar's buffer is still filled from the task's first strip.
                        if start == task_start || !input.is_scalar {
                            copy_strided(map, size, task.input(i), start, expanded);
                        }
                        expanded
                    }
                };
            }

            run_ops(&self.ops, &mut values, self.inputs.len(), next_buffer, out);
        }
    }
}

/// Runs a chain over one strip. `values` starts with its `inputs`, and `next_buffer` gives room for a strip of elements
/// of a size.
#[inline(always)]
pub(super) fn run_ops<'a>(
    ops: &[FusedOp],
    values: &mut [&'a [u8]; MAX_VALUES],
    inputs: usize,
    mut next_buffer: impl FnMut(usize) -> &'a mut [u8],
    out: &mut [u8],
) {
    for (i, op) in ops.iter().enumerate() {
        let operands = [0, 1, 2].map(|slot| match op.operands.get(slot) {
            Some(&number) => values[number],
            None => &[],
        });
        if i + 1 == ops.len() {
            (op.element_loop.run)(operands, out);
        } else {
            let result = next_buffer(op.result_element_size);
            (op.element_loop.run)(operands, result);
            values[inputs + i] = result;
        }
    }
}

fn lower(site: &Site<'_>) -> Result<Lowering> {
    let kernel = ChainKernel::new(site.driver::<CpuDriver>()?.isa, site.call())?;
    let elements = site.call().outputs()[0].len();
    let cost = kernel.ops.iter().map(|op| op.element_loop.cost).sum::<usize>().min(MAX_COST);
    let scratch_bytes = kernel.scratch_bytes();
    let work = parallel_for(elements, cost, kernel.output_element_size, move |task, range, out| {
        kernel.run(task, range, out);
    });
    work.with_scratch(scratch_bytes).lower(site)
}

register_kernel!(CpuKernel::new("chain", lower));

/// A kernel for each built-in elementwise op. The ops are only known at run time, so these cannot be registered as
/// constants.
pub(crate) fn elementwise_kernels() -> Vec<&'static dyn Kernel> {
    static KERNELS: LazyLock<Vec<CpuKernel>> = LazyLock::new(|| {
        elementwise_ops().iter().map(|&op| CpuKernel::new(op.name(), lower)).collect()
    });
    KERNELS.iter().map(|kernel| kernel as &dyn Kernel).collect()
}
