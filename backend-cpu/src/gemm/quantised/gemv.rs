//! GGUF blocks against one row of f32 activations. A weight is dequantised in registers, and costs a mask, a conversion
//! and two FMAs.

use isobit_core::Levels;
use isobit_ops::DOT_CHUNK;

use super::codes::{Coded, Lookahead, reload_from_here, unpack_quad, with_coding};
use super::dequantise::{Quad, UNIT};
use super::layout::{Chunk, QuantisedPanel, WordRow};
use super::scales::Scales;
use super::{CHUNK, QUAD, RUN};
use crate::gemm::{NR, NR_VECTORS, full_tile_spans_panel};
use crate::simd::{LANES, Simd};

impl QuantisedPanel<'_> {
    /// The product of the row vector `a` with the panel, by rule 3 (dot product).
    pub(crate) fn gemv<S: Simd>(self, simd: S, a: &[f32]) -> [f32; NR] {
        with_coding!(self.format, |C| {
            if const { matches!(C::CODING.levels, Levels::Table) } {
                return self.gemv_as::<S, C, false>(simd, a);
            }
            let totals = self.gemv_as::<S, C, true>(simd, a);
            if const { !C::CODING.has_offset } && totals.iter().any(|total| total.is_nan()) {
                return self.gemv_as::<S, C, false>(simd, a);
            }
            totals
        })
    }

    /// With `IN_PLACE`, a zero point is applied as an offset of minus itself times the scale. That is exact, apart
    /// from the sign of a weight of zero, which rule 3 never shows, and from an infinite scale, which gives NaN.
    fn gemv_as<S: Simd, C: Coded, const IN_PLACE: bool>(self, simd: S, a: &[f32]) -> [f32; NR] {
        let mut scales = Scales::new();
        let mut totals = [0.0; NR];
        for (chunk, a) in self.chunks_from(0).zip(a.chunks(CHUNK)) {
            scales.decode(simd, self.format, chunk.headers, if IN_PLACE { 1.0 } else { UNIT });
            // Four registers of accumulators hide the latency of an FMA, and leave room for their scales and offsets.
            if const { full_tile_spans_panel::<S>() } {
                gemv_chunk::<S, C, 4, IN_PLACE>(simd, chunk, &scales, a, &mut totals);
            } else {
                gemv_chunk::<S, C, 2, IN_PLACE>(simd, chunk, &scales, a, &mut totals);
            }
        }
        totals
    }
}

/// Adds a chunk's products with `a` to `totals`, for `VECTORS` vectors of columns at a time.
fn gemv_chunk<S: Simd, C: Coded, const VECTORS: usize, const IN_PLACE: bool>(
    simd: S,
    chunk: Chunk<'_>,
    scales: &Scales,
    a: &[f32],
    totals: &mut [f32; NR],
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            let quads = a.len() / QUAD * (NR_VECTORS / VECTORS);
            let next = chunk.prefetch_start();
            let mut lookahead = Lookahead::new::<C>(next, chunk.bytes.len(), quads, VECTORS);

            for first_vector in (0..NR_VECTORS / VECTORS).map(|tile| tile * VECTORS) {
                for (first_run, a) in (0..).step_by(DOT_CHUNK / RUN).zip(a.chunks(DOT_CHUNK)) {
                    let mut sums = [simd.zero(); VECTORS];
                    for (run, a) in (first_run..).zip(a.as_chunks::<RUN>().0) {
                        let tile = RunTile { simd, chunk, scales, run, first_vector, a };
                        sums = if IN_PLACE {
                            tile.add_in_place::<C, VECTORS>(sums, &mut lookahead)
                        } else {
                            tile.add_unpacked::<C, VECTORS>(sums, &mut lookahead)
                        };
                    }
                    for (total, sum) in
                        totals.as_chunks_mut().0[first_vector..].iter_mut().zip(sums)
                    {
                        simd.store(simd.add(simd.load(total), sum), total);
                    }
                }
            }
        },
    );
}

/// The GEMV's work on one run of a chunk, for the vectors of columns from `first_vector` on.
struct RunTile<'a, S> {
    simd: S,
    chunk: Chunk<'a>,
    scales: &'a Scales,
    run: usize,
    first_vector: usize,
    a: &'a [f32; RUN],
}

impl<S: Simd> RunTile<'_, S> {
    /// A load that starts `row` bytes late brings that row's byte to the bottom of each word. A mask then leaves its
    /// code, times a power of two that the scale undoes. Shifts and shuffles would compete with the FMAs for their
    /// ports, so only a code that spans two words takes those.
    #[inline(always)]
    fn add_in_place<C: Coded, const VECTORS: usize>(
        self,
        mut sums: [S::Vector; VECTORS],
        lookahead: &mut Lookahead,
    ) -> [S::Vector; VECTORS] {
        let Self { simd, chunk, scales, run, first_vector, a } = self;
        let Levels::Linear(zero_point) = C::CODING.levels else { unreachable!() };
        let bits = C::CODING.bits;
        let words = &chunk.codes[run * bits..][..bits];
        let bytes = &chunk.bytes[run * size_of_val(words)..][..size_of_val(words) + QUAD];

        let mut offsets = [simd.zero(); VECTORS];
        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            reload_from_here();
            lookahead.advance::<C>(VECTORS);
            let group = (run % (CHUNK / RUN) * RUN + quad * QUAD) / C::CODING.group_len;
            let shift = quad * bits % 8;
            let spans_words = shift + bits > 8;
            let unit = if spans_words { UNIT } else { 1.0 / (1 << shift) as f32 };
            let mut quad_scales = [simd.zero(); VECTORS];
            for vector in 0..VECTORS {
                let scale = simd.load(&scales.scales[group][first_vector + vector]);
                quad_scales[vector] = simd.mul(scale, simd.load(&[unit; LANES]));
                if (quad * QUAD).is_multiple_of(C::CODING.group_len) {
                    offsets[vector] = if C::CODING.has_offset {
                        simd.load(&scales.offsets[group][first_vector + vector])
                    } else {
                        simd.mul(scale, simd.load(&[-f32::from(zero_point); LANES]))
                    };
                }
            }

            if spans_words {
                for vector in 0..VECTORS {
                    let codes = unpack_quad::<S, C>(simd, words, quad, first_vector + vector);
                    for row in 0..QUAD {
                        let codes = simd.top_aligned_byte(codes, row);
                        let weights = simd.mul_add_exact(codes, quad_scales[vector], offsets[vector]);
                        sums[vector] = simd.pin(simd.fma(simd.splat(a[quad * QUAD + row]), weights, sums[vector]));
                    }
                }
            } else {
                let mask = ((1 << bits) - 1) << shift;
                for row in 0..QUAD {
                    let a = simd.splat(a[quad * QUAD + row]);
                    let vectors = bytes[quad * bits / 8 * size_of::<WordRow>() + row..].as_chunks().0;
                    for vector in 0..VECTORS {
                        let factors = [quad_scales[vector], offsets[vector]];
                        sums[vector] = simd.fma_masked(a, &vectors[first_vector + vector], mask, factors, sums[vector]);
                    }
                }
            }
        });
        sums
    }

    /// Dequantises just as rule 2 (storage types) does, for any coding.
    #[inline(always)]
    fn add_unpacked<C: Coded, const VECTORS: usize>(
        self,
        mut sums: [S::Vector; VECTORS],
        lookahead: &mut Lookahead,
    ) -> [S::Vector; VECTORS] {
        let Self { simd, chunk, scales, run, first_vector, a } = self;
        let codes = &chunk.codes[run * C::CODING.bits..][..C::CODING.bits];
        for quad in 0..RUN / QUAD {
            lookahead.advance::<C>(VECTORS);
            for (vector, sum) in (first_vector..).zip(&mut sums) {
                let weights = Quad::load::<C>(simd, codes, scales, [run, quad, vector]);
                for row in 0..QUAD {
                    *sum = simd.fma(
                        simd.splat(a[quad * QUAD + row]),
                        weights.row::<C>(simd, row),
                        *sum,
                    );
                }
            }
        }
        sums
    }
}
