//! The soft-float library. A shader calls these routines, since inlining them would make its text very long.

use super::{Body, Scalar};
use crate::float::{convert, soft};
use crate::lang::{self, U32};

/// A function from one to three words to a word, in integer instructions. No routine calls another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Routine {
    Add,
    Mul,
    Fma,
    Div,
    Sqrt,
    I32ToF32,
    F16ToF32,
}

/// What a printer needs to define a [`Routine`].
#[derive(Debug)]
pub struct RoutineDefinition {
    /// The number of arguments, which the body reads as [`Scalar::Param`].
    pub arguments: u32,
    /// Straight-line code, with no memory access.
    pub body: Body,
    /// The return value.
    pub result: Scalar,
}

impl Routine {
    /// The routine's identifier in a shader.
    pub fn name(self) -> &'static str {
        match self {
            Self::Add => "exact_add",
            Self::Mul => "exact_mul",
            Self::Fma => "exact_fma",
            Self::Div => "exact_div",
            Self::Sqrt => "exact_sqrt",
            Self::I32ToF32 => "int_to_float",
            Self::F16ToF32 => "widen_half",
        }
    }

    /// Records the routine as a function of its own.
    pub fn definition(self) -> RoutineDefinition {
        let arguments = match self {
            Self::Sqrt | Self::I32ToF32 | Self::F16ToF32 => 1,
            Self::Add | Self::Mul | Self::Div => 2,
            Self::Fma => 3,
        };
        lang::record_routine(arguments, |args| self.inline(args))
    }

    /// Records the routine's instructions into the current shader.
    fn inline(self, args: &[U32]) -> U32 {
        match self {
            Self::Add => soft::add(args[0], args[1]),
            Self::Mul => soft::mul(args[0], args[1]),
            Self::Fma => soft::fma(args[0], args[1], args[2]),
            Self::Div => soft::div(args[0], args[1]),
            Self::Sqrt => soft::sqrt(args[0]),
            Self::I32ToF32 => convert::i32_to_f32(args[0]),
            Self::F16ToF32 => convert::f16_to_f32(args[0]),
        }
    }
}
