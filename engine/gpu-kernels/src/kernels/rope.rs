//! Rotary position embedding, in the rotate-half form, with one thread for each element.

use isobit_core::Result;
use isobit_ops::shape::IndexMap;

use super::per_element::{fill, strided_offset};
use crate::float::exact_region;
use crate::job::JobBuilder;
use crate::lang::param;

/// For the halves `a` and `b` of each row, gives `a * cos - b * sin` and then `b * cos + a * sin`.
pub(super) fn rope(job: &mut JobBuilder<'_>) -> Result<()> {
    let [x, cos, sin] = [0, 1, 2].map(|index| job.input(index));
    let types = job.call.inputs();
    let leading_axes = |input: usize| &types[input].shape()[..types[input].rank() - 1];
    // From a row of `x` to its row of the tables, which broadcast, as over heads.
    let table_rows = IndexMap::broadcast(leading_axes(1), leading_axes(0));
    let half_dim = types[1].row_len();
    fill(job, "rope", job.output(0), |i| {
        let half_dim = param(half_dim);
        let (half_row, frequency) = i.div_rem(half_dim);
        let is_first_half = (half_row & 1).eq(0);
        let table_index = strided_offset(&table_rows, half_row >> 1) * half_dim + frequency;
        let own = x.load_f32(i);
        let partner = x.load_f32(is_first_half.select(i + half_dim, i - half_dim));
        let cos = cos.load_f32(table_index);
        let sin = sin.load_f32(table_index);
        exact_region(|| own * cos + is_first_half.select(-partner, partner) * sin)
    })
}
