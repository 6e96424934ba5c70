//! Rotary position embedding, in the rotate-half form, with one thread for each element.

use isobit_core::Result;
use isobit_ops::shape::IndexMap;

use super::per_element::{fill, strided_offset};
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::lang::{GlobalArray, U32, param};

pub(super) fn rope(job: &mut JobBuilder<'_>) -> Result<()> {
    let x = job.input(0);
    let tables = [job.input(1), job.input(2)];
    let types = job.call.inputs();
    let leading_axes = |input: usize| &types[input].shape()[..types[input].rank() - 1];
    // From a row of `x` to its row of the tables, which broadcast, as over heads.
    let table_rows = IndexMap::broadcast(leading_axes(1), leading_axes(0));
    let half_dim = types[1].row_len();
    fill(job, "rope", job.output(0), |i| {
        rotated(x, i, half_dim, tables, |row| strided_offset(&table_rows, row))
    })
}

/// Element `i` of the result. For the halves `a` and `b` of a row of `x`, that is `a * cos - b * sin` and then
/// `b * cos + a * sin`. `table_row` takes a row of `x` to its row of the tables.
pub(super) fn rotated(
    x: GlobalArray,
    i: U32,
    half_dim: usize,
    tables: [GlobalArray; 2],
    table_row: impl FnOnce(U32) -> U32,
) -> F32 {
    let (half_row, frequency) = i.div_rem_size(half_dim);
    let half_dim = param(half_dim);
    let is_first_half = (half_row & 1).eq(0);
    let table_index = table_row(half_row >> 1) * half_dim + frequency;
    let own = x.load_f32(i);
    let partner = x.load_f32(is_first_half.select(i + half_dim, i - half_dim));
    let [cos, sin] = tables.map(|table| table.load_f32(table_index));
    exact_region(|| own * cos + is_first_half.select(-partner, partner) * sin)
}
