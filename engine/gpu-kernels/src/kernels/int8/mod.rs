//! Rule 10 (int8 activations): a first dispatch quantises the rows, and a second multiplies them by blocks of weights.
//!
//! The integer sums are exact in any order, so `dp4a`, WGSL's packed dot product and tensor cores all give the same bits.
//! A few rows, or any on a device without tensor cores, go to the [GEMV](super::gemv).
//!
//! | Module | Holds |
//! |---|---|
//! | `quantise` | The first dispatch, and the layout of its result |
//! | `tile` | The product on tensor cores |

mod quantise;
mod tile;

use isobit_core::Result;
use isobit_ops::INT8_CHUNK;

pub(super) use self::quantise::{QuantisedRows, QuantisedRun};
use super::blocks::RUN_LEN;
use super::blocks::scales::GroupScale;
use super::gemv::{self, Product};
use super::linear::weight_matrix;
use crate::float::F32;
use crate::job::JobBuilder;
use crate::lang::{U32, Word};

pub(super) const RUNS_PER_CHUNK: u32 = INT8_CHUNK as u32 / RUN_LEN;

/// 1.5 × 2^23, whose last place is 1. Adding it to a small float rounds that to an integer, in the low bits. Adding a small
/// integer to its bits gives the float of their sum.
const ROUNDER: f32 = 12_582_912.0;
pub(super) const ROUNDER_BITS: u32 = ROUNDER.to_bits();

pub(super) fn linear_int8(job: &mut JobBuilder<'_>) -> Result<()> {
    let weights = weight_matrix(job, 1)?;
    let out = job.output(0);
    let n = job.call.outputs()[0].row_len();
    if job.target.int8_mma && !gemv::suits(job, out.len / n, n) {
        let x = QuantisedRows::new(job, tile::PANEL_ROWS)?;
        return tile::dispatch(job, &x, weights, n);
    }
    let x = QuantisedRows::new(job, 1)?;
    gemv::dispatch(job, &x, &[Product { weights: vec![weights], n, out }], None)
}

/// Adds one group to a chunk's `sum`. `dot` is [`ROUNDER_BITS`] plus the dot product of the quants, which spares a
/// conversion. `step` is the row's, and `quants_sum` is the sum of the row's quants in the group.
pub(super) fn add_group(sum: F32, dot: U32, group: GroupScale, step: F32, quants_sum: F32) -> F32 {
    let mut product = (F32::from_bits(dot) + F32::from(-ROUNDER)) * group.scale;
    if let Some(offset) = group.offset {
        product = quants_sum.fma(offset, product);
    }
    product.fma(step, sum)
}
