//! NEON. A [`Simd::Vector`] takes four of the 32 registers.

use std::arch::aarch64::*;
use std::arch::asm;

use isobit_ops::functions::Scalar;

use super::{LANES, Simd, intrinsics, pin_register, top_align_shuffle};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        if std::arch::is_aarch64_feature_detected!("neon") { Some(Self(())) } else { None }
    }
}

/// Widens eight f16 values. This is assembly because the intrinsic needs the optional fp16 extension, although the
/// instruction does not.
#[inline(always)]
fn widen_f16x8(halves: uint16x8_t) -> [float32x4_t; 2] {
    let low;
    let high;
    // SAFETY: every AArch64 processor has these instructions, and they touch only registers.
    unsafe {
        asm!(
            "fcvtl {low:v}.4s, {halves:v}.4h",
            "fcvtl2 {high:v}.4s, {halves:v}.8h",
            halves = in(vreg) halves,
            low = out(vreg) low,
            high = lateout(vreg) high,
            options(pure, nomem, nostack),
        );
    }
    [low, high]
}

/// An array of an expression's values for each of a vector's four registers.
macro_rules! each_register {
    (|$i:ident| $value:expr) => {
        [
            {
                let $i = 0;
                $value
            },
            {
                let $i = 1;
                $value
            },
            {
                let $i = 2;
                $value
            },
            {
                let $i = 3;
                $value
            },
        ]
    };
}
pub(super) use each_register;

pin_register!(pin_floats: float32x4_t, vreg, "neon");
pin_register!(pin_integers: uint32x4_t, vreg, "neon");

impl Simd for Neon {
    type Vector = [float32x4_t; 4];
    type Splat = float32x4_t;
    type Words = [uint32x4_t; 4];
    type Machine = Scalar<true>;
    const MACHINE: Self::Machine = Scalar;
    const TILE_VECTORS: [usize; 6] = [4, 2, 1, 1, 1, 1];

    #[inline(never)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics! {
        fn zero() -> Self::Vector {
            [vdupq_n_f32(0.0); 4]
        }

        fn splat(x: f32) -> float32x4_t {
            vdupq_n_f32(x)
        }

        fn fma(a: float32x4_t, b: Self::Vector, c: Self::Vector) -> Self::Vector {
            each_register!(|i| vfmaq_f32(c[i], a, b[i]))
        }

        fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
            each_register!(|i| vaddq_f32(a[i], b[i]))
        }

        fn load(src: &[f32; LANES]) -> Self::Vector {
            let vector = vld1q_f32_x4(src.as_ptr());
            [vector.0, vector.1, vector.2, vector.3]
        }

        fn store(vector: Self::Vector, dst: &mut [f32; LANES]) {
            vst1q_f32_x4(dst.as_mut_ptr(), float32x4x4_t(vector[0], vector[1], vector[2], vector[3]));
        }

        fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector {
            each_register!(|i| vmulq_f32(a[i], b[i]))
        }

        fn mul_add_exact(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
            each_register!(|i| vfmaq_f32(c[i], a[i], b[i]))
        }

        fn load_i8(src: &[u8; LANES]) -> Self::Vector {
            let bytes = vld1q_s8(src.as_ptr().cast());
            let low = vmovl_s8(vget_low_s8(bytes));
            let high = vmovl_high_s8(bytes);
            let words =
                [vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)];
            each_register!(|i| vcvtq_f32_s32(words[i]))
        }

        fn load_words(src: &[u32; LANES]) -> Self::Words {
            each_register!(|i| vld1q_u32(src[4 * i..].as_ptr()))
        }

        fn splat_word(word: u32) -> Self::Words {
            [vdupq_n_u32(word); 4]
        }

        fn and(a: Self::Words, b: Self::Words) -> Self::Words {
            each_register!(|i| vandq_u32(a[i], b[i]))
        }

        fn or(a: Self::Words, b: Self::Words) -> Self::Words {
            each_register!(|i| vorrq_u32(a[i], b[i]))
        }

        fn shift_left(words: Self::Words, count: usize) -> Self::Words {
            each_register!(|i| vshlq_u32(words[i], vdupq_n_s32(count as i32)))
        }

        fn shift_right(words: Self::Words, count: usize) -> Self::Words {
            each_register!(|i| vshlq_u32(words[i], vdupq_n_s32(-(count as i32))))
        }

        fn sub_bytes(words: Self::Words, value: u8) -> Self::Words {
            each_register!(|i| vreinterpretq_u32_u8(vsubq_u8(vreinterpretq_u8_u32(words[i]), vdupq_n_u8(value))))
        }

        fn look_up_bytes(words: Self::Words, table: &[i8; 16]) -> Self::Words {
            let table = vld1q_u8(table.as_ptr().cast());
            each_register!(|i| vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(words[i]))))
        }

        fn top_aligned_byte(words: Self::Words, index: usize) -> Self::Vector {
            let shuffle = vld1q_u8(top_align_shuffle(index).as_ptr().cast());
            let aligned = each_register!(|i| vqtbl1q_u8(vreinterpretq_u8_u32(words[i]), shuffle));
            each_register!(|i| vcvtq_f32_s32(vreinterpretq_s32_u8(aligned[i])))
        }

        fn pin(vector: Self::Vector) -> Self::Vector {
            each_register!(|i| pin_floats(vector[i]))
        }

        fn pin_words(words: Self::Words) -> Self::Words {
            each_register!(|i| pin_integers(words[i]))
        }

        fn convert(words: Self::Words) -> Self::Vector {
            each_register!(|i| vcvtq_f32_s32(vreinterpretq_s32_u32(words[i])))
        }

        fn load_f16(src: &[u16; LANES]) -> Self::Vector {
            let [a, b] = widen_f16x8(vld1q_u16(src.as_ptr()));
            let [c, d] = widen_f16x8(vld1q_u16(src[8..].as_ptr()));
            [a, b, c, d]
        }

        fn load_bf16(src: &[u16; LANES]) -> Self::Vector {
            let first = vld1q_u16(src.as_ptr());
            let second = vld1q_u16(src[8..].as_ptr());
            let zero = vdupq_n_u16(0);
            // `trn1` puts 16 zero bits below each even element, and `trn2` below each odd one.
            [
                vreinterpretq_f32_u16(vtrn1q_u16(zero, first)),
                vreinterpretq_f32_u16(vtrn1q_u16(zero, second)),
                vreinterpretq_f32_u16(vtrn2q_u16(zero, first)),
                vreinterpretq_f32_u16(vtrn2q_u16(zero, second)),
            ]
        }
    }
}
