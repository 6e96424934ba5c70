//! RoPE in one pass, with its decomposition's four products and two sums.

use isobit_core::{Call, register_kernel};
use isobit_ops::shape::IndexMap;

use super::split;
use crate::Work;
use crate::simd::Simd;

fn rope<S: Simd>(simd: S, call: &Call) -> Work {
    let (x, table) = (&call.inputs()[0], &call.inputs()[1]);
    let (size, half) = (x.row_len(), table.row_len());
    let table_row =
        IndexMap::broadcast(&table.shape()[..table.rank() - 1], &x.shape()[..x.rank() - 1]);
    split(x.len() / size, size, size, move |task, rows, out: &mut [f32]| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, out) in rows.zip(out.chunks_exact_mut(size)) {
                    let (x, angles) =
                        (&task.input::<f32>(0)[row * size..], table_row.offset(row) * half);
                    let (cos, sin) =
                        (&task.input::<f32>(1)[angles..], &task.input::<f32>(2)[angles..]);
                    let (first, second) = out.split_at_mut(half);
                    rotate(&x[..half], &x[half..], cos, sin, first, second);
                }
            },
        );
    })
}

#[inline(always)]
fn rotate(a: &[f32], b: &[f32], cos: &[f32], sin: &[f32], first: &mut [f32], second: &mut [f32]) {
    let inputs = a.iter().zip(b).zip(cos.iter().zip(sin));
    for (((a, b), (cos, sin)), (first, second)) in inputs.zip(first.iter_mut().zip(second)) {
        (*first, *second) = (a * cos - b * sin, b * cos + a * sin);
    }
}

register_kernel!(kernel!("rope", |s, call| rope(s, call)));
