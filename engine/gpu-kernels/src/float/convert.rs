//! Rule 2 in integer operations. Arguments and results are bits.

use isobit_core::float::{BF16_NAN_BITS, F16_NAN_BITS};

use super::soft::{INFINITY, LIFT, SIGN, round, shift_sticky};
use crate::lang::U32;

/// The difference between the exponent biases of f32 and f16.
const HALF_BIAS: u32 = 112;

pub(crate) fn int_to_float(x: U32) -> U32 {
    let magnitude = x.signed().abs();
    let shift = magnitude.leading_zeros();
    x.eq(0).pick(0, (x & SIGN) | round(U32::from(LIFT + 158) - shift, magnitude << shift))
}

pub(crate) fn float_to_int(x: U32) -> U32 {
    let (magnitude, negative) = (x & !SIGN, x.signed().is_negative());
    let exponent = magnitude >> 23;
    let whole = ((x << 8) | SIGN) >> (U32::from(158) - exponent);
    let limit = negative.pick(SIGN, !SIGN);
    let number = exponent.lt(158).select(negative.select(-whole, whole), limit);
    (exponent.lt(127) | magnitude.gt(INFINITY)).pick(0, number)
}

/// Ignores the upper half of the word.
pub(crate) fn widen_half(x: U32) -> U32 {
    let magnitude = x & 0x7fff;
    // A subnormal moves up until its leading one is where a normal number's implicit one would be.
    let shift = magnitude.leading_zeros().max(21) - 21;
    let rebias = magnitude.lt(0x7c00).pick(U32::from(HALF_BIAS) - shift, 2 * HALF_BIAS);
    let widened = (magnitude << (shift + 13)) + (rebias << 23);
    ((x << 16) & SIGN) | magnitude.eq(0).pick(0, widened)
}

pub(crate) fn narrow_half(x: U32) -> U32 {
    let magnitude = x & !SIGN;
    let (exponent, significand) = (magnitude >> 23, (x & 0x7f_ffff) | (1 << 23));
    let normal = exponent.max(HALF_BIAS + 1);
    let aligned = shift_sticky(significand, normal - exponent);
    let rounded = (aligned + 0xfff + ((aligned >> 13) & 1)) >> 13;
    let narrowed = (((normal - (HALF_BIAS + 1)) << 10) + rounded).min(0x7c00);
    magnitude.gt(INFINITY).pick(u32::from(F16_NAN_BITS), ((x & SIGN) >> 16) | narrowed)
}

pub(crate) fn narrow_brain(x: U32) -> U32 {
    let rounded = (x + 0x7fff + ((x >> 16) & 1)) >> 16;
    (x & !SIGN).gt(INFINITY).pick(u32::from(BF16_NAN_BITS), rounded)
}
