//! One token type for each instruction set. Holding a token proves that the processor has it.
//!
//! Matrix products use the explicit [`Simd::Row`] operations. Everything else is a plain loop inside
//! [`Simd::vectorize`], which the compiler widens without reordering any float arithmetic.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use isobit_core::{Error, ErrorKind, Result};
use isobit_ops::functions::Machine;

/// The number of floats in a [`Simd::Row`], and so of columns in a packed panel, on every ISA.
pub(crate) const WIDTH: usize = 16;

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;

pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// [`WIDTH`] floats, in as many registers as that takes.
    type Row: Copy;
    /// One float in every lane of a register.
    type Splat: Copy;
    type Machine: Machine<Float = f32, Int = i32, Bool = bool>;
    /// Scalar arithmetic with the best `fma` there is.
    const MACHINE: Self::Machine;
    /// For tiles of 1 to 6 rows, how many panels side by side fit the registers: 1, 2 or 4.
    const PANELS: [usize; 6];

    /// Runs `work` in a function compiled for this ISA. Mark the closure `#[inline(always)]`.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    fn zero(self) -> Self::Row;
    fn splat(self, x: f32) -> Self::Splat;
    fn fma(self, a: Self::Splat, b: Self::Row, c: Self::Row) -> Self::Row;
    fn add(self, a: Self::Row, b: Self::Row) -> Self::Row;
    fn load(self, from: &[f32; WIDTH]) -> Self::Row;
    fn store(self, row: Self::Row, to: &mut [f32; WIDTH]);
    fn load_f16(self, from: &[u16; WIDTH]) -> Self::Row;
    /// Columns `j` and `j + 8` are neighbours in `from`, so a shift and a mask widen a whole row.
    fn load_bf16(self, from: &[u16; WIDTH]) -> Self::Row;

    /// Signed bytes as floats.
    #[inline(always)]
    fn load_i8(self, from: &[u8; WIDTH]) -> Self::Row {
        let mut wide = [0.0; WIDTH];
        for (wide, &byte) in wide.iter_mut().zip(from) {
            *wide = f32::from(byte as i8);
        }
        self.load(&wide)
    }

    /// `a * b + c`, where each product is exact, so that it does not matter whether this is fused.
    #[inline(always)]
    fn fma_rows(self, a: Self::Row, b: Self::Row, c: Self::Row) -> Self::Row {
        let (mut left, mut right) = ([0.0; WIDTH], [0.0; WIDTH]);
        self.store(a, &mut left);
        self.store(b, &mut right);
        for (left, right) in left.iter_mut().zip(right) {
            *left *= right;
        }
        self.add(self.load(&left), c)
    }

    #[inline(always)]
    fn transpose(self, rows: [&[f32; 8]; 8]) -> [[f32; 8]; 8] {
        let mut columns = [[0.0; 8]; 8];
        for (i, row) in rows.iter().enumerate() {
            for (column, &value) in columns.iter_mut().zip(*row) {
                column[i] = value;
            }
        }
        columns
    }
}

/// Starts to fetch a cache line. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(_address: *const u8) {
    // SAFETY: a hint, which reads nothing, and which every processor of the kind has.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Isa {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

/// Evaluates an expression with `$simd` bound to the token inside an [`Isa`].
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            $crate::simd::Isa::Portable($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

impl Isa {
    /// Best first.
    pub(crate) const NAMES: [&str; 4] = ["avx512", "avx2", "neon", "scalar"];

    pub(crate) fn best() -> Self {
        Self::NAMES.into_iter().find_map(Self::detect).unwrap_or(Self::Portable(portable::Portable))
    }

    pub(crate) fn named(name: &str) -> Result<Self> {
        isobit_core::ensure!(
            Self::NAMES.contains(&name),
            "unknown ISA `{name}`; use {}",
            Self::NAMES.join(", ")
        );
        Self::detect(name).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, format!("this processor lacks {name}"))
        })
    }

    fn detect(name: &str) -> Option<Self> {
        match name {
            "scalar" => Some(Self::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            "avx2" => avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            "avx512" => avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            "neon" => neon::Neon::detect().map(Self::Neon),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }
}

/// Methods that are each a few intrinsics.
///
/// The token proves that the instructions exist, and all memory is reached through references of
/// the size that the instruction touches. That is the safety argument for every body.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $ty),*) $(-> $result)? {
            // SAFETY: see the macro.
            unsafe { $body }
        }
    )*};
}
use intrinsics;
