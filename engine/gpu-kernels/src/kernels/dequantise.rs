//! Dequantising GGUF's blocks on the device, by rule 2 (storage types), four consecutive elements at a time.
//!
//! In every format an element is `scale * (quant - zero_point) + offset`. Four quants are unpacked together, one to
//! each byte of a word. A shader loads only whole words, so the host pads a block with two bytes after its f16 scale
//! `d` where its size requires. In words, and with ggml's names for the fields, the blocks are then:
//!
//! | Format | Elements | Words |
//! |---|---|---|
//! | Q8_0 | 32 | 0: `d`; 1–8: `qs`, signed bytes |
//! | Q4_0 | 32 | 0: `d`; 1–4: `qs`, nibbles |
//! | Q4_1 | 32 | 0: `d` and `m`; 1–4: `qs`, nibbles |
//! | Q5_0 | 32 | 0: `d`; 1: `qh`, fifth bits; 2–5: `qs`, nibbles |
//! | Q5_1 | 32 | 0: `d` and `m`; 1: `qh`, fifth bits; 2–5: `qs`, nibbles |
//! | Q2_K | 256 | 0–3: `scales`, nibbles; 4–19: `qs`, pairs of bits; 20: `d` and `dmin` |
//! | Q3_K | 256 | 0–7: `hmask`, third bits; 8–23: `qs`, pairs of bits; 24–26: `scales`; 27: `d` |
//! | Q4_K | 256 | 0: `d` and `dmin`; 1–3: `scales`; 4–35: `qs`, nibbles |
//! | Q5_K | 256 | 0: `d` and `dmin`; 1–3: `scales`; 4–11: `qh`, fifth bits; 12–43: `qs`, nibbles |
//! | Q6_K | 256 | 0–31: `ql`, nibbles; 32–47: `qh`, top two bits; 48–51: `scales`, signed bytes; 52: `d` |
//! | IQ4_NL | 32 | 0: `d`; 1–4: `qs`, nibbles that index a table |
//! | IQ4_XS | 256 | 0: `d` and `scales_h`; 1: `scales_l`; 2–33: `qs`, nibbles that index a table |

use isobit_core::{BlockFormat, DType, Levels};

use crate::float::{F32, exact_region};
use crate::lang::{U32, Word};

pub(super) fn words_per_block(format: BlockFormat) -> usize {
    format.block_bytes().div_ceil(4)
}

/// Where a block's `d` is, in bytes.
fn d_offset(format: BlockFormat) -> usize {
    format.scale_offsets()[0]
}

/// A block's bytes, padded to whole words.
pub(super) fn pad_block(format: BlockFormat, block: &[u8]) -> impl Iterator<Item = u8> {
    let (through_d, rest) = block.split_at(d_offset(format) + 2);
    let padding = std::iter::repeat_n(0, 4 * words_per_block(format) - block.len());
    through_d.iter().copied().chain(padding).chain(rest.iter().copied())
}

/// The four elements from `4 * vector` of a row of padded blocks. `load_word` loads a word of that row.
pub(super) fn dequantise_vec4(
    format: BlockFormat,
    vector: U32,
    load_word: &dyn Fn(U32) -> U32,
) -> [F32; 4] {
    let (block, vector) = vector.div_rem(format.block_len() as u32 / 4);
    let word = |index: U32| load_word(block * words_per_block(format) as u32 + index);
    let header = word((d_offset(format) as u32 / 4).into());
    let reader = BlockReader { word: &word, vector, header, d: F32::widen(DType::F16, header) };

    let Quants { bytes, zero_point, scale, offset } = match format {
        BlockFormat::Q8_0 => reader.q8_0(),
        BlockFormat::Q4_0 => reader.q4_0(),
        BlockFormat::Q4_1 => reader.q4_1(),
        BlockFormat::Q5_0 => reader.q5_0(),
        BlockFormat::Q5_1 => reader.q5_1(),
        BlockFormat::Q2K => reader.q2_k(),
        BlockFormat::Q3K => reader.q3_k(),
        BlockFormat::Q4K => reader.q4_k(),
        BlockFormat::Q5K => reader.q5_k(),
        BlockFormat::Q6K => reader.q6_k(),
        BlockFormat::IQ4NL => reader.iq4_nl(),
        BlockFormat::IQ4XS => reader.iq4_xs(),
    };
    let mut stored_floats = vec![reader.d];
    if offset.is_some() {
        stored_floats.push(reader.second_f16());
    }
    [0, 1, 2, 3].map(|i: u32| {
        let quant = extract_byte(bytes, i.into());
        let value = exact_region(|| {
            let scaled = scale * to_f32_minus(quant, zero_point);
            match offset {
                Some(offset) => scaled + offset,
                None => scaled,
            }
        });
        value.poison_unless_finite(&stored_floats)
    })
}

/// Four quants, and what turns them into values.
struct Quants {
    /// One unsigned quant in each byte.
    bytes: U32,
    zero_point: f32,
    scale: F32,
    offset: Option<F32>,
}

/// Reads the fields of one block that four consecutive elements need.
struct BlockReader<'a> {
    /// Loads a word of the block.
    word: &'a dyn Fn(U32) -> U32,
    /// The index of the first element in the block, divided by 4.
    vector: U32,
    /// The word with `d` in its low half.
    header: U32,
    d: F32,
}

impl BlockReader<'_> {
    fn load(&self, word: impl Into<U32>) -> U32 {
        (self.word)(word.into())
    }

    /// `m` or `dmin`, in the formats that have one.
    fn second_f16(&self) -> F32 {
        F32::widen(DType::F16, self.header >> 16)
    }

    /// The low 4 bits of the four quants, from the field that starts at `first_word`.
    ///
    /// Each run of `run_words` words holds that many vectors in its low nibbles, and the next ones in its high nibbles.
    fn nibbles(&self, first_word: u32, run_words: u32) -> U32 {
        let (half_run, word_in_run) = self.vector.div_rem(run_words);
        let word = self.load((half_run >> 1) * run_words + word_in_run + first_word);
        (word >> ((half_run & 1) * 4)) & 0x0f0f_0f0f
    }

    fn q8_0(&self) -> Quants {
        // Flipping the sign bit of a signed byte adds 128 to it.
        let bytes = self.load(self.vector + 1) ^ 0x8080_8080;
        Quants { bytes, zero_point: 128.0, scale: self.d, offset: None }
    }

    fn q4_0(&self) -> Quants {
        Quants { bytes: self.nibbles(1, 4), zero_point: 8.0, scale: self.d, offset: None }
    }

    fn q4_1(&self) -> Quants {
        let bytes = self.nibbles(1, 4);
        Quants { bytes, zero_point: 0.0, scale: self.d, offset: Some(self.second_f16()) }
    }

    /// The quants of Q5_0 and Q5_1.
    fn five_bits(&self) -> U32 {
        let four_bits = (self.load(1) >> (self.vector * 4)) & 15;
        // The multiplication moves bit i to bit 4 of byte i.
        let fifth_bits = (four_bits * 0x0204_0810) & 0x1010_1010;
        self.nibbles(2, 4) | fifth_bits
    }

    /// Two bits of the four quants, from the field that starts at `first_word`. Each 8 words hold those bits for four
    /// runs of 32 elements.
    fn bit_pairs(&self, first_word: u32) -> U32 {
        let (run, vector_in_run) = self.vector.div_rem(8);
        let word = self.load((run >> 2) * 8 + vector_in_run + first_word);
        (word >> ((run & 3) * 2)) & 0x0303_0303
    }

    /// Byte number `index` of the field that starts at `first_word`.
    fn byte(&self, first_word: u32, index: U32) -> U32 {
        extract_byte(self.load((index >> 2) + first_word), index & 3)
    }

    /// `d` times a multiplier that is stored with a bias.
    fn scaled_d(&self, multiplier: U32, bias: f32) -> F32 {
        exact_region(|| self.d * to_f32_minus(multiplier, bias))
    }

    fn q5_0(&self) -> Quants {
        Quants { bytes: self.five_bits(), zero_point: 16.0, scale: self.d, offset: None }
    }

    fn q5_1(&self) -> Quants {
        let bytes = self.five_bits();
        Quants { bytes, zero_point: 0.0, scale: self.d, offset: Some(self.second_f16()) }
    }

    fn q2_k(&self) -> Quants {
        // Each 16 elements have a byte, with their scale below their minimum.
        let multipliers = self.byte(0, self.vector >> 2);
        let bytes = self.bit_pairs(4);
        let dmin = self.second_f16();
        let scale = self.scaled_d(multipliers & 15, 0.0);
        let offset = -exact_region(|| dmin * to_f32_minus(multipliers >> 4, 0.0));
        Quants { bytes, zero_point: 0.0, scale, offset: Some(offset) }
    }

    fn q3_k(&self) -> Quants {
        let third_bits = (self.load(self.vector & 7) >> (self.vector >> 3)) & 0x0101_0101;
        let bytes = self.bit_pairs(8) | (third_bits << 2);
        // Each 16 elements have a scale of 6 bits: a nibble of the first 8 bytes, below two bits of the last 4.
        let group = self.vector >> 2;
        let low = (self.byte(24, group & 7) >> ((group >> 3) * 4)) & 15;
        let high = (self.byte(26, group & 3) >> ((group >> 2) * 2)) & 3;
        let scale = self.scaled_d(low | (high << 4), 32.0);
        Quants { bytes, zero_point: 4.0, scale, offset: None }
    }

    fn iq4_nl(&self) -> Quants {
        let bytes = look_up_levels(self.nibbles(1, 4));
        Quants { bytes, zero_point: 128.0, scale: self.d, offset: None }
    }

    fn iq4_xs(&self) -> Quants {
        // Each 32 elements have a scale of 6 bits: a nibble of `scales_l`, below two bits of `scales_h`.
        let group = self.vector >> 3;
        let low = (self.load(1) >> (group * 4)) & 15;
        let high = (self.header >> (group * 2 + 16)) & 3;
        let bytes = look_up_levels(self.nibbles(2, 4));
        let scale = self.scaled_d(low | (high << 4), 32.0);
        Quants { bytes, zero_point: 128.0, scale, offset: None }
    }

    fn q4_k(&self) -> Quants {
        self.with_sub_block_scales(|_, _| self.nibbles(4, 8))
    }

    fn q5_k(&self) -> Quants {
        self.with_sub_block_scales(|sub_block, vector_in_sub_block| {
            let nibbles = self.nibbles(12, 8);
            let fifth_bits = (self.load(vector_in_sub_block + 4) >> sub_block) & 0x0101_0101;
            nibbles | (fifth_bits << 4)
        })
    }

    /// What Q4_K and Q5_K share: 8 sub-blocks of 32 elements, each with a 6-bit scale and a 6-bit minimum.
    ///
    /// `load_quants` is given the sub-block, and the vector's index in it.
    fn with_sub_block_scales(&self, load_quants: impl FnOnce(U32, U32) -> U32) -> Quants {
        let (sub_block, vector_in_sub_block) = self.vector.div_rem(8);
        // Sub-blocks 0 to 3 have the low 6 bits of a byte of word 1 and of word 2. Sub-blocks 4 to 7 have a nibble of
        // word 3 each, below the top 2 bits of those bytes.
        let [scale_byte, min_byte, nibble_pair] =
            [1, 2, 3].map(|word: u32| extract_byte(self.load(word), sub_block & 3));
        let scale =
            sub_block.lt(4).select(scale_byte & 63, (nibble_pair & 15) | (scale_byte >> 6 << 4));
        let min = sub_block.lt(4).select(min_byte & 63, (nibble_pair >> 4) | (min_byte >> 6 << 4));

        let bytes = load_quants(sub_block, vector_in_sub_block);
        let dmin = self.second_f16();
        let scale = self.scaled_d(scale, 0.0);
        let offset = -exact_region(|| dmin * to_f32_minus(min, 0.0));
        Quants { bytes, zero_point: 0.0, scale, offset: Some(offset) }
    }

    fn q6_k(&self) -> Quants {
        let top_bits = self.bit_pairs(32);
        // Each 16 elements have a signed scale, which is biased by 128 here.
        let scale = self.byte(48, self.vector >> 2) ^ 0x80;

        let bytes = self.nibbles(0, 16) | (top_bits << 4);
        let scale = self.scaled_d(scale, 128.0);
        Quants { bytes, zero_point: 32.0, scale, offset: None }
    }
}

/// Replaces each byte, which is below 16, by its entry in [`Levels::TABLE`] plus 128. The table is four constant words.
fn look_up_levels(codes: U32) -> U32 {
    let biased = Levels::TABLE.map(|level| level as u8 ^ 0x80);
    let words = [0, 1, 2, 3].map(|i| U32::from(u32::from_le_bytes(biased.as_chunks().0[i])));
    let [a, b, c, d] = [0, 1, 2, 3].map(|i: u32| {
        let code = extract_byte(codes, i.into());
        let is_even_word = (code & 4).lt(4);
        let low_half = is_even_word.select(words[0], words[1]);
        let high_half = is_even_word.select(words[2], words[3]);
        extract_byte(code.lt(8).select(low_half, high_half), code & 3) << (8 * i)
    });
    a | b | c | d
}

fn extract_byte(word: U32, index: U32) -> U32 {
    (word >> (index * 8)) & 255
}

/// `integer - zero_point` as an f32, for an integer below 2^23, with no conversion instruction.
///
/// The integer is ORed into the significand of 2^23, and one exact subtraction removes both 2^23 and the zero point.
fn to_f32_minus(integer: U32, zero_point: f32) -> F32 {
    const TWO_TO_THE_23: f32 = 8_388_608.0;
    F32::from_bits(integer | TWO_TO_THE_23.to_bits()) - F32::from(TWO_TO_THE_23 + zero_point)
}
