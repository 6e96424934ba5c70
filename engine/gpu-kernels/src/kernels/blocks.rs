//! GGUF blocks on the device, decoded four elements at a time.
//!
//! A block keeps its bytes, with two more after its scale where that aligns the rest to words. The words of
//! neighbouring lines are interleaved, so neighbouring threads load neighbouring words.

use isobit_core::{DType, blocks};

use crate::float::{F32, exactly};
use crate::lang::{U32, Word};

pub(super) fn words_in_block(dtype: DType) -> usize {
    dtype.size().div_ceil(4)
}

/// A block's words, as bytes.
pub(super) fn aligned(dtype: DType, block: &[u8]) -> impl Iterator<Item = u8> {
    let (head, rest) = block.split_at(blocks::scales(dtype)[0] + 2);
    let padding = std::iter::repeat_n(0, 4 * words_in_block(dtype) - block.len());
    head.iter().copied().chain(padding).chain(rest.iter().copied())
}

/// `number - bias` for a number below 2^23, which fits the significand of that power.
fn centred(number: U32, bias: f32) -> F32 {
    F32::from_bits(number | 0x4b00_0000) - F32::from(8_388_608.0 + bias)
}

/// Elements `4 * quad` and the next three of a line whose words `load` gives.
pub(super) fn decode(dtype: DType, quad: U32, load: impl Fn(U32) -> U32) -> [F32; 4] {
    let (block, quad) = quad.div_rem(dtype.block_len() as u32 / 4);
    let word = |index: U32| load(block * words_in_block(dtype) as u32 + index);
    let scales = word((blocks::scales(dtype)[0] as u32 / 4).into());
    let (d, second) = (F32::widen(DType::F16, scales), || F32::widen(DType::F16, scales >> 16));
    // `run` words from `at` hold as many quads in their low nibbles, and as many again in their high ones.
    let nibbles = |at: u32, run: u32| {
        let (halves, place) = quad.div_rem(run);
        (word((halves >> 1) * run + place + at) >> ((halves & 1) * 4)) & 0x0f0f_0f0f
    };
    let byte = |word: U32, place: U32| (word >> (place * 8)) & 255;
    // One number to a byte, their bias, the scale and any offset.
    let (numbers, bias, scale, offset) = match dtype {
        DType::Q8_0 => (word(quad + 1) ^ 0x8080_8080, 128.0, d, None),
        DType::Q4_0 => (nibbles(1, 4), 8.0, d, None),
        DType::Q4_1 => (nibbles(1, 4), 0.0, d, Some(second())),
        DType::Q5_0 => {
            // The product spreads four bits to bit 4 of each byte.
            let high = (((word(1.into()) >> (quad * 4)) & 15) * 0x0204_0810) & 0x1010_1010;
            (nibbles(2, 4) | high, 16.0, d, None)
        }
        DType::Q4K | DType::Q5K => {
            let (part, place) = quad.div_rem(8);
            let [a, b, c] = [1, 2, 3].map(|index| byte(word(index.into()), part & 3));
            let scale = part.lt(4).select(a & 63, (c & 15) | (a >> 6 << 4));
            let offset = part.lt(4).select(b & 63, (c >> 4) | (b >> 6 << 4));
            let numbers = match dtype {
                DType::Q4K => nibbles(4, 8),
                _ => nibbles(12, 8) | (((word(place + 4) >> part) & 0x0101_0101) << 4),
            };
            let least = second();
            (
                numbers,
                0.0,
                exactly(|| d * centred(scale, 0.0)),
                Some(-exactly(|| least * centred(offset, 0.0))),
            )
        }
        _ => {
            let (part, place) = quad.div_rem(8);
            let high = (word((part >> 2) * 8 + place + 32) >> ((part & 3) * 2)) & 0x0303_0303;
            let scale = byte(word((quad >> 4) + 48), (quad >> 2) & 3) ^ 0x80;
            (nibbles(0, 16) | (high << 4), 32.0, exactly(|| d * centred(scale, 128.0)), None)
        }
    };
    let sources = if offset.is_some() { vec![d, second()] } else { vec![d] };
    [0, 1, 2, 3].map(|place: u32| {
        let number = byte(numbers, place.into());
        let value = exactly(|| {
            let product = scale * centred(number, bias);
            offset.map_or(product, |offset| product + offset)
        });
        value.suspect_unless_finite(&sources)
    })
}
