//! The elementary functions of rule 6 (functions), and the activations built from them.
//!
//! Each function is a branch-free program over a [`Machine`]. Run on [`Scalar`], the program computes a value, in a
//! loop that the compiler vectorises. Run on a graph, the same program builds the op's decomposition. So a backend's
//! fused kernel and the reference cannot drift apart.
//!
//! The polynomials are minimax fits, weighted for relative error in the final result, whose
//! coefficients were rounded to f32 one at a time from the lowest degree, refitting the rest.

mod activation;
mod atan;
mod erf;
mod exp;
mod graph;
mod log;
pub mod math;
mod pow;
mod scalar;
mod tanh;
mod trig;

pub use activation::{ATTENTION_CUT, CutExp, GeluErf, GeluTanh, Relu, Sigmoid, Silu};
pub(crate) use atan::Atan;
pub use erf::Erf;
pub use exp::Exp;
pub(crate) use graph::{build, build_power};
pub use log::Log;
pub use scalar::Scalar;
pub use tanh::Tanh;
pub use trig::{Cos, Sin};

/// A function of one f32.
pub trait Function: 'static {
    /// The op that computes the function, if there is one that takes no attributes.
    const OP: Option<&'static str> = None;

    /// Runs the function's program on a machine.
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float;
}

/// The primitive ops, on single values. Each method means what the op of the same name means.
///
/// No program's result depends on the bits of a NaN, so [`Machine::bits`] need not canonicalise them.
#[allow(missing_docs)]
pub trait Machine {
    type Float: Copy;
    type Int: Copy;
    type Bool: Copy;

    /// Applies another function. A graph keeps the call as one node, which a backend may have a kernel for.
    fn call<F: Function>(&self, x: Self::Float) -> Self::Float;

    fn float(&self, value: f32) -> Self::Float;
    fn int(&self, value: i32) -> Self::Int;

    fn add(&self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn sub(&self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(&self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(&self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn fma(&self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    fn neg(&self, x: Self::Float) -> Self::Float;
    fn abs(&self, x: Self::Float) -> Self::Float;
    fn less(&self, a: Self::Float, b: Self::Float) -> Self::Bool;
    fn less_equal(&self, a: Self::Float, b: Self::Float) -> Self::Bool;
    fn select(&self, condition: Self::Bool, a: Self::Float, b: Self::Float) -> Self::Float;

    fn add_int(&self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn sub_int(&self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul_int(&self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul_high(&self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn and(&self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(&self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(&self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(&self, x: Self::Int, count: Self::Int) -> Self::Int;
    fn shift_right(&self, x: Self::Int, count: Self::Int) -> Self::Int;
    fn shift_right_logical(&self, x: Self::Int, count: Self::Int) -> Self::Int;
    fn less_int(&self, a: Self::Int, b: Self::Int) -> Self::Bool;
    fn select_int(&self, condition: Self::Bool, a: Self::Int, b: Self::Int) -> Self::Int;

    fn bits(&self, x: Self::Float) -> Self::Int;
    fn with_bits(&self, bits: Self::Int) -> Self::Float;
    fn to_float(&self, x: Self::Int) -> Self::Float;
}

/// ln 2 as the sum of two floats: the nearest f32, and what that leaves over.
const LN_2_HIGH: u32 = 0x3f31_7218;
const LN_2_LOW: u32 = 0xb102_e308;

/// Constants are written as bits, so that no decimal parser stands between the contract and the code.
#[inline(always)]
fn constant<M: Machine>(m: &M, bits: u32) -> M::Float {
    m.float(f32::from_bits(bits))
}

/// Horner's rule with `fma`. The coefficients start at degree 0.
#[inline(always)]
fn polynomial<M: Machine, const N: usize>(m: &M, x: M::Float, coefficients: [u32; N]) -> M::Float {
    let mut value = constant(m, coefficients[N - 1]);
    for degree in (0..N - 1).rev() {
        value = m.fma(value, x, constant(m, coefficients[degree]));
    }
    value
}

/// `y`, negated if the sign bit of `x` is set.
#[inline(always)]
fn times_sign<M: Machine>(m: &M, y: M::Float, x: M::Float) -> M::Float {
    m.with_bits(m.xor(m.bits(y), m.and(m.bits(x), m.int(i32::MIN))))
}
