//! The register tile, and the loop that covers a block with it.

use isobit_ops::DOT_CHUNK;

use super::{BAND_PANELS, Storage};
use crate::simd::{LINE, Simd, WIDTH, prefetch};

/// The most rows in a tile.
pub(crate) const TILE_ROWS: usize = 6;

/// Steps along the inner axis for each pass of the loop.
const UNROLL: usize = 2;
/// How far ahead of its use a stream is fetched, in bytes.
pub(super) const LEAD: usize = 4096;

/// What to fetch while `len` elements from the start of `from` are read once, in order.
pub(crate) fn stream<T: bytemuck::Pod>(from: &[T], len: usize) -> &[u8] {
    let later = bytemuck::cast_slice(from).get(LEAD..).unwrap_or_default();
    &later[..later.len().min(len * size_of::<T>())]
}

/// `c = a · b` by rule 3, on a block. Strides count elements.
pub(crate) struct Product<'a, W: Storage> {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) depth: usize,
    pub(crate) a: &'a [f32],
    pub(crate) a_stride: usize,
    /// Whole panels, even where `columns` ends inside one.
    pub(crate) b: &'a [W::Bits],
    /// From one row of a panel to the next, and from one panel to the next.
    pub(crate) b_strides: [usize; 2],
    /// Whether `c` holds the total of earlier chunks, which this block's then follow.
    pub(crate) resume: bool,
    /// Memory that is wanted next. It is fetched at an even pace between the multiplications.
    pub(crate) ahead: &'a [u8],
}

/// Whether panels always lie side by side, which frees the registers that their addresses would take.
const fn has_adjacent_panels<S: Simd, W: Storage>() -> bool {
    S::PANELS[TILE_ROWS - 1] == BAND_PANELS || size_of::<W::Bits>() < size_of::<f32>()
}

/// A [`Product`] at one tile.
#[derive(Clone, Copy)]
struct Tile<B> {
    depth: usize,
    a: *const f32,
    a_stride: usize,
    b: *const B,
    b_strides: [usize; 2],
    c: *mut f32,
    c_stride: usize,
    resume: bool,
    ahead: *const u8,
    /// The bytes to fetch from there for each of the tile's panels.
    share: usize,
}

impl<W: Storage> Product<'_, W> {
    /// Computes into a slice whose rows are `stride` apart.
    pub(crate) fn store<S: Simd>(&self, simd: S, c: &mut [f32], stride: usize) {
        assert!(self.rows == 0 || (self.rows - 1) * stride + self.columns <= c.len());
        // SAFETY: the block lies inside `c`, which is borrowed mutably.
        unsafe { self.store_raw(simd, c.as_mut_ptr(), stride) }
    }

    /// # Safety
    /// The `rows` by `columns` elements at `c` are valid, and nothing else uses them meanwhile.
    pub(crate) unsafe fn store_raw<S: Simd>(&self, simd: S, c: *mut f32, c_stride: usize) {
        let &Self { rows, columns, depth, a_stride, b_strides, resume, .. } = self;
        if rows > 0 && columns > 0 && depth > 0 {
            assert!((rows - 1) * a_stride + depth <= self.a.len());
            assert!(b_strides[1] == WIDTH || !has_adjacent_panels::<S, W>());
            assert!(
                (depth - 1) * b_strides[0] + (columns - 1) / WIDTH * b_strides[1] + WIDTH
                    <= self.b.len()
            );
        }
        let passes = rows.div_ceil(TILE_ROWS) * columns.div_ceil(WIDTH);
        let (mut ahead, share) = (self.ahead.as_ptr(), self.ahead.len() / passes.max(1));
        let mut row = 0;
        while row < rows {
            // Two middling tiles are faster than a full one and a sliver.
            let left = rows - row;
            let height = if left < 2 * TILE_ROWS {
                left.div_ceil(left.div_ceil(TILE_ROWS))
            } else {
                TILE_ROWS
            };
            let mut column = 0;
            while column < columns {
                let a = self.a.as_ptr().wrapping_add(row * a_stride);
                let b = self.b.as_ptr().wrapping_add(column / WIDTH * b_strides[1]);
                let c = c.wrapping_add(row * c_stride + column);
                let tile =
                    Tile { depth, a, a_stride, b, b_strides, c, c_stride, resume, ahead, share };
                // SAFETY: the assertions cover `a` and `b`, and the caller covers `c`.
                let done = unsafe {
                    match (columns - column) / WIDTH {
                        0 => partial::<S, W>(simd, tile, height, columns - column),
                        panels => whole::<S, W>(simd, tile, height, panels),
                    }
                };
                (column, ahead) = (column + done, ahead.wrapping_add(done.div_ceil(WIDTH) * share));
            }
            row += height;
        }
    }
}

/// Runs a tile whose last columns do not exist in `c`, through a copy. Gives `columns`.
///
/// # Safety
/// As for [`run`], with only `columns` of `c` valid.
unsafe fn partial<S: Simd, W: Storage>(
    simd: S,
    tile: Tile<W::Bits>,
    rows: usize,
    columns: usize,
) -> usize {
    let mut copy = [[0.0; WIDTH]; TILE_ROWS];
    // SAFETY: only `columns` of each row of `c` are touched, and `copy` holds a whole tile.
    unsafe {
        for (i, row) in copy.iter_mut().enumerate().take(if tile.resume { rows } else { 0 }) {
            tile.c.add(i * tile.c_stride).copy_to_nonoverlapping(row.as_mut_ptr(), columns);
        }
        whole::<S, W>(simd, Tile { c: copy.as_mut_ptr().cast(), c_stride: WIDTH, ..tile }, rows, 1);
        for (i, row) in copy.iter().enumerate().take(rows) {
            tile.c.add(i * tile.c_stride).copy_from_nonoverlapping(row.as_ptr(), columns);
        }
    }
    columns
}

/// Runs the widest tile of `rows` that fits the registers and `panels`. Gives its width.
///
/// # Safety
/// As for [`run`], for `rows` and `panels`.
#[inline(always)]
unsafe fn whole<S: Simd, W: Storage>(
    simd: S,
    tile: Tile<W::Bits>,
    rows: usize,
    panels: usize,
) -> usize {
    macro_rules! widest {
        ($rows:literal) => {
            if const { S::PANELS[$rows - 1] >= 4 } && panels >= 4 {
                run::<S, W, $rows, 4>(simd, tile)
            } else if const { S::PANELS[$rows - 1] >= 2 } && panels >= 2 {
                run::<S, W, $rows, 2>(simd, tile)
            } else {
                run::<S, W, $rows, 1>(simd, tile)
            }
        };
    }
    // SAFETY: the tile chosen is no larger than the caller vouched for.
    unsafe {
        match rows {
            1 => widest!(1),
            2 => widest!(2),
            3 => widest!(3),
            4 => widest!(4),
            5 => widest!(5),
            _ => widest!(6),
        }
    }
}

/// Rule 3 for `ROWS` by `PANELS` panels of outputs: `c` lives in registers and `t` in the output.
///
/// # Safety
/// The tile's rows of `a` and panels of `b` are readable to `depth`, and its part of `c` is writable.
unsafe fn run<S: Simd, W: Storage, const ROWS: usize, const PANELS: usize>(
    simd: S,
    tile: Tile<W::Bits>,
) -> usize {
    let Tile { depth, a, a_stride, b, b_strides: [b_step, b_panel], c, c_stride, resume, .. } =
        tile;
    // Left to itself, the compiler rebuilds each row's address from the one before, at every step.
    let a: [*const f32; ROWS] =
        std::hint::black_box(std::array::from_fn(|row| a.wrapping_add(row * a_stride)));
    simd.vectorize(
        #[inline(always)]
        // SAFETY: every access is to a row below `ROWS`, a panel below `PANELS` and a `k` below `depth`.
        move || unsafe {
            let b_panel = if const { has_adjacent_panels::<S, W>() } { WIDTH } else { b_panel };
            // Each pass of the loop makes `lines` fetches, `pace` bytes apart, so that the tile covers its share. That is as
            // many as it reads, except for a full tile of floats, which reads from the cache and needs only a trickle.
            let lines = const {
                let is_staged = ROWS == TILE_ROWS && size_of::<W::Bits>() == size_of::<f32>();
                if is_staged {
                    1
                } else {
                    (UNROLL * PANELS * WIDTH * size_of::<W::Bits>()).div_ceil(LINE)
                }
            };
            let (mut ahead, pace) = (
                tile.ahead,
                (UNROLL * PANELS * tile.share).div_ceil(depth.max(1) * lines).min(LINE),
            );
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    prefetch(c.add(row * c_stride + panel * WIDTH).cast());
                }
            }
            for start in (0..depth.max(1)).step_by(DOT_CHUNK) {
                let mut chunk = [[simd.zero(); PANELS]; ROWS];
                let (mut k, end) = (start, depth.min(start + DOT_CHUNK));
                while k + UNROLL <= end {
                    for _ in 0..lines {
                        prefetch(ahead);
                        ahead = ahead.wrapping_add(pace);
                    }
                    for offset in 0..UNROLL {
                        let k = k + offset;
                        step::<S, W, ROWS, PANELS>(
                            simd,
                            &a,
                            k,
                            b.add(k * b_step),
                            b_panel,
                            &mut chunk,
                        );
                    }
                    k += UNROLL;
                }
                for k in k..end {
                    step::<S, W, ROWS, PANELS>(simd, &a, k, b.add(k * b_step), b_panel, &mut chunk);
                }
                for (row, sums) in chunk.iter().enumerate() {
                    for (panel, &sum) in sums.iter().enumerate() {
                        let total = &mut *c.add(row * c_stride + panel * WIDTH).cast();
                        let before =
                            if resume || start > 0 { simd.load(total) } else { simd.zero() };
                        simd.store(simd.add(before, sum), total);
                    }
                }
            }
        },
    );
    PANELS * WIDTH
}

/// `c = fma(a[k], b[k], c)` for every output of a tile.
///
/// # Safety
/// Element `k` of each row of `a` is readable, and so is a row of each panel from `b` on.
#[inline(always)]
unsafe fn step<S: Simd, W: Storage, const ROWS: usize, const PANELS: usize>(
    simd: S,
    a: &[*const f32; ROWS],
    k: usize,
    b: *const W::Bits,
    b_panel: usize,
    chunk: &mut [[S::Row; PANELS]; ROWS],
) {
    let mut b_rows = [simd.zero(); PANELS];
    for (panel, b_row) in b_rows.iter_mut().enumerate() {
        let from = b.wrapping_add(panel * b_panel);
        // SAFETY: the caller's duty.
        *b_row = W::load(simd, unsafe { &*from.cast() });
    }
    for (row, sums) in a.iter().zip(chunk) {
        // SAFETY: the caller's duty.
        let a = simd.splat(unsafe { *row.add(k) });
        for panel in 0..PANELS {
            sums[panel] = simd.fma(a, b_rows[panel], sums[panel]);
        }
    }
}
