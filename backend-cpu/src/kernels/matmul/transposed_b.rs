//! `linear_transpose`: a B that is prepacked as its own transpose, as a frozen weight is in the backward pass.
//!
//! A panel of this B crosses all the stored panels. So it is packed a square tile at a time: each is widened or
//! dequantised as in the forward pass, into L1, and then transposed.

use std::ops::Range;

use isobit_ops::shape::MatmulShape;

use super::matrix_b::{MatrixB, Position};
use crate::gemm::{NR, PanelBuffer};
use crate::simd::{CACHE_LINE, Simd, prefetch};

pub(super) struct TransposedB<Stored> {
    stored: Stored,
    /// The product that the stored panels were packed for.
    stored_shape: MatmulShape,
}

#[repr(align(64))]
struct Tile([f32; NR * NR]);

impl<Stored: MatrixB> TransposedB<Stored> {
    pub(super) fn new(stored: Stored, shape: &MatmulShape) -> Self {
        let mut stored_shape = shape.clone();
        stored_shape.k = shape.n;
        stored_shape.n = shape.k;
        Self { stored, stored_shape }
    }
}

impl<Stored: MatrixB> MatrixB for TransposedB<Stored> {
    type Bits = Stored::Bits;
    const MAX_STREAMING_ROWS: usize = 0;

    fn pack<'a, S: Simd>(
        &self,
        simd: S,
        shape: &MatmulShape,
        b: &[Self::Bits],
        Position { row, column }: Position,
        mut buffer: PanelBuffer<'a, S>,
    ) -> PanelBuffer<'a, S> {
        let columns = NR.min(shape.n - column);
        let mut floats = Tile([0.0; NR * NR]);
        for first_row in (0..buffer.rows()).step_by(NR) {
            let position = Position { row: column, column: row + first_row };
            if first_row + NR < buffer.rows() {
                let next = Position { column: position.column + NR, ..position };
                let bytes = self.stored.bytes_to_prefetch(&self.stored_shape, b, next, columns);
                bytes.chunks(CACHE_LINE).for_each(|line| prefetch(line.as_ptr()));
            }
            let tile = PanelBuffer::new(simd, &mut floats.0, columns);
            let tile = self.stored.pack(simd, &self.stored_shape, b, position, tile);
            buffer.insert_transposed(first_row, NR.min(buffer.rows() - first_row), &tile);
        }
        buffer
    }

    fn bytes_to_prefetch<'a>(
        &self,
        _: &MatmulShape,
        _: &'a [Self::Bits],
        _: Position,
        _: usize,
    ) -> &'a [u8] {
        &[]
    }

    unsafe fn stream_panel<S: Simd>(
        &self,
        _: S,
        _: &MatmulShape,
        _: &[f32],
        _: &[Self::Bits],
        _: Range<usize>,
        _: *mut f32,
    ) {
        unreachable!("`MAX_STREAMING_ROWS` is 0")
    }
}
