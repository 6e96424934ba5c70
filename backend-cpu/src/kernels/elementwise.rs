//! One autovectorised loop over slices for each elementwise op. [`super::chain`] runs them.

use bytemuck::{cast_slice, cast_slice_mut};
use isobit_core::{Call, DType, Error, Result, Storage, float};
use isobit_ops::functions::{self, Function, Machine, Scalar};

use super::reduce::{maximum, minimum};
use super::{NumberType, unsupported_dtype};
use crate::simd::{Simd, map_function};
use crate::work::Word;

/// Maps the bytes of up to three operands to the bytes of a result. All have the same number of elements.
type SliceFn = dyn Fn([&[u8]; 3], &mut [u8]) + Send + Sync;

pub(super) struct ElementLoop {
    /// The time of one element, in units of an addition's.
    pub(super) cost: usize,
    pub(super) run: Box<SliceFn>,
}

pub(super) fn element_loop<S: Simd>(simd: S, call: &Call) -> Result<ElementLoop> {
    Ok(match call.op().name() {
        "add" => numeric_binary(simd, call, |a, b| a + b, i32::wrapping_add)?,
        "sub" => numeric_binary(simd, call, |a, b| a - b, i32::wrapping_sub)?,
        "mul" => numeric_binary(simd, call, |a, b| a * b, i32::wrapping_mul)?,
        "div" => binary(simd, |a: f32, b| a / b),
        "fma" => fma(simd),
        "sqrt" => unary(simd, 1, f32::sqrt),
        "neg" => numeric_unary(simd, call, |x| -x, i32::wrapping_neg)?,
        "abs" => numeric_unary(simd, call, f32::abs, i32::wrapping_abs)?,
        "maximum" => numeric_binary(simd, call, maximum, i32::max)?,
        "minimum" => numeric_binary(simd, call, minimum, i32::min)?,

        "equal" => numeric_binary(simd, call, |a, b| u8::from(a == b), |a, b| u8::from(a == b))?,
        "less" => numeric_binary(simd, call, |a, b| u8::from(a < b), |a, b| u8::from(a < b))?,
        "less_equal" => {
            numeric_binary(simd, call, |a, b| u8::from(a <= b), |a, b| u8::from(a <= b))?
        }
        "select" => select(simd, call.outputs()[0].dtype())?,

        "bitwise_and" => bitwise(simd, call, |a, b| a & b)?,
        "bitwise_or" => bitwise(simd, call, |a, b| a | b)?,
        "bitwise_xor" => bitwise(simd, call, |a, b| a ^ b)?,
        "shift_left" => binary(simd, u32::wrapping_shl),
        "shift_right" => binary(simd, |x: i32, count| x.wrapping_shr(count as u32)),
        "shift_right_logical" => binary(simd, u32::wrapping_shr),
        "mul_high" => binary(simd, |a, b| Scalar::<false>.mul_high(a, b)),

        "cast" => cast(simd, call.inputs()[0].dtype(), call.outputs()[0].dtype())?,
        // Reinterpreting only copies, except that rule 1 (arithmetic) gives every NaN the same bits.
        "bitcast" => {
            numeric_unary(simd, call, |x| f32::from_bits(float::canonical_bits(x)), |bits| bits)?
        }

        "exp" => function(simd, functions::Exp),
        "log" => function(simd, functions::Log),
        "tanh" => function(simd, functions::Tanh),
        "erf" => interleaved(simd, functions::Erf),
        "sin" => function(simd, functions::Sin),
        "cos" => function(simd, functions::Cos),
        "sigmoid" => function(simd, functions::Sigmoid),
        "silu" => function(simd, functions::Silu),
        "relu" => function(simd, functions::Relu),
        "gelu" if call.attr::<&str>("approximate")? == "tanh" => {
            function(simd, functions::GeluTanh)
        }
        "gelu" => interleaved(simd, functions::GeluErf),

        op => return Err(Error::unsupported(format!("it has no loop for `{op}`"))),
    })
}

/// A unary op on f32 or on i32.
fn numeric_unary<S: Simd>(
    simd: S,
    call: &Call,
    on_f32: impl Fn(f32) -> f32 + Send + Sync + 'static,
    on_i32: impl Fn(i32) -> i32 + Send + Sync + 'static,
) -> Result<ElementLoop> {
    Ok(match NumberType::of(call.inputs()[0].dtype())? {
        NumberType::F32 => unary(simd, 1, on_f32),
        NumberType::I32 => unary(simd, 1, on_i32),
    })
}

/// A binary op on f32 or on i32.
fn numeric_binary<S: Simd, F: Word, I: Word>(
    simd: S,
    call: &Call,
    on_f32: impl Fn(f32, f32) -> F + Send + Sync + 'static,
    on_i32: impl Fn(i32, i32) -> I + Send + Sync + 'static,
) -> Result<ElementLoop> {
    Ok(match NumberType::of(call.inputs()[0].dtype())? {
        NumberType::F32 => binary(simd, on_f32),
        NumberType::I32 => binary(simd, on_i32),
    })
}

/// A binary op on i32 or on bool.
fn bitwise<S: Simd>(
    simd: S,
    call: &Call,
    op: impl Fn(u32, u32) -> u32 + Send + Sync + 'static,
) -> Result<ElementLoop> {
    let dtype = call.inputs()[0].dtype();
    match dtype.storage() {
        Storage::I32 => Ok(binary(simd, op)),
        Storage::Bool => Ok(binary(simd, move |a: u8, b| op(a.into(), b.into()) as u8)),
        Storage::F32 | Storage::F16 | Storage::BF16 | Storage::Block(_) => {
            Err(unsupported_dtype(dtype))
        }
    }
}

fn fma<S: Simd>(simd: S) -> ElementLoop {
    ternary(
        simd,
        #[inline(always)]
        |a, b, c| S::MACHINE.fma(a, b, c),
    )
}

fn select<S: Simd>(simd: S, dtype: DType) -> Result<ElementLoop> {
    fn select_as<S: Simd, T: Word>(simd: S) -> ElementLoop {
        ternary(simd, |condition: u8, a: T, b| if condition != 0 { a } else { b })
    }
    match dtype.storage() {
        Storage::F32 | Storage::I32 => Ok(select_as::<S, u32>(simd)),
        Storage::Bool => Ok(select_as::<S, u8>(simd)),
        Storage::F16 | Storage::BF16 | Storage::Block(_) => Err(unsupported_dtype(dtype)),
    }
}

/// The builder rewrites every other cast, so one of the two types is f32.
fn cast<S: Simd>(simd: S, from: DType, to: DType) -> Result<ElementLoop> {
    if to == DType::F32 {
        match from.storage() {
            Storage::I32 => Ok(unary(simd, 1, |x: i32| x as f32)),
            Storage::F16 => Ok(unary(simd, 2, float::widen_f16)),
            Storage::BF16 => Ok(unary(simd, 1, float::widen_bf16)),
            Storage::F32 | Storage::Bool | Storage::Block(_) => Err(unsupported_dtype(from)),
        }
    } else if from == DType::F32 {
        match to.storage() {
            Storage::I32 => Ok(unary(simd, 2, |x: f32| x as i32)),
            Storage::F16 => Ok(unary(simd, 4, float::narrow_f16)),
            Storage::BF16 => Ok(unary(simd, 2, float::narrow_bf16)),
            Storage::F32 | Storage::Bool | Storage::Block(_) => Err(unsupported_dtype(to)),
        }
    } else {
        Err(Error::unsupported(format!("it has no loop from {from} to {to}")))
    }
}

/// One of the programs of rule 6 (functions), or an activation that is built from them.
fn function<S: Simd, F: Function>(simd: S, _: F) -> ElementLoop {
    unary(
        simd,
        4,
        #[inline(always)]
        |x| F::eval(&S::MACHINE, x),
    )
}

/// The same for a program so long that its latency, and not the processor's throughput, would be the limit.
fn interleaved<S: Simd, F: Function>(simd: S, _: F) -> ElementLoop {
    let run = move |[x, ..]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || map_function::<S, F>(cast_slice(x), |x| x, cast_slice_mut(out)),
        );
    };
    ElementLoop { cost: 4, run: Box::new(run) }
}

fn unary<S: Simd, A: Word, R: Word>(
    simd: S,
    cost: usize,
    op: impl Fn(A) -> R + Send + Sync + 'static,
) -> ElementLoop {
    let run = move |[a, ..]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (out, &a) in cast_slice_mut(out).iter_mut().zip(cast_slice(a)) {
                    *out = op(a);
                }
            },
        );
    };
    ElementLoop { cost, run: Box::new(run) }
}

fn binary<S: Simd, A: Word, R: Word>(
    simd: S,
    op: impl Fn(A, A) -> R + Send + Sync + 'static,
) -> ElementLoop {
    let run = move |[a, b, _]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                let pairs = cast_slice(a).iter().zip(cast_slice(b));
                for (out, (&a, &b)) in cast_slice_mut(out).iter_mut().zip(pairs) {
                    *out = op(a, b);
                }
            },
        );
    };
    ElementLoop { cost: 1, run: Box::new(run) }
}

fn ternary<S: Simd, A: Word, B: Word>(
    simd: S,
    op: impl Fn(A, B, B) -> B + Send + Sync + 'static,
) -> ElementLoop {
    let run = move |[a, b, c]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                let triples = cast_slice(a).iter().zip(cast_slice(b)).zip(cast_slice(c));
                for (out, ((&a, &b), &c)) in cast_slice_mut(out).iter_mut().zip(triples) {
                    *out = op(a, b, c);
                }
            },
        );
    };
    ElementLoop { cost: 1, run: Box::new(run) }
}
