//! im2col for one panel. Row `channel · taps + tap` of B holds what that tap reads for each of the panel's windows.
//!
//! Where a tap's elements are 1 or 2 apart in the image, apart from padding, a vector is loaded and masked. With a
//! stride of 1 and an output as wide as the input, that holds across the ends of rows too. Other vectors are gathered.

use std::ops::Range;

use super::{Axes, product};
use crate::gemm::{NR, PanelBuffer};
use crate::simd::{LANES, Simd, prefetch};

/// The channels that are packed at a time.
const BLOCK_CHANNELS: usize = 64;
/// How many channels ahead the image is prefetched. Its planes are too far apart for the hardware prefetcher.
const PREFETCH_CHANNELS: usize = 16;

/// Up to [`NR`] consecutive windows.
pub(super) struct Windows<'a> {
    axes: &'a Axes,
    count: usize,
    /// For each axis, where each window starts. The arithmetic wraps, which is exact for positions inside the image.
    starts: [[u32; NR]; 3],
    /// The offset in a plane of each window's start, which wraps likewise.
    origins: [u32; NR],
    /// For each vector of windows, whether their origins are a stride apart.
    is_regular: [bool; NR / LANES],
}

/// What one tap reads in a plane, for one vector of windows.
struct TapVector {
    /// The offset that each lane reads, or 0 in the padding.
    offsets: [u32; LANES],
    /// All ones where a lane reads the image, and zeros elsewhere.
    mask: [u32; LANES],
    /// The offset of lane 0, if the lanes are a stride apart. It may lie outside the plane.
    regular_from: Option<isize>,
}

impl<'a> Windows<'a> {
    pub(super) fn new(axes: &'a Axes, first: usize, count: usize) -> Self {
        let [_, height, width] = axes.map(|axis| axis.output);
        let mut place = [first / width / height, first / width % height, first % width];
        // A window that does not exist starts outside the input, for every tap.
        let mut starts = [[1 << 31; NR]; 3];
        let mut origins = [0; NR];
        for window in 0..count {
            let start = [0, 1, 2].map(|axis| axes[axis].position(place[axis], 0) as u32);
            for axis in 0..3 {
                starts[axis][window] = start[axis];
            }
            origins[window] = flat_offset(axes, start);
            for axis in (0..3).rev() {
                place[axis] += 1;
                if place[axis] < axes[axis].output {
                    break;
                }
                place[axis] = 0;
            }
        }
        let is_regular = std::array::from_fn(|vector| {
            let own = &origins[count.min(vector * LANES)..count.min((vector + 1) * LANES)];
            own.windows(2).all(|pair| pair[1].wrapping_sub(pair[0]) == axes[2].stride as u32)
        });
        Self { axes, count, starts, origins, is_regular }
    }

    /// `shifts` are the tap's distances from a window's start.
    #[inline(always)]
    fn tap_vector(&self, shifts: [u32; 3], vector: usize) -> TapVector {
        let mut mask = [!0; LANES];
        for ((axis, starts), shift) in self.axes.iter().zip(&self.starts).zip(shifts) {
            for (mask, start) in mask.iter_mut().zip(&starts.as_chunks::<LANES>().0[vector]) {
                *mask &= if start.wrapping_add(shift) < axis.input as u32 { !0 } else { 0 };
            }
        }
        let shift = flat_offset(self.axes, shifts);
        let origins = &self.origins.as_chunks::<LANES>().0[vector];
        let offsets = std::array::from_fn(|lane| origins[lane].wrapping_add(shift) & mask[lane]);
        let regular_from =
            self.is_regular[vector].then_some(origins[0].wrapping_add(shift) as i32 as isize);
        TapVector { offsets, mask, regular_from }
    }

    /// Fills `buffer` with the rows of B from `first_row` on. `image` is one group's planes.
    pub(super) fn pack<'b, S: Simd>(
        &self,
        simd: S,
        image: &[f32],
        first_row: usize,
        mut buffer: PanelBuffer<'b, S>,
    ) -> PanelBuffer<'b, S> {
        let plane_len = product(self.axes, |axis| axis.input);
        let taps = product(self.axes, |axis| axis.kernel);
        let [_, height, width] = self.axes.map(|axis| axis.kernel);
        let rows = buffer.rows();
        // Rows that are `taps` apart have the same tap, in consecutive channels. A few channels go at a time, so that
        // all the taps and vectors find their part of the image in L1.
        for block in (0..rows).step_by(BLOCK_CHANNELS * taps) {
            for first in block..rows.min(block + taps) {
                let tap = (first_row + first) % taps;
                let tap = [tap / width / height, tap / width % height, tap % width];
                let shifts = [0, 1, 2].map(|axis| (tap[axis] * self.axes[axis].dilation) as u32);
                let planes = Planes {
                    image,
                    first: (first_row + first) / taps * plane_len,
                    len: plane_len,
                    count: (rows - first).div_ceil(taps).min(BLOCK_CHANNELS),
                };
                for vector in 0..self.count.div_ceil(LANES) {
                    let (out, stride) = buffer.strided_vectors(first, taps, vector);
                    simd.vectorize(
                        #[inline(always)]
                        move || {
                            let reads = self.tap_vector(shifts, vector);
                            match self.axes[2].stride {
                                1 => reads.read::<1>(planes, out, stride),
                                2 => reads.read::<2>(planes, out, stride),
                                _ => reads.gather(planes, 0..planes.count, out, stride),
                            }
                        },
                    );
                }
            }
        }
        buffer
    }
}

#[inline(always)]
fn flat_offset(axes: &Axes, position: [u32; 3]) -> u32 {
    let row = position[0].wrapping_mul(axes[1].input as u32).wrapping_add(position[1]);
    row.wrapping_mul(axes[2].input as u32).wrapping_add(position[2])
}

/// Consecutive planes of an image.
#[derive(Clone, Copy)]
struct Planes<'a> {
    image: &'a [f32],
    /// The offset of the first.
    first: usize,
    len: usize,
    count: usize,
}

impl TapVector {
    /// Reads each plane into one of the vectors of `out` that are `stride` apart, where the lanes are `STEP` apart.
    #[inline(always)]
    fn read<const STEP: usize>(&self, planes: Planes<'_>, out: &mut [[f32; LANES]], stride: usize) {
        let Some(offset) = self.regular_from else {
            return self.gather(planes, 0..planes.count, out, stride);
        };
        // At the image's ends, a whole vector may reach outside it.
        let start = |plane: usize| (planes.first + plane * planes.len).wrapping_add_signed(offset);
        let is_inside =
            |&plane: &usize| start(plane) < planes.image.len().saturating_sub(STEP * LANES - 1);
        let first = (0..planes.count).find(is_inside).unwrap_or(planes.count);
        let end = (first..planes.count).rfind(is_inside).map_or(first, |last| last + 1);
        self.gather(planes, 0..first, out, stride);
        self.gather(planes, end..planes.count, out, stride);

        let mask = self.mask;
        for plane in first..end {
            let run = planes.image.as_ptr().wrapping_add(start(plane));
            prefetch(run.wrapping_add(PREFETCH_CHANNELS * planes.len + STEP * LANES - 1).cast());
            // SAFETY: the runs of the planes at both ends of the range lie inside the image, so those between do.
            let run = unsafe { run.cast::<[[u32; STEP]; LANES]>().read() };
            let words: [u32; LANES] = std::array::from_fn(|lane| run[lane][0] & mask[lane]);
            out[plane * stride] = bytemuck::cast(words);
        }
    }

    #[inline(always)]
    fn gather(
        &self,
        planes: Planes<'_>,
        range: Range<usize>,
        out: &mut [[f32; LANES]],
        stride: usize,
    ) {
        for plane in range {
            let mut words = [0; LANES];
            if planes.len > 0 {
                let elements = &planes.image[planes.first + plane * planes.len..][..planes.len];
                for (word, &offset) in words.iter_mut().zip(&self.offsets) {
                    // SAFETY: an offset is a position inside the plane, or 0.
                    *word = unsafe { elements.get_unchecked(offset as usize) }.to_bits();
                }
            }
            out[plane * stride] =
                std::array::from_fn(|lane| f32::from_bits(words[lane] & self.mask[lane]));
        }
    }
}
