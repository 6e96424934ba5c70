//! The packed layout of a matmul's operand, and the host code that packs a constant into it.
//!
//! An operand is taken K-major: its *rows* are the rows of A or the columns of B. Rows are packed in *panels* of 32, or
//! of the next power of two if there are fewer. A row is cut along K into *units*, and a panel interleaves the units of
//! its rows, so that consecutive threads, which have consecutive rows, load consecutive memory:
//!
//! ```text
//! packed[batch][panel][unit along K][row in the panel]
//! ```
//!
//! | Element type | A unit | Padding |
//! |---|---|---|
//! | f32, f16, bf16 | A 16-byte vector, in that type | Zeros pad K to a multiple of 8, which changes no dot product |
//! | GGUF blocks | A 4-byte word of a block | Each block is padded to whole words, as `dequantise` describes |
//!
//! The last panel is filled up with rows of zeros.

use isobit_core::{BlockFormat, DType, Layout, Result, Storage, Tensor, TensorType};

use super::dequantise;

/// K is padded to a multiple of this, and loops along K are unrolled by it: one vector of 16-bit floats, or two of f32.
pub(super) const K_UNROLL: u32 = 8;
/// A panel has a row for each thread of a warp, since those are the threads whose loads coalesce.
const MAX_PANEL_ROWS: usize = 32;
const VECTOR_BYTES: usize = 16;

/// A batch of `rows` × `k` matrices, as a tensor holds them. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct StridedMatrix {
    pub(super) batches: usize,
    pub(super) rows: usize,
    pub(super) k: usize,
    pub(super) row_stride: usize,
    /// 1, or `rows` if the tensor holds the transpose.
    pub(super) k_stride: usize,
}

/// The packed form of a [`StridedMatrix`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct PanelLayout {
    pub(super) source: StridedMatrix,
    /// The type of the packed elements.
    pub(super) dtype: DType,
}

/// The GGUF block format of a type, if it has one.
pub(super) fn block_format(dtype: DType) -> Option<BlockFormat> {
    match dtype.storage() {
        Storage::Block(format) => Some(format),
        Storage::F32 | Storage::F16 | Storage::BF16 | Storage::I32 | Storage::Bool => None,
    }
}

impl PanelLayout {
    pub(super) fn rows_per_panel(&self) -> usize {
        self.source.rows.next_power_of_two().min(MAX_PANEL_ROWS)
    }

    pub(super) fn units_per_row(&self) -> usize {
        let k = self.source.k;
        match block_format(self.dtype) {
            Some(format) => k / format.block_len() * dequantise::words_per_block(format),
            None => k.next_multiple_of(K_UNROLL as usize) * self.dtype.size() / VECTOR_BYTES,
        }
    }

    pub(super) fn units_per_batch(&self) -> usize {
        self.source.rows.next_multiple_of(self.rows_per_panel()) * self.units_per_row()
    }

    /// The size of the whole packed operand.
    pub(super) fn words(&self) -> usize {
        let words_per_unit = if self.dtype.is_block() { 1 } else { 4 };
        self.source.batches * self.units_per_batch() * words_per_unit
    }

    /// The index of a row's first unit within its batch. The row's units are [`Self::rows_per_panel`] apart.
    fn first_unit(&self, row: usize) -> usize {
        let panel_rows = self.rows_per_panel();
        row / panel_rows * panel_rows * self.units_per_row() + row % panel_rows
    }

    /// Blocks run along K, so `source` holds each row's blocks one after another.
    fn pack_blocks(&self, format: BlockFormat, source: &[u8], packed: &mut [u8]) {
        let words = packed.as_chunks_mut::<4>().0;
        let panel_rows = self.rows_per_panel();
        let blocks_per_row = self.source.k / format.block_len();
        for (index, block) in source.chunks_exact(format.block_bytes()).enumerate() {
            let words_before = index % blocks_per_row * dequantise::words_per_block(format);
            let first_word = self.first_unit(index / blocks_per_row) + words_before * panel_rows;
            for (i, byte) in dequantise::pad_block(format, block).enumerate() {
                words[first_word + i / 4 * panel_rows][i % 4] = byte;
            }
        }
    }

    fn pack_floats(&self, source: &[u8], packed: &mut [u8]) {
        let StridedMatrix { batches, rows, k, row_stride, .. } = self.source;
        let vectors = packed.as_chunks_mut::<VECTOR_BYTES>().0;
        for batch in 0..batches {
            for row in 0..rows {
                let first_element = batch * rows * k + row * row_stride;
                let first_vector = batch * self.units_per_batch() + self.first_unit(row);
                self.pack_float_row(source, first_element, vectors, first_vector);
            }
        }
    }

    fn pack_float_row(
        &self,
        source: &[u8],
        first_element: usize,
        vectors: &mut [[u8; VECTOR_BYTES]],
        first_vector: usize,
    ) {
        let StridedMatrix { k, k_stride, .. } = self.source;
        let size = self.dtype.size();
        let elements_per_vector = VECTOR_BYTES / size;
        let panel_rows = self.rows_per_panel();
        for (i, first_k) in (0..k).step_by(elements_per_vector).enumerate() {
            let bytes = elements_per_vector.min(k - first_k) * size;
            let to = &mut vectors[first_vector + i * panel_rows][..bytes];
            let from = &source[(first_element + first_k * k_stride) * size..];
            if k_stride == 1 {
                to.copy_from_slice(&from[..bytes]);
            } else {
                for (to, from) in to.chunks_mut(size).zip(from.chunks(k_stride * size)) {
                    to.copy_from_slice(&from[..size]);
                }
            }
        }
    }
}

impl Layout for PanelLayout {
    fn key(&self) -> String {
        format!("{self:?}")
    }

    fn byte_len(&self, _: &TensorType) -> usize {
        4 * self.words()
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        match block_format(self.dtype) {
            Some(format) => self.pack_blocks(format, tensor.bytes(), packed),
            None => self.pack_floats(tensor.bytes(), packed),
        }
        Ok(())
    }
}
