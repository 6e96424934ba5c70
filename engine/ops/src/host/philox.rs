//! Philox4x32-10, the counter-based generator of rule 7 (random bits).
//!
//! Each block of four words is a function of the key and the block's number alone, so blocks can be computed in any
//! order and on any device.

use isobit_core::{BlockFormat, Levels, float};

/// The multipliers that each round applies to words 0 and 2 of the counter.
pub const PHILOX_FACTORS: [u32; 2] = [0xd251_1f53, 0xcd9e_8d57];
/// The increments that each round adds to the two words of the key.
pub const PHILOX_KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];

/// Block number `block` of the random words for the key `[seed low, seed high, stream, position]`.
#[inline]
pub fn philox(key: [i32; 4], block: u32) -> [u32; 4] {
    let [low, high, stream, position] = key.map(|word| word as u32);
    rounds([block, 0, position, stream], [low, high])
}

/// The key that the `random_bits` and `sample` ops take.
pub fn random_key(seed: u64, stream: u32, position: u32) -> [i32; 4] {
    [seed as i32, (seed >> 32) as i32, stream as i32, position as i32]
}

#[inline]
fn rounds(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = u64::from(PHILOX_FACTORS[0]) * u64::from(counter[0]);
        let second = u64::from(PHILOX_FACTORS[1]) * u64::from(counter[2]);
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(PHILOX_KEY_STEPS[0]), key[1].wrapping_add(PHILOX_KEY_STEPS[1])];
    }
    counter
}

/// The random words of one key, in order, for seeded weights and test data.
#[derive(Clone, Debug)]
pub struct Random {
    key: [i32; 4],
    /// The number of words drawn so far.
    drawn: u64,
    block: [u32; 4],
}

impl Random {
    /// The words for a seed and a stream, at position 0.
    pub fn new(seed: u64, stream: u32) -> Self {
        Self { key: random_key(seed, stream, 0), drawn: 0, block: [0; 4] }
    }

    /// The words from number `4 * block` on, so that threads can fill parts of one tensor.
    #[doc(hidden)]
    #[must_use]
    pub fn from_block(self, block: usize) -> Self {
        Self { drawn: 4 * block as u64, ..self }
    }

    /// The next word.
    #[inline]
    pub fn word(&mut self) -> u32 {
        let lane = (self.drawn % 4) as usize;
        if lane == 0 {
            self.block = philox(self.key, (self.drawn / 4) as u32);
        }
        self.drawn += 1;
        self.block[lane]
    }

    /// An integer below `limit`, or 0 if `limit` is 0.
    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.word()) * limit as u128) >> 32) as usize
    }

    /// Fills GGUF blocks with random bytes, four from each word, and with scales that keep values to about `radius`.
    #[doc(hidden)]
    pub fn fill_blocks(&mut self, format: BlockFormat, radius: f32, bytes: &mut [u8]) {
        let coding = format.coding();
        let codes = if coding.levels == Levels::Table { 256 } else { 1 << coding.bits };
        let multipliers = if format.multiplier_bytes().is_empty() { 1 } else { 32 };
        let [low, high] = float::narrow_f16(radius / (codes * multipliers) as f32).to_le_bytes();
        for piece in bytes.chunks_mut(4) {
            piece.copy_from_slice(&self.word().to_le_bytes()[..piece.len()]);
        }
        for block in bytes.chunks_mut(format.block_bytes()) {
            for &offset in format.scale_offsets() {
                let sign = block[offset + 1] & 0x80;
                block[offset..][..2].copy_from_slice(&[low, sign | high]);
            }
        }
    }

    /// A multiple of 2^-23 in `[-1, 1)`.
    #[inline]
    pub fn uniform(&mut self) -> f32 {
        (self.word() as i32 >> 8) as f32 / 8_388_608.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The known answers that the generator's authors publish with Random123.
    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(rounds([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(rounds([!0; 4], [!0; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
        assert_eq!(
            rounds(
                [0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344],
                [0xa409_3822, 0x299f_31d0]
            ),
            [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]
        );
    }
}
