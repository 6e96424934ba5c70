//! The hyperbolic tangent.
//!
//! `tanh` is odd, so it is computed at `a = |x|` and given the sign of `x`. From 0.625 on, the result is
//! `1 - 2 / (e^2a + 1)`. That form cancels near zero, where an odd polynomial is used instead.

use super::{Exp, Function, Machine, polynomial, times_sign};

/// The hyperbolic tangent, within 2 ULP.
pub struct Tanh;

/// The coefficients of `(tanh(a) / a - 1) / a²`, as a polynomial in `a²`.
const SERIES: [u32; 5] = [0xbeaa_aa99, 0x3e08_837b, 0xbd5c_1ad2, 0x3ca8_fc67, 0xbbba_8671];

impl Function for Tanh {
    const OP: Option<&'static str> = Some("tanh");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let a = m.abs(x);
        let one = m.float(1.0);
        let square = m.mul(a, a);
        let near = m.fma(m.mul(polynomial(m, square, SERIES), square), a, a);
        let far = m.sub(one, m.div(m.float(2.0), m.add(m.call::<Exp>(m.add(a, a)), one)));
        times_sign(m, m.select(m.less(a, m.float(0.625)), near, far), x)
    }
}
