//! One token type for each instruction set (ISA). Holding a token proves that the processor has that ISA.
//!
//! The GEMM uses the explicit operations on [`Simd::Vector`]. Every other kernel is a plain loop inside
//! [`Simd::vectorize`], which the compiler autovectorises without reordering any float arithmetic.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use isobit_ops::functions::Machine;

pub(crate) use isa::{Isa, with_simd};

/// The floats in a [`Simd::Vector`]. The number is the same on every ISA, so prepacked weights are too.
pub(crate) const LANES: usize = 16;

/// The bytes in a cache line.
pub(crate) const CACHE_LINE: usize = 64;

pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// [`LANES`] floats, in as many registers as that takes.
    type Vector: Copy;
    /// One float, broadcast to every lane of one register.
    type Splat: Copy;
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

    /// Converts bytes, read as signed, to floats.
    #[inline(always)]
    fn load_i8(self, src: &[u8; LANES]) -> Self::Vector {
        let mut floats = [0.0; LANES];
        for (float, &byte) in floats.iter_mut().zip(src) {
            *float = f32::from(byte as i8);
        }
        self.load(&floats)
    }

    /// `a * b + c`, for operands whose products are exact. An ISA may then fuse the operations or not.
    #[inline(always)]
    fn mul_add_exact(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        let mut products = [0.0; LANES];
        let mut factors = [0.0; LANES];
        self.store(a, &mut products);
        self.store(b, &mut factors);
        for (product, factor) in products.iter_mut().zip(factors) {
            *product *= factor;
        }
        self.add(self.load(&products), c)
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
