use super::{Exp, Function, Machine, polynomial, times_sign};

/// The error function, within 2 ULP: a series below 1, and `1 - e^p(x - 1)` above.
pub struct Erf;

/// `erf(a) / a - 1`, in `a²`.
const NEAR: [u32; 7] =
    [0x3e03_75d4, 0xbec0_939f, 0x3de7_1673, 0xbcdb_fb8d, 0x3ba9_f912, 0xba51_a8af, 0x38a3_b8fe];
/// `log(1 - erf(a))`, in `a - 1`. From 4 on, the result rounds to 1.
const FAR: [u32; 7] =
    [0xbfec_bfe0, 0xc028_e4c4, 0xbf57_da3a, 0xbd28_f7d3, 0x3c1a_73a2, 0xbabe_e8ce, 0x38ac_b691];

impl Function for Erf {
    const OP: Option<&'static str> = Some("erf");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let (a, one, four) = (m.abs(x), m.float(1.0), m.float(4.0));
        let a = m.select(m.less(four, a), four, a);
        let near = m.fma(polynomial(m, m.mul(a, a), NEAR), a, a);
        let far = m.sub(one, m.call::<Exp>(polynomial(m, m.sub(a, one), FAR)));
        times_sign(m, m.select(m.less(a, one), near, far), x)
    }
}
