//! AVX2 with FMA and F16C. A [`Simd::Vector`] takes two of the 16 `ymm` registers.

use std::arch::x86_64::*;

use isobit_ops::functions::Scalar;

use super::{LANES, Simd, intrinsics, pin_register, top_align_shuffle};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        if present { Some(Self(())) } else { None }
    }
}

pin_register!(pin_floats: __m256, ymm_reg, "avx2");
pin_register!(pin_integers: __m256i, ymm_reg, "avx2");

/// This is assembly because the GEMV needs 15 of the 16 registers, and with intrinsics the compiler spills some.
#[target_feature(enable = "avx2,fma")]
#[inline]
fn fma_masked(
    a: __m256,
    src: &[u8; 4 * LANES],
    mask: u32,
    factors: [[__m256; 2]; 2],
    mut sum: [__m256; 2],
) -> [__m256; 2] {
    let [scale, offset] = factors;
    // SAFETY: the function has the features, and the instructions read only the 64 bytes of `src`.
    unsafe {
        std::arch::asm!(
            "vandps {weights}, {mask}, [{src}]",
            "vcvtdq2ps {weights}, {weights}",
            "vfmadd213ps {weights}, {scale_0}, {offset_0}",
            "vfmadd231ps {sum_0}, {a}, {weights}",
            "vandps {weights}, {mask}, [{src} + 32]",
            "vcvtdq2ps {weights}, {weights}",
            "vfmadd213ps {weights}, {scale_1}, {offset_1}",
            "vfmadd231ps {sum_1}, {a}, {weights}",
            weights = out(ymm_reg) _,
            a = in(ymm_reg) a,
            src = in(reg) src,
            mask = in(ymm_reg) _mm256_set1_epi32(mask as i32),
            scale_0 = in(ymm_reg) scale[0],
            scale_1 = in(ymm_reg) scale[1],
            offset_0 = in(ymm_reg) offset[0],
            offset_1 = in(ymm_reg) offset[1],
            sum_0 = inout(ymm_reg) sum[0],
            sum_1 = inout(ymm_reg) sum[1],
            options(readonly, nostack, preserves_flags),
        );
    }
    sum
}

impl Simd for Avx2 {
    type Vector = [__m256; 2];
    type Splat = __m256;
    type Words = [__m256i; 2];
    type Machine = Scalar<true>;
    const MACHINE: Self::Machine = Scalar;
    const TILE_VECTORS: [usize; 6] = [4, 2, 1, 1, 1, 1];

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn with_features<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the token proves that the features exist.
        unsafe { with_features(work) }
    }

    intrinsics! {
        fn zero() -> Self::Vector {
            [_mm256_setzero_ps(); 2]
        }

        fn splat(x: f32) -> __m256 {
            _mm256_set1_ps(x)
        }

        fn fma(a: __m256, b: Self::Vector, c: Self::Vector) -> Self::Vector {
            [_mm256_fmadd_ps(a, b[0], c[0]), _mm256_fmadd_ps(a, b[1], c[1])]
        }

        fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
            [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])]
        }

        fn load(src: &[f32; LANES]) -> Self::Vector {
            [_mm256_loadu_ps(src.as_ptr()), _mm256_loadu_ps(src[8..].as_ptr())]
        }

        fn store(vector: Self::Vector, dst: &mut [f32; LANES]) {
            _mm256_storeu_ps(dst.as_mut_ptr(), vector[0]);
            _mm256_storeu_ps(dst[8..].as_mut_ptr(), vector[1]);
        }

        fn load_f16(src: &[u16; LANES]) -> Self::Vector {
            let low = _mm_loadu_si128(src.as_ptr().cast());
            let high = _mm_loadu_si128(src[8..].as_ptr().cast());
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }

        fn load_bf16(src: &[u16; LANES]) -> Self::Vector {
            let pairs = _mm256_loadu_si256(src.as_ptr().cast());
            let low = _mm256_slli_epi32::<16>(pairs);
            let high = _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff));
            [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
        }

        fn load_i8(src: &[u8; LANES]) -> Self::Vector {
            let bytes = _mm_loadu_si128(src.as_ptr().cast());
            let low = _mm256_cvtepi8_epi32(bytes);
            let high = _mm256_cvtepi8_epi32(_mm_unpackhi_epi64(bytes, bytes));
            [_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)]
        }

        fn mul_add_exact(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
            [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])]
        }

        fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector {
            [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])]
        }

        fn load_words(src: &[u32; LANES]) -> Self::Words {
            [_mm256_loadu_si256(src.as_ptr().cast()), _mm256_loadu_si256(src[8..].as_ptr().cast())]
        }

        fn splat_word(word: u32) -> Self::Words {
            [_mm256_set1_epi32(word as i32); 2]
        }

        fn and(a: Self::Words, b: Self::Words) -> Self::Words {
            [_mm256_and_si256(a[0], b[0]), _mm256_and_si256(a[1], b[1])]
        }

        fn or(a: Self::Words, b: Self::Words) -> Self::Words {
            [_mm256_or_si256(a[0], b[0]), _mm256_or_si256(a[1], b[1])]
        }

        fn shift_left(words: Self::Words, count: usize) -> Self::Words {
            let count = _mm256_set1_epi32(count as i32);
            [_mm256_sllv_epi32(words[0], count), _mm256_sllv_epi32(words[1], count)]
        }

        fn shift_right(words: Self::Words, count: usize) -> Self::Words {
            let count = _mm256_set1_epi32(count as i32);
            [_mm256_srlv_epi32(words[0], count), _mm256_srlv_epi32(words[1], count)]
        }

        fn sub_bytes(words: Self::Words, value: u8) -> Self::Words {
            let value = _mm256_set1_epi8(value as i8);
            [_mm256_sub_epi8(words[0], value), _mm256_sub_epi8(words[1], value)]
        }

        fn look_up_bytes(words: Self::Words, table: &[i8; 16]) -> Self::Words {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            [_mm256_shuffle_epi8(table, words[0]), _mm256_shuffle_epi8(table, words[1])]
        }

        fn top_aligned_byte(words: Self::Words, index: usize) -> Self::Vector {
            let shuffle = _mm256_broadcastsi128_si256(_mm_loadu_si128(top_align_shuffle(index).as_ptr().cast()));
            let low = _mm256_shuffle_epi8(words[0], shuffle);
            let high = _mm256_shuffle_epi8(words[1], shuffle);
            [_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)]
        }

        fn pin(vector: Self::Vector) -> Self::Vector {
            [pin_floats(vector[0]), pin_floats(vector[1])]
        }

        fn pin_words(words: Self::Words) -> Self::Words {
            [pin_integers(words[0]), pin_integers(words[1])]
        }

        fn fma_masked(
            a: __m256, src: &[u8; 4 * LANES], mask: u32, factors: [Self::Vector; 2], sum: Self::Vector
        ) -> Self::Vector {
            fma_masked(a, src, mask, factors, sum)
        }

        fn convert(words: Self::Words) -> Self::Vector {
            [_mm256_cvtepi32_ps(words[0]), _mm256_cvtepi32_ps(words[1])]
        }

        fn transpose_8x8(rows: [&[f32; 8]; 8]) -> [[f32; 8]; 8] {
            // Rows i and i + 4 share a register, so that no shuffle has to cross a 128-bit lane.
            let mut columns = [[0.0; 8]; 8];
            for half in [0, 4] {
                let mut r = [_mm256_setzero_ps(); 4];
                for i in 0..4 {
                    r[i] = _mm256_loadu2_m128(rows[i + 4][half..].as_ptr(), rows[i][half..].as_ptr());
                }
                let low = [_mm256_unpacklo_ps(r[0], r[1]), _mm256_unpacklo_ps(r[2], r[3])];
                let high = [_mm256_unpackhi_ps(r[0], r[1]), _mm256_unpackhi_ps(r[2], r[3])];
                for (j, [a, b]) in [(half, low), (half + 2, high)] {
                    _mm256_storeu_ps(columns[j].as_mut_ptr(), _mm256_shuffle_ps::<0x44>(a, b));
                    _mm256_storeu_ps(columns[j + 1].as_mut_ptr(), _mm256_shuffle_ps::<0xee>(a, b));
                }
            }
            columns
        }
    }
}
