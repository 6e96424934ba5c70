//! Elementwise primitives and the shared functions, each as one loop over slices.

use isobit_core::{Call, DType, Error, Result, float};
use isobit_ops::functions::{self as f, Function, Machine};

use super::lanes::{maximum, minimum};
use crate::simd::Simd;
use crate::work::Word;

/// From up to three operands to a result, all with the same number of elements.
type Slices = dyn Fn([&[u8]; 3], &mut [u8]) + Send + Sync;

pub(super) struct Loop {
    /// The time of an element, in units of an addition's.
    pub(super) cost: usize,
    pub(super) run: Box<Slices>,
}

pub(super) fn element_loop<S: Simd>(s: S, call: &Call) -> Result<Loop> {
    Ok(match call.op().name() {
        "add" => numeric(s, call, |a, b| a + b, i32::wrapping_add),
        "sub" => numeric(s, call, |a, b| a - b, i32::wrapping_sub),
        "mul" => numeric(s, call, |a, b| a * b, i32::wrapping_mul),
        "div" => binary(s, |a: f32, b| a / b),
        "fma" => fma(s),
        "sqrt" => unary(s, 1, f32::sqrt),
        "neg" => signed(s, call, |x| -x, i32::wrapping_neg),
        "abs" => signed(s, call, f32::abs, i32::wrapping_abs),
        "maximum" => numeric(s, call, maximum, i32::max),
        "minimum" => numeric(s, call, minimum, i32::min),

        "equal" => numeric(s, call, |a, b| u8::from(a == b), |a, b| u8::from(a == b)),
        "less" => numeric(s, call, |a, b| u8::from(a < b), |a, b| u8::from(a < b)),
        "less_equal" => numeric(s, call, |a, b| u8::from(a <= b), |a, b| u8::from(a <= b)),
        "select" => {
            if is(call, DType::Bool) {
                select::<_, u8>(s)
            } else {
                select::<_, u32>(s)
            }
        }

        "bitwise_and" => bitwise(s, call, |a, b| a & b),
        "bitwise_or" => bitwise(s, call, |a, b| a | b),
        "bitwise_xor" => bitwise(s, call, |a, b| a ^ b),
        "shift_left" => binary(s, u32::wrapping_shl),
        "shift_right" => binary(s, |x: i32, count| x.wrapping_shr(count as u32)),
        "shift_right_logical" => binary(s, u32::wrapping_shr),
        "mul_high" => binary(s, |a, b| f::Scalar::<false>.mul_high(a, b)),

        "cast" => cast(s, call),
        "bitcast" => signed(s, call, |x| f32::from_bits(float::canonical_bits(x)), |bits| bits),

        "exp" => function(s, f::Exp),
        "log" => function(s, f::Log),
        "tanh" => function(s, f::Tanh),
        "erf" => function(s, f::Erf),
        "sin" => function(s, f::Sin),
        "cos" => function(s, f::Cos),
        "sigmoid" => function(s, f::Sigmoid),
        "silu" => function(s, f::Silu),
        "relu" => function(s, f::Relu),

        "gelu" if call.attr::<&str>("approximate")? == "tanh" => function(s, f::GeluTanh),
        "gelu" => function(s, f::GeluErf),
        op => return Err(Error::unsupported(format!("it has no loop for `{op}`"))),
    })
}

fn is(call: &Call, dtype: DType) -> bool {
    call.inputs().last().is_some_and(|ty| ty.dtype() == dtype)
}

/// A binary op on f32 or on i32.
fn numeric<S: Simd, F: Word, I: Word>(
    simd: S,
    call: &Call,
    float: impl Fn(f32, f32) -> F + Send + Sync + 'static,
    int: impl Fn(i32, i32) -> I + Send + Sync + 'static,
) -> Loop {
    if is(call, DType::I32) { binary(simd, int) } else { binary(simd, float) }
}

/// A binary op on i32 or on bool.
fn bitwise<S: Simd>(
    simd: S,
    call: &Call,
    f: impl Fn(u32, u32) -> u32 + Send + Sync + 'static,
) -> Loop {
    if is(call, DType::I32) {
        binary(simd, f)
    } else {
        binary(simd, move |a: u8, b| f(a.into(), b.into()) as u8)
    }
}

/// A unary op on f32 or on i32.
fn signed<S: Simd>(
    simd: S,
    call: &Call,
    float: impl Fn(f32) -> f32 + Send + Sync + 'static,
    int: impl Fn(i32) -> i32 + Send + Sync + 'static,
) -> Loop {
    if is(call, DType::I32) { unary(simd, 1, int) } else { unary(simd, 1, float) }
}

fn fma<S: Simd>(simd: S) -> Loop {
    ternary(
        simd,
        #[inline(always)]
        |a, b, c| S::MACHINE.fma(a, b, c),
    )
}

fn select<S: Simd, T: Word>(simd: S) -> Loop {
    ternary(simd, |condition: u8, a: T, b| if condition != 0 { a } else { b })
}

fn cast<S: Simd>(simd: S, call: &Call) -> Loop {
    match (call.inputs()[0].dtype(), call.outputs()[0].dtype()) {
        (DType::I32, _) => unary(simd, 1, |x: i32| x as f32),
        (DType::F16, _) => unary(simd, 2, float::widen_f16),
        (DType::BF16, _) => unary(simd, 1, float::widen_bf16),
        (_, DType::F16) => unary(simd, 4, float::narrow_f16),
        (_, DType::BF16) => unary(simd, 2, float::narrow_bf16),
        _ => unary(simd, 2, |x: f32| x as i32),
    }
}

fn function<S: Simd, F: Function>(simd: S, _: F) -> Loop {
    unary(
        simd,
        4,
        #[inline(always)]
        |x| F::eval(&S::MACHINE, x),
    )
}

fn unary<S: Simd, A: Word, R: Word>(
    simd: S,
    cost: usize,
    f: impl Fn(A) -> R + Send + Sync + 'static,
) -> Loop {
    let slices = move |[a, ..]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (out, &a) in
                    bytemuck::cast_slice_mut(out).iter_mut().zip(bytemuck::cast_slice(a))
                {
                    *out = f(a);
                }
            },
        );
    };
    Loop { cost, run: Box::new(slices) }
}

fn binary<S: Simd, A: Word, R: Word>(
    simd: S,
    f: impl Fn(A, A) -> R + Send + Sync + 'static,
) -> Loop {
    let slices = move |[a, b, _]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                let pairs = bytemuck::cast_slice(a).iter().zip(bytemuck::cast_slice(b));
                for (out, (&a, &b)) in bytemuck::cast_slice_mut(out).iter_mut().zip(pairs) {
                    *out = f(a, b);
                }
            },
        );
    };
    Loop { cost: 1, run: Box::new(slices) }
}

fn ternary<S: Simd, A: Word, B: Word>(
    simd: S,
    f: impl Fn(A, B, B) -> B + Send + Sync + 'static,
) -> Loop {
    let slices = move |[a, b, c]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                let triples = bytemuck::cast_slice(a)
                    .iter()
                    .zip(bytemuck::cast_slice(b))
                    .zip(bytemuck::cast_slice(c));
                for (out, ((&a, &b), &c)) in bytemuck::cast_slice_mut(out).iter_mut().zip(triples) {
                    *out = f(a, b, c);
                }
            },
        );
    };
    Loop { cost: 1, run: Box::new(slices) }
}
