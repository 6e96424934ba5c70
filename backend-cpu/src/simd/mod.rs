//! One token type for each instruction set (ISA). Holding a token proves that the processor has that ISA.
//!
//! The GEMM uses the explicit operations on [`Simd::Vector`]. Every other kernel is a plain loop inside
//! [`Simd::vectorize`], which the compiler autovectorises without reordering any float arithmetic.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod byte_dot;
mod interleaved;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use isobit_ops::functions::Machine;

pub(crate) use byte_dot::{ByteDot, DotIsa, Vector, Words, signed_quants, with_byte_dot};
pub(crate) use interleaved::map_function;
pub(crate) use isa::{Isa, NamedIsa, with_simd};

/// The floats in a [`Simd::Vector`]. The number is the same on every ISA, so prepacked weights are too.
pub(crate) const LANES: usize = 16;

/// The bytes in a cache line.
pub(crate) const CACHE_LINE: usize = 64;

pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// [`LANES`] floats, in as many registers as that takes.
    type Vector: Copy;
    /// One float, broadcast to every lane of one register.
    type Splat: Copy;
    /// [`LANES`] words of 32 bits, in as many registers as that takes.
    type Words: Copy;
    /// The type of [`Self::MACHINE`].
    type Machine: Machine<Float = f32, Int = i32, Bool = bool>;
    /// Scalar arithmetic for autovectorised loops, with a hardware `fma` if the ISA has one.
    const MACHINE: Self::Machine;
    /// Entry `rows - 1` is the width, in vectors, of the widest GEMM tile of `rows` rows that fits the registers:
    /// 1, 2 or 4.
    const TILE_VECTORS: [usize; 6];

    /// Runs `work` in a function that is compiled with this ISA's target features, and is never inlined.
    ///
    /// Only code that is inlined into that function gets the features, so mark the closure `#[inline(always)]`, and
    /// every hot function that it calls.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    fn zero(self) -> Self::Vector;
    fn splat(self, x: f32) -> Self::Splat;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::Splat, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn load(self, src: &[f32; LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector, dst: &mut [f32; LANES]);
    /// Widens f16 values.
    fn load_f16(self, src: &[u16; LANES]) -> Self::Vector;
    /// Widens bf16 values that are stored in the lane order 0, 8, 1, 9, …, 7, 15. Each 32-bit word then holds lanes
    /// `j` and `j + 8`, so one shift and one mask widen the whole vector.
    fn load_bf16(self, src: &[u16; LANES]) -> Self::Vector;

    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, for operands whose products are exact. An ISA may then fuse the operations or not.
    fn mul_add_exact(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Converts bytes, read as signed, to floats.
    fn load_i8(self, src: &[u8; LANES]) -> Self::Vector;

    fn load_words(self, src: &[u32; LANES]) -> Self::Words;
    fn splat_word(self, word: u32) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, count: usize) -> Self::Words;
    /// Fills with zeros.
    fn shift_right(self, words: Self::Words, count: usize) -> Self::Words;
    /// Subtracts `value` from each byte, wrapping.
    fn sub_bytes(self, words: Self::Words, value: u8) -> Self::Words;
    /// Replaces each byte, which is below 16, by its entry in `table`.
    fn look_up_bytes(self, words: Self::Words, table: &[i8; 16]) -> Self::Words;
    /// Byte number `index` of each word, read as signed, times 2^24. Moving a byte to the top of its word takes one
    /// instruction, where extending its sign would take two.
    fn top_aligned_byte(self, words: Self::Words, index: usize) -> Self::Vector;
    /// Converts words, read as signed, to floats.
    fn convert(self, words: Self::Words) -> Self::Vector;

    /// The same vector, computed by this point and not before the previous one that was pinned. In a long unrolled
    /// kernel, the compiler would otherwise finish one accumulator before it starts the next, and spill their operands.
    fn pin(self, vector: Self::Vector) -> Self::Vector;
    /// As [`Self::pin`].
    fn pin_words(self, words: Self::Words) -> Self::Words;

    /// `a * (code * scale + offset) + sum`, where each code is a word of `src` under `mask`, and its product is exact.
    /// The result is [pinned](Self::pin).
    #[inline(always)]
    fn fma_masked(
        self,
        a: Self::Splat,
        src: &[u8; 4 * LANES],
        mask: u32,
        [scale, offset]: [Self::Vector; 2],
        sum: Self::Vector,
    ) -> Self::Vector {
        let codes =
            self.and(self.load_words(&bytemuck::pod_read_unaligned(src)), self.splat_word(mask));
        self.pin(self.fma(a, self.mul_add_exact(self.convert(codes), scale, offset), sum))
    }

    #[inline(always)]
    fn transpose_8x8(self, rows: [&[f32; 8]; 8]) -> [[f32; 8]; 8] {
        let mut columns = [[0.0; 8]; 8];
        for (i, row) in rows.iter().enumerate() {
            for (column, &value) in columns.iter_mut().zip(*row) {
                column[i] = value;
            }
        }
        columns
    }
}

/// The byte shuffle of 16 bytes for [`Simd::top_aligned_byte`]. An index with its top bit set writes a zero.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
const fn top_align_shuffle(index: usize) -> [u32; 4] {
    let first = ((index as u32) << 24) | 0x0080_8080;
    [first, first + (4 << 24), first + (8 << 24), first + (12 << 24)]
}

/// Prefetches a cache line into L1. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
    // SAFETY: a prefetch cannot fault, and every AArch64 processor has the instruction.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{}]",
            in(reg) _address,
            options(readonly, nostack, preserves_flags),
        );
    }
}

/// Defines [`Simd`] methods whose bodies are a few intrinsics. Each gets `self`, `#[inline(always)]` and an `unsafe`
/// block.
///
/// Every body has the same safety argument: the token proves that the instructions exist, and all memory is reached
/// through references of the size that the instruction touches.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $ty),*) $(-> $result)? {
            // SAFETY: see the macro's documentation.
            unsafe { $body }
        }
    )*};
}
use intrinsics;

/// Defines a function that passes one register through an empty instruction, for [`Simd::pin`].
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! pin_register {
    ($name:ident: $ty:ty, $class:ident, $feature:literal) => {
        #[target_feature(enable = $feature)]
        #[inline]
        #[allow(asm_sub_register, reason = "the register is named only in a comment")]
        fn $name(mut register: $ty) -> $ty {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {} */", inout($class) register, options(nomem, nostack, preserves_flags)) };
            register
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use pin_register;
