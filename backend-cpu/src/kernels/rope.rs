//! Rotary position embedding (RoPE) in one pass. Element `i` of a head is paired with element `i + head_dim / 2`.

use isobit_core::{Call, register_kernel};
use isobit_ops::shape::IndexMap;

use super::partition::parallel_for;
use crate::Work;
use crate::simd::Simd;

fn rope<S: Simd>(simd: S, call: &Call) -> Work {
    let x = &call.inputs()[0];
    let table = &call.inputs()[1];
    let head_dim = x.row_len();
    let half = table.row_len();
    // Maps a row of `x` to its row in the tables of cosines and sines, which broadcast.
    let table_rows =
        IndexMap::broadcast(&table.shape()[..table.rank() - 1], &x.shape()[..x.rank() - 1]);
    parallel_for(x.len() / head_dim, head_dim, head_dim, move |task, rows, out: &mut [f32]| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, out) in rows.zip(out.chunks_exact_mut(head_dim)) {
                    let x = &task.input::<f32>(0)[row * head_dim..];
                    let table_start = table_rows.offset(row) * half;
                    let cos = &task.input::<f32>(1)[table_start..];
                    let sin = &task.input::<f32>(2)[table_start..];
                    let (out_a, out_b) = out.split_at_mut(half);
                    rotate(&x[..half], &x[half..], cos, sin, out_a, out_b);
                }
            },
        );
    })
}

/// Rotates each pair `(a, b)`. Every product is rounded, as in the op's decomposition, so there is no FMA here.
#[inline(always)]
fn rotate(a: &[f32], b: &[f32], cos: &[f32], sin: &[f32], out_a: &mut [f32], out_b: &mut [f32]) {
    let inputs = a.iter().zip(b).zip(cos.iter().zip(sin));
    let outputs = out_a.iter_mut().zip(out_b);
    for (((&a, &b), (&cos, &sin)), (out_a, out_b)) in inputs.zip(outputs) {
        *out_a = a * cos - b * sin;
        *out_b = b * cos + a * sin;
    }
}

register_kernel!(kernel!("rope", |simd, call| rope(simd, call)));
