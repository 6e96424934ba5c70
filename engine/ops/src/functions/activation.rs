use super::{Erf, Exp, Function, Machine, Tanh, constant};

/// Rule 5: an exponential counts as +0 where its argument is below this.
pub const ATTENTION_CUT: f32 = -32.0;

/// `e^x`, or +0 below [`ATTENTION_CUT`]. The cut keeps subnormal products out of attention.
pub struct CutExp;

impl Function for CutExp {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let (cut, zero) = (m.less(x, m.float(ATTENTION_CUT)), m.float(0.0));
        m.select(cut, zero, m.call::<Exp>(m.select(cut, zero, x)))
    }
}

/// The logistic function, from `e^-|x|`, which cannot overflow.
pub struct Sigmoid;

impl Function for Sigmoid {
    const OP: Option<&'static str> = Some("sigmoid");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let (e, one) = (m.call::<Exp>(m.neg(m.abs(x))), m.float(1.0));
        m.div(m.select(m.less(x, m.float(0.0)), e, one), m.add(e, one))
    }
}

/// `x · sigmoid(x)`.
pub struct Silu;

impl Function for Silu {
    const OP: Option<&'static str> = Some("silu");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        m.mul(x, m.call::<Sigmoid>(x))
    }
}

/// `x` where it is positive or NaN, otherwise +0.
pub struct Relu;

impl Function for Relu {
    const OP: Option<&'static str> = Some("relu");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let zero = m.float(0.0);
        m.select(m.less_equal(x, zero), zero, x)
    }
}

/// `x/2 · (erf(x/√2) + 1)`.
pub struct GeluErf;

impl Function for GeluErf {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        gate(m, x, m.call::<Erf>(m.mul(x, constant(m, 0x3f35_04f3))))
    }
}

/// `x/2 · (tanh(√(2/π) · (x + 0.044715 x³)) + 1)`.
pub struct GeluTanh;

impl Function for GeluTanh {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let cubic = m.fma(m.mul(m.mul(x, x), constant(m, 0x3d37_2713)), x, x);
        gate(m, x, m.call::<Tanh>(m.mul(cubic, constant(m, 0x3f4c_422a))))
    }
}

#[inline(always)]
fn gate<M: Machine>(m: &M, x: M::Float, step: M::Float) -> M::Float {
    m.mul(m.mul(x, m.float(0.5)), m.add(step, m.float(1.0)))
}
