//! Dot products of bytes, for rule 10 (int8 activations). These instructions are extensions of their own, so they have
//! tokens of their own.
//!
//! A lane is one column of the weights, and its word holds that column's codes for four steps of `k`: a *quad*. Each
//! step multiplies those by the four quants of one row of activations, which every lane shares. The sums are exact
//! integers, so how an ISA reaches them cannot change a bit.
//!
//! Most of the instructions want unsigned weights. They multiply the codes, and a sum starts at minus the zero point
//! times the sum of the activations' quants. That start is computed once, when a row is quantised.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod vnni;

use isobit_core::{Coding, Levels};

use super::Simd;
#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;
use super::portable::Portable;
#[cfg(target_arch = "aarch64")]
pub(super) use neon::NeonDot;
#[cfg(target_arch = "x86_64")]
pub(super) use vnni::{Vnni256, Vnni512};

pub(crate) type Words<D> = <<D as ByteDot>::Simd as Simd>::Words;
pub(crate) type Vector<D> = <<D as ByteDot>::Simd as Simd>::Vector;

/// Every method is inlined with a constant [`Coding`], so its branches on that cost nothing.
pub(crate) trait ByteDot: Copy + Send + Sync + 'static {
    type Simd: Simd;
    /// The widths, in vectors, of the tiles of 1, 2 and 4 rows.
    const TILE_VECTORS: [usize; 3];

    fn simd(self) -> Self::Simd;

    /// As [`Simd::vectorize`], with this extension too.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    /// The word that each lane of a group's sum starts at. `pair_sums` are the sums of the activations' quants that are
    /// in the first half of their quads, and in the second half.
    fn start(coding: Coding, pair_sums: [i32; 2]) -> u32;

    /// A quad of codes, in the form that [`Self::accumulate`] takes.
    fn weights(self, coding: Coding, codes: Words<Self>) -> Words<Self>;

    /// Adds the products of a quad of weights with a quad of activations.
    fn accumulate(
        self,
        coding: Coding,
        sums: Words<Self>,
        weights: Words<Self>,
        quants: u32,
    ) -> Words<Self>;

    /// A group's sum of products of quants, as floats. `quant_sum` is the sum of the activations' quants.
    #[inline(always)]
    fn finish(self, _coding: Coding, sums: Words<Self>, _quant_sum: f32) -> Vector<Self> {
        self.simd().convert(sums)
    }
}

/// The quants that a quad of codes stands for, as signed bytes.
#[inline(always)]
pub(crate) fn signed_quants<S: Simd>(simd: S, coding: Coding, codes: S::Words) -> S::Words {
    match coding.levels {
        Levels::Linear(0) => codes,
        Levels::Linear(zero_point) => simd.sub_bytes(codes, zero_point),
        Levels::Table => simd.look_up_bytes(codes, &Levels::TABLE),
    }
}

/// The token of a [`ByteDot`] that this processor has.
#[derive(Clone, Copy)]
pub(crate) enum DotIsa {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Vnni256Vex(Vnni256<true>),
    #[cfg(target_arch = "x86_64")]
    Vnni256Evex(Vnni256<false>),
    #[cfg(target_arch = "x86_64")]
    Vnni512(Vnni512),
    #[cfg(target_arch = "aarch64")]
    Neon(NeonDot<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(NeonDot<true>),
}

/// Evaluates an expression with `$dot` bound to the token inside a [`DotIsa`].
macro_rules! with_byte_dot {
    ($isa:expr, |$dot:ident| $body:expr) => {
        match $isa {
            $crate::simd::DotIsa::Portable($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::DotIsa::Avx2($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::DotIsa::Vnni256Vex($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::DotIsa::Vnni256Evex($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::DotIsa::Vnni512($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::DotIsa::Neon($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::DotIsa::NeonDot($dot) => $body,
        }
    };
}
pub(crate) use with_byte_dot;
