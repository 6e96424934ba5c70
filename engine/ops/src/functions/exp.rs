//! The exponential, by Cody–Waite range reduction and a polynomial.
//!
//! With `n = round(x / ln 2)` and `r = x - n · ln 2`, the result is `2^n · e^r`, where `|r| ≤ ln 2 / 2`. The
//! subtraction takes ln 2 in two parts, so that `r` keeps its precision. A polynomial gives `e^r`, and `2^n` is built
//! from bits.

use super::{Function, LN_2_HIGH, LN_2_LOW, Machine, constant, polynomial};

/// `e^x`, within 2 ULP.
pub struct Exp;

const LOG2_E: u32 = 0x3fb8_aa3b;
/// 1.5 · 2^23. Adding this number rounds a float to an integer, which lands in the low bits of the sum.
const ROUNDER: u32 = 0x4b40_0000;
/// The coefficients of `(e^r - 1 - r) / r²`, as a polynomial in `r`.
const SERIES: [u32; 5] = [0x3eff_fffe, 0x3e2a_aa49, 0x3d2a_ac57, 0x3c09_1cbf, 0x3ab5_2749];

impl Function for Exp {
    const OP: Option<&'static str> = Some("exp");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        with_tail(m, x, None)
    }
}

/// `e^(x + tail)`, where `tail` is at most about an ULP of `x`.
#[inline(always)]
pub(super) fn with_tail<M: Machine>(m: &M, x: M::Float, tail: Option<M::Float>) -> M::Float {
    // At these limits the result has already underflowed to 0, or overflowed.
    let low = m.float(-104.0);
    let high = m.float(89.0);
    let one = m.float(1.0);
    let x = m.select(m.less(x, low), low, x);
    let x = m.select(m.less(high, x), high, x);

    let rounded = m.fma(x, constant(m, LOG2_E), constant(m, ROUNDER));
    let minus_n = m.sub(constant(m, ROUNDER), rounded);
    let r = m.fma(minus_n, constant(m, LN_2_HIGH), x);
    let r = m.fma(minus_n, constant(m, LN_2_LOW), r);
    let r = match tail {
        Some(tail) => m.add(r, tail),
        None => r,
    };
    let exp_r = m.fma(m.fma(polynomial(m, r, SERIES), r, one), r, one);

    // 2^n may not fit an f32, so it is applied as two factors that do. Only the second product rounds.
    let n = m.sub_int(m.bits(rounded), m.int(ROUNDER as i32));
    let half = m.shift_right(n, m.int(1));
    let partly_scaled = m.mul(exp_r, power_of_two(m, half));
    m.mul(partly_scaled, power_of_two(m, m.sub_int(n, half)))
}

/// `2^n`, for an exponent in the normal range.
#[inline(always)]
fn power_of_two<M: Machine>(m: &M, n: M::Int) -> M::Float {
    m.with_bits(m.shift_left(m.add_int(n, m.int(127)), m.int(23)))
}
