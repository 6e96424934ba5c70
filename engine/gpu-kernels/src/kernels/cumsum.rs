//! The inclusive prefix sum of each row. It is only of integers, so the order of additions does not matter.
//!
//! A segment of up to 256 threads has one row, and each thread a contiguous run of it. The method is reduce-then-scan:
//! each thread sums its run, the segment scans those sums, and each thread walks its run again from its prefix.

use isobit_core::Result;

use super::long_rows;
use super::segment::{Segment, segment_size};
use crate::job::JobBuilder;
use crate::lang::{
    GlobalArray, SharedArray, U32, barrier, fold_range, param, thread_id, workgroup_id,
    workgroup_size,
};

const WORKGROUP_SIZE: u32 = 256;

pub(super) fn cumsum(job: &mut JobBuilder<'_>) -> Result<()> {
    if long_rows::suit(job) {
        return long_rows::cumsum(job);
    }
    let x = job.input(0);
    let out = job.output(0);
    let row_len = job.call.inputs()[0].row_len();
    let rows = x.len / row_len;
    let threads_per_row = segment_size(row_len, WORKGROUP_SIZE);
    let rows_per_workgroup = WORKGROUP_SIZE as usize / threads_per_row;
    job.dispatch("cumsum", rows.div_ceil(rows_per_workgroup), WORKGROUP_SIZE, || {
        let segment = Segment::new(threads_per_row);
        let max_run_len = param(row_len.div_ceil(threads_per_row));
        let row_len = param(row_len);
        let row = workgroup_id() * param(rows_per_workgroup) + segment.index;
        // A thread past the end of its row, or past the last row, has an empty run.
        let row_in_bounds = row.lt(param(rows));
        let first_column = row_in_bounds.select((segment.lane * max_run_len).min(row_len), row_len);
        let start = row * row_len + first_column;
        let run_len = (row_len - first_column).min(max_run_len);
        scan_run([x, out], segment, start, run_len, U32::ZERO);
    })
}

/// Scans a thread's run of `len` values from `start`. It follows the runs of the segment's earlier lanes, and the sum of
/// all that is `before` those.
pub(super) fn scan_run(
    [x, out]: [GlobalArray; 2],
    segment: Segment,
    start: U32,
    len: U32,
    before: U32,
) {
    let run_sum = fold_range(0, len, 1, U32::ZERO, |sum, i| sum + x.load(start + i));
    let prefix = before + inclusive_scan(segment, run_sum) - run_sum;
    fold_range(0, len, 1, prefix, |prefix, i| {
        let sum = prefix + x.load(start + i);
        out.store(start + i, sum);
        sum
    });
}

/// The Hillis–Steele scan of one value from each lane, through shared memory.
fn inclusive_scan(segment: Segment, value: U32) -> U32 {
    let sums = SharedArray::new(workgroup_size());
    fold_range(0, segment.log2_size, 1, value, |sum, level| {
        let distance = U32::from(1) << level;
        sums.store(thread_id(), sum);
        barrier();
        let earlier: U32 = sums.load(thread_id() - distance.min(thread_id()));
        barrier();
        sum + segment.lane.ge(distance).select_u32(earlier, 0)
    })
}
