//! Single values under rules 1 and 2 of the contract, and the floating-point mode that they need.

use half::{bf16, f16};

/// The bits of the one NaN.
pub const NAN_BITS: u32 = 0x7fc0_0000;
/// The bits of the one NaN in f16.
pub const F16_NAN_BITS: u16 = 0x7e00;
/// The bits of the one NaN in bf16.
pub const BF16_NAN_BITS: u16 = 0x7fc0;

/// The bits of `x`, with every NaN mapped to [`NAN_BITS`].
#[inline(always)]
pub fn canonical_bits(x: f32) -> u32 {
    if x.to_bits() & 0x7fff_ffff > 0x7f80_0000 { NAN_BITS } else { x.to_bits() }
}

/// An integer that sorts as rule 7 ranks floats: -0 below +0, and NaN above everything.
#[inline(always)]
pub fn rank(x: f32) -> i32 {
    flip_negative(canonical_bits(x) as i32)
}

/// The float with a given [`rank`].
#[inline(always)]
pub fn from_rank(rank: i32) -> f32 {
    f32::from_bits(flip_negative(rank) as u32)
}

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
    let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + c;
    let from_c = sum - product;
    let error = (product - (sum - from_c)) + (c - from_c);
    // `error` is NaN when the sum is not finite, and such a sum is left alone.
    let inexact = u64::from(error.abs() > 0.0);
    let rounded_away = (error.to_bits() ^ sum.to_bits()) >> 63 & inexact;
    f64::from_bits((sum.to_bits() - rounded_away) | inexact) as f32
}

/// Runs `work` rounding to nearest with subnormals kept, then restores the thread's own mode.
///
/// Audio libraries and code built with fast-math leave flush-to-zero on. Every entry point that
/// computes passes through here, so a caller's mode changes nothing.
pub fn with_standard_mode<T>(work: impl FnOnce() -> T) -> T {
    with_mode(mode::STANDARD, work)
}

/// Runs `work` flushing subnormals and rounding toward zero: the hostile caller in tests.
#[doc(hidden)]
pub fn with_hostile_mode<T>(work: impl FnOnce() -> T) -> T {
    with_mode(mode::HOSTILE, work)
}

fn with_mode<T>(wanted: u64, work: impl FnOnce() -> T) -> T {
    struct Restore(u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            mode::set(self.0);
        }
    }
    // The compiler does not know that arithmetic depends on the mode, and would move it across
    // the switch if it could see both.
    #[inline(never)]
    fn opaque<T>(work: impl FnOnce() -> T) -> T {
        std::hint::black_box(std::hint::black_box(work)())
    }
    let _restore = Restore(mode::get());
    mode::set(wanted);
    opaque(work)
}

#[cfg(target_arch = "x86_64")]
mod mode {
    use std::arch::asm;

    /// MXCSR with every exception masked.
    pub(super) const STANDARD: u64 = 0x1f80;
    pub(super) const HOSTILE: u64 = STANDARD | 0xe040;

    pub(super) fn get() -> u64 {
        let mut mxcsr = 0u32;
        // SAFETY: stores four bytes to a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack)) };
        mxcsr.into()
    }

    pub(super) fn set(mode: u64) {
        let mxcsr = mode as u32;
        // SAFETY: the value is a constant above or came from `get`, so no reserved bit is set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mxcsr, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod mode {
    use std::arch::asm;

    /// FPCR as a process starts.
    pub(super) const STANDARD: u64 = 0;
    pub(super) const HOSTILE: u64 = 0x01c0_0000;

    pub(super) fn get() -> u64 {
        let fpcr;
        // SAFETY: reads a register that every thread may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) fpcr, options(nostack)) };
        fpcr
    }

    pub(super) fn set(fpcr: u64) {
        // SAFETY: the value is a constant above or came from `get`, so no reserved bit is set.
        unsafe { asm!("msr fpcr, {}", in(reg) fpcr, options(nostack)) };
    }
}

/// Other processors are taken to be in their default mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod mode {
    pub(super) const STANDARD: u64 = 0;
    pub(super) const HOSTILE: u64 = 0;

    pub(super) fn get() -> u64 {
        0
    }

    pub(super) fn set(_: u64) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::hint::black_box;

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

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn the_standard_mode_keeps_subnormals_and_restores_the_callers() {
        let halve = || (black_box(f32::MIN_POSITIVE) * black_box(0.5)).to_bits();
        let seen = with_hostile_mode(|| [halve(), with_standard_mode(halve), halve()]);
        assert_eq!(seen, [0, 0x0040_0000, 0]);
    }
}
