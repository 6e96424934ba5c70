//! Soft float: rule 1 (arithmetic) in 32-bit integer instructions. Arguments and results are the bits of f32 values.
//!
//! Each operation unpacks its operands, computes the significand with extra low bits, the lowest of which is sticky,
//! and rounds once in [`round_and_pack`]. There is no branch or loop, so threads never diverge: the finite result is
//! always computed, and selects then replace it for zeros, infinities and NaN.

use isobit_core::float::NAN_BITS;

use super::{INFINITY_BITS, SIGN_BIT};
use crate::ir::Opcode;
use crate::lang::{Bool, U32};

/// Added to biased exponents, so that the exponent of a normalised subnormal or of a tiny product is still positive.
pub(super) const EXTRA_BIAS: u32 = 512;

/// A float as `significand · 2^(exponent - EXTRA_BIAS - 150)`.
struct Unpacked {
    /// The sign, at bit 31.
    sign: U32,
    exponent: U32,
    /// Normalised, even for a subnormal: bit 23 is the leading one, unless the float is zero.
    significand: U32,
    is_zero: Bool,
    is_infinite: Bool,
    is_nan: Bool,
}

/// The biased exponent of a magnitude, and its significand with any implicit one. A subnormal has exponent 1.
fn exponent_and_significand(magnitude: U32) -> (U32, U32) {
    let exponent = (magnitude >> 23).max(1);
    (exponent, magnitude - ((exponent - 1) << 23))
}

fn unpack(x: U32) -> Unpacked {
    let magnitude = x & !SIGN_BIT;
    let (exponent, significand) = exponent_and_significand(magnitude);
    let shift = significand.leading_zeros() - 8;
    Unpacked {
        sign: x & SIGN_BIT,
        exponent: exponent + EXTRA_BIAS - shift,
        significand: significand << shift,
        is_zero: magnitude.eq(0),
        is_infinite: magnitude.eq(INFINITY_BITS),
        is_nan: magnitude.gt(INFINITY_BITS),
    }
}

/// 1 if any of these discarded bits is set, which is all that rounding needs to know of them.
fn sticky_bit(discarded: U32) -> U32 {
    discarded.min(1)
}

/// Shifts right by any count, and ORs the bits that are shifted out into bit 0.
pub(super) fn shift_right_sticky(x: U32, count: U32) -> U32 {
    let count = count.min(31);
    let kept = x >> count;
    kept | sticky_bit(x - (kept << count))
}

/// The bits of the f32 nearest to `significand · 2^(exponent - EXTRA_BIAS - 158)`, with ties to even.
///
/// Bit 31 of `significand` is set, and bit 0 is sticky. The result may be subnormal or infinite.
pub(super) fn round_and_pack(exponent: U32, significand: U32) -> U32 {
    const MIN_NORMAL: u32 = EXTRA_BIAS + 1;
    // A subnormal result is denormalised first, so that it is rounded only once.
    let result_exponent = exponent.max(MIN_NORMAL);
    let significand = shift_right_sticky(significand, result_exponent - exponent);
    let kept = significand >> 8;
    let round_up = ((significand & 0xff) + (kept & 1) + 0x7f) >> 8;
    // The leading one adds 1 to the exponent field, and so does a carry out of the significand.
    let exponent_field = (result_exponent - MIN_NORMAL).min(254) << 23;
    (exponent_field + kept + round_up).min(INFINITY_BITS)
}

/// The result of an operation. NaN takes precedence over infinity, infinity over zero, and zero over `magnitude`.
fn select_result(sign: U32, magnitude: U32, is_zero: Bool, is_infinite: Bool, is_nan: Bool) -> U32 {
    let magnitude = is_zero.select_u32(0, magnitude);
    let magnitude = is_infinite.select_u32(INFINITY_BITS, magnitude);
    is_nan.select_u32(NAN_BITS, sign | magnitude)
}

/// Aligns the operand of smaller magnitude to the larger, with 7 guard bits, then adds and normalises.
pub(crate) fn add(a: U32, b: U32) -> U32 {
    let swap = (a & !SIGN_BIT).lt(b & !SIGN_BIT);
    let large = swap.select(b, a);
    let small = swap.select(a, b);
    let large_magnitude = large & !SIGN_BIT;
    let signs_differ = (a ^ b).signed().is_negative();
    let (exponent, significand) = exponent_and_significand(large_magnitude);
    let (small_exponent, small_significand) = exponent_and_significand(small & !SIGN_BIT);

    let aligned = shift_right_sticky(small_significand << 7, exponent - small_exponent);
    let sum = (significand << 7) + signs_differ.select(-aligned, aligned);
    let shift = sum.leading_zeros();
    let rounded = round_and_pack(exponent + (EXTRA_BIAS + 1) - shift, sum << shift);

    let is_zero = sum.eq(0);
    let is_infinite = large_magnitude.eq(INFINITY_BITS);
    // Infinities of opposite signs cancel to a zero sum.
    let is_nan = large_magnitude.gt(INFINITY_BITS) | (is_infinite & is_zero);
    // A zero sum is negative only if both operands are.
    let sign = is_zero.select(a & b, large) & SIGN_BIT;
    select_result(sign, rounded, is_zero, is_infinite, is_nan)
}

/// Keeps the high word of the significands' product, with the low word as the sticky bit.
pub(crate) fn mul(a: U32, b: U32) -> U32 {
    let a = unpack(a);
    let b = unpack(b);
    let x = a.significand << 8;
    let y = b.significand << 8;
    let high = x.mul_high(y);
    // The product's leading one is at bit 31 or 30.
    let shift = (high >> 31) ^ 1;
    let significand = (high << shift) | sticky_bit(x * y);
    let rounded = round_and_pack(a.exponent + b.exponent - shift - (EXTRA_BIAS + 126), significand);

    let is_zero = a.is_zero | b.is_zero;
    let is_infinite = a.is_infinite | b.is_infinite;
    let sign = a.sign ^ b.sign;
    let is_nan = a.is_nan | b.is_nan | (is_zero & is_infinite);
    select_result(sign, rounded, is_zero, is_infinite, is_nan)
}

/// A 64-bit integer in two registers, since WGSL has no such type.
#[derive(Clone, Copy)]
struct U64 {
    high: U32,
    low: U32,
}

impl U64 {
    fn select(condition: Bool, yes: Self, no: Self) -> Self {
        Self { high: condition.select(yes.high, no.high), low: condition.select(yes.low, no.low) }
    }

    fn negate_if(self, condition: Bool) -> Self {
        // The high word lends one unless the low word is zero.
        let negated = Self { high: -self.high - self.low.min(1), low: -self.low };
        Self::select(condition, negated, self)
    }

    fn add(self, other: Self) -> Self {
        let low = self.low + other.low;
        let high = self.high + other.high;
        let carry = low.lt(self.low).to_u32();
        Self { high: high + carry, low }
    }

    fn shift_right_sticky(self, count: U32) -> Self {
        let count = count.min(63);
        let within_word = count.lt(32);
        let shifted_by_32 = Self { high: U32::ZERO, low: self.high | sticky_bit(self.low) };
        let Self { high, low } = Self::select(within_word, self, shifted_by_32);
        let count = count & 31;
        // `(high << 1) << (count ^ 31)` is `high << (32 - count)`, and is also right when `count` is 0.
        Self {
            high: high >> count,
            low: ((high << 1) << (count ^ 31)) | shift_right_sticky(low, count),
        }
    }

    /// The 32 bits from the leading one down, with bit 0 sticky, and the number of leading zeros.
    fn normalise(self) -> (U32, U32) {
        let high_is_zero = self.high.eq(0);
        let shifted_by_32 = Self { high: self.low, low: U32::ZERO };
        let Self { high, low } = Self::select(high_is_zero, shifted_by_32, self);
        let shift = high.leading_zeros();
        let significand = (high << shift) | ((low >> 1) >> (shift ^ 31)) | sticky_bit(low << shift);
        (significand, shift + high_is_zero.select_u32(32, 0))
    }
}

/// Adds the exact 48-bit product and the addend in 64 bits, and rounds once.
pub(crate) fn fma(a: U32, b: U32, c: U32) -> U32 {
    let a = unpack(a);
    let b = unpack(b);
    let c = unpack(c);
    let product_sign = a.sign ^ b.sign;
    let product_is_zero = a.is_zero | b.is_zero;
    let product_is_infinite = a.is_infinite | b.is_infinite;

    // Each term's exponent is that of its bit 61. Both terms end in at least 14 zeros, so alignment loses bits only
    // when the terms are too far apart to cancel.
    let x = a.significand << 7;
    let y = b.significand << 7;
    let product = U64 { high: x.mul_high(y), low: x * y };
    let addend = U64 { high: c.significand << 6, low: U32::ZERO };
    let product_exponent =
        product_is_zero.select_u32(0, a.exponent + b.exponent - (EXTRA_BIAS + 126));
    let addend_exponent = c.is_zero.select_u32(0, c.exponent);

    // Align the term with the smaller exponent to the other. A negative sum flips the sign of the result.
    let swap = product_exponent.lt(addend_exponent);
    let signs_differ = product_sign.ne(c.sign);
    let exponent = product_exponent.max(addend_exponent);
    let exponent_difference = exponent - product_exponent.min(addend_exponent);
    let small = U64::select(swap, product, addend).shift_right_sticky(exponent_difference);
    let large = U64::select(swap, addend, product);
    let sum = large.add(small.negate_if(signs_differ));
    let (significand, shift) = sum.negate_if(sum.high.signed().is_negative()).normalise();
    let rounded = round_and_pack(exponent + 2 - shift, significand);

    let sum_is_zero = significand.eq(0);
    let zero_sign = product_sign & c.sign;
    let nonzero_sign = swap.select(c.sign, product_sign) ^ (sum.high & SIGN_BIT);
    let finite_sign = sum_is_zero.select(zero_sign, nonzero_sign);
    let sign = product_is_infinite.select(product_sign, c.is_infinite.select(c.sign, finite_sign));
    // The invalid operations are ∞ · 0 and ∞ - ∞.
    let is_invalid = product_is_infinite & (product_is_zero | (c.is_infinite & signs_differ));
    let is_zero = significand.eq(0);
    let is_infinite = product_is_infinite | c.is_infinite;
    let is_nan = a.is_nan | b.is_nan | c.is_nan | is_invalid;
    select_result(sign, rounded, is_zero, is_infinite, is_nan)
}

/// Long division of the significands in radix 256, with the remainder as the sticky bit.
pub(crate) fn div(a: U32, b: U32) -> U32 {
    let a = unpack(a);
    let b = unpack(b);
    // Setting the leading one keeps the integer divisor from being 0 when `b` is.
    let divisor = b.significand | (1 << 23);
    // A dividend below the divisor is doubled, so that the quotient's first bit is always 1.
    let shift = a.significand.lt(b.significand).to_u32();
    let mut quotient = U32::from(1);
    let mut remainder = (a.significand << shift) - divisor;
    for _ in 0..3 {
        let dividend = remainder << 8;
        let digit = U32::emit(Opcode::Div, &[dividend.0, divisor.0]);
        quotient = (quotient << 8) | digit;
        remainder = dividend - digit * divisor;
    }
    let significand = (quotient << 7) | sticky_bit(remainder);
    let rounded = round_and_pack(a.exponent + (EXTRA_BIAS + 127) - b.exponent - shift, significand);

    let is_zero = a.is_zero | b.is_infinite;
    let is_infinite = a.is_infinite | b.is_zero;
    let sign = a.sign ^ b.sign;
    let is_nan = a.is_nan | b.is_nan | (is_zero & is_infinite);
    select_result(sign, rounded, is_zero, is_infinite, is_nan)
}

/// The restoring digit-by-digit square root, for 25 bits, with the remainder as the sticky bit.
pub(crate) fn sqrt(x: U32) -> U32 {
    let x = unpack(x);
    // An even biased exponent is an odd power of two, so one factor of two moves into the significand.
    let is_odd_power = (x.exponent & 1) ^ 1;
    let mut remainder = x.significand << (is_odd_power + 1);
    let mut twice_root = U32::ZERO;
    for position in (0..25).rev() {
        let bit = 1 << position;
        let trial = twice_root + bit;
        let fits = remainder.ge(trial);
        twice_root = fits.select(trial + bit, twice_root);
        remainder = fits.select(remainder - trial, remainder) << 1;
    }
    let exponent = (x.exponent + (EXTRA_BIAS + 127)) >> 1;
    let rounded = round_and_pack(exponent, (twice_root << 6) | sticky_bit(remainder));
    let is_nan = x.is_nan | (x.sign.ne(0) & !x.is_zero);
    select_result(x.sign, rounded, x.is_zero, x.is_infinite, is_nan)
}
