//! Sequences, as PyTorch's older exporter makes of `split` and `unbind`. Each is a list on the host, and adds no node.

use super::movement::{concat, split_into};
use super::prelude::*;
use super::{ANY, Mapping, op};
use crate::translate::MAX_LIST_LEN;

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("SplitToSequence", 11, 2, "axis keepdims", "As `Split`", OnSequence(split)),
    op("SequenceConstruct", 11, ANY, "", "A list on the host", OnSequence(construct)),
    op("SequenceEmpty", 11, 0, "dtype", "A list on the host", OnSequence(|_, _| Ok(OnnxValue::Sequence([].into())))),
    op("SequenceInsert", 11, 3, "", "A list on the host. The position [decides shapes](onnx.md#shapes)", OnSequence(insert)),
    op("SequenceAt", 11, 2, "", "An item of the list. The position [decides shapes](onnx.md#shapes)", OnSequence(at)),
    op("SequenceLength", 11, 1, "", "On the host", OnSequence(length)),
    op("ConcatFromSequence", 11, 1, "axis new_axis", "As `Concat`", OnSequence(join)),
];

fn items<'a>(n: &'a Node<'_>) -> Result<&'a [Operand]> {
    match n.any_input(0)? {
        OnnxValue::Sequence(items) => Ok(items),
        _ => Err(Error::invalid("its first input must be a sequence")),
    }
}

fn has_input(n: &Node<'_>, input: usize) -> bool {
    n.any_input(input).is_ok()
}

/// The place in a sequence of `len` that an input gives, which must be less than `end`.
fn position(g: &mut Builder<'_>, given: &Operand, len: usize, end: usize) -> Result<usize> {
    let given = g.integer(given)?;
    let place = if given < 0 { given + len as i64 } else { given };
    ensure!((0..end as i64).contains(&place), "a sequence of {len} has no position {given}");
    Ok(place as usize)
}

fn split(g: &mut Builder<'_>, n: &Node<'_>) -> Result<OnnxValue> {
    let input = n.input(0)?;
    let axis = input.axis(n.int("axis", 0)?)?;
    let size = input.shape[axis] as i64;
    let lens = if has_input(n, 1) && n.input(1)?.rank() > 0 {
        g.integers(n.input(1)?)?
    } else {
        let len = if has_input(n, 1) { g.integer(n.input(1)?)? } else { 1 };
        ensure!(len > 0, "`split` cannot be {len}");
        ensure!(
            size / len <= MAX_LIST_LEN as i64,
            "it has more than {MAX_LIST_LEN} parts, which is the limit"
        );
        (0..size).step_by(len as usize).map(|start| len.min(size - start)).collect()
    };
    let mut parts = split_into(g, input, axis, &lens)?;
    if !has_input(n, 1) && !n.flag("keepdims", true)? {
        for part in &mut parts {
            part.shape.remove(axis);
        }
    }
    Ok(OnnxValue::Sequence(parts.into()))
}

fn construct(_: &mut Builder<'_>, n: &Node<'_>) -> Result<OnnxValue> {
    Ok(OnnxValue::Sequence(n.alike_inputs()?.into_iter().cloned().collect()))
}

fn insert(g: &mut Builder<'_>, n: &Node<'_>) -> Result<OnnxValue> {
    let mut items = items(n)?.to_vec();
    let len = items.len();
    let place = if has_input(n, 2) { position(g, n.input(2)?, len, len + 1)? } else { len };
    items.insert(place, n.input(1)?.clone());
    Node::expect_alike(&items[0], &items[len])?;
    Ok(OnnxValue::Sequence(items.into()))
}

fn at(g: &mut Builder<'_>, n: &Node<'_>) -> Result<OnnxValue> {
    let items = items(n)?;
    let place = position(g, n.input(1)?, items.len(), items.len())?;
    Ok(OnnxValue::Tensor(items[place].clone()))
}

fn length(_: &mut Builder<'_>, n: &Node<'_>) -> Result<OnnxValue> {
    Ok(OnnxValue::Tensor(Operand::integers(ElementType::I64, &[], vec![items(n)?.len() as i64])))
}

fn join(g: &mut Builder<'_>, n: &Node<'_>) -> Result<OnnxValue> {
    let mut inputs = Vec::new();
    for item in items(n)? {
        let mut item = item.clone();
        if n.flag("new_axis", false)? {
            item.shape.insert(shape::axis(n.required_int("axis")?, item.rank() + 1)?, 1);
        }
        inputs.push(Some(OnnxValue::Tensor(item)));
    }
    concat(g, &Node { inputs, ..n.clone() }).map(OnnxValue::Tensor)
}
