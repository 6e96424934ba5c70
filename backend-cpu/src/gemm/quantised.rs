//! The two uses of a prepacked panel of GGUF blocks: dequantising it into a [`PanelBuffer`] for a GEMM, and a GEMV
//! that dequantises in registers.

use isobit_core::BlockFormat;
use isobit_ops::DOT_CHUNK;

use super::dequantise::{ByteRow, PanelRow, RowSink, SUB_BLOCK, dequantise_sub_block};
use super::{NR, NR_VECTORS, PREFETCH_DISTANCE, PanelBuffer};
use crate::simd::{Simd, prefetch};

/// One panel of a matrix in [`QuantisedPanels`](super::QuantisedPanels).
#[derive(Clone, Copy)]
pub(crate) struct QuantisedPanel<'a> {
    format: BlockFormat,
    bytes: &'a [ByteRow],
}

/// How many byte rows the whole blocks in `k` rows of B take.
fn byte_rows(format: BlockFormat, k: usize) -> usize {
    k / format.block_len() * format.block_bytes()
}

impl<'a> QuantisedPanel<'a> {
    /// The panel that holds `column`, in a matrix of `k` rows. Past the matrix's last panel, the result is empty.
    pub(crate) fn containing(
        matrix: &'a [u8],
        format: BlockFormat,
        k: usize,
        column: usize,
    ) -> Self {
        let len = byte_rows(format, k);
        let index = column / NR;
        let bytes = matrix.as_chunks().0.get(index * len..(index + 1) * len).unwrap_or_default();
        Self { format, bytes }
    }

    /// The panel's memory, from the blocks that hold `row` on.
    pub(crate) fn bytes_from(self, row: usize) -> &'a [u8] {
        self.bytes.get(byte_rows(self.format, row)..).unwrap_or_default().as_flattened()
    }

    /// Fills `buffer` with the dequantised rows from `first_row` on. Both `first_row` and the buffer's number of rows
    /// are multiples of [`SUB_BLOCK`].
    pub(crate) fn pack<'b, S: Simd>(
        self,
        simd: S,
        first_row: usize,
        buffer: PanelBuffer<'b, S>,
    ) -> PanelBuffer<'b, S> {
        simd.vectorize(
            #[inline(always)]
            move || {
                let first = first_row / SUB_BLOCK;
                let count = buffer.rows() / SUB_BLOCK;
                let mut sink = PackSink { buffer, row: 0 };
                for sub_block in first..first + count {
                    self.dequantise(simd, sub_block, &mut sink);
                }
                sink.buffer
            },
        )
    }

    /// The product of the row vector `a` with the panel, by rule 3 (dot product).
    pub(crate) fn gemv<S: Simd>(self, simd: S, a: &[f32]) -> [f32; NR] {
        simd.vectorize(
            #[inline(always)]
            move || {
                // Each row of B advances the prefetch by the bytes that an average row takes.
                let prefetch_stride = NR * self.format.block_bytes() / self.format.block_len();
                let mut prefetch_address =
                    self.bytes.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE);

                let mut totals = [simd.zero(); NR_VECTORS];
                let first_sub_blocks = (0..).step_by(DOT_CHUNK / SUB_BLOCK);
                for (first, chunk) in first_sub_blocks.zip(a.chunks(DOT_CHUNK)) {
                    let mut sums = [simd.zero(); NR_VECTORS];
                    for (sub_block, a) in (first..).zip(chunk.as_chunks().0) {
                        let mut sink =
                            GemvSink { a, row: 0, sums, prefetch_address, prefetch_stride };
                        self.dequantise(simd, sub_block, &mut sink);
                        sums = sink.sums;
                        prefetch_address = sink.prefetch_address;
                    }
                    for vector in 0..NR_VECTORS {
                        totals[vector] = simd.add(totals[vector], sums[vector]);
                    }
                }

                let mut result = [0.0; NR];
                for (total, dst) in totals.into_iter().zip(result.as_chunks_mut().0) {
                    simd.store(total, dst);
                }
                result
            },
        )
    }

    /// Sends the rows of one sub-block, counted from the top of the panel, to `sink`.
    #[inline(always)]
    fn dequantise<S: Simd>(self, simd: S, sub_block: usize, sink: &mut impl RowSink<S>) {
        // This count is a power of two, so a shift and a mask stand in for a division.
        let sub_blocks_per_block = self.format.block_len() / SUB_BLOCK;
        let block_bytes = self.format.block_bytes();
        let block_index = sub_block >> sub_blocks_per_block.ilog2();
        let block = &self.bytes[block_index * block_bytes..][..block_bytes];
        dequantise_sub_block(
            simd,
            self.format,
            block,
            sub_block & (sub_blocks_per_block - 1),
            sink,
        );
    }
}

/// Stores each row in a panel buffer.
struct PackSink<'a, S> {
    buffer: PanelBuffer<'a, S>,
    row: usize,
}

impl<S: Simd> RowSink<S> for PackSink<'_, S> {
    #[inline(always)]
    fn push(&mut self, simd: S, row: PanelRow<S>) {
        for (vector, weights) in row.into_iter().enumerate() {
            simd.store(weights, self.buffer.vector_mut(self.row, vector));
        }
        self.row += 1;
    }
}

/// Multiplies each row of one sub-block by its element of `a`, and adds it to the accumulators.
struct GemvSink<'a, S: Simd> {
    a: &'a [f32; SUB_BLOCK],
    row: usize,
    sums: PanelRow<S>,
    prefetch_address: *const u8,
    prefetch_stride: usize,
}

impl<S: Simd> RowSink<S> for GemvSink<'_, S> {
    #[inline(always)]
    fn push(&mut self, simd: S, row: PanelRow<S>) {
        // The remainder only spares a bounds check.
        let a = simd.splat(self.a[self.row % SUB_BLOCK]);
        for (sum, weights) in self.sums.iter_mut().zip(row) {
            *sum = simd.fma(a, weights, *sum);
        }
        prefetch(self.prefetch_address);
        self.row += 1;
        self.prefetch_address = self.prefetch_address.wrapping_add(self.prefetch_stride);
    }
}
