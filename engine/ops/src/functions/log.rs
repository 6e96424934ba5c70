//! The natural logarithm, by splitting off the exponent.
//!
//! With `x = 2^e · (1 + f)` and `1 + f` in `[√½, √2)`, the result is `e · ln 2 + log(1 + f)`. A polynomial gives
//! `log(1 + f)`, and ln 2 is taken in two parts.

use super::{Function, LN_2_HIGH, LN_2_LOW, Machine, constant, polynomial};

/// The natural logarithm, within 2 ULP.
pub struct Log;

/// The bits of √½.
const SQRT_HALF: i32 = 0x3f35_04f3;
/// The coefficients of `(log(1 + f) - f) / f²`, as a polynomial in `f`.
const SERIES: [u32; 9] = [
    0xbeff_fffc,
    0x3eaa_aaa8,
    0xbe80_021c,
    0x3e4c_d214,
    0xbe2a_1201,
    0x3e11_3595,
    0xbe07_a787,
    0x3e04_3f30,
    0xbd9c_1f5e,
];

impl Function for Log {
    const OP: Option<&'static str> = Some("log");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let (e, f) = split(m, x);
        let y = m.fma(m.mul(f, f), polynomial(m, f, SERIES), f);
        let y = m.fma(e, constant(m, LN_2_HIGH), m.fma(e, constant(m, LN_2_LOW), y));

        // +∞ and NaN give themselves, a zero gives -∞, and a negative number gives NaN.
        let y = m.select(m.less(x, m.float(f32::INFINITY)), y, x);
        let y = m.select(m.less_equal(x, m.float(0.0)), m.float(f32::NEG_INFINITY), y);
        m.select(m.less(x, m.float(0.0)), m.float(f32::NAN), y)
    }
}

/// The `e` and the `f` of a positive `x`.
#[inline(always)]
pub(super) fn split<M: Machine>(m: &M, x: M::Float) -> (M::Float, M::Float) {
    // A subnormal is first scaled by 2^23, which makes it normal.
    let is_subnormal = m.less(x, m.float(f32::MIN_POSITIVE));
    let scaled = m.select(is_subnormal, m.mul(x, m.float(8_388_608.0)), x);

    // Subtracting the bits of √½ makes the exponent field step at √2 rather than at 2, and removes its bias.
    let shifted = m.sub_int(m.bits(scaled), m.int(SQRT_HALF));
    let scaled_e = m.shift_right(shifted, m.int(23));
    let e = m.to_float(m.sub_int(scaled_e, m.select_int(is_subnormal, m.int(23), m.int(0))));
    let mantissa = m.with_bits(m.add_int(m.and(shifted, m.int(0x7f_ffff)), m.int(SQRT_HALF)));
    (e, m.sub(mantissa, m.float(1.0)))
}
