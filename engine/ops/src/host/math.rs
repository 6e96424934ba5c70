//! f64 functions from plain IEEE operations, so that every platform computes the same tables.
//!
//! Each reduces its argument and sums a Taylor series by Horner's rule. They are good to about 1e-15, and their results
//! are then rounded to f32.

use std::f64::consts::{FRAC_2_PI, LN_2, LOG2_E, SQRT_2};

/// π/2 in two parts, for Cody–Waite reduction. The first part has 29 bits, so its product with a count below
/// 2^24 is exact.
const HALF_PI: [f64; 2] =
    [f64::from_bits(0x3ff9_21fb_5400_0000), f64::from_bits(0x3e11_0b46_11a6_2633)];

/// The natural logarithm of a positive normal number, by the series of `ln(m) = 2 · atanh((m - 1) / (m + 1))`.
pub fn ln(x: f64) -> f64 {
    let mut exponent = (x.to_bits() >> 52) as f64 - 1023.0;
    let mut mantissa = f64::from_bits((x.to_bits() & ((1 << 52) - 1)) | 1.0f64.to_bits());
    if mantissa > SQRT_2 {
        exponent += 1.0;
        mantissa /= 2.0;
    }
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    let mut series = 0.0;
    for k in (0..12).rev() {
        series = series * (z * z) + 1.0 / f64::from(2 * k + 1);
    }
    exponent * LN_2 + 2.0 * z * series
}

/// `e^x` for `|x| < 700`, as `2^n · e^r`.
pub fn exp(x: f64) -> f64 {
    let n = (x * LOG2_E + 0.5).floor();
    let r = x - n * LN_2;
    let mut series = 1.0;
    for k in (1..=14).rev() {
        series = 1.0 + series * r / f64::from(k);
    }
    series * f64::from_bits(((n + 1023.0) as u64) << 52)
}

/// The sine and the cosine of `x ≥ 0`.
pub fn sin_cos(x: f64) -> (f64, f64) {
    let quadrant = (x * FRAC_2_PI + 0.5).floor();
    let r = (x - quadrant * HALF_PI[0]) - quadrant * HALF_PI[1];
    // The series of `cos(r)` if `odd` is 0, and of `sin(r) / r` if it is 1.
    let series = |odd: i32| {
        let mut sum = 1.0;
        for k in (1..=8).rev() {
            sum = 1.0 - sum * (r * r) * (1.0 / f64::from((2 * k + odd - 1) * (2 * k + odd)));
        }
        sum
    };
    let sin = r * series(1);
    let cos = series(0);
    match quadrant as u64 % 4 {
        0 => (sin, cos),
        1 => (cos, -sin),
        2 => (-sin, -cos),
        _ => (-cos, sin),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_agree_with_an_independent_library() {
        for i in 1..2000 {
            let x = f64::from(i) * 0.0137;
            assert!((exp(-x) / libm::exp(-x) - 1.0).abs() < 1e-14, "exp({x})");
            assert!((ln(x * 1e3) - libm::log(x * 1e3)).abs() < 1e-14, "ln({x})");
            let (sin, cos) = sin_cos(x * 4e4);
            assert!((sin - libm::sin(x * 4e4)).abs() < 1e-15, "sin({x})");
            assert!((cos - libm::cos(x * 4e4)).abs() < 1e-15, "cos({x})");
        }
    }
}
