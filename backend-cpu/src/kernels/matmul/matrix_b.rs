//! The ways that matmul's B can be stored, and how each is packed, prefetched and streamed.

use std::marker::PhantomData;
use std::ops::Range;

use isobit_core::BlockFormat;
use isobit_ops::shape::MatmulShape;

use crate::gemm::{
    F32, Gemm, MR, NR, PanelBuffer, QuantisedPanel, StoredFloat, lookahead, multiply_unpacked,
    panel_width,
};
use crate::simd::{LANES, Simd};
use crate::work::Word;

/// Where a `KC × NR` slice of a panel starts in the `k × n` matrix B.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub(super) row: usize,
    pub(super) column: usize,
}

/// A layout of B. In each method, `b` is the memory of one batch's matrix.
pub(super) trait MatrixB: Send + Sync + 'static {
    /// The type that the memory is viewed as.
    type Bits: Word;
    /// The most rows of A for which [`Self::stream_panel`] is used in place of packing.
    const MAX_STREAMING_ROWS: usize;

    /// Fills `buffer` with the slice of a panel that starts at `position`.
    fn pack<'a, S: Simd>(
        &self,
        simd: S,
        shape: &MatmulShape,
        b: &[Self::Bits],
        position: Position,
        buffer: PanelBuffer<'a, S>,
    ) -> PanelBuffer<'a, S>;

    /// The memory to prefetch before packing up to `kc` rows at `position`. Empty if that memory is not one run.
    fn bytes_to_prefetch<'a>(
        &self,
        shape: &MatmulShape,
        b: &'a [Self::Bits],
        position: Position,
        kc: usize,
    ) -> &'a [u8];

    /// Multiplies all of A by the panel with these `columns`, reading the panel where it lies.
    ///
    /// # Safety
    /// Those columns of C start at `c`, and nothing else uses them during the call.
    unsafe fn stream_panel<S: Simd>(
        &self,
        simd: S,
        shape: &MatmulShape,
        a: &[f32],
        b: &[Self::Bits],
        columns: Range<usize>,
        c: *mut f32,
    );
}

/// The bytes of `elements[start..start + len]`, cut short where `elements` ends.
fn clamped_bytes<T: Word>(elements: &[T], start: usize, len: usize) -> &[u8] {
    let rest = elements.get(start..).unwrap_or_default();
    bytemuck::cast_slice(&rest[..len.min(rest.len())])
}

/// Floats in the graph's own layout, row-major or transposed. This B is always packed.
pub(super) struct StridedB<F>(pub(super) PhantomData<fn(F)>);

impl<F: StoredFloat> MatrixB for StridedB<F> {
    type Bits = F::Bits;
    const MAX_STREAMING_ROWS: usize = 0;

    fn pack<'a, S: Simd>(
        &self,
        _: S,
        shape: &MatmulShape,
        b: &[F::Bits],
        Position { row, column }: Position,
        buffer: PanelBuffer<'a, S>,
    ) -> PanelBuffer<'a, S> {
        let [row_stride, column_stride] = shape.b_strides;
        // B is empty if `k` is 0.
        let src = b.get(row * row_stride + column * column_stride..).unwrap_or_default();
        buffer.pack_strided::<F>(src, shape.b_strides, NR.min(shape.n - column))
    }

    fn bytes_to_prefetch<'a>(
        &self,
        shape: &MatmulShape,
        b: &'a [F::Bits],
        Position { row, column }: Position,
        _: usize,
    ) -> &'a [u8] {
        // Only a whole panel of a transposed B is one run, so all of it is prefetched before its first slice.
        let is_transposed = shape.b_strides[0] == 1;
        if is_transposed && row == 0 {
            clamped_bytes(b, column * shape.k, NR * shape.k)
        } else {
            &[]
        }
    }

    unsafe fn stream_panel<S: Simd>(
        &self,
        _: S,
        _: &MatmulShape,
        _: &[f32],
        _: &[F::Bits],
        _: Range<usize>,
        _: *mut f32,
    ) {
        unreachable!("`MAX_STREAMING_ROWS` is 0")
    }
}

/// An f32 `[n, k]` matrix in the graph's own layout, as a linear layer's weight is while it is trained.
pub(super) struct UnpackedB;

impl UnpackedB {
    const STRIDED: StridedB<F32> = StridedB(PhantomData);
}

impl MatrixB for UnpackedB {
    type Bits = f32;
    const MAX_STREAMING_ROWS: usize = 8 * MR;

    fn pack<'a, S: Simd>(
        &self,
        simd: S,
        shape: &MatmulShape,
        b: &[f32],
        position: Position,
        buffer: PanelBuffer<'a, S>,
    ) -> PanelBuffer<'a, S> {
        Self::STRIDED.pack(simd, shape, b, position, buffer)
    }

    fn bytes_to_prefetch<'a>(
        &self,
        shape: &MatmulShape,
        b: &'a [f32],
        position: Position,
        kc: usize,
    ) -> &'a [u8] {
        Self::STRIDED.bytes_to_prefetch(shape, b, position, kc)
    }

    unsafe fn stream_panel<S: Simd>(
        &self,
        simd: S,
        shape: &MatmulShape,
        a: &[f32],
        b: &[f32],
        columns: Range<usize>,
        c: *mut f32,
    ) {
        let sizes = [shape.m, columns.len(), shape.k];
        // SAFETY: the caller's duty.
        unsafe { multiply_unpacked(simd, sizes, a, &b[columns.start * shape.k..], c, shape.n) }
    }
}

/// A constant in [`FloatPanels`](crate::gemm::FloatPanels).
pub(super) struct PrepackedB<F>(pub(super) PhantomData<fn(F)>);

impl<F: StoredFloat> MatrixB for PrepackedB<F> {
    type Bits = F::Bits;
    const MAX_STREAMING_ROWS: usize = 2 * MR;

    fn pack<'a, S: Simd>(
        &self,
        _: S,
        shape: &MatmulShape,
        b: &[F::Bits],
        Position { row, column }: Position,
        buffer: PanelBuffer<'a, S>,
    ) -> PanelBuffer<'a, S> {
        let width = panel_width(shape.n, column);
        buffer.pack_prepacked::<F>(&b[column * shape.k + row * width..], width)
    }

    fn bytes_to_prefetch<'a>(
        &self,
        shape: &MatmulShape,
        b: &'a [F::Bits],
        Position { row, column }: Position,
        kc: usize,
    ) -> &'a [u8] {
        let width = panel_width(shape.n, column);
        clamped_bytes(b, column * shape.k + row * width, kc.min(shape.k - row) * width)
    }

    unsafe fn stream_panel<S: Simd>(
        &self,
        simd: S,
        shape: &MatmulShape,
        a: &[f32],
        b: &[F::Bits],
        columns: Range<usize>,
        c: *mut f32,
    ) {
        let width = panel_width(shape.n, columns.start);
        let panel_len = width * shape.k;
        let b = &b[columns.start * shape.k..];

        // One tile makes one pass over the panel, so it prefetches just ahead of its loads. With several tiles, the
        // first pass already touches the whole panel, so together they prefetch the next panel.
        let is_one_tile = shape.m <= MR && S::TILE_VECTORS[shape.m - 1] * LANES >= NR;
        let prefetch = if is_one_tile {
            lookahead(b, panel_len)
        } else {
            clamped_bytes(b, panel_len, panel_len)
        };

        let gemm = Gemm::<F> {
            m: shape.m,
            n: columns.len(),
            k: shape.k,
            a,
            a_row_stride: shape.a_strides[0],
            b,
            b_row_stride: width,
            b_vector_stride: LANES,
            accumulate: false,
            prefetch,
        };
        // SAFETY: the caller guarantees these columns of C.
        unsafe { gemm.run_raw(simd, c, shape.n) }
    }
}

/// A constant in [`QuantisedPanels`](crate::gemm::QuantisedPanels).
pub(super) struct QuantisedB(pub(super) BlockFormat);

impl MatrixB for QuantisedB {
    type Bits = u8;
    /// Only a GEMV dequantises in registers. From two rows on, the panel is dequantised once, into L2.
    const MAX_STREAMING_ROWS: usize = 1;

    fn pack<'a, S: Simd>(
        &self,
        simd: S,
        shape: &MatmulShape,
        b: &[u8],
        Position { row, column }: Position,
        buffer: PanelBuffer<'a, S>,
    ) -> PanelBuffer<'a, S> {
        QuantisedPanel::containing(b, self.0, shape.k, column).pack(simd, row, buffer)
    }

    fn bytes_to_prefetch<'a>(
        &self,
        shape: &MatmulShape,
        b: &'a [u8],
        Position { row, column }: Position,
        kc: usize,
    ) -> &'a [u8] {
        let format = self.0;
        let panel = QuantisedPanel::containing(b, format, shape.k, column);
        let len = kc.div_ceil(format.block_len()) * format.block_bytes() * NR;
        clamped_bytes(panel.bytes_from(row), 0, len)
    }

    unsafe fn stream_panel<S: Simd>(
        &self,
        simd: S,
        shape: &MatmulShape,
        a: &[f32],
        b: &[u8],
        columns: Range<usize>,
        c: *mut f32,
    ) {
        let panel = QuantisedPanel::containing(b, self.0, shape.k, columns.start);
        let result = panel.gemv(simd, &a[..shape.k]);
        // SAFETY: the caller guarantees these columns of C, which has one row.
        unsafe { c.copy_from_nonoverlapping(result[..columns.len()].as_ptr(), columns.len()) }
    }
}
