//! Rule 2 (casts) in integer instructions. Arguments and results are bits, and narrowing rounds to nearest even.

use isobit_core::float::{BF16_NAN_BITS, F16_NAN_BITS};

use super::soft::{EXTRA_BIAS, round_and_pack, shift_right_sticky};
use super::{INFINITY_BITS, SIGN_BIT};
use crate::lang::U32;

/// The exponent bias of f32, 127, minus that of f16, 15.
const F16_BIAS_DIFFERENCE: u32 = 112;
const F16_INFINITY_BITS: u32 = 0x7c00;
/// The biased exponents of 1 and of 2^31.
const EXPONENT_OF_ONE: u32 = 127;
const EXPONENT_OF_2_31: u32 = 158;

pub(crate) fn i32_to_f32(x: U32) -> U32 {
    let magnitude = x.signed().abs();
    let shift = magnitude.leading_zeros();
    let is_zero = x.eq(0);
    let sign = x & SIGN_BIT;
    let exponent = U32::from(EXTRA_BIAS + EXPONENT_OF_2_31) - shift;
    is_zero.select_u32(0, sign | round_and_pack(exponent, magnitude << shift))
}

/// Truncates and saturates. NaN gives 0.
pub(crate) fn f32_to_i32(x: U32) -> U32 {
    let magnitude = x & !SIGN_BIT;
    let is_negative = x.signed().is_negative();
    let exponent = magnitude >> 23;
    // The significand with its implicit one at bit 31.
    let significand = (x << 8) | SIGN_BIT;
    let truncated = significand >> (U32::from(EXPONENT_OF_2_31) - exponent);
    let saturated = is_negative.select_u32(i32::MIN as u32, i32::MAX as u32);
    let fits = exponent.lt(EXPONENT_OF_2_31);
    let result = fits.select(is_negative.select(-truncated, truncated), saturated);
    (exponent.lt(EXPONENT_OF_ONE) | magnitude.gt(INFINITY_BITS)).select_u32(0, result)
}

/// Ignores the upper half of the word.
pub(crate) fn f16_to_f32(x: U32) -> U32 {
    let magnitude = x & 0x7fff;
    // A subnormal is normalised: shifted until its leading one is at bit 10, where the implicit one belongs.
    let shift = magnitude.leading_zeros().max(21) - 21;
    // The exponent of an infinity or a NaN goes from 31 to 255.
    let is_finite = magnitude.lt(F16_INFINITY_BITS);
    let rebias = is_finite.select_u32(U32::from(F16_BIAS_DIFFERENCE) - shift, 255 - 31);
    let widened = (magnitude << (shift + 13)) + (rebias << 23);
    let sign = (x << 16) & SIGN_BIT;
    sign | magnitude.eq(0).select_u32(0, widened)
}

pub(crate) fn f32_to_f16(x: U32) -> U32 {
    /// The biased f32 exponent of the smallest normal f16.
    const MIN_NORMAL: u32 = F16_BIAS_DIFFERENCE + 1;
    let magnitude = x & !SIGN_BIT;
    let exponent = magnitude >> 23;
    let significand = (x & 0x7f_ffff) | (1 << 23);
    // A subnormal result is denormalised before it is rounded.
    let result_exponent = exponent.max(MIN_NORMAL);
    let aligned = shift_right_sticky(significand, result_exponent - exponent);
    // Adding just under half of the last place, and the last bit that is kept, rounds ties to even.
    let rounded = (aligned + 0xfff + ((aligned >> 13) & 1)) >> 13;
    let narrowed = (((result_exponent - MIN_NORMAL) << 10) + rounded).min(F16_INFINITY_BITS);
    let is_nan = magnitude.gt(INFINITY_BITS);
    let sign = (x & SIGN_BIT) >> 16;
    is_nan.select_u32(u32::from(F16_NAN_BITS), sign | narrowed)
}

pub(crate) fn f32_to_bf16(x: U32) -> U32 {
    let rounded = (x + 0x7fff + ((x >> 16) & 1)) >> 16;
    let is_nan = (x & !SIGN_BIT).gt(INFINITY_BITS);
    is_nan.select_u32(u32::from(BF16_NAN_BITS), rounded)
}
