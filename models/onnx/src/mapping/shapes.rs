//! Ops that read a shape, or give the same elements another. They add nothing to the graph.

use super::prelude::*;
use super::{Mapping, distinct_axes, op, sizes};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Identity", 1, 1, "", "Its input", One(|_, n| n.input(0).cloned())),
    op("Dropout", 7, 3, "ratio seed", "Its input. Training mode is refused unless `ratio` is 0", Many(dropout)),
    op("Shape", 1, 1, "start end", "On the host", One(shape_of)),
    op("Size", 1, 1, "", "On the host", One(|_, n| Ok(Operand::integers(ElementType::I64, &[], vec![n.input(0)?.len() as i64])))),
    op("Reshape", 5, 2, "allowzero", "`reshape`", One(reshape)),
    op("Flatten", 1, 1, "axis", "`reshape`", One(|_, n| flatten(n.input(0)?, n.int("axis", 1)?))),
    op("Squeeze", 1, 2, "axes", "`reshape`", One(squeeze)),
    op("Unsqueeze", 1, 2, "axes", "`reshape`", One(unsqueeze)),
];

fn dropout(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let input = n.input(0)?;
    if let Some(is_training) = n.optional(2)
        && g.integer(is_training)? != 0
        && n.optional(1).map_or(Ok(0.5), |ratio| g.number(ratio))? != 0.0
    {
        return Err(Error::unsupported("training mode is random, and is not supported"));
    }
    let mut outputs = vec![input.clone()];
    if n.wants(1) {
        let kept = g.full(&input.shape, true)?;
        let kept = g.moved(ElementType::Bool, kept)?;
        outputs.push(if n.opset < 10 {
            super::arithmetic::cast(g, &kept, input.element)?
        } else {
            kept
        });
    }
    Ok(outputs)
}

fn shape_of(_: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let shape = &n.input(0)?.shape;
    let rank = shape.len() as i64;
    let resolve = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let kept =
        shape.get(resolve(n.int("start", 0)?)..resolve(n.int("end", rank)?)).unwrap_or_default();
    Ok(Operand::integers(
        ElementType::I64,
        &[kept.len()],
        kept.iter().map(|&size| size as i64).collect(),
    ))
}

fn reshape(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let mut wanted = g.integers(n.input(1)?)?;
    if !n.flag("allowzero", false)? {
        for (axis, size) in wanted.iter_mut().enumerate().filter(|(_, size)| **size == 0) {
            ensure!(axis < input.rank(), "the input has no axis {axis} to take a size from");
            *size = input.shape[axis] as i64;
        }
    }
    if let Some(unknown) = wanted.iter().position(|&size| size == -1) {
        let mut known = wanted.clone();
        known[unknown] = 1;
        let others = TensorType::new(F32, sizes(&known)?)?.len();
        let fits = others > 0 && input.len().is_multiple_of(others);
        ensure!(fits, "the shape {:?} cannot become {wanted:?}", input.shape);
        wanted[unknown] = (input.len() / others) as i64;
    }
    input.reshape(sizes(&wanted)?)
}

/// The matrix whose rows are the axes before `axis`.
pub(super) fn flatten(input: &Operand, axis: i64) -> Result<Operand> {
    let axis = if axis == input.rank() as i64 { input.rank() } else { input.axis(axis)? };
    let (rows, columns) = input.shape.split_at(axis);
    input.reshape([rows.iter().product(), columns.iter().product()])
}

fn squeeze(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let removed = match n.list(g, "axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => distinct_axes(&axes, input.rank())?,
        None => (0..input.rank()).filter(|&axis| input.shape[axis] == 1).collect(),
    };
    let is_unit = |&axis: &usize| input.shape[axis] == 1;
    ensure!(
        removed.iter().all(is_unit),
        "axes {removed:?} of {:?} do not all have size 1",
        input.shape
    );
    let kept = (0..input.rank()).filter(|axis| !removed.contains(axis));
    input.reshape(kept.map(|axis| input.shape[axis]).collect::<Vec<_>>())
}

fn unsqueeze(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let axes = n.required_list(g, "axes", 1)?;
    ensure!(axes.len() <= crate::file::MAX_RANK, "it adds {} axes, which is too many", axes.len());
    let mut added = distinct_axes(&axes, input.rank() + axes.len())?;
    added.sort();
    let mut shape = input.shape.clone();
    for axis in added {
        shape.insert(axis, 1);
    }
    input.reshape(shape)
}
