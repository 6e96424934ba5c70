//! The model of a bounded kernel: every operation gives one of the two values of the declared format
//! that surround the true result, or anything between them, and sums add in any order.

use crate::{FloatFormat, Interval};

/// The rounding of a bounded kernel, in one format.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    /// One ULP of 1.
    epsilon: f64,
    min_normal: f64,
    max: f64,
    flushes: bool,
}

fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

impl Rounding {
    /// Rounding to `format`, which may also flush subnormals to zero.
    pub fn new(format: FloatFormat, flushes: bool) -> Self {
        let (fraction_bits, max_exponent) = match format {
            FloatFormat::F32 => (23, 127),
            FloatFormat::TF32 => (10, 127),
            FloatFormat::F16 => (10, 15),
            FloatFormat::BF16 => (7, 127),
        };
        let epsilon = power_of_two(-fraction_bits);
        let max = (2.0 - epsilon) * power_of_two(max_exponent);
        Self { epsilon, min_normal: power_of_two(1 - max_exponent), max, flushes }
    }

    /// The gap between neighbouring values of the format around `x`.
    pub fn ulp(&self, x: f64) -> f64 {
        let magnitude = x.abs().clamp(self.min_normal, self.max);
        f64::from_bits(magnitude.to_bits() & (0x7ff << 52)) * self.epsilon
    }

    fn down(&self, x: f64) -> f64 {
        if x.is_infinite() {
            x
        } else if x < -self.max {
            f64::NEG_INFINITY
        } else if self.flushes && 0.0 < x && x < self.min_normal {
            0.0
        } else {
            ((x / self.ulp(x)).floor() * self.ulp(x)).min(self.max)
        }
    }

    /// One rounding: outward to the nearest values of the format. Values that it holds stay exact.
    pub fn round(&self, x: Interval) -> Interval {
        if x.is_nan() {
            x
        } else {
            Interval::new(self.down(x.low), -self.down(-x.high)).or_nan(x.nan)
        }
    }

    /// A result that may be `ulps` from the true one before it is rounded.
    pub fn within(&self, ulps: f64, x: Interval) -> Interval {
        if x.is_nan() {
            return x;
        }
        let slack = |x: f64| if x.abs() == 0.0 { 0.0 } else { ulps * self.ulp(x) };
        self.round(Interval::new(x.low - slack(x.low), x.high + slack(x.high)).or_nan(x.nan))
    }

    /// A quotient, which hardware often forms as a product with a rounded reciprocal.
    pub fn divide(&self, a: Interval, b: Interval) -> Interval {
        let reciprocal = if b.is_nan() {
            b
        } else if b.contains(0.0) {
            Interval::new(f64::NEG_INFINITY, f64::INFINITY).or_nan(b.nan)
        } else {
            Interval::new(1.0 / b.high, 1.0 / b.low).or_nan(b.nan)
        };
        // A rounded reciprocal may also overflow or underflow.
        self.within(2.0, a * reciprocal).hull(self.round(a * self.round(reciprocal)))
    }

    /// A function of rule 6: within twice its 2 ULP, at an argument within 1 ULP.
    pub fn function(&self, x: Interval, image: impl Fn(Interval) -> Interval) -> Interval {
        self.within(4.0, image(self.within(1.0, x)))
    }

    /// A sum in any order, of terms that may each be rounded first.
    ///
    /// Each of n nonzero terms passes through at most n roundings, which scale it by a factor between
    /// (1 - ε)^n and (1 + ε)^n. Integers whose magnitudes add up to a value of the format are never
    /// rounded, in any order.
    pub fn sum(&self, terms: impl IntoIterator<Item = Interval>) -> Interval {
        // The positive and the negative parts of the finite terms' lower and upper ends.
        let (mut low, mut high) = ([0.0; 2], [0.0; 2]);
        let (mut count, mut integers, mut unbounded) = (0.0, true, Interval::point(0.0));
        for term in terms {
            if term.nan || term.magnitude().is_infinite() {
                unbounded = unbounded + term.map(|end| if end.is_finite() { 0.0 } else { end });
                integers = false;
            }
            for (parts, ends) in
                [(&mut low, [term.low, term.high]), (&mut high, [term.high, term.low])]
            {
                // An infinite end is in `unbounded`, and the other stands in for it here.
                let end = ends.into_iter().find(|end| end.is_finite()).unwrap_or(0.0);
                parts[usize::from(end < 0.0)] += end.abs();
            }
            count += f64::from(term.magnitude() > 0.0);
            integers &= term.low == term.high && term.low == term.low as i64 as f64;
        }
        if integers && (low[0] + low[1]) * self.epsilon <= 2.0 {
            return Interval::point(low[0] - low[1]);
        }
        // Capped, so that a part that is zero stays zero.
        let grow = libm::pow(1.0 + self.epsilon, count).min(f64::MAX);
        let shrink = libm::pow(1.0 - self.epsilon, count);
        let underflow =
            count * grow * if self.flushes { 2.0 * self.min_normal } else { self.ulp(0.0) };
        let overflow = |part: f64| if part * grow > self.max { f64::INFINITY } else { 0.0 };
        let least = (low[0] * shrink).min(self.max) - low[1] * grow - underflow;
        let most = high[0] * grow - (high[1] * shrink).min(self.max) + underflow;
        // Terms of one sign keep it, however they underflow.
        let least = if low[1] == 0.0 { least.max(0.0) } else { least };
        let most = if high[0] == 0.0 { most.min(0.0) } else { most };
        let overflows =
            Interval::new(0.0, overflow(high[0])) + Interval::new(-overflow(low[1]), 0.0);
        self.round(Interval::new(least, most) + overflows + unbounded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn half() -> Rounding {
        Rounding::new(FloatFormat::F16, false)
    }

    #[test]
    fn rounding_goes_outward_and_leaves_held_values_alone() {
        assert_eq!(half().round(Interval::point(2049.0)), Interval::new(2048.0, 2050.0));
        assert_eq!(half().round(Interval::point(-1.5)), Interval::point(-1.5));
        assert_eq!(half().round(Interval::point(1e5)), Interval::new(65504.0, f64::INFINITY));
        assert!(!half().round(Interval::point(1e-6)).contains(0.0));
        assert!(Rounding::new(FloatFormat::F16, true).round(Interval::point(-1e-6)).contains(0.0));
    }

    #[test]
    fn small_integers_sum_exactly_and_large_ones_do_not() {
        let sum = |terms: &[f64]| half().sum(terms.iter().copied().map(Interval::point));
        assert_eq!(sum(&[3.0, 0.0, -7.0]), Interval::point(-4.0));
        assert!(sum(&[2048.0, 1.0, -2048.0]).contains(0.0));
        assert!(sum(&[6e4, 6e4, -6e4, -6e4]).may_be_nan());
        assert_eq!(sum(&[1.0, f64::INFINITY]), Interval::point(f64::INFINITY));
        assert!(
            half()
                .sum([half().round(Interval::point(1e5)), Interval::point(1.0)])
                .contains(f64::INFINITY)
        );
        assert!(sum(&[f64::NEG_INFINITY, f64::INFINITY]).is_nan());
    }
}
