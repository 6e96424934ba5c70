//! GGUF's blocks on the device, by rule 2 (storage types).
//!
//! The host repacks a row of blocks into two streams of words, which together keep its size. In both, a *run* is 32
//! consecutive elements: a whole block of the small formats, and an eighth of the others.
//!
//! | Module | Stream |
//! |---|---|
//! | `codes` | Each run's codes, in one layout for each width of code. Kernels load them 16 bytes at a time |
//! | `scales` | The *header*: the f16 values and the multipliers, from which a group's scale and offset come |

pub(super) mod codes;
pub(super) mod scales;

use isobit_core::{BlockFormat, Levels};

use self::scales::GroupScale;
use crate::float::{F32, exact_region};
use crate::lang::{U32, Word, target};

pub(super) const RUN_LEN: u32 = 32;

/// The values of four elements of one group, from their codes.
pub(super) fn dequantise(format: BlockFormat, codes: U32, group: GroupScale) -> [F32; 4] {
    let (bytes, zero_point) = match format.coding().levels {
        Levels::Linear(zero_point) => (codes, f32::from(zero_point)),
        Levels::Table => (codes::look_up_levels(codes, 0x80), 128.0),
    };
    [0, 1, 2, 3].map(|byte| {
        let value = exact_region(|| {
            let quant = byte_minus(bytes, byte.into(), zero_point);
            // The product is exact, so fusing it changes no bit.
            match group.offset {
                Some(offset) => group.scale.fma(quant, offset),
                None => group.scale * quant,
            }
        });
        value.poison_unless_finite(&group.floats())
    })
}

const TWO_TO_THE_23: f32 = 8_388_608.0;

/// Byte number `index` of a word, minus `zero_point`, as an f32 and with no conversion instruction.
///
/// The byte is put in the significand of 2^23, and one exact subtraction removes both 2^23 and the zero point.
fn byte_minus(word: U32, index: U32, zero_point: f32) -> F32 {
    let biased = if target().byte_permute {
        word.permute(TWO_TO_THE_23.to_bits(), index | 0x7650)
    } else {
        extract_byte(word, index) | TWO_TO_THE_23.to_bits()
    };
    F32::from_bits(biased) - F32::from(TWO_TO_THE_23 + zero_point)
}

fn extract_byte(word: U32, index: U32) -> U32 {
    (word >> (index * 8)) & 255
}
