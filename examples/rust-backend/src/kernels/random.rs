//! Rule 7: random bits.

use isobit::Result;
use isobit::extend::{Lowering, Site};

use super::lowering;
use super::number::mul_high;

pub(super) fn lower(site: &Site<'_>) -> Result<Lowering> {
    let count = site.call().outputs()[0].row_len();
    Ok(lowering(move |mut io| {
        let keys = io.input::<[u32; 4]>(0);
        for (row, &[low, high, stream, position]) in io.output(0).chunks_mut(count).zip(keys) {
            for (words, block) in row.chunks_mut(4).zip(0..) {
                let bits = philox([block, 0, position, stream], [low, high]);
                words.copy_from_slice(&bits[..words.len()]);
            }
        }
    }))
}

/// Philox4x32-10.
fn philox(mut c: [u32; 4], mut k: [u32; 2]) -> [u32; 4] {
    const M: [u32; 2] = [0xd251_1f53, 0xcd9e_8d57];
    for _ in 0..10 {
        c = [
            mul_high(M[1], c[2]) ^ c[1] ^ k[0],
            M[1].wrapping_mul(c[2]),
            mul_high(M[0], c[0]) ^ c[3] ^ k[1],
            M[0].wrapping_mul(c[0]),
        ];
        k = [k[0].wrapping_add(0x9e37_79b9), k[1].wrapping_add(0xbb67_ae85)];
    }
    c
}
