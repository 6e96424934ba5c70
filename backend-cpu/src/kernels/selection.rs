//! What sampling needs: the largest values, and random bits.

use isobit_core::float::rank;
use isobit_core::{Call, register_kernel};
use isobit_ops::host::philox;

use super::split;
use crate::Work;

fn top_k(call: &Call) -> Work {
    let (n, k) = (call.inputs()[0].row_len(), call.outputs()[0].row_len());
    let work =
        split(call.outputs()[0].len() / k, 8 * n, k, move |task, rows, values: &mut [f32]| {
            // SAFETY: the indices of the rows that `split` gave this task.
            let indices = unsafe { task.output::<i32>(1, rows.start * k..rows.end * k) };
            let keys = task.scratch::<u64>(n);
            for (row, (values, indices)) in
                rows.zip(values.chunks_mut(k).zip(indices.chunks_mut(k)))
            {
                // Keys are distinct and ascend as values descend, so any sort gives rule 7's order.
                let x = &task.input::<f32>(0)[row * n..][..n];
                for (index, (key, &x)) in keys.iter_mut().zip(x).enumerate() {
                    *key = u64::from((rank(x) ^ i32::MAX) as u32) << 32 | index as u64;
                }
                keys.select_nth_unstable(k - 1);
                keys[..k].sort_unstable();
                for (place, &key) in keys[..k].iter().enumerate() {
                    (values[place], indices[place]) = (x[key as u32 as usize], key as i32);
                }
            }
        });
    work.with_scratch(n * size_of::<u64>())
}

fn random_bits(call: &Call) -> Work {
    let count = call.outputs()[0].row_len();
    split(call.outputs()[0].len(), 8, 1, move |task, range, out: &mut [u32]| {
        let (keys, mut block) = (task.input::<i32>(0).as_chunks().0, [0; 4]);
        for (index, out) in range.clone().zip(out) {
            let word = index % count;
            if word.is_multiple_of(4) || index == range.start {
                block = philox(keys[index / count], (word / 4) as u32);
            }
            *out = block[word % 4];
        }
    })
}

register_kernel! {
    kernel!("top_k", |_simd, call| top_k(call)),
    kernel!("random_bits", |_simd, call| random_bits(call)),
}
