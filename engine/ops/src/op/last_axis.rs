//! Helpers for ops along an axis. Kernels see only the last axis, so any other is transposed there and back.

use super::prelude::*;

/// The permutation that moves `axes` to the end, keeping the order within both groups.
pub(super) fn move_to_end(rank: usize, axes: &[usize]) -> Vec<usize> {
    let mut permutation: Vec<usize> = (0..rank).collect();
    permutation.sort_by_key(|axis| axes.contains(axis));
    permutation
}

/// The rewrite of an op whose outputs keep every axis of its input.
pub(super) fn rewrite(g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
    let axis = shape::axis_of(call)?;
    let rank = call.inputs()[0].rank();
    if axis + 1 == rank {
        return Ok(None);
    }
    let moved = g.transpose(inputs[0], &move_to_end(rank, &[axis]))?;
    let mut outputs = g.apply(call.op(), &[moved], &call.attrs().clone().with("axis", -1))?;
    let move_back: Vec<usize> = (0..axis).chain([rank - 1]).chain(axis..rank - 1).collect();
    for output in &mut outputs {
        *output = g.transpose(*output, &move_back)?;
    }
    Ok(Some(outputs))
}

/// A reduction over the last axis, which is kept with size 1.
pub(super) fn reduce(g: &mut Graph, op: &str, x: Value) -> Result<Value> {
    g.op(op, &[x], &Attrs::new().with("keepdims", true))
}

/// `sum(a * b)` over the last axis, which is kept with size 1.
pub(super) fn mul_sum(g: &mut Graph, a: Value, b: Value) -> Result<Value> {
    g.op("mul_sum", &[a, b], &Attrs::new().with("keepdims", true))
}

/// Converts indices within rows of `row_len` elements to indices in the flattened tensor.
///
/// `rows` is the shape that the rows are laid out in, and must broadcast to the shape of `indices`.
pub(super) fn flat_indices(
    g: &mut Graph,
    indices: Value,
    rows: &[usize],
    row_len: usize,
) -> Result<Value> {
    let row_numbers = g.arange(rows.iter().product())?;
    let row_numbers = g.reshape(row_numbers, rows)?;
    Ok(expression!(g, add(mul(row_numbers, [row_len as i32]), indices)))
}

/// The `N` slices of a tensor along its first axis, without that axis.
pub(super) fn unstack<const N: usize>(g: &mut Graph, x: Value) -> Result<[Value; N]> {
    let shape = g.ty(x)?.shape()[1..].to_vec();
    let mut parts = [x; N];
    for (i, part) in (0..).zip(&mut parts) {
        let row = g.slice(x, 0, i, i + 1)?;
        *part = g.reshape(row, &shape)?;
    }
    Ok(parts)
}
