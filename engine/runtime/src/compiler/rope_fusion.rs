//! RoPE of q, RoPE of k, and the `paged_write`s of k and v become one launch of `paged_rope_write`.
//!
//! The pass does nothing on a device that has no kernel for that op.

use std::collections::HashMap;

use isobit_core::{Attrs, DType, Graph, Result, TensorType, Value};

use super::kernel_selection::KernelSelector;
use super::schedule::{PlannedLaunch, Schedule, TypedValue};

const FUSED_OP: &str = "paged_rope_write";
const RUN: [&str; 4] = ["rope", "rope", "paged_write", "paged_write"];

pub(super) fn fuse(selector: &KernelSelector<'_>, schedule: &mut Schedule) -> Result<()> {
    if selector.highest_priority(FUSED_OP).is_none() {
        return Ok(());
    }
    let uses = schedule.count_uses();
    schedule.fuse_runs(|graph, launches| match launches.first_chunk() {
        Some(run) if run.each_ref().map(PlannedLaunch::op_name) == RUN && can_fuse(run, &uses) => {
            Ok(fused_launch(selector, graph, run)?.map(|fused| (fused, RUN.len())))
        }
        _ => Ok(None),
    })
}

fn can_fuse(run: &[PlannedLaunch; 4], uses: &HashMap<Value, usize>) -> bool {
    let [rope_q, rope_k, write_k, write_v] = run;
    let [keys, values] = [write_k, write_v].map(|write| &write.call.inputs()[0]);
    let rows = write_k.call.inputs()[2].len();

    let rotated_k = rope_k.outputs[0];
    let is_result = |input: &&Value| run.iter().any(|launch| launch.outputs[0] == **input);
    let results_read = run.iter().flat_map(|launch| &launch.inputs).filter(is_result).count();
    let passes_only_k =
        write_k.inputs[1] == rotated_k && uses[&rotated_k] == 1 && results_read == 1;

    // Each row of the step has its own row of the tables, which all its heads share.
    let has_table_by_row = |rope: &PlannedLaunch| {
        let [x, cos] = [0, 1].map(|input| &rope.call.inputs()[input]);
        let is_by_row = cos.rank() == x.rank() && [x, cos].iter().all(|ty| ty.shape()[0] == rows);
        x.row_len() == keys.row_len()
            && cos.len() == rows * cos.row_len()
            && (rows == 1 || is_by_row)
    };
    passes_only_k
        && rope_q.inputs[1..] == rope_k.inputs[1..]
        && has_table_by_row(rope_q)
        && has_table_by_row(rope_k)
        && write_k.inputs[2] == write_v.inputs[2]
        && keys.shape()[1..3] == values.shape()[1..3]
        && values.dtype() == DType::F32
}

fn fused_launch(
    selector: &KernelSelector<'_>,
    graph: &Graph,
    run: &[PlannedLaunch; 4],
) -> Result<Option<PlannedLaunch>> {
    let [rope_q, rope_k, write_k, write_v] = run;
    let [keys, k, slots] = [0, 1, 2].map(|input| &write_k.call.inputs()[input]);
    let rows = slots.len();
    let size = k.row_len();
    let q =
        TensorType::new(DType::F32, [rows, rope_q.call.inputs()[0].len() / (rows * size), size])?;
    let table = TensorType::new(DType::F32, [rows, size / 2])?;
    let inputs = [
        (write_k.inputs[0], keys),
        (write_v.inputs[0], &write_v.call.inputs()[0]),
        (rope_q.inputs[0], &q),
        (rope_k.inputs[0], k),
        (write_v.inputs[1], &write_v.call.inputs()[1]),
        (rope_q.inputs[1], &table),
        (rope_q.inputs[2], &table),
        (write_k.inputs[2], slots),
    ];
    let inputs = inputs.map(|(value, ty)| TypedValue { value, ty });
    let (ropes, writes) = run.split_at(2);
    let fused = selector.replacement_of_run(graph, ropes, FUSED_OP, &inputs, &Attrs::new())?;
    let fused =
        fused.filter(|fused| writes.iter().all(|write| selector.yields_to(write, fused.kernel)));
    let outputs = [write_k, write_v, rope_q].map(|launch| launch.outputs[0]).into();
    Ok(fused.map(|fused| PlannedLaunch { outputs, ..fused }))
}

#[cfg(test)]
mod tests;
