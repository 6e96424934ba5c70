//! Reductions, scans and softmax.

use super::functions::log1p;
use super::indexing::sort_keys;
use super::prelude::*;
use super::{Mapping, distinct_axes, flip, op, positions};

const REDUCE: &str = "axes keepdims noop_with_empty_axes";
const SEARCH: &str = "axis keepdims select_last_index";

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("ReduceSum", 1, 2, REDUCE, "`sum`", One(|g, n| reduce(g, n, sum))),
    op("ReduceMean", 1, 2, REDUCE, "`sum(x) / n`", One(reduce_mean)),
    op("ReduceSumSquare", 1, 2, REDUCE, "`sum(x * x)`", One(|g, n| reduce(g, n, |g, x| Ok(expression!(g, sum(mul(x, x))))))),
    op("ReduceL1", 1, 2, REDUCE, "`sum(abs(x))`", One(|g, n| reduce(g, n, |g, x| Ok(expression!(g, sum(abs(x))))))),
    op("ReduceL2", 1, 2, REDUCE, "`sqrt(sum(x * x))`, for floats", One(|g, n| reduce(g, n, |g, x| Ok(expression!(g, sqrt(sum(mul(x, x)))))))),
    op("ReduceLogSum", 1, 2, REDUCE, "`log(sum(x))`, for floats", One(|g, n| reduce(g, n, |g, x| Ok(expression!(g, log(sum(x))))))),
    op("ReduceLogSumExp", 1, 2, REDUCE, "`log(sum(exp(x - m))) + m`, where `m` is `max(x)` if that is finite, and otherwise 0", One(|g, n| reduce(g, n, log_sum_exp))),
    op("ReduceProd", 1, 2, REDUCE, "The last element of `CumProd`", One(|g, n| reduce(g, n, product))),
    op("ReduceMax", 1, 2, REDUCE, "`max`", One(|g, n| reduce_extreme(g, n, "max"))),
    op("ReduceMin", 1, 2, REDUCE, "`min`", One(|g, n| reduce_extreme(g, n, "min"))),
    op("ArgMax", 1, 1, SEARCH, "`argmax`. The two zeros tie", One(|g, n| search(g, n, false))),
    op("ArgMin", 1, 1, SEARCH, "`argmax` of `0 - x`", One(|g, n| search(g, n, true))),
    op("CumSum", 11, 2, "exclusive reverse", "For d = 1, 2, 4, …, each `x[i]` with i ≥ d becomes `x[i - d] + x[i]`", One(|g, n| cumulative(g, n, "add", 0))),
    op("CumProd", 26, 2, "exclusive reverse", "As `CumSum`, with `*`", One(|g, n| cumulative(g, n, "mul", 1))),
    op("LogCumSumExp", 29, 1, "axis", "As `CumSum`, with `maximum(p, q) + Log1p(exp(p = q ? 0 : -abs(p - q)))`", Float(log_cum_sum_exp)),
    op("Softmax", 1, 1, "axis", "`softmax`", Float(|g, n, _| along_rows(g, n, |g, x, axis| g.softmax(x, axis as i64)))),
    op("LogSoftmax", 1, 1, "axis", "With `d = x - max(x)`: `d - Log1p(sum(d = 0 ? 0 : exp(d)) + f32(the number of zeros in d - 1))`", Float(|g, n, _| along_rows(g, n, log_softmax))),
    op("Hardmax", 1, 1, "axis", "`argmax`", Float(|g, n, _| along_rows(g, n, hardmax))),
];

/// An input as a matrix with a row for each output of a reduction, and the shape of those outputs.
struct Rows {
    matrix: Operand,
    output_shape: Vec<usize>,
}

impl Rows {
    fn of(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Self> {
        let input = n.input(0)?;
        let mut axes = distinct_axes(&n.list(g, "axes", 1)?.unwrap_or_default(), input.rank())?;
        if axes.is_empty() && !n.flag("noop_with_empty_axes", false)? {
            axes = (0..input.rank()).collect();
        }
        let keeps_axes = n.flag("keepdims", true)?;
        let output_size = |axis: usize| {
            if axes.contains(&axis) { keeps_axes.then_some(1) } else { Some(input.shape[axis]) }
        };
        let output_shape: Vec<usize> = (0..input.rank()).filter_map(output_size).collect();
        let mut order: Vec<usize> = (0..input.rank()).collect();
        order.sort_by_key(|axis| axes.contains(axis));
        let moved = if order.is_sorted() {
            input.clone()
        } else {
            super::movement::permute(g, input, &order)?
        };
        let matrix = super::shapes::flatten(&moved, (input.rank() - axes.len()) as i64)?;
        Ok(Self { matrix, output_shape })
    }
}

fn reduce(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    of_rows: fn(&mut Builder<'_>, Value) -> Result<Value>,
) -> Result<Operand> {
    let rows = Rows::of(g, n)?;
    let x = g.value(&rows.matrix)?;
    g.arithmetic(rows.matrix.element, &[x], |g, x| of_rows(g, x[0]))?.reshape(rows.output_shape)
}

fn sum(g: &mut Builder<'_>, x: Value) -> Result<Value> {
    g.sum(x, 1)
}

fn reduce_mean(g: &mut Builder<'_>, n: &Node<'_>) -> Result<Operand> {
    let rows = Rows::of(g, n)?;
    let element = rows.matrix.element;
    let x = g.value(&rows.matrix)?;
    let total = g.sum(x, 1)?;
    let count = g.scalar_like(x, rows.matrix.shape[1] as i32)?;
    let mean = if element.is_float() {
        g.div(total, count)?
    } else {
        let floats = g.cast(x, F32)?;
        let estimate = g.sum(floats, 1)?;
        g.expect_near(total, estimate)?;
        g.div_int(total, count)?
    };
    g.computed(element, mean)?.reshape(rows.output_shape)
}

fn log_sum_exp(g: &mut Builder<'_>, x: Value) -> Result<Value> {
    let shape = g.shape(x)?;
    if shape[1] == 0 {
        return g.full(&shape[..1], f32::NEG_INFINITY);
    }
    let max = g.max(x, 1)?;
    let shift = expression!(g, select(less(abs(max), [f32::INFINITY]), max, 0.0));
    let column = g.reshape(shift, &[shape[0], 1])?;
    Ok(expression!(g, add(log(sum(exp(sub(x, column)))), shift)))
}

/// Multiplies neighbours from the end, level by level, which is the order of the scan's last element.
fn product(g: &mut Builder<'_>, mut x: Value) -> Result<Value> {
    let one = g.scalar_like(x, 1)?;
    loop {
        let len = g.shape(x)?[1];
        if len == 1 {
            return Ok(x);
        }
        let padding = [(len.max(2).next_multiple_of(2) - len) as i64, 0];
        let even = g.op("pad", &[x, one], &Attrs::new().with("padding", &padding[..]))?;
        let every_other =
            |start: i64| Attrs::new().with("axis", 1).with("start", start).with("step", 2);
        let left = g.op("slice", &[even], &every_other(0))?;
        let right = g.op("slice", &[even], &every_other(1))?;
        x = g.mul(left, right)?;
    }
}

fn reduce_extreme(g: &mut Builder<'_>, n: &Node<'_>, op: &str) -> Result<Operand> {
    let Rows { matrix, output_shape } = Rows::of(g, n)?;
    let element = matrix.element;
    let result = if matrix.shape[1] > 0 {
        let x = g.value(&matrix)?;
        let x = if element == ElementType::Bool { g.cast(x, I32)? } else { x };
        g.op(op, &[x], &Attrs::new())?
    } else if element.is_float() {
        g.full(&output_shape, if op == "max" { f32::NEG_INFINITY } else { f32::INFINITY })?
    } else if element == ElementType::I64 {
        return Err(Error::unsupported(
            "the result of an empty int64 axis does not fit in 32 bits, which is the limit",
        ));
    } else {
        g.full(
            &output_shape,
            if op == "max" { *element.range().start() } else { *element.range().end() },
        )?
    };
    let result = g.cast(result, element.dtype().widened())?;
    g.moved(element, result)?.reshape(output_shape)
}

fn search(g: &mut Builder<'_>, n: &Node<'_>, is_least: bool) -> Result<Operand> {
    let input = n.input(0)?;
    let axis = input.axis(n.int("axis", 0)?)?;
    let attrs = Attrs::new().with("axis", axis).with("keepdims", n.flag("keepdims", true)?);
    let keys = sort_keys(g, input, is_least)?;
    let found = if n.flag("select_last_index", false)? {
        let reversed = flip(g, keys, axis)?;
        let from_end = g.op("argmax", &[reversed], &attrs)?;
        expression!(g, sub([input.shape[axis] as i32 - 1], from_end))
    } else {
        g.op("argmax", &[keys], &attrs)?
    };
    g.moved(ElementType::I64, found)
}

/// An inclusive scan by Hillis and Steele's method. An element's bits depend only on those before it.
fn scan(
    g: &mut Builder<'_>,
    mut x: Value,
    axis: usize,
    combine: impl Fn(&mut Builder<'_>, Value, Value) -> Result<Value>,
) -> Result<Value> {
    let size = g.shape(x)?[axis] as i64;
    let axis = axis as i64;
    let mut distance = 1;
    while distance < size {
        let done = g.slice(x, axis, 0, distance)?;
        let earlier = g.slice(x, axis, 0, size - distance)?;
        let later = g.slice(x, axis, distance, size)?;
        let combined = combine(g, earlier, later)?;
        x = g.concat(&[done, combined], axis)?;
        distance *= 2;
    }
    Ok(x)
}

fn cumulative(g: &mut Builder<'_>, n: &Node<'_>, op: &str, identity: i32) -> Result<Operand> {
    let input = n.input(0)?;
    let axis = input.axis(g.integer(n.input(1)?)?)?;
    let is_reversed = n.flag("reverse", false)?;
    let mut x = g.value(input)?;
    if is_reversed {
        x = flip(g, x, axis)?;
    }
    if n.flag("exclusive", false)? {
        let mut padding = vec![0i64; 2 * input.rank()];
        padding[axis] = 1;
        padding[input.rank() + axis] = -1;
        let identity = g.scalar_like(x, identity)?;
        x = g.op("pad", &[x, identity], &Attrs::new().with("padding", &padding[..]))?;
    }
    g.arithmetic(input.element, &[x], |g, x| {
        let y = if op == "add" && g.ty(x[0])?.dtype() == I32 {
            g.cumsum(x[0], axis as i64)?
        } else {
            scan(g, x[0], axis, |g, a, b| g.op(op, &[a, b], &Attrs::new()))?
        };
        if is_reversed { flip(g, y, axis) } else { Ok(y) }
    })
}

fn log_cum_sum_exp(g: &mut Builder<'_>, n: &Node<'_>, x: Value) -> Result<Value> {
    scan(g, x, n.input(0)?.axis(n.int("axis", 0)?)?, |g, a, b| {
        let ratio = expression!(g, exp(select(equal(a, b), 0.0, neg(abs(sub(a, b))))));
        let log = log1p(g, ratio)?;
        Ok(expression!(g, add(maximum(a, b), log)))
    })
}

/// Applies `build` along the node's axis. Before opset 13, that axis and all the later ones count as one.
fn along_rows(
    g: &mut Builder<'_>,
    n: &Node<'_>,
    build: fn(&mut Builder<'_>, Value, usize) -> Result<Value>,
) -> Result<Value> {
    let input = n.input(0)?;
    let axis = n.int("axis", if n.opset < 13 { 1 } else { -1 })?;
    let (rows, axis) = if n.opset < 13 {
        (super::shapes::flatten(input, axis)?, 1)
    } else {
        (input.clone(), input.axis(axis)?)
    };
    let x = g.value(&rows)?;
    let y = if input.len() == 0 { x } else { build(g, x, axis)? };
    g.view(y, &input.shape)
}

/// Unlike the op `log_softmax`, this leaves the maximum's 1 out of the sum, so a result near 0 keeps its precision.
pub(super) fn log_softmax(g: &mut Builder<'_>, x: Value, axis: usize) -> Result<Value> {
    let along = Attrs::new().with("axis", axis).with("keepdims", true);
    let max = g.op("max", &[x], &along)?;
    let shifted = g.sub(x, max)?;
    let is_max = expression!(g, equal(shifted, 0.0));
    let smaller = expression!(g, select(is_max, 0.0, exp(shifted)));
    let smaller = g.op("sum", &[smaller], &along)?;
    let ties = expression!(g, select(is_max, 1, 0));
    let ties = g.op("sum", &[ties], &along)?;
    let other_ties = expression!(g, sub(ties, 1));
    let other_ties = g.cast(other_ties, F32)?;
    let rest = g.add(smaller, other_ties)?;
    let log = log1p(g, rest)?;
    g.sub(shifted, log)
}

fn hardmax(g: &mut Builder<'_>, x: Value, axis: usize) -> Result<Value> {
    let keys = expression!(g, add(0.0, x));
    let best = g.op("argmax", &[keys], &Attrs::new().with("axis", axis).with("keepdims", true))?;
    let shape = g.shape(x)?;
    let places = positions(g, &shape, axis)?;
    Ok(expression!(g, select(equal(places, best), 1.0, 0.0)))
}
