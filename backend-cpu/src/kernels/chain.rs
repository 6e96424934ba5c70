//! Elementwise launches: one op, or a chain whose values stay in the first-level cache.
//!
//! Each link is a [`Loop`] over a block of elements. An operand that broadcasts is spelled out in scratch
//! memory first, so loops only ever see slices of equal length.

use std::collections::HashMap;

use isobit_core::{Call, Error, Lowering, Result, Site, register_kernel};
use isobit_ops::chain::{self, MAX_INPUTS, MAX_LINKS};
use isobit_ops::shape::IndexMap;

use super::elementwise::{Loop, element_loop};
use super::movement::read_mapped;
use super::{CpuKernel, split};
use crate::driver::Cpu;
use crate::simd::{Isa, with_simd};

/// Elements at a time, when values pass through scratch memory.
const BLOCK: usize = 512;

struct Link {
    each: Loop,
    /// The numbers of its operands, among the inputs and then the links' results.
    operands: Vec<usize>,
    /// The bytes in an element of its result.
    size: usize,
}

impl Link {
    fn new(isa: Isa, call: &Call, operands: Vec<usize>) -> Result<Self> {
        let each = with_simd!(isa, |simd| element_loop(simd, call))?;
        Ok(Self { each, operands, size: call.outputs()[0].dtype().size() })
    }
}

fn links(isa: Isa, call: &Call) -> Result<Vec<Link>> {
    if call.op().name() != "chain" {
        return Ok(vec![Link::new(isa, call, (0..call.inputs().len()).collect())?]);
    }
    let (graph, inputs) = (chain::graph(call)?, call.inputs().len());
    let results = graph.nodes().iter().map(|node| node.outputs()[0]);
    let numbers: HashMap<_, _> = graph.values().take(inputs).chain(results).zip(0..).collect();
    let is_plain = numbers.len() == graph.values().len()
        && (inputs + 1..=MAX_INPUTS + MAX_LINKS).contains(&numbers.len())
        && numbers[&graph.outputs()[0].1] + 1 == numbers.len();
    if !is_plain {
        return Err(Error::unsupported("its links need constants or casts, or do nothing"));
    }
    let link = |node: &isobit_core::Node| {
        Link::new(isa, node.call(), node.inputs().iter().map(|input| numbers[input]).collect())
    };
    graph.nodes().iter().map(link).collect()
}

fn lower(site: &Site<'_>) -> Result<Lowering> {
    let (call, output) = (site.call(), &site.call().outputs()[0]);
    let links = links(site.driver::<Cpu>()?.isa, call)?;
    let operand = |ty: &isobit_core::TensorType| {
        let map =
            (ty.len() != output.len()).then(|| IndexMap::broadcast(ty.shape(), output.shape()));
        (ty.dtype().size(), map, ty.len() == 1)
    };
    let operands: Vec<_> = call.inputs().iter().map(operand).collect();
    let is_direct = links.len() == 1 && operands.iter().all(|(_, map, _)| map.is_none());
    let room = if is_direct { 0 } else { 4 * BLOCK };
    let (scratch, out_size) = (room * (operands.len() + links.len()), output.dtype().size());
    let cost = links.iter().map(|link| link.each.cost).sum::<usize>().min(4);

    let work = split(output.len(), cost, out_size, move |task, range, out: &mut [u8]| {
        let (scratch, start) = (task.scratch::<u8>(scratch), range.start);
        let block = if is_direct { range.len() } else { BLOCK };
        for (first, out) in range.step_by(block).zip(out.chunks_mut(block * out_size)) {
            let (count, mut free) = (out.len() / out_size, &mut *scratch);
            let mut spare = |size| {
                let (taken, rest) = std::mem::take(&mut free).split_at_mut(room);
                free = rest;
                &mut taken[..count * size]
            };
            let mut values = [&[][..]; MAX_INPUTS + MAX_LINKS];
            for (i, &(size, ref map, is_single)) in operands.iter().enumerate() {
                values[i] = match map {
                    None => &task.input(i)[first * size..][..count * size],
                    Some(map) => {
                        let spelled = spare(size);
                        if first == start || !is_single {
                            read_mapped(map, size, task.input(i), first, spelled);
                        }
                        spelled
                    }
                };
            }
            for (i, link) in links.iter().enumerate() {
                let inputs =
                    [0, 1, 2].map(|i| link.operands.get(i).map_or(&[][..], |&n| values[n]));
                if i + 1 == links.len() {
                    (link.each.run)(inputs, out);
                } else {
                    let result = spare(link.size);
                    (link.each.run)(inputs, result);
                    values[operands.len() + i] = result;
                }
            }
        }
    });
    work.with_scratch(scratch).lower(site)
}

macro_rules! register {
    ($($op:literal)*) => {
        register_kernel!($(CpuKernel { name: $op, op: $op, priority: 0, lower }),*);
    };
}

register! {
    "chain" "add" "sub" "mul" "div" "fma" "sqrt" "neg" "abs" "maximum" "minimum" "equal" "less" "less_equal"
    "select" "bitwise_and" "bitwise_or" "bitwise_xor" "shift_left" "shift_right" "shift_right_logical" "mul_high"
    "cast" "bitcast" "exp" "log" "tanh" "erf" "sin" "cos" "sigmoid" "silu" "relu" "gelu"
}
