//! The fallback without intrinsics. Its `fma` is in software, except on AArch64, which always has the instruction.

use isobit_core::float::{widen_bf16, widen_f16};
use isobit_ops::functions::{Machine, Scalar};

use super::{LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Simd for Portable {
    type Vector = [f32; LANES];
    type Splat = f32;
    type Machine = Scalar<{ cfg!(target_arch = "aarch64") }>;
    const MACHINE: Self::Machine = Scalar;
    const TILE_VECTORS: [usize; 6] = [1; 6];

    #[inline(never)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn zero(self) -> Self::Vector {
        [0.0; LANES]
    }

    fn splat(self, x: f32) -> f32 {
        x
    }

    fn fma(self, a: f32, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        std::array::from_fn(|j| Self::MACHINE.fma(a, b[j], c[j]))
    }

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        std::array::from_fn(|j| a[j] + b[j])
    }

    fn load(self, src: &[f32; LANES]) -> Self::Vector {
        *src
    }

    fn store(self, vector: Self::Vector, dst: &mut [f32; LANES]) {
        *dst = vector;
    }

    fn load_f16(self, src: &[u16; LANES]) -> Self::Vector {
        src.map(widen_f16)
    }

    fn load_bf16(self, src: &[u16; LANES]) -> Self::Vector {
        std::array::from_fn(|j| widen_bf16(src[j % 8 * 2 + j / 8]))
    }
}
