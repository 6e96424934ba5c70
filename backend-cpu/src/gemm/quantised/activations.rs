//! Quantising activations, by rule 10 (int8 activations).

use isobit_core::Coding;

use super::{CHUNK, MAX_GROUPS, QUAD, RUN};
use crate::simd::ByteDot;

/// Added to a small f32, this leaves the nearest integer in its low bits, with ties to even.
const ROUNDER: f32 = 12_582_912.0;

/// Up to 256 activations of one row, with all that the microkernel needs of them.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct QuantisedChunk {
    /// Each run's quads of signed bytes.
    pub(super) quants: [[u32; RUN / QUAD]; CHUNK / RUN],
    pub(super) steps: [f32; CHUNK / RUN],
    /// Each group's [`ByteDot::start`].
    pub(super) starts: [u32; MAX_GROUPS],
    /// The sum of each group's quants.
    pub(super) sums: [f32; MAX_GROUPS],
}

// SAFETY: the fields are arrays of 4-byte numbers, so there is no padding and any bits are valid.
unsafe impl bytemuck::Zeroable for QuantisedChunk {}
// SAFETY: as for `Zeroable`.
unsafe impl bytemuck::Pod for QuantisedChunk {}

/// Quantises `x`, which is whole runs, for weights with this coding.
pub(crate) fn quantise_chunk<D: ByteDot>(
    dot: D,
    coding: Coding,
    x: &[f32],
    chunk: &mut QuantisedChunk,
) {
    dot.vectorize(
        #[inline(always)]
        move || {
            let runs = x.as_chunks::<RUN>().0;
            for (step, x) in chunk.steps.iter_mut().zip(runs) {
                // Magnitudes order as their bits do, and NaN is above them all.
                let largest = x.iter().fold(0, |largest, x| x.abs().to_bits().max(largest));
                *step = f32::from_bits(largest) / 127.0;
            }
            for ((quants, &step), x) in chunk.quants.iter_mut().zip(&chunk.steps).zip(runs) {
                for (quant, x) in bytemuck::bytes_of_mut(quants).iter_mut().zip(x) {
                    let v = x / step;
                    let v = if v.is_nan() { 0.0 } else { v.clamp(-127.0, 127.0) };
                    *quant = (v + ROUNDER).to_bits() as u8;
                }
            }

            // The sums are taken for every 16 quants, and then for any longer groups.
            let mut pair_sums = [[0; 2]; MAX_GROUPS];
            let sixteens = chunk.quants[..runs.len()].as_flattened().as_chunks::<4>().0;
            for (sums, quads) in pair_sums.iter_mut().zip(sixteens) {
                *sums = pair_sums_of(quads);
            }
            for group in 0..if coding.group_len == RUN { MAX_GROUPS / 2 } else { MAX_GROUPS } {
                let [low, high] = if coding.group_len == RUN {
                    let [first, second] = pair_sums.as_chunks().0[group];
                    [first[0] + second[0], first[1] + second[1]]
                } else {
                    pair_sums[group]
                };
                chunk.starts[group] = D::start(coding, [low, high]);
                chunk.sums[group] = (low + high) as f32;
            }
        },
    );
}

/// The sums of the first two signed bytes of each quad, and of the last two.
#[inline(always)]
fn pair_sums_of(quads: &[u32; 4]) -> [i32; 2] {
    // Each byte is biased by 128, so that the two sums can share a word without a borrow.
    let mut both = 0;
    for quad in quads {
        let biased = quad ^ 0x8080_8080;
        both += (biased & 0x00ff_00ff) + ((biased >> 8) & 0x00ff_00ff);
    }
    [(both & 0xffff) as i32 - 8 * 128, (both >> 16) as i32 - 8 * 128]
}
