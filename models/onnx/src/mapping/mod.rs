//! The mapping from ONNX's ops to isobit's. Each file has a table of one family, and the functions that it names.
//!
//! A mapping sees one node and nothing around it, so no pattern of nodes can change a bit. It computes in f32 or i32.
//! `conformance/onnx/mapping-v1.txt` pins the results.

mod activation;
mod arithmetic;
mod attention;
mod einsum;
mod float64;
mod functions;
mod generate;
mod grid_sample;
mod host;
mod indexing;
mod linear;
mod logic;
mod loss;
mod movement;
mod norm;
mod recurrent;
mod reduce;
mod resize;
mod sequence;
mod shapes;
mod windows;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::LazyLock;

use self::prelude::*;

/// The latest opset whose changes have been reviewed. A later one may give an op another meaning.
pub(crate) const NEWEST_OPSET: i64 = 29;
/// The most elements in a table that a mapping computes on the host, such as a `Range` or the taps of a `Resize`.
const MAX_TABLE_LEN: usize = 1 << 24;
/// For an op with any number of inputs.
const ANY: usize = usize::MAX;

/// One op's row of the table.
pub(crate) struct Mapping {
    pub(crate) op: &'static str,
    /// The first opset in which the op has a meaning that is supported.
    pub(crate) since: i64,
    max_inputs: usize,
    /// Every attribute that the op has had since then, separated by spaces.
    pub(crate) attributes: &'static str,
    /// For the manual: what it computes, and any limit.
    definition: &'static str,
    build: Build,
}

#[derive(Clone, Copy)]
enum Build {
    /// An op on floats, whose only output has the type of its first input. The function is given that input.
    Float(fn(&mut Builder<'_>, &Node<'_>, Value) -> Result<Value>),
    One(fn(&mut Builder<'_>, &Node<'_>) -> Result<Operand>),
    /// The outputs, as far as the last that the node names.
    Many(fn(&mut Builder<'_>, &Node<'_>) -> Result<Vec<Operand>>),
    /// An op that takes or gives a sequence. No other is given one.
    OnSequence(fn(&mut Builder<'_>, &Node<'_>) -> Result<OnnxValue>),
}

const fn op(
    op: &'static str,
    since: i64,
    max_inputs: usize,
    attributes: &'static str,
    definition: &'static str,
    build: Build,
) -> Mapping {
    Mapping { op, since, max_inputs, attributes, definition, build }
}

/// `If` is translated where graphs are walked.
const CONTROL_FLOW: &[Mapping] = &[op(
    "If",
    1,
    1,
    "then_branch else_branch",
    "The branch that is taken. The condition [decides shapes](onnx.md#shapes)",
    Many(|_, _| Err(Error::invalid("a branch needs its graph"))),
)];

static MAPPINGS: LazyLock<BTreeMap<&str, &Mapping>> = LazyLock::new(|| {
    let families = [
        CONTROL_FLOW,
        activation::OPS,
        arithmetic::OPS,
        attention::OPS,
        einsum::OPS,
        functions::OPS,
        generate::OPS,
        grid_sample::OPS,
        indexing::OPS,
        linear::OPS,
        logic::OPS,
        loss::OPS,
        movement::OPS,
        norm::OPS,
        recurrent::OPS,
        reduce::OPS,
        resize::OPS,
        sequence::OPS,
        shapes::OPS,
        windows::OPS,
    ];
    families.into_iter().flatten().map(|mapping| (mapping.op, mapping)).collect()
});

pub(crate) fn find(op: &str) -> Option<&'static Mapping> {
    MAPPINGS.get(op).copied()
}

/// Adds a node of a supported op to the graph, and gives its outputs.
pub(crate) fn apply(op: &str, g: &mut Builder<'_>, node: &Node<'_>) -> Result<Vec<OnnxValue>> {
    let mapping = find(op).ok_or_else(|| Error::unsupported("the op is not supported"))?;
    ensure!(
        node.inputs.len() <= mapping.max_inputs,
        "it takes at most {} inputs",
        mapping.max_inputs
    );
    if float64::takes_part(node) {
        return float64::apply(op, g, node);
    }
    if !matches!(mapping.build, OnSequence(_)) {
        node.inputs.iter().flatten().try_for_each(|input| input.tensor().map(drop))?;
    }
    if let Some(result) = host::elementwise(op, node)? {
        return Ok(vec![OnnxValue::Tensor(result)]);
    }
    let tensors = match mapping.build {
        Float(build) => {
            let input = node.float_input(0)?;
            let x = g.value(input)?;
            let y = build(g, node, x)?;
            vec![g.computed(input.element, y)?]
        }
        One(build) => vec![build(g, node)?],
        Many(build) => build(g, node)?,
        OnSequence(build) => return Ok(vec![build(g, node)?]),
    };
    Ok(tensors.into_iter().map(OnnxValue::Tensor).collect())
}

/// The supported ops, as the table in Markdown that `docs/onnx-ops.md` ends with.
#[doc(hidden)]
pub fn op_table() -> String {
    let mut table = String::from("| Op | From opset | Computes |\n|---|---|---|\n");
    for Mapping { op, since, definition, .. } in MAPPINGS.values() {
        let _ = writeln!(table, "| `{op}` | {since} | {definition} |");
    }
    table
}

pub(crate) fn expect_table(len: f64) -> Result<usize> {
    ensure!(len >= 0.0, "{len} is not a size");
    ensure!(
        len <= MAX_TABLE_LEN as f64,
        "it needs a table of {len} elements, and the limit is {MAX_TABLE_LEN}"
    );
    Ok(len as usize)
}

/// Sizes from a file, which cannot be negative.
fn sizes(values: &[i64]) -> Result<Vec<usize>> {
    ensure!(
        values.len() <= crate::file::MAX_RANK,
        "a shape has {} axes, which is too many",
        values.len()
    );
    let size = |&value: &i64| usize::try_from(i32::try_from(value).ok()?).ok();
    values
        .iter()
        .map(size)
        .collect::<Option<_>>()
        .ok_or_else(|| Error::invalid(format!("{values:?} is not a shape")))
}

/// Resolves axis numbers, none of which may be repeated.
fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = shape::axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), "axis {axis} is given twice");
        resolved.push(axis);
    }
    Ok(resolved)
}

/// The shape of `rank` axes that has `size` along one, and otherwise 1.
fn along(rank: usize, axis: usize, size: usize) -> Vec<usize> {
    shape::resized(&vec![1; rank], axis, size)
}

/// The positions along an axis of a shape, as i32 values that broadcast to that shape.
fn positions(g: &mut Builder<'_>, shape: &[usize], axis: usize) -> Result<Value> {
    let numbers = g.arange(shape[axis])?;
    g.view(numbers, &along(shape.len(), axis, shape[axis]))
}

/// Lengths, with a check on every run that each is from 0 to `most`.
fn checked_lengths(g: &mut Builder<'_>, lengths: &Operand, most: usize) -> Result<Value> {
    let lengths = g.value(lengths)?;
    let valid = g.arange(most + 1)?;
    // A gather would count a negative index from the end.
    Ok(expression!(
        g,
        gather(valid, select(less(lengths, 0), sub(lengths, [most as i32 + 1]), lengths))
    ))
}

/// Reverses an axis.
fn flip(g: &mut Builder<'_>, x: Value, axis: usize) -> Result<Value> {
    let size = g.shape(x)?[axis];
    let numbers = g.arange(size)?;
    let reversed = expression!(g, sub([size as i32 - 1], numbers));
    g.take(x, reversed, axis as i64)
}

/// `magnitude` with the sign bit of `x`, where its own is clear.
fn with_sign(g: &mut Builder<'_>, magnitude: Value, x: Value) -> Result<Value> {
    Ok(expression!(g, select(less(bitcast(x), 0), neg(magnitude), magnitude)))
}

/// What nearly every family's file needs.
mod prelude {
    pub(super) use isobit_core::DType::{F32, I32};
    pub(super) use isobit_core::{Attrs, Error, Result, TensorType, Value, ensure};
    pub(super) use isobit_ops::{Ops, expression, shape};

    pub(super) use super::Build::{Float, Many, OnSequence, One};
    pub(super) use crate::ElementType;
    pub(super) use crate::translate::{Builder, Node, OnnxValue, Operand};
}
