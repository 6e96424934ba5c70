//! The ops that only move elements.

use isobit_core::{DType, Result};
use isobit_ops::shape::{self, IndexMap, SliceRange};

use super::fill::{fill, for_each, offset};
use super::panels::{Lines, Matrices};
use crate::job::Draft;
use crate::lang::{U32, Var, param, when};

/// `transpose`, `broadcast_to` and `slice`, which share a shader.
pub(super) fn rearrange(draft: &mut Draft<'_>) -> Result<()> {
    let (call, x) = (draft.call, draft.input(0));
    let (from, to) = (call.inputs()[0].shape(), call.outputs()[0].shape());
    let (mut strides, mut start) = (shape::strides(from), 0);
    let map = match call.op().name() {
        "broadcast_to" => IndexMap::broadcast(from, to),
        "transpose" => IndexMap::new(
            shape::permutation(call)?.into_iter().map(|axis| (from[axis], strides[axis])),
        ),
        _ => {
            let range = SliceRange::of(call)?;
            start = range.start * strides[range.axis];
            strides[range.axis] *= range.step;
            IndexMap::new(to.iter().copied().zip(strides))
        }
    };
    fill(draft, "rearrange", draft.output(0), |i| x.element(param(start) + offset(&map, i)))
}

pub(super) fn gather(draft: &mut Draft<'_>) -> Result<()> {
    let (table, ids, out) = (draft.input(0), draft.input(1), draft.output(0));
    let (_, rows, width) = shape::around(draft.call.inputs()[0].shape(), 0);
    let source = |i: U32| {
        let (place, column) = i.div_rem(param(width));
        let id = ids.word(place);
        (id + id.signed().is_negative().pick(param(rows), 0), column)
    };
    if out.dtype != DType::F32 {
        return fill(draft, "gather", out, |i| {
            let (row, column) = source(i);
            table.element(row * param(width) + column)
        });
    }
    // An embedding is often also the head. In the layout that matmul asks for, it is stored once.
    if draft.is_constant(0)
        && draft.call.inputs()[0].rank() == 2
        && (width >= 64 || table.dtype.is_block())
    {
        let matrix =
            Matrices { batches: 1, lines: rows, terms: width, term_stride: 1, line_stride: width };
        let lines = Lines::of(draft, 0, matrix, true)?;
        return fill(draft, "gather_packed", out, |i| {
            let (row, column) = source(i);
            lines.line(U32::ZERO, row).term(column)
        });
    }
    fill(draft, "gather", out, |i| {
        let (row, column) = source(i);
        table.float(row * param(width) + column)
    })
}

/// Copies an input into the output, from `position` along the call's axis.
fn insert(draft: &mut Draft<'_>, input: usize, position: impl FnOnce() -> U32) -> Result<()> {
    let (axis, part, out) = (shape::axis_of(draft.call)?, draft.input(input), draft.output(0));
    let (_, size, inner) = shape::around(draft.call.inputs()[input].shape(), axis);
    let (run, pitch) = (size * inner, draft.call.outputs()[0].shape()[axis] * inner);
    if out.per_word() == 1 || part.len == 0 {
        return for_each(draft, "insert", part.len, |i| {
            let (outer, place) = i.div_rem(param(run));
            out.set_word(outer * param(pitch) + position() * param(inner) + place, part.word(i));
        });
    }
    // Narrow elements share words with others that must stay, so threads go by the output's words.
    fill(draft, "insert", out, |i| {
        let ((outer, place), value) = (i.div_rem(param(pitch)), Var::new(out.element(i)));
        let (place, run) = (place - position() * param(inner), param(run));
        when(place.lt(run), || value.set(part.element(outer * run + place)));
        value.get()
    })
}

pub(super) fn concat(draft: &mut Draft<'_>) -> Result<()> {
    let (axis, mut position) = (shape::axis_of(draft.call)?, 0);
    for (input, ty) in draft.call.inputs().iter().enumerate() {
        insert(draft, input, || param(position))?;
        position += ty.shape()[axis];
    }
    Ok(())
}

pub(super) fn write(draft: &mut Draft<'_>) -> Result<()> {
    let position = draft.input(2);
    insert(draft, 1, || position.word(U32::ZERO))
}
