//! The arctangent, from an odd polynomial on `[0, 1]` and the identity `atan(a) = π/2 - atan(1 / a)`.

use super::{Function, Machine, constant, polynomial, times_sign};

/// The arctangent, within 2 ULP.
pub(crate) struct Atan;

/// The coefficients of `(atan(t) / t - 1) / t²`, as a polynomial in `t²`.
const SERIES: [u32; 9] = [
    0xbeaa_aa9f,
    0x3e4c_c8f2,
    0xbe12_1042,
    0x3de0_460d,
    0xbdac_040a,
    0x3d6d_1265,
    0xbcfe_b7de,
    0x3c32_0872,
    0xbae9_96d6,
];
/// π/2 as the sum of two floats.
const HALF_PI: [u32; 2] = [0x3fc9_0fdb, 0xb33b_bd2e];

impl Function for Atan {
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let a = m.abs(x);
        let one = m.float(1.0);
        let is_far = m.less(one, a);
        let t = m.select(is_far, m.div(one, a), a);
        let s = m.mul(t, t);
        let series = m.mul(polynomial(m, s, SERIES), s);
        let near = m.fma(series, t, t);
        let small_terms = m.fma(series, m.neg(t), constant(m, HALF_PI[1]));
        let far = m.add(m.sub(small_terms, t), constant(m, HALF_PI[0]));
        times_sign(m, m.select(is_far, far, near), x)
    }
}
