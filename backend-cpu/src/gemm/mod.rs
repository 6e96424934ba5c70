//! The matrix product under matmul and attention.
//!
//! `b` is read in panels of [`WIDTH`](crate::simd::WIDTH) columns. A tile of up to six rows by a few
//! panels keeps one accumulator lane for each output, and walks the inner axis in order. So each lane
//! is rule 3's `c` exactly, and the tile's shape cannot matter.

mod blocks;
mod panel;
mod stage;
mod tile;

pub(crate) use blocks::{BlockPanels, PART, row_bytes, stage_blocks};
pub(crate) use panel::{Bf16, F16, F32, Panels, Storage, with_storage};
pub(crate) use stage::{stage_packed, stage_strided, transpose};
pub(crate) use tile::{Product, TILE_ROWS};
