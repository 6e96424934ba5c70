//! AVX2 with FMA and F16C. A row is two of its 16 registers.

use std::arch::x86_64::*;

use isobit_ops::functions::Scalar;

use super::{Simd, WIDTH, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Row = [__m256; 2];
    type Splat = __m256;
    type Machine = Scalar<true>;
    const MACHINE: Self::Machine = Scalar;
    const PANELS: [usize; 6] = [4, 2, 1, 1, 1, 1];

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the token proves that the features exist.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn zero() -> Self::Row {
            [_mm256_setzero_ps(); 2]
        }

        fn splat(x: f32) -> __m256 {
            _mm256_set1_ps(x)
        }

        fn fma(a: __m256, b: Self::Row, c: Self::Row) -> Self::Row {
            [_mm256_fmadd_ps(a, b[0], c[0]), _mm256_fmadd_ps(a, b[1], c[1])]
        }

        fn add(a: Self::Row, b: Self::Row) -> Self::Row {
            [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])]
        }

        fn load(from: &[f32; WIDTH]) -> Self::Row {
            [_mm256_loadu_ps(from.as_ptr()), _mm256_loadu_ps(from[8..].as_ptr())]
        }

        fn store(row: Self::Row, to: &mut [f32; WIDTH]) {
            _mm256_storeu_ps(to.as_mut_ptr(), row[0]);
            _mm256_storeu_ps(to[8..].as_mut_ptr(), row[1]);
        }

        fn load_f16(from: &[u16; WIDTH]) -> Self::Row {
            let (low, high) = (_mm_loadu_si128(from.as_ptr().cast()), _mm_loadu_si128(from[8..].as_ptr().cast()));
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }

        fn load_bf16(from: &[u16; WIDTH]) -> Self::Row {
            let pairs = _mm256_loadu_si256(from.as_ptr().cast());
            let (low, high) = (_mm256_slli_epi32::<16>(pairs), _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)));
            [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
        }

        fn load_i8(from: &[u8; WIDTH]) -> Self::Row {
            let both = _mm_loadu_si128(from.as_ptr().cast());
            let (low, high) = (_mm256_cvtepi8_epi32(both), _mm256_cvtepi8_epi32(_mm_unpackhi_epi64(both, both)));
            [_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)]
        }

        fn fma_rows(a: Self::Row, b: Self::Row, c: Self::Row) -> Self::Row {
            [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])]
        }

        fn transpose(rows: [&[f32; 8]; 8]) -> [[f32; 8]; 8] {
            // Rows i and i + 4 share a register, so that no shuffle has to cross its halves.
            let mut columns = [[0.0; 8]; 8];
            for half in [0, 4] {
                let mut r = [_mm256_setzero_ps(); 4];
                for i in 0..4 {
                    r[i] = _mm256_loadu2_m128(rows[i + 4][half..].as_ptr(), rows[i][half..].as_ptr());
                }
                let (low, high) = (
                    [_mm256_unpacklo_ps(r[0], r[1]), _mm256_unpacklo_ps(r[2], r[3])],
                    [_mm256_unpackhi_ps(r[0], r[1]), _mm256_unpackhi_ps(r[2], r[3])],
                );
                for (j, [a, b]) in [(half, low), (half + 2, high)] {
                    _mm256_storeu_ps(columns[j].as_mut_ptr(), _mm256_shuffle_ps::<0x44>(a, b));
                    _mm256_storeu_ps(columns[j + 1].as_mut_ptr(), _mm256_shuffle_ps::<0xee>(a, b));
                }
            }
            columns
        }
    }
}
