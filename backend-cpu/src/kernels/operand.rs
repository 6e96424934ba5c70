//! The forms that matmul's `b` can have in memory.

use std::marker::PhantomData;
use std::ops::Range;

use isobit_core::DType;
use isobit_ops::shape::MatmulShape;

use crate::gemm::{BAND, BlockBand, Product, Staged, Storage, TILE_ROWS, band_width, stream};
use crate::simd::{Simd, WIDTH};
use crate::work::Word;

/// A piece is some rows of a band, named by its first row and its first column.
pub(super) trait Operand: Send + Sync + 'static {
    type Bits: Word;
    /// The most rows of `a` that [`Self::multiply`] takes.
    const DIRECT_ROWS: usize;

    fn stage<'a, S: Simd>(
        &self,
        simd: S,
        s: &MatmulShape,
        b: &[Self::Bits],
        piece: [usize; 2],
        to: Staged<'a, S>,
    ) -> Staged<'a, S>;

    /// The memory of a piece with up to `depth` rows, if it is worth fetching as one run.
    fn bytes<'a>(
        &self,
        s: &MatmulShape,
        b: &'a [Self::Bits],
        piece: [usize; 2],
        depth: usize,
    ) -> &'a [u8];

    /// Multiplies all the rows of `a` by a band, with no staging.
    ///
    /// # Safety
    /// That block of the output starts at `c`, and nothing else uses it meanwhile.
    unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        s: &MatmulShape,
        a: &[f32],
        b: &[Self::Bits],
        band: Range<usize>,
        c: *mut f32,
    );
}

/// A matrix as the graph has it.
pub(super) struct Plain<W>(pub(super) PhantomData<fn(W)>);
/// A constant in [`Bands`](crate::gemm::Bands).
pub(super) struct Packed<W>(pub(super) PhantomData<fn(W)>);
/// A constant in [`BlockBands`](crate::gemm::BlockBands).
pub(super) struct Blocks(pub(super) DType);

fn up_to<T: Word>(from: &[T], start: usize, len: usize) -> &[u8] {
    let rest = from.get(start..).unwrap_or_default();
    bytemuck::cast_slice(&rest[..len.min(rest.len())])
}

impl<W: Storage> Operand for Plain<W> {
    type Bits = W::Bits;
    const DIRECT_ROWS: usize = 0;

    fn stage<'a, S: Simd>(
        &self,
        _: S,
        s: &MatmulShape,
        b: &[W::Bits],
        [row, column]: [usize; 2],
        to: Staged<'a, S>,
    ) -> Staged<'a, S> {
        let from = b.get(row * s.b_strides[0] + column * s.b_strides[1]..).unwrap_or_default();
        to.strided::<W>(from, s.b_strides, BAND.min(s.n - column))
    }

    fn bytes<'a>(
        &self,
        s: &MatmulShape,
        b: &'a [W::Bits],
        [row, column]: [usize; 2],
        _: usize,
    ) -> &'a [u8] {
        if s.b_strides[0] == 1 && row == 0 { up_to(b, column * s.k, BAND * s.k) } else { &[] }
    }

    unsafe fn multiply<S: Simd>(
        &self,
        _: S,
        _: &MatmulShape,
        _: &[f32],
        _: &[W::Bits],
        _: Range<usize>,
        _: *mut f32,
    ) {
        unreachable!("`DIRECT_ROWS` is 0")
    }
}

impl<W: Storage> Operand for Packed<W> {
    type Bits = W::Bits;
    const DIRECT_ROWS: usize = 2 * TILE_ROWS;

    fn stage<'a, S: Simd>(
        &self,
        _: S,
        s: &MatmulShape,
        b: &[W::Bits],
        [row, column]: [usize; 2],
        to: Staged<'a, S>,
    ) -> Staged<'a, S> {
        let width = band_width(s.n, column);
        to.packed::<W>(&b[column * s.k + row * width..], width)
    }

    fn bytes<'a>(
        &self,
        s: &MatmulShape,
        b: &'a [W::Bits],
        [row, column]: [usize; 2],
        depth: usize,
    ) -> &'a [u8] {
        let width = band_width(s.n, column);
        up_to(b, column * s.k + row * width, depth.min(s.k - row) * width)
    }

    unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        s: &MatmulShape,
        a: &[f32],
        b: &[W::Bits],
        band: Range<usize>,
        c: *mut f32,
    ) {
        let (width, b) = (band_width(s.n, band.start), &b[band.start * s.k..]);
        // When several tiles take turns on a band, the first needs all of it.
        let is_one_tile = s.m <= TILE_ROWS && S::PANELS[s.m - 1] * WIDTH >= BAND;
        let len = width * s.k;
        let product = Product::<W> {
            rows: s.m,
            columns: band.len(),
            depth: s.k,
            a,
            a_stride: s.a_strides[0],
            b,
            b_strides: [width, WIDTH],
            resume: false,
            ahead: if is_one_tile { stream(b, len) } else { up_to(b, len, len) },
        };
        // SAFETY: the caller's duty.
        unsafe { product.store_raw(simd, c, s.n) }
    }
}

impl Operand for Blocks {
    type Bits = u8;
    const DIRECT_ROWS: usize = 1;

    fn stage<'a, S: Simd>(
        &self,
        simd: S,
        s: &MatmulShape,
        b: &[u8],
        [row, column]: [usize; 2],
        to: Staged<'a, S>,
    ) -> Staged<'a, S> {
        BlockBand::at(b, self.0, s.k, column).stage(simd, row, to)
    }

    fn bytes<'a>(
        &self,
        s: &MatmulShape,
        b: &'a [u8],
        [row, column]: [usize; 2],
        depth: usize,
    ) -> &'a [u8] {
        let len = depth.div_ceil(self.0.block_len()) * self.0.size() * BAND;
        up_to(BlockBand::at(b, self.0, s.k, column).bytes_from(row), 0, len)
    }

    unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        s: &MatmulShape,
        a: &[f32],
        b: &[u8],
        band: Range<usize>,
        c: *mut f32,
    ) {
        let row = BlockBand::at(b, self.0, s.k, band.start).dot(simd, &a[..s.k]);
        // SAFETY: the caller's duty, for the only row.
        unsafe { c.copy_from_nonoverlapping(row[..band.len()].as_ptr(), band.len()) }
    }
}
