//! Rule 7 (random bits): the counter-based generator Philox4x32-10.

use isobit_core::Result;
use isobit_ops::host::{PHILOX_FACTORS, PHILOX_KEY_STEPS};

use super::per_element::fill;
use crate::job::JobBuilder;
use crate::lang::{U32, select_element};

/// Each row of the output has its own key. A thread computes the four words of one counter, and keeps one of them.
pub(super) fn random_bits(job: &mut JobBuilder<'_>) -> Result<()> {
    let keys = job.input(0);
    let row_len = job.call.outputs()[0].row_len();
    fill(job, "random_bits", job.output(0), |i| {
        let (row, column) = i.div_rem_size(row_len);
        let [seed_low, seed_high, stream, position] = keys.load_vec4(row);
        let (counter, word) = column.div_rem(4);
        select_element(&philox([counter, U32::ZERO, position, stream], [seed_low, seed_high]), word)
    })
}

fn philox(mut counter: [U32; 4], mut key: [U32; 2]) -> [U32; 4] {
    let [factor0, factor1] = PHILOX_FACTORS;
    for _ in 0..10 {
        let [c0, c1, c2, c3] = counter;
        counter = [
            c2.mul_high(factor1) ^ c1 ^ key[0],
            c2 * factor1,
            c0.mul_high(factor0) ^ c3 ^ key[1],
            c0 * factor0,
        ];
        key = [key[0] + PHILOX_KEY_STEPS[0], key[1] + PHILOX_KEY_STEPS[1]];
    }
    counter
}
