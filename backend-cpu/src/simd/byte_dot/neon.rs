//! NEON, on signed bytes: with `sdot` where the processor has it, and otherwise with widening multiplications.

use std::arch::aarch64::*;
use std::arch::asm;

use isobit_core::Coding;

use super::{ByteDot, Words, signed_quants};
use crate::simd::intrinsics;
use crate::simd::neon::{Neon, each_register};

#[derive(Clone, Copy)]
pub(crate) struct NeonDot<const HAS_SDOT: bool>(Neon);

impl<const HAS_SDOT: bool> NeonDot<HAS_SDOT> {
    pub(crate) fn detect() -> Option<Self> {
        let present = !HAS_SDOT || std::arch::is_aarch64_feature_detected!("dotprod");
        if present { Neon::detect().map(Self) } else { None }
    }
}

/// This is assembly because the intrinsic is not stable in our oldest compiler.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the function has the feature, and the instruction touches only registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
            sums = inout(vreg) sums,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// A pair of products is at most 2 × 128 × 127, which fits in 16 bits.
#[target_feature(enable = "neon")]
#[inline]
fn widening_dot(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    let pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    vpadalq_s16(sums, pairs)
}

impl<const HAS_SDOT: bool> ByteDot for NeonDot<HAS_SDOT> {
    type Simd = Neon;
    const TILE_VECTORS: [usize; 3] = [2, 1, 1];

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn with_sdot<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        if HAS_SDOT {
            // SAFETY: the token proves that the feature exists.
            unsafe { with_sdot(work) }
        } else {
            crate::simd::Simd::vectorize(self.0, work)
        }
    }

    #[inline(always)]
    fn start(_: Coding, _: [i32; 2]) -> u32 {
        0
    }

    #[inline(always)]
    fn weights(self, coding: Coding, codes: Words<Self>) -> Words<Self> {
        signed_quants(self.0, coding, codes)
    }

    intrinsics! {
        fn accumulate(_coding: Coding, sums: Words<Self>, weights: Words<Self>, quants: u32) -> Words<Self> {
            let quants = vreinterpretq_s8_u32(vdupq_n_u32(quants));
            each_register!(|i| {
                let sums = vreinterpretq_s32_u32(sums[i]);
                let weights = vreinterpretq_s8_u32(weights[i]);
                let sums = if HAS_SDOT { sdot(sums, weights, quants) } else { widening_dot(sums, weights, quants) };
                vreinterpretq_u32_s32(sums)
            })
        }
    }
}
