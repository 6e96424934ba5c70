//! GGUF blocks against f32 activations: a GEMV that dequantises in registers, and dequantising into a [`PanelBuffer`]
//! for the GEMM. A weight costs a byte shuffle, a conversion and an FMA, and in the GEMV one more FMA.

use isobit_ops::DOT_CHUNK;

use super::codes::{Coded, Lookahead, unpack_quad, with_coding};
use super::layout::{Chunk, QuantisedPanel, WordRow};
use super::scales::Scales;
use super::{CHUNK, QUAD, RUN};
use crate::gemm::{NR, NR_VECTORS, PanelBuffer, full_tile_spans_panel};
use crate::simd::{Simd, signed_quants};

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
        let mut scales = Scales::new();
        let mut totals = [0.0; NR];
        for (chunk, a) in self.chunks_from(0).zip(a.chunks(CHUNK)) {
            scales.decode(simd, self.format, chunk.headers, UNIT);
            // Four registers of accumulators hide the latency of an FMA, and leave room for their scales and offsets.
            with_coding!(self.format, |C| {
                if const { full_tile_spans_panel::<S>() } {
                    gemv_chunk::<S, C, 4>(simd, chunk, &scales, a, &mut totals);
                } else {
                    gemv_chunk::<S, C, 2>(simd, chunk, &scales, a, &mut totals);
                }
            });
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
fn gemv_chunk<S: Simd, C: Coded, const VECTORS: usize>(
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
            let next = chunk.bytes.as_ptr_range().end;
            let mut lookahead = Lookahead::new::<C>(next, chunk.bytes.len(), quads, VECTORS);

            for first_vector in (0..NR_VECTORS / VECTORS).map(|tile| tile * VECTORS) {
                for (first_run, a) in (0..).step_by(DOT_CHUNK / RUN).zip(a.chunks(DOT_CHUNK)) {
                    let mut sums = [simd.zero(); VECTORS];
                    for (run, a) in (first_run..).zip(a.as_chunks::<RUN>().0) {
                        let codes = &chunk.codes[run * C::CODING.bits..][..C::CODING.bits];
                        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                            lookahead.advance::<C>(VECTORS);
                            for (vector, sum) in (first_vector..).zip(&mut sums) {
                                let weights = Quad::load::<C>(simd, codes, scales, [run, quad, vector]);
                                for row in 0..QUAD {
                                    let a = simd.splat(a[quad * QUAD + row]);
                                    *sum = simd.fma(a, weights.row::<C>(simd, row), *sum);
                                }
                            }
                        });
                    }
                    for (total, sum) in totals.as_chunks_mut().0[first_vector..].iter_mut().zip(sums) {
                        simd.store(simd.add(simd.load(total), sum), total);
                    }
                }
            }
        },
    );
}
