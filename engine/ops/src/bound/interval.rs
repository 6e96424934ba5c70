//! Interval arithmetic in f64, with infinities and NaN.

/// The values that one element may take: a closed range, and perhaps NaN.
///
/// An interval that allows only NaN has an empty range, with `low` above `high`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub(super) low: f64,
    pub(super) high: f64,
    pub(super) nan: bool,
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

    /// The smallest interval that contains both intervals.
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

    /// The interval of the larger of two values. NaN propagates.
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
        let nan = if self.nan { ", or NaN" } else { "" };
        write!(f, "{:?} to {:?}{nan}", self.low as f32, self.high as f32)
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
        if self.is_nan() || other.is_nan() {
            return Self::NAN;
        }
        let low = add_rounding_down(self.low, other.low);
        let high = -add_rounding_down(-self.high, -other.high);
        // An end that is NaN met opposite infinities, and the other end is all that remains.
        let sum = Self::point(low).hull(Self::point(high));
        let opposed = |a: Self, b: Self| a.high == f64::INFINITY && b.low == f64::NEG_INFINITY;
        sum.or_nan(self.nan || other.nan || opposed(self, other) || opposed(other, self))
    }
}

/// A lower bound on `a + b`. Knuth's TwoSum gives the rounding error, whose sign shows whether the sum rounded up.
fn add_rounding_down(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let from_b = sum - a;
    let error = (a - (sum - from_b)) + (b - from_b);
    if error < 0.0 { sum.next_down() } else { sum }
}

impl std::ops::Mul for Interval {
    type Output = Self;

    #[inline]
    fn mul(self, other: Self) -> Self {
        let corners = [
            self.low * other.low,
            self.low * other.high,
            self.high * other.low,
            self.high * other.high,
        ];
        // A matmul's bound is hundreds of millions of these, and nearly all are finite. An infinite end, or the empty
        // range of NaN, would make this sum infinite or NaN.
        let [a, b, c, d] = corners;
        if !(a + b + c + d).is_finite() {
            return self.unbounded_product(other, corners);
        }
        let least = |x: f64, y: f64| if x < y { x } else { y };
        let most = |x: f64, y: f64| if x > y { x } else { y };
        let product = Self::new(least(least(a, b), least(c, d)), most(most(a, b), most(c, d)));
        product.or_nan(self.nan || other.nan)
    }
}

impl Interval {
    /// The product, given the products of the ends, whatever those are.
    fn unbounded_product(self, other: Self, corners: [f64; 4]) -> Self {
        if self.is_nan() || other.is_nan() {
            return Self::NAN;
        }
        let mut product = Self::point(corners[0]);
        for corner in corners {
            product = product.hull(Self::point(corner));
        }
        // The corners miss a zero inside one factor, which gives NaN with an infinity in the other.
        for (zero, unbounded) in [(other, self), (self, other)] {
            if zero.contains(0.0) && unbounded.magnitude().is_infinite() {
                let has_finite_values = unbounded.low != unbounded.high;
                if has_finite_values {
                    product = product.hull(Self::point(0.0));
                }
                product = product.or_nan(true);
            }
        }
        product.or_nan(self.nan || other.nan)
    }
}

#[test]
fn the_quick_product_is_the_general_one() {
    let ends = [f64::NEG_INFINITY, -1e300, -3.0, -0.0, 0.0, 0.5, 2.0, 1e300, f64::INFINITY];
    let mut intervals = vec![Interval::NAN];
    for (place, &low) in ends.iter().enumerate() {
        for &high in &ends[place..] {
            intervals.extend([Interval::new(low, high), Interval::new(low, high).or_nan(true)]);
        }
    }
    for &a in &intervals {
        for &b in &intervals {
            let corners = [a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high];
            assert_eq!(a * b, a.unbounded_product(b, corners), "{a} times {b}");
        }
    }
}

#[test]
fn zero_times_infinity_is_nan_only_where_it_must_be() {
    let zero = Interval::point(0.0);
    let infinity = Interval::point(f64::INFINITY);
    assert!((zero * infinity).is_nan());
    assert_eq!(zero * infinity.hull(-infinity), zero.or_nan(true));
    assert_eq!(Interval::new(0.0, 1.0) * infinity, infinity.or_nan(true));
}
