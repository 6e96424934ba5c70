//! Weights in GGUF blocks. One prepacked layout serves f32 activations, int8 activations and gathers.
//!
//! A panel of [`NR`](super::NR) columns is cut along `k` into chunks of 256, which is one block of the K formats or
//! eight of the others. A kernel first decodes a chunk's scales into floats, in L1. What is left is the codes, which
//! every format stores alike, so the kernels are compiled for each [`Coding`](isobit_core::Coding) and not for each
//! format.
//!
//! | Module | Job |
//! |---|---|
//! | `layout` | The bytes of a panel, and packing them |
//! | `codes` | Unpacking a quad of codes |
//! | `scales` | Decoding a chunk's scales and offsets |
//! | `dequantise` | Dequantising a panel, for the GEMM with f32 activations |
//! | `gemv` | The GEMV with f32 activations |
//! | `activations` | Quantising activations to int8 |
//! | `int8` | With int8 activations: the GEMM and its microkernel |

/// Repeats a block with `$index` as each of the constants, whatever the compiler thinks of unrolling so much.
macro_rules! unroll {
    ($index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}

/// Evaluates an expression once for each format, with `$constant` as that format, and runs the one for `$format`.
macro_rules! with_constant_format {
    ($format:expr, |$constant:ident| $body:expr) => {
        with_constant_format!($format, $constant, $body, Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K IQ4NL IQ4XS)
    };
    ($format:expr, $constant:ident, $body:expr, $($name:ident)*) => {
        match $format {$(
            isobit_core::BlockFormat::$name => {
                const $constant: isobit_core::BlockFormat = isobit_core::BlockFormat::$name;
                $body
            }
        )*}
    };
}

mod activations;
mod codes;
mod dequantise;
mod gemv;
mod int8;
mod layout;
mod scales;

pub(crate) use activations::{QuantisedChunk, quantise_chunk};
pub(crate) use int8::Int8Gemm;
pub(crate) use layout::{QuantisedPanel, QuantisedPanels};

/// The steps of `k` in a chunk of a panel.
const CHUNK: usize = isobit_ops::INT8_CHUNK;
/// The steps of `k` whose codes are packed together.
const RUN: usize = isobit_ops::INT8_BLOCK;
/// The steps of `k` whose codes share a word, one to a byte.
const QUAD: usize = 4;
/// The most groups in a chunk.
const MAX_GROUPS: usize = CHUNK / 16;
