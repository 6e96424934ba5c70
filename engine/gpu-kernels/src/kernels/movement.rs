//! The ops that move elements without computing with them.

use isobit_core::{Call, DType, Result};
use isobit_ops::shape::{self, IndexMap, SliceRange};

use super::matrix::DeviceMatrix;
use super::panels::StridedMatrix;
use super::per_element::{fill, for_each_index, load_row_index, strided_offset};
use crate::job::JobBuilder;
use crate::lang::{U32, Var, Word, if_then, param};

/// A constant table of floats with rows at least this long is taken to be an embedding.
const MIN_EMBEDDING_WIDTH: usize = 64;

/// `transpose`, `broadcast_to` and `slice`. Each copies a strided view of its input, so they share a shader.
pub(super) fn strided_copy(job: &mut JobBuilder<'_>) -> Result<()> {
    let x = job.input(0);
    let (start, map) = strided_view(job.call)?;
    fill(job, "rearrange", job.output(0), |i| {
        x.load_element(param(start) + strided_offset(&map, i))
    })
}

/// Where the output's first element is in the input, and the map from an output index to an offset from there.
fn strided_view(call: &Call) -> Result<(usize, IndexMap)> {
    let input_shape = call.inputs()[0].shape();
    let output_shape = call.outputs()[0].shape();
    let mut strides = shape::strides(input_shape);
    match call.op().name() {
        "broadcast_to" => Ok((0, IndexMap::broadcast(input_shape, output_shape))),
        "transpose" => {
            let axes = shape::permutation(call)?.into_iter();
            Ok((0, IndexMap::new(axes.map(|axis| (input_shape[axis], strides[axis])))))
        }
        _ => {
            let range = SliceRange::of(call)?;
            let start = range.start * strides[range.axis];
            strides[range.axis] *= range.step;
            Ok((start, IndexMap::new(output_shape.iter().copied().zip(strides))))
        }
    }
}

/// Rows of a table, by index. Floats are widened or dequantised to f32.
pub(super) fn gather(job: &mut JobBuilder<'_>) -> Result<()> {
    let table = job.input(0);
    let ids = job.input(1);
    let out = job.output(0);
    let table_type = &job.call.inputs()[0];
    let (_, rows, width) = shape::around(table_type.shape(), 0);
    let table_row_and_column = |i: U32| {
        let (position, column) = i.div_rem_size(width);
        (load_row_index(ids, position, rows), column)
    };

    // A tied embedding is also the LM head. Reading it in the layout that matmul asks for keeps one copy on the device.
    let is_embedding = out.dtype == DType::F32
        && job.is_constant(0)
        && table_type.rank() == 2
        && (width >= MIN_EMBEDDING_WIDTH || table.dtype.is_block());
    if is_embedding {
        let source = StridedMatrix::row_major(rows, width);
        let matrix = DeviceMatrix::prepacked(job, 0, source)?;
        return fill(job, "gather_packed", out, |i| {
            let (row, column) = table_row_and_column(i);
            matrix.row(U32::ZERO, row).load_element(column)
        });
    }
    fill(job, "gather", out, |i| {
        let (row, column) = table_row_and_column(i);
        let index = row * param(width) + column;
        if out.dtype == DType::F32 {
            table.load_f32(index).bits()
        } else {
            table.load_element(index)
        }
    })
}

/// One dispatch for each input.
pub(super) fn concat(job: &mut JobBuilder<'_>) -> Result<()> {
    let axis = shape::axis_of(job.call)?;
    let mut position = 0;
    for (input, ty) in job.call.inputs().iter().enumerate() {
        insert(job, input, || param(position))?;
        position += ty.shape()[axis];
    }
    Ok(())
}

/// An update in place, as of a KV cache. The position is a tensor, so the shader loads it.
pub(super) fn write(job: &mut JobBuilder<'_>) -> Result<()> {
    let position = job.input(2);
    insert(job, 1, || position.load(U32::ZERO))
}

/// Adds a dispatch that copies an input into the output, from `position()` along the call's axis.
fn insert(job: &mut JobBuilder<'_>, input: usize, position: impl FnOnce() -> U32) -> Result<()> {
    let axis = shape::axis_of(job.call)?;
    let part = job.input(input);
    let out = job.output(0);
    // Both tensors are taken as matrices, whose rows hold the axis and everything inside it.
    let (_, part_size, inner) = shape::around(job.call.inputs()[input].shape(), axis);
    let part_row_len = part_size * inner;
    let out_row_len = job.call.outputs()[0].shape()[axis] * inner;

    if out.elements_per_word() == 1 || part.len == 0 {
        return for_each_index(job, "insert", part.len, |i| {
            let (row, column) = i.div_rem_size(part_row_len);
            let index = row * param(out_row_len) + position() * param(inner) + column;
            out.store(index, part.load(i));
        });
    }
    // A narrow element may share its word with one that must stay, so here threads rewrite every word of the output.
    fill(job, "insert", out, |i| {
        let (row, out_column) = i.div_rem_size(out_row_len);
        let value = Var::new(out.load_element(i));
        // A column before the inserted part wraps round, so that one comparison checks both ends.
        let column = out_column - position() * param(inner);
        let part_row_len = param(part_row_len);
        if_then(column.lt(part_row_len), || {
            value.set(part.load_element(row * part_row_len + column));
        });
        value.get()
    })
}
