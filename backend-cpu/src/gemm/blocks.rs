//! Bands of GGUF blocks, which take the bytes that the blocks do.
//!
//! Byte `j` of the blocks of [`BAND`] columns lies side by side, so a few vectors decode a whole row of a band.

use isobit_core::{DType, Layout, Result, Tensor, TensorType};
use isobit_ops::DOT_CHUNK;

use super::interleave::interleave;
use super::tile::LEAD;
use super::{BAND, BAND_PANELS, Staged, TILE_ROWS};
use crate::simd::{Simd, WIDTH, prefetch};

/// The rows that are widened at a time. Every block is a whole number of these parts.
pub(crate) const PART: usize = 32;

type Bytes = [u8; BAND];
type Floats = [f32; BAND];
type Rows<S> = [<S as Simd>::Row; BAND_PANELS];

/// `[band][byte of a row][BAND]` for a matrix stored as `[n, k]`, with zeros past the last column.
pub(crate) struct BlockBands;

fn row_bytes(dtype: DType, k: usize) -> usize {
    k / dtype.block_len() * dtype.size()
}

impl Layout for BlockBands {
    fn key(&self) -> String {
        "block bands".into()
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        ty.shape()[0].next_multiple_of(BAND) * row_bytes(ty.dtype(), ty.row_len())
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        let len = row_bytes(tensor.dtype(), tensor.ty().row_len()).max(1);
        for (from, band) in tensor.bytes().chunks(BAND * len).zip(packed.chunks_mut(BAND * len)) {
            interleave(from, [1, len], from.len() / len, band, BAND, |column| column);
        }
        Ok(())
    }
}

/// One band of a matrix in that layout.
#[derive(Clone, Copy)]
pub(crate) struct BlockBand<'a> {
    dtype: DType,
    bytes: &'a [Bytes],
}

impl<'a> BlockBand<'a> {
    /// The band that holds `column`, of a matrix with `k` rows. It is empty past the matrix's end.
    pub(crate) fn at(matrix: &'a [u8], dtype: DType, k: usize, column: usize) -> Self {
        let (len, all) = (row_bytes(dtype, k), matrix.as_chunks().0);
        Self {
            dtype,
            bytes: all.get(column / BAND * len..(column / BAND + 1) * len).unwrap_or_default(),
        }
    }

    /// The bytes from the block of row `start` on.
    pub(crate) fn bytes_from(self, start: usize) -> &'a [u8] {
        self.bytes.get(row_bytes(self.dtype, start)..).unwrap_or_default().as_flattened()
    }

    /// Widens whole parts, from row `start` on, until `to` is full.
    pub(crate) fn stage<'s, S: Simd>(
        self,
        simd: S,
        start: usize,
        to: Staged<'s, S>,
    ) -> Staged<'s, S> {
        simd.vectorize(
            #[inline(always)]
            move || {
                let (parts, mut sink) = (to.depth() / PART, Stage { to, k: 0 });
                for part in start / PART..start / PART + parts {
                    self.widen(simd, part, &mut sink);
                }
                sink.to
            },
        )
    }

    /// The product of one row with the band, by rule 3. Weights are widened in the registers.
    pub(crate) fn dot<S: Simd>(self, simd: S, a: &[f32]) -> Floats {
        simd.vectorize(
            #[inline(always)]
            move || {
                let pace = BAND * self.dtype.size() / self.dtype.block_len();
                let (mut totals, mut ahead) = (
                    [simd.zero(); BAND_PANELS],
                    self.bytes.as_ptr().cast::<u8>().wrapping_add(LEAD),
                );
                for (first, chunk) in (0..).step_by(DOT_CHUNK / PART).zip(a.chunks(DOT_CHUNK)) {
                    let mut sums = [simd.zero(); BAND_PANELS];
                    for (part, a) in (first..).zip(chunk.as_chunks().0) {
                        let mut sink = Dot { a, k: 0, sums, ahead, pace };
                        self.widen(simd, part, &mut sink);
                        (sums, ahead) = (sink.sums, sink.ahead);
                    }
                    for panel in 0..BAND_PANELS {
                        totals[panel] = simd.add(totals[panel], sums[panel]);
                    }
                }
                let mut result = [0.0; BAND];
                for (total, to) in totals.into_iter().zip(result.as_chunks_mut().0) {
                    simd.store(total, to);
                }
                result
            },
        )
    }

    #[inline(always)]
    fn widen<S: Simd>(self, simd: S, part: usize, to: &mut impl Sink<S>) {
        // A block has a power of two of parts.
        let (parts, size) = (self.dtype.block_len() / PART, self.dtype.size());
        let block = &self.bytes[(part >> parts.ilog2()) * size..][..size];
        widen_part(simd, self.dtype, block, part & (parts - 1), to);
    }
}

/// What takes a band's widened rows, in order.
trait Sink<S: Simd> {
    fn take(&mut self, simd: S, rows: Rows<S>);
}

struct Stage<'a, S> {
    to: Staged<'a, S>,
    k: usize,
}

impl<S: Simd> Sink<S> for Stage<'_, S> {
    #[inline(always)]
    fn take(&mut self, simd: S, rows: Rows<S>) {
        for (panel, row) in rows.into_iter().enumerate() {
            simd.store(row, self.to.row(self.k, panel));
        }
        self.k += 1;
    }
}

struct Dot<'a, S: Simd> {
    a: &'a [f32; PART],
    k: usize,
    sums: Rows<S>,
    ahead: *const u8,
    pace: usize,
}

impl<S: Simd> Sink<S> for Dot<'_, S> {
    #[inline(always)]
    fn take(&mut self, simd: S, rows: Rows<S>) {
        let a = simd.splat(self.a[self.k % PART]);
        for (sum, row) in self.sums.iter_mut().zip(rows) {
            *sum = simd.fma(a, row, *sum);
        }
        prefetch(self.ahead);
        (self.k, self.ahead) = (self.k + 1, self.ahead.wrapping_add(self.pace));
    }
}

#[inline(always)]
fn lanes<T: Copy + Default>(lane: impl Fn(usize) -> T) -> [T; BAND] {
    let mut all = [T::default(); BAND];
    for (i, value) in all.iter_mut().enumerate() {
        *value = lane(i);
    }
    all
}

/// `scale * number + offset` for some rows. The product is exact, so one rounding is the format's.
#[inline(always)]
fn fill<S: Simd>(
    simd: S,
    to: &mut impl Sink<S>,
    rows: usize,
    [scale, offset]: [&Floats; 2],
    number: impl Fn(usize, usize) -> u8,
) {
    for row in 0..rows {
        // Where registers are few, these must stay in memory, or they push out the sums.
        let is_tight = const { S::PANELS[TILE_ROWS - 1] < BAND_PANELS };
        let hide = |factor| if is_tight { std::hint::black_box(factor) } else { factor };
        let (scale, offset): (&Floats, &Floats) = (hide(scale), hide(offset));
        let (scale, offset) = (scale.as_chunks().0, offset.as_chunks().0);
        let mut wide = [simd.zero(); BAND_PANELS];
        for (panel, wide) in wide.iter_mut().enumerate() {
            let mut numbers = [0; WIDTH];
            for (i, byte) in numbers.iter_mut().enumerate() {
                *byte = number(row, panel * WIDTH + i);
            }
            *wide = simd.fma_rows(
                simd.load(&scale[panel]),
                simd.load_i8(&numbers),
                simd.load(&offset[panel]),
            );
        }
        to.take(simd, wide);
    }
}

#[inline(always)]
fn widen_part<S: Simd>(simd: S, dtype: DType, block: &[Bytes], part: usize, to: &mut impl Sink<S>) {
    /// Adding this changes nothing, not even a zero's sign.
    const NONE: Floats = [-0.0; BAND];
    macro_rules! half {
        ($at:expr) => {{
            let (low, high) = (&block[$at], &block[$at + 1]);
            let (bits, mut wide) = (lanes(|i| u16::from(low[i]) | u16::from(high[i]) << 8), NONE);
            for (bits, wide) in bits.as_chunks().0.iter().zip(wide.as_chunks_mut().0) {
                simd.store(simd.load_f16(bits), wide);
            }
            wide
        }};
    }
    let run = |at: usize, len: usize| &block[at..at + len];
    match dtype {
        DType::Q8_0 => {
            let numbers = run(2, 32);
            fill(simd, to, 32, [&half!(0), &NONE], |row, i| numbers[row][i]);
        }
        DType::Q4_0 | DType::Q4_1 => {
            let (offset, numbers, bias) = if dtype == DType::Q4_0 {
                (NONE, run(2, 16), 8)
            } else {
                (half!(2), run(4, 16), 0)
            };
            let factors = [&half!(0), &offset];
            fill(simd, to, 16, factors, |row, i| (numbers[row][i] & 15).wrapping_sub(bias));
            fill(simd, to, 16, factors, |row, i| (numbers[row][i] >> 4).wrapping_sub(bias));
        }
        DType::Q5_0 => {
            let scale = half!(0);
            for eighth in 0..4 {
                let (high, low, shift) =
                    (&block[2 + eighth], run(6 + eighth % 2 * 8, 8), eighth / 2 * 4);
                fill(simd, to, 8, [&scale, &NONE], |row, i| {
                    low[row][i] >> shift & 15 | if high[i] & 1 << row == 0 { 0xf0 } else { 0 }
                });
            }
        }
        DType::Q4K | DType::Q5K => {
            let ([a, b, c], d, m) =
                ([block[part], block[part + 4], block[part + 8]], half!(0), half!(2));
            let (scale, offset) = match part {
                ..4 => (lanes(|i| b[i] & 63), lanes(|i| c[i] & 63)),
                _ => (lanes(|i| c[i] & 15 | a[i] >> 6 << 4), lanes(|i| c[i] >> 4 | b[i] >> 6 << 4)),
            };
            let factors = [
                &lanes(|i| d[i] * f32::from(scale[i])),
                &lanes(|i| -(m[i] * f32::from(offset[i]))),
            ];
            let shift = part % 2 * 4;
            if dtype == DType::Q4K {
                let low = run(16 + part / 2 * 32, 32);
                fill(simd, to, 32, factors, |row, i| low[row][i] >> shift & 15);
            } else {
                let (high, low) = (run(16, 32), run(48 + part / 2 * 32, 32));
                fill(simd, to, 32, factors, |row, i| {
                    low[row][i] >> shift & 15 | if high[row][i] & 1 << part == 0 { 0 } else { 16 }
                });
            }
        }
        _ => {
            let d = half!(208);
            for side in 0..2 {
                let (low, high) = (
                    run(part / 4 * 64 + part % 2 * 32 + side * 16, 16),
                    run(128 + part / 4 * 32 + side * 16, 16),
                );
                let (scales, shifts) =
                    (block[192 + 2 * part + side], [part / 2 % 2 * 4, part % 4 * 2]);
                let scale = lanes(|i| d[i] * f32::from(scales[i] as i8));
                fill(simd, to, 16, [&scale, &NONE], |row, i| {
                    (low[row][i] >> shifts[0] & 15 | (high[row][i] >> shifts[1] & 3) << 4)
                        .wrapping_sub(32)
                });
            }
        }
    }
}
