//! The ops that only move elements.

use isobit_core::{Error, Result, Storage, register_kernel};
use isobit_ops::shape::{self, IndexMap, SliceRange};

use crate::driver::{Operands, Primitive};

/// Copies to each element of the output the element of the first input that `source` names.
fn rearrange(operands: &mut Operands<'_>, source: impl Fn(usize) -> usize) -> Result<()> {
    fn by<T: bytemuck::Pod>(
        operands: &mut Operands<'_>,
        source: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let x = operands.input::<T>(0);
        operands.fill(|i| x[source(i)])
    }
    match operands.dtype(0).storage() {
        Storage::Bool => by::<u8>(operands, source),
        Storage::F16 | Storage::BF16 => by::<u16>(operands, source),
        Storage::F32 | Storage::I32 => by::<u32>(operands, source),
        Storage::Block(_) => Err(Error::unsupported("the elements of a block cannot be moved")),
    }
}

fn gather(operands: &mut Operands<'_>) -> Result<()> {
    let (_, rows, width) = shape::around(operands.call.inputs()[0].shape(), 0);
    let ids = operands.input::<i32>(1);
    let source = |i: usize| ids[i / width].rem_euclid(rows as i32) as usize * width + i % width;
    if operands.dtype(0).is_narrow() {
        let table = operands.widened(0);
        return operands.fill(|i| table(source(i)));
    }
    rearrange(operands, source)
}

fn transpose(operands: &mut Operands<'_>) -> Result<()> {
    let shape = operands.call.inputs()[0].shape();
    let strides = shape::strides(shape);
    let map = IndexMap::new(
        shape::permutation(operands.call)?.into_iter().map(|axis| (shape[axis], strides[axis])),
    );
    rearrange(operands, |i| map.offset(i))
}

fn broadcast_to(operands: &mut Operands<'_>) -> Result<()> {
    let map =
        IndexMap::broadcast(operands.call.inputs()[0].shape(), operands.call.outputs()[0].shape());
    rearrange(operands, |i| map.offset(i))
}

fn slice(operands: &mut Operands<'_>) -> Result<()> {
    let range = SliceRange::of(operands.call)?;
    let (_, size, inner) = shape::around(operands.call.inputs()[0].shape(), range.axis);
    rearrange(operands, |i| {
        let (outer, kept) = (i / inner / range.len, i / inner % range.len);
        (outer * size + range.start + kept * range.step) * inner + i % inner
    })
}

/// Copies an input into the output, from `position` along the call's axis. Gives its size there.
fn insert(operands: &mut Operands<'_>, input: usize, position: usize) -> Result<usize> {
    let (axis, part) = (shape::axis_of(operands.call)?, operands.input::<u8>(input));
    let (outer, size, inner) = shape::around(operands.call.inputs()[input].shape(), axis);
    let (total, inner) =
        (operands.call.outputs()[0].shape()[axis], inner * operands.dtype(0).size());
    for block in 0..outer {
        let from = &part[block * size * inner..][..size * inner];
        operands.output(0)[(block * total + position) * inner..][..from.len()]
            .copy_from_slice(from);
    }
    Ok(size)
}

fn concat(operands: &mut Operands<'_>) -> Result<()> {
    let mut position = 0;
    for input in 0..operands.call.inputs().len() {
        position += insert(operands, input, position)?;
    }
    Ok(())
}

fn write(operands: &mut Operands<'_>) -> Result<()> {
    insert(operands, 1, operands.input::<i32>(2)[0] as usize).map(drop)
}

register_kernel! {
    Primitive("gather", gather),
    Primitive("transpose", transpose),
    Primitive("broadcast_to", broadcast_to),
    Primitive("slice", slice),
    Primitive("concat", concat),
    Primitive("write", write),
    Primitive("copy", |operands| rearrange(operands, |i| i)),
}
