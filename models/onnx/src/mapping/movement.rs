//! Ops that move elements to places that their attributes and shapes decide.

use isobit_ops::shape::IndexMap;

use super::arithmetic::alike_values;
use super::generate::{diagonals, saturate};
use super::prelude::*;
use super::{ANY, Mapping, distinct_axes, expect_table, op, sizes};
use crate::translate::MAX_HOST_ELEMENTS;

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Transpose", 1, 1, "perm", "`transpose`", One(transpose)),
    op("Concat", 4, ANY, "axis", "`concat`", One(concat)),
    op("Split", 2, 2, "axis split num_outputs", "`slice`", Many(split)),
    op("Slice", 1, 5, "starts ends axes", "`slice`, or `take` for a negative step", One(slice)),
    op("Expand", 8, 2, "", "`broadcast_to`", One(expand)),
    op("Tile", 6, 2, "", "`broadcast_to`", One(tile)),
    op("Pad", 2, 4, "mode pads value", "`pad`", One(pad)),
    op("CenterCropPad", 18, 2, "axes", "`pad`", One(center_crop_pad)),
    op("DepthToSpace", 1, 1, "blocksize mode", "`transpose`", One(depth_to_space)),
    op("SpaceToDepth", 1, 1, "blocksize mode", "`transpose`", One(space_to_depth)),
    op("Trilu", 14, 2, "upper", "`select`", One(trilu)),
];

/// The host's integers of `input` that `source` gives for each element of `shape`, if the result is small.
pub(super) fn moved_on_host(
    input: &Operand,
    shape: &[usize],
    source: impl Fn(usize) -> usize,
) -> Result<Option<Operand>> {
    let len = TensorType::new(I32, shape)?.len();
    let values = input.on_host().filter(|_| len <= MAX_HOST_ELEMENTS);
    Ok(values.map(|values| {
        Operand::integers(
            input.element,
            shape,
            (0..len).map(|index| values[source(index)]).collect(),
        )
    }))
}

pub(super) fn permute(g: &mut Builder<'_>, input: &Operand, axes: &[usize]) -> Result<Operand> {
    let shape: Vec<usize> = axes.iter().map(|&axis| input.shape[axis]).collect();
    let strides = shape::strides(&input.shape);
    let map = IndexMap::new(axes.iter().map(|&axis| (input.shape[axis], strides[axis])));
    if let Some(result) = moved_on_host(input, &shape, |index| map.offset(index))? {
        return Ok(result);
    }
    let x = g.value(input)?;
    let y = g.transpose(x, axes)?;
    g.moved(input.element, y)
}

fn transpose(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let axes = match n.ints("perm")? {
        Some(axes) => distinct_axes(axes, input.rank())?,
        None => (0..input.rank()).rev().collect(),
    };
    ensure!(axes.len() == input.rank(), "`perm` does not name each of {} axes", input.rank());
    permute(g, input, &axes)
}

pub(super) fn concat(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let inputs = n.alike_inputs()?;
    let axis = inputs[0].axis(n.required_int("axis")?)?;
    let vectors: Option<Vec<&[i64]>> =
        inputs.iter().map(|input| input.on_host().filter(|_| input.rank() == 1)).collect();
    if let Some(vectors) = vectors.filter(|vectors| {
        vectors.iter().map(|vector| vector.len()).sum::<usize>() <= MAX_HOST_ELEMENTS
    }) {
        let values = vectors.concat();
        return Ok(Operand::integers(inputs[0].element, &[values.len()], values));
    }
    let (element, values) = alike_values(g, n, 1)?;
    let joined = g.concat(&values, axis as i64)?;
    g.moved(element, joined)
}

/// `len` elements along an axis, from `start` on and `step` apart. They must all exist.
pub(super) fn strided(
    g: &mut Builder<'_>,
    input: &Operand,
    axis: usize,
    start: i64,
    step: i64,
    len: usize,
) -> Result<Operand> {
    let (_, size, inner) = shape::around(&input.shape, axis);
    let position = |index: usize| (start + index as i64 * step) as usize;
    let source = |index: usize| {
        (index / inner / len * size + position(index / inner % len)) * inner + index % inner
    };
    if let Some(result) = moved_on_host(input, &shape::resized(&input.shape, axis, len), source)? {
        return Ok(result);
    }
    if len == size && step == 1 {
        return Ok(input.clone());
    }
    let x = g.value(input)?;
    let y = if step > 0 {
        let attrs = Attrs::new().with("axis", axis).with("step", step).with("start", start);
        g.op("slice", &[x], &attrs.with("end", start + len as i64 * step))?
    } else {
        let ids = g.constant(shape::integers(TensorType::new(I32, [len])?, |index| {
            position(index) as i32
        })?);
        g.take(x, ids, axis as i64)?
    };
    g.moved(input.element, y)
}

fn split(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let input = n.input(0)?;
    let axis = input.axis(n.int("axis", 0)?)?;
    let size = input.shape[axis] as i64;
    let count = n.outputs.len().max(1) as i64;
    ensure!(n.int("num_outputs", count)? == count, "`num_outputs` is not its number of outputs");
    let part = (size + count - 1) / count;
    let equal_parts = || {
        (0..count)
            .map(|number| if number + 1 < count { part } else { size - number * part })
            .collect()
    };
    let lens = n.list(g, "split", 1)?.filter(|lens| !lens.is_empty()).unwrap_or_else(equal_parts);
    ensure!(lens.len() as i64 == count, "it has {} sizes for {count} outputs", lens.len());
    split_into(g, input, axis, &lens)
}

pub(super) fn split_into(
    g: &mut Builder<'_>,
    input: &Operand,
    axis: usize,
    lens: &[i64],
) -> Result<Vec<Operand>> {
    let size = input.shape[axis] as i64;
    let fits = lens.iter().all(|len| (0..=size).contains(len)) && lens.iter().sum::<i64>() == size;
    ensure!(fits, "an axis of {size} cannot be split into {} parts of those sizes", lens.len());
    let mut start = 0;
    let mut parts = Vec::new();
    for &len in lens {
        parts.push(strided(g, input, axis, start, 1, len as usize)?);
        start += len;
    }
    Ok(parts)
}

fn slice(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let mut result = n.input(0)?.clone();
    let starts = n.required_list(g, "starts", 1)?;
    let ends = n.required_list(g, "ends", 2)?;
    let axes = n.list(g, "axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = n.list(g, "steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len()),
        "its lists differ in length"
    );
    for (number, axis) in distinct_axes(&axes, result.rank())?.into_iter().enumerate() {
        let size = result.shape[axis] as i64;
        ensure!(steps[number] != 0, "a step is 0");
        if size == 0 {
            continue;
        }
        let step = steps[number].clamp(-size, size);
        let [start, end] = [starts[number], ends[number]]
            .map(|index| if index < 0 { index + size } else { index });
        let (start, distance) = if step > 0 {
            let start = start.clamp(0, size);
            (start, end.clamp(0, size) - start)
        } else {
            let start = start.clamp(0, size - 1);
            (start, start - end.clamp(-1, size - 1))
        };
        let len = (distance.max(0) as usize).div_ceil(step.unsigned_abs() as usize);
        result = strided(g, &result, axis, start, step, len)?;
    }
    Ok(result)
}

pub(super) fn broadcast(g: &mut Builder<'_>, input: &Operand, shape: &[usize]) -> Result<Operand> {
    if TensorType::new(I32, shape)?.len() == input.len() {
        return input.reshape(shape);
    }
    let map = IndexMap::broadcast(&input.shape, shape);
    if let Some(result) = moved_on_host(input, shape, |index| map.offset(index))? {
        return Ok(result);
    }
    let x = g.value(input)?;
    let y = g.broadcast_to(x, shape)?;
    g.moved(input.element, y)
}

fn expand(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let wanted = sizes(&g.integers(n.input(1)?)?)?;
    broadcast(g, input, &shape::broadcast([&input.shape[..], &wanted])?)
}

fn tile(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let repeats = n.input(1)?;
    ensure!(repeats.rank() == 1, "its repeats must have one axis, not {}", repeats.rank());
    let repeats = sizes(&g.integers(repeats)?)?;
    ensure!(repeats.len() == input.rank(), "it needs a count for each of {} axes", input.rank());
    let pairs = || repeats.iter().copied().zip(input.shape.iter().copied());
    let spaced = input.reshape(pairs().flat_map(|(_, size)| [1, size]).collect::<Vec<_>>())?;
    let repeated = broadcast(
        g,
        &spaced,
        &pairs().flat_map(|(count, size)| [count, size]).collect::<Vec<_>>(),
    )?;
    repeated.reshape(pairs().map(|(count, size)| count * size).collect::<Vec<_>>())
}

/// Pads some axes. `amounts` has all their starts and then all their ends.
fn pad_axes(
    g: &mut Builder<'_>,
    input: &Operand,
    axes: &[usize],
    amounts: &[i64],
    mode: &str,
    fill: Option<Value>,
) -> Result<Operand> {
    ensure!(
        amounts.len() == 2 * axes.len(),
        "it needs two amounts for each of {} axes",
        axes.len()
    );
    let rank = input.rank();
    let mut padding = vec![0; 2 * rank];
    for (number, &axis) in axes.iter().enumerate() {
        padding[axis] = amounts[number];
        padding[rank + axis] = amounts[axes.len() + number];
    }
    if mode != "constant" {
        expect_table(amounts.iter().map(|&amount| amount.max(0) as f64).sum())?;
    }
    let inputs: Vec<Value> = [g.value(input)?].into_iter().chain(fill).collect();
    let padded =
        g.op("pad", &inputs, &Attrs::new().with("padding", &padding[..]).with("mode", mode))?;
    g.computed(input.element, padded)
}

fn listed_or_all(axes: Option<&[i64]>, rank: usize) -> Result<Vec<usize>> {
    axes.map_or_else(|| Ok((0..rank).collect()), |axes| distinct_axes(axes, rank))
}

fn pad(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let amounts = n.required_list(g, "pads", 1)?;
    let axes = listed_or_all(n.list(g, "axes", 3)?.as_deref(), input.rank())?;
    let mode = n.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    n.expect_given_once("value", 2)?;
    let fill = match (n.optional(2).filter(|fill| fill.len() > 0), n.optional_float("value")?) {
        _ if mode != "constant" => None,
        (Some(fill), _) => Some(g.value(fill)?),
        (None, Some(fill)) => {
            let fill = g.scalar(fill);
            Some(g.cast(fill, input.element.dtype())?)
        }
        (None, None) => None,
    };
    pad_axes(g, input, &axes, &amounts, mode, fill)
}

fn center_crop_pad(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let axes = listed_or_all(n.ints("axes")?, input.rank())?;
    let wanted = sizes(&g.integers(n.input(1)?)?)?;
    ensure!(wanted.len() == axes.len(), "it needs a size for each of {} axes", axes.len());
    let growth =
        || axes.iter().zip(&wanted).map(|(&axis, &size)| size as i64 - input.shape[axis] as i64);
    let amounts: Vec<i64> =
        growth().map(|total| total / 2).chain(growth().map(|total| total - total / 2)).collect();
    pad_axes(g, input, &axes, &amounts, "constant", None)
}

/// The block size, whether the channel is the outer part of the depth, and the input's four sizes.
fn blocks(n: &Node<'_>) -> Result<(usize, bool, [usize; 4])> {
    let shape = n.input(0)?.shape[..]
        .try_into()
        .map_err(|_| Error::invalid("its input must have 4 axes"))?;
    Ok((n.count("blocksize")?, n.choice("mode", &["DCR", "CRD"])? == "CRD", shape))
}

fn depth_to_space(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (block, is_channel_outer, [images, depth, height, width]) = blocks(n)?;
    let channels = depth / (block * block);
    let (split, axes) = if is_channel_outer {
        ([images, channels, block, block, height, width], [0, 1, 4, 2, 5, 3])
    } else {
        ([images, block, block, channels, height, width], [0, 3, 4, 1, 5, 2])
    };
    permute(g, &n.input(0)?.reshape(split)?, &axes)?.reshape([
        images,
        channels,
        height * block,
        width * block,
    ])
}

fn space_to_depth(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (block, is_channel_outer, [images, channels, height, width]) = blocks(n)?;
    let split =
        n.input(0)?.reshape([images, channels, height / block, block, width / block, block])?;
    let axes = if is_channel_outer { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    permute(g, &split, &axes)?.reshape([
        images,
        channels * block * block,
        height / block,
        width / block,
    ])
}

fn trilu(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    ensure!(input.rank() >= 2, "its input must have at least 2 axes");
    let diagonals = diagonals(g, &input.shape[input.rank() - 2..])?;
    let k = match n.optional(1) {
        Some(k) if k.on_host().is_none() => g.value(&k.reshape([])?)?,
        k => {
            let k = k.map_or(Ok(0), |k| g.integer(k))?;
            g.scalar(saturate(k))
        }
    };
    let is_kept = if n.flag("upper", true)? {
        g.less_equal(k, diagonals)?
    } else {
        g.less_equal(diagonals, k)?
    };
    let x = g.value(input)?;
    let zero = g.scalar_like(x, 0)?;
    let y = g.select(is_kept, x, zero)?;
    g.moved(input.element, y)
}
