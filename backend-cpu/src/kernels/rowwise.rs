//! Kernels along the last axis: reductions, softmax and the norms. One thread computes each row.
//!
//! A fused kernel does its decomposition's operations in the same order, in several passes while the row is in cache.

use isobit_core::float::{from_rank, rank};
use isobit_core::{Call, register_kernel};
use isobit_ops::functions::{CutExp, Exp, Function, Log};

use super::NumberType;
use super::partition::parallel_for;
use super::reduce::{argmax, max, max_key, sum};
use crate::simd::{Simd, map_function};
use crate::work::Word;
use crate::{Task, Work};

/// Calls `body` with each row of input 0, and that row's `outputs_per_row` elements of the output.
fn for_each_row<S: Simd, A: Word, R: Word>(
    simd: S,
    call: &Call,
    outputs_per_row: usize,
    body: impl Fn(&Task<'_>, &[A], &mut [R]) + Send + Sync + 'static,
) -> Work {
    let row_len = call.inputs()[0].row_len();
    let rows = call.outputs()[0].len() / outputs_per_row;
    parallel_for(rows, 2 * row_len, outputs_per_row, move |task, rows, out| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, out) in rows.zip(out.chunks_exact_mut(outputs_per_row)) {
                    body(task, &task.input(0)[row * row_len..][..row_len], out);
                }
            },
        );
    })
}

/// Work that reduces each row to one value, with one expression for rows of f32 and one for rows of i32.
///
/// This and `map_rows!` are macros so that they can mark the closures `#[inline(always)]`.
macro_rules! reduce_rows {
    ($simd:expr, $call:expr, $row:ident, f32: $on_f32:expr, i32: $on_i32:expr) => {
        match NumberType::of($call.inputs()[0].dtype())? {
            NumberType::F32 => for_each_row(
                $simd,
                $call,
                1,
                #[inline(always)]
                move |_, $row: &[f32], out| out[0] = $on_f32,
            ),
            NumberType::I32 => for_each_row(
                $simd,
                $call,
                1,
                #[inline(always)]
                move |_, $row: &[i32], out| out[0] = $on_i32,
            ),
        }
    };
}

/// Work that maps each row of f32 to a row of the same length.
macro_rules! map_rows {
    ($simd:expr, $call:expr, |$task:pat_param, $row:ident, $out:ident| $body:block) => {
        for_each_row(
            $simd,
            $call,
            $call.inputs()[0].row_len(),
            #[inline(always)]
            move |$task, $row: &[f32], $out: &mut [f32]| $body,
        )
    };
}

/// Writes `E(x - max)` for each `x` of the row, where `E` is an exponential. Returns `max` and the sum of the results.
#[inline(always)]
fn shifted_exp<S: Simd, E: Function>(simd: S, row: &[f32], out: &mut [f32]) -> (f32, f32) {
    let max = max(row);
    map_function::<S, E>(row, |x| x - max, out);
    (max, sum(simd, out, |x| x))
}

fn softmax<S: Simd>(simd: S, call: &Call) -> Work {
    map_rows!(simd, call, |_, row, out| {
        let (_, total) = shifted_exp::<S, Exp>(simd, row, out);
        for out in out {
            *out /= total;
        }
    })
}

fn log_softmax<S: Simd>(simd: S, call: &Call) -> Work {
    map_rows!(simd, call, |_, row, out| {
        let (max, total) = shifted_exp::<S, CutExp>(simd, row, out);
        let log_total = Log::eval(&S::MACHINE, total);
        for (out, &x) in out.iter_mut().zip(row) {
            *out = (x - max) - log_total;
        }
    })
}

fn rms_norm<S: Simd>(simd: S, call: &Call, eps: f32) -> Work {
    map_rows!(simd, call, |task, row, out| {
        let mean_square = sum(simd, row, |x| x * x) / row.len() as f32;
        let rms = (mean_square + eps).sqrt();
        for ((out, &x), &weight) in out.iter_mut().zip(row).zip(task.input::<f32>(1)) {
            *out = x / rms * weight;
        }
    })
}

fn layer_norm<S: Simd>(simd: S, call: &Call, eps: f32) -> Work {
    map_rows!(simd, call, |task, row, out| {
        let mean = sum(simd, row, |x| x) / row.len() as f32;
        let variance = sum(simd, row, |x| (x - mean) * (x - mean)) / row.len() as f32;
        let deviation = (variance + eps).sqrt();
        let parameters = task.input::<f32>(1).iter().zip(task.input::<f32>(2));
        for ((out, &x), (&weight, &bias)) in out.iter_mut().zip(row).zip(parameters) {
            *out = (x - mean) / deviation * weight + bias;
        }
    })
}

/// `sum(a * b)` for each row. The products are rounded and then added by rule 4 (sum), so this is not a dot product.
fn mul_sum<S: Simd>(simd: S, call: &Call) -> Work {
    let row_len = call.inputs()[0].row_len();
    let rows = call.outputs()[0].len();
    let work = parallel_for(rows, row_len, 1, move |task, rows, out: &mut [f32]| {
        let products = task.scratch::<f32>(row_len);
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, out) in rows.zip(out) {
                    let a = &task.input::<f32>(0)[row * row_len..];
                    let b = &task.input::<f32>(1)[row * row_len..];
                    for (product, (a, b)) in products.iter_mut().zip(a.iter().zip(b)) {
                        *product = a * b;
                    }
                    *out = sum(simd, products, |x| x);
                }
            },
        );
    });
    work.with_scratch(row_len * size_of::<f32>())
}

fn cumsum<S: Simd>(simd: S, call: &Call) -> Work {
    for_each_row(simd, call, call.inputs()[0].row_len(), |_, row: &[i32], out: &mut [i32]| {
        let mut total = 0i32;
        for (out, &x) in out.iter_mut().zip(row) {
            total = total.wrapping_add(x);
            *out = total;
        }
    })
}

register_kernel! {
    kernel!("sum", |simd, call| reduce_rows!(simd, call, row,
        f32: sum(simd, row, |x| x),
        i32: row.iter().copied().fold(0, i32::wrapping_add)
    )),
    kernel!("max", |simd, call| reduce_rows!(simd, call, row,
        f32: max(row),
        i32: max_key(row, |x| x)
    )),
    // Negation reverses the order of floats, and bitwise NOT reverses that of integers without overflow.
    kernel!("min", |simd, call| reduce_rows!(simd, call, row,
        f32: -from_rank(max_key(row, |x| rank(-x))),
        i32: !max_key(row, |x| !x)
    )),
    kernel!("argmax", |simd, call| reduce_rows!(simd, call, row,
        f32: argmax(row, rank),
        i32: argmax(row, |x| x)
    )),
    kernel!("mul_sum", |simd, call| mul_sum(simd, call)),
    kernel!("cumsum", |simd, call| cumsum(simd, call)),
    kernel!("softmax", |simd, call| softmax(simd, call)),
    kernel!("log_softmax", |simd, call| log_softmax(simd, call)),
    kernel!("rms_norm", |simd, call| rms_norm(simd, call, call.attr("eps")?)),
    kernel!("layer_norm", |simd, call| layer_norm(simd, call, call.attr("eps")?)),
}
