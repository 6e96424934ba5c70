//! Rule 3 (dot product): matmul and the dot product.

use isobit_core::{Error, Result, float, register_kernel};
use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::MatmulShape;

use crate::driver::{Operands, Primitive};

#[inline(always)]
fn dot_by(a: &[f32], b: &[f32], fma: impl Fn(f32, f32, f32) -> f32) -> f32 {
    let mut total = 0.0;
    for (a, b) in a.chunks(DOT_CHUNK).zip(b.chunks(DOT_CHUNK)) {
        let mut chunk = 0.0;
        for (&a, &b) in a.iter().zip(b) {
            chunk = fma(a, b, chunk);
        }
        total += chunk;
    }
    total
}

/// Defines a function whose body gets the processor's `fma` if there is one, and ours otherwise.
macro_rules! with_fma {
    (fn $name:ident($($argument:ident: $ty:ty),*) -> f32 = |$fma:ident| $body:expr) => {
        pub(crate) fn $name($($argument: $ty),*) -> f32 {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("fma") {
                #[target_feature(enable = "fma")]
                fn fused($($argument: $ty),*) -> f32 {
                    let $fma = |a: f32, b, c| a.mul_add(b, c);
                    $body
                }
                // SAFETY: the processor has the instruction.
                return unsafe { fused($($argument),*) };
            }
            let $fma = |a: f32, b, c| if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { float::soft_fma(a, b, c) };
            $body
        }
    };
}

with_fma!(fn dot(a: &[f32], b: &[f32]) -> f32 = |fma| dot_by(a, b, fma));
with_fma!(fn fma(a: f32, b: f32, c: f32) -> f32 = |fma| fma(a, b, c));

fn matmul(operands: &mut Operands<'_>) -> Result<()> {
    let s = MatmulShape::of(operands.call)?;
    let (a, b) = (operands.input::<f32>(0), operands.widened(1));
    let floats = |len| {
        bytemuck::allocation::try_zeroed_vec::<f32>(len).map_err(|()| Error::out_of_memory(4 * len))
    };
    let (mut rows, mut column) = (floats(s.m * s.k)?, floats(s.k)?);
    for (batch, out) in operands.output::<f32>(0).chunks_mut(s.m * s.n).enumerate() {
        let (a_start, b_start) = s.offsets(batch);
        for (index, element) in rows.iter_mut().enumerate() {
            *element = a[a_start + index / s.k * s.a_strides[0] + index % s.k * s.a_strides[1]];
        }
        for j in 0..s.n {
            for (k, element) in column.iter_mut().enumerate() {
                *element = b(b_start + k * s.b_strides[0] + j * s.b_strides[1]);
            }
            for i in 0..s.m {
                out[i * s.n + j] = dot(&rows[i * s.k..][..s.k], &column);
            }
        }
    }
    Ok(())
}

register_kernel!(Primitive("matmul", matmul));
