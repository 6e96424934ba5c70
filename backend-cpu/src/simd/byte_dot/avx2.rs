//! Plain AVX2, whose `vpmaddubsw` adds pairs of products of an unsigned and a signed byte, saturating at 16 bits.
//!
//! **Codes of up to 6 bits** cannot saturate it, and a whole group's sum fits in 16 bits too if the codes are centred:
//! a half of a lane adds 16 products of at most 16 × 127, or in groups of 16, 8 products of at most 32 × 127. So the
//! halves are added as wrapping 16-bit integers, and widened once for each group.
//!
//! **Quants of 8 bits** give their signs to the activations, and their magnitudes are the unsigned operand. A pair is
//! then at most 2 × 128 × 127, which does not saturate, and is widened at once.

use std::arch::x86_64::*;

use isobit_core::{Coding, Levels};

use super::{ByteDot, Vector, Words, signed_quants};
use crate::simd::avx2::Avx2;
use crate::simd::{Simd, intrinsics};

/// What to subtract from the codes so that a group's sum fits in 16 bits, or `None` for quants of 8 bits.
#[inline(always)]
fn centre(coding: Coding) -> Option<u8> {
    match coding.levels {
        Levels::Linear(0) if coding.bits == 5 => Some(16),
        Levels::Linear(zero_point) if coding.bits <= 6 => Some(zero_point),
        Levels::Linear(_) | Levels::Table => None,
    }
}

impl ByteDot for Avx2 {
    type Simd = Self;
    const TILE_VECTORS: [usize; 3] = [2, 1, 1];

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        Simd::vectorize(self, work)
    }

    #[inline(always)]
    fn start(coding: Coding, [low, high]: [i32; 2]) -> u32 {
        let centre = i32::from(centre(coding).unwrap_or(0));
        u32::from((-centre * low) as u16) | (u32::from((-centre * high) as u16) << 16)
    }

    #[inline(always)]
    fn weights(self, coding: Coding, codes: Words<Self>) -> Words<Self> {
        if centre(coding).is_some() { codes } else { signed_quants(self, coding, codes) }
    }

    intrinsics! {
        fn accumulate(coding: Coding, sums: Words<Self>, weights: Words<Self>, quants: u32) -> Words<Self> {
            let quants = _mm256_set1_epi32(quants as i32);
            let mut sums = sums;
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum = if centre(coding).is_some() {
                    _mm256_add_epi16(*sum, _mm256_maddubs_epi16(weights, quants))
                } else {
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(quants, weights));
                    _mm256_add_epi32(*sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
                };
            }
            sums
        }
    }

    #[inline(always)]
    fn finish(self, coding: Coding, sums: Words<Self>, quant_sum: f32) -> Vector<Self> {
        let Some(centre) = centre(coding) else { return self.convert(sums) };
        // SAFETY: the token proves that the instructions exist.
        let floats = self.convert(unsafe {
            let ones = _mm256_set1_epi16(1);
            [_mm256_madd_epi16(sums[0], ones), _mm256_madd_epi16(sums[1], ones)]
        });
        if coding.levels == Levels::Linear(centre) {
            return floats;
        }
        // The centre is not the format's zero point, so it is added back. Every value here is an exact integer.
        self.fma(self.splat(quant_sum), [self.splat(centre.into()); 2], floats)
    }
}
