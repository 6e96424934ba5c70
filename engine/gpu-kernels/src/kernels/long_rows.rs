//! Softmax and `cumsum` of a few long rows, such as logits, with a workgroup for each block of 1024 values.
//!
//! A dispatch leaves one result for each block in scratch memory, and each workgroup of the next reduces those for itself.
//! The blocks are those of rule 4 (sum).

use isobit_core::{DType, Result};
use isobit_ops::functions::{CutExp, Exp, Log};

use super::cumsum::scan_run;
use super::segment::{MAX_TWO_LEVEL_SUM, SUM_BLOCK_LEN, Segment, WARP_SIZE};
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::lang::{
    GlobalArray, SharedArray, U32, Word, barrier, fold_range, for_range, if_then, param, thread_id,
    workgroup_id,
};

const WORKGROUP_SIZE: u32 = 256;
/// One workgroup does a row of this length in about the time that further dispatches would take to start.
const MAX_SHORT_ROW: usize = 4096;
/// With this many rows, a workgroup for each keeps a device busy.
const SATURATING_ROWS: usize = 256;

/// Whether the node's input has few rows, and long ones.
pub(super) fn suit(job: &JobBuilder<'_>) -> bool {
    let x = &job.call.inputs()[0];
    let is_long = (MAX_SHORT_ROW + 1..=MAX_TWO_LEVEL_SUM).contains(&x.row_len());
    is_long && x.len() / x.row_len() < SATURATING_ROWS
}

/// `softmax`, or `log_softmax` if it `is_log`.
pub(super) fn softmax(job: &mut JobBuilder<'_>, is_log: bool) -> Result<()> {
    let x = job.input(0);
    let out = job.output(0);
    let maxima = job.scratch(DType::I32, blocks(job))?;
    let sums = job.scratch(DType::F32, blocks(job))?;
    let row_max = |block: &Block| {
        F32::from_sort_key(reduce(block.per_row, |i| maxima.load(block.first_of_row + i), U32::max))
    };
    let exponential =
        |shifted: F32| if is_log { shifted.apply::<CutExp>() } else { shifted.apply::<Exp>() };

    for_each_block(job, "maxima", |block| {
        store_once(maxima, reduce(block.len, |i| x.load_f32(block.start + i).sort_key(), U32::max));
    })?;
    for_each_block(job, "sums", |block| {
        let max = row_max(block);
        let terms = SharedArray::new(SUM_BLOCK_LEN);
        for_range(thread_id(), block.len, WORKGROUP_SIZE, |i| {
            terms.store(i, exact_region(|| exponential(x.load_f32(block.start + i) - max)));
        });
        barrier();
        store_once(sums, Segment::new(WARP_SIZE as usize).block_sum(block.len, |i| terms.load(i)));
    })?;
    for_each_block(job, "results", |block| {
        let max = row_max(block);
        let warp = Segment::new(WARP_SIZE as usize);
        let total = warp.block_sum(block.per_row, |i| sums.load_f32(block.first_of_row + i));
        let log_total = is_log.then(|| total.apply::<Log>());
        for_range(thread_id(), block.len, WORKGROUP_SIZE, |i| {
            let result = exact_region(|| {
                let shifted = x.load_f32(block.start + i) - max;
                log_total
                    .map_or_else(|| exponential(shifted) / total, |log_total| shifted - log_total)
            });
            out.store(block.start + i, result);
        });
    })
}

pub(super) fn cumsum(job: &mut JobBuilder<'_>) -> Result<()> {
    const RUN_LEN: u32 = SUM_BLOCK_LEN / WORKGROUP_SIZE;
    let x = job.input(0);
    let out = job.output(0);
    let sums = job.scratch(DType::I32, blocks(job))?;
    for_each_block(job, "sums", |block| {
        store_once(sums, reduce(block.len, |i| x.load(block.start + i), |a, b| a + b));
    })?;
    for_each_block(job, "results", |block| {
        let earlier_blocks = (workgroup_id() - block.first_of_row).min(block.per_row);
        let before = reduce(earlier_blocks, |i| sums.load(block.first_of_row + i), |a, b| a + b);
        let first = thread_id() * RUN_LEN;
        let len = block.len.saturating_sub(first).min(RUN_LEN);
        scan_run([x, out], Segment::whole_workgroup(), block.start + first, len, before);
    })
}

/// A workgroup's part of a row.
struct Block {
    /// The index of its first value.
    start: U32,
    len: U32,
    /// The blocks in a row, and the number of the first in this row.
    per_row: U32,
    first_of_row: U32,
}

fn blocks(job: &JobBuilder<'_>) -> usize {
    let x = &job.call.inputs()[0];
    x.len() / x.row_len() * x.row_len().div_ceil(SUM_BLOCK_LEN as usize)
}

fn for_each_block(job: &mut JobBuilder<'_>, stage: &str, body: impl FnOnce(&Block)) -> Result<()> {
    let row_len = job.call.inputs()[0].row_len();
    let per_row = row_len.div_ceil(SUM_BLOCK_LEN as usize);
    let name = format!("{}_{stage}", job.call.op().name());
    job.dispatch(&name, blocks(job), WORKGROUP_SIZE, || {
        let (row, block) = workgroup_id().div_rem_size(per_row);
        let row_len = param(row_len);
        let first_column = block * SUM_BLOCK_LEN;
        body(&Block {
            start: row * row_len + first_column,
            len: (row_len - first_column).min(SUM_BLOCK_LEN),
            per_row: param(per_row),
            first_of_row: workgroup_id() - block,
        });
    })
}

/// Reduces `value(0..count)` over the workgroup, for a `combine` whose order does not matter and whose identity is 0.
fn reduce(count: U32, value: impl FnOnce(U32) -> U32, combine: fn(U32, U32) -> U32) -> U32 {
    let own =
        fold_range(thread_id(), count, WORKGROUP_SIZE, U32::ZERO, |own, i| combine(own, value(i)));
    Segment::whole_workgroup().all_reduce(own, combine)
}

/// Stores the workgroup's result, which every thread has.
fn store_once(results: GlobalArray, value: impl Word) {
    if_then(thread_id().eq(0), || results.store(workgroup_id(), value));
}
