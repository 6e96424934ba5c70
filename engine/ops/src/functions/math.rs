//! The functions on one value, for kernels outside the workspace.

use super::{Cos, Erf, Exp, Function, Log, Machine, Scalar, Sigmoid, Sin, Tanh};

const MACHINE: Scalar<{ cfg!(any(target_feature = "fma", target_arch = "aarch64")) }> = Scalar;

/// `a * b + c`, rounded once. The processor's FMA instruction is used only if the whole program is compiled for it.
/// Otherwise the same bits are computed in software.
#[inline]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    MACHINE.fma(a, b, c)
}

macro_rules! functions {
    ($($name:ident: $function:ty),*) => {
        $(
            #[doc = concat!("Computes the same bits as the op `", stringify!($name), "`.")]
            #[inline]
            pub fn $name(x: f32) -> f32 {
                <$function>::eval(&MACHINE, x)
            }
        )*
    };
}

functions!(exp: Exp, log: Log, tanh: Tanh, erf: Erf, sin: Sin, cos: Cos, sigmoid: Sigmoid);
