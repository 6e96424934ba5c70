//! GGUF blocks against int8 activations, by rule 10 (int8 activations). One microkernel serves decoding and prefill.
//!
//! ```text
//! for each chunk of a panel:          its scales are decoded once, and its codes stay in L1
//!     for each 4 rows:
//!         for each tile across the panel:
//!             for each group:         integer sums in registers, then two or three float operations on each
//! ```
//!
//! Each output has one lane, which takes the groups and then the chunks in ascending order. So neither the tile nor the
//! other rows can change a bit.

use super::activations::QuantisedChunk;
use super::codes::{Coded, Lookahead, reload_from_here, unpack_quad, with_coding};
use super::layout::{Chunk, QuantisedPanel};
use super::scales::Scales;
use super::{CHUNK, QUAD, RUN};
use crate::gemm::{NR, NR_VECTORS};
use crate::simd::{ByteDot, Simd, Vector, Words};

/// The product of some rows of activations with one panel.
pub(crate) struct Int8Gemm<'a> {
    pub(crate) panel: QuantisedPanel<'a>,
    /// The first row's first chunk, and all that follows it. The rows of a chunk are neighbours.
    pub(crate) activations: &'a [QuantisedChunk],
    /// The distance from one chunk of a row to its next.
    pub(crate) chunk_stride: usize,
}

impl Int8Gemm<'_> {
    /// Computes as many rows as `totals` has.
    pub(crate) fn run<D: ByteDot>(&self, dot: D, totals: &mut [[f32; NR]]) {
        let format = self.panel.format;
        let mut scales = Scales::new();
        totals.fill([0.0; NR]);
        for (index, chunk) in self.panel.chunks_from(0).enumerate() {
            scales.decode(dot.simd(), format, chunk.headers, 1.0);
            let rows = &self.activations[index * self.chunk_stride..][..totals.len()];
            with_coding!(format, |C| multiply_chunk::<D, C>(dot, chunk, &scales, rows, totals));
        }
    }
}

/// The arguments of the tiles that have the same rows.
struct Tiles<'a> {
    chunk: Chunk<'a>,
    scales: &'a Scales,
    rows: &'a [QuantisedChunk],
    totals: &'a mut [[f32; NR]],
    /// The memory to prefetch meanwhile.
    prefetch_start: *const u8,
    prefetch_len: usize,
}

fn multiply_chunk<D: ByteDot, C: Coded>(
    dot: D,
    chunk: Chunk<'_>,
    scales: &Scales,
    rows: &[QuantisedChunk],
    totals: &mut [[f32; NR]],
) {
    // The rows divide the prefetches between them.
    let next = chunk.prefetch_start();
    let bytes_per_row = chunk.bytes.len().div_ceil(rows.len());
    let mut row = 0;
    while row < rows.len() {
        let height = 1 << (rows.len() - row).min(4).ilog2();
        let tiles = Tiles {
            chunk,
            scales,
            rows: &rows[row..][..height],
            totals: &mut totals[row..][..height],
            prefetch_start: next.wrapping_add(row * bytes_per_row),
            prefetch_len: height * bytes_per_row,
        };
        macro_rules! widest {
            ($rows:literal, $index:literal) => {
                if const { D::TILE_VECTORS[$index] == 4 } {
                    microkernel::<D, C, $rows, 4>(dot, tiles)
                } else if const { D::TILE_VECTORS[$index] == 2 } {
                    microkernel::<D, C, $rows, 2>(dot, tiles)
                } else {
                    microkernel::<D, C, $rows, 1>(dot, tiles)
                }
            };
        }
        match height {
            1 => widest!(1, 0),
            2 => widest!(2, 1),
            _ => widest!(4, 2),
        }
        row += height;
    }
}

/// Adds a chunk's sums to the totals of `ROWS` rows, in tiles of `VECTORS` vectors.
#[allow(clippy::needless_range_loop, reason = "the loops run over both axes of a tile")]
fn microkernel<D: ByteDot, C: Coded, const ROWS: usize, const VECTORS: usize>(
    dot: D,
    tiles: Tiles<'_>,
) {
    dot.vectorize(
        #[inline(always)]
        move || {
            let Tiles { chunk, scales, rows, totals, prefetch_start, prefetch_len } = tiles;
            let simd = dot.simd();
            let coding = C::CODING;
            let rows = &rows[..ROWS];
            let runs = (chunk.codes.len() / coding.bits).min(CHUNK / RUN);
            let quads = runs * (RUN / QUAD) * (NR_VECTORS / VECTORS);
            let mut lookahead = Lookahead::new::<C>(prefetch_start, prefetch_len, quads, VECTORS);

            for first_vector in (0..NR_VECTORS / VECTORS).map(|tile| tile * VECTORS) {
                let mut chunk_sums = [[simd.zero(); VECTORS]; ROWS];
                for run in 0..runs {
                    let codes = &chunk.codes[run * coding.bits..][..coding.bits];
                    let mut sums = [[simd.splat_word(0); VECTORS]; ROWS];
                    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                        let group = (run * RUN + quad * QUAD) / coding.group_len;
                        if (quad * QUAD).is_multiple_of(coding.group_len) {
                            for row in 0..ROWS {
                                sums[row] = [simd.splat_word(rows[row].starts[group]); VECTORS];
                            }
                        }

                        reload_from_here();
                        lookahead.advance::<C>(VECTORS);
                        for vector in 0..VECTORS {
                            let codes = unpack_quad::<_, C>(simd, codes, quad, first_vector + vector);
                            let weights = dot.weights(coding, codes);
                            for row in 0..ROWS {
                                let quants = rows[row].quants[run][quad];
                                let sum = dot.accumulate(coding, sums[row][vector], weights, quants);
                                sums[row][vector] = simd.pin_words(sum);
                            }
                        }

                        if ((quad + 1) * QUAD).is_multiple_of(coding.group_len) {
                            let place = Place { run, group, first_vector };
                            add_group::<D, C, ROWS, VECTORS>(dot, sums, scales, rows, place, &mut chunk_sums);
                        }
                    });
                }

                for (totals, sums) in totals.iter_mut().zip(chunk_sums) {
                    for (total, sum) in totals.as_chunks_mut().0[first_vector..].iter_mut().zip(sums) {
                        simd.store(simd.add(simd.load(total), sum), total);
                    }
                }
            }
        },
    );
}

/// Where a tile's group is in its chunk.
struct Place {
    run: usize,
    group: usize,
    first_vector: usize,
}

/// Scales a group's integer sums, and adds them to the chunk's. Each operation is done for the whole tile before the
/// next, since each waits for the one before.
#[inline(always)]
fn add_group<D: ByteDot, C: Coded, const ROWS: usize, const VECTORS: usize>(
    dot: D,
    sums: [[Words<D>; VECTORS]; ROWS],
    scales: &Scales,
    rows: &[QuantisedChunk],
    Place { run, group, first_vector }: Place,
    chunk_sums: &mut [[Vector<D>; VECTORS]; ROWS],
) {
    let simd = dot.simd();
    let mut products = [[simd.zero(); VECTORS]; ROWS];
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            products[row][vector] =
                simd.pin(dot.finish(C::CODING, sums[row][vector], rows[row].sums[group]));
        }
    }
    reload_from_here();
    for products in &mut products {
        for (vector, product) in (first_vector..).zip(products) {
            *product = simd.pin(simd.mul(*product, simd.load(&scales.scales[group][vector])));
        }
    }
    if C::CODING.has_offset {
        reload_from_here();
        for (row, products) in rows.iter().zip(&mut products) {
            for (vector, product) in (first_vector..).zip(products) {
                let offset = simd.load(&scales.offsets[group][vector]);
                *product = simd.pin(simd.fma(simd.splat(row.sums[group]), offset, *product));
            }
        }
    }
    reload_from_here();
    for row in 0..ROWS {
        let step = simd.splat(rows[row].steps[run]);
        for vector in 0..VECTORS {
            chunk_sums[row][vector] =
                simd.fma(step, products[row][vector], chunk_sums[row][vector]);
        }
    }
}
