//! The GEMM under matmul, attention and `add_products`: `C = A · B`, where A is `m × k` and B is `k × n`.
//!
//! # Blocking
//!
//! The structure and the names are those of BLIS. B is cut into panels of [`NR`] columns. `kernels::matmul` has the
//! outer loops, and this module the two inner ones:
//!
//! ```text
//! for each block of C, of up to MC rows and some panels:     one task of the thread pool
//!     for each KC steps of k:
//!         for each panel:
//!             pack KC × NR of B as f32                       PanelBuffer: up to 160 KiB, which stays in L2
//!             for each MR rows of A:                         Gemm::run: MR × KC is up to 15 KiB, which stays in L1
//!                 for each tile across the panel:
//!                     microkernel                            a tile of C, which stays in registers
//! ```
//!
//! Unlike BLIS, this GEMM reads A in place unless A is transposed, and packs one panel of B at a time. While the
//! microkernel multiplies one panel, it prefetches the source of the next.
//!
//! Constant weights are also *prepacked*, once, into panels that keep their stored type: f32, f16, bf16 or GGUF
//! blocks. Packing such a panel only widens or dequantises contiguous bytes. When A has few rows, as in the GEMV of
//! a decode step, memory bandwidth is the limit and packing would not pay. The weights then go straight from the
//! prepacked panel to the registers, and are widened there.
//!
//! # The tile's size
//!
//! At each step of `k`, the microkernel loads one row of the tile's columns of B, broadcasts one element from each of
//! the tile's rows of A, and does one FMA for each accumulator. A larger tile does more FMAs for each load, so the
//! tile is as large as the registers allow:
//!
//! | ISA | Tile | Accumulators + B + A | Registers |
//! |---|---|---|---|
//! | AVX-512 | 6 × 64 | 24 + 4 + 1 | 32 |
//! | AVX2 | 6 × 16 | 12 + 2 + 1 | 16 |
//! | NEON | 6 × 16 | 24 + 4 + 1 | 32 |
//!
//! The table counts hardware registers. In the code, a [`Simd::Vector`](crate::simd::Simd::Vector) is 16 floats on every
//! ISA: one register on AVX-512, two on AVX2 and four on NEON.
//!
//! On AVX2 and NEON, a tile of fewer rows is wider, 2 × 32 or 1 × 64, so that it still has enough independent
//! accumulators to hide the latency of an FMA. [`Simd::TILE_VECTORS`] has the widths.
//!
//! # Why no size can change a bit
//!
//! Rule 3 (dot product) fixes the order of each output's arithmetic. `k` is cut into chunks of
//! [`DOT_CHUNK`](isobit_ops::DOT_CHUNK). A chunk is one chain of FMAs from +0, and the chunks' sums are added to a
//! total in ascending order. Here each output has one SIMD lane of one accumulator, which runs exactly that chain, and
//! the total is the output's element of C. Vectors run along `n`, so there is no horizontal sum. KC is a multiple of
//! the chunk, and one task does all of `k` in order, so there is no split-K. Widening and dequantising give the same
//! f32 wherever they happen. So the tile's shape, the block sizes, the ISA and the thread count only decide which
//! outputs are computed together.
//!
//! | Module | Job |
//! |---|---|
//! | `microkernel` | One register tile |
//! | `macrokernel` | [`Gemm`]: covering a block of C with tiles |
//! | `pack` | [`PanelBuffer`]: packing B as f32 during a step |
//! | `prepack` | The layout of constant float weights |
//! | `unpacked` | A few rows against weights that change, and so are not prepacked |
//! | `format` | Widening f32, f16 and bf16 |
//! | `quantised` | GGUF blocks: their layout, and their products with f32 and int8 activations |
//! | `transpose` | The blocked transpose that packing uses |

// A new storage type or block format must not compile until every match here handles it.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod format;
mod macrokernel;
mod microkernel;
mod pack;
mod prepack;
mod quantised;
mod transpose;
mod unpacked;

pub(crate) use format::{Bf16, F16, F32, StoredFloat, with_stored_float};
pub(crate) use macrokernel::{Gemm, lookahead};
pub(crate) use pack::PanelBuffer;
pub(crate) use prepack::{FloatPanels, panel_width};
pub(crate) use quantised::{
    Int8Gemm, QuantisedChunk, QuantisedPanel, QuantisedPanels, quantise_chunk,
};
pub(crate) use transpose::{transpose, transpose_raw};
pub(crate) use unpacked::multiply_unpacked;

use crate::simd::{LANES, Simd};

/// The rows of the tallest register tile.
pub(crate) const MR: usize = 6;

/// The columns of a panel of B, and of the widest register tile. A GEMV needs this many to keep the FMA units busy,
/// and then reads the panel as one sequential stream, which memory serves fastest.
pub(crate) const NR: usize = NR_VECTORS * LANES;

/// The vectors in one row of a panel.
const NR_VECTORS: usize = 4;

/// How many bytes ahead of its use a sequential stream of weights is prefetched.
const PREFETCH_DISTANCE: usize = 4096;

/// Whether the ISA has the registers for a tile of `MR × NR`.
const fn full_tile_spans_panel<S: Simd>() -> bool {
    S::TILE_VECTORS[MR - 1] == NR_VECTORS
}
