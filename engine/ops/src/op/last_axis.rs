//! Ops along an axis reach kernels only along the last one. Other axes are moved there and back.

use super::prelude::*;

/// The order that moves `axes` to the end, keeping the order within both groups.
pub(super) fn order(rank: usize, axes: &[usize]) -> Vec<usize> {
    let (moved, mut order): (Vec<usize>, Vec<usize>) =
        (0..rank).partition(|axis| axes.contains(axis));
    order.extend(moved);
    order
}

/// The rewrite of an op whose outputs keep every axis of its input.
pub(super) fn rewrite(g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
    let (axis, rank) = (shape::axis_of(call)?, call.inputs()[0].rank());
    if axis + 1 == rank {
        return Ok(None);
    }
    let moved = g.transpose(inputs[0], &order(rank, &[axis]))?;
    let outputs = g.apply(call.op(), &[moved], &call.attrs().clone().with("axis", -1))?;
    let back: Vec<usize> = (0..axis).chain([rank - 1]).chain(axis..rank - 1).collect();
    outputs.into_iter().map(|output| g.transpose(output, &back)).collect::<Result<_>>().map(Some)
}

/// A reduction over the last axis that keeps it, with size 1.
pub(super) fn reduce(g: &mut Graph, op: &str, x: Value) -> Result<Value> {
    g.op(op, &[x], &Attrs::new().with("keepdims", true))
}

/// `sum(a * b)` over the last axis, keeping it.
pub(super) fn mul_sum(g: &mut Graph, a: Value, b: Value) -> Result<Value> {
    g.op("mul_sum", &[a, b], &Attrs::new().with("keepdims", true))
}

/// From indices along rows of `len`, to indices in the flattened tensor. `rows` broadcasts to their shape.
pub(super) fn flat_places(
    g: &mut Graph,
    indices: Value,
    rows: &[usize],
    len: usize,
) -> Result<Value> {
    let numbers = g.arange(rows.iter().product())?;
    let numbers = g.reshape(numbers, rows)?;
    Ok(expression!(g, add(mul(numbers, [len as i32]), indices)))
}

/// The `N` parts of a tensor along its first axis, without that axis.
pub(super) fn unstack<const N: usize>(g: &mut Graph, x: Value) -> Result<[Value; N]> {
    let (shape, mut parts) = (g.ty(x)?.shape()[1..].to_vec(), [x; N]);
    for (i, part) in (0..).zip(&mut parts) {
        let row = g.slice(x, 0, i, i + 1)?;
        *part = g.reshape(row, &shape)?;
    }
    Ok(parts)
}
