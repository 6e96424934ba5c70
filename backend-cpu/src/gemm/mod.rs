//! The matrix product under matmul and attention.
//!
//! `b` is read in panels of [`WIDTH`](crate::simd::WIDTH) columns. A tile of up to six rows by a few
//! panels keeps one accumulator lane for each output, and walks the inner axis in order. So each lane
//! is rule 3's `c` exactly, and the tile's shape cannot matter.

mod blocks;
mod interleave;
mod panel;
mod stage;
mod tile;

pub(crate) use blocks::{BlockBand, BlockBands, PART};
pub(crate) use panel::{Bands, Bf16, F16, F32, Storage, band_width, with_storage};
pub(crate) use stage::{Staged, transpose};
pub(crate) use tile::{Product, TILE_ROWS, stream};

/// The panels that are stored, and staged, side by side.
const BAND_PANELS: usize = 4;
/// The columns in such a band. One row of outputs needs this many to keep the multipliers busy, and reads them as a
/// single stream, which memory serves fastest.
pub(crate) const BAND: usize = BAND_PANELS * crate::simd::WIDTH;
