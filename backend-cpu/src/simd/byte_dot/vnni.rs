//! VNNI, whose `vpdpbusd` adds four products of an unsigned and a signed byte to a 32-bit lane, without saturating.

use std::arch::x86_64::*;

use isobit_core::{Coding, Levels};

use super::{ByteDot, Words};
use crate::simd::avx2::Avx2;
use crate::simd::avx512::Avx512;
use crate::simd::{Simd, intrinsics};

/// The table's quants plus 128, which makes them unsigned.
const BIASED_TABLE: [i8; 16] = {
    let mut table = Levels::TABLE;
    let mut i = 0;
    while i < table.len() {
        table[i] ^= i8::MIN;
        i += 1;
    }
    table
};

#[inline(always)]
fn unsigned_weights<S: Simd>(simd: S, coding: Coding, codes: S::Words) -> S::Words {
    match coding.levels {
        Levels::Linear(_) => codes,
        Levels::Table => simd.look_up_bytes(codes, &BIASED_TABLE),
    }
}

#[inline(always)]
fn start(coding: Coding, [low, high]: [i32; 2]) -> u32 {
    let zero_point = match coding.levels {
        Levels::Linear(zero_point) => i32::from(zero_point),
        Levels::Table => 128,
    };
    (-zero_point * (low + high)) as u32
}

#[derive(Clone, Copy)]
pub(crate) struct Vnni512(Avx512);

impl Vnni512 {
    pub(crate) fn detect() -> Option<Self> {
        if is_x86_feature_detected!("avx512vnni") { Avx512::detect().map(Self) } else { None }
    }
}

impl ByteDot for Vnni512 {
    type Simd = Avx512;
    const TILE_VECTORS: [usize; 3] = [4, 4, 2];

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
        #[inline(never)]
        fn with_features<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the token proves that the features exist.
        unsafe { with_features(work) }
    }

    #[inline(always)]
    fn start(coding: Coding, pair_sums: [i32; 2]) -> u32 {
        start(coding, pair_sums)
    }

    #[inline(always)]
    fn weights(self, coding: Coding, codes: __m512i) -> __m512i {
        unsigned_weights(self.0, coding, codes)
    }

    intrinsics! {
        fn accumulate(_coding: Coding, sums: __m512i, weights: __m512i, quants: u32) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(quants as i32))
        }
    }
}

/// The instruction on 256 bits. It has two encodings: AVX-VNNI's (VEX), and AVX-512's, with which a processor that
/// lacks AVX-VNNI can run and check the same kernel.
#[derive(Clone, Copy)]
pub(crate) struct Vnni256<const VEX: bool>(Avx2);

impl<const VEX: bool> Vnni256<VEX> {
    pub(crate) fn detect() -> Option<Self> {
        let present =
            if VEX { is_x86_feature_detected!("avxvnni") } else { Vnni512::detect().is_some() };
        if present { Avx2::detect().map(Self) } else { None }
    }
}

impl<const VEX: bool> ByteDot for Vnni256<VEX> {
    type Simd = Avx2;
    const TILE_VECTORS: [usize; 3] = [4, 2, 1];

    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avxvnni,avx2,fma,f16c")]
        #[inline(never)]
        fn with_vex<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512vnni,avx512vl,avx2,fma,f16c")]
        #[inline(never)]
        fn with_evex<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the token proves that the features exist.
        unsafe { if VEX { with_vex(work) } else { with_evex(work) } }
    }

    #[inline(always)]
    fn start(coding: Coding, pair_sums: [i32; 2]) -> u32 {
        start(coding, pair_sums)
    }

    #[inline(always)]
    fn weights(self, coding: Coding, codes: Words<Self>) -> Words<Self> {
        unsigned_weights(self.0, coding, codes)
    }

    intrinsics! {
        fn accumulate(_coding: Coding, sums: Words<Self>, weights: Words<Self>, quants: u32) -> Words<Self> {
            let quants = _mm256_set1_epi32(quants as i32);
            let mut sums = sums;
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum = if VEX {
                    _mm256_dpbusd_avx_epi32(*sum, weights, quants)
                } else {
                    _mm256_dpbusd_epi32(*sum, weights, quants)
                };
            }
            sums
        }
    }
}
