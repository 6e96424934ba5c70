//! Softmax and the norms, each fused into one dispatch. A few [long rows](long_rows) of softmax take three.
//!
//! A segment of up to 256 threads has one row, and short rows share a workgroup. A kernel makes the operations of its
//! decomposition in rule 8 (composite ops), in their order. Each pass over the row loads it from global memory again
//! and recomputes what it needs, so no row has to fit in shared memory.

use isobit_core::{Error, Result};
use isobit_ops::functions::{CutExp, Exp, Log};

use super::long_rows;
use super::segment::{MAX_TWO_LEVEL_SUM, Segment, segment_size};
use crate::float::{F32, exact_region};
use crate::job::JobBuilder;
use crate::lang::{GlobalArray, U32, fold_range, for_range, param, workgroup_id};

const WORKGROUP_SIZE: u32 = 256;

/// Three passes: the maximum, the sum of the exponentials, and the quotients.
pub(super) fn softmax(job: &mut JobBuilder<'_>) -> Result<()> {
    if long_rows::suit(job) {
        return long_rows::softmax(job, false);
    }
    for_each_row(job, |row| {
        let max = row.max();
        let exponential = |i| (row.load(i) - max).apply::<Exp>();
        let total = row.sum(exponential);
        row.store_each(|i| exponential(i) / total);
    })
}

pub(super) fn log_softmax(job: &mut JobBuilder<'_>) -> Result<()> {
    if long_rows::suit(job) {
        return long_rows::softmax(job, true);
    }
    for_each_row(job, |row| {
        let max = row.max();
        let shifted = |i| row.load(i) - max;
        let log_total = row.sum(|i| shifted(i).apply::<CutExp>()).apply::<Log>();
        row.store_each(|i| shifted(i) - log_total);
    })
}

/// `rms_norm`, and `layer_norm`, which also subtracts the mean first and adds a bias last.
pub(super) fn norm(job: &mut JobBuilder<'_>) -> Result<()> {
    let eps = job.call.attr("eps")?;
    let row_len = job.call.inputs()[0].row_len();
    let is_layer_norm = job.call.inputs().len() == 3;
    let weight = job.input(1);
    let bias = is_layer_norm.then(|| job.input(2));
    for_each_row(job, |row| {
        let count = F32::param(row_len as f32);
        let mean = is_layer_norm.then(|| row.sum(|i| row.load(i)) / count);
        let centred = |i| match mean {
            Some(mean) => row.load(i) - mean,
            None => row.load(i),
        };
        let sum_of_squares = row.sum(|i| {
            let x = centred(i);
            x * x
        });
        let rms = (sum_of_squares / count + F32::param(eps)).sqrt();
        row.store_each(|i| {
            let scaled = centred(i) / rms * weight.load_f32(i);
            match bias {
                Some(bias) => scaled + bias.load_f32(i),
                None => scaled,
            }
        });
    })
}

/// Adds a dispatch in which each segment runs `body` on its row.
fn for_each_row(job: &mut JobBuilder<'_>, body: impl FnOnce(SegmentRow)) -> Result<()> {
    let x = job.input(0);
    let out = job.output(0);
    let row_len = job.call.inputs()[0].row_len();
    if row_len > MAX_TWO_LEVEL_SUM {
        return Err(Error::unsupported(format!("it takes rows of at most {MAX_TWO_LEVEL_SUM}")));
    }
    let rows = x.len / row_len;
    let threads_per_row = segment_size(row_len, WORKGROUP_SIZE);
    let rows_per_workgroup = WORKGROUP_SIZE as usize / threads_per_row;
    job.dispatch(job.call.op().name(), rows.div_ceil(rows_per_workgroup), WORKGROUP_SIZE, || {
        let segment = Segment::new(threads_per_row);
        let len = param(row_len);
        let last_row = param(rows - 1);
        let row = workgroup_id() * param(rows_per_workgroup) + segment.index;
        // A spare segment of the last workgroup must reach the barriers, so it repeats the last row and stores nothing.
        let stored_len = row.gt(last_row).select_u32(0, len).min(len);
        let start = row.min(last_row) * len;
        body(SegmentRow { x, out, segment, start, len, stored_len });
    })
}

/// A row of the input and of the output, and the threads that share it.
#[derive(Clone, Copy)]
struct SegmentRow {
    x: GlobalArray,
    out: GlobalArray,
    segment: Segment,
    /// The index of the row's first element.
    start: U32,
    len: U32,
    /// `len`, or 0 in a spare segment.
    stored_len: U32,
}

impl SegmentRow {
    fn load(self, i: U32) -> F32 {
        self.x.load_f32(self.start + i)
    }

    /// The row's maximum by rule 7 (order), in every thread.
    fn max(self) -> F32 {
        let Segment { lane, size, .. } = self.segment;
        let lane_max =
            fold_range(lane, self.len, size, U32::ZERO, |max, i| max.max(self.load(i).sort_key()));
        F32::from_sort_key(self.segment.all_reduce(lane_max, U32::max))
    }

    /// The sum of `value(i)` along the row by rule 4 (sum), in every thread.
    fn sum(self, value: impl Fn(U32) -> F32) -> F32 {
        self.segment.sum(self.len, value)
    }

    /// Stores `value(i)` as each element `i` of the output's row.
    fn store_each(self, value: impl Fn(U32) -> F32) {
        for_range(self.segment.lane, self.stored_len, self.segment.size, |i| {
            self.out.store(self.start + i, exact_region(|| value(i)));
        });
    }
}
