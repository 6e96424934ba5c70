//! Integer and float operations.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::FaultResult;
use super::lanes::{LANES, Mask, Row, first_lane, mask_where, truth};
use crate::error::error;
use crate::kernel::{Arithmetic as A, outcome};

const NAN: u32 = 0x7fff_ffff;
const HALF_NAN: u32 = 0x7fff;
const SIGN: u32 = 1 << 31;

#[inline(always)]
pub(super) fn compute(op: A, operands: &[u32; 6], rows: &mut [Row], mask: Mask) {
    // Names the sources in order, and assigns the expression's value in each lane to the result.
    macro_rules! each_lane {
        (|$($source:ident),*| $value:expr) => {{
            let [result, $($source,)* ..] = *operands;
            $(let $source = &rows[$source as usize];)*
            let mut new = Row::ZERO;
            for lane in 0..LANES {
                $(let $source = $source[lane];)*
                new[lane] = $value;
            }
            rows[result as usize].assign(mask, &new);
        }};
    }
    // The same for a 64-bit result, whose expression gives its low and high half.
    macro_rules! each_lane_wide {
        (|$($source:ident),*| $value:expr) => {{
            let [low, high, $($source,)* ..] = *operands;
            $(let $source = &rows[$source as usize];)*
            let (mut new_low, mut new_high) = (Row::ZERO, Row::ZERO);
            for lane in 0..LANES {
                $(let $source = $source[lane];)*
                [new_low[lane], new_high[lane]] = $value;
            }
            rows[low as usize].assign(mask, &new_low);
            rows[high as usize].assign(mask, &new_high);
        }};
    }
    let float = f32::from_bits;
    match op {
        A::Move => each_lane!(|a| a),
        A::Select => each_lane!(|a, b, condition| a & condition | b & !condition),
        A::PackHalves => each_lane!(|low, high| low | high << 16),
        A::Add => each_lane!(|a, b| a.wrapping_add(b)),
        A::Add64 => each_lane_wide!(|a0, a1, b0, b1| add64([a0, a1], [b0, b1])),
        A::Subtract => each_lane!(|a, b| a.wrapping_sub(b)),
        A::MultiplyAdd => each_lane!(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
        A::MultiplyHigh { signed: false } => each_lane!(|a, b| unsigned_product(a, b)[1]),
        A::MultiplyHigh { signed: true } => each_lane!(|a, b| signed_product(a, b)[1]),
        A::MultiplyAddWide { signed: false } => {
            each_lane_wide!(|a, b, c0, c1| add64(unsigned_product(a, b), [c0, c1]))
        }
        A::MultiplyAddWide { signed: true } => {
            each_lane_wide!(|a, b, c0, c1| add64(signed_product(a, b), [c0, c1]))
        }
        A::Min { signed: false } => each_lane!(|a, b| a.min(b)),
        A::Min { signed: true } => each_lane!(|a, b| (a as i32).min(b as i32) as u32),
        A::Max { signed: false } => each_lane!(|a, b| a.max(b)),
        A::Max { signed: true } => each_lane!(|a, b| (a as i32).max(b as i32) as u32),
        A::Abs => each_lane!(|a| (a as i32).unsigned_abs()),
        A::And => each_lane!(|a, b| a & b),
        A::Or => each_lane!(|a, b| a | b),
        A::Xor => each_lane!(|a, b| a ^ b),
        A::ShiftLeft => each_lane!(|a, b| a.wrapping_shl(b) & truth(b < 32)),
        A::ShiftRight { signed: false } => each_lane!(|a, b| a.wrapping_shr(b) & truth(b < 32)),
        A::ShiftRight { signed: true } => each_lane!(|a, b| (a as i32 >> b.min(31)) as u32),
        A::LeadingZeros => each_lane!(|a| a.leading_zeros()),
        A::Permute => each_lane!(|a, b, selectors| permute(a, b, selectors)),
        A::DotBytes => each_lane!(|a, b, c| dot_bytes(a, b, c)),
        A::Compare { signed, outcomes } => {
            let [less, equal, greater, _] = truths(outcomes);
            let bias = if signed { 0 } else { SIGN };
            each_lane!(|a, b| {
                let (a, b) = ((a ^ bias) as i32, (b ^ bias) as i32);
                truth(a < b) & less | truth(a == b) & equal | truth(a > b) & greater
            });
        }
        A::FloatCompare { outcomes } => {
            let [less, equal, greater, unordered] = truths(outcomes);
            each_lane!(|a, b| {
                let (a, b) = (float(a), float(b));
                let ordered = truth(a < b) & less | truth(a == b) & equal | truth(a > b) & greater;
                ordered | truth(a.is_nan() | b.is_nan()) & unordered
            });
        }
        A::FloatAdd => each_lane!(|a, b| canonical(float(a) + float(b))),
        A::FloatSubtract => each_lane!(|a, b| canonical(float(a) - float(b))),
        A::FloatMultiply => each_lane!(|a, b| canonical(float(a) * float(b))),
        A::FloatDivide => each_lane!(|a, b| canonical(float(a) / float(b))),
        A::FloatSqrt => each_lane!(|a| canonical(float(a).sqrt())),
        // `mul_add` rounds once whether or not the processor has an instruction for it.
        A::FloatFma => each_lane!(|a, b, c| canonical(float(a).mul_add(float(b), float(c)))),
        A::UnfusedFma => each_lane!(|a, b, c| canonical(float(a) * float(b) + float(c))),
        // PTX leaves the NaN that these two give unspecified, so a payload must not survive.
        A::FloatNegate => each_lane!(|a| canonical(-float(a))),
        A::FloatAbs => each_lane!(|a| canonical(float(a).abs())),
        A::IntegerToFloat { signed: false } => each_lane!(|a| (a as f32).to_bits()),
        A::IntegerToFloat { signed: true } => each_lane!(|a| (a as i32 as f32).to_bits()),
        // Rust's cast saturates and takes NaN to zero, as PTX's does.
        A::FloatToSigned => each_lane!(|a| float(a) as i32 as u32),
        A::HalfToFloat => {
            let new = widen(&rows[operands[1] as usize]);
            rows[operands[0] as usize].assign(mask, &new);
        }
        A::FloatToHalf => each_lane!(|a| {
            if float(a).is_nan() { HALF_NAN } else { f16::from_f32(float(a)).to_bits().into() }
        }),
    }
}

/// Divides in `f64`, which has vector instructions. A quotient of 32-bit integers that is not
/// whole is further from a whole number than `f64` rounds, so truncating it is exact.
#[inline(always)]
pub(super) fn divide(
    signed: bool,
    remainder: bool,
    operands: &[u32; 6],
    rows: &mut [Row],
    mask: Mask,
) -> FaultResult {
    /// Adding this leaves a whole number's two's complement in the low bits.
    const TO_LOW_BITS: f64 = (3_u64 << 51) as f64;

    let (a, b) = (&rows[operands[1] as usize], &rows[operands[2] as usize]);
    let by_zero = mask & mask_where(|lane| b[lane] == 0);
    if by_zero != 0 {
        return Err(error!(LaunchFailed, "integer division by zero").in_lane(first_lane(by_zero)));
    }
    let bias = if signed { 0 } else { SIGN };
    let exact = |bits: u32| f64::from((bits ^ bias) as i32) + f64::from(bias);
    let mut new = Row::ZERO;
    for lane in 0..LANES {
        let quotient = ((exact(a[lane]) / exact(b[lane])).trunc() + TO_LOW_BITS).to_bits() as u32;
        new[lane] =
            if remainder { a[lane].wrapping_sub(quotient.wrapping_mul(b[lane])) } else { quotient };
    }
    rows[operands[0] as usize].assign(mask, &new);
    Ok(())
}

/// The generic form of `prmt`. A selector's low 3 bits choose a byte, and its top bit replicates that byte's sign.
#[inline(always)]
fn permute(a: u32, b: u32, selectors: u32) -> u32 {
    let mut result = 0;
    for place in 0..4 {
        let selector = selectors >> (4 * place);
        let source = if selector & 4 == 0 { a } else { b };
        let byte = (source >> (8 * (selector & 3))) & 0xff;
        let byte = if selector & 8 == 0 { byte } else { truth(byte >= 0x80) & 0xff };
        result |= byte << (8 * place);
    }
    result
}

/// `dp4a.s32.s32`.
#[inline(always)]
pub(super) fn dot_bytes(a: u32, b: u32, mut sum: u32) -> u32 {
    for place in 0..4 {
        let byte = |word: u32| (word << (24 - 8 * place)) as i32 >> 24;
        sum = sum.wrapping_add(byte(a).wrapping_mul(byte(b)) as u32);
    }
    sum
}

#[inline(always)]
pub(super) fn add64(a: [u32; 2], b: [u32; 2]) -> [u32; 2] {
    let low = a[0].wrapping_add(b[0]);
    [low, a[1].wrapping_add(b[1]).wrapping_add(u32::from(low < a[0]))]
}

#[inline(always)]
fn unsigned_product(a: u32, b: u32) -> [u32; 2] {
    [a.wrapping_mul(b), (u64::from(a).wrapping_mul(b.into()) >> 32) as u32]
}

#[inline(always)]
fn signed_product(a: u32, b: u32) -> [u32; 2] {
    [a.wrapping_mul(b), (i64::from(a as i32).wrapping_mul((b as i32).into()) >> 32) as u32]
}

#[inline(always)]
fn truths(outcomes: u8) -> [u32; 4] {
    let has = |one| truth(outcomes & one != 0);
    [has(outcome::LESS), has(outcome::EQUAL), has(outcome::GREATER), has(outcome::UNORDERED)]
}

#[inline(always)]
fn canonical(value: f32) -> u32 {
    if value.is_nan() { NAN } else { value.to_bits() }
}

#[inline(always)]
fn widen(row: &Row) -> Row {
    let (mut halves, mut floats) = ([f16::ZERO; LANES], [0.0; LANES]);
    for (lane, half) in halves.iter_mut().enumerate() {
        *half = f16::from_bits(row[lane] as u16);
    }
    halves.convert_to_f32_slice(&mut floats);
    Row::from_fn(|lane| canonical(floats[lane]))
}
