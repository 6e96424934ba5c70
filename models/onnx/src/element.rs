//! ONNX's element types.

use std::fmt;
use std::ops::RangeInclusive;

use isobit_core::{DType, Error, Result};

/// ONNX's number for float64, which no device holds and so is no [`ElementType`].
pub(crate) const FLOAT64: i64 = 11;

/// The names of `TensorProto.DataType`, by number.
const NAMES: [&str; 29] = [
    "undefined",
    "float32",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "string",
    "bool",
    "float16",
    "float64",
    "uint32",
    "uint64",
    "complex64",
    "complex128",
    "bfloat16",
    "float8e4m3fn",
    "float8e4m3fnuz",
    "float8e5m2",
    "float8e5m2fnuz",
    "uint4",
    "int4",
    "float4e2m1",
    "float8e8m0",
    "uint2",
    "int2",
    "float6e2m3",
    "float6e3m2",
];

/// The type that a model declares for a tensor's elements. It prints as NumPy's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ElementType {
    F32 = 1,
    U8 = 2,
    I8 = 3,
    U16 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    Bool = 9,
    F16 = 10,
    BF16 = 16,
}

impl ElementType {
    /// The type with this number in a file.
    pub(crate) fn from_code(code: i64) -> Result<Self> {
        use ElementType::{BF16, Bool, F16, F32, I8, I16, I32, I64, U8, U16};

        let all = [F32, U8, I8, U16, I16, I32, I64, Bool, F16, BF16];
        all.into_iter().find(|&element| element as i64 == code).ok_or_else(
            || match usize::try_from(code).ok().and_then(|code| NAMES.get(code)) {
                Some(name) => Error::unsupported(format!("the type {name}")),
                None => Error::unsupported(format!("the type number {code}")),
            },
        )
    }

    /// NumPy's name for the type, such as `int64`.
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }

    /// The type of the [`Tensor`](isobit_core::Tensor) that holds such elements. Every integer is held as an i32.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::Bool => DType::Bool,
            Self::U8 | Self::I8 | Self::U16 | Self::I16 | Self::I32 | Self::I64 => DType::I32,
        }
    }

    /// The bytes of one element in a file.
    pub(crate) fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    pub(crate) fn is_integer(self) -> bool {
        self.dtype() == DType::I32
    }

    /// The value of an integer or a bool of this type that has the low bits of `value`.
    pub(crate) fn wrap(self, value: i64) -> i64 {
        match self {
            Self::Bool => (value != 0).into(),
            Self::U8 => (value as u8).into(),
            Self::I8 => (value as i8).into(),
            Self::U16 => (value as u16).into(),
            Self::I16 => (value as i16).into(),
            Self::I32 => (value as i32).into(),
            Self::I64 | Self::F32 | Self::F16 | Self::BF16 => value,
        }
    }

    /// The integers of this type that a device can hold.
    pub(crate) fn range(self) -> RangeInclusive<i32> {
        match self {
            Self::Bool => 0..=1,
            Self::U8 => 0..=u8::MAX.into(),
            Self::I8 => i8::MIN.into()..=i8::MAX.into(),
            Self::U16 => 0..=u16::MAX.into(),
            Self::I16 => i16::MIN.into()..=i16::MAX.into(),
            Self::I32 | Self::I64 | Self::F32 | Self::F16 | Self::BF16 => i32::MIN..=i32::MAX,
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
