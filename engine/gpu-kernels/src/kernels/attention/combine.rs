//! The last dispatch of attention: a query's chunks are added up, and divided by the sum of its weights.
//!
//! A query has a workgroup, or at most a warp if its keys are one block of rule 4 (sum).

use isobit_core::Result;

use super::Pass;
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::kernels::dot::CHUNK_LEN;
use crate::kernels::segment::{SUM_BLOCK_LEN, Segment, WARP_SIZE, segment_size};
use crate::lang::{fold_range, for_range, param, workgroup_id};

const WORKGROUP_SIZE: u32 = 128;

pub(super) fn dispatch(job: &mut JobBuilder<'_>, pass: &Pass) -> Result<()> {
    let Pass { shape, scratch, .. } = pass;
    let out = job.output(0);
    let name = format!("{}_combine", job.call.op().name());
    let queries = pass.rows.len() * shape.heads;
    let is_one_block = shape.keys <= SUM_BLOCK_LEN as usize;
    let threads_per_query = if is_one_block {
        segment_size(shape.keys.max(shape.value_size), WARP_SIZE)
    } else {
        WORKGROUP_SIZE as usize
    };
    let queries_per_workgroup = WORKGROUP_SIZE as usize / threads_per_query;
    job.dispatch(&name, queries.div_ceil(queries_per_workgroup), WORKGROUP_SIZE, || {
        let segment = Segment::new(threads_per_query);
        // The sum of several blocks has barriers that depend on the query, so a compiler must see that it is uniform.
        let own = if is_one_block {
            workgroup_id() * param(queries_per_workgroup) + segment.index
        } else {
            workgroup_id()
        };
        // A spare segment must reach the barriers, so it repeats the last query and stores nothing.
        let index = own.min(param(queries - 1));
        let (row_in_pass, head) = index.div_rem_size(shape.heads);
        let row = row_in_pass + param(pass.rows.start);
        let (batch, position) = row.div_rem_size(shape.queries);
        let out_row = (batch * param(shape.heads) + head) * param(shape.queries) + position;

        let keys = param(shape.keys);
        let visible = pass.visible.load(row).min(keys);
        let weight = |key| scratch.scores.load_f32(index * keys + key);
        let denominator = if is_one_block {
            segment.block_sum(visible, weight)
        } else {
            segment.sum(visible, weight)
        };

        let value_size = param(shape.value_size);
        let stride = param(shape.value_size.next_multiple_of(4));
        let first_chunk = index * param(pass.chunks);
        let columns = own.eq(index).select_u32(value_size, 0);
        for_range(segment.lane, columns, segment.size, |column| {
            let total = exact_region(|| {
                fold_range(0, visible.div_ceil(CHUNK_LEN), 1, F32::ZERO, |total, chunk| {
                    total + scratch.chunk_sums.load_f32((first_chunk + chunk) * stride + column)
                })
            });
            // A query that sees no key gives +0.
            let result = visible.eq(0).select(F32::ZERO, total / denominator);
            out.store(out_row * value_size + column, result);
        });
    })
}
