//! Dequantising each GGUF block format, as rule 2 (storage types) defines it, for all of a panel's columns at once.
//!
//! `block[j][column]` is byte `j` of that column's block. So each function here reads like a scalar decoder with one
//! more index, and the compiler vectorises across that index. Every format is `scale * quant + offset`.

use isobit_core::BlockFormat;

use super::{NR, NR_VECTORS, full_tile_spans_panel};
use crate::simd::{LANES, Simd};

/// The rows of B that are dequantised at a time: a whole block of the 32-element formats, or an eighth of a K-quant's.
pub(crate) const SUB_BLOCK: usize = 32;

/// The same byte of each column's block.
pub(super) type ByteRow = [u8; NR];
/// One dequantised row of a panel, in registers.
pub(super) type PanelRow<S> = [<S as Simd>::Vector; NR_VECTORS];

/// The offset of a format that has none. Adding -0 changes nothing, not even a zero's sign.
const NO_OFFSET: [f32; NR] = [-0.0; NR];

/// The consumer of a panel's dequantised rows, which arrive in ascending order.
pub(super) trait RowSink<S: Simd> {
    fn push(&mut self, simd: S, row: PanelRow<S>);
}

/// Sends the [`SUB_BLOCK`] rows of sub-block number `sub_block` of `block` to `sink`.
#[inline(always)]
pub(super) fn dequantise_sub_block<S: Simd>(
    simd: S,
    format: BlockFormat,
    block: &[ByteRow],
    sub_block: usize,
    sink: &mut impl RowSink<S>,
) {
    match format {
        BlockFormat::Q8_0 => q8_0(simd, block, sink),
        BlockFormat::Q4_0 | BlockFormat::Q4_1 => {
            q4_0_or_q4_1(simd, block, format == BlockFormat::Q4_1, sink);
        }
        BlockFormat::Q5_0 => q5_0(simd, block, sink),
        BlockFormat::Q4K | BlockFormat::Q5K => {
            q4_k_or_q5_k(simd, block, sub_block, format == BlockFormat::Q5K, sink);
        }
        BlockFormat::Q6K => q6_k(simd, block, sub_block, sink),
    }
}

/// A block is an f16 scale and 32 signed bytes.
#[inline(always)]
fn q8_0<S: Simd>(simd: S, block: &[ByteRow], sink: &mut impl RowSink<S>) {
    let quants = byte_rows(block, 2, 32);
    let scale = read_f16(simd, block, 0);
    push_rows(simd, sink, 32, &scale, &NO_OFFSET, |row, column| quants[row][column]);
}

/// A block is an f16 scale, in `q4_1` an f16 offset, and 16 bytes. Their low nibbles are the first 16 quants, and their
/// high nibbles the rest. In place of an offset, `q4_0` has a zero point of 8.
#[inline(always)]
fn q4_0_or_q4_1<S: Simd>(simd: S, block: &[ByteRow], has_offset: bool, sink: &mut impl RowSink<S>) {
    let (offset, quants, zero_point) = if has_offset {
        (read_f16(simd, block, 2), byte_rows(block, 4, 16), 0)
    } else {
        (NO_OFFSET, byte_rows(block, 2, 16), 8)
    };
    let scale = read_f16(simd, block, 0);
    push_rows(simd, sink, 16, &scale, &offset, |row, column| {
        (quants[row][column] & 15).wrapping_sub(zero_point)
    });
    push_rows(simd, sink, 16, &scale, &offset, |row, column| {
        (quants[row][column] >> 4).wrapping_sub(zero_point)
    });
}

/// A block is an f16 scale, 4 bytes with each quant's fifth bit, and 16 bytes of nibbles as in `q4_0`. The zero point
/// is 16.
#[inline(always)]
fn q5_0<S: Simd>(simd: S, block: &[ByteRow], sink: &mut impl RowSink<S>) {
    let scale = read_f16(simd, block, 0);
    // The quants are unpacked in a pass of their own. Inside the GEMV's loop, their masks would spill its accumulators.
    let mut quants = [[0; NR]; 32];
    for (row, quants) in quants.iter_mut().enumerate() {
        let nibbles = &block[6 + row % 16];
        let fifth_bits = &block[2 + row / 8];
        let shift = row / 16 * 4;
        *quants = per_column(|column| {
            let low = (nibbles[column] >> shift) & 15;
            // A set bit cancels the zero point. A clear bit leaves `low - 16`, which is `low | 0xf0` as a signed byte.
            let high = if fifth_bits[column] & (1 << (row % 8)) == 0 { 0xf0 } else { 0 };
            low | high
        });
    }
    push_rows(simd, sink, 32, &scale, &NO_OFFSET, |row, column| quants[row][column]);
}

/// A block is the f16 values `d` and `dmin`, 12 bytes with a 6-bit scale and a 6-bit minimum for each sub-block, in
/// `q5_k` 32 bytes of fifth bits, and 128 bytes of nibbles. A weight is `d * scale * quant - dmin * minimum`.
#[inline(always)]
fn q4_k_or_q5_k<S: Simd>(
    simd: S,
    block: &[ByteRow],
    sub_block: usize,
    has_fifth_bits: bool,
    sink: &mut impl RowSink<S>,
) {
    // Sub-blocks 0 to 3 have their scale and minimum in the low 6 bits of two bytes. Sub-blocks 4 to 7 have a nibble of
    // each in one byte, and the other 2 bits at the top of the bytes of the first four.
    let [a, b, c] = [block[sub_block], block[sub_block + 4], block[sub_block + 8]];
    let d = read_f16(simd, block, 0);
    let dmin = read_f16(simd, block, 2);
    let (scales, minima) = if sub_block < 4 {
        (per_column(|column| b[column] & 63), per_column(|column| c[column] & 63))
    } else {
        (
            per_column(|column| (c[column] & 15) | ((a[column] >> 6) << 4)),
            per_column(|column| (c[column] >> 4) | ((b[column] >> 6) << 4)),
        )
    };
    let scale = per_column(|column| d[column] * f32::from(scales[column]));
    let offset = per_column(|column| -(dmin[column] * f32::from(minima[column])));

    // Two neighbouring sub-blocks have the low and the high nibbles of the same 32 bytes.
    let shift = sub_block % 2 * 4;
    if has_fifth_bits {
        let fifth_bits = byte_rows(block, 16, 32);
        let nibbles = byte_rows(block, 48 + sub_block / 2 * 32, 32);
        push_rows(simd, sink, 32, &scale, &offset, |row, column| {
            let low = (nibbles[row][column] >> shift) & 15;
            let high = if fifth_bits[row][column] & (1 << sub_block) == 0 { 0 } else { 16 };
            low | high
        });
    } else {
        let nibbles = byte_rows(block, 16 + sub_block / 2 * 32, 32);
        push_rows(simd, sink, 32, &scale, &offset, |row, column| {
            (nibbles[row][column] >> shift) & 15
        });
    }
}

/// A block is 128 bytes of nibbles, 64 bytes with each quant's top 2 bits, a signed byte that scales each 16 quants,
/// and the f16 value `d`. A weight is `d * scale * (quant - 32)`.
#[inline(always)]
fn q6_k<S: Simd>(simd: S, block: &[ByteRow], sub_block: usize, sink: &mut impl RowSink<S>) {
    let d = read_f16(simd, block, 208);
    for half in 0..2 {
        let nibbles = byte_rows(block, sub_block / 4 * 64 + sub_block % 2 * 32 + half * 16, 16);
        let top_bits = byte_rows(block, 128 + sub_block / 4 * 32 + half * 16, 16);
        let scales = block[192 + 2 * sub_block + half];
        let nibble_shift = sub_block / 2 % 2 * 4;
        let top_shift = sub_block % 4 * 2;
        let scale = per_column(|column| d[column] * f32::from(scales[column] as i8));
        push_rows(simd, sink, 16, &scale, &NO_OFFSET, |row, column| {
            let low = (nibbles[row][column] >> nibble_shift) & 15;
            let high = (top_bits[row][column] >> top_shift) & 3;
            (low | (high << 4)).wrapping_sub(32)
        });
    }
}

/// Sends `rows` rows of `scale * quant(row, column) + offset` to `sink`, reading each quant as a signed byte.
///
/// The product is exact, so the addition is the only rounding, as in the format's definition.
#[inline(always)]
fn push_rows<S: Simd>(
    simd: S,
    sink: &mut impl RowSink<S>,
    rows: usize,
    scale: &[f32; NR],
    offset: &[f32; NR],
    quant: impl Fn(usize, usize) -> u8,
) {
    for row in 0..rows {
        let scale = reload_if_registers_are_few::<S>(scale).as_chunks().0;
        let offset = reload_if_registers_are_few::<S>(offset).as_chunks().0;
        let mut weights = [simd.zero(); NR_VECTORS];
        for (vector, weights) in weights.iter_mut().enumerate() {
            let mut quants = [0; LANES];
            for (lane, byte) in quants.iter_mut().enumerate() {
                *byte = quant(row, vector * LANES + lane);
            }
            *weights = simd.mul_add_exact(
                simd.load(&scale[vector]),
                simd.load_i8(&quants),
                simd.load(&offset[vector]),
            );
        }
        sink.push(simd, weights);
    }
}

/// Stops the compiler from hoisting the loads of `values` out of a loop, on an ISA where keeping them in registers
/// would spill the GEMV's accumulators.
#[inline(always)]
fn reload_if_registers_are_few<S: Simd>(values: &[f32; NR]) -> &[f32; NR] {
    if const { full_tile_spans_panel::<S>() } { values } else { std::hint::black_box(values) }
}

#[inline(always)]
fn byte_rows(block: &[ByteRow], start: usize, len: usize) -> &[ByteRow] {
    &block[start..start + len]
}

/// Each column's little-endian f16 at byte `start` of its block.
#[inline(always)]
fn read_f16<S: Simd>(simd: S, block: &[ByteRow], start: usize) -> [f32; NR] {
    let low = &block[start];
    let high = &block[start + 1];
    let bits = per_column(|column| u16::from(low[column]) | (u16::from(high[column]) << 8));
    let mut floats = [0.0; NR];
    for (bits, dst) in bits.as_chunks().0.iter().zip(floats.as_chunks_mut().0) {
        simd.store(simd.load_f16(bits), dst);
    }
    floats
}

/// Like `std::array::from_fn`, but always inlined, so that the loop gets the caller's target features.
#[inline(always)]
fn per_column<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; NR] {
    let mut values = [T::default(); NR];
    for (column, slot) in values.iter_mut().enumerate() {
        *slot = value(column);
    }
    values
}
