//! Long integer programs that shaders call, so that their text stays short.

use super::{Code, Value};
use crate::float::{convert, soft};
use crate::lang::{self, U32};

/// A program from the bits of one to three values to the bits of another. It calls no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Routine {
    Add,
    Mul,
    Fma,
    Div,
    Sqrt,
    IntToFloat,
    WidenHalf,
}

/// The code of a [`Routine`]. Its arguments are [`Value::Param`].
#[derive(Debug)]
pub struct Function {
    /// The number of arguments.
    pub arguments: u32,
    /// Statements with no branch and no memory access.
    pub code: Code,
    /// What it returns.
    pub result: Value,
}

impl Routine {
    /// An identifier.
    pub fn name(self) -> &'static str {
        self.signature().0
    }

    /// Its code.
    pub fn function(self) -> Function {
        let arguments = self.signature().1;
        let (code, result) = lang::function(arguments, |x| self.inline(x));
        Function { arguments, code, result }
    }

    fn signature(self) -> (&'static str, u32) {
        match self {
            Self::Add => ("exact_add", 2),
            Self::Mul => ("exact_mul", 2),
            Self::Fma => ("exact_fma", 3),
            Self::Div => ("exact_div", 2),
            Self::Sqrt => ("exact_sqrt", 1),
            Self::IntToFloat => ("int_to_float", 1),
            Self::WidenHalf => ("widen_half", 1),
        }
    }

    pub(crate) fn inline(self, x: &[U32]) -> U32 {
        match self {
            Self::Add => soft::add(x[0], x[1]),
            Self::Mul => soft::mul(x[0], x[1]),
            Self::Fma => soft::fma(x[0], x[1], x[2]),
            Self::Div => soft::div(x[0], x[1]),
            Self::Sqrt => soft::sqrt(x[0]),
            Self::IntToFloat => convert::int_to_float(x[0]),
            Self::WidenHalf => convert::widen_half(x[0]),
        }
    }
}
