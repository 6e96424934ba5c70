//! No intrinsics: runs anywhere, with `fma` in software unless every processor of the kind has it.

use isobit_core::float::{widen_bf16, widen_f16};
use isobit_ops::functions::{Machine, Scalar};

use super::{Simd, WIDTH};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Simd for Portable {
    type Row = [f32; WIDTH];
    type Splat = f32;
    type Machine = Scalar<{ cfg!(target_arch = "aarch64") }>;
    const MACHINE: Self::Machine = Scalar;
    const PANELS: [usize; 6] = [1; 6];

    #[inline(never)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn zero(self) -> Self::Row {
        [0.0; WIDTH]
    }

    fn splat(self, x: f32) -> f32 {
        x
    }

    fn fma(self, a: f32, b: Self::Row, c: Self::Row) -> Self::Row {
        std::array::from_fn(|j| Self::MACHINE.fma(a, b[j], c[j]))
    }

    fn add(self, a: Self::Row, b: Self::Row) -> Self::Row {
        std::array::from_fn(|j| a[j] + b[j])
    }

    fn load(self, from: &[f32; WIDTH]) -> Self::Row {
        *from
    }

    fn store(self, row: Self::Row, to: &mut [f32; WIDTH]) {
        *to = row;
    }

    fn load_f16(self, from: &[u16; WIDTH]) -> Self::Row {
        from.map(widen_f16)
    }

    fn load_bf16(self, from: &[u16; WIDTH]) -> Self::Row {
        std::array::from_fn(|j| widen_bf16(from[j % 8 * 2 + j / 8]))
    }
}
