//! The header of a row of blocks, and the scale and the offset of a group.
//!
//! | Blocks of | Each block adds to the header |
//! |---|---|
//! | 32 | Its f16 scale `d`, and its f16 offset if it has one |
//! | 256 | A word with the f16 values `d` and `dmin`, and then its multipliers as GGUF stores them, padded to whole words |

use isobit_core::{BlockFormat, DType};

use super::{RUN_LEN, byte_minus, extract_byte};
use crate::float::{F32, exact_region};
use crate::lang::{U32, select_element};

/// The runs in a block of 256.
const RUNS_PER_LARGE_BLOCK: u32 = 8;

fn has_small_blocks(format: BlockFormat) -> bool {
    format.block_len() == RUN_LEN as usize
}

/// What a block adds to the header.
pub(crate) fn bytes_per_block(format: BlockFormat) -> usize {
    if has_small_blocks(format) {
        return 2 * format.scale_offsets().len();
    }
    4 + format.multiplier_bytes().len().next_multiple_of(4)
}

/// Writes a block's part of the header into `header`, which has zeros.
pub(crate) fn pack_block(format: BlockFormat, block: &[u8], header: &mut [u8]) {
    for (to, &from) in header.chunks_mut(2).zip(format.scale_offsets()) {
        to.copy_from_slice(&block[from..][..2]);
    }
    if !has_small_blocks(format) {
        let multipliers = &block[format.multiplier_bytes()];
        header[4..][..multipliers.len()].copy_from_slice(multipliers);
    }
}

/// The words of the header that a few consecutive runs need.
#[derive(Clone, Copy)]
pub(crate) struct HeaderSpan {
    format: BlockFormat,
    pub(crate) first_word: U32,
    pub(crate) words: usize,
    /// The place of the first of those runs among the runs that the words describe.
    first_run: U32,
}

/// What turns the quants of a group into values.
#[derive(Clone, Copy)]
pub(crate) struct GroupScale {
    pub(crate) scale: F32,
    pub(crate) offset: Option<F32>,
}

impl GroupScale {
    /// The scale, and the offset if there is one.
    pub(crate) fn floats(self) -> Vec<F32> {
        [self.scale].into_iter().chain(self.offset).collect()
    }
}

impl HeaderSpan {
    /// For span number `index` of a row, where each has `runs` runs: 1, 4 or 8.
    pub(crate) fn new(format: BlockFormat, index: U32, runs: u32) -> Self {
        let block_bytes = bytes_per_block(format) as u32;
        let (runs_per_unit, words) = if has_small_blocks(format) {
            let words = (runs * block_bytes).div_ceil(4);
            (4 * words / block_bytes, words)
        } else {
            (RUNS_PER_LARGE_BLOCK, block_bytes / 4)
        };
        let (unit, first_run) = match runs_per_unit / runs {
            1 => (index, U32::ZERO),
            spans_per_unit => {
                let (unit, span) = index.div_rem(spans_per_unit);
                (unit, span * runs)
            }
        };
        Self { format, first_word: unit * words, words: words as usize, first_run }
    }

    /// The scale of a group, from the span's `words`. `half` is 1 for the second group of a run that has two.
    pub(crate) fn group(self, words: &[U32], run: U32, half: U32) -> GroupScale {
        let run = self.first_run + run;
        let has_offset = self.format.coding().has_offset;
        if has_small_blocks(self.format) {
            let (word, place) = run.div_rem(if has_offset { 1 } else { 2 });
            let word = select_element(words, word) >> (place * 16);
            let offset = has_offset.then(|| F32::widen(DType::F16, word >> 16));
            return GroupScale { scale: F32::widen(DType::F16, word), offset };
        }
        let times = |f16: U32, multiplier: U32, bias: f32| {
            let d = F32::widen(DType::F16, f16);
            exact_region(|| d * byte_minus(multiplier, U32::ZERO, bias)).poison_unless_finite(&[d])
        };
        let Multipliers { scale, bias, offset } = self.multipliers(&words[1..], run, half);
        GroupScale {
            scale: times(words[0], scale, bias),
            offset: offset.map(|offset| -times(words[0] >> 16, offset, 0.0)),
        }
    }

    fn multipliers(self, words: &[U32], run: U32, half: U32) -> Multipliers {
        let byte =
            |words: &[U32], index: U32| extract_byte(select_element(words, index >> 2), index & 3);
        let group = run * 2 + half;
        match self.format {
            BlockFormat::Q2K => {
                let pair = byte(words, group);
                Multipliers { scale: pair & 15, bias: 0.0, offset: Some(pair >> 4) }
            }
            // A scale has 6 bits: a nibble of the first 8 bytes, below two bits of the last 4.
            BlockFormat::Q3K => {
                let low = (byte(&words[..2], group & 7) >> ((group >> 3) * 4)) & 15;
                let high = (extract_byte(words[2], group & 3) >> ((group >> 2) * 2)) & 3;
                Multipliers { scale: low | (high << 4), bias: 32.0, offset: None }
            }
            // Runs 0 to 3 have the low 6 bits of a byte of each of the first two words. Runs 4 to 7 have a nibble of the
            // third word each, below the top 2 bits of those bytes.
            BlockFormat::Q4K | BlockFormat::Q5K => {
                let [scale, min, nibbles] = [0, 1, 2].map(|i| extract_byte(words[i], run & 3));
                let six_bits =
                    |byte: U32, nibble: U32| run.lt(4).select(byte & 63, nibble | (byte >> 6 << 4));
                let offset = Some(six_bits(min, nibbles >> 4));
                Multipliers { scale: six_bits(scale, nibbles & 15), bias: 0.0, offset }
            }
            // Flipping the sign bit of a signed byte adds 128 to it.
            BlockFormat::Q6K => {
                Multipliers { scale: byte(words, group) ^ 0x80, bias: 128.0, offset: None }
            }
            // A scale has 6 bits: a nibble of the last 4 bytes, below two bits of the first 2.
            BlockFormat::IQ4XS => {
                let low = (((words[0] >> 16) | (words[1] << 16)) >> (run * 4)) & 15;
                let high = (words[0] >> (run * 2)) & 3;
                Multipliers { scale: low | (high << 4), bias: 32.0, offset: None }
            }
            BlockFormat::Q8_0
            | BlockFormat::Q4_0
            | BlockFormat::Q4_1
            | BlockFormat::Q5_0
            | BlockFormat::Q5_1
            | BlockFormat::IQ4NL => unreachable!("a block of 32 has no multipliers"),
        }
    }
}

/// A group's multipliers of `d` and of `dmin`. That of `d` is `scale - bias`.
struct Multipliers {
    scale: U32,
    bias: f32,
    offset: Option<U32>,
}
