//! AVX-512. A row is one of its 32 registers.

use std::arch::x86_64::*;

use isobit_ops::functions::Scalar;

use super::avx2::Avx2;
use super::{Simd, WIDTH, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        Avx2::detect().filter(|_| present).map(Self)
    }
}

impl Simd for Avx512 {
    type Row = __m512;
    type Splat = __m512;
    type Machine = Scalar<true>;
    const MACHINE: Self::Machine = Scalar;
    const PANELS: [usize; 6] = [4; 6];

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the token proves that the features exist.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn transpose(self, rows: [&[f32; 8]; 8]) -> [[f32; 8]; 8] {
        self.0.transpose(rows)
    }

    intrinsics! {
        fn zero() -> __m512 {
            _mm512_setzero_ps()
        }

        fn splat(x: f32) -> __m512 {
            _mm512_set1_ps(x)
        }

        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 {
            _mm512_fmadd_ps(a, b, c)
        }

        fn add(a: __m512, b: __m512) -> __m512 {
            _mm512_add_ps(a, b)
        }

        fn load(from: &[f32; WIDTH]) -> __m512 {
            _mm512_loadu_ps(from.as_ptr())
        }

        fn store(row: __m512, to: &mut [f32; WIDTH]) {
            _mm512_storeu_ps(to.as_mut_ptr(), row);
        }

        fn load_i8(from: &[u8; WIDTH]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast())))
        }

        fn fma_rows(a: __m512, b: __m512, c: __m512) -> __m512 {
            _mm512_fmadd_ps(a, b, c)
        }

        fn load_f16(from: &[u16; WIDTH]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast()))
        }

        fn load_bf16(from: &[u16; WIDTH]) -> __m512 {
            let pairs = _mm512_broadcast_i64x4(_mm256_loadu_si256(from.as_ptr().cast()));
            // One shuffle moves each pair's first half up in the low lanes, and keeps its second in the high ones.
            let first = _mm256_broadcastsi128_si256(_mm_setr_epi16(-1, 0x0100, -1, 0x0504, -1, 0x0908, -1, 0x0d0c));
            let second = _mm256_broadcastsi128_si256(_mm_setr_epi16(-1, 0x0302, -1, 0x0706, -1, 0x0b0a, -1, 0x0f0e));
            let order = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second);
            _mm512_castsi512_ps(_mm512_shuffle_epi8(pairs, order))
        }
    }
}
