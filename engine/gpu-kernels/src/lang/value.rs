//! Integers, truth values and variables. Floats are in `float`.

use std::marker::PhantomData;
use std::ops;

use super::recorder::Span;
use super::with;
use crate::ir::{Kind, Op, Statement, Value};

#[derive(Clone, Copy)]
pub(crate) struct U32(pub(crate) Value);

/// A word that compares and shifts as signed. Other arithmetic is that of its [`Word::bits`].
#[derive(Clone, Copy)]
pub(crate) struct I32(U32);

#[derive(Clone, Copy)]
pub(crate) struct Bool(pub(crate) Value);

/// A type that a word holds.
pub(crate) trait Word: Copy {
    fn bits(self) -> U32;
    fn from_bits(bits: U32) -> Self;
}

impl Word for U32 {
    fn bits(self) -> U32 {
        self
    }

    fn from_bits(bits: U32) -> Self {
        bits
    }
}

impl Word for I32 {
    fn bits(self) -> U32 {
        self.0
    }

    fn from_bits(bits: U32) -> Self {
        Self(bits)
    }
}

impl From<u32> for U32 {
    fn from(word: u32) -> Self {
        Self(Value::Word(word))
    }
}

impl U32 {
    pub(crate) const ZERO: Self = Self(Value::Word(0));

    pub(crate) fn op(op: Op, args: &[Value]) -> Self {
        Self(with(|r| r.apply(Kind::Word, op, args)))
    }

    pub(crate) fn signed(self) -> I32 {
        I32(self)
    }

    pub(crate) fn min(self, other: impl Into<U32>) -> Self {
        Self::op(Op::Min, &[self.0, other.into().0])
    }

    pub(crate) fn max(self, other: impl Into<U32>) -> Self {
        Self::op(Op::Max, &[self.0, other.into().0])
    }

    pub(crate) fn mul_high(self, other: impl Into<U32>) -> Self {
        Self::op(Op::MulHigh, &[self.0, other.into().0])
    }

    pub(crate) fn leading_zeros(self) -> Self {
        Self::op(Op::LeadingZeros, &[self.0])
    }

    /// The quotient and the remainder. The divisor must not be 0.
    pub(crate) fn div_rem(self, divisor: impl Into<U32>) -> (Self, Self) {
        let divisor = divisor.into();
        if let Value::Word(word) = divisor.0
            && word.is_power_of_two()
        {
            return (self >> word.ilog2(), self & (word - 1));
        }
        let quotient = Self::op(Op::Div, &[self.0, divisor.0]);
        (quotient, self - quotient * divisor)
    }

    /// The quotient and the remainder for a divisor of `2^shift`.
    pub(crate) fn split(self, shift: U32) -> (Self, Self) {
        let high = self >> shift;
        (high, self - (high << shift))
    }

    /// The number of pieces of `size`, a power of two, that cover this many.
    pub(crate) fn pieces(self, size: u32) -> Self {
        (self + (size - 1)) >> size.ilog2()
    }

    pub(crate) fn eq(self, other: impl Into<U32>) -> Bool {
        Bool::op(Op::Equal, &[self.0, other.into().0])
    }

    pub(crate) fn ne(self, other: impl Into<U32>) -> Bool {
        !self.eq(other)
    }

    pub(crate) fn lt(self, other: impl Into<U32>) -> Bool {
        Bool::op(Op::Less, &[self.0, other.into().0])
    }

    pub(crate) fn gt(self, other: impl Into<U32>) -> Bool {
        other.into().lt(self)
    }

    pub(crate) fn ge(self, other: impl Into<U32>) -> Bool {
        !self.lt(other)
    }
}

impl I32 {
    pub(crate) fn lt(self, other: I32) -> Bool {
        Bool::op(Op::LessSigned, &[self.0.0, other.0.0])
    }

    pub(crate) fn is_negative(self) -> Bool {
        self.lt(U32::ZERO.signed())
    }

    pub(crate) fn abs(self) -> U32 {
        self.is_negative().select(-self.0, self.0)
    }
}

impl Bool {
    pub(crate) const TRUE: Self = Self(Value::Bool(true));

    fn op(op: Op, args: &[Value]) -> Self {
        Self(with(|r| r.apply(Kind::Bool, op, args)))
    }

    /// `yes` where this holds, otherwise `no`.
    pub(crate) fn select<T: Word>(self, yes: T, no: T) -> T {
        T::from_bits(self.pick(yes.bits(), no.bits()))
    }

    /// [`Self::select`] for words that may be constants.
    pub(crate) fn pick(self, yes: impl Into<U32>, no: impl Into<U32>) -> U32 {
        U32::op(Op::Select, &[self.0, yes.into().0, no.into().0])
    }

    /// 1 or 0.
    pub(crate) fn count(self) -> U32 {
        self.pick(1, 0)
    }
}

macro_rules! operators {
    ($ty:ident: $($name:ident $method:ident $op:ident),*) => {$(
        impl<T: Into<$ty>> ops::$name<T> for $ty {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::op(Op::$op, &[self.0, other.into().0])
            }
        }
    )*};
}

operators!(U32: Add add Add, Sub sub Sub, Mul mul Mul, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);
operators!(Bool: BitAnd bitand Both, BitOr bitor Either);

/// Shifts take their count modulo 32, since languages disagree about larger ones.
macro_rules! shift {
    ($ty:ident $name:ident $method:ident $op:ident) => {
        impl<T: Into<U32>> ops::$name<T> for $ty {
            type Output = Self;

            fn $method(self, count: T) -> Self {
                let count = ops::BitAnd::bitand(count.into(), 31);
                Self::from_bits(U32::op(Op::$op, &[self.bits().0, count.0]))
            }
        }
    };
}

shift!(U32 Shl shl ShiftLeft);
shift!(U32 Shr shr ShiftRight);
shift!(I32 Shr shr ShiftRightSigned);

impl ops::Neg for U32 {
    type Output = Self;

    fn neg(self) -> Self {
        Self::ZERO - self
    }
}

impl ops::Not for Bool {
    type Output = Self;

    fn not(self) -> Self {
        Self::op(Op::Not, &[self.0])
    }
}

/// A value that loops and branches may change.
#[derive(Clone, Copy)]
pub(crate) struct Var<T>(u32, PhantomData<T>);

impl<T: Word> Var<T> {
    pub(crate) fn new(value: T) -> Self {
        with(|r| {
            let to = r.register(Kind::Word, Span::ANY);
            r.push(Statement::Declare { to, value: value.bits().0 });
            Self(to, PhantomData)
        })
    }

    pub(crate) fn get(self) -> T {
        T::from_bits(U32::op(Op::Copy, &[Value::Register(self.0)]))
    }

    pub(crate) fn set(self, value: T) {
        with(|r| r.push(Statement::Assign { to: self.0, value: value.bits().0 }));
    }
}
