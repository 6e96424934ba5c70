//! A matmul's operand on the device, and 16-byte vector loads along its rows.
//!
//! Kernels address every operand in the layout of `panels`. A plain row-major matrix is the case of one row in each
//! panel. The panel's size is a parameter, so the same shader reads both.

use isobit_core::{DType, Error, Result};

use super::dequantise::dequantise_vec4;
use super::panels::{K_UNROLL, PanelLayout, StridedMatrix, block_format};
use super::per_element::fill;
use crate::float::F32;
use crate::job::JobBuilder;
use crate::lang::{GlobalArray, U32, Var, Word, if_then, param, select_element};

/// A batch of K-major matrices in global memory. Sizes count the units of [`PanelLayout`].
#[derive(Clone, Copy)]
pub(super) struct DeviceMatrix {
    array: GlobalArray,
    rows_per_panel: usize,
    units_per_row: usize,
    units_per_batch: usize,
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

    /// Any input. It is read in place if its rows are contiguous and need no padding. Otherwise this adds a dispatch
    /// that packs the input into scratch memory, as f32.
    pub(super) fn from_input(
        job: &mut JobBuilder<'_>,
        input: usize,
        source: StridedMatrix,
    ) -> Result<Self> {
        let array = job.input(input);
        let units_per_row = checked_layout(source, array.dtype)?.units_per_row();
        if source.k_stride == 1 && source.k.is_multiple_of(K_UNROLL as usize) {
            let units_per_batch = source.rows * units_per_row;
            return Ok(Self { array, rows_per_panel: 1, units_per_row, units_per_batch });
        }
        let layout = PanelLayout { source, dtype: DType::F32 };
        let scratch = job.scratch(DType::F32, layout.words())?;
        fill(job, "pack", scratch, |index| packed_element(array, layout, index))?;
        // With K = 0 there is no scratch memory to bind. Nothing is loaded, so the input can stand in for it.
        Ok(Self::packed(if scratch.len == 0 { array } else { scratch }, layout))
    }

    fn packed(array: GlobalArray, layout: PanelLayout) -> Self {
        Self {
            array,
            rows_per_panel: layout.rows_per_panel(),
            units_per_row: layout.units_per_row(),
            units_per_batch: layout.units_per_batch(),
        }
    }

    /// The elements that [`MatrixRow::load_vector`] gives at once.
    pub(super) fn elements_per_vector(self) -> u32 {
        elements_per_vector(self.array)
    }

    /// Whether the next unit in memory belongs to the next row, and not to the same row.
    pub(super) fn has_interleaved_rows(self) -> bool {
        self.rows_per_panel > 1
    }

    pub(super) fn row(self, batch: U32, row: U32) -> MatrixRow {
        let log2_panel_rows = param(self.rows_per_panel.ilog2() as usize);
        let (panel, row_in_panel) = row.div_rem_pow2(log2_panel_rows);
        let batch_start = batch * param(self.units_per_batch);
        let panel_start = panel * param(self.rows_per_panel * self.units_per_row);
        let first_unit = batch_start + panel_start + row_in_panel;
        MatrixRow { array: self.array, first_unit, log2_panel_rows }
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

/// The element of `array` that belongs at `index` of its f32 `layout`, or zero for padding.
fn packed_element(array: GlobalArray, layout: PanelLayout, index: U32) -> F32 {
    let source = layout.source;
    let (vector, k_in_vector) = index.div_rem(4);
    let (batch, vector_in_batch) = vector.div_rem(param(layout.units_per_batch()));
    let log2_panel_rows = param(layout.rows_per_panel().ilog2() as usize);
    let (panel_and_vector, row_in_panel) = vector_in_batch.div_rem_pow2(log2_panel_rows);
    let (panel, vector_in_row) = panel_and_vector.div_rem(param(layout.units_per_row()));
    let row = (panel << log2_panel_rows) + row_in_panel;
    let k = vector_in_row * 4 + k_in_vector;

    let value = Var::new(F32::ZERO);
    if_then(row.lt(param(source.rows)) & k.lt(param(source.k)), || {
        let row_start = batch * param(source.rows * source.k) + row * param(source.row_stride);
        value.set(array.load_f32(row_start + k * param(source.k_stride)));
    });
    value.get()
}

fn elements_per_vector(array: GlobalArray) -> u32 {
    if array.dtype.is_block() { 4 } else { 4 * array.elements_per_word() }
}

/// One row of a [`DeviceMatrix`].
#[derive(Clone, Copy)]
pub(super) struct MatrixRow {
    array: GlobalArray,
    first_unit: U32,
    log2_panel_rows: U32,
}

impl MatrixRow {
    /// Where the row's unit number `unit` is in the array.
    fn unit_index(self, unit: U32) -> U32 {
        self.first_unit + (unit << self.log2_panel_rows)
    }

    /// Loads the row's vector number `vector`. Floats stay in their stored type, and blocks are dequantised to f32.
    pub(super) fn load_vector(self, vector: U32) -> [U32; 4] {
        match block_format(self.array.dtype) {
            Some(format) => {
                let load_word = |word| self.array.load(self.unit_index(word));
                dequantise_vec4(format, vector, &load_word).map(F32::bits)
            }
            None => self.array.load_vec4(self.unit_index(vector)),
        }
    }

    /// The elements of a vector from [`Self::load_vector`], as f32.
    pub(super) fn widen(self, vector: [U32; 4]) -> Vec<F32> {
        vector.into_iter().flat_map(|word| F32::widen_all(self.array.dtype, word)).collect()
    }

    /// Loads the [`K_UNROLL`] elements of one iteration of a loop along K, as f32.
    pub(super) fn load_unrolled(self, iteration: U32) -> Vec<F32> {
        let vectors = K_UNROLL / elements_per_vector(self.array);
        (0..vectors).flat_map(|i| self.widen(self.load_vector(iteration * vectors + i))).collect()
    }

    /// Loads the single element at `k`, as f32.
    pub(super) fn load_element(self, k: U32) -> F32 {
        if self.array.dtype.is_block() {
            let (vector, k_in_vector) = k.div_rem(4);
            return F32::from_bits(select_element(self.load_vector(vector), k_in_vector));
        }
        let per_word = self.array.elements_per_word();
        let (word, k_in_word) = k.div_rem(per_word);
        let (vector, word_in_vector) = word.div_rem(4);
        let word = self.array.load(self.unit_index(vector) * 4 + word_in_vector);
        F32::widen(self.array.dtype, word >> (k_in_word * (32 / per_word)))
    }
}
