//! The activations of rule 8 (decompositions), and attention's exponential.

use super::{Erf, Exp, Function, Machine, Tanh, constant};

/// Rule 5 (attention): an exponential counts as +0 where its argument is below this.
pub const ATTENTION_CUT: f32 = -32.0;

/// `e^x`, or +0 below [`ATTENTION_CUT`]. The cut keeps subnormal products out of attention.
pub struct CutExp;

impl Function for CutExp {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let is_cut = m.less(x, m.float(ATTENTION_CUT));
        let zero = m.float(0.0);
        // The argument is replaced too, so that the discarded result is never a subnormal.
        let exp = m.call::<Exp>(m.select(is_cut, zero, x));
        m.select(is_cut, zero, exp)
    }
}

/// The logistic function, from `e^-|x|`, which cannot overflow.
pub struct Sigmoid;

impl Function for Sigmoid {
    const OP: Option<&'static str> = Some("sigmoid");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let exp = m.call::<Exp>(m.neg(m.abs(x)));
        let one = m.float(1.0);
        let numerator = m.select(m.less(x, m.float(0.0)), exp, one);
        m.div(numerator, m.add(exp, one))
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

const SQRT_HALF: u32 = 0x3f35_04f3;
const SQRT_TWO_OVER_PI: u32 = 0x3f4c_422a;
/// 0.044715.
const CUBIC_COEFFICIENT: u32 = 0x3d37_2713;

/// GELU: `x/2 · (erf(x/√2) + 1)`.
pub struct GeluErf;

impl Function for GeluErf {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        gate(m, x, m.call::<Erf>(m.mul(x, constant(m, SQRT_HALF))))
    }
}

/// GELU's tanh approximation: `x/2 · (tanh(√(2/π) · (x + 0.044715 x³)) + 1)`.
pub struct GeluTanh;

impl Function for GeluTanh {
    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let cubic = m.fma(m.mul(m.mul(x, x), constant(m, CUBIC_COEFFICIENT)), x, x);
        gate(m, x, m.call::<Tanh>(m.mul(cubic, constant(m, SQRT_TWO_OVER_PI))))
    }
}

/// `x/2 · (step + 1)`, where `step` rises smoothly from -1 to 1.
#[inline(always)]
fn gate<M: Machine>(m: &M, x: M::Float, step: M::Float) -> M::Float {
    m.mul(m.mul(x, m.float(0.5)), m.add(step, m.float(1.0)))
}
