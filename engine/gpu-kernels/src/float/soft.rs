//! Rule 1 in 32-bit integer operations, with no loop or branch. Arguments and results are bits.

use isobit_core::float::NAN_BITS;

use crate::lang::{Bool, U32};

pub(crate) const SIGN: u32 = 0x8000_0000;
pub(crate) const INFINITY: u32 = 0x7f80_0000;
/// Added to biased exponents, so that none is negative.
pub(super) const LIFT: u32 = 512;

/// A float as `significand · 2^(exponent - LIFT - 150)`. Bit 23 of the significand is set, unless it is 0.
struct Parts {
    sign: U32,
    exponent: U32,
    significand: U32,
    zero: Bool,
    infinite: Bool,
    nan: Bool,
}

/// The biased exponent and the significand of a magnitude. A subnormal has exponent 1.
fn fields(magnitude: U32) -> (U32, U32) {
    let exponent = (magnitude >> 23).max(1);
    (exponent, magnitude - ((exponent - 1) << 23))
}

fn unpack(x: U32) -> Parts {
    let magnitude = x & !SIGN;
    let (exponent, significand) = fields(magnitude);
    let shift = significand.leading_zeros() - 8;
    Parts {
        sign: x & SIGN,
        exponent: exponent + LIFT - shift,
        significand: significand << shift,
        zero: magnitude.eq(0),
        infinite: magnitude.eq(INFINITY),
        nan: magnitude.gt(INFINITY),
    }
}

/// Shifts right, and sets bit 0 if any one is lost. That is all that rounding needs of them.
pub(super) fn shift_sticky(x: U32, count: U32) -> U32 {
    let count = count.min(31);
    let kept = x >> count;
    kept | (x - (kept << count)).min(1)
}

/// The magnitude nearest to `top · 2^(exponent - LIFT - 158)`. Bit 31 of `top` is set, and bit 0 is sticky.
pub(super) fn round(exponent: U32, top: U32) -> U32 {
    let normal = exponent.max(LIFT + 1);
    let top = shift_sticky(top, normal - exponent);
    let kept = top >> 8;
    let up = ((top & 0xff) + (kept & 1) + 0x7f) >> 8;
    // The leading one adds to the exponent field, and so does a carry out of the significand.
    ((((normal - (LIFT + 1)).min(254)) << 23) + kept + up).min(INFINITY)
}

/// A finite result, or what special operands put in its place.
fn finish(sign: U32, magnitude: U32, zero: Bool, infinite: Bool, nan: Bool) -> U32 {
    nan.pick(NAN_BITS, sign | infinite.pick(INFINITY, zero.pick(0, magnitude)))
}

pub(crate) fn add(a: U32, b: U32) -> U32 {
    let swap = (a & !SIGN).lt(b & !SIGN);
    let (big, small) = (swap.select(b, a), swap.select(a, b));
    let (magnitude, opposed) = (big & !SIGN, (a ^ b).signed().is_negative());
    let ((exponent, significand), (lesser, other)) = (fields(magnitude), fields(small & !SIGN));
    let aligned = shift_sticky(other << 7, exponent - lesser);
    let sum = (significand << 7) + opposed.select(-aligned, aligned);
    let shift = sum.leading_zeros();
    let rounded = round(exponent + (LIFT + 1) - shift, sum << shift);
    let (zero, infinite) = (sum.eq(0), magnitude.eq(INFINITY));
    let nan = magnitude.gt(INFINITY) | (infinite & zero);
    finish(zero.select(a & b, big) & SIGN, rounded, zero, infinite, nan)
}

pub(crate) fn mul(a: U32, b: U32) -> U32 {
    let (a, b) = (unpack(a), unpack(b));
    let (x, y) = (a.significand << 8, b.significand << 8);
    let high = x.mul_high(y);
    let short = (high >> 31) ^ 1;
    let top = (high << short) | (x * y).min(1);
    let rounded = round(a.exponent + b.exponent - short - (LIFT + 126), top);
    let (zero, infinite) = (a.zero | b.zero, a.infinite | b.infinite);
    finish(a.sign ^ b.sign, rounded, zero, infinite, a.nan | b.nan | (zero & infinite))
}

/// A 64-bit integer.
#[derive(Clone, Copy)]
struct Wide(U32, U32);

impl Wide {
    fn select(condition: Bool, yes: Self, no: Self) -> Self {
        Self(condition.select(yes.0, no.0), condition.select(yes.1, no.1))
    }

    fn negate_if(self, condition: Bool) -> Self {
        Self::select(condition, Self(-self.0 - self.1.min(1), -self.1), self)
    }

    fn add(self, other: Self) -> Self {
        let low = self.1 + other.1;
        Self(self.0 + other.0 + low.lt(self.1).count(), low)
    }

    fn shift_sticky(self, count: U32) -> Self {
        let (Self(high, low), count) = (self, count.min(63));
        let Self(high, low) = Self::select(count.lt(32), self, Self(U32::ZERO, high | low.min(1)));
        let count = count & 31;
        Self(high >> count, ((high << 1) << (count ^ 31)) | shift_sticky(low, count))
    }

    /// The 32 bits from the leading one, with the rest sticky, and the number of zeros before them.
    fn top(self) -> (U32, U32) {
        let short = self.0.eq(0);
        let Self(high, low) = Self::select(short, Self(self.1, U32::ZERO), self);
        let shift = high.leading_zeros();
        let top = (high << shift) | ((low >> 1) >> (shift ^ 31)) | (low << shift).min(1);
        (top, shift + short.pick(32, 0))
    }
}

pub(crate) fn fma(a: U32, b: U32, c: U32) -> U32 {
    let (a, b, c) = (unpack(a), unpack(b), unpack(c));
    let (sign, zero, infinite) = (a.sign ^ b.sign, a.zero | b.zero, a.infinite | b.infinite);
    // Each term's exponent is that of its bit 61. Both end in at least 14 zeros, so bits are lost only
    // when the terms are too far apart to cancel.
    let (x, y) = (a.significand << 7, b.significand << 7);
    let (product, addend) = (Wide(x.mul_high(y), x * y), Wide(c.significand << 6, U32::ZERO));
    let product_exponent = zero.pick(0, a.exponent + b.exponent - (LIFT + 126));
    let addend_exponent = c.zero.pick(0, c.exponent);

    let (swap, opposed) = (product_exponent.lt(addend_exponent), sign.ne(c.sign));
    let exponent = product_exponent.max(addend_exponent);
    let gap = exponent - product_exponent.min(addend_exponent);
    let small = Wide::select(swap, product, addend).shift_sticky(gap);
    let sum = Wide::select(swap, addend, product).add(small.negate_if(opposed));
    let (top, shift) = sum.negate_if(sum.0.signed().is_negative()).top();
    let rounded = round(exponent + 2 - shift, top);

    let finite_sign = top.eq(0).select(sign & c.sign, swap.select(c.sign, sign) ^ (sum.0 & SIGN));
    let sign = infinite.select(sign, c.infinite.select(c.sign, finite_sign));
    let invalid = infinite & (zero | (c.infinite & opposed));
    finish(sign, rounded, top.eq(0), infinite | c.infinite, a.nan | b.nan | c.nan | invalid)
}

pub(crate) fn div(a: U32, b: U32) -> U32 {
    let (a, b) = (unpack(a), unpack(b));
    let (divisor, short) = (b.significand | (1 << 23), a.significand.lt(b.significand).count());
    // Long division, 8 bits at a time, after a first bit that is always 1.
    let (mut quotient, mut rest) = (U32::from(1), (a.significand << short) - divisor);
    for _ in 0..3 {
        let (digit, remainder) = (rest << 8).div_rem(divisor);
        (quotient, rest) = ((quotient << 8) | digit, remainder);
    }
    let top = (quotient << 7) | rest.min(1);
    let rounded = round(a.exponent + (LIFT + 127) - b.exponent - short, top);
    let (zero, infinite) = (a.zero | b.infinite, a.infinite | b.zero);
    finish(a.sign ^ b.sign, rounded, zero, infinite, a.nan | b.nan | (zero & infinite))
}

pub(crate) fn sqrt(x: U32) -> U32 {
    let x = unpack(x);
    // An even biased exponent is an odd power of two, which moves into the significand.
    let mut rest = x.significand << (((x.exponent & 1) ^ 1) + 1);
    let mut twice_root = U32::ZERO;
    for bit in (0..25).rev().map(|place| 1 << place) {
        let trial = twice_root + bit;
        let fits = rest.ge(trial);
        twice_root = fits.select(trial + bit, twice_root);
        rest = fits.select(rest - trial, rest) << 1;
    }
    let rounded = round((x.exponent + (LIFT + 127)) >> 1, (twice_root << 6) | rest.min(1));
    finish(x.sign, rounded, x.zero, x.infinite, x.nan | (x.sign.ne(0) & !x.zero))
}
