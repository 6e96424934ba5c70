//! Quantising rows of f32 into scratch memory, with a thread for each four elements.
//!
//! A run of 32 elements becomes three vectors. Two hold its quants, as signed bytes. The third holds four floats: its step,
//! the sums of each half of its quants, and the sum of them all. Rows are in [panels](crate::kernels::panels).

use isobit_core::{DType, Result};

use super::ROUNDER;
use crate::float::F32;
use crate::job::JobBuilder;
use crate::kernels::blocks::RUN_LEN;
use crate::kernels::blocks::codes::QUADS_PER_RUN;
use crate::kernels::segment::Segment;
use crate::lang::{
    GlobalArray, U32, Word, fold_range, if_then, param, select_element, workgroup_id,
};

const WORKGROUP_SIZE: u32 = 128;
const VECTORS_PER_RUN: u32 = 3;
const LARGEST_QUANT: f32 = 127.0;

/// The node's first input, quantised.
pub(crate) struct QuantisedRows {
    array: GlobalArray,
    pub(crate) rows: usize,
    /// The runs in a row.
    pub(crate) runs: usize,
    panel_rows: u32,
}

/// One run of one row, in registers.
pub(crate) struct QuantisedRun {
    /// A word for each quad.
    pub(crate) quants: Vec<U32>,
    pub(crate) step: F32,
    sums: [F32; 3],
}

impl QuantisedRun {
    /// The words of its vectors.
    pub(crate) const WORDS: usize = 4 * VECTORS_PER_RUN as usize;

    pub(crate) fn from_words(words: &[U32]) -> Self {
        let (quants, floats) = words.split_at(QUADS_PER_RUN as usize);
        let [step, sums @ ..] = [0, 1, 2, 3].map(|i| F32::from_bits(floats[i]));
        Self { quants: quants.into(), step, sums }
    }

    /// The sum of the quants in one of the run's `groups`, of which there are one or two.
    pub(crate) fn sum_of_group(&self, group: usize, groups: usize) -> F32 {
        self.sums[if groups == 1 { 2 } else { group }]
    }
}

/// Loads runs, with one parameter however many loads there are.
pub(crate) struct RunReader {
    array: GlobalArray,
    panel_rows: u32,
    runs: U32,
}

impl RunReader {
    pub(crate) fn load_words(&self, row: U32, run: U32) -> Vec<U32> {
        let (panel, row_in_panel) = row.div_rem(self.panel_rows);
        let first = (panel * self.runs + run) * (VECTORS_PER_RUN * self.panel_rows) + row_in_panel;
        self.array.load_vectors(first, (0..VECTORS_PER_RUN).map(|vector| vector * self.panel_rows))
    }

    pub(crate) fn load_run(&self, row: U32, run: U32) -> QuantisedRun {
        QuantisedRun::from_words(&self.load_words(row, run))
    }
}

impl QuantisedRows {
    /// Adds the dispatch that quantises the input into panels of `panel_rows`, a power of two.
    pub(crate) fn new(job: &mut JobBuilder<'_>, panel_rows: u32) -> Result<Self> {
        let x = job.input(0);
        let rows = job.call.inputs()[0].shape()[0];
        let runs = job.call.inputs()[0].row_len() / RUN_LEN as usize;
        let words = rows.next_multiple_of(panel_rows as usize) * runs * QuantisedRun::WORDS;
        // Even with no runs there must be scratch memory to bind.
        let array = job.scratch(DType::I32, words.max(1))?;
        let runs_per_workgroup = WORKGROUP_SIZE / QUADS_PER_RUN;
        let workgroups = (rows * runs).div_ceil(runs_per_workgroup as usize);
        job.dispatch("quantise", workgroups, WORKGROUP_SIZE, || {
            let segment = Segment::new(QUADS_PER_RUN as usize);
            let index = workgroup_id() * runs_per_workgroup + segment.index;
            // A spare segment must reach the barriers, so it repeats the last run and stores nothing.
            let last = param(rows * runs - 1);
            let quad = x.load_vec4(index.min(last) * QUADS_PER_RUN + segment.lane);
            let (quants, floats) = quantise_run(segment, quad.map(F32::from_bits));

            let (row, run) = index.div_rem_size(runs);
            let log2_panel_rows = param(panel_rows.ilog2() as usize);
            let (panel, row_in_panel) = row.div_rem_pow2(log2_panel_rows);
            let store = |word: U32, value: U32| {
                let vector = (panel * param(runs) + run) * VECTORS_PER_RUN + (word >> 2);
                array.store(((vector << log2_panel_rows) + row_in_panel) * 4 + (word & 3), value);
            };
            if_then(last.ge(index), || {
                store(segment.lane, quants);
                if_then(segment.lane.lt(4), || store(segment.lane + QUADS_PER_RUN, floats.bits()));
            });
        })?;
        Ok(Self { array, rows, runs, panel_rows })
    }

    pub(crate) fn reader(&self) -> RunReader {
        RunReader { array: self.array, panel_rows: self.panel_rows, runs: param(self.runs) }
    }
}

/// Gives the quants of this lane's quad, and in the first four lanes, the floats of the run's third vector.
fn quantise_run(segment: Segment, quad: [F32; 4]) -> (U32, F32) {
    let own_largest =
        quad.into_iter().fold(U32::ZERO, |largest, x| largest.max(x.abs().sort_key()));
    let largest = F32::from_sort_key(segment.all_reduce(own_largest, U32::max));
    let step = largest / F32::from(LARGEST_QUANT);
    let quants = fold_range(0, 4, 1, U32::ZERO, |quants, i| {
        let ratio = select_element(&quad, i) / step;
        let [low, high] = [-LARGEST_QUANT, LARGEST_QUANT].map(F32::from);
        let clamped = high.lt(ratio).select(high, ratio.lt(low).select(low, ratio));
        let rounded = ratio.is_nan().select(F32::ZERO, clamped) + F32::from(ROUNDER);
        quants | ((rounded.bits() & 0xff) << (i * 8))
    });

    // Each half of the run has 16 bits of one word for its sum, which a bias of 128 for each quant keeps positive.
    let own_sum = quants.dot_bytes(0x0101_0101.into(), (4 * 128).into());
    let halves = segment.all_reduce(own_sum << ((segment.lane >> 2) * 16), |a, b| a + b);
    let [first, second] = [halves & 0xffff, halves >> 16].map(|sum| sum - 16 * 128);
    let sum = select_element(&[U32::ZERO, first, second, first + second], segment.lane);
    (quants, segment.lane.eq(0).select(step, F32::from_i32(sum.signed())))
}
