//! Plain loops over signed bytes.

use isobit_core::Coding;

use super::{ByteDot, Words, signed_quants};
use crate::simd::Simd;
use crate::simd::portable::Portable;

impl ByteDot for Portable {
    type Simd = Self;
    const TILE_VECTORS: [usize; 3] = [1; 3];

    fn simd(self) -> Self {
        self
    }

    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        Simd::vectorize(self, work)
    }

    fn start(_: Coding, _: [i32; 2]) -> u32 {
        0
    }

    #[inline(always)]
    fn weights(self, coding: Coding, codes: Words<Self>) -> Words<Self> {
        signed_quants(self, coding, codes)
    }

    #[inline(never)]
    fn accumulate(
        self,
        _: Coding,
        mut sums: Words<Self>,
        weights: Words<Self>,
        quants: u32,
    ) -> Words<Self> {
        let byte = |word: u32, index: usize| i16::from((word >> (8 * index)) as i8);
        for index in 0..4 {
            for (sum, weights) in sums.iter_mut().zip(weights) {
                let product = byte(weights, index) * byte(quants, index);
                *sum = sum.wrapping_add_signed(product.into());
            }
        }
        sums
    }
}
