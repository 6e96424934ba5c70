//! Elementwise primitives, and the shared functions as single loops.

use isobit_core::{Call, DType, float, register_kernel};
use isobit_ops::functions::{self as f, Function, Machine};

use super::broadcast::{binary, ternary, unary};
use super::lanes::{maximum, minimum};
use crate::Work;
use crate::simd::Simd;
use crate::work::Word;

fn is(call: &Call, dtype: DType) -> bool {
    call.inputs().last().is_some_and(|ty| ty.dtype() == dtype)
}

/// A binary op on f32 or on i32.
fn numeric<S: Simd, F: Word, I: Word>(
    simd: S,
    call: &Call,
    float: impl Fn(f32, f32) -> F + Send + Sync + 'static,
    int: impl Fn(i32, i32) -> I + Send + Sync + 'static,
) -> Work {
    if is(call, DType::I32) { binary(simd, call, int) } else { binary(simd, call, float) }
}

/// A binary op on i32 or on bool.
fn bitwise<S: Simd>(
    simd: S,
    call: &Call,
    f: impl Fn(u32, u32) -> u32 + Send + Sync + 'static,
) -> Work {
    if is(call, DType::I32) {
        binary(simd, call, f)
    } else {
        binary(simd, call, move |a: u8, b| f(a.into(), b.into()) as u8)
    }
}

/// A unary op on f32 or on i32.
fn signed<S: Simd>(
    simd: S,
    call: &Call,
    float: impl Fn(f32) -> f32 + Send + Sync + 'static,
    int: impl Fn(i32) -> i32 + Send + Sync + 'static,
) -> Work {
    if is(call, DType::I32) { unary(simd, call, 1, int) } else { unary(simd, call, 1, float) }
}

fn fma<S: Simd>(simd: S, call: &Call) -> Work {
    ternary(
        simd,
        call,
        #[inline(always)]
        |a, b, c| S::MACHINE.fma(a, b, c),
    )
}

fn select<S: Simd, T: Word>(simd: S, call: &Call) -> Work {
    ternary(simd, call, |condition: u8, a: T, b| if condition != 0 { a } else { b })
}

fn cast<S: Simd>(simd: S, call: &Call) -> Work {
    match (call.inputs()[0].dtype(), call.outputs()[0].dtype()) {
        (DType::I32, _) => unary(simd, call, 1, |x: i32| x as f32),
        (DType::F16, _) => unary(simd, call, 2, float::widen_f16),
        (DType::BF16, _) => unary(simd, call, 1, float::widen_bf16),
        (_, DType::F16) => unary(simd, call, 4, float::narrow_f16),
        (_, DType::BF16) => unary(simd, call, 2, float::narrow_bf16),
        _ => unary(simd, call, 2, |x: f32| x as i32),
    }
}

fn function<S: Simd, F: Function>(simd: S, call: &Call, _: F) -> Work {
    unary(
        simd,
        call,
        4,
        #[inline(always)]
        |x| F::eval(&S::MACHINE, x),
    )
}

register_kernel! {
    kernel!("add", |s, call| numeric(s, call, |a, b| a + b, i32::wrapping_add)),
    kernel!("sub", |s, call| numeric(s, call, |a, b| a - b, i32::wrapping_sub)),
    kernel!("mul", |s, call| numeric(s, call, |a, b| a * b, i32::wrapping_mul)),
    kernel!("div", |s, call| binary(s, call, |a: f32, b| a / b)),
    kernel!("fma", |s, call| fma(s, call)),
    kernel!("sqrt", |s, call| unary(s, call, 1, f32::sqrt)),
    kernel!("neg", |s, call| signed(s, call, |x| -x, i32::wrapping_neg)),
    kernel!("abs", |s, call| signed(s, call, f32::abs, i32::wrapping_abs)),
    kernel!("maximum", |s, call| numeric(s, call, maximum, i32::max)),
    kernel!("minimum", |s, call| numeric(s, call, minimum, i32::min)),

    kernel!("equal", |s, call| numeric(s, call, |a, b| u8::from(a == b), |a, b| u8::from(a == b))),
    kernel!("less", |s, call| numeric(s, call, |a, b| u8::from(a < b), |a, b| u8::from(a < b))),
    kernel!("less_equal", |s, call| numeric(s, call, |a, b| u8::from(a <= b), |a, b| u8::from(a <= b))),
    kernel!("select", |s, call| if is(call, DType::Bool) { select::<_, u8>(s, call) } else { select::<_, u32>(s, call) }),

    kernel!("bitwise_and", |s, call| bitwise(s, call, |a, b| a & b)),
    kernel!("bitwise_or", |s, call| bitwise(s, call, |a, b| a | b)),
    kernel!("bitwise_xor", |s, call| bitwise(s, call, |a, b| a ^ b)),
    kernel!("shift_left", |s, call| binary(s, call, u32::wrapping_shl)),
    kernel!("shift_right", |s, call| binary(s, call, |x: i32, count| x.wrapping_shr(count as u32))),
    kernel!("shift_right_logical", |s, call| binary(s, call, u32::wrapping_shr)),
    kernel!("mul_high", |s, call| binary(s, call, |a, b| f::Scalar::<false>.mul_high(a, b))),

    kernel!("cast", |s, call| cast(s, call)),
    kernel!("bitcast", |s, call| signed(s, call, |x| f32::from_bits(float::canonical_bits(x)), |bits| bits)),

    kernel!("exp", |s, call| function(s, call, f::Exp)),
    kernel!("log", |s, call| function(s, call, f::Log)),
    kernel!("tanh", |s, call| function(s, call, f::Tanh)),
    kernel!("erf", |s, call| function(s, call, f::Erf)),
    kernel!("sin", |s, call| function(s, call, f::Sin)),
    kernel!("cos", |s, call| function(s, call, f::Cos)),
    kernel!("sigmoid", |s, call| function(s, call, f::Sigmoid)),
    kernel!("silu", |s, call| function(s, call, f::Silu)),
    kernel!("relu", |s, call| function(s, call, f::Relu)),
    kernel!("gelu", |s, call| match call.attr("approximate")? {
        "tanh" => function(s, call, f::GeluTanh),
        _ => function(s, call, f::GeluErf),
    }),
}
