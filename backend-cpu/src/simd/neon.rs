//! NEON. A row is four of its 32 registers.

use std::arch::aarch64::*;
use std::arch::asm;

use isobit_ops::functions::Scalar;

use super::{Simd, WIDTH, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

/// Widens eight f16 values. The intrinsic for this needs the optional fp16 extension; the
/// instruction does not.
#[inline(always)]
fn widen(halves: uint16x8_t) -> [float32x4_t; 2] {
    let (low, high);
    // SAFETY: base instructions on registers alone.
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
    type Row = [float32x4_t; 4];
    type Splat = float32x4_t;
    type Machine = Scalar<true>;
    const MACHINE: Self::Machine = Scalar;
    const PANELS: [usize; 6] = [4, 2, 1, 1, 1, 1];

    #[inline(never)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics! {
        fn zero() -> Self::Row {
            [vdupq_n_f32(0.0); 4]
        }

        fn splat(x: f32) -> float32x4_t {
            vdupq_n_f32(x)
        }

        fn fma(a: float32x4_t, b: Self::Row, c: Self::Row) -> Self::Row {
            [vfmaq_f32(c[0], a, b[0]), vfmaq_f32(c[1], a, b[1]), vfmaq_f32(c[2], a, b[2]), vfmaq_f32(c[3], a, b[3])]
        }

        fn add(a: Self::Row, b: Self::Row) -> Self::Row {
            [vaddq_f32(a[0], b[0]), vaddq_f32(a[1], b[1]), vaddq_f32(a[2], b[2]), vaddq_f32(a[3], b[3])]
        }

        fn load(from: &[f32; WIDTH]) -> Self::Row {
            let row = vld1q_f32_x4(from.as_ptr());
            [row.0, row.1, row.2, row.3]
        }

        fn store(row: Self::Row, to: &mut [f32; WIDTH]) {
            vst1q_f32_x4(to.as_mut_ptr(), float32x4x4_t(row[0], row[1], row[2], row[3]));
        }

        fn load_f16(from: &[u16; WIDTH]) -> Self::Row {
            let ([a, b], [c, d]) = (widen(vld1q_u16(from.as_ptr())), widen(vld1q_u16(from[8..].as_ptr())));
            [a, b, c, d]
        }

        fn load_bf16(from: &[u16; WIDTH]) -> Self::Row {
            let (first, second, zero) = (vld1q_u16(from.as_ptr()), vld1q_u16(from[8..].as_ptr()), vdupq_n_u16(0));
            [
                vreinterpretq_f32_u16(vtrn1q_u16(zero, first)),
                vreinterpretq_f32_u16(vtrn1q_u16(zero, second)),
                vreinterpretq_f32_u16(vtrn2q_u16(zero, first)),
                vreinterpretq_f32_u16(vtrn2q_u16(zero, second)),
            ]
        }
    }
}
