//! im2col for one panel. Row `channel · taps + tap` of B holds what that tap reads for each of the panel's windows.
//!
//! Where a tap's elements are consecutive in the image, apart from padding, a vector is one load and one mask. With a
//! stride of 1 and an output as wide as the input, that holds across the ends of rows too. Other vectors are gathered.

use super::{Axes, product};
use crate::gemm::{NR, PanelBuffer};
use crate::simd::{LANES, Simd, prefetch};

/// How many channels ahead the image is prefetched. Its planes are too far apart for the hardware prefetcher.
const PREFETCH_CHANNELS: usize = 8;

/// Up to [`NR`] consecutive windows.
pub(super) struct Windows<'a> {
    axes: &'a Axes,
    count: usize,
    /// For each axis, where each window starts. The arithmetic wraps, which is exact for positions inside the image.
    starts: [[u32; NR]; 3],
}

/// What one tap reads in a plane, for one vector of windows.
struct TapVector {
    /// The offset that each lane reads, or 0 in the padding.
    offsets: [u32; LANES],
    /// All ones where a lane reads the image, and zeros elsewhere.
    mask: [u32; LANES],
    /// The offset of lane 0, if the lanes that read the image are consecutive. It may lie outside the plane.
    consecutive_from: Option<isize>,
}

impl<'a> Windows<'a> {
    pub(super) fn new(axes: &'a Axes, first: usize, count: usize) -> Self {
        let [_, height, width] = axes.map(|axis| axis.output);
        let mut place = [first / width / height, first / width % height, first % width];
        let mut starts = [[0; NR]; 3];
        for window in 0..count {
            for axis in 0..3 {
                starts[axis][window] = axes[axis].position(place[axis], 0) as u32;
            }
            for axis in (0..3).rev() {
                place[axis] += 1;
                if place[axis] < axes[axis].output {
                    break;
                }
                place[axis] = 0;
            }
        }
        Self { axes, count, starts }
    }

    #[inline(always)]
    fn tap_vector(&self, tap: [usize; 3], vector: usize) -> TapVector {
        let first = vector * LANES;
        let mut offsets = [0u32; LANES];
        let mut mask: [u32; LANES] =
            std::array::from_fn(|lane| if first + lane < self.count { !0 } else { 0 });
        for ((axis, starts), tap) in self.axes.iter().zip(&self.starts).zip(tap) {
            let size = axis.input as u32;
            let shift = (tap * axis.dilation) as u32;
            for (lane, start) in starts[first..][..LANES].iter().enumerate() {
                let position = start.wrapping_add(shift);
                mask[lane] &= if position < size { !0 } else { 0 };
                offsets[lane] = offsets[lane].wrapping_mul(size).wrapping_add(position);
            }
        }
        // The least and the greatest of `offset - lane`, over the lanes that read the image.
        let mut least = i32::MAX;
        let mut greatest = i32::MIN;
        for lane in 0..LANES {
            offsets[lane] &= mask[lane];
            let origin = offsets[lane] as i32 - lane as i32;
            least = least.min(if mask[lane] == 0 { i32::MAX } else { origin });
            greatest = greatest.max(if mask[lane] == 0 { i32::MIN } else { origin });
        }
        let consecutive_from =
            (least >= greatest).then_some(greatest.max(-(LANES as i32)) as isize);
        TapVector { offsets, mask, consecutive_from }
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
        simd.vectorize(
            #[inline(always)]
            move || {
                // Rows that are `taps` apart have the same tap, in consecutive channels.
                for first in 0..rows.min(taps) {
                    let tap = (first_row + first) % taps;
                    let tap = [tap / width / height, tap / width % height, tap % width];
                    let first_channel = (first_row + first) / taps;
                    for vector in 0..self.count.div_ceil(LANES) {
                        let reads = self.tap_vector(tap, vector);
                        let mut plane = first_channel * plane_len;
                        let mut row = first;
                        while row < rows {
                            reads.load(image, plane, plane_len, buffer.vector_mut(row, vector));
                            plane += plane_len;
                            row += taps;
                        }
                    }
                }
                buffer
            },
        )
    }
}

impl TapVector {
    /// Reads from the plane that starts at `image[plane]`.
    #[inline(always)]
    fn load(&self, image: &[f32], plane: usize, plane_len: usize, out: &mut [f32; LANES]) {
        let start = self.consecutive_from.map(|offset| plane.wrapping_add_signed(offset));
        let mut words = [0; LANES];
        if let Some(run) = start.and_then(|start| image.get(start..)?.first_chunk::<LANES>()) {
            prefetch(run.as_ptr().wrapping_add(PREFETCH_CHANNELS * plane_len + LANES - 1).cast());
            words = run.map(f32::to_bits);
        } else if plane_len > 0 {
            let plane = &image[plane..][..plane_len];
            for (word, &offset) in words.iter_mut().zip(&self.offsets) {
                *word = plane[offset as usize].to_bits();
            }
        }
        for ((out, word), mask) in out.iter_mut().zip(words).zip(self.mask) {
            *out = f32::from_bits(word & mask);
        }
    }
}
