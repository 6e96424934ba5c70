//! Rule 7 (order) for f32 and i32, as a mapping to unsigned integers. An integer maximum of keys then gives the
//! contract's result on any device, whatever its float instructions do with NaN, zeros and subnormals.

use isobit_core::DType;

use crate::float::{F32, SIGN_BIT};
use crate::lang::{U32, Word};

/// The key of an f32 or an i32 with these bits.
pub(super) fn to_sort_key(dtype: DType, bits: U32) -> U32 {
    if dtype == DType::F32 { F32::from_bits(bits).sort_key() } else { bits ^ SIGN_BIT }
}

/// The inverse of [`to_sort_key`].
pub(super) fn from_sort_key(dtype: DType, key: U32) -> U32 {
    if dtype == DType::F32 { F32::from_sort_key(key).bits() } else { key ^ SIGN_BIT }
}

/// `-x` for an f32 and `!x` for an i32, which turns a minimum into a maximum. NaN stays NaN, so it still wins.
pub(super) fn reverse_order(dtype: DType, bits: U32) -> U32 {
    bits ^ if dtype == DType::F32 { SIGN_BIT } else { u32::MAX }
}
