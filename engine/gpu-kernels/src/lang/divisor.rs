//! Division by a size that the host knows, as a multiplication, since no GPU has an instruction for integer division.
//!
//! The method is figure 4.1 of Granlund and Montgomery, "Division by Invariant Integers using Multiplication" (1994). It
//! is exact for every 32-bit dividend.

use super::{U32, param};

/// A divisor that is no part of the shader's text.
#[derive(Clone, Copy)]
pub(crate) struct Divisor {
    pub(crate) value: U32,
    multiplier: U32,
    shifts: [U32; 2],
}

impl Divisor {
    pub(crate) fn new(value: usize) -> Self {
        Self::from_words(Self::words(value).map(param))
    }

    /// What the device needs for a divisor: itself and its multiplier. A size of 0 is never divided by, and counts as 1.
    pub(crate) fn words(value: usize) -> [usize; 2] {
        let value = u64::from(value as u32).max(1);
        let multiplier = ((value.next_power_of_two() - value) << 32) / value + 1;
        [value as usize, multiplier as usize]
    }

    pub(crate) fn from_words([value, multiplier]: [U32; 2]) -> Self {
        let log2_ceiling = U32::from(32) - (value - 1).leading_zeros();
        let first_shift = log2_ceiling.min(1);
        Self { value, multiplier, shifts: [first_shift, log2_ceiling - first_shift] }
    }

    /// The quotient and the remainder.
    pub(crate) fn divide(self, dividend: U32) -> (U32, U32) {
        let high = dividend.mul_high(self.multiplier);
        let quotient = (high + ((dividend - high) >> self.shifts[0])) >> self.shifts[1];
        (quotient, dividend - quotient * self.value)
    }
}

/// With constant operands the recorder folds every instruction, so no device is needed.
#[test]
fn quotients_are_exact_beside_every_multiple_and_at_the_ends() {
    use crate::ir::Scalar;
    let mut random = isobit_ops::host::Random::new(1, 0);
    let powers = (1..32).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
    let drawn: Vec<u32> = (0..500).map(|_| (random.word() >> random.below(32)).max(1)).collect();
    for value in powers.chain(drawn).chain([u32::MAX]) {
        let words = Divisor::words(value as usize).map(|word| U32::from(word as u32));
        let multiples = [0, value, random.word() / value * value, u32::MAX / value * value];
        for dividend in multiples.iter().flat_map(|n| [n.wrapping_sub(1), *n, n.wrapping_add(1)]) {
            let (quotient, remainder) = Divisor::from_words(words).divide(dividend.into());
            let expected = [dividend / value, dividend % value].map(Scalar::Word);
            assert_eq!([quotient.0, remainder.0], expected, "{dividend} / {value}");
        }
    }
}
