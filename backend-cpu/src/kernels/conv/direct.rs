//! Direct convolution, for a constant weight. Vectors run across filters, and a tile's rows are windows.
//!
//! The microkernel broadcasts each input straight from the image, at a window's origin plus a tap's offset, so nothing is
//! unfolded. The weight is [prepacked](FilterPanels) and read as one stream. A task sums a block of windows by a panel
//! of filters in scratch memory, and transposes that into the output. Small images waste no lanes, as they do in the
//! [implicit GEMM](super::implicit_gemm).

use std::ops::Range;

use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::{ConvShape, WindowAxis};

use super::filter_panels::{FilterPanels, Panel};
use crate::gemm::{MR, transpose_raw};
use crate::kernels::epilogue::{Block, Epilogue, prefetch_floats};
use crate::kernels::partition::{GRAIN_SIZE, balanced_range};
use crate::simd::{CACHE_LINE, LANES, Simd, prefetch};
use crate::{Task, Work};

/// The most windows in a task. Their part of the image stays in L2 while the panels pass.
const MAX_BLOCK_WINDOWS: usize = 256;
/// The fewest windows that are worth a task of their own, since every task reads its panel again.
const MIN_BLOCK_WINDOWS: usize = 48;
/// The tasks to aim for on each thread.
const TASKS_PER_THREAD: usize = 2;
/// The filters that are transposed and then finished together, while they are in L1.
const GROUP_FILTERS: usize = 8;
/// The steps of `k` in one iteration of the inner loop, which prefetches one cache line.
const UNROLL: usize = 2;

/// Tasks are numbered by image, then by block of windows, then by panel.
pub(super) struct DirectKernel {
    images: usize,
    channels: usize,
    axes: [WindowAxis; 2],
    /// The height and the width of a plane with its padding.
    padded: [usize; 2],
    pub(super) panels: FilterPanels,
    /// For each step of `k`, how far its element lies from a window's origin.
    offsets: Vec<u32>,
    blocks: usize,
}

impl DirectKernel {
    /// The kernel for a call, or why it does not suit it.
    pub(super) fn new<S: Simd>(
        _: S,
        shape: &ConvShape,
        threads: usize,
    ) -> Result<Self, &'static str> {
        let axes = match shape.axes[..] {
            [horizontal] => [WindowAxis::UNIT, horizontal],
            [vertical, horizontal] => [vertical, horizontal],
            _ => return Err("it has three spatial axes"),
        };
        if axes.iter().any(|axis| axis.before < 0 || axis.after < 0) {
            return Err("its padding crops");
        }
        if shape.channels == 0 || 4 * shape.filters < 3 * shape.filters.next_multiple_of(LANES) {
            return Err("its filters would not fill the vectors");
        }
        let padded = axes.map(|axis| axis.input + (axis.before + axis.after) as usize);
        let padded_plane = padded[0].saturating_mul(padded[1]);
        let plane = axes[0].input * axes[1].input;
        if padded_plane > 4 * plane + 1024
            || padded_plane.saturating_mul(shape.channels) > u32::MAX as usize
        {
            return Err("its padding is too large to copy");
        }

        let mut offsets = Vec::new();
        for channel in 0..shape.channels {
            for y in (0..axes[0].span()).step_by(axes[0].dilation) {
                for x in (0..axes[1].span()).step_by(axes[1].dilation) {
                    offsets.push((channel * padded_plane + y * padded[1] + x) as u32);
                }
            }
        }
        let &ConvShape { images, groups, channels, filters, .. } = shape;
        let panels = FilterPanels {
            groups,
            filters,
            k: offsets.len(),
            width: S::TILE_VECTORS[MR - 1] * LANES,
        };
        let windows = axes[0].output * axes[1].output;
        let blocks_for_threads = (threads * TASKS_PER_THREAD).div_ceil(images * panels.count());
        let blocks = windows
            .div_ceil(MAX_BLOCK_WINDOWS)
            .max(blocks_for_threads.min(windows / MIN_BLOCK_WINDOWS));
        Ok(Self { images, channels, axes, padded, panels, offsets, blocks })
    }

    fn windows(&self) -> usize {
        self.axes[0].output * self.axes[1].output
    }

    fn planes(&self) -> usize {
        self.images * self.panels.groups * self.channels
    }

    fn padded_plane(&self) -> usize {
        self.padded[0] * self.padded[1]
    }

    fn has_padding(&self) -> bool {
        self.padded != self.axes.map(|axis| axis.input)
    }

    /// The floats of a task's sums.
    fn sums_len(&self) -> usize {
        MAX_BLOCK_WINDOWS * self.panels.width
    }

    pub(super) fn work<S: Simd>(self, simd: S, epilogue: Option<Epilogue>) -> Work {
        let tasks = self.images * self.blocks * self.panels.count();
        let scratch = self.sums_len() * size_of::<f32>()
            + epilogue.as_ref().map_or(0, Epilogue::scratch_bytes);
        let padding = self.has_padding().then(|| self.padding_work());
        let run = move |task: &mut Task<'_>| self.run(simd, epilogue.as_ref(), task);
        match padding {
            Some(padding) => padding.then(tasks, run),
            None => Work::new(tasks, run),
        }
        .with_scratch(scratch)
    }

    /// Copies the input into the launch's shared memory, with zeros around each plane.
    fn padding_work(&self) -> Work {
        let [vertical, horizontal] = self.axes;
        let [_, row_len] = self.padded;
        let plane_len = self.padded_plane();
        let planes = self.planes();
        let planes_per_task = GRAIN_SIZE.div_ceil(plane_len);
        let work = Work::new(planes.div_ceil(planes_per_task), move |task| {
            let first = task.index() * planes_per_task;
            let end = planes.min(first + planes_per_task);
            // SAFETY: the tasks' planes are disjoint.
            let padded = unsafe { task.shared_mut::<f32>(first * plane_len..end * plane_len) };
            padded.fill(0.0);
            let input = &task.input::<f32>(0)[first * vertical.input * horizontal.input..];
            let mut rows = input.chunks_exact(horizontal.input.max(1));
            for plane in padded.chunks_exact_mut(plane_len) {
                let own_rows = plane
                    .chunks_exact_mut(row_len)
                    .skip(vertical.before as usize)
                    .take(vertical.input);
                for (out, row) in own_rows.zip(&mut rows) {
                    out[horizontal.before as usize..][..row.len()].copy_from_slice(row);
                }
            }
        });
        work.with_shared(planes * plane_len * size_of::<f32>())
    }

    fn run<S: Simd>(&self, simd: S, epilogue: Option<&Epilogue>, task: &mut Task<'_>) {
        let panel = self.panels.panel(task.index() % self.panels.count());
        let block = task.index() / self.panels.count();
        let windows = balanced_range(self.windows(), LANES, self.blocks, block % self.blocks);
        let image = block / self.blocks;

        let input = if self.has_padding() {
            // SAFETY: the first stage wrote this, and no task of this one writes it.
            unsafe { task.shared::<f32>(0..self.planes() * self.padded_plane()) }
        } else {
            task.input(0)
        };
        let group_len = self.channels * self.padded_plane();
        let planes = &input[(image * self.panels.groups + panel.group) * group_len..][..group_len];
        let weights = &task.input::<f32>(1)[panel.start..];
        let sums = task.scratch::<f32>(self.sums_len());
        let scratch = task.scratch(epilogue.map_or(0, Epilogue::scratch_bytes));

        let rows_per_image = self.panels.groups * self.panels.filters;
        let output = task.output_ptr::<f32>(0, self.images * rows_per_image * self.windows());
        let whole = Block {
            output,
            first_row: image * rows_per_image + panel.first_filter,
            rows: panel.filters,
            first_column: windows.start,
            columns: windows.len(),
        };
        // With few channels a task is mostly its stores, so their lines are fetched while the last chunk is summed.
        let prefetch_rows = |filters: Range<usize>| {
            let part =
                Block { first_row: whole.first_row + filters.start, rows: filters.len(), ..whole };
            for row in part.first_row..part.first_row + part.rows {
                prefetch_floats(
                    output.wrapping_add(row * self.windows() + part.first_column).cast(),
                    part.columns,
                );
            }
            if let Some(epilogue) = epilogue {
                epilogue.prefetch_operands(task, part);
            }
        };
        self.sum_block(simd, planes, weights, &panel, windows.clone(), sums, prefetch_rows);

        for first in (0..panel.filters).step_by(GROUP_FILTERS) {
            let rows = GROUP_FILTERS.min(panel.filters - first);
            let part = Block { first_row: whole.first_row + first, rows, ..whole };
            // SAFETY: `sums` has a row for each window. The part lies inside the output, and is this task's alone.
            unsafe {
                let start = output.add(part.first_row * self.windows() + part.first_column);
                transpose_raw(
                    simd,
                    &sums[first..],
                    panel.width,
                    [part.columns, rows],
                    start,
                    self.windows(),
                );
                if let Some(epilogue) = epilogue {
                    epilogue.apply(simd, task, scratch, part);
                }
            }
        }
    }

    /// Fills `sums` with a row of the panel's outputs for each of `windows`, one chunk of rule 3 (dot product) at a time.
    /// Each tile of the last chunk gives its share of the filters to `prefetch_rows`.
    #[allow(clippy::too_many_arguments, reason = "they are the operands of one loop nest")]
    fn sum_block<S: Simd>(
        &self,
        simd: S,
        planes: &[f32],
        weights: &[f32],
        panel: &Panel,
        windows: Range<usize>,
        sums: &mut [f32],
        prefetch_rows: impl Fn(Range<usize>),
    ) {
        let [vertical, horizontal] = self.axes;
        let mut origins = [planes.as_ptr(); MAX_BLOCK_WINDOWS + MR];
        let mut y = windows.start / horizontal.output;
        let mut x = windows.start % horizontal.output;
        for origin in &mut origins[..windows.len()] {
            *origin =
                planes[y * vertical.stride * self.padded[1] + x * horizontal.stride..].as_ptr();
            x += 1;
            if x == horizontal.output {
                x = 0;
                y += 1;
            }
        }

        let tiles = windows.len().div_ceil(MR);
        let chunk_bytes = DOT_CHUNK * panel.width * size_of::<f32>();
        let prefetch_stride =
            chunk_bytes.div_ceil((tiles * DOT_CHUNK / UNROLL).max(1)).min(CACHE_LINE);
        for (number, offsets) in self.offsets.chunks(DOT_CHUNK).enumerate() {
            let weights =
                &weights[number * DOT_CHUNK * panel.width..][..offsets.len() * panel.width];
            let mut next_weights = weights.as_ptr_range().end.cast::<u8>();
            let mut first = 0;
            for tiles_left in (1..=tiles).rev() {
                if (number + 1) * DOT_CHUNK >= self.offsets.len() {
                    prefetch_rows(balanced_range(panel.filters, 1, tiles, tiles - tiles_left));
                }
                let rows = (windows.len() - first).div_ceil(tiles_left);
                let tile = Tile {
                    origins: &origins[first..],
                    offsets,
                    weights,
                    sums: &mut sums[first * panel.width..],
                    accumulate: number > 0,
                    prefetch: next_weights,
                    prefetch_stride,
                };
                // SAFETY: each origin is that of a window or of the first plane, and a window lies in its padded planes.
                unsafe { tile.run(simd, rows, panel.width / LANES) };
                next_weights = next_weights.wrapping_add(prefetch_stride * DOT_CHUNK / UNROLL);
                first += rows;
            }
        }
    }
}

/// The microkernel's arguments, for one chunk of `k`.
struct Tile<'a> {
    origins: &'a [*const f32],
    offsets: &'a [u32],
    weights: &'a [f32],
    sums: &'a mut [f32],
    accumulate: bool,
    /// Where this tile's share of the next chunk's weights starts.
    prefetch: *const u8,
    prefetch_stride: usize,
}

impl Tile<'_> {
    /// A block's tiles have 5 or 6 rows, unless it has few windows. Surplus rows are computed and not stored.
    ///
    /// # Safety
    /// As for [`Self::microkernel`], on [`MR`] rows.
    unsafe fn run<S: Simd>(self, simd: S, rows: usize, vectors: usize) {
        macro_rules! with_rows {
            ($rows:expr) => {
                match vectors {
                    4 if const { S::TILE_VECTORS[MR - 1] >= 4 } => {
                        self.microkernel::<S, { $rows }, 4>(simd, rows)
                    }
                    3 if const { S::TILE_VECTORS[MR - 1] >= 3 } => {
                        self.microkernel::<S, { $rows }, 3>(simd, rows)
                    }
                    2 if const { S::TILE_VECTORS[MR - 1] >= 2 } => {
                        self.microkernel::<S, { $rows }, 2>(simd, rows)
                    }
                    _ => self.microkernel::<S, { $rows }, 1>(simd, rows),
                }
            };
        }
        // SAFETY: the caller's duty.
        unsafe { if rows == MR { with_rows!(MR) } else { with_rows!(MR - 1) } }
    }

    /// # Safety
    /// Each of the first `ROWS` origins is readable at every offset.
    unsafe fn microkernel<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        stored_rows: usize,
    ) {
        let Self { offsets, accumulate, prefetch_stride, .. } = self;
        let origins: [*const f32; ROWS] = std::array::from_fn(|row| self.origins[row]);
        let weights = self.weights.as_chunks::<LANES>().0.as_chunks::<VECTORS>().0;
        let totals =
            &mut self.sums.as_chunks_mut::<LANES>().0.as_chunks_mut::<VECTORS>().0[..stored_rows];
        let mut ahead = self.prefetch;
        simd.vectorize(
            #[inline(always)]
            move || {
                let mut sums = [[simd.zero(); VECTORS]; ROWS];
                let (offset_pairs, last_offset) = offsets.as_chunks::<UNROLL>();
                let (weight_pairs, last_weights) = weights.as_chunks::<UNROLL>();
                for (offsets, weights) in offset_pairs.iter().zip(weight_pairs) {
                    prefetch(ahead);
                    ahead = ahead.wrapping_add(prefetch_stride);
                    for step in 0..UNROLL {
                        // SAFETY: the caller's duty.
                        unsafe {
                            rank_1_update(simd, &origins, offsets[step], &weights[step], &mut sums)
                        };
                    }
                }
                for (&offset, weights) in last_offset.iter().zip(last_weights) {
                    // SAFETY: the caller's duty.
                    unsafe { rank_1_update(simd, &origins, offset, weights, &mut sums) };
                }

                // The first chunk is added to +0 rather than stored, since that turns a sum of -0 into +0.
                for (row, sums) in sums.iter().enumerate() {
                    let Some(totals) = totals.get_mut(row) else { continue };
                    for (total, &sum) in totals.iter_mut().zip(sums) {
                        let earlier = if accumulate { simd.load(total) } else { simd.zero() };
                        simd.store(simd.add(earlier, sum), total);
                    }
                }
            },
        );
    }
}

/// # Safety
/// Each origin is readable at `offset`.
#[inline(always)]
unsafe fn rank_1_update<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    origins: &[*const f32; ROWS],
    offset: u32,
    weights: &[[f32; LANES]; VECTORS],
    sums: &mut [[S::Vector; VECTORS]; ROWS],
) {
    let mut filters = [simd.zero(); VECTORS];
    for (filter, weights) in filters.iter_mut().zip(weights) {
        *filter = simd.load(weights);
    }
    for (origin, sums) in origins.iter().zip(sums) {
        // SAFETY: the caller's duty.
        let input = simd.splat(unsafe { *origin.add(offset as usize) });
        for vector in 0..VECTORS {
            sums[vector] = simd.fma(input, filters[vector], sums[vector]);
        }
    }
}
