//! Depthwise convolution and max pooling, whose windows lie in one plane.
//!
//! A band of the padded plane is first split by position modulo the stride, into *phases*. Within its phase, a tap reads
//! consecutive elements for consecutive windows, even across rows. So every tap is a vector load at a fixed offset. The
//! windows that straddle two rows are computed too, and dropped.

use isobit_core::float::{from_rank, rank};
use isobit_core::{Call, Error, Result};
use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::{ConvShape, WindowAxis, pool_axes};

use super::{Axes, three_axes};
use crate::kernels::epilogue::{Block, Epilogue};
use crate::simd::{LANES, Simd};
use crate::{Task, Work};

/// With more filters for each channel, a GEMM is faster.
pub(super) const MAX_FILTERS: usize = 4;
/// The windows that are computed together, in enough registers to hide the latency of an FMA.
const RUN: usize = RUN_VECTORS * LANES;
const RUN_VECTORS: usize = 4;
/// About how many windows a band has, so that it stays in L1 or L2.
const BAND_WINDOWS: usize = 4096;
/// The most elements in a band's phases, and the most taps.
const MAX_PHASE_ELEMENTS: usize = 1 << 22;

/// Where a band's elements lie in scratch memory. A band is some rows of windows, or part of one long row.
pub(super) struct PhaseLayout {
    vertical: WindowAxis,
    horizontal: WindowAxis,
    /// The windows of a band, down and across.
    band: [usize; 2],
    /// The rows and the columns of each phase.
    phase: [usize; 2],
    /// The phases down and across.
    phases: [usize; 2],
    /// The offset of each tap of the first window, in row-major order.
    taps: Vec<usize>,
}

/// A rectangle of one plane's windows.
#[derive(Clone, Copy)]
struct Band {
    plane: usize,
    first: [usize; 2],
    size: [usize; 2],
}

impl PhaseLayout {
    /// `None` for three spatial axes, or for a window that is too large.
    pub(super) fn new(&[depth, vertical, horizontal]: &Axes) -> Option<Self> {
        let across = horizontal.output.min(BAND_WINDOWS);
        let band = [vertical.output.min(BAND_WINDOWS / across), across];
        let both = [vertical, horizontal];
        let phase = [0, 1].map(|axis| band[axis] + (both[axis].span() - 1) / both[axis].stride);
        let phases = both.map(|axis| axis.stride.min(axis.span()));
        let elements =
            phase.iter().chain(&phases).try_fold(1usize, |all, &size| all.checked_mul(size))?;
        let is_flat =
            depth.input == 1 && depth.span() == 1 && depth.before == 0 && depth.output == 1;
        if !is_flat || elements > MAX_PHASE_ELEMENTS {
            return None;
        }
        let mut taps = Vec::new();
        for y in (0..vertical.span()).step_by(vertical.dilation) {
            for x in (0..horizontal.span()).step_by(horizontal.dilation) {
                let number = y % vertical.stride * phases[1] + x % horizontal.stride;
                taps.push(
                    (number * phase[0] + y / vertical.stride) * phase[1] + x / horizontal.stride,
                );
            }
        }
        Some(Self { vertical, horizontal, band, phase, phases, taps })
    }

    /// The phases, and room for the last run to read past them.
    fn phases_len(&self) -> usize {
        self.phases[0] * self.phases[1] * self.phase[0] * self.phase[1] + RUN
    }

    fn results_len(&self) -> usize {
        (self.band[0] * self.phase[1]).next_multiple_of(RUN)
    }

    fn scratch_bytes(&self) -> usize {
        (self.phases_len().next_multiple_of(LANES) + self.results_len()) * size_of::<f32>()
    }

    fn input_len(&self) -> usize {
        self.vertical.input * self.horizontal.input
    }

    fn output_len(&self) -> usize {
        self.vertical.output * self.horizontal.output
    }

    fn bands_across(&self) -> usize {
        self.horizontal.output.div_ceil(self.band[1])
    }

    fn bands_per_plane(&self) -> usize {
        self.vertical.output.div_ceil(self.band[0]) * self.bands_across()
    }

    /// Small planes are grouped, so that a task has about a full band's work.
    fn bands_per_task(&self) -> usize {
        (BAND_WINDOWS / (self.band[0] * self.band[1])).max(1)
    }

    fn tasks(&self, planes: usize) -> usize {
        (planes * self.bands_per_plane()).div_ceil(self.bands_per_task())
    }

    fn bands_of(&self, task: usize, planes: usize) -> impl Iterator<Item = Band> {
        let start = task * self.bands_per_task();
        let end = (planes * self.bands_per_plane()).min(start + self.bands_per_task());
        (start..end).map(|number| {
            let within = number % self.bands_per_plane();
            let first = [
                within / self.bands_across() * self.band[0],
                within % self.bands_across() * self.band[1],
            ];
            let size = [
                self.band[0].min(self.vertical.output - first[0]),
                self.band[1].min(self.horizontal.output - first[1]),
            ];
            Band { plane: number / self.bands_per_plane(), first, size }
        })
    }

    /// Splits a band of `plane` into `phases`, passing each element through `convert`. The padding is `fill`.
    #[inline(always)]
    fn split<T: Copy>(
        &self,
        plane: &[f32],
        band: &Band,
        fill: T,
        convert: impl Fn(f32) -> T,
        phases: &mut [T],
    ) {
        let Self { vertical, horizontal, .. } = self;
        let stride = horizontal.stride;
        phases.fill(fill);
        for (number, phase) in phases.chunks_exact_mut(self.phase[0] * self.phase[1]).enumerate() {
            if number == self.phases[0] * self.phases[1] {
                break;
            }
            let top = vertical.position(band.first[0], 0) + (number / self.phases[1]) as i64;
            let left = horizontal.position(band.first[1], 0) + (number % self.phases[1]) as i64;
            let padded_columns = ((-left).max(0) as usize).div_ceil(stride);
            let first_x = (left + (padded_columns * stride) as i64) as usize;
            if padded_columns >= self.phase[1] || first_x >= horizontal.input {
                continue;
            }
            for (row, out) in phase.chunks_exact_mut(self.phase[1]).enumerate() {
                let y = top + (row * vertical.stride) as i64;
                if !(0..vertical.input as i64).contains(&y) {
                    continue;
                }
                let src = &plane[y as usize * horizontal.input..][first_x..horizontal.input];
                let out = &mut out[padded_columns..];
                match stride {
                    1 => out.iter_mut().zip(src).for_each(|(out, &x)| *out = convert(x)),
                    2 => {
                        let (pairs, last) = src.as_chunks::<2>();
                        out.iter_mut().zip(pairs).for_each(|(out, pair)| *out = convert(pair[0]));
                        if let (Some(out), Some(&x)) = (out.get_mut(pairs.len()), last.first()) {
                            *out = convert(x);
                        }
                    }
                    _ => out
                        .iter_mut()
                        .zip(src.iter().step_by(stride))
                        .for_each(|(out, &x)| *out = convert(x)),
                }
            }
        }
    }

    /// The runs of results that cover a band, each with its offset.
    #[inline(always)]
    fn runs<'a>(
        &self,
        band: &Band,
        results: &'a mut [f32],
    ) -> impl Iterator<Item = (usize, &'a mut [f32; RUN])> {
        let windows = (band.size[0] - 1) * self.phase[1] + band.size[1];
        (0..windows).step_by(RUN).zip(results.as_chunks_mut().0)
    }

    /// Copies a band's results to a plane of the output, and gives the range of the plane that they fill.
    ///
    /// # Safety
    /// No other task writes this band of this plane.
    #[inline(always)]
    unsafe fn store(
        &self,
        task: &Task<'_>,
        plane: usize,
        band: &Band,
        results: &[f32],
    ) -> std::ops::Range<usize> {
        // A band has whole rows or lies within one, so its outputs are consecutive.
        let start = band.first[0] * self.horizontal.output + band.first[1];
        let range = start..start + band.size[0] * band.size[1];
        let plane_start = plane * self.output_len();
        // SAFETY: the caller's duty.
        let out =
            unsafe { task.output::<f32>(0, plane_start + range.start..plane_start + range.end) };
        for (out, results) in out.chunks_exact_mut(band.size[1]).zip(results.chunks(self.phase[1]))
        {
            out.copy_from_slice(&results[..band.size[1]]);
        }
        range
    }
}

pub(super) fn depthwise<S: Simd>(
    simd: S,
    shape: &ConvShape,
    layout: PhaseLayout,
    epilogue: Option<Epilogue>,
) -> Work {
    let &ConvShape { groups, filters, .. } = shape;
    let planes = shape.images * groups;
    let epilogue_bytes = epilogue.as_ref().map_or(0, Epilogue::scratch_bytes);
    let scratch_bytes = layout.scratch_bytes() + epilogue_bytes;
    let work = Work::new(layout.tasks(planes), move |task| {
        let phases = task.scratch::<f32>(layout.phases_len());
        let results = task.scratch::<f32>(layout.results_len());
        let scratch = task.scratch(epilogue_bytes);
        let output = task.output_ptr::<f32>(0, planes * filters * layout.output_len());
        simd.vectorize(
            #[inline(always)]
            || {
                for band in layout.bands_of(task.index(), planes) {
                    let plane = &task.input(0)[band.plane * layout.input_len()..];
                    layout.split(plane, &band, 0.0, |x| x, phases);
                    for filter in 0..filters {
                        let weights = &task.input(1)
                            [(band.plane % groups * filters + filter) * layout.taps.len()..];
                        for (start, out) in layout.runs(&band, results) {
                            dot_products(simd, &phases[start..], &layout.taps, weights, out);
                        }
                        let first_row = band.plane * filters + filter;
                        // SAFETY: each band belongs to one task.
                        let range = unsafe { layout.store(task, first_row, &band, results) };
                        if let Some(epilogue) = &epilogue {
                            let block = Block {
                                output,
                                first_row,
                                rows: 1,
                                first_column: range.start,
                                columns: range.len(),
                            };
                            // SAFETY: these are the band's own outputs.
                            unsafe { epilogue.apply(simd, task, scratch, block) };
                        }
                    }
                }
            },
        );
    });
    work.with_scratch(scratch_bytes)
}

/// Rule 3 (dot product) over the taps, for one run of windows.
#[inline(always)]
fn dot_products<S: Simd>(
    simd: S,
    phases: &[f32],
    taps: &[usize],
    weights: &[f32],
    out: &mut [f32; RUN],
) {
    let out = out.as_chunks_mut::<LANES>().0;
    for (chunk, (taps, weights)) in
        taps.chunks(DOT_CHUNK).zip(weights.chunks(DOT_CHUNK)).enumerate()
    {
        let mut sums = [simd.zero(); RUN_VECTORS];
        for (&offset, &weight) in taps.iter().zip(weights) {
            let weight = simd.splat(weight);
            let inputs = phases[offset..][..RUN].as_chunks().0;
            for vector in 0..RUN_VECTORS {
                sums[vector] = simd.fma(weight, simd.load(&inputs[vector]), sums[vector]);
            }
        }
        for vector in 0..RUN_VECTORS {
            let total = if chunk == 0 { simd.zero() } else { simd.load(&out[vector]) };
            simd.store(simd.add(total, sums[vector]), &mut out[vector]);
        }
    }
}

/// The phases hold each float's [`rank`], so that a maximum is one integer instruction.
pub(super) fn max_pool<S: Simd>(simd: S, call: &Call) -> Result<Work> {
    let Some(layout) = PhaseLayout::new(&three_axes(&pool_axes(call)?)) else {
        return Err(Error::unsupported("its windows have three axes, or are too large"));
    };
    let planes = call.outputs()[0].len() / layout.output_len();
    let scratch_bytes = layout.scratch_bytes();
    let work = Work::new(layout.tasks(planes), move |task| {
        let phases = task.scratch::<i32>(layout.phases_len());
        let results = task.scratch::<f32>(layout.results_len());
        simd.vectorize(
            #[inline(always)]
            || {
                for band in layout.bands_of(task.index(), planes) {
                    let plane = &task.input(0)[band.plane * layout.input_len()..];
                    layout.split(plane, &band, rank(f32::NEG_INFINITY), rank, phases);
                    for (start, out) in layout.runs(&band, results) {
                        let mut best = [i32::MIN; RUN];
                        for offset in &layout.taps {
                            for (best, &rank) in
                                best.iter_mut().zip(&phases[start + offset..][..RUN])
                            {
                                *best = rank.max(*best);
                            }
                        }
                        for (out, best) in out.iter_mut().zip(best) {
                            *out = from_rank(best);
                        }
                    }
                    // SAFETY: each band belongs to one task.
                    unsafe { layout.store(task, band.plane, &band, results) };
                }
            },
        );
    });
    Ok(work.with_scratch(scratch_bytes))
}
