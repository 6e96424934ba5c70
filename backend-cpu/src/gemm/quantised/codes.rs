//! Unpacking codes, and the codings as types for the kernels to be generic over.

use std::sync::atomic::{Ordering, compiler_fence};

use isobit_core::{BlockFormat, Coding};

use super::layout::{WordRow, low_bits_of_bytes};
use crate::simd::{CACHE_LINE, LANES, Simd, prefetch};

/// A [`Coding`] that is known when a kernel is compiled.
pub(super) trait Coded {
    const CODING: Coding;
}

/// Declares a type for each coding, named after one of the formats that have it.
macro_rules! codings {
    ($($name:ident)*) => {$(
        pub(super) struct $name;

        impl Coded for $name {
            const CODING: Coding = BlockFormat::$name.coding();
        }
    )*};
}

codings!(Q8_0 Q4_0 Q5_0 Q2K Q3K Q4K Q5K Q6K);

pub(super) struct Iq4;

impl Coded for Iq4 {
    const CODING: Coding = BlockFormat::IQ4NL.coding();
}

/// Evaluates an expression with `$coded` naming the [`Coded`] type of a format.
macro_rules! with_coding {
    ($format:expr, |$coded:ident| $body:expr) => {
        with_coding!(
            $format, $coded, $body,
            Q8_0: Q8_0, Q4_0: Q4_0, Q5_0: Q5_0, Q2K: Q2K, Q3K: Q3K, Q4K: Q4K | Q4_1, Q5K: Q5K | Q5_1, Q6K: Q6K,
            Iq4: IQ4NL | IQ4XS
        )
    };
    ($format:expr, $coded:ident, $body:expr, $($ty:ident: $($name:ident)|+),*) => {
        match $format {$(
            $(isobit_core::BlockFormat::$name)|+ => {
                type $coded = super::codes::$ty;
                $body
            }
        )*}
    };
}
pub(super) use with_coding;

/// The codes of one quad of a run, for the columns of one vector.
#[inline(always)]
pub(super) fn unpack_quad<S: Simd, C: Coded>(
    simd: S,
    run: &[WordRow],
    quad: usize,
    vector: usize,
) -> S::Words {
    let bits = C::CODING.bits;
    let word = quad * bits / 8;
    let shift = quad * bits % 8;
    let low = simd.load_words(&run[word].as_chunks().0[vector]);
    if bits == 8 {
        return low;
    }
    let low_mask = low_bits_of_bytes(bits.min(8 - shift));
    let low = simd.and(simd.shift_right(low, shift), simd.splat_word(low_mask));
    if shift + bits <= 8 {
        return low;
    }
    let high = simd.load_words(&run[word + 1].as_chunks().0[vector]);
    let high_mask = low_bits_of_bytes(bits) ^ low_mask;
    simd.or(low, simd.and(simd.shift_left(high, 8 - shift), simd.splat_word(high_mask)))
}

/// Stops the compiler from reusing earlier loads. It would spill what they gave, which costs more than loading again.
#[inline(always)]
pub(super) fn reload_from_here() {
    compiler_fence(Ordering::SeqCst);
}

/// Prefetches a stream of weights at an even pace, while kernels work through the chunk before.
pub(super) struct Lookahead {
    address: *const u8,
    stride: usize,
}

impl Lookahead {
    /// The prefetches for each quad of a tile `vectors` wide. They cover its codes, and its share of the headers.
    #[inline(always)]
    const fn per_quad<C: Coded>(vectors: usize) -> usize {
        (vectors * LANES * (C::CODING.bits + 1) / 2).div_ceil(CACHE_LINE)
    }

    /// For a tile that prefetches `len` bytes from `start` on, over `quads` quads.
    #[inline(always)]
    pub(super) fn new<C: Coded>(
        start: *const u8,
        len: usize,
        quads: usize,
        vectors: usize,
    ) -> Self {
        Self { address: start, stride: len.div_ceil(quads * Self::per_quad::<C>(vectors)) }
    }

    /// Does one quad's prefetches.
    #[inline(always)]
    pub(super) fn advance<C: Coded>(&mut self, vectors: usize) {
        for _ in 0..Self::per_quad::<C>(vectors) {
            prefetch(self.address);
            self.address = self.address.wrapping_add(self.stride);
        }
    }
}
