//! Scalar helpers for rules 1 (arithmetic) and 2 (storage types), and the floating-point mode that they need.

mod mode;

use half::{bf16, f16};
pub use mode::{with_hostile_mode, with_standard_mode, with_watched_mode};

/// The bits of the canonical NaN, which stands for every NaN wherever bits can be seen.
pub const NAN_BITS: u32 = 0x7fc0_0000;
/// The bits of the canonical NaN in f16.
pub const F16_NAN_BITS: u16 = 0x7e00;
/// The bits of the canonical NaN in bf16.
pub const BF16_NAN_BITS: u16 = 0x7fc0;

/// The bits of `x`, with every NaN mapped to [`NAN_BITS`].
#[inline(always)]
pub fn canonical_bits(x: f32) -> u32 {
    if x.to_bits() & 0x7fff_ffff > 0x7f80_0000 { NAN_BITS } else { x.to_bits() }
}

/// An integer that sorts as rule 7 (order) ranks floats: -0 below +0, and NaN above everything.
#[inline(always)]
pub fn rank(x: f32) -> i32 {
    flip_negative(canonical_bits(x) as i32)
}

/// The float with a given [`rank`].
#[inline(always)]
pub fn from_rank(rank: i32) -> f32 {
    f32::from_bits(flip_negative(rank) as u32)
}

/// Converts between sign-magnitude order and two's complement order, by inverting a negative number's magnitude.
#[inline(always)]
fn flip_negative(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

/// The f32 value of f16 bits.
#[inline(always)]
pub fn widen_f16(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32_const()
}

/// The f32 value of bf16 bits.
#[inline(always)]
pub fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The nearest f16, ties to even.
#[inline]
pub fn narrow_f16(x: f32) -> u16 {
    if x.is_nan() { F16_NAN_BITS } else { f16::from_f32_const(x).to_bits() }
}

/// The nearest bf16, ties to even.
#[inline]
pub fn narrow_bf16(x: f32) -> u16 {
    if x.is_nan() { BF16_NAN_BITS } else { bf16::from_f32_const(x).to_bits() }
}

/// `a * b + c` with one rounding, for processors without the instruction.
///
/// The platform's `fmaf` is no substitute: some versions misround subnormal results. The product is
/// exact in f64. The sum is rounded to odd, which makes the second rounding, to f32, harmless.
#[inline(always)]
pub fn soft_fma(a: f32, b: f32, c: f32) -> f32 {
    let product = f64::from(a) * f64::from(b);
    let c = f64::from(c);
    // Knuth's TwoSum: `sum + error` is exactly `product + c`.
    let sum = product + c;
    let from_c = sum - product;
    let error = (product - (sum - from_c)) + (c - from_c);
    // `error` is NaN when the sum is not finite, and such a sum is left alone.
    let inexact = u64::from(error.abs() > 0.0);
    // Rounding to odd truncates toward zero, then sets the last bit if the sum was inexact.
    let rounded_away = ((error.to_bits() ^ sum.to_bits()) >> 63) & inexact;
    f64::from_bits((sum.to_bits() - rounded_away) | inexact) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn soft_fma_rounds_a_subnormal_result_once() {
        let [a, b, c] = [0x9700_0800, 0x1cff_f001, 0x0001_0002].map(f32::from_bits);
        assert_eq!(soft_fma(a, b, c).to_bits(), 0x0001_0001);
    }

    #[test]
    fn soft_fma_keeps_infinities_and_signed_zeros() {
        assert_eq!(soft_fma(f32::INFINITY, 2.0, 1.0), f32::INFINITY);
        assert_eq!(soft_fma(1.0, 2.0, f32::NEG_INFINITY), f32::NEG_INFINITY);
        assert!(soft_fma(f32::INFINITY, 0.0, 1.0).is_nan());
        assert_eq!(soft_fma(-1e-30, 1e-30, 0.0).to_bits(), (-0.0f32).to_bits());
        assert_eq!(soft_fma(1.0, 1.0, -1.0).to_bits(), 0);
    }

    #[test]
    fn rank_puts_negative_zero_below_zero_and_nan_on_top() {
        let sorted = [f32::NEG_INFINITY, -1.0, -0.0, 0.0, 1e-45, f32::INFINITY, -f32::NAN];
        assert!(sorted.map(rank).is_sorted_by(|a, b| a < b));
        assert_eq!(sorted.map(|x| from_rank(rank(x)).to_bits()), sorted.map(canonical_bits));
    }
}
