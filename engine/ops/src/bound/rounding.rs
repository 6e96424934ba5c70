//! The model of a bounded kernel: every operation gives one of the two values of the declared format
//! that surround the true result, or anything between them, and sums add in any order.

use isobit_core::FloatFormat;

use super::Interval;

/// The rounding of a bounded kernel, in one format.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    /// One ULP of 1.
    epsilon: f64,
    min_normal: f64,
    /// The largest finite value.
    max: f64,
    flushes: bool,
    /// The format of a matrix product's operands.
    operands: FloatFormat,
}

fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

impl Rounding {
    /// Rounding to `format`, which may also flush subnormals to zero.
    pub fn new(format: FloatFormat, flushes: bool) -> Self {
        let max_exponent = format.max_exponent();
        let epsilon = power_of_two(-format.fraction_bits());
        let max = (2.0 - epsilon) * power_of_two(max_exponent);
        Self { epsilon, min_normal: power_of_two(1 - max_exponent), max, flushes, operands: format }
    }

    /// The same, in a kernel whose matrix products take operands of this format.
    #[must_use]
    pub fn with_operands(self, operands: FloatFormat) -> Self {
        Self { operands, ..self }
    }

    /// A computed value as an operand of a matrix product. It may have been rounded to a narrower format at any scale.
    pub fn operand(&self, x: Interval) -> Interval {
        let narrow = Self::new(self.operands, self.flushes);
        if narrow.epsilon <= self.epsilon {
            return x;
        }
        narrow.round(x * Interval::new(1.0 - narrow.epsilon, 1.0 + narrow.epsilon))
    }

    /// The gap between neighbouring values of the format around `x`.
    pub fn ulp(&self, x: f64) -> f64 {
        let magnitude = x.abs().clamp(self.min_normal, self.max);
        f64::from_bits(magnitude.to_bits() & (0x7ff << 52)) * self.epsilon
    }

    /// The least value that `x` may round to, which is zero if a positive subnormal may be flushed.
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

    /// One rounding: outward to the nearest values of the format. Values that the format holds stay exact.
    pub fn round(&self, x: Interval) -> Interval {
        if x.is_nan() {
            x
        } else {
            Interval::new(self.down(x.low), -self.down(-x.high)).or_nan(x.nan)
        }
    }

    /// A result that may be `ulps` from the true result before rounding.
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

    /// One of rule 6's functions, such as `exp`: within twice the contract's 2 ULP, at an argument within 1 ULP.
    pub fn function(&self, x: Interval, image: impl Fn(Interval) -> Interval) -> Interval {
        self.within(4.0, image(self.within(1.0, x)))
    }

    /// A sum in any order, of terms that may each be rounded first.
    ///
    /// Each of n nonzero terms passes through at most n roundings, which scale it by a factor between
    /// (1 - ε)^n and (1 + ε)^n. Integers whose magnitudes add up to a value of the format are never
    /// rounded, in any order.
    pub fn sum(&self, terms: impl IntoIterator<Item = Interval>) -> Interval {
        let mut lows = SignedTotals::default();
        let mut highs = SignedTotals::default();
        let mut nonzero_terms = 0.0;
        let mut all_integers = true;
        // The sum of the terms' infinite ends and NaNs.
        let mut unbounded = Interval::point(0.0);
        for term in terms {
            if !term.nan && term.low.is_finite() && term.high.is_finite() {
                lows.add(term.low);
                highs.add(term.high);
                nonzero_terms += f64::from(term.low != 0.0 || term.high != 0.0);
                all_integers =
                    all_integers && term.low == term.high && term.low == term.low as i64 as f64;
                continue;
            }
            unbounded = unbounded + term.map(|end| if end.is_finite() { 0.0 } else { end });
            all_integers = false;
            // An infinite end is already in `unbounded`, so the other end stands in for it.
            lows.add(first_finite([term.low, term.high]));
            highs.add(first_finite([term.high, term.low]));
            nonzero_terms += f64::from(term.magnitude() > 0.0);
        }
        if all_integers && (lows.positive + lows.negative) * self.epsilon <= 2.0 {
            return Interval::point(lows.positive - lows.negative);
        }

        // The growth is capped, so that a total of zero stays zero.
        let grow = libm::pow(1.0 + self.epsilon, nonzero_terms).min(f64::MAX);
        let shrink = libm::pow(1.0 - self.epsilon, nonzero_terms);
        let one_underflow = if self.flushes { 2.0 * self.min_normal } else { self.ulp(0.0) };
        let underflow = nonzero_terms * grow * one_underflow;
        let mut least = (lows.positive * shrink).min(self.max) - lows.negative * grow - underflow;
        let mut most = highs.positive * grow - (highs.negative * shrink).min(self.max) + underflow;
        // Terms of one sign give a sum of that sign, however they underflow.
        if lows.negative == 0.0 {
            least = least.max(0.0);
        }
        if highs.positive == 0.0 {
            most = most.min(0.0);
        }

        let overflow = |total: f64| if total * grow > self.max { f64::INFINITY } else { 0.0 };
        let overflows = Interval::new(0.0, overflow(highs.positive))
            + Interval::new(-overflow(lows.negative), 0.0);
        self.round(Interval::new(least, most) + overflows + unbounded)
    }

    /// Whether the format has f32's precision.
    pub fn is_f32(&self) -> bool {
        self.epsilon == f64::from(f32::EPSILON)
    }

    /// A mean by Welford's update, `m += (x - m) / k`, in any order or a balanced tree. Unlike a sum, it rounds small integers too.
    ///
    /// With S the sum of the n terms' magnitudes, step k adds an error of at most `ε·|m|` and 4 ULP of its increment, and
    /// later steps scale that by `k / n`. Since `k·|m| ≤ S`, the total is within `ε·S·(1 + 4·(2 + ln n) / n)`.
    pub fn running_mean(&self, terms: &[Interval]) -> Interval {
        let count = terms.len() as f64;
        let total = terms.iter().fold(Interval::point(0.0), |total, &term| total + term);
        let magnitudes: f64 = terms.iter().map(|term| term.magnitude()).sum();
        if total.is_nan() || !magnitudes.is_finite() {
            return Interval::NAN;
        }
        let roundings = 1.0 + 4.0 * (2.0 + libm::log(count)) / count;
        let one_underflow = if self.flushes { self.min_normal } else { self.ulp(0.0) };
        let error = self.epsilon * magnitudes * roundings + count * one_underflow;
        let mean = total.map(|total| total / count) + Interval::new(-error, error);
        // The variance that goes with it squares differences of means, and may weight an overflow by 0.
        mean.or_nan(magnitudes * magnitudes > self.max)
    }
}

/// The total magnitude of the positive terms of a sum, and that of the negative terms.
#[derive(Default)]
struct SignedTotals {
    positive: f64,
    negative: f64,
}

impl SignedTotals {
    /// Both totals get an addition, since a branch on the sign of a term cannot be predicted.
    #[inline]
    fn add(&mut self, term: f64) {
        let positive = if term > 0.0 { term } else { 0.0 };
        self.positive += positive;
        self.negative += positive - term;
    }
}

fn first_finite(ends: [f64; 2]) -> f64 {
    ends.into_iter().find(|end| end.is_finite()).unwrap_or(0.0)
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
    fn a_running_mean_lies_in_its_interval_where_a_sum_is_exact() {
        let single = Rounding::new(FloatFormat::F32, false);
        let terms: [f32; 34] = std::array::from_fn(|i| {
            [0.0, 3.0, 0.0, -1.0, 0.0, 0.0, -2.0][i % 7] * f32::from(i < 28)
        });
        let mean = (1..).zip(terms).fold(0.0, |mean, (k, x)| mean + (x - mean) / k as f32);
        let terms = terms.map(|x| Interval::point(x.into()));
        assert!(!single.sum(terms).contains(mean.into()));
        assert!(single.running_mean(&terms).contains(mean.into()));
        assert!(single.running_mean(&terms).magnitude() < 1e-5);
    }

    #[test]
    fn small_integers_sum_exactly_and_large_ones_do_not() {
        let sum = |terms: &[f64]| half().sum(terms.iter().copied().map(Interval::point));
        assert_eq!(sum(&[3.0, 0.0, -7.0]), Interval::point(-4.0));
        assert!(sum(&[2048.0, 1.0, -2048.0]).contains(0.0));
        assert!(sum(&[6e4, 6e4, -6e4, -6e4]).may_be_nan());
        assert_eq!(sum(&[1.0, f64::INFINITY]), Interval::point(f64::INFINITY));
        let overflowed = half().round(Interval::point(1e5));
        assert!(half().sum([overflowed, Interval::point(1.0)]).contains(f64::INFINITY));
        assert!(sum(&[f64::NEG_INFINITY, f64::INFINITY]).is_nan());
    }
}
