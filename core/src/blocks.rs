//! Rule 2 for the block types of GGUF files: the f32 value of each element.
//!
//! Every product here is exact, so only the addition of an offset rounds.

use crate::{DType, float};

/// Writes the values of whole blocks.
pub(crate) fn widen(dtype: DType, blocks: &[u8], values: &mut [f32]) {
    for (block, values) in
        blocks.chunks_exact(dtype.size()).zip(values.chunks_exact_mut(dtype.block_len()))
    {
        values.iter_mut().enumerate().for_each(|(i, value)| *value = element(dtype, block, i));
    }
}

/// Element number `i` of a block.
#[inline(always)]
pub fn element(dtype: DType, block: &[u8], i: usize) -> f32 {
    let half = |at: usize| float::widen_f16(u16::from_le_bytes([block[at], block[at + 1]]));
    // `run` bytes from `at` hold `run` elements in their low halves, and the next `run` in their high ones.
    let nibble =
        |at: usize, run: usize| block[at + i / (2 * run) * run + i % run] >> (i / run % 2 * 4) & 15;
    match dtype {
        DType::Q8_0 => half(0) * f32::from(block[2 + i] as i8),
        DType::Q4_0 => half(0) * (f32::from(nibble(2, 16)) - 8.0),
        DType::Q4_1 => half(0) * f32::from(nibble(4, 16)) + half(2),
        DType::Q5_0 => {
            half(0) * (f32::from(nibble(6, 16) | (block[2 + i / 8] >> (i % 8) & 1) << 4) - 16.0)
        }
        DType::Q4K | DType::Q5K => {
            let (part, packed) = (i / 32, &block[4..16]);
            let [scale, offset] = match part {
                ..4 => [packed[part] & 63, packed[part + 4] & 63],
                _ => [
                    packed[part + 4] & 15 | packed[part - 4] >> 6 << 4,
                    packed[part + 4] >> 4 | packed[part] >> 6 << 4,
                ],
            };
            let number = match dtype {
                DType::Q4K => nibble(16, 32),
                _ => nibble(48, 32) | (block[16 + i % 32] >> part & 1) << 4,
            };
            half(0) * f32::from(scale) * f32::from(number) - half(2) * f32::from(offset)
        }
        DType::Q6K => {
            let high = block[128 + i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3;
            half(208)
                * f32::from(block[192 + i / 16] as i8)
                * (f32::from(nibble(0, 64) | high << 4) - 32.0)
        }
        _ => f32::NAN,
    }
}

/// Where a block's f16 scales are, in bytes.
pub fn scales(dtype: DType) -> &'static [usize] {
    match dtype {
        DType::Q4_1 | DType::Q4K | DType::Q5K => &[0, 2],
        DType::Q6K => &[208],
        _ => &[0],
    }
}
