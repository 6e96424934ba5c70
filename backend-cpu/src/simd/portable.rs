//! The fallback without intrinsics. Its `fma` is in software, except on AArch64, which always has the instruction.
//!
//! The kernels for GGUF blocks are unrolled, so what they repeat stays out of line, to keep the code small.

use isobit_core::float::{widen_bf16, widen_f16};
use isobit_ops::functions::{Machine, Scalar};

use super::{LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

fn map_bytes(mut words: [u32; LANES], change: impl Fn(u8) -> u8) -> [u32; LANES] {
    for byte in bytemuck::bytes_of_mut(&mut words) {
        *byte = change(*byte);
    }
    words
}

impl Simd for Portable {
    type Vector = [f32; LANES];
    type Splat = f32;
    type Words = [u32; LANES];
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

    #[cfg_attr(not(target_arch = "aarch64"), inline(never))]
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

    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        std::array::from_fn(|j| a[j] * b[j])
    }

    #[inline(never)]
    fn mul_add_exact(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        self.add(self.mul(a, b), c)
    }

    fn load_i8(self, src: &[u8; LANES]) -> Self::Vector {
        src.map(|byte| f32::from(byte as i8))
    }

    fn load_words(self, src: &[u32; LANES]) -> Self::Words {
        *src
    }

    fn splat_word(self, word: u32) -> Self::Words {
        [word; LANES]
    }

    #[inline(never)]
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words {
        std::array::from_fn(|j| a[j] & b[j])
    }

    #[inline(never)]
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words {
        std::array::from_fn(|j| a[j] | b[j])
    }

    #[inline(never)]
    fn shift_left(self, words: Self::Words, count: usize) -> Self::Words {
        words.map(|word| word << count)
    }

    #[inline(never)]
    fn shift_right(self, words: Self::Words, count: usize) -> Self::Words {
        words.map(|word| word >> count)
    }

    #[inline(never)]
    fn sub_bytes(self, words: Self::Words, value: u8) -> Self::Words {
        map_bytes(words, |byte| byte.wrapping_sub(value))
    }

    #[inline(never)]
    fn look_up_bytes(self, words: Self::Words, table: &[i8; 16]) -> Self::Words {
        map_bytes(words, |byte| table[usize::from(byte % 16)] as u8)
    }

    #[inline(never)]
    fn top_aligned_byte(self, words: Self::Words, index: usize) -> Self::Vector {
        self.convert(words.map(|word| word >> (8 * index) << 24))
    }

    fn pin(self, vector: Self::Vector) -> Self::Vector {
        vector
    }

    fn pin_words(self, words: Self::Words) -> Self::Words {
        words
    }

    fn convert(self, words: Self::Words) -> Self::Vector {
        words.map(|word| word as i32 as f32)
    }

    fn load_f16(self, src: &[u16; LANES]) -> Self::Vector {
        src.map(widen_f16)
    }

    fn load_bf16(self, src: &[u16; LANES]) -> Self::Vector {
        std::array::from_fn(|j| widen_bf16(src[j % 8 * 2 + j / 8]))
    }
}
