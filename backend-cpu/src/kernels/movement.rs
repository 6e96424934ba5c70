//! Kernels that only move bytes.

use isobit_core::{Call, Result, register_kernel};
use isobit_ops::shape::{self, IndexMap, SliceRange};

use super::split;
use crate::Work;
use crate::simd::Simd;
use crate::work::Word;

/// Fills `out` with the elements of `from` that `map` gives for indices from `first` on.
pub(super) fn read_mapped(map: &IndexMap, size: usize, from: &[u8], first: usize, out: &mut [u8]) {
    fn typed<T: Word>(map: &IndexMap, from: &[u8], mut index: usize, out: &mut [u8]) {
        let (from, mut out): (&[T], &mut [T]) =
            (bytemuck::cast_slice(from), bytemuck::cast_slice_mut(out));
        let (run, stride) = map.run();
        while !out.is_empty() {
            let (part, rest) = out.split_at_mut((run - index % run).min(out.len()));
            let from = &from[map.offset(index)..];
            match stride {
                0 => part.fill(from[0]),
                1 => part.copy_from_slice(&from[..part.len()]),
                _ => part
                    .iter_mut()
                    .zip(from.iter().step_by(stride))
                    .for_each(|(to, &from)| *to = from),
            }
            (index, out) = (index + part.len(), rest);
        }
    }
    match size {
        1 => typed::<u8>(map, from, first, out),
        2 => typed::<u16>(map, from, first, out),
        _ => typed::<u32>(map, from, first, out),
    }
}

/// Output element `i` is element `start + map.offset(i)` of the input.
fn strided(call: &Call, start: usize, map: IndexMap) -> Work {
    let size = call.inputs()[0].dtype().size();
    split(call.outputs()[0].len(), 1, size, move |task, range, out| {
        read_mapped(&map, size, &task.input(0)[start * size..], range.start, out);
    })
}

fn transpose<S: Simd>(simd: S, call: &Call) -> Result<Work> {
    /// Columns in a task: a cache line of each row.
    const BAND: usize = 16;
    let (shape, dtype) = (call.inputs()[0].shape(), call.inputs()[0].dtype());
    let strides = shape::strides(shape);
    let map = IndexMap::new(
        shape::permutation(call)?.into_iter().map(|axis| (shape[axis], strides[axis])),
    );
    let (&[(columns, 1), (rows, _)], 4) = (map.axes(), dtype.size()) else {
        return Ok(strided(call, 0, map));
    };
    // A plain matrix moves in square blocks.
    Ok(Work::new(columns.div_ceil(BAND), move |task| {
        let own = task.index() * BAND..columns.min((task.index() + 1) * BAND);
        // SAFETY: the tasks' rows of the output are disjoint.
        let out = unsafe { task.output(0, own.start * rows..own.end * rows) };
        crate::gemm::transpose(
            simd,
            &task.input(0)[own.start..],
            columns,
            [rows, own.len()],
            out,
            rows,
        );
    }))
}

fn slice(call: &Call) -> Result<Work> {
    let range = SliceRange::of(call)?;
    let (outer, size, inner) = shape::around(call.inputs()[0].shape(), range.axis);
    let map = IndexMap::new([(outer, size * inner), (range.len, range.step * inner), (inner, 1)]);
    Ok(strided(call, range.start * inner, map))
}

/// Each input's bytes from the call's axis inward, and the number of such blocks.
fn blocks(call: &Call) -> Result<(Vec<usize>, usize)> {
    let axis = shape::axis_of(call)?;
    let bytes = |ty: &isobit_core::TensorType| {
        ty.shape().iter().skip(axis).product::<usize>() * ty.dtype().size()
    };
    Ok((
        call.inputs().iter().map(bytes).collect(),
        shape::around(call.outputs()[0].shape(), axis).0,
    ))
}

fn concat(call: &Call) -> Result<Work> {
    let (parts, outer) = blocks(call)?;
    let total = parts.iter().sum();
    Ok(split(outer, total / 4, total, move |task, range, mut out: &mut [u8]| {
        for block in range {
            for (input, &len) in parts.iter().enumerate() {
                let (part, rest) = out.split_at_mut(len);
                part.copy_from_slice(&task.input(input)[block * len..][..len]);
                out = rest;
            }
        }
    }))
}

fn write(call: &Call) -> Result<Work> {
    let (lens, outer) = blocks(call)?;
    let (total, len) = (lens[0], lens[1]);
    let step = total / call.inputs()[0].shape()[shape::axis_of(call)?];
    Ok(split(outer, len / 4, total, move |task, range, out: &mut [u8]| {
        let start = task.input::<i32>(2)[0] as usize * step;
        for (block, out) in range.zip(out.chunks_exact_mut(total)) {
            out[start..][..len].copy_from_slice(&task.input(1)[block * len..][..len]);
        }
    }))
}

fn broadcast_to(call: &Call) -> Work {
    strided(call, 0, IndexMap::broadcast(call.inputs()[0].shape(), call.outputs()[0].shape()))
}

register_kernel! {
    kernel!("transpose", |simd, call| transpose(simd, call)?),
    kernel!("slice", |_simd, call| slice(call)?),
    kernel!("concat", |_simd, call| concat(call)?),
    kernel!("write", |_simd, call| write(call)?.overlapping()),
    kernel!("broadcast_to", |_simd, call| broadcast_to(call)),
    kernel!("copy", |_simd, call| broadcast_to(call)),
}
