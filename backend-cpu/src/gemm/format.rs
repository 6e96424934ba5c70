//! The float formats that B can be stored in, as types for the GEMM to be generic over.

use isobit_core::float;

use crate::simd::{LANES, Simd};
use crate::work::Word;

/// A format that widens exactly to f32.
pub(crate) trait StoredFloat: 'static {
    /// One stored element.
    type Bits: Word + Send + Sync;

    fn widen(bits: Self::Bits) -> f32;

    /// Widens one vector of a panel, whose elements are in the order that [`Self::packed_position`] gives.
    fn load<S: Simd>(simd: S, src: &[Self::Bits; LANES]) -> S::Vector;

    /// Where a lane is stored within its vector.
    #[inline(always)]
    fn lane_position(lane: usize) -> usize {
        lane
    }

    /// Where a column is stored within a row of a prepacked panel.
    #[inline(always)]
    fn packed_position(column: usize) -> usize {
        column / LANES * LANES + Self::lane_position(column % LANES)
    }
}

pub(crate) struct F32;
pub(crate) struct F16;
pub(crate) struct Bf16;

impl StoredFloat for F32 {
    type Bits = f32;

    #[inline(always)]
    fn widen(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, src: &[f32; LANES]) -> S::Vector {
        simd.load(src)
    }
}

impl StoredFloat for F16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        float::widen_f16(bits)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, src: &[u16; LANES]) -> S::Vector {
        simd.load_f16(src)
    }
}

impl StoredFloat for Bf16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        float::widen_bf16(bits)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, src: &[u16; LANES]) -> S::Vector {
        simd.load_bf16(src)
    }

    /// The two halves of a vector are interleaved, as [`Simd::load_bf16`] expects.
    #[inline(always)]
    fn lane_position(lane: usize) -> usize {
        lane % 8 * 2 + lane / 8
    }
}

/// Evaluates an expression with `$format` naming the [`StoredFloat`] of a `DType`. The result is `Ok` of its value, or
/// an error if the type is not a float format.
macro_rules! with_stored_float {
    ($dtype:expr, |$format:ident| $body:expr) => {{
        use isobit_core::{Error, Storage};
        let dtype = $dtype;
        match dtype.storage() {
            Storage::F32 => {
                type $format = $crate::gemm::F32;
                Ok($body)
            }
            Storage::F16 => {
                type $format = $crate::gemm::F16;
                Ok($body)
            }
            Storage::BF16 => {
                type $format = $crate::gemm::Bf16;
                Ok($body)
            }
            Storage::I32 | Storage::Bool | Storage::Block(_) => {
                Err(Error::unsupported(format!("{dtype} is not f32, f16 or bf16")))
            }
        }
    }};
}
pub(crate) use with_stored_float;
