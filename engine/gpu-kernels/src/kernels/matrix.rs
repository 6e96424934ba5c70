//! A matmul's operand on the device, and loads along its rows.
//!
//! Kernels address every operand in the layout of `panels`. A plain row-major matrix is the case of one row in each
//! panel. The panel's size is a parameter, so the same shader reads both.

use isobit_core::{BlockFormat, DType, Error, Result};

use super::blocks::scales::{GroupScale, HeaderSpan};
use super::blocks::{codes, dequantise};
use super::panels::{K_UNROLL, PanelLayout, StridedMatrix, block_format};
use super::per_element::fill;
use crate::float::F32;
use crate::job::JobBuilder;
use crate::lang::{GlobalArray, U32, Var, if_then, load_or_zeros, param, select_element};

/// The pieces in one [fetch](MatrixRow::fetch).
pub(super) const FETCH_PIECES: u32 = 4;

/// A batch of K-major matrices in global memory.
#[derive(Clone, Copy)]
pub(super) struct DeviceMatrix {
    pub(super) array: GlobalArray,
    rows_per_panel: usize,
    pub(super) vectors_per_row: usize,
    vectors_per_batch: usize,
    header_words_per_row: usize,
    first_header_word: usize,
}

impl DeviceMatrix {
    /// A constant input, which the runtime packs once, in its stored type.
    pub(super) fn prepacked(
        job: &mut JobBuilder<'_>,
        input: usize,
        source: StridedMatrix,
    ) -> Result<Self> {
        let array = job.input(input);
        let layout = checked_layout(source, array.dtype)?;
        job.pack_constant(input, layout);
        Ok(Self::packed(array, layout))
    }

    /// An input of floats. It is read in place if its rows are contiguous and need no padding. Otherwise this adds a
    /// dispatch that packs the input into scratch memory, as f32.
    pub(super) fn from_input(
        job: &mut JobBuilder<'_>,
        input: usize,
        source: StridedMatrix,
    ) -> Result<Self> {
        let layout = checked_layout(source, DType::F32)?;
        Self::in_panels_of(layout.rows_per_panel(), job, input, source)
    }

    /// [`Self::from_input`], with each row's vectors consecutive.
    pub(super) fn row_major(
        job: &mut JobBuilder<'_>,
        input: usize,
        source: StridedMatrix,
    ) -> Result<Self> {
        Self::in_panels_of(1, job, input, source)
    }

    fn in_panels_of(
        rows_per_panel: usize,
        job: &mut JobBuilder<'_>,
        input: usize,
        source: StridedMatrix,
    ) -> Result<Self> {
        let array = job.input(input);
        if array.dtype.is_block() {
            return Err(Error::unsupported("blocks must be a constant"));
        }
        let with_panels = |array, layout, rows_per_panel| {
            let packed = Self::packed(array, layout);
            let rows = source.rows.next_multiple_of(rows_per_panel);
            Self { rows_per_panel, vectors_per_batch: rows * packed.vectors_per_row, ..packed }
        };
        // With K = 0 nothing is loaded, and there would be no scratch memory to bind.
        if (source.k_stride == 1 || source.k == 0) && source.k.is_multiple_of(K_UNROLL as usize) {
            return Ok(with_panels(array, checked_layout(source, array.dtype)?, 1));
        }
        let mut matrix = with_panels(array, checked_layout(source, DType::F32)?, rows_per_panel);
        matrix.array = job.scratch(DType::F32, 4 * source.batches * matrix.vectors_per_batch)?;
        fill(job, "pack", matrix.array, |index| matrix.packed_element(array, source, index))?;
        Ok(matrix)
    }

    fn packed(array: GlobalArray, layout: PanelLayout) -> Self {
        Self {
            array,
            rows_per_panel: layout.rows_per_panel(),
            vectors_per_row: layout.vectors_per_row(),
            vectors_per_batch: layout.vectors_per_batch(),
            header_words_per_row: layout.header_words_per_row(),
            first_header_word: layout.first_header_word(),
        }
    }

    /// The element of `array` that belongs at `index` of this f32 matrix, or zero for padding.
    fn packed_element(self, array: GlobalArray, source: StridedMatrix, index: U32) -> F32 {
        let (vector, k_in_vector) = index.div_rem(4);
        let (batch, vector_in_batch) = vector.div_rem_size(self.vectors_per_batch);
        let log2_panel_rows = param(self.rows_per_panel.ilog2() as usize);
        let (panel_and_vector, row_in_panel) = vector_in_batch.div_rem_pow2(log2_panel_rows);
        let (panel, vector_in_row) = panel_and_vector.div_rem_size(self.vectors_per_row);
        let row = (panel << log2_panel_rows) + row_in_panel;
        let k = vector_in_row * 4 + k_in_vector;

        let value = Var::new(F32::ZERO);
        if_then(row.lt(param(source.rows)) & k.lt(param(source.k)), || {
            let row_start = batch * param(source.rows * source.k) + row * param(source.row_stride);
            value.set(array.load_f32(row_start + k * param(source.k_stride)));
        });
        value.get()
    }

    /// The elements in a [slice](MatrixRow::load_slice).
    pub(super) fn slice_len(self) -> u32 {
        slice_len(self.array)
    }

    /// Whether the next vector in memory belongs to the next row, and not to the same row.
    pub(super) fn has_interleaved_rows(self) -> bool {
        self.rows_per_panel > 1
    }

    pub(super) fn row(self, batch: U32, row: U32) -> MatrixRow {
        let log2_panel_rows = param(self.rows_per_panel.ilog2() as usize);
        let (panel, row_in_panel) = row.div_rem_pow2(log2_panel_rows);
        let stream = |start: U32, len: usize| {
            let len = param(len);
            let first = start + ((panel * len) << log2_panel_rows) + row_in_panel;
            Stream { first, len, log2_panel_rows }
        };
        let vectors = stream(batch * param(self.vectors_per_batch), self.vectors_per_row);
        let header = block_format(self.array.dtype).map(|format| {
            (format, stream(param(self.first_header_word), self.header_words_per_row))
        });
        MatrixRow { array: self.array, vectors, header }
    }
}

/// The layout of an operand, if 32-bit indices can address all of its words.
fn checked_layout(source: StridedMatrix, dtype: DType) -> Result<PanelLayout> {
    let layout = PanelLayout { source, dtype };
    if u32::try_from(layout.words()).is_err() {
        return Err(Error::unsupported("an operand would take more than 16 GiB when packed"));
    }
    Ok(layout)
}

fn slice_len(array: GlobalArray) -> u32 {
    if array.dtype.is_block() { 4 } else { 4 * array.elements_per_word() }
}

/// The vectors of a row, or the words of its header.
#[derive(Clone, Copy)]
struct Stream {
    first: U32,
    len: U32,
    log2_panel_rows: U32,
}

impl Stream {
    /// Where the stream's unit number `unit` is in the array.
    fn index(self, unit: U32) -> U32 {
        self.first + (unit << self.log2_panel_rows)
    }
}

/// The scales of some consecutive runs of a row, in registers.
pub(super) struct Header {
    span: HeaderSpan,
    words: Vec<U32>,
}

impl Header {
    /// `half` is 1 for the second group of a run that has two.
    pub(super) fn group(&self, run: U32, half: U32) -> GroupScale {
        self.span.group(&self.words, run, half)
    }
}

/// One row of a [`DeviceMatrix`].
#[derive(Clone, Copy)]
pub(super) struct MatrixRow {
    array: GlobalArray,
    vectors: Stream,
    header: Option<(BlockFormat, Stream)>,
}

/// Loads of a few elements anywhere in the row.
impl MatrixRow {
    /// Loads word number `word` of the row's vectors.
    fn load_word(self, word: U32) -> U32 {
        let (vector, word_in_vector) = word.div_rem(4);
        self.array.load(self.vectors.index(vector) * 4 + word_in_vector)
    }

    /// The words that [`Self::load_slice`] gives.
    pub(super) fn slice_words(self) -> usize {
        let Some((format, _)) = self.header else { return 4 };
        codes::words_of_quad(format, U32::ZERO).len() + HeaderSpan::new(format, U32::ZERO, 1).words
    }

    /// Loads what slice number `slice` needs, as it is stored. A slice is one vector of floats, or one quad of blocks.
    pub(super) fn load_slice(self, slice: U32) -> Vec<U32> {
        let Some((format, header)) = self.header else {
            return self.array.load_vec4(self.vectors.index(slice)).into();
        };
        let (run, quad) = slice.div_rem(codes::QUADS_PER_RUN);
        let span = HeaderSpan::new(format, run, 1);
        let first_word = run * codes::words_per_run(format);
        let header_word = |word| self.array.load(header.index(span.first_word + word as u32));
        let code_words = codes::words_of_quad(format, quad).into_iter();
        let code_words = code_words.map(|word| self.load_word(first_word + word));
        (0..span.words).map(header_word).chain(code_words).collect()
    }

    /// The elements of a slice as f32, from the `words` of [`Self::load_slice`].
    pub(super) fn widen_slice(self, slice: U32, words: &[U32]) -> Vec<F32> {
        let Some((format, _)) = self.header else { return self.widen_floats(words) };
        let (run, quad) = slice.div_rem(codes::QUADS_PER_RUN);
        let span = HeaderSpan::new(format, run, 1);
        let (header, code_words) = words.split_at(span.words);
        let group = span.group(header, U32::ZERO, quad >> 2);
        dequantise(format, codes::unpack_quad(format, code_words, quad), group).into()
    }

    pub(super) fn widen_floats(self, words: &[U32]) -> Vec<F32> {
        words.iter().flat_map(|&word| F32::widen_all(self.array.dtype, word)).collect()
    }

    /// Loads the [`K_UNROLL`] elements of one iteration of a loop along K, as f32.
    pub(super) fn load_unrolled(self, iteration: U32) -> Vec<F32> {
        let slices = K_UNROLL / slice_len(self.array);
        let slices = (0..slices).map(|i| iteration * slices + i);
        slices.flat_map(|slice| self.widen_slice(slice, &self.load_slice(slice))).collect()
    }

    /// Loads the single element at `k`, as f32.
    pub(super) fn load_element(self, k: U32) -> F32 {
        if self.header.is_some() {
            let (slice, k_in_slice) = k.div_rem(4);
            return select_element(&self.widen_slice(slice, &self.load_slice(slice)), k_in_slice);
        }
        let per_word = self.array.elements_per_word();
        let (word, k_in_word) = k.div_rem(per_word);
        F32::widen(self.array.dtype, self.load_word(word) >> (k_in_word * (32 / per_word)))
    }

    /// Loads the codes of run number `run` of a row of blocks.
    pub(super) fn load_run(self, run: U32) -> Vec<U32> {
        let words = self.piece_words() as u32;
        (0..words).map(|word| self.load_word(run * words + word)).collect()
    }
}

/// Loads that go through the row in order, and read each byte once.
impl MatrixRow {
    pub(super) fn format(self) -> Option<BlockFormat> {
        self.header.map(|(format, _)| format)
    }

    /// The words of a *piece*, which is [`K_UNROLL`] floats or a run of blocks.
    pub(super) fn piece_words(self) -> usize {
        let words = match self.format() {
            Some(format) => codes::words_per_run(format),
            None => K_UNROLL / self.array.elements_per_word(),
        };
        words as usize
    }

    /// Loads [`FETCH_PIECES`] consecutive pieces, as whole vectors that are all in flight at once. Past the end of the
    /// row it gives zeros.
    pub(super) fn fetch(self, index: U32) -> Vec<U32> {
        let vectors = self.piece_words() as u32 * FETCH_PIECES / 4;
        let first = index * vectors;
        let load = |i| {
            let vector = first + i;
            let load = || self.array.load_vec4(self.vectors.index(vector)).into();
            load_or_zeros(vector.lt(self.vectors.len), 4, load)
        };
        (0..vectors).flat_map(load).collect()
    }

    /// Loads the scales of span number `index`, where each has `runs` runs. Past the end of the row they are zeros.
    pub(super) fn fetch_header(self, index: U32, runs: u32) -> Option<Header> {
        let (format, header) = self.header?;
        let span = HeaderSpan::new(format, index, runs);
        let load = |i| {
            let word = span.first_word + i as u32;
            load_or_zeros(word.lt(header.len), 1, || vec![self.array.load(header.index(word))])
        };
        Some(Header { span, words: (0..span.words).flat_map(load).collect() })
    }
}
