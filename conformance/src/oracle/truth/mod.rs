//! Each op in f64, from its textbook definition, to check the reference.
//!
//! Nothing here is shared with the ops or the reference: not a shape rule, an index map or a
//! decomposition. It works on a call as the user wrote it, so it also checks the builder's rewrites.

#![allow(
    clippy::disallowed_methods,
    reason = "the platform's functions are the independent source"
)]

mod draws;
mod fused;
mod indexing;
mod paged;
mod training;
mod windows;

use isobit_core::{Attrs, DType, Tensor};

use super::numbers;

#[derive(Clone)]
struct Array {
    shape: Vec<usize>,
    values: Vec<f64>,
}

impl Array {
    /// The element at an index that is aligned at the last axis, broadcasting.
    fn at(&self, index: &[usize]) -> f64 {
        let index = &index[index.len() - self.shape.len()..];
        self.values[index
            .iter()
            .zip(&self.shape)
            .fold(0, |flat, (&i, &size)| flat * size + if size == 1 { 0 } else { i })]
    }

    /// The elements along one axis, through `index`.
    fn line(&self, index: &[usize], axis: usize) -> Vec<f64> {
        let mut index = index.to_vec();
        let element = |i| {
            index[axis] = i;
            self.at(&index)
        };
        (0..self.shape[axis]).map(element).collect()
    }
}

fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = vec![0; shape.len()];
        for (i, size) in index.iter_mut().zip(shape).rev() {
            (*i, flat) = (flat % size, flat / size);
        }
        index
    })
}

/// The true value of a function of rule 6 or an activation.
pub(crate) fn function(name: &str) -> Option<fn(f64) -> f64> {
    Some(match name {
        "exp" => f64::exp,
        "log" => f64::ln,
        "tanh" => f64::tanh,
        "erf" => libm::erf,
        "sin" => f64::sin,
        "cos" => f64::cos,
        "atan" => f64::atan,
        "sqrt" => f64::sqrt,
        "sigmoid" => |x| 1.0 / (1.0 + (-x).exp()),
        "silu" => |x| x / (1.0 + (-x).exp()),
        "relu" => |x| if x < 0.0 { 0.0 } else { x },
        _ => return None,
    })
}

/// The true outputs, which have the types of `outputs`. `None` if f64 does not decide them.
pub(crate) fn truth(
    op: &str,
    inputs: &[Tensor],
    attrs: &Attrs,
    outputs: &[Tensor],
) -> Option<Vec<Vec<f64>>> {
    truth_at(op, inputs, &inputs.iter().map(numbers).collect::<Vec<_>>(), attrs, outputs)
}

/// [`truth`], with other `values` in the inputs.
pub(crate) fn truth_at(
    op: &str,
    inputs: &[Tensor],
    values: &[Vec<f64>],
    attrs: &Attrs,
    outputs: &[Tensor],
) -> Option<Vec<Vec<f64>>> {
    let array = |(tensor, values): (&Tensor, &Vec<f64>)| Array {
        shape: tensor.shape().to_vec(),
        values: values.clone(),
    };
    let x: Vec<_> = inputs.iter().zip(values).map(array).collect();
    let one = |(which, output): (usize, &Tensor)| {
        let shape = output.shape();
        if op == "chain" {
            return chain(attrs.get("program").ok()?, &x, inputs[0].dtype(), output);
        }
        if ["linears", "linear_chain", "linear_transpose", "paged_rope_write"].contains(&op) {
            return fused::output(op, &x, attrs, which, output);
        }
        if let Some(product) = op.strip_suffix("_chain") {
            let values = indices(shape).map(|index| element(product, &x[..2], attrs, &index));
            let product = Array { shape: shape.to_vec(), values: values.collect::<Option<_>>()? };
            let operands = [&[product], &x[2..]].concat();
            return chain(attrs.get("program").ok()?, &operands, DType::F32, output);
        }
        if op == "reshape" {
            return Some(x[0].values.clone());
        }
        training::output(op, &x, attrs, inputs[0].dtype(), which)
            .or_else(|| elementwise(op, &x, attrs, inputs[0].dtype(), output))
            .or_else(|| reduction(op, &x[0], attrs, inputs[0].dtype()))
            .or_else(|| along_axis(op, &x, attrs, shape, which))
            .or_else(|| indices(shape).map(|index| element(op, &x, attrs, &index)).collect())
    };
    outputs.iter().enumerate().map(one).collect()
}

fn axis(attrs: &Attrs, default: i64, rank: usize) -> usize {
    attrs.get("axis").unwrap_or(default).rem_euclid(rank as i64) as usize
}

/// An attribute that is one integer or several.
fn integers(attrs: &Attrs, name: &str) -> Option<Vec<i64>> {
    let several = attrs.get::<&[i64]>(name).map(<[_]>::to_vec);
    several.or_else(|_| attrs.get(name).map(|one| vec![one])).ok()
}

/// Ranks NaN highest and -0 below +0.
fn descending(line: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..line.len()).collect();
    let key = |i: usize| if line[i].is_nan() { f64::NAN.abs() } else { line[i] };
    order.sort_by(|&i, &j| key(j).total_cmp(&key(i)));
    order
}

fn max(line: &[f64]) -> f64 {
    line.iter().fold(f64::NEG_INFINITY, |max, &x| if x > max || x.is_nan() { x } else { max })
}

/// Links that all compute in the first input's kind of number, of which only the last may be a cast.
fn chain(program: &str, x: &[Array], from: DType, output: &Tensor) -> Option<Vec<f64>> {
    let mut values = x.to_vec();
    for link in program.split(';') {
        let (op, words) = link.strip_suffix(')')?.split_once('(')?;
        let operands = words.split(',').filter_map(|word| values.get(word.parse::<usize>().ok()?));
        let mut attrs = Attrs::new();
        for (name, value) in words.split(',').filter_map(|word| word.split_once('=')) {
            attrs = attrs.with(name, value);
        }
        let result = elementwise(op, &operands.cloned().collect::<Vec<_>>(), &attrs, from, output)?;
        values.push(Array { shape: output.shape().to_vec(), values: result });
    }
    values.pop().map(|last| last.values)
}

fn elementwise(
    op: &str,
    x: &[Array],
    attrs: &Attrs,
    from: DType,
    output: &Tensor,
) -> Option<Vec<f64>> {
    let (to, integer) = (output.dtype(), from == DType::I32);
    let unary = function(op);
    let element = |index: Vec<usize>| {
        let [a, b, c] = [0, 1, 2].map(|input| x.get(input).map_or(0.0, |x| x.at(&index)));
        let (i, j, count) = (a as i64, b as i64, (b as i64).rem_euclid(32));
        let (wrap, unsigned) =
            (|n: i64| f64::from(n as i32), |n: i64| n.rem_euclid(1 << 32) as u64);
        Some(match op {
            "add" if integer => wrap(i + j),
            "sub" if integer => wrap(i - j),
            "mul" if integer => wrap(i * j),
            "neg" if integer => wrap(-i),
            "abs" if integer => wrap(i.abs()),
            "add" => a + b,
            "sub" => a - b,
            "mul" => a * b,
            "div" => a / b,
            "div_int" => wrap(i.checked_div(j).unwrap_or(0)),
            "pow" => a.powf(b),
            "round" => match attrs.get("mode").unwrap_or("nearest") {
                "floor" => a.floor(),
                "ceil" => a.ceil(),
                "trunc" => a.trunc(),
                _ => a.round_ties_even(),
            },
            "fma" => a * b + c,
            "neg" => -a,
            "abs" => a.abs(),
            "maximum" => max(&[a, b]),
            "minimum" => -max(&[-a, -b]),
            "equal" => (a == b).into(),
            "not_equal" => (a != b).into(),
            "less" => (a < b).into(),
            "less_equal" => (a <= b).into(),
            "greater" => (a > b).into(),
            "greater_equal" => (a >= b).into(),
            "select" => [c, b][a as usize],
            "bitwise_and" => wrap(i & j),
            "bitwise_or" => wrap(i | j),
            "bitwise_xor" => wrap(i ^ j),
            "shift_left" => wrap(i << count),
            "shift_right" => wrap(i >> count),
            "shift_right_logical" => wrap((unsigned(i) >> count) as i64),
            "mul_high" => wrap(((unsigned(i) * unsigned(j)) >> 32) as i64),
            "bitcast" if integer => f32::from_bits(i as u32).into(),
            "bitcast" => wrap(if a.is_nan() { 0x7fc0_0000 } else { (a as f32).to_bits().into() }),
            "cast" if to == DType::Bool => (a != 0.0).into(),
            "cast" if to == DType::I32 => {
                if a.is_nan() {
                    0.0
                } else {
                    a.trunc().clamp(i32::MIN.into(), i32::MAX.into())
                }
            }
            "cast" | "copy" | "broadcast_to" => a,
            "leaky_relu" if a > 0.0 => a,
            "leaky_relu" => a * f64::from(attrs.get("negative_slope").unwrap_or(0.01f32)),
            "gelu" if attrs.has("approximate") => {
                0.5 * a
                    * (1.0
                        + ((2.0 / std::f64::consts::PI).sqrt() * (a + 0.044715 * a.powi(3))).tanh())
            }
            "gelu" => 0.5 * a * libm::erfc(-a / std::f64::consts::SQRT_2),
            _ => unary?(a),
        })
    };
    let fits = x.iter().all(|x| {
        x.shape.iter().rev().zip(output.shape().iter().rev()).all(|(&a, &b)| a == b || a == 1)
            && x.shape.len() <= output.shape().len()
    });
    if fits { indices(output.shape()).map(element).collect() } else { None }
}

fn reduction(op: &str, x: &Array, attrs: &Attrs, dtype: DType) -> Option<Vec<f64>> {
    let reduce: fn(&[f64]) -> f64 = match op {
        "sum" if dtype == DType::I32 => {
            |line| f64::from(line.iter().map(|&x| x as i64).sum::<i64>() as i32)
        }
        "sum" => |line| line.iter().sum(),
        "max" => max,
        "min" => |line| -max(&line.iter().map(|x| -x).collect::<Vec<_>>()),
        "argmax" => |line| descending(line)[0] as f64,
        _ => return None,
    };
    Some(reduce_lines(x, attrs, reduce))
}

fn reduce_lines(x: &Array, attrs: &Attrs, reduce: fn(&[f64]) -> f64) -> Vec<f64> {
    let rank = x.shape.len();
    let axes = integers(attrs, "axis").unwrap_or(vec![-1]);
    let kept: Vec<usize> = (0..rank)
        .filter(|&axis| !axes.iter().any(|a| a.rem_euclid(rank as i64) == axis as i64))
        .collect();
    let mut lines = vec![Vec::new(); kept.iter().map(|&axis| x.shape[axis]).product()];
    for (index, &value) in indices(&x.shape).zip(&x.values) {
        lines[kept.iter().fold(0, |flat, &axis| flat * x.shape[axis] + index[axis])].push(value);
    }
    lines.iter().map(|line| reduce(line)).collect()
}

/// Ops that turn each line along an axis into another.
fn along_axis(
    op: &str,
    x: &[Array],
    attrs: &Attrs,
    shape: &[usize],
    which: usize,
) -> Option<Vec<f64>> {
    let transform = |line: Vec<f64>| -> Option<Vec<f64>> {
        let (n, top) = (line.len() as f64, max(&line));
        let total = || line.iter().map(|x| (x - top).exp()).sum::<f64>();
        Some(match op {
            "softmax" => line
                .iter()
                .zip(std::iter::repeat(total()))
                .map(|(x, total)| (x - top).exp() / total)
                .collect(),
            "log_softmax" => line
                .iter()
                .zip(std::iter::repeat(total().ln()))
                .map(|(x, log)| x - top - log)
                .collect(),
            "top_k" => descending(&line).into_iter().map(|i| [line[i], i as f64][which]).collect(),
            "cumsum" => line
                .iter()
                .scan(0i64, |sum, &x| {
                    Some(f64::from((std::mem::replace(sum, *sum + x as i64) + x as i64) as i32))
                })
                .collect(),
            "rms_norm" | "layer_norm" => {
                let mean = if op == "layer_norm" { line.iter().sum::<f64>() / n } else { 0.0 };
                let eps = f64::from(attrs.get("eps").unwrap_or(1e-5f32));
                let deviation =
                    (line.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / n + eps).sqrt();
                let bias = |i: usize| x.get(2).map_or(0.0, |bias| bias.values[i]);
                line.iter()
                    .enumerate()
                    .map(|(i, value)| (value - mean) / deviation * x[1].values[i] + bias(i))
                    .collect()
            }
            _ => return None,
        })
    };
    transform(Vec::new())?;
    let axis = axis(attrs, -1, shape.len());
    let (inner, mut starts) = (shape[axis + 1..].iter().product::<usize>(), shape.to_vec());
    starts[axis] = 1;
    let mut output = vec![0.0; shape.iter().product()];
    for (number, start) in indices(&starts).enumerate() {
        for (i, value) in
            transform(x[0].line(&start, axis))?.into_iter().take(shape[axis]).enumerate()
        {
            output[(number / inner * shape[axis] + i) * inner + number % inner] = value;
        }
    }
    Some(output)
}

/// Ops defined one output element at a time.
fn element(op: &str, x: &[Array], attrs: &Attrs, index: &[usize]) -> Option<f64> {
    let moved = |axis: usize, to: usize| [&index[..axis], &[to], &index[axis + 1..]].concat();
    Some(match op {
        "matmul" => matmul(&x[0], &x[1], attrs, index),
        "linear_int8" => linear_int8(&x[0], &x[1], index)?,
        "attention" => attention(x, None, attrs, index),
        "masked_attention" => attention(&x[..3], Some(&x[3]), attrs, index),
        "paged_attention" => paged::attention(x, attrs, index),
        "paged_write" => paged::write(x, index),
        "random_bits" => {
            f64::from(draws::word(&x[0].line(index, index.len() - 1), index[index.len() - 1]) as i32)
        }
        "sample" => {
            let row = |x: &Array| x.line(&[index, &[0]].concat(), index.len());
            draws::sample(&row(&x[0]), &row(&x[1]), attrs)? as f64
        }
        "rope" => {
            let (last, half) = (index.len() - 1, x[0].shape[index.len() - 1] / 2);
            let pair = index[last] % half;
            let (a, b) = (x[0].at(&moved(last, pair)), x[0].at(&moved(last, pair + half)));
            let (cos, sin) = (x[1].at(&moved(last, pair)), x[2].at(&moved(last, pair)));
            if index[last] < half { a * cos - b * sin } else { a * sin + b * cos }
        }
        "gather" => {
            let (ids, rest) = index.split_at(x[1].shape.len());
            x[0].at(&[&[x[1].at(ids).rem_euclid(x[0].shape[0] as f64) as usize], rest].concat())
        }
        "transpose" => {
            let axes: &[i64] = attrs.get("axes").ok()?;
            x[0].at(&(0..index.len())
                .map(|from| Some(index[axes.iter().position(|&axis| axis == from as i64)?]))
                .collect::<Option<Vec<_>>>()?)
        }
        "slice" => {
            let (axis, start) = (axis(attrs, 0, index.len()), attrs.get::<i64>("start").ok()?);
            let start = if start < 0 { (start + x[0].shape[axis] as i64).max(0) } else { start };
            x[0].at(&moved(axis, start as usize + index[axis] * attrs.get::<usize>("step").ok()?))
        }
        "concat" => {
            let axis = axis(attrs, 0, index.len());
            let (part, i) = x
                .iter()
                .flat_map(|part| (0..part.shape[axis]).map(move |i| (part, i)))
                .nth(index[axis])?;
            part.at(&moved(axis, i))
        }
        "write" => {
            let axis = axis(attrs, 0, index.len());
            let inside =
                index[axis].checked_sub(x[2].values[0] as usize).filter(|&i| i < x[1].shape[axis]);
            inside.map_or_else(|| x[0].at(index), |i| x[1].at(&moved(axis, i)))
        }
        _ => windows::element(op, x, attrs, index)
            .or_else(|| indexing::element(op, x, attrs, index))?,
    })
}

fn matmul(a: &Array, b: &Array, attrs: &Attrs, index: &[usize]) -> f64 {
    let (mut batch, flag) = (index.to_vec(), |name| attrs.get(name).unwrap_or(false));
    let column = (b.shape.len() > 1).then(|| batch.pop()).flatten();
    let row = (a.shape.len() > 1).then(|| batch.pop()).flatten();
    let line = |x: &Array, fixed: Option<usize>, inner_first: bool| match fixed {
        None => x.values.clone(),
        Some(fixed) => {
            let rank = x.shape.len();
            x.line(
                &[&batch[batch.len() + 2 - rank..], &[fixed, fixed]].concat(),
                rank - 1 - usize::from(inner_first),
            )
        }
    };
    line(a, row, flag("transpose_a"))
        .iter()
        .zip(line(b, column, !flag("transpose_b")))
        .map(|(a, b)| a * b)
        .sum()
}

/// The product with `x` rounded to its blocks' steps. `None` where a step is not a normal f32.
fn linear_int8(x: &Array, weight: &Array, index: &[usize]) -> Option<f64> {
    let last = index.len() - 1;
    let row = x.line(index, last);
    let weights = weight.line(&[index[last], 0], 1);
    let mut total = 0.0;
    for (block, weights) in row.chunks(32).zip(weights.chunks(32)) {
        let step = max(&block.iter().map(|x| x.abs()).collect::<Vec<_>>()) / 127.0;
        if !weights.iter().all(|w| w.is_finite()) || (step != 0.0 && !(step as f32).is_normal()) {
            return None;
        }
        for (x, w) in block.iter().zip(weights).filter(|(x, _)| **x != 0.0) {
            total += (x / step).round_ties_even() * step * w;
        }
    }
    Some(total)
}

fn attention(x: &[Array], mask: Option<&Array>, attrs: &Attrs, index: &[usize]) -> f64 {
    let (q, k, v, rank) = (&x[0], &x[1], &x[2], index.len());
    let (batch, query, keys) =
        (&index[..rank.saturating_sub(3)], index[rank - 2], k.shape[rank - 2]);
    let kv_head = rank.checked_sub(3).map(|axis| index[axis] * k.shape[axis] / q.shape[axis]);
    let place = |key| [batch, kv_head.as_slice(), &[key, index[rank - 1]]].concat();
    let visible = match x.get(3) {
        Some(counts) => counts.at(&[batch, &[query]].concat()) as usize,
        None if attrs.has("causal") => {
            (0..keys).filter(|key| key + q.shape[rank - 2] <= query + keys).count()
        }
        None => keys,
    };
    let scale =
        f64::from(attrs.get("scale").unwrap_or((q.shape[rank - 1] as f64).sqrt().recip() as f32));
    let query = q.line(index, rank - 1);
    let score = |key| {
        let product: f64 =
            query.iter().zip(k.line(&place(key), rank - 1)).map(|(q, k)| q * k).sum();
        product * scale + mask.map_or(0.0, |mask| mask.at(&[&index[..rank - 1], &[key]].concat()))
    };
    let scores: Vec<f64> = (0..visible).map(score).collect();
    let top = max(&scores);
    if mask.is_some() && top == f64::NEG_INFINITY {
        return (0..keys).map(|key| 0.0 * v.at(&place(key))).sum();
    }
    let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
    scores
        .iter()
        .enumerate()
        .map(|(key, score)| (score - top).exp() / total * v.at(&place(key)))
        .sum()
}
