//! Dequantising GGUF blocks into a [`PanelBuffer`], for the GEMM with f32 activations and for gathers.

use super::codes::{Coded, unpack_quad, with_coding};
use super::layout::{Chunk, QuantisedPanel, WordRow};
use super::scales::Scales;
use super::{CHUNK, QUAD, RUN};
use crate::gemm::{NR_VECTORS, PanelBuffer};
use crate::simd::{Simd, signed_quants};

/// Undoes the factor of [`Simd::top_aligned_byte`].
pub(super) const UNIT: f32 = 1.0 / (1 << 24) as f32;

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
}

/// One quad of one vector's columns, ready to be dequantised.
#[derive(Clone, Copy)]
pub(super) struct Quad<S: Simd> {
    quants: S::Words,
    scale: S::Vector,
    offset: S::Vector,
}

impl<S: Simd> Quad<S> {
    /// Quad number `quad` of run number `run` of a chunk, whose words are `codes`.
    #[inline(always)]
    pub(super) fn load<C: Coded>(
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
    pub(super) fn row<C: Coded>(self, simd: S, row: usize) -> S::Vector {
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
