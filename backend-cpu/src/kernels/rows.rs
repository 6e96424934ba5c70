//! Kernels that take one row at a time: reductions, softmax and norms.
//!
//! The fused ones do their decompositions' operations in the same order, while the row is in cache.

use isobit_core::float::{from_rank, rank};
use isobit_core::{Call, DType, register_kernel};
use isobit_ops::functions::{CutExp, Exp, Function, Log};

use super::lanes::{largest, max, sum};
use super::split;
use crate::simd::Simd;
use crate::work::Word;
use crate::{Task, Work};

/// Runs `f` on each row of the first input and the `width` outputs that it gives.
fn rows<S: Simd, A: Word, R: Word>(
    simd: S,
    call: &Call,
    width: usize,
    f: impl Fn(&Task<'_>, &[A], &mut [R]) + Send + Sync + 'static,
) -> Work {
    let n = call.inputs()[0].row_len();
    split(call.outputs()[0].len() / width, 2 * n, width, move |task, rows, out| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, out) in rows.zip(out.chunks_exact_mut(width)) {
                    f(task, &task.input(0)[row * n..][..n], out);
                }
            },
        );
    })
}

/// A kernel that gives one value for each row.
macro_rules! reduce {
    ($simd:expr, $call:expr, |$row:ident: $ty:ty| $value:expr) => {
        rows(
            $simd,
            $call,
            1,
            #[inline(always)]
            move |_, $row: &[$ty], out| out[0] = $value,
        )
    };
}

/// A kernel that gives a row for each row.
macro_rules! map_rows {
    ($simd:expr, $call:expr, |$task:pat_param, $row:ident, $out:ident| $body:block) => {
        rows(
            $simd,
            $call,
            $call.inputs()[0].row_len(),
            #[inline(always)]
            move |$task, $row: &[f32], $out: &mut [f32]| $body,
        )
    };
}

fn is_int(call: &Call) -> bool {
    call.inputs()[0].dtype() == DType::I32
}

/// The first index of the largest `key`.
#[inline(always)]
fn first_largest<T: Copy>(row: &[T], key: impl Fn(T) -> i32 + Copy) -> i32 {
    const BLOCK: usize = 256;
    let (mut best, mut start) = (i32::MIN, 0);
    for (block, values) in row.chunks(BLOCK).enumerate() {
        let top = largest(values, key);
        (best, start) = if top > best { (top, block * BLOCK) } else { (best, start) };
    }
    (start + row[start..].iter().take_while(|&&x| key(x) != best).count()) as i32
}

/// Writes `F(x - max)` for each value, and gives the maximum and the sum.
#[inline(always)]
fn powers<S: Simd, F: Function>(simd: S, row: &[f32], out: &mut [f32]) -> (f32, f32) {
    let max = max(row);
    for (out, &x) in out.iter_mut().zip(row) {
        *out = F::eval(&S::MACHINE, x - max);
    }
    (max, sum(simd, out, |x| x))
}

fn softmax<S: Simd>(simd: S, call: &Call) -> Work {
    map_rows!(simd, call, |_, row, out| {
        let (_, total) = powers::<S, Exp>(simd, row, out);
        out.iter_mut().for_each(|power| *power /= total);
    })
}

fn log_softmax<S: Simd>(simd: S, call: &Call) -> Work {
    map_rows!(simd, call, |_, row, out| {
        let (max, total) = powers::<S, CutExp>(simd, row, out);
        let log_total = Log::eval(&S::MACHINE, total);
        for (out, &x) in out.iter_mut().zip(row) {
            *out = (x - max) - log_total;
        }
    })
}

fn rms_norm<S: Simd>(simd: S, call: &Call, eps: f32) -> Work {
    map_rows!(simd, call, |task, row, out| {
        let rms = (sum(simd, row, |x| x * x) / row.len() as f32 + eps).sqrt();
        for ((out, &x), &weight) in out.iter_mut().zip(row).zip(task.input::<f32>(1)) {
            *out = x / rms * weight;
        }
    })
}

fn layer_norm<S: Simd>(simd: S, call: &Call, eps: f32) -> Work {
    map_rows!(simd, call, |task, row, out| {
        let mean = sum(simd, row, |x| x) / row.len() as f32;
        let rms = (sum(simd, row, |x| (x - mean) * (x - mean)) / row.len() as f32 + eps).sqrt();
        let parameters = task.input::<f32>(1).iter().zip(task.input::<f32>(2));
        for ((out, &x), (&weight, &bias)) in out.iter_mut().zip(row).zip(parameters) {
            *out = (x - mean) / rms * weight + bias;
        }
    })
}

fn mul_sum<S: Simd>(simd: S, call: &Call) -> Work {
    let n = call.inputs()[0].row_len();
    let work = split(call.outputs()[0].len(), n, 1, move |task, rows, out: &mut [f32]| {
        let products = task.scratch::<f32>(n);
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, out) in rows.zip(out) {
                    let pairs = task.input::<f32>(0)[row * n..]
                        .iter()
                        .zip(&task.input::<f32>(1)[row * n..]);
                    products.iter_mut().zip(pairs).for_each(|(product, (a, b))| *product = a * b);
                    *out = sum(simd, products, |x| x);
                }
            },
        );
    });
    work.with_scratch(n * size_of::<f32>())
}

fn cumsum<S: Simd>(simd: S, call: &Call) -> Work {
    rows(simd, call, call.inputs()[0].row_len(), |_, row: &[i32], out: &mut [i32]| {
        let mut total = 0i32;
        for (out, &x) in out.iter_mut().zip(row) {
            total = total.wrapping_add(x);
            *out = total;
        }
    })
}

register_kernel! {
    kernel!("sum", |s, call| if is_int(call) {
        reduce!(s, call, |row: i32| row.iter().copied().fold(0, i32::wrapping_add))
    } else {
        reduce!(s, call, |row: f32| sum(s, row, |x| x))
    }),
    kernel!("max", |s, call| if is_int(call) {
        reduce!(s, call, |row: i32| largest(row, |x| x))
    } else {
        reduce!(s, call, |row: f32| max(row))
    }),
    kernel!("min", |s, call| if is_int(call) {
        reduce!(s, call, |row: i32| !largest(row, |x| !x))
    } else {
        reduce!(s, call, |row: f32| -from_rank(largest(row, |x| rank(-x))))
    }),
    kernel!("argmax", |s, call| if is_int(call) {
        reduce!(s, call, |row: i32| first_largest(row, |x| x))
    } else {
        reduce!(s, call, |row: f32| first_largest(row, rank))
    }),
    kernel!("mul_sum", |s, call| mul_sum(s, call)),
    kernel!("cumsum", |s, call| cumsum(s, call)),
    kernel!("softmax", |s, call| softmax(s, call)),
    kernel!("log_softmax", |s, call| log_softmax(s, call)),
    kernel!("rms_norm", |s, call| rms_norm(s, call, call.attr("eps")?)),
    kernel!("layer_norm", |s, call| layer_norm(s, call, call.attr("eps")?)),
}
