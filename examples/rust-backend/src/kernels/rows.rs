//! Rules 4 and 7: ops along an axis, which the builder has made the last.

use std::cmp::Reverse;

use bytemuck::Pod;
use isobit::DType::{F32, I32};
use isobit::Result;
use isobit::extend::{Lowering, Site};

use super::number::{maximum, minimum, rank};
use super::{decline, lowering};

pub(super) fn reduce(site: &Site<'_>) -> Result<Lowering> {
    let (op, input) = (site.call().op().name(), &site.call().inputs()[0]);
    let n = input.row_len();
    Ok(match (op, input.dtype()) {
        ("sum", F32) => each_row(n, sum),
        ("sum", I32) => fold(n, 0, i32::wrapping_add),
        ("max", F32) => fold(n, f32::NEG_INFINITY, maximum),
        ("max", I32) => fold(n, i32::MIN, i32::max),
        ("min", F32) => fold(n, f32::INFINITY, minimum),
        ("min", I32) => fold(n, i32::MAX, i32::min),
        ("argmax", F32) => each_row(n, |row| argmax(row.iter().copied().map(rank))),
        ("argmax", I32) => each_row(n, |row| argmax(row.iter().copied())),
        (_, dtype) => return Err(decline(dtype)),
    })
}

pub(super) fn cumsum(site: &Site<'_>) -> Result<Lowering> {
    let n = site.call().inputs()[0].row_len();
    Ok(lowering(move |mut io| {
        for (y, x) in io.output(0).chunks_mut(n).zip(io.input(0).chunks(n)) {
            let mut total = 0i32;
            for (y, &x) in y.iter_mut().zip(x) {
                total = total.wrapping_add(x);
                *y = total;
            }
        }
    }))
}

pub(super) fn top_k(site: &Site<'_>) -> Result<Lowering> {
    let (n, k) = (site.call().inputs()[0].row_len(), site.call().outputs()[0].row_len());
    let lowering = lowering(move |mut io| {
        let (values, indices, order) = (io.output(0), io.output(1), io.output::<i32>(2));
        let outputs = values.chunks_mut(k).zip(indices.chunks_mut(k));
        for (row, (values, indices)) in io.input::<f32>(0).chunks(n).zip(outputs) {
            order.iter_mut().zip(0..).for_each(|(slot, i)| *slot = i);
            order.sort_unstable_by_key(|&i| (Reverse(rank(row[i as usize])), i));
            indices.copy_from_slice(&order[..k]);
            values.iter_mut().zip(indices).for_each(|(value, i)| *value = row[*i as usize]);
        }
    });
    Ok(lowering.with_scratch(n * size_of::<i32>()))
}

/// Rule 4.
pub(super) fn sum(values: &[f32]) -> f32 {
    if values.len() > 1024 {
        return sum(&values.chunks(1024).map(sum).collect::<Vec<_>>());
    }
    let mut lanes = [0.0; 32];
    for values in values.chunks(32) {
        lanes.iter_mut().zip(values).for_each(|(lane, x)| *lane += x);
    }
    for width in [16, 8, 4, 2, 1] {
        for j in 0..width {
            lanes[j] += lanes[j + width];
        }
    }
    lanes[0]
}

fn argmax(ranks: impl Iterator<Item = i32>) -> i32 {
    ranks.zip(0..).max_by_key(|&(rank, i)| (rank, Reverse(i))).map_or(0, |(_, i)| i)
}

fn fold<T: Pod + Send + Sync>(
    n: usize,
    first: T,
    f: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Lowering {
    each_row(n, move |row| row.iter().copied().fold(first, &f))
}

fn each_row<X: Pod, Y: Pod>(n: usize, f: impl Fn(&[X]) -> Y + Send + Sync + 'static) -> Lowering {
    lowering(move |mut io| {
        // Not `chunks`, since `sum` takes rows of no elements.
        let x = io.input(0);
        for (row, y) in io.output(0).iter_mut().enumerate() {
            *y = f(&x[row * n..][..n]);
        }
    })
}
