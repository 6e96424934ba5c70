//! Floats, and the ways in which a target can compute with them.
//!
//! | Module | Holds |
//! |---|---|
//! | `soft`, `convert` | Arithmetic and casts in integer operations |
//! | `guard` | Native instructions where they are sure to be exact |
//! | `machine` | The functions of rule 6, on these floats |

pub(crate) mod convert;
mod guard;
mod machine;
pub(crate) mod soft;
#[cfg(test)]
mod tests;

use std::ops;

pub(crate) use guard::{Extremes, Role, Watch, exactly, in_integers, needs_watch, vouched};
use isobit_core::DType;
use isobit_core::float::NAN_BITS;
use soft::{INFINITY, SIGN};

use crate::Arithmetic;
use crate::ir::{FloatOp, Op, Routine, Value};
use crate::lang::{self, Bool, I32, U32, Word, with};

/// How float operations are being recorded.
#[derive(Clone, Copy, Default)]
pub(crate) enum Mode {
    /// Native, for the driver's compiler to treat as it likes.
    Bare,
    /// Native, one instruction for each operation.
    Fenced,
    /// Fenced, with operands noted.
    Watched(Watch),
    /// Each operation needs a watch of its own.
    Unchecked,
    #[default]
    Integer,
}

impl Mode {
    pub(crate) fn outermost(arithmetic: Arithmetic) -> Self {
        match arithmetic {
            // A relaxed result must still be within the bound of each operation in turn.
            Arithmetic::Ieee | Arithmetic::Relaxed => Self::Fenced,
            Arithmetic::Guarded => Self::Unchecked,
            Arithmetic::Integer => Self::Integer,
        }
    }
}

pub(crate) fn in_mode<T>(mode: Mode, body: impl FnOnce() -> T) -> T {
    let outer = with(|r| std::mem::replace(&mut r.mode, mode));
    let result = body();
    with(|r| r.mode = outer);
    result
}

#[derive(Clone, Copy)]
pub(crate) struct F32(U32);

impl Word for F32 {
    fn bits(self) -> U32 {
        self.0
    }

    fn from_bits(bits: U32) -> Self {
        Self(bits)
    }
}

impl From<f32> for F32 {
    fn from(value: f32) -> Self {
        Self(value.to_bits().into())
    }
}

fn call(routine: Routine, args: &[U32]) -> F32 {
    if lang::target().arithmetic == Arithmetic::Ieee {
        return F32(routine.inline(args));
    }
    F32(U32::op(Op::Call(routine), &args.iter().map(|arg| arg.0).collect::<Vec<Value>>()))
}

fn compute<const N: usize>(op: FloatOp, x: [F32; N]) -> F32 {
    let native = |fenced| F32(U32::op(Op::Float { op, fenced }, &x.map(|x| x.0.0)));
    let (routine, roles): (_, &[Role]) = match op {
        FloatOp::Add => (Routine::Add, &[Role::Addend, Role::Addend]),
        FloatOp::Mul => (Routine::Mul, &[Role::Left, Role::Right]),
        FloatOp::Fma => (Routine::Fma, &[Role::Left, Role::Right, Role::Addend]),
        FloatOp::Div => (Routine::Div, &[]),
        FloatOp::Sqrt => (Routine::Sqrt, &[]),
    };
    // No shading language promises to round a quotient or a root correctly, and no probe can show it.
    let can_be_native = !roles.is_empty();
    match with(|r| r.mode) {
        Mode::Bare => native(false),
        Mode::Fenced if can_be_native || !needs_watch() => native(true),
        Mode::Watched(watch) if can_be_native => {
            roles.iter().zip(x).for_each(|(&role, x)| watch.note(role, x));
            native(true)
        }
        Mode::Unchecked if can_be_native => exactly(|| compute(op, x)),
        _ => call(routine, &x.map(|x| x.0)),
    }
}

impl F32 {
    pub(crate) const ZERO: Self = Self(U32::ZERO);

    /// A number that the launch supplies.
    pub(crate) fn param(value: f32) -> Self {
        Self(lang::param(value.to_bits() as usize))
    }

    /// The value of an element of a float type. Bits above a narrow one are ignored.
    pub(crate) fn widen(dtype: DType, bits: U32) -> Self {
        match dtype {
            DType::BF16 => Self(bits << 16),
            DType::F16 if lang::target().arithmetic == Arithmetic::Ieee => {
                Self(U32::op(Op::WidenHalf, &[bits.0]))
            }
            DType::F16 => call(Routine::WidenHalf, &[bits]),
            _ => Self(bits),
        }
    }

    /// The values of the elements in a word.
    pub(crate) fn unpack(dtype: DType, word: U32) -> Vec<Self> {
        match dtype {
            DType::BF16 => vec![Self(word << 16), Self(word & 0xffff_0000)],
            DType::F16 => vec![Self::widen(dtype, word), Self::widen(dtype, word >> 16)],
            _ => vec![Self(word)],
        }
    }

    pub(crate) fn from_int(x: I32) -> Self {
        call(Routine::IntToFloat, &[x.bits()])
    }

    pub(crate) fn fma(self, factor: Self, addend: Self) -> Self {
        compute(FloatOp::Fma, [self, factor, addend])
    }

    /// A step of rule 3, which must be inside [`exactly`]. `sum` is +0 or came from such steps, so it needs no check.
    pub(crate) fn dot_step(self, factor: Self, sum: Self) -> Self {
        if let Mode::Watched(watch) = with(|r| r.mode) {
            watch.note(Role::Left, self);
            watch.note(Role::Right, factor);
        }
        vouched(|| self.fma(factor, sum))
    }

    /// Where operations go unwatched and their result is watched later, makes that NaN unless all that it came
    /// from is finite. So the watch does not depend on what the device makes of infinities.
    pub(crate) fn suspect_unless_finite(self, sources: &[Self]) -> Self {
        if !needs_watch() || !matches!(with(|r| r.mode), Mode::Fenced) {
            return self;
        }
        sources
            .iter()
            .fold(self, |value, source| Self(source.abs().0.lt(INFINITY).pick(value.0, NAN_BITS)))
    }

    pub(crate) fn sqrt(self) -> Self {
        compute(FloatOp::Sqrt, [self])
    }

    pub(crate) fn abs(self) -> Self {
        Self(self.0 & !SIGN)
    }

    fn is_nan(self) -> Bool {
        self.abs().0.gt(INFINITY)
    }

    pub(crate) fn canonical_bits(self) -> U32 {
        self.is_nan().pick(NAN_BITS, self.0)
    }

    /// A word that sorts as rule 7 ranks floats: -0 below +0, and NaN above everything. It is never 0.
    pub(crate) fn rank(self) -> U32 {
        let bits = self.canonical_bits();
        bits ^ ((bits.signed() >> 31).bits() | SIGN)
    }

    pub(crate) fn from_rank(rank: U32) -> Self {
        Self(rank ^ (((rank ^ SIGN).signed() >> 31).bits() | SIGN))
    }

    /// Compares by bits, since devices flush subnormals and assume away NaN in their own comparisons.
    fn compare(self, other: Self, holds: impl Fn(I32, I32) -> Bool) -> Bool {
        let number = |x: Self| x.0.signed().is_negative().select(-x.abs().0, x.0).signed();
        holds(number(self), number(other)) & !(self.is_nan() | other.is_nan())
    }

    pub(crate) fn eq(self, other: Self) -> Bool {
        self.compare(other, |a, b| a.bits().eq(b.bits()))
    }

    pub(crate) fn lt(self, other: Self) -> Bool {
        self.compare(other, I32::lt)
    }

    pub(crate) fn le(self, other: Self) -> Bool {
        self.compare(other, |a, b| !b.lt(a))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident |$a:ident, $b:ident| $result:expr;)*) => {$(
        impl ops::$name for F32 {
            type Output = Self;

            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $result
            }
        }
    )*};
}

operators! {
    Add add |a, b| compute(FloatOp::Add, [a, b]);
    Sub sub |a, b| compute(FloatOp::Add, [a, ops::Neg::neg(b)]);
    Mul mul |a, b| compute(FloatOp::Mul, [a, b]);
    Div div |a, b| compute(FloatOp::Div, [a, b]);
}

impl ops::Neg for F32 {
    type Output = Self;

    /// A compiler that saw the constant could take it for a negation, and make `b - a` of `-(a - b)`.
    fn neg(self) -> Self {
        if !needs_watch() {
            return Self(self.0 ^ SIGN);
        }
        let sign = with(|r| r.hidden_sign).unwrap_or_else(|| lang::param(SIGN as usize));
        with(|r| r.hidden_sign = Some(sign));
        Self(self.0 ^ sign)
    }
}
