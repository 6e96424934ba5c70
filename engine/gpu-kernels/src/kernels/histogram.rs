//! A histogram of magnitudes, with per-thread counters in place of atomics.
//!
//! Each thread counts up to 255 values into a private histogram of 8-bit counters in shared memory. The workgroup then
//! sums its threads' histograms into scratch memory, and a second dispatch sums the workgroups' histograms.

use isobit_core::{DType, Result};
use isobit_ops::HISTOGRAM_BINS;

use super::per_element::fill;
use crate::float::F32;
use crate::job::JobBuilder;
use crate::lang::{
    SharedArray, U32, barrier, fold_range, for_range, param, thread_id, workgroup_id,
};

const BINS: u32 = HISTOGRAM_BINS as u32;
/// A private histogram has four counters in each word.
const WORDS_PER_HISTOGRAM: u32 = BINS / 4;
/// One thread for each of those words, which that thread sums across the workgroup.
const WORKGROUP_SIZE: u32 = WORDS_PER_HISTOGRAM;
/// As many values as cannot overflow an 8-bit counter.
const VALUES_PER_WORKGROUP: u32 = 255 * WORKGROUP_SIZE;

pub(super) fn histogram(job: &mut JobBuilder<'_>) -> Result<()> {
    let x = job.input(0);
    let limit = job.input(1);
    let out = job.output(0);
    let workgroups = x.len.div_ceil(VALUES_PER_WORKGROUP as usize);
    if workgroups == 0 {
        return fill(job, "histogram_empty", out, |_| U32::ZERO);
    }

    let partial_histograms = job.scratch(DType::I32, workgroups * HISTOGRAM_BINS)?;
    job.dispatch("histogram", workgroups, WORKGROUP_SIZE, || {
        // Indexed as `[word][thread]`, so that the threads of a warp count in different banks.
        let counters = SharedArray::<U32>::new(WORDS_PER_HISTOGRAM * WORKGROUP_SIZE);
        let own_counter = |word: U32| word * WORKGROUP_SIZE + thread_id();
        let start = workgroup_id() * VALUES_PER_WORKGROUP;
        for_range(0, WORDS_PER_HISTOGRAM, 1, |word| counters.store(own_counter(word), U32::ZERO));

        let count = (param(x.len) - start).min(VALUES_PER_WORKGROUP);
        for_range(thread_id(), count, WORKGROUP_SIZE, |i| {
            let fraction = (x.load_f32(start + i) / limit.load_f32(U32::ZERO)).abs();
            let bin = (fraction * F32::from(BINS as f32)).to_i32().min(BINS - 1);
            let (word, byte) = bin.div_rem(4);
            let index = own_counter(word);
            counters.store(index, counters.load(index) + (U32::from(1) << (byte * 8)));
        });
        barrier();

        // Thread t sums the four bins of word t. Each starts at a different column, which avoids bank conflicts.
        for byte in 0..4 {
            let total = fold_range(0, WORKGROUP_SIZE, 1, U32::ZERO, |total, i| {
                let row_start = thread_id() * WORKGROUP_SIZE;
                let column = (i + thread_id()) & (WORKGROUP_SIZE - 1);
                total + ((counters.load(row_start + column) >> (byte * 8)) & 255)
            });
            partial_histograms.store(workgroup_id() * BINS + thread_id() * 4 + byte, total);
        }
    })?;

    fill(job, "histogram_total", out, |bin| {
        fold_range(0, param(workgroups), 1, U32::ZERO, |total, workgroup| {
            total + partial_histograms.load(workgroup * BINS + bin)
        })
    })
}
