//! The float type of the kernel language.

use std::ops;

use isobit_core::float::{F16_NAN_BITS, NAN_BITS};
use isobit_core::{DType, Storage};

use super::mode::{call_routine, emit_float};
use super::{
    FloatMode, INFINITY_BITS, Role, SIGN_BIT, convert, is_guarded, with_caller_range_check,
};
use crate::Arithmetic;
use crate::ir::{Comparison, Conversion, FloatOp, Opcode, Routine};
use crate::lang::{self, Bool, I32, U32, Word, with_recorder};

/// An f32 on the device, held as its bits. Each operator rounds once, as rule 1 (arithmetic) requires.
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

impl F32 {
    pub(crate) const ZERO: Self = Self(U32::ZERO);

    /// Adds a float parameter to the dispatch, as [`lang::param`] adds an integer.
    pub(crate) fn param(value: f32) -> Self {
        Self(lang::param(value.to_bits() as usize))
    }

    /// Widens the element of `dtype` in the low bits of a word. Any higher bits are ignored.
    ///
    /// Elements of a block type must already be dequantised, and the bits of other types are kept as they are.
    pub(crate) fn widen(dtype: DType, bits: U32) -> Self {
        match dtype.storage() {
            Storage::BF16 => Self(bits << 16),
            Storage::F16 if is_ieee() => Self(convert_natively(Conversion::F16ToF32, bits)),
            Storage::F16 => call_routine(Routine::F16ToF32, &[bits]),
            Storage::F32 | Storage::Block(_) | Storage::I32 | Storage::Bool => Self(bits),
        }
    }

    /// [`Self::widen`] for every element in a word, lowest first.
    pub(crate) fn widen_all(dtype: DType, word: U32) -> Vec<Self> {
        match dtype.storage() {
            Storage::BF16 => vec![Self(word << 16), Self(word & 0xffff_0000)],
            Storage::F16 => vec![Self::widen(dtype, word), Self::widen(dtype, word >> 16)],
            Storage::F32 | Storage::Block(_) | Storage::I32 | Storage::Bool => vec![Self(word)],
        }
    }

    pub(crate) fn from_i32(x: I32) -> Self {
        if is_ieee() {
            return Self(convert_natively(Conversion::I32ToF32, x.bits()));
        }
        call_routine(Routine::I32ToF32, &[x.bits()])
    }

    /// Truncates and saturates. NaN gives 0.
    pub(crate) fn to_i32(self) -> U32 {
        if is_ieee() {
            return convert_natively(Conversion::F32ToI32, self.0);
        }
        convert::f32_to_i32(self.0)
    }

    /// The bits of the nearest f16.
    pub(crate) fn to_f16(self) -> U32 {
        if !is_ieee() {
            return convert::f32_to_f16(self.0);
        }
        let narrowed = convert_natively(Conversion::F32ToF16, self.0);
        self.is_nan().select_u32(u32::from(F16_NAN_BITS), narrowed)
    }

    /// `self * factor + addend`, rounded once.
    pub(crate) fn fma(self, factor: Self, addend: Self) -> Self {
        emit_float(FloatOp::Fma, [self, factor, addend])
    }

    /// One `fma` of rule 3 (dot product), which must be inside [`exact_region`](super::exact_region).
    ///
    /// Only the factors are range-checked. `sum` is +0 or the result of such steps, so it is in range if they were.
    pub(crate) fn dot_fma(self, factor: Self, sum: Self) -> Self {
        if let FloatMode::Tracked(tracker) = FloatMode::current() {
            tracker.track(Role::LeftFactor, self);
            tracker.track(Role::RightFactor, factor);
        }
        with_caller_range_check(|| self.fma(factor, sum))
    }

    /// Inside [`with_caller_range_check`], replaces this value by NaN unless all of its `inputs` are finite.
    ///
    /// The caller checks only this value, and a device may compute anything from an infinity or a NaN. The NaN makes
    /// sure that the check fails. In any other region the inputs were themselves checked, so nothing is recorded.
    pub(crate) fn poison_unless_finite(self, inputs: &[Self]) -> Self {
        if !is_guarded() || !matches!(FloatMode::current(), FloatMode::Fenced) {
            return self;
        }
        let mut bits = self.0;
        for input in inputs {
            let is_finite = input.abs().0.lt(INFINITY_BITS);
            bits = is_finite.select_u32(bits, NAN_BITS);
        }
        Self(bits)
    }

    pub(crate) fn sqrt(self) -> Self {
        emit_float(FloatOp::Sqrt, [self])
    }

    pub(crate) fn abs(self) -> Self {
        Self(self.0 & !SIGN_BIT)
    }

    pub(crate) fn is_nan(self) -> Bool {
        self.abs().0.gt(INFINITY_BITS)
    }

    /// The bits, with every NaN replaced by the contract's one NaN.
    pub(crate) fn canonical_bits(self) -> U32 {
        self.is_nan().select_u32(NAN_BITS, self.0)
    }

    /// An unsigned integer that sorts as rule 7 (order) ranks floats, with -0 below +0 and NaN above everything.
    ///
    /// This is radix sort's mapping: flip every bit of a negative float, and only the sign of a positive one. No key is
    /// 0, so 0 is the identity of a maximum of keys.
    pub(crate) fn sort_key(self) -> U32 {
        let bits = self.canonical_bits();
        bits ^ ((bits.signed() >> 31).bits() | SIGN_BIT)
    }

    /// The inverse of [`Self::sort_key`].
    pub(crate) fn from_sort_key(key: U32) -> Self {
        Self(key ^ (((key ^ SIGN_BIT).signed() >> 31).bits() | SIGN_BIT))
    }

    /// An IEEE 754 comparison. A shading language's own may flush subnormals or assume that there is no NaN.
    fn compare(self, other: Self, comparison: Comparison) -> Bool {
        if is_ieee() {
            return Bool::emit(Opcode::FloatCompare(comparison), &[self.0.0, other.0.0]);
        }
        // From sign and magnitude to two's complement, which also makes the two zeros equal.
        let [a, b] = [self, other].map(|x| x.0.signed().is_negative().select(-x.abs().0, x.0));
        let holds = match comparison {
            Comparison::Equal => a.eq(b),
            Comparison::Less => a.signed().lt(b.signed()),
            Comparison::LessEqual => !b.signed().lt(a.signed()),
        };
        holds & !(self.is_nan() | other.is_nan())
    }

    pub(crate) fn eq(self, other: Self) -> Bool {
        self.compare(other, Comparison::Equal)
    }

    pub(crate) fn lt(self, other: Self) -> Bool {
        self.compare(other, Comparison::Less)
    }

    pub(crate) fn le(self, other: Self) -> Bool {
        self.compare(other, Comparison::LessEqual)
    }
}

fn is_ieee() -> bool {
    lang::target().arithmetic == Arithmetic::Ieee
}

fn convert_natively(conversion: Conversion, bits: U32) -> U32 {
    U32::emit(Opcode::Convert(conversion), &[bits.0])
}

impl ops::Add for F32 {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        emit_float(FloatOp::Add, [self, other])
    }
}

impl ops::Sub for F32 {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        emit_float(FloatOp::Add, [self, -other])
    }
}

impl ops::Mul for F32 {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        emit_float(FloatOp::Mul, [self, other])
    }
}

impl ops::Div for F32 {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        emit_float(FloatOp::Div, [self, other])
    }
}

impl ops::Neg for F32 {
    type Output = Self;

    fn neg(self) -> Self {
        Self(self.0 ^ sign_bit_for_negation())
    }
}

/// Guarded arithmetic takes the sign bit from a parameter. A compiler that saw the constant could recognise a negation
/// and rewrite `-(a - b)` as `b - a`, which gives a zero the wrong sign.
fn sign_bit_for_negation() -> U32 {
    if !is_guarded() {
        return SIGN_BIT.into();
    }
    if let Some(sign_bit) = with_recorder(|r| r.float.opaque_sign_bit) {
        return sign_bit;
    }
    let sign_bit = lang::param(SIGN_BIT as usize);
    with_recorder(|r| r.float.opaque_sign_bit = Some(sign_bit));
    sign_bit
}
