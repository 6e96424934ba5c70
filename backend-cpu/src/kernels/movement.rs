//! Kernels that only move bytes.

use isobit_core::{Call, Result, TensorType, register_kernel};
use isobit_ops::shape::{self, IndexMap, SliceRange};

use super::partition::{GRAIN_SIZE, parallel_for};
use crate::simd::Simd;
use crate::work::Word;
use crate::{Work, gemm};

/// `dst[i] = src[map.offset(first + i)]`, for elements of `element_size` bytes.
pub(super) fn copy_strided(
    map: &IndexMap,
    element_size: usize,
    src: &[u8],
    first: usize,
    dst: &mut [u8],
) {
    match element_size {
        1 => copy_strided_as::<u8>(map, src, first, dst),
        2 => copy_strided_as::<u16>(map, src, first, dst),
        4 => copy_strided_as::<u32>(map, src, first, dst),
        size => unreachable!("no element has {size} bytes"),
    }
}

/// Copies one run of the map's innermost axis at a time, so that an offset is computed once for each run.
fn copy_strided_as<T: Word>(map: &IndexMap, src: &[u8], first: usize, dst: &mut [u8]) {
    let src: &[T] = bytemuck::cast_slice(src);
    let mut dst: &mut [T] = bytemuck::cast_slice_mut(dst);
    let (run_len, stride) = map.run();
    let mut index = first;
    while !dst.is_empty() {
        let len = (run_len - index % run_len).min(dst.len());
        let (run, rest) = dst.split_at_mut(len);
        let src = &src[map.offset(index)..];
        match stride {
            0 => run.fill(src[0]),
            1 => run.copy_from_slice(&src[..len]),
            _ => {
                for (dst, &element) in run.iter_mut().zip(src.iter().step_by(stride)) {
                    *dst = element;
                }
            }
        }
        index += len;
        dst = rest;
    }
}

/// Work that sets element `i` of the output to element `start + map.offset(i)` of the input.
fn strided_copy_work(call: &Call, start: usize, map: IndexMap) -> Work {
    let element_size = call.inputs()[0].dtype().size();
    parallel_for(call.outputs()[0].len(), 1, element_size, move |task, range, out| {
        let src = &task.input(0)[start * element_size..];
        copy_strided(&map, element_size, src, range.start, out);
    })
}

fn transpose<S: Simd>(simd: S, call: &Call) -> Result<Work> {
    let input = &call.inputs()[0];
    let strides = shape::strides(input.shape());
    let axes =
        shape::permutation(call)?.into_iter().map(|axis| (input.shape()[axis], strides[axis]));
    let map = IndexMap::new(axes);
    // The axis that is contiguous in the input, if another is contiguous in the output.
    let contiguous = map.axes().iter().position(|&(_, stride)| stride == 1);
    if let Some(axis) = contiguous.filter(|axis| axis + 2 == map.axes().len())
        && input.dtype().size() == size_of::<f32>()
        && map.axes()[axis].0 * map.run().0 >= MIN_SIMD_MATRIX
    {
        return Ok(transpose_matrices(simd, &map));
    }
    Ok(strided_copy_work(call, 0, map))
}

/// The fewest elements in a matrix that is worth the SIMD transpose.
const MIN_SIMD_MATRIX: usize = 64;

/// The SIMD transpose, for a map whose last two axes are the columns and the rows of matrices of 4-byte elements.
fn transpose_matrices<S: Simd>(simd: S, map: &IndexMap) -> Work {
    /// A strip reads one cache line's worth of each row.
    const STRIP_COLUMNS: usize = 16;
    let (outer, matrix) = map.axes().split_at(map.axes().len() - 2);
    let matrices = IndexMap::new(outer.iter().copied());
    let (columns, _) = matrix[0];
    let (rows, row_stride) = matrix[1];
    let strips = columns.div_ceil(STRIP_COLUMNS);
    let all_strips = strips * outer.iter().map(|(size, _)| size).product::<usize>();
    let strips_per_task = (GRAIN_SIZE / (STRIP_COLUMNS * rows)).max(1);
    Work::new(all_strips.div_ceil(strips_per_task), move |task| {
        let first = task.index() * strips_per_task;
        for strip in first..all_strips.min(first + strips_per_task) {
            let matrix = strip / strips;
            let start = strip % strips * STRIP_COLUMNS;
            let width = STRIP_COLUMNS.min(columns - start);
            let out_start = (matrix * columns + start) * rows;
            // SAFETY: the strips' rows of the output are disjoint.
            let out = unsafe { task.output(0, out_start..out_start + width * rows) };
            let src = &task.input(0)[matrices.offset(matrix) + start..];
            gemm::transpose(simd, src, row_stride, [rows, width], out, rows);
        }
    })
}

/// Viewed as `[outer, size, inner]`, each row of the output is a row of the input.
fn take(call: &Call) -> Result<Work> {
    fn take_as<T: Word>(outer: usize, size: usize, inner: usize, count: usize) -> Work {
        parallel_for(outer * count, inner, inner, move |task, rows, out: &mut [T]| {
            let mut ids = task.input::<i32>(1)[rows.start % count..].iter();
            let mut table = &task.input::<T>(0)[rows.start / count * size * inner..];
            for out in out.chunks_exact_mut(inner) {
                let id = ids.next().copied().unwrap_or_else(|| {
                    table = &table[size * inner..];
                    ids = task.input::<i32>(1)[1..].iter();
                    task.input::<i32>(1)[0]
                });
                let row = if id < 0 { id + size as i32 } else { id } as usize;
                match out {
                    [element] => *element = table[row],
                    _ => out.copy_from_slice(&table[row * inner..][..inner]),
                }
            }
        })
    }
    let (outer, size, inner) = shape::around(call.inputs()[0].shape(), shape::axis_of(call)?);
    let take = if call.inputs()[0].dtype().size() == 1 { take_as::<u8> } else { take_as::<u32> };
    Ok(take(outer, size, inner, call.inputs()[1].len()))
}

fn slice(call: &Call) -> Result<Work> {
    let range = SliceRange::of(call)?;
    let (outer, size, inner) = shape::around(call.inputs()[0].shape(), range.axis);
    let map = IndexMap::new([(outer, size * inner), (range.len, range.step * inner), (inner, 1)]);
    Ok(strided_copy_work(call, range.start * inner, map))
}

/// The bytes in one row of a tensor that is viewed as a matrix, with the axes before `axis` as its rows.
fn row_bytes(ty: &TensorType, axis: usize) -> usize {
    ty.shape().iter().skip(axis).product::<usize>() * ty.dtype().size()
}

/// Viewed as matrices, each row of the output is the same row of every input in turn.
fn concat(call: &Call) -> Result<Work> {
    let axis = shape::axis_of(call)?;
    let (rows, ..) = shape::around(call.outputs()[0].shape(), axis);
    let input_row_bytes: Vec<_> = call.inputs().iter().map(|ty| row_bytes(ty, axis)).collect();
    let output_row_bytes: usize = input_row_bytes.iter().sum();
    let cost = output_row_bytes / size_of::<f32>();
    Ok(parallel_for(rows, cost, output_row_bytes, move |task, rows, mut out: &mut [u8]| {
        for row in rows {
            for (input, &len) in input_row_bytes.iter().enumerate() {
                let (dst, rest) = out.split_at_mut(len);
                dst.copy_from_slice(&task.input(input)[row * len..][..len]);
                out = rest;
            }
        }
    }))
}

/// Overwrites part of a target in place, as appending to a KV cache does. Input 1 is the update, and input 2 is its
/// position along the axis.
fn write(call: &Call) -> Result<Work> {
    let axis = shape::axis_of(call)?;
    let (rows, ..) = shape::around(call.outputs()[0].shape(), axis);
    let target = &call.inputs()[0];
    let target_row_bytes = row_bytes(target, axis);
    let update_row_bytes = row_bytes(&call.inputs()[1], axis);
    let bytes_per_position = target_row_bytes / target.shape()[axis];
    let cost = update_row_bytes / size_of::<f32>();
    Ok(parallel_for(rows, cost, target_row_bytes, move |task, rows, out: &mut [u8]| {
        let start = task.input::<i32>(2)[0] as usize * bytes_per_position;
        for (row, out) in rows.zip(out.chunks_exact_mut(target_row_bytes)) {
            let update = &task.input(1)[row * update_row_bytes..][..update_row_bytes];
            out[start..][..update_row_bytes].copy_from_slice(update);
        }
    }))
}

/// A task has whole heads of the pool, and writes the rows in order.
fn paged_write(call: &Call) -> Work {
    let pool = &call.inputs()[0];
    let heads = pool.shape()[0];
    let size = pool.row_len();
    let head_len = pool.len() / heads;
    let cost = call.inputs()[2].len() * size;
    parallel_for(heads, cost, head_len, move |task, own_heads, out: &mut [u32]| {
        for (head, out) in own_heads.zip(out.chunks_exact_mut(head_len)) {
            let rows = task.input::<u32>(1).chunks_exact(size).skip(head).step_by(heads);
            for (row, &slot) in rows.zip(task.input::<i32>(2)) {
                out[slot as usize * size..][..size].copy_from_slice(row);
            }
        }
    })
}

fn broadcast_to(call: &Call) -> Work {
    let map = IndexMap::broadcast(call.inputs()[0].shape(), call.outputs()[0].shape());
    strided_copy_work(call, 0, map)
}

register_kernel! {
    kernel!("transpose", |simd, call| transpose(simd, call)?),
    kernel!("slice", |_simd, call| slice(call)?),
    kernel!("take", |_simd, call| take(call)?),
    kernel!("concat", |_simd, call| concat(call)?),
    kernel!("write", |_simd, call| write(call)?.concurrent()),
    kernel!("paged_write", |_simd, call| paged_write(call)),
    kernel!("broadcast_to", |_simd, call| broadcast_to(call)),
    kernel!("copy", |_simd, call| broadcast_to(call)),
}
