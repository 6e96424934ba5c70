//! Rules 1 and 2: arithmetic, bits, comparisons and casts. A bool is a byte, 0 or 1.

use bytemuck::Pod;
use isobit_core::{DType, Error, Result, Storage, float, register_kernel};
use isobit_ops::shape::IndexMap;

use crate::dot::fma;
use crate::driver::{Operands, Primitive};
use crate::order::{maximum, minimum};

/// Reads an input at the output's indices.
fn broadcast<'a, T: Pod>(o: &Operands<'a>, input: usize) -> impl Fn(usize) -> T + use<'a, T> {
    let map = IndexMap::broadcast(o.call.inputs()[input].shape(), o.call.outputs()[0].shape());
    let values = o.input::<T>(input);
    move |index| values[map.offset(index)]
}

fn unary<A: Pod, R: Pod>(o: &mut Operands<'_>, f: impl Fn(A) -> R) -> Result<()> {
    let x = o.input(0);
    o.fill(|i| f(x[i]))
}

fn binary<A: Pod, R: Pod>(o: &mut Operands<'_>, f: impl Fn(A, A) -> R) -> Result<()> {
    let (a, b) = (broadcast(o, 0), broadcast(o, 1));
    o.fill(|i| f(a(i), b(i)))
}

fn ternary<C: Pod, A: Pod>(o: &mut Operands<'_>, f: impl Fn(C, A, A) -> A) -> Result<()> {
    let (a, b, c) = (broadcast(o, 0), broadcast(o, 1), broadcast(o, 2));
    o.fill(|i| f(a(i), b(i), c(i)))
}

/// A binary op on f32 or on i32.
fn numeric<F: Pod, I: Pod>(
    o: &mut Operands<'_>,
    float: impl Fn(f32, f32) -> F,
    int: impl Fn(i32, i32) -> I,
) -> Result<()> {
    if o.dtype(0) == DType::I32 { binary(o, int) } else { binary(o, float) }
}

/// A binary op on i32 or on bool.
fn bitwise(o: &mut Operands<'_>, f: impl Fn(i32, i32) -> i32) -> Result<()> {
    if o.dtype(0) == DType::I32 {
        binary(o, f)
    } else {
        binary(o, |a: u8, b| f(a.into(), b.into()) as u8)
    }
}

fn select<T: Pod>(condition: u8, a: T, b: T) -> T {
    if condition == 1 { a } else { b }
}

fn cast(o: &mut Operands<'_>) -> Result<()> {
    use Storage::{BF16, Block, Bool, F16, F32, I32};

    match (o.dtype(0).storage(), o.call.outputs()[0].dtype().storage()) {
        (I32, F32) => unary(o, |x: i32| x as f32),
        // Rust's `as` truncates, saturates, and gives 0 for NaN.
        (F32, I32) => unary(o, |x: f32| x as i32),
        (F32, F16) => unary(o, float::narrow_f16),
        (F32, BF16) => unary(o, float::narrow_bf16),
        (F16 | BF16, F32) => {
            let widened = o.widened(0);
            o.fill(widened)
        }
        (F32 | F16 | BF16 | I32 | Bool | Block(_), F32 | F16 | BF16 | I32 | Bool | Block(_)) => {
            Err(Error::unsupported(format!("the builder should have rewritten {}", o.call)))
        }
    }
}

fn is_int(o: &Operands<'_>) -> bool {
    o.dtype(0) == DType::I32
}

register_kernel! {
    Primitive("add", |o| numeric(o, |a, b| a + b, i32::wrapping_add)),
    Primitive("sub", |o| numeric(o, |a, b| a - b, i32::wrapping_sub)),
    Primitive("mul", |o| numeric(o, |a, b| a * b, i32::wrapping_mul)),
    Primitive("div", |o| binary(o, |a: f32, b| a / b)),
    Primitive("fma", |o| ternary(o, fma)),
    Primitive("sqrt", |o| unary(o, f32::sqrt)),
    Primitive("neg", |o| if is_int(o) { unary(o, i32::wrapping_neg) } else { unary(o, |x: f32| -x) }),
    Primitive("abs", |o| if is_int(o) { unary(o, i32::wrapping_abs) } else { unary(o, f32::abs) }),
    Primitive("maximum", |o| numeric(o, maximum, i32::max)),
    Primitive("minimum", |o| numeric(o, minimum, i32::min)),

    Primitive("equal", |o| numeric(o, |a, b| u8::from(a == b), |a, b| u8::from(a == b))),
    Primitive("less", |o| numeric(o, |a, b| u8::from(a < b), |a, b| u8::from(a < b))),
    Primitive("less_equal", |o| numeric(o, |a, b| u8::from(a <= b), |a, b| u8::from(a <= b))),
    Primitive("select", |o| if o.dtype(1) == DType::Bool { ternary(o, select::<u8>) } else { ternary(o, select::<u32>) }),

    Primitive("bitwise_and", |o| bitwise(o, |a, b| a & b)),
    Primitive("bitwise_or", |o| bitwise(o, |a, b| a | b)),
    Primitive("bitwise_xor", |o| bitwise(o, |a, b| a ^ b)),
    Primitive("shift_left", |o| binary(o, |x: u32, count| x << (count % 32))),
    Primitive("shift_right", |o| binary(o, |x: i32, count| x >> (count as u32 % 32))),
    Primitive("shift_right_logical", |o| binary(o, |x: u32, count| x >> (count % 32))),
    Primitive("mul_high", |o| binary(o, |a: u32, b| ((u64::from(a) * u64::from(b)) >> 32) as u32)),

    Primitive("cast", cast),
    Primitive("bitcast", |o| if is_int(o) { unary(o, f32::from_bits) } else { unary(o, float::canonical_bits) }),
}
