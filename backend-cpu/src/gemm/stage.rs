//! Copies of a band of an operand into the f32 panels that tiles read from the cache.

use super::{BAND, BAND_PANELS, F32, Product, Storage, TILE_ROWS};
use crate::simd::{LINE, Simd, WIDTH, prefetch};

/// How many rows ahead a matrix is fetched, when they are too far apart for the processor to guess.
const ROWS_AHEAD: usize = 12;

/// Some rows of a band, laid out so that a full tile reads one stream.
pub(crate) struct Staged<'a, S> {
    simd: S,
    floats: &'a mut [f32],
    depth: usize,
}

impl<'a, S: Simd> Staged<'a, S> {
    pub(crate) fn new(simd: S, scratch: &'a mut [f32], depth: usize) -> Self {
        Self { simd, floats: &mut scratch[..depth * BAND], depth }
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    #[inline(always)]
    fn strides(&self) -> [usize; 2] {
        if S::PANELS[TILE_ROWS - 1] == BAND_PANELS {
            [BAND, WIDTH]
        } else {
            [WIDTH, WIDTH * self.depth]
        }
    }

    /// Row `k` of a panel.
    #[inline(always)]
    pub(crate) fn row(&mut self, k: usize, panel: usize) -> &mut [f32; WIDTH] {
        let [step, across] = self.strides();
        &mut self.floats[k * step + panel * across..][..WIDTH].as_chunks_mut().0[0]
    }

    /// The first `columns` of the product of `a`, whose rows are `a_stride` apart, with this.
    pub(crate) fn product<'p>(
        &'p self,
        [rows, columns]: [usize; 2],
        a: &'p [f32],
        a_stride: usize,
    ) -> Product<'p, F32> {
        let (depth, b, b_strides) = (self.depth, &*self.floats, self.strides());
        Product { rows, columns, depth, a, a_stride, b, b_strides, resume: false, ahead: &[] }
    }

    /// Widens rows of a packed band of this width.
    pub(crate) fn packed<W: Storage>(self, from: &[W::Bits], width: usize) -> Self {
        let (simd, mut to) = (self.simd, self);
        simd.vectorize(
            #[inline(always)]
            move || {
                for (k, row) in from.chunks_exact(width).take(to.depth).enumerate() {
                    for (panel, from) in row.as_chunks().0.iter().take(BAND_PANELS).enumerate() {
                        simd.store(W::load(simd, from), to.row(k, panel));
                    }
                }
                to
            },
        )
    }

    /// Widens `columns` of a matrix whose elements are `strides` apart along `k` and along `n`.
    /// The rest of the last panel becomes zeros, so that it costs no time as subnormals.
    pub(crate) fn strided<W: Storage>(
        self,
        from: &[W::Bits],
        strides: [usize; 2],
        columns: usize,
    ) -> Self {
        let (simd, mut to, whole) = (self.simd, self, columns / WIDTH);
        if to.depth == 0 {
            return to;
        }
        if whole * WIDTH < columns {
            (0..to.depth).for_each(|k| to.row(k, whole).fill(0.0));
        }
        if strides[0] == 1 && size_of::<W::Bits>() == size_of::<f32>() {
            let [step, across] = to.strides();
            for (panel, first) in (0..columns).step_by(WIDTH).enumerate() {
                let (from, sizes) =
                    (&from[first * strides[1]..], [WIDTH.min(columns - first), to.depth]);
                transpose(
                    simd,
                    bytemuck::cast_slice(from),
                    strides[1],
                    sizes,
                    &mut to.floats[panel * across..],
                    step,
                );
            }
            return to;
        }
        let adjacent = if strides[1] == 1 { whole } else { 0 };
        simd.vectorize(
            #[inline(always)]
            move || {
                for k in 0..to.depth {
                    let from = &from[k * strides[0]..];
                    let later = from.as_ptr().wrapping_add(ROWS_AHEAD * strides[0]).cast::<u8>();
                    for line in 0..=BAND * size_of::<W::Bits>() / LINE {
                        prefetch(later.wrapping_add(line * LINE));
                    }
                    for (panel, from) in from.as_chunks::<WIDTH>().0[..adjacent].iter().enumerate()
                    {
                        let mut wide = [0.0; WIDTH];
                        wide.iter_mut().zip(from).for_each(|(to, &bits)| *to = W::widen(bits));
                        *to.row(k, panel) = wide;
                    }
                    for j in adjacent * WIDTH..columns {
                        to.row(k, j / WIDTH)[j % WIDTH] = W::widen(from[j * strides[1]]);
                    }
                }
                to
            },
        )
    }
}

/// `to[j][i] = from[i][j]`, for `rows` values of `i` and `columns` of `j`.
pub(crate) fn transpose<S: Simd>(
    simd: S,
    from: &[f32],
    from_stride: usize,
    [rows, columns]: [usize; 2],
    to: &mut [f32],
    to_stride: usize,
) {
    if rows == 0 || columns == 0 {
        return;
    }
    assert!(
        (rows - 1) * from_stride + columns <= from.len()
            && (columns - 1) * to_stride + rows <= to.len()
    );
    let (whole_rows, whole_columns) = (rows / 8 * 8, columns / 8 * 8);
    let (from_start, to_start) = (from.as_ptr(), to.as_mut_ptr());
    simd.vectorize(
        #[inline(always)]
        move || {
            for i in (0..whole_rows).step_by(8) {
                for j in (0..whole_columns).step_by(8) {
                    // SAFETY: the 8 by 8 block lies inside both matrices, by the assertion.
                    unsafe {
                        let row = |r: usize| &*from_start.add((i + r) * from_stride + j).cast();
                        let block = simd.transpose([
                            row(0),
                            row(1),
                            row(2),
                            row(3),
                            row(4),
                            row(5),
                            row(6),
                            row(7),
                        ]);
                        for (c, column) in block.iter().enumerate() {
                            *to_start.add((j + c) * to_stride + i).cast() = *column;
                        }
                    }
                }
            }
        },
    );
    for i in 0..rows {
        for j in if i < whole_rows { whole_columns } else { 0 }..columns {
            to[j * to_stride + i] = from[i * from_stride + j];
        }
    }
}
