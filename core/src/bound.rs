//! The interval arithmetic in which ops state what a bounded kernel may give.
//!
//! The model of a bounded kernel: every operation gives one of the two values of the declared format
//! that surround the true result, or anything between them, and sums add in any order.

use crate::FloatFormat;

/// How the results that a bounded kernel may give for a call are found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Bound {
    /// The only output's elements lie in these intervals.
    Within(Vec<Interval>),
    /// Intervals are carried through the op's decomposition.
    Decomposition,
    /// Each output element is an element of an input, moved.
    Movement,
    /// The result is discrete, and must be the reference's.
    Exact,
}

/// The values that one element may take: a closed range, and perhaps NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    low: f64,
    high: f64,
    nan: bool,
}

impl Interval {
    /// NaN and nothing else.
    pub const NAN: Self = Self { low: f64::INFINITY, high: f64::NEG_INFINITY, nan: true };

    /// The range from `low` to `high`.
    pub fn new(low: f64, high: f64) -> Self {
        Self { low, high, nan: false }
    }

    /// One value, which may be NaN.
    pub fn point(value: f64) -> Self {
        if value.is_nan() { Self::NAN } else { Self::new(value, value) }
    }

    /// The lower end.
    pub fn low(self) -> f64 {
        self.low
    }

    /// The upper end.
    pub fn high(self) -> f64 {
        self.high
    }

    /// Whether NaN is allowed.
    pub fn may_be_nan(self) -> bool {
        self.nan
    }

    /// Whether nothing but NaN is allowed.
    pub fn is_nan(self) -> bool {
        self.low > self.high
    }

    /// Whether `value` is allowed. The two zeros are not told apart.
    pub fn contains(self, value: f64) -> bool {
        if value.is_nan() { self.nan } else { self.low <= value && value <= self.high }
    }

    /// The largest magnitude.
    pub fn magnitude(self) -> f64 {
        self.low.abs().max(self.high.abs())
    }

    /// Also allows NaN, if `nan`.
    #[must_use]
    pub fn or_nan(self, nan: bool) -> Self {
        Self { nan: self.nan || nan, ..self }
    }

    /// The smallest interval that holds both.
    #[must_use]
    pub fn hull(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high)).or_nan(self.nan || other.nan)
    }

    /// The image under a function that never decreases.
    #[must_use]
    pub fn map(self, rising: impl Fn(f64) -> f64) -> Self {
        if self.is_nan() {
            self
        } else {
            Self::new(rising(self.low), rising(self.high)).or_nan(self.nan)
        }
    }

    /// The image under a function that never decreases and is NaN below zero.
    #[must_use]
    pub fn map_from_zero(self, rising: impl Fn(f64) -> f64) -> Self {
        if self.high < 0.0 {
            Self::NAN
        } else {
            self.map(|x| rising(x.max(0.0))).or_nan(self.low < 0.0)
        }
    }

    /// The larger of two, with NaN spreading.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        if self.is_nan() || other.is_nan() {
            return Self::NAN;
        }
        Self::new(self.low.max(other.low), self.high.max(other.high)).or_nan(self.nan || other.nan)
    }
}

impl std::fmt::Display for Interval {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.is_nan() {
            return f.write_str("only NaN");
        }
        write!(
            f,
            "{:?} to {:?}{}",
            self.low as f32,
            self.high as f32,
            if self.nan { ", or NaN" } else { "" }
        )
    }
}

impl std::ops::Neg for Interval {
    type Output = Self;

    fn neg(self) -> Self {
        Self { low: -self.high, high: -self.low, nan: self.nan }
    }
}

impl std::ops::Add for Interval {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        /// A lower bound on `a + b`, which f64 may not hold exactly.
        fn below(a: f64, b: f64) -> f64 {
            let sum = a + b;
            let from_b = sum - a;
            let error = (a - (sum - from_b)) + (b - from_b);
            if error < 0.0 { sum.next_down() } else { sum }
        }
        if self.is_nan() || other.is_nan() {
            return Self::NAN;
        }
        let opposed = |a: Self, b: Self| a.high == f64::INFINITY && b.low == f64::NEG_INFINITY;
        let (low, high) = (below(self.low, other.low), -below(-self.high, -other.high));
        // An end that is NaN met opposite infinities, and the other end is all that remains.
        let sum = Self::point(low).hull(Self::point(high));
        sum.or_nan(self.nan || other.nan || opposed(self, other) || opposed(other, self))
    }
}

impl std::ops::Mul for Interval {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        if self.is_nan() || other.is_nan() {
            return Self::NAN;
        }
        let corners = [
            self.low * other.low,
            self.low * other.high,
            self.high * other.low,
            self.high * other.high,
        ];
        let product =
            corners.map(Self::point).into_iter().fold(Self::point(corners[0]), Self::hull);
        let zero_by_infinity = |zero: Self, big: Self| {
            let meets = zero.contains(0.0) && big.magnitude().is_infinite();
            let also_finite = meets && big.low != big.high;
            move |result: Self| {
                if also_finite { result.hull(Self::point(0.0)) } else { result }.or_nan(meets)
            }
        };
        zero_by_infinity(self, other)(zero_by_infinity(other, self)(product))
            .or_nan(self.nan || other.nan)
    }
}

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

    #[test]
    fn zero_times_infinity_is_nan_only_where_it_must_be() {
        let (zero, infinity) = (Interval::point(0.0), Interval::point(f64::INFINITY));
        assert!((zero * infinity).is_nan());
        assert_eq!(zero * infinity.hull(-infinity), zero.or_nan(true));
        assert_eq!(Interval::new(0.0, 1.0) * infinity, infinity.or_nan(true));
    }
}
