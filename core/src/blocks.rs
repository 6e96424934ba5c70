//! GGUF's quantised block formats, and their dequantisation by rule 2 (storage types).
//!
//! In every format an element is `scale * quant`, plus an offset in some. The quant is a small integer, which is stored
//! as an unsigned *code*. A *group* of 16 or 32 elements shares its scale and offset. In a block of 32 those are f16
//! values. In a block of 256 they are the block's f16 values times small integer *multipliers* of the group's own.
//!
//! Every product here is exact in f32, so only the addition of an offset rounds. `docs/contract.md` gives each layout.

use std::ops::Range;

use crate::{DType, float};

/// One of GGUF's quantised block formats. Like [`Storage`](crate::Storage), it is exhaustive and internal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant is documented on `DType`")]
pub enum BlockFormat {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    IQ4NL,
    IQ4XS,
}

/// What a format's codes mean, apart from where their bits are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    /// The bits in a code.
    pub bits: usize,
    /// How a code becomes a quant.
    pub levels: Levels,
    /// The elements that share a scale.
    pub group_len: usize,
    /// Whether a group has an offset.
    pub has_offset: bool,
}

/// How a code becomes a quant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The quant is the code minus this zero point.
    Linear(u8),
    /// The quant is the code's entry in [`Levels::TABLE`].
    Table,
}

impl Levels {
    /// The unevenly spaced quants of IQ4_NL and IQ4_XS.
    pub const TABLE: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
}

impl BlockFormat {
    /// The element type with this format.
    #[inline]
    pub const fn dtype(self) -> DType {
        match self {
            Self::Q8_0 => DType::Q8_0,
            Self::Q4_0 => DType::Q4_0,
            Self::Q4_1 => DType::Q4_1,
            Self::Q5_0 => DType::Q5_0,
            Self::Q5_1 => DType::Q5_1,
            Self::Q2K => DType::Q2K,
            Self::Q3K => DType::Q3K,
            Self::Q4K => DType::Q4K,
            Self::Q5K => DType::Q5K,
            Self::Q6K => DType::Q6K,
            Self::IQ4NL => DType::IQ4NL,
            Self::IQ4XS => DType::IQ4XS,
        }
    }

    /// The elements in a block.
    #[inline]
    pub const fn block_len(self) -> usize {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::IQ4NL => 32,
            Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K | Self::IQ4XS => 256,
        }
    }

    /// The bytes in a block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.dtype().size()
    }

    /// What the format's codes mean.
    #[inline]
    pub const fn coding(self) -> Coding {
        let (bits, levels, group_len) = match self {
            Self::Q8_0 => (8, Levels::Linear(128), 32),
            Self::Q4_0 => (4, Levels::Linear(8), 32),
            Self::Q4_1 | Self::Q4K => (4, Levels::Linear(0), 32),
            Self::Q5_0 => (5, Levels::Linear(16), 32),
            Self::Q5_1 | Self::Q5K => (5, Levels::Linear(0), 32),
            Self::Q2K => (2, Levels::Linear(0), 16),
            Self::Q3K => (3, Levels::Linear(4), 16),
            Self::Q6K => (6, Levels::Linear(32), 16),
            Self::IQ4NL | Self::IQ4XS => (4, Levels::Table, 32),
        };
        Coding { bits, levels, group_len, has_offset: self.scale_offsets().len() == 2 }
    }

    /// The byte offsets of a block's f16 values: that for the scales, and then any for the offsets.
    #[inline]
    pub const fn scale_offsets(self) -> &'static [usize] {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::IQ4NL | Self::IQ4XS => &[0],
            Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K => &[0, 2],
            Self::Q2K => &[80, 82],
            Self::Q3K => &[108],
            Self::Q6K => &[208],
        }
    }

    /// The bytes of a block that hold its groups' multipliers.
    #[inline]
    pub const fn multiplier_bytes(self) -> Range<usize> {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::IQ4NL => 0..0,
            Self::Q2K => 0..16,
            Self::Q3K => 96..108,
            Self::Q4K | Self::Q5K => 4..16,
            Self::Q6K => 192..208,
            Self::IQ4XS => 2..8,
        }
    }

    /// The multipliers of a group's scale and of its offset. `byte` reads the block's [`Self::multiplier_bytes`], which
    /// it numbers from 0.
    #[inline(always)]
    pub fn multipliers(self, group: usize, byte: impl Fn(usize) -> u8) -> (i8, u8) {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::IQ4NL => (1, 1),
            Self::Q2K => ((byte(group) & 15) as i8, byte(group) >> 4),
            Self::Q3K => {
                let low = (byte(group % 8) >> (group / 8 * 4)) & 15;
                let high = (byte(8 + group % 4) >> (group / 4 * 2)) & 3;
                ((low | (high << 4)) as i8 - 32, 0)
            }
            Self::Q4K | Self::Q5K if group < 4 => ((byte(group) & 63) as i8, byte(group + 4) & 63),
            Self::Q4K | Self::Q5K => {
                // The top two bits are in the spare bits of the first four groups' bytes.
                let scale = (byte(group + 4) & 15) | ((byte(group - 4) >> 6) << 4);
                let offset = (byte(group + 4) >> 4) | ((byte(group) >> 6) << 4);
                (scale as i8, offset)
            }
            Self::Q6K => (byte(group) as i8, 0),
            Self::IQ4XS => {
                let low = (byte(2 + group / 2) >> (group % 2 * 4)) & 15;
                let high = (byte(group / 4) >> (group % 4 * 2)) & 3;
                ((low | (high << 4)) as i8 - 32, 0)
            }
        }
    }

    /// Whether the offset is minus the product of its f16 value and its multiplier, as in the blocks of 256.
    #[inline]
    pub const fn negates_offset(self) -> bool {
        self.block_len() > 32
    }

    /// The code of element `32 * p + j` of a block, where `j` is below 32.
    #[inline(always)]
    pub fn code(self, block: &[u8], p: usize, j: usize) -> u8 {
        // Sixteen bytes hold 16 codes in their low nibbles, and the next 16 in their high nibbles.
        let nibble = |at: usize| (block[at + j % 16] >> (j / 16 * 4)) & 15;
        // Thirty-two bytes hold `width` bits of one run of 32 codes after another, from the low bits up.
        let field = |at: usize, width: usize| {
            let runs = 8 / width;
            (block[at + p / runs * 32 + j] >> (p % runs * width)) & ((1 << width) - 1)
        };
        let fifth_bit = |at: usize| (block[at + j / 8] >> (j % 8)) & 1;
        match self {
            // Flipping the sign bit of a signed byte adds 128 to it.
            Self::Q8_0 => block[2 + j] ^ 0x80,
            Self::Q4_0 | Self::IQ4NL => nibble(2),
            Self::Q4_1 => nibble(4),
            Self::Q5_0 => nibble(6) | (fifth_bit(2) << 4),
            Self::Q5_1 => nibble(8) | (fifth_bit(4) << 4),
            Self::Q2K => field(16, 2),
            Self::Q3K => field(32, 2) | (field(0, 1) << 2),
            Self::Q4K => field(16, 4),
            Self::Q5K => field(48, 4) | (field(16, 1) << 4),
            Self::Q6K => {
                let low = (block[p / 4 * 64 + p % 2 * 32 + j] >> (p / 2 % 2 * 4)) & 15;
                low | (field(128, 2) << 4)
            }
            Self::IQ4XS => nibble(8 + 16 * p),
        }
    }

    /// The block that holds element `index` of a tensor, and the element's place in that block.
    #[inline(always)]
    fn locate(self, bytes: &[u8], index: usize) -> (&[u8], usize) {
        // The length is a power of two, so a shift and a mask stand in for a division.
        let block = index >> self.block_len().ilog2();
        (&bytes[block * self.block_bytes()..], index & (self.block_len() - 1))
    }

    /// The quant of element `index` of a tensor, whose blocks are `bytes`.
    #[inline]
    pub fn quant(self, bytes: &[u8], index: usize) -> i8 {
        let (block, i) = self.locate(bytes, index);
        let code = self.code(block, i / 32, i % 32);
        match self.coding().levels {
            Levels::Linear(zero_point) => code.wrapping_sub(zero_point) as i8,
            Levels::Table => Levels::TABLE[usize::from(code)],
        }
    }

    /// The scale, and any offset, of the group that holds element `index` of a tensor.
    #[inline]
    pub fn scale_and_offset(self, bytes: &[u8], index: usize) -> (f32, Option<f32>) {
        let (block, i) = self.locate(bytes, index);
        let f16_at = |at: usize| float::widen_f16(u16::from_le_bytes([block[at], block[at + 1]]));
        let group = i >> self.coding().group_len.ilog2();
        let (scale, offset) = self.multipliers(group, |j| block[self.multiplier_bytes().start + j]);
        let scale = f16_at(self.scale_offsets()[0]) * f32::from(scale);
        let offset = self.scale_offsets().get(1).map(|&at| {
            let product = f16_at(at) * f32::from(offset);
            if self.negates_offset() { -product } else { product }
        });
        (scale, offset)
    }

    /// Dequantises element `index` of a tensor, whose blocks are `bytes`.
    #[inline]
    pub fn element_of_tensor(self, bytes: &[u8], index: usize) -> f32 {
        dequantise(self.quant(bytes, index), self.scale_and_offset(bytes, index))
    }

    /// Dequantises the elements of a tensor from `start` on into `values`. Both ends lie between groups.
    pub fn dequantise(self, bytes: &[u8], start: usize, values: &mut [f32]) {
        let group_len = self.coding().group_len;
        for (first, values) in (start..).step_by(group_len).zip(values.chunks_mut(group_len)) {
            let scale_and_offset = self.scale_and_offset(bytes, first);
            for (index, value) in (first..).zip(values) {
                *value = dequantise(self.quant(bytes, index), scale_and_offset);
            }
        }
    }
}

#[inline(always)]
fn dequantise(quant: i8, (scale, offset): (f32, Option<f32>)) -> f32 {
    let product = scale * f32::from(quant);
    match offset {
        Some(offset) => product + offset,
        None => product,
    }
}
