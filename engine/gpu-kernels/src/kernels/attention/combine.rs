//! The last dispatch of attention: a workgroup adds up one query's chunks, and divides by the sum of its weights.

use isobit_core::Result;

use super::Pass;
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::kernels::dot::CHUNK_LEN;
use crate::kernels::segment::Segment;
use crate::lang::{fold_range, for_range, param, thread_id, workgroup_id};

const WORKGROUP_SIZE: u32 = 128;

pub(super) fn dispatch(job: &mut JobBuilder<'_>, pass: &Pass) -> Result<()> {
    let Pass { shape, scratch, .. } = pass;
    let out = job.output(0);
    let name = format!("{}_combine", job.call.op().name());
    job.dispatch(&name, pass.rows.len() * shape.heads, WORKGROUP_SIZE, || {
        let index = workgroup_id();
        let (row_in_pass, head) = index.div_rem_size(shape.heads);
        let row = row_in_pass + param(pass.rows.start);
        let (batch, position) = row.div_rem_size(shape.queries);
        let out_row = (batch * param(shape.heads) + head) * param(shape.queries) + position;

        let keys = param(shape.keys);
        let visible = pass.visible.load(row).min(keys);
        let weight = |key| scratch.scores.load_f32(index * keys + key);
        let denominator = Segment::whole_workgroup().sum(visible, weight);

        let value_size = param(shape.value_size);
        let stride = param(shape.value_size.next_multiple_of(4));
        let first_chunk = index * param(pass.chunks);
        for_range(thread_id(), value_size, WORKGROUP_SIZE, |column| {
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
