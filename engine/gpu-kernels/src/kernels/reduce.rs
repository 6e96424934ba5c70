//! Reductions along the last axis.
//!
//! A dispatch reduces each block of 1024 values with one warp, or with part of one if rows are short. A longer row
//! leaves one partial result for each block in scratch memory, and further dispatches reduce those in the same way.
//! That is the order of rule 4 (sum), and the other reductions, whose order does not matter, share it.

use isobit_core::{DType, Result};

use super::segment::{SUM_BLOCK_LEN, Segment, WARP_SIZE, segment_size};
use super::sort_key::{from_sort_key, reverse_order, to_sort_key};
use crate::float::F32;
use crate::job::JobBuilder;
use crate::lang::{
    GlobalArray, U32, Var, Word, fold_range, for_range, if_then, param, workgroup_id,
};

const WORKGROUP_SIZE: u32 = 128;

/// The block of a row that one warp reduces.
struct RowBlock {
    warp: Segment,
    /// The op's input in the first dispatch, and the partial results of the previous dispatch after that.
    source: GlobalArray,
    is_first_dispatch: bool,
    row: U32,
    /// The index of the block's first value within its row.
    first_column: U32,
    /// The index of the block's first value within `source`.
    start: U32,
    /// The values in the block: 0 in a spare warp of the last workgroup.
    len: U32,
}

impl RowBlock {
    fn load(&self, i: U32) -> U32 {
        self.source.load(self.start + i)
    }

    /// Reduces `map(value)` over the block, for an associative and commutative `combine` whose identity is 0.
    fn reduce_integers(&self, map: impl Fn(U32) -> U32, combine: fn(U32, U32) -> U32) -> U32 {
        let lane_result =
            fold_range(self.warp.lane, self.len, WARP_SIZE, U32::ZERO, |result, i| {
                combine(result, map(self.load(i)))
            });
        self.warp.all_reduce(lane_result, combine)
    }
}

/// Adds dispatches that apply `reduce_block` to the input's blocks, and then to its results, until each row has one.
fn reduce_rows(job: &mut JobBuilder<'_>, reduce_block: impl Fn(&RowBlock) -> U32) -> Result<()> {
    let out = job.output(0);
    let mut source = job.input(0);
    let mut row_len = job.call.inputs()[0].row_len();
    let mut is_first_dispatch = true;
    loop {
        let blocks_per_row = row_len.div_ceil(SUM_BLOCK_LEN as usize).max(1);
        let is_last_dispatch = blocks_per_row == 1;
        let results =
            if is_last_dispatch { out } else { job.scratch(out.dtype, out.len * blocks_per_row)? };
        let lanes = segment_size(row_len, WARP_SIZE);
        let blocks_per_workgroup = WORKGROUP_SIZE as usize / lanes;
        let workgroups = results.len.div_ceil(blocks_per_workgroup);

        job.dispatch(job.call.op().name(), workgroups, WORKGROUP_SIZE, || {
            let warp = Segment::new(lanes);
            let row_len = param(row_len);
            let index = workgroup_id() * param(blocks_per_workgroup) + warp.index;
            let in_bounds = index.lt(param(results.len));
            let (row, block_in_row) = index.div_rem_size(blocks_per_row);
            let first_column = block_in_row * SUM_BLOCK_LEN;
            let len = in_bounds.select_u32(row_len - first_column, 0).min(SUM_BLOCK_LEN);
            let start = row * row_len + first_column;
            let block = RowBlock { warp, source, is_first_dispatch, row, first_column, start, len };
            let result = reduce_block(&block);
            if_then(in_bounds & warp.lane.eq(0), || results.store(index, result));
        })?;

        if is_last_dispatch {
            return Ok(());
        }
        source = results;
        row_len = blocks_per_row;
        is_first_dispatch = false;
    }
}

pub(super) fn sum(job: &mut JobBuilder<'_>) -> Result<()> {
    let is_float = job.input(0).dtype == DType::F32;
    reduce_rows(job, |block| {
        if is_float {
            block.warp.block_sum(block.len, |i| F32::from_bits(block.load(i))).bits()
        } else {
            block.reduce_integers(|x| x, |a, b| a + b)
        }
    })
}

/// `max` is the maximum of sort keys, and `min` is the same with the order reversed before and after.
pub(super) fn max_or_min(job: &mut JobBuilder<'_>) -> Result<()> {
    let dtype = job.input(0).dtype;
    let is_min = job.call.op().name() == "min";
    let reverse_if_min = |bits| if is_min { reverse_order(dtype, bits) } else { bits };
    reduce_rows(job, |block| {
        let key = block.reduce_integers(|bits| to_sort_key(dtype, reverse_if_min(bits)), U32::max);
        reverse_if_min(from_sort_key(dtype, key))
    })
}

/// A partial result is only an index, and the next dispatch loads its value from the input again.
pub(super) fn argmax(job: &mut JobBuilder<'_>) -> Result<()> {
    const NO_INDEX: u32 = u32::MAX;
    let x = job.input(0);
    let row_len = job.call.inputs()[0].row_len();
    reduce_rows(job, |block| {
        let best_key = Var::new(U32::ZERO);
        let best_index = Var::new(U32::from(NO_INDEX));
        for_range(block.warp.lane, block.len, WARP_SIZE, |i| {
            let column = block.first_column + i;
            let index = if block.is_first_dispatch { column } else { block.load(i) };
            let key = to_sort_key(x.dtype, x.load(block.row * param(row_len) + index));
            let is_better = key.gt(best_key.get()) | best_index.get().eq(NO_INDEX);
            best_index.set(is_better.select(index, best_index.get()));
            best_key.set(best_key.get().max(key));
        });
        // Rule 7 (order) breaks ties toward the lower index.
        let lane_has_max = block.warp.all_reduce(best_key.get(), U32::max).eq(best_key.get());
        block.warp.all_reduce(lane_has_max.select_u32(best_index.get(), NO_INDEX), U32::min)
    })
}
