//! The integers, predicates and mutable variables of the device. Floats are in the `float` module.

use std::marker::PhantomData;
use std::ops;

use super::recorder::Bounds;
use super::{Divisor, with_recorder};
use crate::ir::{Opcode, RegisterType, Scalar, Statement};

/// An unsigned 32-bit integer on the device. Its operators record instructions, and wrap.
#[derive(Clone, Copy)]
pub(crate) struct U32(pub(crate) Scalar);

/// A signed view of a word, for comparisons and arithmetic shifts. For other operations, use its [`Word::bits`].
#[derive(Clone, Copy)]
pub(crate) struct I32(U32);

/// A predicate on the device. `&` and `|` evaluate both sides.
#[derive(Clone, Copy)]
pub(crate) struct Bool(pub(crate) Scalar);

/// A device type that fits a 32-bit register. Converting to and from its bits records nothing.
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
        Self(Scalar::Word(word))
    }
}

impl U32 {
    pub(crate) const ZERO: Self = Self(Scalar::Word(0));

    /// Records an instruction whose result is a word.
    pub(crate) fn emit(op: Opcode, args: &[Scalar]) -> Self {
        Self(with_recorder(|r| r.emit(RegisterType::Word, op, args)))
    }

    pub(crate) fn signed(self) -> I32 {
        I32(self)
    }

    pub(crate) fn min(self, other: impl Into<U32>) -> Self {
        Self::emit(Opcode::Min, &[self.0, other.into().0])
    }

    pub(crate) fn max(self, other: impl Into<U32>) -> Self {
        Self::emit(Opcode::Max, &[self.0, other.into().0])
    }

    /// The upper half of the 64-bit product.
    pub(crate) fn mul_high(self, other: impl Into<U32>) -> Self {
        Self::emit(Opcode::MulHigh, &[self.0, other.into().0])
    }

    pub(crate) fn leading_zeros(self) -> Self {
        Self::emit(Opcode::LeadingZeros, &[self.0])
    }

    /// The dot product of the signed bytes of two words, plus `sum`.
    pub(crate) fn dot_bytes(self, other: Self, sum: Self) -> Self {
        Self::emit(Opcode::DotBytes, &[self.0, other.0, sum.0])
    }

    /// The bytes that the four low nibbles of `selectors` number, among those of `self` and then of `high`.
    pub(crate) fn permute(self, high: impl Into<U32>, selectors: impl Into<U32>) -> Self {
        Self::emit(Opcode::Permute, &[self.0, high.into().0, selectors.into().0])
    }

    /// The quotient and the remainder for a constant power of two.
    pub(crate) fn div_rem(self, divisor: u32) -> (Self, Self) {
        debug_assert!(divisor.is_power_of_two());
        (self >> divisor.ilog2(), self & (divisor - 1))
    }

    /// The quotient and the remainder for a size, which becomes a parameter.
    pub(crate) fn div_rem_size(self, size: usize) -> (Self, Self) {
        Divisor::new(size).divide(self)
    }

    /// `self - other`, or 0 if that is negative.
    pub(crate) fn saturating_sub(self, other: U32) -> Self {
        self - other.min(self)
    }

    /// The quotient and the remainder for a power of two that is known only on the device.
    pub(crate) fn div_rem_pow2(self, log2_divisor: U32) -> (Self, Self) {
        let quotient = self >> log2_divisor;
        (quotient, self - (quotient << log2_divisor))
    }

    /// The quotient rounded up. The divisor must be a power of two.
    pub(crate) fn div_ceil(self, divisor: u32) -> Self {
        (self + (divisor - 1)) >> divisor.ilog2()
    }

    pub(crate) fn eq(self, other: impl Into<U32>) -> Bool {
        Bool::emit(Opcode::Equal, &[self.0, other.into().0])
    }

    pub(crate) fn ne(self, other: impl Into<U32>) -> Bool {
        !self.eq(other)
    }

    pub(crate) fn lt(self, other: impl Into<U32>) -> Bool {
        Bool::emit(Opcode::Less, &[self.0, other.into().0])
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
        Bool::emit(Opcode::LessSigned, &[self.0.0, other.0.0])
    }

    pub(crate) fn is_negative(self) -> Bool {
        self.lt(U32::ZERO.signed())
    }

    pub(crate) fn abs(self) -> U32 {
        self.is_negative().select(-self.0, self.0)
    }
}

impl Bool {
    pub(crate) const TRUE: Self = Self(Scalar::Bool(true));

    /// Records an instruction whose result is a predicate.
    pub(crate) fn emit(op: Opcode, args: &[Scalar]) -> Self {
        Self(with_recorder(|r| r.emit(RegisterType::Bool, op, args)))
    }

    /// `self ? yes : no`, without a branch.
    pub(crate) fn select<T: Word>(self, yes: T, no: T) -> T {
        T::from_bits(self.select_u32(yes.bits(), no.bits()))
    }

    /// [`Self::select`] for integers, either of which may be a Rust `u32`.
    pub(crate) fn select_u32(self, yes: impl Into<U32>, no: impl Into<U32>) -> U32 {
        U32::emit(Opcode::Select, &[self.0, yes.into().0, no.into().0])
    }

    /// 1 for true and 0 for false.
    pub(crate) fn to_u32(self) -> U32 {
        self.select_u32(1, 0)
    }
}

macro_rules! operators {
    ($ty:ident: $($name:ident $method:ident $op:ident),*) => {$(
        impl<T: Into<$ty>> ops::$name<T> for $ty {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::emit(Opcode::$op, &[self.0, other.into().0])
            }
        }
    )*};
}

operators!(U32: Add add Add, Sub sub Sub, Mul mul Mul, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);
operators!(Bool: BitAnd bitand LogicalAnd, BitOr bitor LogicalOr);

/// Shifts take their count modulo 32, since PTX and WGSL disagree about larger counts.
macro_rules! shift {
    ($ty:ident $name:ident $method:ident $op:ident) => {
        impl<T: Into<U32>> ops::$name<T> for $ty {
            type Output = Self;

            fn $method(self, count: T) -> Self {
                let count = ops::BitAnd::bitand(count.into(), 31);
                Self::from_bits(U32::emit(Opcode::$op, &[self.bits().0, count.0]))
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
        Self::emit(Opcode::Not, &[self.0])
    }
}

/// A mutable register, for a value that a loop or a branch on the device changes.
#[derive(Clone, Copy)]
pub(crate) struct Var<T> {
    register: u32,
    value: PhantomData<T>,
}

impl<T: Word> Var<T> {
    pub(crate) fn new(value: T) -> Self {
        with_recorder(|r| {
            let register = r.new_register(RegisterType::Word, Bounds::ANY);
            r.push(Statement::Declare { to: register, value: value.bits().0 });
            Self { register, value: PhantomData }
        })
    }

    /// A copy of the current value, which a later [`Self::set`] does not change.
    pub(crate) fn get(self) -> T {
        T::from_bits(U32::emit(Opcode::Copy, &[Scalar::Register(self.register)]))
    }

    pub(crate) fn set(self, value: T) {
        with_recorder(|r| r.push(Statement::Assign { to: self.register, value: value.bits().0 }));
    }
}
