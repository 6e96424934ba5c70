//! GGUF blocks against f32 activations: a GEMV that dequantises in registers, and dequantising into a [`PanelBuffer`]
//! for the GEMM. In the GEMV a weight costs a mask, a conversion and two FMAs.

use isobit_core::Levels;
use isobit_ops::DOT_CHUNK;

use super::codes::{Coded, Lookahead, reload_from_here, unpack_quad, with_coding};
use super::layout::{Chunk, QuantisedPanel, WordRow};
use super::scales::Scales;
use super::{CHUNK, QUAD, RUN};
use crate::gemm::{NR, NR_VECTORS, PanelBuffer, full_tile_spans_panel};
use crate::simd::{LANES, Simd, signed_quants};

/// Undoes the factor of [`Simd::top_aligned_byte`].
const UNIT: f32 = 1.0 / (1 << 24) as f32;

impl QuantisedPanel<'_> {
    /// Fills `buffer` with the dequantised rows from `first_row` on. Both `first_row` and the buffer's number of rows
    /// are multiples of 32.
    pub(crate) fn pack<'b, S: Simd>(
        self,
        simd: S,
        first_row: usize,
        mut buffer: PanelBuffer<'b, S>,
    ) -> PanelBuffer<'b, S> {
        let mut scales = Scales::new();
        let mut chunks = self.chunks_from(first_row);
        let mut row = 0;
        while row < buffer.rows()
            && let Some(chunk) = chunks.next()
        {
            scales.decode(simd, self.format, chunk.headers, UNIT);
            let first_run = (first_row + row) % CHUNK / RUN;
            let runs = first_run..(CHUNK / RUN).min(first_run + (buffer.rows() - row) / RUN);
            let rows = runs.len() * RUN;
            buffer = with_coding!(self.format, |C| pack_runs::<S, C>(
                simd, chunk, &scales, runs, row, buffer
            ));
            row += rows;
        }
        buffer
    }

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

/// One quad of one vector's columns, ready to be dequantised.
#[derive(Clone, Copy)]
struct Quad<S: Simd> {
    quants: S::Words,
    scale: S::Vector,
    offset: S::Vector,
}

impl<S: Simd> Quad<S> {
    /// Quad number `quad` of run number `run` of a chunk, whose words are `codes`.
    #[inline(always)]
    fn load<C: Coded>(
        simd: S,
        codes: &[WordRow],
        scales: &Scales,
        [run, quad, vector]: [usize; 3],
    ) -> Self {
        let group = (run % (CHUNK / RUN) * RUN + quad * QUAD) / C::CODING.group_len;
        Self {
            quants: signed_quants(simd, C::CODING, unpack_quad::<S, C>(simd, codes, quad, vector)),
            scale: simd.load(&scales.scales[group][vector]),
            offset: simd.load(&scales.offsets[group][vector]),
        }
    }

    /// The weights of one of the quad's four rows. The product is exact, so only adding an offset rounds.
    #[inline(always)]
    fn row<C: Coded>(self, simd: S, row: usize) -> S::Vector {
        let quants = simd.top_aligned_byte(self.quants, row);
        if C::CODING.has_offset {
            simd.mul_add_exact(quants, self.scale, self.offset)
        } else {
            simd.mul(quants, self.scale)
        }
    }
}

/// Dequantises some runs of a chunk into `buffer`, from its row `first_row` on.
fn pack_runs<'b, S: Simd, C: Coded>(
    simd: S,
    chunk: Chunk<'_>,
    scales: &Scales,
    runs: std::ops::Range<usize>,
    first_row: usize,
    mut buffer: PanelBuffer<'b, S>,
) -> PanelBuffer<'b, S> {
    simd.vectorize(
        #[inline(always)]
        move || {
            for (first_row, run) in (first_row..).step_by(RUN).zip(runs) {
                let codes = &chunk.codes[run * C::CODING.bits..][..C::CODING.bits];
                for vector in 0..NR_VECTORS {
                    let mut rows = buffer.rows_of_vector::<RUN>(first_row, vector);
                    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                        let weights = Quad::load::<C>(simd, codes, scales, [run, quad, vector]);
                        for row in 0..QUAD {
                            simd.store(weights.row::<C>(simd, row), rows.get(quad * QUAD + row));
                        }
                    });
                }
            }
            buffer
        },
    )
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
                    for (total, sum) in totals.as_chunks_mut().0[first_vector..].iter_mut().zip(sums) {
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
                    *sum = simd.fma(simd.splat(a[quad * QUAD + row]), weights.row::<C>(simd, row), *sum);
                }
            }
        }
        sums
    }
}
