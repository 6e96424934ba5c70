//! Ops that make tensors from numbers.

use super::prelude::*;
use super::{Mapping, expect_table, op, positions, sizes};
use crate::translate::{MAX_HOST_ELEMENTS, narrow};

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Constant", 1, 0, "value value_int value_ints value_float value_floats", "A constant", One(constant)),
    op("ConstantOfShape", 9, 1, "value", "`broadcast_to`", One(constant_of_shape)),
    op("Range", 11, 3, "stash_type", "`start + i * delta`, on the host in f64 or i64, and then rounded", One(range)),
    op("EyeLike", 9, 1, "dtype k", "`equal` of positions", One(eye_like)),
    op("OneHot", 9, 3, "axis", "`equal` of positions, and `select`", One(one_hot)),
];

fn constant(_: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    ensure!(n.attributes.len() == 1, "it needs exactly one value");
    if let Some(value) = n.optional_int("value_int")? {
        Ok(Operand::integers(ElementType::I64, &[], vec![value]))
    } else if let Some(values) = n.ints("value_ints")? {
        integer_vector(ElementType::I64, values.len(), |index| values[index])
    } else if let Some(value) = n.optional_float("value_float")? {
        Operand::floats(ElementType::F32, &[], |_| value)
    } else if let Some(values) = n.floats("value_floats")? {
        Operand::floats(ElementType::F32, &[values.len()], |index| values[index])
    } else {
        n.tensor("value")?.ok_or_else(|| Node::missing("value"))?.tensor().cloned()
    }
}

/// A vector of integers, which stays on the host if it is short.
pub(super) fn integer_vector(
    element: ElementType,
    len: usize,
    value: impl Fn(usize) -> i64,
) -> Result<Operand> {
    if len <= MAX_HOST_ELEMENTS {
        return Ok(Operand::integers(element, &[len], (0..len).map(value).collect()));
    }
    Ok(Operand::constant(element, narrow(&[len], (0..len).map(value))?))
}

fn constant_of_shape(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let shape = sizes(&g.integers(n.input(0)?)?)?;
    let value = match n.tensor("value")? {
        Some(value) => value.tensor()?.reshape([])?,
        None => Operand::floats(ElementType::F32, &[], |_| 0.0)?,
    };
    super::movement::broadcast(g, &value, &shape)
}

pub(super) fn range_len(start: f64, limit: f64, delta: f64) -> Result<usize> {
    let steps = ((limit - start) / delta).ceil();
    ensure!(steps.is_finite(), "steps of {delta} never lead from {start} to {limit}");
    expect_table(steps.max(0.0))
}

fn range(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let element = n.alike_inputs()?[0].element;
    // The host computes in f64, which honours either.
    let stash_type = n.int("stash_type", ElementType::F32 as i64)?;
    ensure!(
        [ElementType::F32 as i64, crate::element::FLOAT64].contains(&stash_type),
        "`stash_type` cannot be {stash_type}"
    );
    if element.is_float() {
        let [start, limit, delta] =
            [g.number(n.input(0)?)?, g.number(n.input(1)?)?, g.number(n.input(2)?)?];
        let len = range_len(start, limit, delta)?;
        return Operand::floats(element, &[len], |index| (start + index as f64 * delta) as f32);
    }
    let [start, limit, delta] =
        [g.integer(n.input(0)?)?, g.integer(n.input(1)?)?, g.integer(n.input(2)?)?].map(i128::from);
    ensure!(delta != 0, "its step is 0");
    let steps = (limit - start + delta - delta.signum()) / delta;
    let len = expect_table(steps.max(0) as f64)?;
    integer_vector(element, len, |index| (start + index as i128 * delta) as i64)
}

/// For each element of a matrix, its column less its row.
pub(super) fn diagonals(g: &mut Builder<'_>, matrix: &[usize]) -> Result<Value> {
    let rows = positions(g, matrix, 0)?;
    let columns = positions(g, matrix, 1)?;
    g.sub(columns, rows)
}

pub(super) fn saturate(value: i64) -> i32 {
    value.clamp(i32::MIN.into(), i32::MAX.into()) as i32
}

fn eye_like(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    ensure!(input.rank() == 2, "its input must be a matrix");
    let diagonals = diagonals(g, &input.shape)?;
    let is_one = expression!(g, equal(diagonals, [saturate(n.int("k", 0)?)]));
    let is_one = g.moved(ElementType::Bool, is_one)?;
    super::arithmetic::cast(g, &is_one, n.element_type("dtype", Some(input.element))?)
}

fn one_hot(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let indices = n.input(0)?;
    let depth = expect_table(g.number(n.input(1)?)?)?;
    let axis = shape::axis(n.int("axis", -1)?, indices.rank() + 1)?;
    let mut shape = indices.shape.clone();
    shape.insert(axis, 1);
    let ids = g.value(&indices.reshape(&shape[..])?)?;
    let mut ids = g.cast(ids, I32)?;
    if n.opset >= 11 {
        ids = expression!(g, select(less(ids, 0), add(ids, [depth as i32]), ids));
    }
    shape[axis] = depth;
    let classes = positions(g, &shape, axis)?;

    let values = g.value(&n.input(2)?.reshape([2])?)?;
    let off = g.slice(values, 0, 0, 1)?;
    let on = g.slice(values, 0, 1, 2)?;
    let result = expression!(g, select(equal(ids, classes), on, off));
    g.moved(n.input(2)?.element, result)
}
