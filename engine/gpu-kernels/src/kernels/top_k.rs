//! `top_k`, as a bottom-up 8-way merge sort of each row's indices, with one dispatch for each level.
//!
//! A merge has one thread for each element. The thread finds its element's place in the merged run by counting, with a
//! binary search of each of the 8 sorted runs, the elements that precede it. Rule 7 (order) breaks ties by index, so no
//! two elements get the same place. Only the first `k` of a merged run are kept.

use isobit_core::{DType, Result};

use super::per_element::for_each_index;
use crate::job::JobBuilder;
use crate::lang::{GlobalArray, U32, Var, fold_range, for_range, if_then, param};

/// The sorted runs that one merge joins.
const FAN_IN: u32 = 8;

pub(super) fn top_k(job: &mut JobBuilder<'_>) -> Result<()> {
    let x = job.input(0);
    let values = job.output(0);
    let indices = job.output(1);
    let row_len = job.call.inputs()[0].row_len();
    let k = job.call.outputs()[0].row_len();

    // Two arrays of indices, each of the input's shape, take turns as the source and the destination of a merge.
    let mut sorted = job.scratch(DType::I32, x.len)?;
    let mut spare = job.scratch(DType::I32, x.len)?;
    for_each_index(job, "top_k_start", x.len, |i| {
        let (_, column) = i.div_rem_size(row_len);
        sorted.store(i, column);
    })?;

    let mut run_len = 1;
    while run_len < row_len {
        MergeLevel { x, from: sorted, to: spare, row_len, run_len, k }.dispatch(job)?;
        std::mem::swap(&mut sorted, &mut spare);
        run_len *= FAN_IN as usize;
    }

    for_each_index(job, "top_k_finish", values.len, |i| {
        let (row, position) = i.div_rem_size(k);
        let row_start = row * param(row_len);
        let index = sorted.load(row_start + position);
        values.store(i, x.load(row_start + index));
        indices.store(i, index);
    })
}

/// One level of the sort. In `from`, a sorted run starts every `run_len` indices, and at most its first `k` are valid.
struct MergeLevel {
    x: GlobalArray,
    from: GlobalArray,
    to: GlobalArray,
    row_len: usize,
    run_len: usize,
    k: usize,
}

impl MergeLevel {
    fn dispatch(&self, job: &mut JobBuilder<'_>) -> Result<()> {
        let rows = self.x.len / self.row_len;
        let kept_per_run = self.run_len.min(self.k);
        let runs_per_row = self.row_len.div_ceil(self.run_len);
        let search_steps = kept_per_run.ilog2() as usize + 1;
        for_each_index(job, "top_k_merge", rows * runs_per_row * kept_per_run, |i| {
            let row_len = param(self.row_len);
            let run_len = param(self.run_len);
            let k = param(self.k);
            let search_steps = param(search_steps);
            let (row_and_run, own_position) = i.div_rem_size(kept_per_run);
            let (row, own_run) = row_and_run.div_rem_size(runs_per_row);
            let kept_per_run = param(kept_per_run);
            let runs_per_row = param(runs_per_row);

            // The last run of a row may be short, and the runs after it are empty.
            let valid_len = |run: U32| {
                run.lt(runs_per_row).select_u32((row_len - run * run_len).min(kept_per_run), 0)
            };
            let load_index_and_key = |run: U32, position: U32| {
                let index = self.from.load(row * row_len + run * run_len + position);
                (index, self.x.load_f32(row * row_len + index).sort_key())
            };

            if_then(own_position.lt(valid_len(own_run)), || {
                let (own_index, own_key) = load_index_and_key(own_run, own_position);
                // A binary search that decides the bits of the count from the highest down.
                let count_preceding = |run: U32| {
                    let count = Var::new(U32::ZERO);
                    for_range(0, search_steps, 1, |step| {
                        let trial = count.get() + (U32::from(1) << (search_steps - 1 - step));
                        if_then(valid_len(run).ge(trial), || {
                            let (index, key) = load_index_and_key(run, trial - 1);
                            let precedes =
                                key.gt(own_key) | (key.eq(own_key) & index.lt(own_index));
                            count.set(precedes.select(trial, count.get()));
                        });
                    });
                    count.get()
                };
                let first_run = own_run & !(FAN_IN - 1);
                let merged_position = fold_range(0, FAN_IN, 1, U32::ZERO, |position, run| {
                    position + count_preceding(first_run + run)
                });
                if_then(merged_position.lt(k), || {
                    self.to.store(row * row_len + first_run * run_len + merged_position, own_index);
                });
            });
        })
    }
}
