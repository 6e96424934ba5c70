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
