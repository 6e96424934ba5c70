//! The error function, from two polynomials.
//!
//! `erf` is odd, so it is computed at `a = |x|` and given the sign of `x`. Below 1, an odd polynomial gives the result.
//! From 1 on, a polynomial `p` fits the logarithm of the complement, and the result is `1 - e^p(a - 1)`.

use super::{Exp, Function, Machine, polynomial, times_sign};

/// The error function, within 2 ULP.
pub struct Erf;

/// The coefficients of `erf(a) / a - 1`, as a polynomial in `a²`.
const NEAR: [u32; 7] =
    [0x3e03_75d4, 0xbec0_939f, 0x3de7_1673, 0xbcdb_fb8d, 0x3ba9_f912, 0xba51_a8af, 0x38a3_b8fe];
/// The coefficients of `log(1 - erf(a))`, as a polynomial in `a - 1`.
const FAR: [u32; 7] =
    [0xbfec_bfe0, 0xc028_e4c4, 0xbf57_da3a, 0xbd28_f7d3, 0x3c1a_73a2, 0xbabe_e8ce, 0x38ac_b691];

impl Function for Erf {
    const OP: Option<&'static str> = Some("erf");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let a = m.abs(x);
        let one = m.float(1.0);
        // From 4 on, the result rounds to 1.
        let four = m.float(4.0);
        let a = m.select(m.less(four, a), four, a);
        let near = m.fma(polynomial(m, m.mul(a, a), NEAR), a, a);
        let far = m.sub(one, m.call::<Exp>(polynomial(m, m.sub(a, one), FAR)));
        times_sign(m, m.select(m.less(a, one), near, far), x)
    }
}
