//! The primitives that sampling needs: `top_k` and Philox random bits.

use isobit_core::float::rank;
use isobit_core::{Call, register_kernel};
use isobit_ops::host::philox;

use super::partition::parallel_for;
use crate::Work;

/// The cost of one element of either kernel, in the units of [`parallel_for`].
const ELEMENT_COST: usize = 8;

/// Selects each row's `k` smallest [`sort_key`]s in linear time, and then sorts only those.
fn top_k(call: &Call) -> Work {
    let row_len = call.inputs()[0].row_len();
    let k = call.outputs()[0].row_len();
    let rows = call.outputs()[0].len() / k;
    let work =
        parallel_for(rows, ELEMENT_COST * row_len, k, move |task, rows, values: &mut [f32]| {
            // SAFETY: these are the indices of this task's rows, and the tasks' rows are disjoint.
            let indices = unsafe { task.output::<i32>(1, rows.start * k..rows.end * k) };
            let keys = task.scratch::<u64>(row_len);
            for (row, (values, indices)) in
                rows.zip(values.chunks_mut(k).zip(indices.chunks_mut(k)))
            {
                let row = &task.input::<f32>(0)[row * row_len..][..row_len];
                for (index, (key, &x)) in keys.iter_mut().zip(row).enumerate() {
                    *key = sort_key(x, index);
                }
                keys.select_nth_unstable(k - 1);
                keys[..k].sort_unstable();
                for (place, &key) in keys[..k].iter().enumerate() {
                    let index = key as u32;
                    values[place] = row[index as usize];
                    indices[place] = index as i32;
                }
            }
        });
    work.with_scratch(row_len * size_of::<u64>())
}

/// A key whose high half ascends as the value descends, and whose low half is the index. Keys are distinct, so even an
/// unstable sort gives the order of rule 7 (order and ties).
#[inline(always)]
fn sort_key(value: f32, index: usize) -> u64 {
    let descending = (rank(value) ^ i32::MAX) as u32;
    (u64::from(descending) << 32) | index as u64
}

/// Each row of the output has its own key. Philox is counter-based, so a task can start at any word.
fn random_bits(call: &Call) -> Work {
    let row_len = call.outputs()[0].row_len();
    parallel_for(call.outputs()[0].len(), ELEMENT_COST, 1, move |task, range, out: &mut [u32]| {
        let keys = task.input::<i32>(0).as_chunks().0;
        let mut four_words = [0; 4];
        for (index, out) in range.clone().zip(out) {
            let word = index % row_len;
            if word.is_multiple_of(4) || index == range.start {
                four_words = philox(keys[index / row_len], (word / 4) as u32);
            }
            *out = four_words[word % 4];
        }
    })
}

register_kernel! {
    kernel!("top_k", |_simd, call| top_k(call)),
    kernel!("random_bits", |_simd, call| random_bits(call)),
}
