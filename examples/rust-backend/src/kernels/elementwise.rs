//! Rules 1 and 2: ops on one element at a time. A bool is a `u8` that holds 0 or 1.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Sub};

use bytemuck::Pod;
use half::{bf16, f16};
use isobit::DType::{BF16, Bool, F16, F32, I32};
use isobit::Result;
use isobit::extend::shape::IndexMap;
use isobit::extend::{Call, Lowering, Site};

use super::movement::fetch;
use super::{decline, lowering, number, vectorised};

/// Inputs are broadcast this many elements at a time, so that the op's own loop is a plain one.
const BLOCK: usize = 256;

pub(super) fn lower(site: &Site<'_>) -> Result<Lowering> {
    let call = site.call();
    Ok(match (call.op().name(), call.inputs()[0].dtype()) {
        ("add", F32) => binary(call, f32::add),
        ("add", I32) => binary(call, i32::wrapping_add),
        ("sub", F32) => binary(call, f32::sub),
        ("sub", I32) => binary(call, i32::wrapping_sub),
        ("mul", F32) => binary(call, f32::mul),
        ("mul", I32) => binary(call, i32::wrapping_mul),
        ("div", F32) => binary(call, f32::div),
        ("fma", F32) => ternary(call, f32::mul_add),
        ("sqrt", F32) => unary(f32::sqrt),
        ("neg", F32) => unary(f32::neg),
        ("neg", I32) => unary(i32::wrapping_neg),
        ("abs", F32) => unary(f32::abs),
        ("abs", I32) => unary(i32::wrapping_abs),
        ("maximum", F32) => binary(call, number::maximum),
        ("maximum", I32) => binary(call, i32::max),
        ("minimum", F32) => binary(call, number::minimum),
        ("minimum", I32) => binary(call, i32::min),
        ("equal", F32) => compare(call, f32::eq),
        ("equal", I32) => compare(call, i32::eq),
        ("equal", Bool) => compare(call, u8::eq),
        ("less", F32) => compare(call, f32::lt),
        ("less", I32) => compare(call, i32::lt),
        ("less_equal", F32) => compare(call, f32::le),
        ("less_equal", I32) => compare(call, i32::le),
        ("bitwise_and", I32) => binary(call, i32::bitand),
        ("bitwise_and", Bool) => binary(call, u8::bitand),
        ("bitwise_or", I32) => binary(call, i32::bitor),
        ("bitwise_or", Bool) => binary(call, u8::bitor),
        ("bitwise_xor", I32) => binary(call, i32::bitxor),
        ("bitwise_xor", Bool) => binary(call, u8::bitxor),
        ("shift_left", I32) => binary(call, u32::wrapping_shl),
        ("shift_right", I32) => binary(call, |a: i32, b| a.wrapping_shr(b as u32)),
        ("shift_right_logical", I32) => binary(call, u32::wrapping_shr),
        ("mul_high", I32) => binary(call, number::mul_high),
        ("bitcast", F32) => unary(number::bitcast),
        ("bitcast", I32) => unary(f32::from_bits),
        (_, dtype) => return Err(decline(dtype)),
    })
}

pub(super) fn select(site: &Site<'_>) -> Result<Lowering> {
    fn pick<T>(condition: u8, a: T, b: T) -> T {
        if condition != 0 { a } else { b }
    }
    let call = site.call();
    match call.outputs()[0].dtype() {
        F32 | I32 => Ok(ternary(call, pick::<u32>)),
        Bool => Ok(ternary(call, pick::<u8>)),
        dtype => Err(decline(dtype)),
    }
}

pub(super) fn cast(site: &Site<'_>) -> Result<Lowering> {
    let call = site.call();
    Ok(match (call.inputs()[0].dtype(), call.outputs()[0].dtype()) {
        (F16, F32) => unary(f16::to_f32),
        (BF16, F32) => unary(bf16::to_f32),
        (I32, F32) => unary(|x: i32| x as f32),
        (F32, F16) => unary(f16::from_f32),
        (F32, BF16) => unary(bf16::from_f32),
        (F32, I32) => unary(|x: f32| x as i32),
        (dtype, _) => return Err(decline(dtype)),
    })
}

fn unary<A: Pod, Y: Pod>(f: impl Fn(A) -> Y + Send + Sync + 'static) -> Lowering {
    lowering(move |mut io| {
        for (y, &a) in io.output(0).iter_mut().zip(io.input(0)) {
            *y = f(a);
        }
    })
}

fn compare<A: Pod>(call: &Call, f: impl Fn(&A, &A) -> bool + Send + Sync + 'static) -> Lowering {
    binary(call, move |a, b| u8::from(f(&a, &b)))
}

fn binary<A: Pod, Y: Pod>(call: &Call, f: impl Fn(A, A) -> Y + Send + Sync + 'static) -> Lowering {
    let maps = broadcast_maps(call);
    lowering(move |mut io| {
        let (mut a, mut b) = ([A::zeroed(); BLOCK], [A::zeroed(); BLOCK]);
        for (block, y) in io.output(0).chunks_mut(BLOCK).enumerate() {
            fetch(io.input(0), &maps[0], block * BLOCK, &mut a[..y.len()]);
            fetch(io.input(1), &maps[1], block * BLOCK, &mut b[..y.len()]);
            for (y, (&a, &b)) in y.iter_mut().zip(a.iter().zip(&b)) {
                *y = f(a, b);
            }
        }
    })
}

fn ternary<A: Pod, Y: Pod>(
    call: &Call,
    f: impl Fn(A, Y, Y) -> Y + Send + Sync + 'static,
) -> Lowering {
    let maps = broadcast_maps(call);
    lowering(move |mut io| {
        let (mut a, mut b) = ([A::zeroed(); BLOCK], [Y::zeroed(); BLOCK]);
        for (block, y) in io.output(0).chunks_mut(BLOCK).enumerate() {
            fetch(io.input(0), &maps[0], block * BLOCK, &mut a[..y.len()]);
            fetch(io.input(1), &maps[1], block * BLOCK, &mut b[..y.len()]);
            fetch(io.input(2), &maps[2], block * BLOCK, y);
            vectorised(
                #[inline(always)]
                || {
                    for (y, (&a, &b)) in y.iter_mut().zip(a.iter().zip(&b)) {
                        *y = f(a, b, *y);
                    }
                },
            );
        }
    })
}

fn broadcast_maps(call: &Call) -> Vec<IndexMap> {
    let to = call.outputs()[0].shape();
    call.inputs().iter().map(|from| IndexMap::broadcast(from.shape(), to)).collect()
}
