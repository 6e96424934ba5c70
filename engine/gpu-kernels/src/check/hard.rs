//! Operands on which arithmetic tends to go wrong.

use std::ops::RangeInclusive;

use isobit_ops::host::Random;

/// The bits of a float with a biased exponent in this range, or a zero. Runs of equal bits make ties.
fn hard_float(random: &mut Random, exponents: &RangeInclusive<u32>) -> u32 {
    let (low, high) = (*exponents.start(), *exponents.end());
    let exponent = match random.below(8) {
        0 => low,
        1 => high,
        2..5 => (120 + random.below(16) as u32).clamp(low, high),
        _ => low + random.below((high - low + 1) as usize) as u32,
    };
    let (word, run) = (random.word(), (1u32 << random.below(24)) - 1);
    let fraction = [word, word & !run, word | run, run, !run, run + 1, 0][random.below(7)];
    let magnitude = if random.below(24) == 0 { 0 } else { exponent << 23 | fraction & 0x7f_ffff };
    word & 0x8000_0000 | magnitude
}

/// The bits of `a`, `b` and `c`, where `c` often cancels most of `a` or of `a · b`, or lies about
/// one rounding away.
pub(crate) fn hard_triple(random: &mut Random, exponents: RangeInclusive<u32>) -> [u32; 3] {
    let [a, b, other] = [(); 3].map(|()| hard_float(random, &exponents));
    let near = [a, (f32::from_bits(a) * f32::from_bits(b)).to_bits()][random.below(2)];
    let c = match random.below(3) {
        0 => (near ^ 0x8000_0000).wrapping_add(random.below(5) as u32).wrapping_sub(2),
        1 => {
            (near & 0x7f80_0000)
                .wrapping_sub((random.below(60) as u32) << 23)
                .wrapping_add(30 << 23)
                ^ other & 0x807f_ffff
        }
        _ => other,
    };
    [a, b, if exponents.contains(&(c >> 23 & 0xff)) { c } else { other }]
}
