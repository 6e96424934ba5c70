//! The packed layout of a matmul's operand, and the host code that packs a constant into it.
//!
//! An operand is taken K-major: its *rows* are the rows of A or the columns of B. Rows are packed in *panels* of 32, or
//! of the next power of two if there are fewer. A row is cut along K into 16-byte *vectors*, and a panel interleaves the
//! vectors of its rows, so that consecutive threads, which have consecutive rows, load consecutive memory:
//!
//! ```text
//! packed[batch][panel][vector along K][row in the panel]
//! ```
//!
//! | Element type | A row's vectors hold | Padding |
//! |---|---|---|
//! | f32, f16, bf16 | Its elements, in that type | Zeros pad K to a multiple of 8, which changes no dot product |
//! | GGUF blocks | Its [codes](super::blocks) | Zeros fill the last vector |
//!
//! The last panel is filled up with rows of zeros. The headers of blocks follow all the vectors, in panels that interleave
//! single words.

use isobit_core::{BlockFormat, DType, Layout, Result, Storage, Tensor, TensorType};

use super::blocks::{RUN_LEN, codes, scales};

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

impl StridedMatrix {
    /// One matrix whose rows are contiguous.
    pub(super) fn row_major(rows: usize, k: usize) -> Self {
        Self { batches: 1, rows, k, row_stride: k, k_stride: 1 }
    }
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

    pub(super) fn vectors_per_row(&self) -> usize {
        let k = self.source.k;
        match block_format(self.dtype) {
            Some(format) => {
                (k / RUN_LEN as usize * codes::words_per_run(format) as usize).div_ceil(4)
            }
            None => k.next_multiple_of(K_UNROLL as usize) * self.dtype.size() / VECTOR_BYTES,
        }
    }

    pub(super) fn header_words_per_row(&self) -> usize {
        let Some(format) = block_format(self.dtype) else { return 0 };
        (self.source.k / format.block_len() * scales::bytes_per_block(format)).div_ceil(4)
    }

    fn padded_rows(&self) -> usize {
        self.source.rows.next_multiple_of(self.rows_per_panel())
    }

    pub(super) fn vectors_per_batch(&self) -> usize {
        self.padded_rows() * self.vectors_per_row()
    }

    /// Where the headers start. Blocks have one batch.
    pub(super) fn first_header_word(&self) -> usize {
        4 * self.source.batches * self.vectors_per_batch()
    }

    /// The size of the whole packed operand, which is whole vectors.
    pub(super) fn words(&self) -> usize {
        let header_words = self.padded_rows() * self.header_words_per_row();
        self.first_header_word() + header_words.next_multiple_of(4)
    }

    /// Where a row starts, if each has `units` vectors or words. Those are [`Self::rows_per_panel`] apart.
    fn first_unit(&self, row: usize, units: usize) -> usize {
        let panel_rows = self.rows_per_panel();
        row / panel_rows * panel_rows * units + row % panel_rows
    }

    /// Blocks run along K, so `source` holds each row's blocks one after another.
    fn pack_blocks(&self, format: BlockFormat, source: &[u8], packed: &mut [u8]) {
        let (vectors, headers) = packed.split_at_mut(4 * self.first_header_word());
        let row_bytes = self.source.k / format.block_len() * format.block_bytes();
        let run_bytes = 4 * codes::words_per_run(format) as usize;
        let mut row_codes = vec![0; VECTOR_BYTES * self.vectors_per_row()];
        let mut row_header = vec![0; 4 * self.header_words_per_row()];
        for (row, blocks) in source.chunks(row_bytes.max(1)).enumerate() {
            let mut runs = row_codes.chunks_mut(run_bytes);
            let block_headers = row_header.chunks_mut(scales::bytes_per_block(format));
            for (block, header) in blocks.chunks(format.block_bytes()).zip(block_headers) {
                scales::pack_block(format, block, header);
                for (run, to) in (0..format.block_len() / RUN_LEN as usize).zip(&mut runs) {
                    let words = codes::pack_run(format, block, run).map(u32::to_le_bytes);
                    to.copy_from_slice(&words.as_flattened()[..run_bytes]);
                }
            }
            self.interleave::<VECTOR_BYTES>(row, &row_codes, vectors);
            self.interleave::<4>(row, &row_header, headers);
        }
    }

    /// Copies a row into its panel, in units of `BYTES`.
    fn interleave<const BYTES: usize>(&self, row: usize, bytes: &[u8], panels: &mut [u8]) {
        let units = bytes.as_chunks::<BYTES>().0;
        let places = &mut panels.as_chunks_mut().0[self.first_unit(row, units.len())..];
        for (place, &unit) in places.iter_mut().step_by(self.rows_per_panel()).zip(units) {
            *place = unit;
        }
    }

    fn pack_floats(&self, source: &[u8], packed: &mut [u8]) {
        let StridedMatrix { batches, rows, k, row_stride, .. } = self.source;
        let vectors = packed.as_chunks_mut::<VECTOR_BYTES>().0;
        for batch in 0..batches {
            for row in 0..rows {
                let first_element = batch * rows * k + row * row_stride;
                let first_vector =
                    batch * self.vectors_per_batch() + self.first_unit(row, self.vectors_per_row());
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
