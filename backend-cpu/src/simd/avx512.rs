//! AVX-512 F, BW, DQ and VL. A [`Simd::Vector`] takes one of the 32 `zmm` registers.

use std::arch::x86_64::*;

use isobit_ops::functions::Scalar;

use super::avx2::Avx2;
use super::{LANES, Simd, intrinsics, pin_register, top_align_shuffle};

/// Holds an AVX2 token too, for what has no wider form.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(pub(super) Avx2);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        if present { Avx2::detect().map(Self) } else { None }
    }
}

pin_register!(pin_floats: __m512, zmm_reg, "avx512f");
pin_register!(pin_integers: __m512i, zmm_reg, "avx512f");

impl Simd for Avx512 {
    type Vector = __m512;
    type Splat = __m512;
    type Words = __m512i;
    type Machine = Scalar<true>;
    const MACHINE: Self::Machine = Scalar;
    const TILE_VECTORS: [usize; 6] = [4; 6];

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
        #[inline(never)]
        fn with_features<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the token proves that the features exist.
        unsafe { with_features(work) }
    }

    #[inline(always)]
    fn transpose_8x8(self, rows: [&[f32; 8]; 8]) -> [[f32; 8]; 8] {
        self.0.transpose_8x8(rows)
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

        fn load(src: &[f32; LANES]) -> __m512 {
            _mm512_loadu_ps(src.as_ptr())
        }

        fn store(vector: __m512, dst: &mut [f32; LANES]) {
            _mm512_storeu_ps(dst.as_mut_ptr(), vector);
        }

        fn load_i8(src: &[u8; LANES]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(src.as_ptr().cast())))
        }

        fn mul_add_exact(a: __m512, b: __m512, c: __m512) -> __m512 {
            _mm512_fmadd_ps(a, b, c)
        }

        fn mul(a: __m512, b: __m512) -> __m512 {
            _mm512_mul_ps(a, b)
        }

        fn load_words(src: &[u32; LANES]) -> __m512i {
            _mm512_loadu_si512(src.as_ptr().cast())
        }

        fn splat_word(word: u32) -> __m512i {
            _mm512_set1_epi32(word as i32)
        }

        fn and(a: __m512i, b: __m512i) -> __m512i {
            _mm512_and_si512(a, b)
        }

        fn or(a: __m512i, b: __m512i) -> __m512i {
            _mm512_or_si512(a, b)
        }

        fn shift_left(words: __m512i, count: usize) -> __m512i {
            _mm512_sllv_epi32(words, _mm512_set1_epi32(count as i32))
        }

        fn shift_right(words: __m512i, count: usize) -> __m512i {
            _mm512_srlv_epi32(words, _mm512_set1_epi32(count as i32))
        }

        fn sub_bytes(words: __m512i, value: u8) -> __m512i {
            _mm512_sub_epi8(words, _mm512_set1_epi8(value as i8))
        }

        fn look_up_bytes(words: __m512i, table: &[i8; 16]) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), words)
        }

        fn top_aligned_byte(words: __m512i, index: usize) -> __m512 {
            let shuffle = _mm_loadu_si128(top_align_shuffle(index).as_ptr().cast());
            _mm512_cvtepi32_ps(_mm512_shuffle_epi8(words, _mm512_broadcast_i32x4(shuffle)))
        }

        fn pin(vector: Self::Vector) -> Self::Vector {
            pin_floats(vector)
        }

        fn pin_words(words: Self::Words) -> Self::Words {
            pin_integers(words)
        }

        fn convert(words: __m512i) -> __m512 {
            _mm512_cvtepi32_ps(words)
        }

        fn load_f16(src: &[u16; LANES]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(src.as_ptr().cast()))
        }

        fn load_bf16(src: &[u16; LANES]) -> __m512 {
            let pairs = _mm512_broadcast_i64x4(_mm256_loadu_si256(src.as_ptr().cast()));
            // Both halves of the register hold all 8 pairs. One byte shuffle widens each pair's first value in the low
            // half, and its second value in the high half. An index of -1 writes zeros.
            let first = _mm_setr_epi16(-1, 0x0100, -1, 0x0504, -1, 0x0908, -1, 0x0d0c);
            let second = _mm_setr_epi16(-1, 0x0302, -1, 0x0706, -1, 0x0b0a, -1, 0x0f0e);
            let low_half = _mm512_castsi256_si512(_mm256_broadcastsi128_si256(first));
            let indices = _mm512_inserti64x4::<1>(low_half, _mm256_broadcastsi128_si256(second));
            _mm512_castsi512_ps(_mm512_shuffle_epi8(pairs, indices))
        }
    }
}
