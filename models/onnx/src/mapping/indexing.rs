//! Gathers, scatters and searches. An index that is out of range is an error.

use super::movement::{moved_on_host, strided};
use super::prelude::*;
use super::{Mapping, along, op, positions};
use crate::translate::narrow;

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Gather", 1, 2, "axis", "`gather` or `take`", One(gather)),
    op("GatherElements", 11, 2, "axis", "`take_along_axis`", One(gather_elements)),
    op("GatherND", 11, 2, "batch_dims", "`gather`", One(gather_nd)),
    op("Scatter", 9, 3, "axis", "`scatter`", One(scatter_elements)),
    op("ScatterElements", 11, 3, "axis reduction", "`scatter`, or `scatter_add` for the reduction `add`. `max` and `min` are exact, and other reductions are refused", One(scatter_elements)),
    op("ScatterND", 11, 3, "reduction", "As `ScatterElements`", One(scatter_nd)),
    op("TensorScatter", 24, 3, "axis mode", "`scatter`", One(tensor_scatter)),
    op("ReverseSequence", 10, 2, "batch_axis time_axis", "`take_along_axis`", One(reverse_sequence)),
    op("TopK", 1, 2, "axis k largest sorted", "`top_k`, always sorted. The two zeros tie", Many(top_k)),
    op("NonZero", 9, 1, "", "On the host. Its input [decides shapes](onnx.md#shapes)", One(non_zero)),
    op("Compress", 9, 2, "axis", "`take`. The condition [decides shapes](onnx.md#shapes)", One(compress)),
];

fn indices<'n>(n: &'n Node<'_>, input: usize) -> Result<&'n Operand> {
    let indices = n.input(input)?;
    ensure!(indices.element.is_integer(), "its indices are {}, not integers", indices.element);
    Ok(indices)
}

fn gather(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let table = n.input(0)?;
    let indices = indices(n, 1)?;
    let axis = table.axis(n.int("axis", 0)?)?;
    let (_, size, inner) = shape::around(&table.shape, axis);
    let shape = [&table.shape[..axis], &indices.shape, &table.shape[axis + 1..]].concat();
    if let Some(ids) = indices.on_host() {
        if let Some(&id) = ids.iter().find(|id| !(-(size as i64)..size as i64).contains(id)) {
            return Err(Error::index_out_of_range(
                id,
                format!("index {id} is out of range for an axis of {size}"),
            ));
        }
        let row = |number: usize| ids[number].rem_euclid(size as i64) as usize;
        let source = |index: usize| {
            (index / inner / ids.len() * size + row(index / inner % ids.len())) * inner
                + index % inner
        };
        if let Some(result) = moved_on_host(table, &shape, source)? {
            return Ok(result);
        }
        if ids.len() == 1 && axis > 0 {
            return strided(g, table, axis, row(0) as i64, 1, 1)?.reshape(shape);
        }
    }
    let [x, ids] = [g.value(table)?, g.value(indices)?];
    let rows = if axis == 0 { g.gather(x, ids)? } else { g.take(x, ids, axis as i64)? };
    g.moved(table.element, rows)
}

/// The axis of an op whose indices have the data's rank, and may be smaller along the other axes.
fn element_axis(n: &Node<'_>) -> Result<usize> {
    let data = n.input(0)?;
    let indices = indices(n, 1)?;
    let axis = data.axis(n.int("axis", 0)?)?;
    let fits = indices.rank() == data.rank()
        && (0..data.rank()).all(|other| other == axis || indices.shape[other] <= data.shape[other]);
    ensure!(fits, "indices of {:?} do not fit data of {:?}", indices.shape, data.shape);
    Ok(axis)
}

fn gather_elements(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let axis = element_axis(n)?;
    let indices = n.input(1)?;
    let mut x = g.value(n.input(0)?)?;
    for other in (0..indices.rank()).filter(|&other| other != axis) {
        x = g.slice(x, other as i64, 0, indices.shape[other] as i64)?;
    }
    let ids = g.value(indices)?;
    let taken = g.take_along_axis(x, ids, axis as i64)?;
    g.moved(n.input(0)?.element, taken)
}

/// Indices along an axis of `size`, counted from its start. Looking each up also checks its range.
fn checked(g: &mut Builder<'_>, ids: Value, size: usize) -> Result<Value> {
    let numbers = g.arange(size)?;
    g.gather(numbers, ids)
}

/// The row-major numbers, within a tensor of `sizes`, of the tuples along the last axis of `indices`. The first
/// `batch` coordinates are not in the tuples, but are each tuple's own.
fn flat_tuples(
    g: &mut Builder<'_>,
    indices: &Operand,
    sizes: &[usize],
    batch: usize,
) -> Result<Value> {
    let outer = &indices.shape[..indices.rank() - 1];
    let tuples = g.value(indices)?;
    let mut flat = g.full(outer, 0)?;
    for (axis, &size) in sizes.iter().enumerate() {
        let coordinate = if axis < batch {
            positions(g, outer, axis)?
        } else {
            let column = (axis - batch) as i64;
            let ids = g.slice(tuples, -1, column, column + 1)?;
            let ids = g.view(ids, outer)?;
            checked(g, ids, size)?
        };
        flat = expression!(g, add(mul(flat, [size as i32]), coordinate));
    }
    Ok(flat)
}

/// The data as a table with a row for each tuple that could be given, and the row of each tuple that is.
fn table_and_rows(g: &mut Builder<'_>, n: &Node<'_>, batch: i64) -> Result<(Operand, Value)> {
    let data = n.input(0)?;
    let indices = indices(n, 1)?;
    let batch = usize::try_from(batch).unwrap_or(usize::MAX);
    let indexed = indices.shape.last().map_or(usize::MAX, |&len| batch.saturating_add(len));
    let fits = batch < indices.rank()
        && indexed <= data.rank()
        && indices.shape[..batch] == data.shape[..batch];
    ensure!(fits, "indices of {:?} do not fit data of {:?}", indices.shape, data.shape);
    let (sizes, rest) = data.shape.split_at(indexed);
    let table = data.reshape([&[sizes.iter().product()], rest].concat())?;
    Ok((table, flat_tuples(g, indices, sizes, batch)?))
}

fn gather_nd(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (table, rows) = table_and_rows(g, n, n.int("batch_dims", 0)?)?;
    let x = g.value(&table)?;
    let taken = g.gather(x, rows)?;
    g.moved(table.element, taken)
}

/// Replaces or adds to the rows of `table`, which is the node's first input in another shape.
fn scatter_rows(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    table: &Operand,
    rows: Value,
) -> Result<Operand> {
    let updates = n.input(2)?;
    Node::expect_alike(table, updates)?;
    let [x, source] = [g.value(table)?, g.value(updates)?];
    let result = match n.choice("reduction", &["none", "add", "max", "min"])? {
        "add" => g.arithmetic(table.element, &[x, source], |g, values| {
            g.scatter_add(values[0], rows, values[1])
        })?,
        "none" => {
            let result = g.scatter(x, rows, source, 0)?;
            g.moved(table.element, result)?
        }
        extreme => scatter_extremes(g, table, rows, updates, extreme == "max")?,
    };
    result.reshape(&n.input(0)?.shape[..])
}

/// Sorts the updates so that the most extreme comes last, since of equal indices the last wins in `scatter`.
fn scatter_extremes(
    g: &mut Builder<'_>,
    table: &Operand,
    rows: Value,
    updates: &Operand,
    is_max: bool,
) -> Result<Operand> {
    let row_shape = &table.shape[1..];
    ensure!(
        updates.shape == [&g.shape(rows)?, row_shape].concat(),
        "the updates do not have the indices' shape"
    );
    let row_len: usize = row_shape.iter().product();
    let count = g.ty(rows)?.len();
    let rows = g.view(rows, &[count, 1])?;
    let columns = g.arange(row_len)?;
    let ids = expression!(g, add(mul(rows, [row_len as i32]), columns));
    let ids = g.flatten(ids)?;

    let x = g.value(&table.reshape([table.len()])?)?;
    if updates.len() == 0 {
        return g.moved(table.element, x);
    }
    let updates = updates.reshape([updates.len()])?;
    let order = best_positions(g, &updates, 0, updates.len() as i64, is_max)?;
    let order = super::flip(g, order, 0)?;
    let source = g.value(&updates)?;
    let [ids, source] = [g.gather(ids, order)?, g.gather(source, order)?];
    let extremes = g.scatter(x, ids, source, 0)?;
    let result = if is_max { g.maximum(x, extremes)? } else { g.minimum(x, extremes)? };
    g.moved(table.element, result)
}

fn scatter_nd(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let (table, rows) = table_and_rows(g, n, 0)?;
    scatter_rows(g, n, &table, rows)
}

fn scatter_elements(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let axis = element_axis(n)?;
    let data = n.input(0)?;
    let indices = n.input(1)?;
    let ids = g.value(indices)?;
    let mut flat = g.scalar(0);
    for (other, &size) in data.shape.iter().enumerate() {
        let coordinate = if other == axis {
            checked(g, ids, size)?
        } else {
            positions(g, &indices.shape, other)?
        };
        flat = expression!(g, add(mul(flat, [size as i32]), coordinate));
    }
    scatter_rows(g, n, &data.reshape([data.len()])?, flat)
}

fn tensor_scatter(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let cache = n.input(0)?;
    let update = n.input(1)?;
    Node::expect_alike(cache, update)?;
    let axis = cache.axis(n.int("axis", -2)?)?;
    let (outer, size, inner) = shape::around(&cache.shape, axis);
    let fits = axis > 0
        && update.rank() == cache.rank()
        && shape::resized(&update.shape, axis, size) == cache.shape;
    ensure!(
        fits && update.shape[axis] <= size,
        "an update of {:?} does not fit a cache of {:?}",
        update.shape,
        cache.shape
    );

    let leading = &update.shape[..=axis];
    let mut places = positions(g, leading, axis)?;
    if let Some(starts) = n.optional(2) {
        let starts = g.value(&starts.reshape(along(axis + 1, 0, leading[0]))?)?;
        places = g.add(starts, places)?;
    }
    if n.choice("mode", &["linear", "circular"])? == "circular" {
        let size = g.scalar(size as i32);
        places = expression!(g, sub(places, mul(div_int(places, size), size)));
    }
    let places = checked(g, places, size)?;
    let sequences = g.arange(outer)?;
    let sequences = g.view(sequences, &shape::resized(leading, axis, 1))?;
    let rows = expression!(g, add(mul(sequences, [size as i32]), places));
    let table = g.value(&cache.reshape([outer * size, inner])?)?;
    let source = g.value(&update.reshape([leading, &[inner]].concat())?)?;
    let result = g.scatter(table, rows, source, 0)?;
    g.moved(cache.element, result)?.reshape(&cache.shape[..])
}

fn reverse_sequence(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let batch = input.axis(n.int("batch_axis", 1)?)?;
    let time = input.axis(n.int("time_axis", 0)?)?;
    ensure!(batch != time, "`batch_axis` is `time_axis`");
    let lens = indices(n, 1)?.reshape(along(input.rank(), batch, input.shape[batch]))?;
    let lens = super::checked_lengths(g, &lens, input.shape[time])?;
    let steps = positions(g, &input.shape, time)?;
    let ids = expression!(g, select(less(steps, lens), sub(sub(lens, 1), steps), steps));
    let ids = g.broadcast_to(ids, &input.shape)?;
    let x = g.value(input)?;
    let y = g.take_along_axis(x, ids, time as i64)?;
    g.moved(input.element, y)
}

/// Keys in the order of `x`, or in the opposite one, in which the two zeros are equal.
pub(super) fn sort_keys(g: &mut Builder<'_>, input: &Operand, is_reversed: bool) -> Result<Value> {
    let x = g.value(input)?;
    Ok(match (input.element.is_float(), is_reversed) {
        (true, false) => expression!(g, add(0.0, x)),
        (true, true) => expression!(g, sub(0.0, x)),
        (false, false) => x,
        (false, true) => expression!(g, bitwise_xor(x, [-1])),
    })
}

fn top_k(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Vec<Operand>> {
    let input = n.input(0)?;
    let axis = input.axis(n.int("axis", -1)?)? as i64;
    n.expect_given_once("k", 1)?;
    let k = match n.optional(1) {
        Some(k) => g.integer(k)?,
        None => n.required_int("k")?,
    };
    let ids = best_positions(g, input, axis, k, n.flag("largest", true)?)?;
    let x = g.value(input)?;
    let values = g.take_along_axis(x, ids, axis)?;
    Ok(vec![g.moved(input.element, values)?, g.moved(ElementType::I64, ids)?])
}

/// The positions of the `k` largest or smallest elements along an axis, from the most extreme on.
fn best_positions(
    g: &mut Builder<'_>,
    input: &Operand,
    axis: i64,
    k: i64,
    is_largest: bool,
) -> Result<Value> {
    let best = |g: &mut Builder<'_>, keys: Value, k: i64| -> Result<Value> {
        let keys = g.cast(keys, F32)?;
        Ok(g.apply_named("top_k", &[keys], &Attrs::new().with("k", k).with("axis", axis))?[1])
    };
    let keys = sort_keys(g, input, !is_largest)?;
    Ok(if input.element.is_float() {
        best(g, keys, k)?
    } else {
        // A radix sort on two halves, each of which is exact in f32.
        let low = expression!(g, bitwise_and(keys, 0xffff));
        let by_low = best(g, low, input.shape[axis as usize] as i64)?;
        let high = expression!(g, shift_right(keys, 16));
        let high = g.take_along_axis(high, by_low, axis)?;
        let by_high = best(g, high, k)?;
        g.take_along_axis(by_low, by_high, axis)?
    })
}

/// The row-major numbers of the elements that are not zero.
fn find_non_zero(g: &mut Builder<'_>, input: &Operand) -> Result<Vec<usize>> {
    let is_set = super::arithmetic::cast(g, input, ElementType::Bool)?;
    let is_set = g.evaluate(&is_set)?;
    Ok(is_set
        .values::<bool>()?
        .iter()
        .enumerate()
        .filter(|(_, is_set)| **is_set)
        .map(|(number, _)| number)
        .collect())
}

fn non_zero(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let found = find_non_zero(g, input)?;
    let axes = input.shape.iter().zip(shape::strides(&input.shape));
    let coordinates = axes
        .flat_map(|(size, stride)| found.iter().map(move |number| (number / stride % size) as i64));
    Ok(Operand::constant(ElementType::I64, narrow(&[input.rank(), found.len()], coordinates)?))
}

fn compress(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let input = n.input(0)?;
    let found = find_non_zero(g, n.input(1)?)?;
    let ids = g.constant(narrow(&[found.len()], found.iter().map(|&number| number as i64))?);
    let mut x = g.value(input)?;
    if n.optional_int("axis")?.is_none() {
        x = g.flatten(x)?;
    }
    let kept = g.take(x, ids, n.int("axis", 0)?)?;
    g.moved(input.element, kept)
}
