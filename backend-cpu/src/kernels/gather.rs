//! Gathering rows of a table, as an embedding lookup does.
//!
//! A constant table is read in the layout that matmul prepacks its weights into, so an embedding that is tied to the
//! output head is stored once. A row of the table is a column of that matmul's B.

use isobit_core::{Call, DType, Error, Lowering, Result, Site, Storage, register_kernel};

use super::partition::parallel_for;
use super::{CpuKernel, block_format, unsupported_dtype};
use crate::Work;
use crate::driver::CpuDriver;
use crate::gemm::{
    Bf16, F16, F32, FloatPanels, NR, PanelBuffer, QuantisedPanel, QuantisedPanels, StoredFloat,
    panel_width, with_stored_float,
};
use crate::simd::{LANES, with_simd};
use crate::work::Word;

/// The row that an index names in a table of `rows` rows. A negative index counts from the end. The runtime has
/// already checked or clamped the index.
#[inline(always)]
pub(super) fn resolve_index(index: i32, rows: usize) -> usize {
    let row = if index < 0 { index + rows as i32 } else { index };
    row as usize
}

/// For each index, calls `copy_row` with the table, the row that the index names, and that row's place in the output.
fn gather_rows<A: Word, R: Word>(
    call: &Call,
    copy_row: impl Fn(&[A], usize, &mut [R]) + Send + Sync + 'static,
) -> Work {
    let table_rows = call.inputs()[0].shape()[0];
    let indices = call.inputs()[1].len();
    let row_len = call.outputs()[0].len() / indices;
    parallel_for(indices, row_len, row_len, move |task, range, out| {
        for (&index, out) in task.input::<i32>(1)[range].iter().zip(out.chunks_exact_mut(row_len)) {
            copy_row(task.input(0), resolve_index(index, table_rows), out);
        }
    })
}

fn gather_row_major(call: &Call) -> Result<Work> {
    fn gather_as<A: Word, R: Word>(
        call: &Call,
        widen: impl Fn(A) -> R + Send + Sync + 'static,
    ) -> Work {
        gather_rows(call, move |table, row, out: &mut [R]| {
            let src = &table[row * out.len()..][..out.len()];
            for (out, &element) in out.iter_mut().zip(src) {
                *out = widen(element);
            }
        })
    }
    let dtype = call.inputs()[0].dtype();
    match dtype.storage() {
        Storage::F32 => Ok(gather_as(call, F32::widen)),
        Storage::F16 => Ok(gather_as(call, F16::widen)),
        Storage::BF16 => Ok(gather_as(call, Bf16::widen)),
        Storage::I32 => Ok(gather_as(call, |word: u32| word)),
        Storage::Bool => Ok(gather_as(call, |byte: u8| byte)),
        Storage::Block(_) => Err(unsupported_dtype(dtype)),
    }
}

fn lower_prepacked(site: &Site<'_>) -> Result<Lowering> {
    let table = &site.call().inputs()[0];
    if !site.is_constant(0) || table.rank() != 2 || table.dtype().widened() != DType::F32 {
        return Err(Error::unsupported("the table is not a constant matrix of floats"));
    }
    let n = table.shape()[0];
    let work = with_stored_float!(table.dtype(), |F| {
        gather_rows(site.call(), move |panels, column, out: &mut [f32]| {
            let first_column = column / NR * NR;
            let start = first_column * out.len() + F::packed_position(column % NR);
            let src = panels[start..].iter().step_by(panel_width(n, first_column));
            for (out, &bits) in out.iter_mut().zip(src) {
                *out = F::widen(bits);
            }
        })
    })?;
    Ok(work.lower(site)?.with_layout(0, FloatPanels { transposed: true }))
}

/// Dequantises the whole panel that holds a column, some rows at a time, and keeps that column.
fn lower_quantised(site: &Site<'_>) -> Result<Lowering> {
    const ROWS: usize = 128;
    let format = block_format(site.call().inputs()[0].dtype())?;
    let work = with_simd!(site.driver::<CpuDriver>()?.isa, |simd| {
        gather_rows(site.call(), move |panels, column, out: &mut [f32]| {
            let panel = QuantisedPanel::containing(panels, format, out.len(), column);
            let mut floats = [0.0; ROWS * NR];
            for (first_row, out) in (0..).step_by(ROWS).zip(out.chunks_mut(ROWS)) {
                let buffer = PanelBuffer::new(simd, &mut floats, out.len());
                let mut buffer = panel.pack(simd, first_row, buffer);
                for (row, out) in out.iter_mut().enumerate() {
                    *out = buffer.vector_mut(row, column % NR / LANES)[column % LANES];
                }
            }
        })
    });
    Ok(work.lower(site)?.with_layout(0, QuantisedPanels(format)))
}

register_kernel! {
    kernel!("gather", |_simd, call| gather_row_major(call)?),
    CpuKernel::prepacked("gather-packed", "gather", lower_prepacked),
    CpuKernel::quantised("gather-blocks", "gather", lower_quantised),
}
