//! GGUF's quantised block formats, and their dequantisation by rule 2 (storage types).
//!
//! A block holds small integers (quants) and one or two f16 scales. The K formats divide a block of 256 elements into
//! sub-blocks, each with an integer scale of its own. Every product here is exact in f32, so only the addition of an
//! offset rounds. `docs/contract.md` gives each layout.

use crate::{DType, float};

/// One of GGUF's quantised block formats. Like [`Storage`](crate::Storage), it is exhaustive and internal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant is documented on `DType`")]
pub enum BlockFormat {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q4K,
    Q5K,
    Q6K,
}

impl BlockFormat {
    /// The element type with this format.
    pub const fn dtype(self) -> DType {
        match self {
            Self::Q8_0 => DType::Q8_0,
            Self::Q4_0 => DType::Q4_0,
            Self::Q4_1 => DType::Q4_1,
            Self::Q5_0 => DType::Q5_0,
            Self::Q4K => DType::Q4K,
            Self::Q5K => DType::Q5K,
            Self::Q6K => DType::Q6K,
        }
    }

    /// The elements in a block.
    pub const fn block_len(self) -> usize {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 => 32,
            Self::Q4K | Self::Q5K | Self::Q6K => 256,
        }
    }

    /// The bytes in a block.
    pub const fn block_bytes(self) -> usize {
        self.dtype().size()
    }

    /// The byte offsets of a block's f16 scales.
    pub const fn scale_offsets(self) -> &'static [usize] {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 => &[0],
            Self::Q4_1 | Self::Q4K | Self::Q5K => &[0, 2],
            Self::Q6K => &[208],
        }
    }

    /// Dequantises element `i` of the block that starts at `block[0]`.
    #[inline(always)]
    fn element(self, block: &[u8], i: usize) -> f32 {
        match self {
            Self::Q8_0 => f16_at(block, 0) * f32::from(block[2 + i] as i8),
            Self::Q4_0 => {
                let quant = nibble(&block[2..], 16, i);
                f16_at(block, 0) * (f32::from(quant) - 8.0)
            }
            Self::Q4_1 => {
                let quant = nibble(&block[4..], 16, i);
                f16_at(block, 0) * f32::from(quant) + f16_at(block, 2)
            }
            Self::Q5_0 => {
                let high_bit = (block[2 + i / 8] >> (i % 8)) & 1;
                let quant = nibble(&block[6..], 16, i) | (high_bit << 4);
                f16_at(block, 0) * (f32::from(quant) - 16.0)
            }
            Self::Q4K => scale_k_quant(block, i / 32, nibble(&block[16..], 32, i)),
            Self::Q5K => {
                let sub_block = i / 32;
                let high_bit = (block[16 + i % 32] >> sub_block) & 1;
                let quant = nibble(&block[48..], 32, i) | (high_bit << 4);
                scale_k_quant(block, sub_block, quant)
            }
            Self::Q6K => {
                let high_bits = (block[128 + i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2)) & 3;
                let quant = nibble(block, 64, i) | (high_bits << 4);
                let scale = block[192 + i / 16] as i8;
                f16_at(block, 208) * f32::from(scale) * (f32::from(quant) - 32.0)
            }
        }
    }

    /// Dequantises element `index` of a tensor, whose blocks are `bytes`.
    #[inline]
    pub fn element_of_tensor(self, bytes: &[u8], index: usize) -> f32 {
        let block = &bytes[index / self.block_len() * self.block_bytes()..];
        self.element(block, index % self.block_len())
    }

    /// Dequantises whole blocks into `values`.
    pub(crate) fn dequantise(self, bytes: &[u8], values: &mut [f32]) {
        let blocks = bytes.chunks_exact(self.block_bytes());
        for (block, values) in blocks.zip(values.chunks_exact_mut(self.block_len())) {
            for (i, value) in values.iter_mut().enumerate() {
                *value = self.element(block, i);
            }
        }
    }
}

#[inline(always)]
fn f16_at(block: &[u8], offset: usize) -> f32 {
    float::widen_f16(u16::from_le_bytes([block[offset], block[offset + 1]]))
}

/// The low four bits of quant `i`. Each `run` bytes hold `run` quants in their low nibbles, and the next `run` quants
/// in their high nibbles.
#[inline(always)]
fn nibble(quants: &[u8], run: usize, i: usize) -> u8 {
    let byte = quants[i / (2 * run) * run + i % run];
    (byte >> (i / run % 2 * 4)) & 15
}

/// Applies a Q4_K or Q5_K sub-block's scale and offset, both of 6 bits, to a quant.
#[inline(always)]
fn scale_k_quant(block: &[u8], sub_block: usize, quant: u8) -> f32 {
    let packed = &block[4..16];
    let scale;
    let offset;
    if sub_block < 4 {
        scale = packed[sub_block] & 63;
        offset = packed[sub_block + 4] & 63;
    } else {
        // The top two bits are in the spare bits of the first four sub-blocks' bytes.
        scale = (packed[sub_block + 4] & 15) | ((packed[sub_block - 4] >> 6) << 4);
        offset = (packed[sub_block + 4] >> 4) | ((packed[sub_block] >> 6) << 4);
    }
    f16_at(block, 0) * f32::from(scale) * f32::from(quant) - f16_at(block, 2) * f32::from(offset)
}
