//! Random operands that expose wrong rounding: ties, cancellation, and the ends of a range of exponents.

use std::ops::RangeInclusive;

use isobit_ops::host::Random;

use crate::float::SIGN_BIT;

const EXPONENT_MASK: u32 = 0x7f80_0000;
const FRACTION_MASK: u32 = 0x007f_ffff;

/// The bits of a float whose biased exponent is in `exponents`, or now and then of a zero.
fn hard_float(random: &mut Random, exponents: &RangeInclusive<u32>) -> u32 {
    let low = *exponents.start();
    let high = *exponents.end();
    let exponent = match random.below(8) {
        0 => low,
        1 => high,
        2..5 => (120 + random.below(16) as u32).clamp(low, high),
        _ => low + random.below((high - low + 1) as usize) as u32,
    };
    // Fractions with long runs of zeros or ones lead to ties and to long carries.
    let word = random.word();
    let run = (1u32 << random.below(24)) - 1;
    let fraction = [word, word & !run, word | run, run, !run, run + 1, 0][random.below(7)];
    let is_zero = random.below(24) == 0;
    let magnitude = if is_zero { 0 } else { (exponent << 23) | (fraction & FRACTION_MASK) };
    (word & SIGN_BIT) | magnitude
}

/// The bits of operands `a`, `b` and `c`, for `a + c` or `fma(a, b, c)`.
pub(crate) fn hard_triple(random: &mut Random, exponents: RangeInclusive<u32>) -> [u32; 3] {
    let [a, b, unrelated] = std::array::from_fn(|_| hard_float(random, &exponents));
    let product = (f32::from_bits(a) * f32::from_bits(b)).to_bits();
    let other_term = [a, product][random.below(2)];
    let c = match random.below(3) {
        // Within 2 ULP of cancelling the other term.
        0 => (other_term ^ SIGN_BIT).wrapping_add(random.below(5) as u32).wrapping_sub(2),
        // With an exponent within 30 of the other term's, so that the smaller term decides the rounding.
        1 => {
            let lowered =
                (other_term & EXPONENT_MASK).wrapping_sub((random.below(60) as u32) << 23);
            lowered.wrapping_add(30 << 23) ^ (unrelated & !EXPONENT_MASK)
        }
        _ => unrelated,
    };
    let is_in_range = exponents.contains(&((c & EXPONENT_MASK) >> 23));
    [a, b, if is_in_range { c } else { unrelated }]
}
