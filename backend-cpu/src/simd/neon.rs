//! NEON. A [`Simd::Vector`] takes four of the 32 registers.

use std::arch::aarch64::*;
use std::arch::asm;

use isobit_ops::functions::Scalar;

use super::{LANES, Simd, intrinsics};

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

impl Simd for Neon {
    type Vector = [float32x4_t; 4];
    type Splat = float32x4_t;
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
            [
                vfmaq_f32(c[0], a, b[0]),
                vfmaq_f32(c[1], a, b[1]),
                vfmaq_f32(c[2], a, b[2]),
                vfmaq_f32(c[3], a, b[3]),
            ]
        }

        fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
            [
                vaddq_f32(a[0], b[0]),
                vaddq_f32(a[1], b[1]),
                vaddq_f32(a[2], b[2]),
                vaddq_f32(a[3], b[3]),
            ]
        }

        fn load(src: &[f32; LANES]) -> Self::Vector {
            let vector = vld1q_f32_x4(src.as_ptr());
            [vector.0, vector.1, vector.2, vector.3]
        }

        fn store(vector: Self::Vector, dst: &mut [f32; LANES]) {
            vst1q_f32_x4(dst.as_mut_ptr(), float32x4x4_t(vector[0], vector[1], vector[2], vector[3]));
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
