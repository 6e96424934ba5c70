//! The interval arithmetic in which ops state what a bounded kernel may give.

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
    pub(crate) low: f64,
    pub(crate) high: f64,
    pub(crate) nan: bool,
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

#[test]
fn zero_times_infinity_is_nan_only_where_it_must_be() {
    let (zero, infinity) = (Interval::point(0.0), Interval::point(f64::INFINITY));
    assert!((zero * infinity).is_nan());
    assert_eq!(zero * infinity.hull(-infinity), zero.or_nan(true));
    assert_eq!(Interval::new(0.0, 1.0) * infinity, infinity.or_nan(true));
}
