//! Panels of GGUF blocks, which take the bytes that the blocks do.
//!
//! Byte `j` of the blocks of [`WIDTH`] columns lies side by side, so one vector decodes a whole row of a panel.

use isobit_core::{DType, Layout, Result, Tensor, TensorType};

use crate::simd::{Simd, WIDTH};

/// The rows that are widened at a time. Every block is a whole number of these parts.
pub(crate) const PART: usize = 32;

type Bytes = [u8; WIDTH];
type Floats = [f32; WIDTH];

/// `[panel][byte of a row][WIDTH]` for a matrix stored as `[n, k]`, with zeros past the last column.
pub(crate) struct BlockPanels;

pub(crate) fn row_bytes(ty: &TensorType) -> usize {
    ty.row_len() / ty.dtype().block_len() * ty.dtype().size()
}

impl Layout for BlockPanels {
    fn key(&self) -> String {
        "block panels".into()
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        ty.shape()[0].next_multiple_of(WIDTH) * row_bytes(ty)
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        let (len, rows) = (row_bytes(tensor.ty()), packed.as_chunks_mut::<WIDTH>().0);
        for (column, bytes) in tensor.bytes().chunks_exact(len.max(1)).enumerate() {
            let panel = &mut rows[column / WIDTH * len..][..len];
            panel.iter_mut().zip(bytes).for_each(|(row, &byte)| row[column % WIDTH] = byte);
        }
        Ok(())
    }
}

/// Widens whole parts of a panel, from row `start` on, until `to` is full.
pub(crate) fn stage_blocks<S: Simd>(
    simd: S,
    dtype: DType,
    panel: &[u8],
    start: usize,
    to: &mut [f32],
) {
    let (panel, parts) = (panel.as_chunks::<WIDTH>().0, dtype.block_len() / PART);
    simd.vectorize(
        #[inline(always)]
        || {
            for (part, to) in
                (start / PART..).zip(to.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<PART>().0)
            {
                // A block has a power of two of parts.
                let block = &panel[(part >> parts.ilog2()) * dtype.size()..][..dtype.size()];
                widen_part(simd, dtype, block, part & (parts - 1), to);
            }
        },
    );
}

#[inline(always)]
fn lanes<T: Copy + Default>(lane: impl Fn(usize) -> T) -> [T; WIDTH] {
    let mut all = [T::default(); WIDTH];
    for (i, value) in all.iter_mut().enumerate() {
        *value = lane(i);
    }
    all
}

/// `scale * number + offset` for each row. The product is exact, so one rounding is the format's.
#[inline(always)]
fn fill<S: Simd>(
    simd: S,
    to: &mut [Floats],
    scale: Floats,
    offset: Floats,
    number: impl Fn(usize) -> Bytes,
) {
    let (scale, offset) = (simd.load(&scale), simd.load(&offset));
    for (row, to) in to.iter_mut().enumerate() {
        simd.store(simd.fma_rows(scale, simd.load_i8(&number(row)), offset), to);
    }
}

#[inline(always)]
fn widen_part<S: Simd>(
    simd: S,
    dtype: DType,
    block: &[Bytes],
    part: usize,
    to: &mut [Floats; PART],
) {
    /// Adding this changes nothing, not even a zero's sign.
    const NONE: Floats = [-0.0; WIDTH];
    macro_rules! half {
        ($at:expr) => {{
            let (bits, mut wide) =
                (lanes(|i| u16::from_le_bytes([block[$at][i], block[$at + 1][i]])), NONE);
            simd.store(simd.load_f16(&bits), &mut wide);
            wide
        }};
    }
    let run = |at: usize, len: usize| &block[at..at + len];
    match dtype {
        DType::Q8_0 => {
            let numbers = run(2, 32);
            fill(simd, to, half!(0), NONE, |row| numbers[row]);
        }
        DType::Q4_0 | DType::Q4_1 => {
            let (offset, numbers, bias) = if dtype == DType::Q4_0 {
                (NONE, run(2, 16), 8)
            } else {
                (half!(2), run(4, 16), 0)
            };
            let (scale, (first, second)) = (half!(0), to.split_at_mut(16));
            fill(simd, first, scale, offset, |row| {
                lanes(|i| (numbers[row][i] & 15).wrapping_sub(bias))
            });
            fill(simd, second, scale, offset, |row| {
                lanes(|i| (numbers[row][i] >> 4).wrapping_sub(bias))
            });
        }
        DType::Q5_0 => {
            let scale = half!(0);
            for (eighth, to) in to.chunks_exact_mut(8).enumerate() {
                let (high, low, shift) =
                    (block[2 + eighth], run(6 + eighth % 2 * 8, 8), eighth / 2 * 4);
                let number = |row: usize, i: usize| {
                    low[row][i] >> shift & 15 | if high[i] & 1 << row == 0 { 0xf0 } else { 0 }
                };
                fill(simd, to, scale, NONE, |row| lanes(|i| number(row, i)));
            }
        }
        DType::Q4K | DType::Q5K => {
            let ([a, b, c], d, m) =
                ([block[part], block[part + 4], block[part + 8]], half!(0), half!(2));
            let (scale, offset) = match part {
                ..4 => (lanes(|i| b[i] & 63), lanes(|i| c[i] & 63)),
                _ => (lanes(|i| c[i] & 15 | a[i] >> 6 << 4), lanes(|i| c[i] >> 4 | b[i] >> 6 << 4)),
            };
            let (scale, offset) =
                (lanes(|i| d[i] * f32::from(scale[i])), lanes(|i| -(m[i] * f32::from(offset[i]))));
            let shift = part % 2 * 4;
            if dtype == DType::Q4K {
                let low = run(16 + part / 2 * 32, 32);
                fill(simd, to, scale, offset, |row| lanes(|i| low[row][i] >> shift & 15));
            } else {
                let (high, low) = (run(16, 32), run(48 + part / 2 * 32, 32));
                let number = |row: usize, i: usize| {
                    low[row][i] >> shift & 15 | if high[row][i] & 1 << part == 0 { 0 } else { 16 }
                };
                fill(simd, to, scale, offset, |row| lanes(|i| number(row, i)));
            }
        }
        _ => {
            let d = half!(208);
            for (side, to) in to.chunks_exact_mut(16).enumerate() {
                let (low, high) = (
                    run(part / 4 * 64 + part % 2 * 32 + side * 16, 16),
                    run(128 + part / 4 * 32 + side * 16, 16),
                );
                let (scales, shifts) =
                    (block[192 + 2 * part + side], [part / 2 % 2 * 4, part % 4 * 2]);
                let number = |row: usize, i: usize| {
                    low[row][i] >> shifts[0] & 15 | (high[row][i] >> shifts[1] & 3) << 4
                };
                let scale = lanes(|i| d[i] * f32::from(scales[i] as i8));
                fill(simd, to, scale, NONE, |row| lanes(|i| number(row, i).wrapping_sub(32)));
            }
        }
    }
}
