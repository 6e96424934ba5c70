//! The codes of a run, in as many words as a code has bits.
//!
//! A code is cut into *planes* of 8, 4, 2 or 1 bits, the low bits first, and a plane of w bits takes w words. A *quad* is
//! four consecutive elements, which lie in the four bytes of one word of each plane. A word holds 8 / w consecutive quads,
//! from the low bits of its bytes up. So a shift and a mask leave a quad's codes as bytes, which is what `dp4a` takes.

use isobit_core::{BlockFormat, Levels};

use super::{RUN_LEN, extract_byte};
use crate::lang::{U32, select_element, target};

/// A word with 1 in each byte.
const BYTES: u32 = 0x0101_0101;
pub(crate) const QUADS_PER_RUN: u32 = RUN_LEN / 4;

/// Some of the bits of every code of a run.
#[derive(Clone, Copy)]
struct Plane {
    /// Its lowest bit in a code, which is also its first word in the run.
    start: u32,
    width: u32,
}

impl Plane {
    fn quads_per_word(self) -> u32 {
        8 / self.width
    }

    fn mask(self) -> u32 {
        BYTES * ((1 << self.width) - 1)
    }
}

pub(crate) fn words_per_run(format: BlockFormat) -> u32 {
    format.coding().bits as u32
}

fn planes(format: BlockFormat) -> impl Iterator<Item = Plane> {
    let bits = words_per_run(format);
    let widths = [8, 4, 2, 1].into_iter().filter(move |width| bits & width != 0);
    widths.map(move |width| Plane { start: bits & !(2 * width - 1), width })
}

/// The words of run number `run` of a block, of which the first [`words_per_run`] count.
pub(crate) fn pack_run(format: BlockFormat, block: &[u8], run: usize) -> [u32; 8] {
    let mut codes = [0; RUN_LEN as usize];
    for (index, code) in codes.iter_mut().enumerate() {
        *code = format.code(block, run, index);
    }
    let mut words = [0; 8];
    for plane in planes(format) {
        for (quad, &bytes) in (0..).zip(codes.as_chunks().0) {
            let bits = (u32::from_le_bytes(bytes) >> plane.start) & plane.mask();
            let first_bit = quad * plane.width;
            words[(plane.start + first_bit / 8) as usize] |= bits << (first_bit % 8);
        }
    }
    words
}

/// For each plane, the word of a run that holds a quad.
pub(crate) fn words_of_quad(format: BlockFormat, quad: U32) -> Vec<U32> {
    planes(format).map(|plane| quad.div_rem(plane.quads_per_word()).0 + plane.start).collect()
}

/// A quad's codes, one in each byte, from its [`words_of_quad`].
pub(crate) fn unpack_quad(format: BlockFormat, words: &[U32], quad: U32) -> U32 {
    let mut codes = U32::ZERO;
    for (plane, &word) in planes(format).zip(words) {
        if plane.width == 8 {
            return word;
        }
        let (_, place) = quad.div_rem(plane.quads_per_word());
        codes = codes | (((word >> (place * plane.width)) & plane.mask()) << plane.start);
    }
    codes
}

/// A quad's codes, one in each byte, from all the words of its run.
pub(crate) fn quad_of_run(format: BlockFormat, run: &[U32], quad: U32) -> U32 {
    let word = |plane: Plane| {
        let own = &run[plane.start as usize..][..plane.width as usize];
        select_element(own, quad.div_rem(plane.quads_per_word()).0)
    };
    unpack_quad(format, &planes(format).map(word).collect::<Vec<_>>(), quad)
}

/// The quants of a run as signed bytes, with a word for each quad.
pub(crate) fn signed_quants(format: BlockFormat, run: &[U32]) -> Vec<U32> {
    let quants = |quad: u32| {
        let codes = quad_of_run(format, run, quad.into());
        match format.coding().levels {
            Levels::Linear(0) => codes,
            // Adding 128 less the zero point carries into no other byte, and flipping the top bit takes 128 away.
            Levels::Linear(zero_point) => {
                (codes + BYTES * (128 - u32::from(zero_point))) ^ (BYTES * 0x80)
            }
            Levels::Table => look_up_levels(codes, 0),
        }
    };
    (0..QUADS_PER_RUN).map(quants).collect()
}

/// Replaces each byte, which is below 16, by its entry in [`Levels::TABLE`] plus `bias`. The table is four constants.
pub(super) fn look_up_levels(codes: U32, bias: u8) -> U32 {
    let levels = Levels::TABLE.map(|level| (level as u8).wrapping_add(bias));
    let table = [0, 1, 2, 3].map(|i| U32::from(u32::from_le_bytes(levels.as_chunks().0[i])));
    if target().byte_permute {
        let nibbles = (codes | (codes >> 4)).permute(0, 0x4420);
        let low = table[0].permute(table[1], nibbles & 0x7777);
        let high = table[2].permute(table[3], nibbles & 0x7777);
        return low.permute(high, ((nibbles & 0x8888) >> 1) | 0x3210);
    }
    let [a, b, c, d] = [0, 1, 2, 3].map(|i: u32| {
        let (word, byte) = extract_byte(codes, i.into()).div_rem(4);
        extract_byte(select_element(&table, word), byte) << (8 * i)
    });
    a | b | c | d
}
