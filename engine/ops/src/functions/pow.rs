//! A positive number's power, as `exp(y · log(x))`.
//!
//! The exponential turns an absolute error into a relative one, so the logarithm needs about 32 bits. It is computed in
//! double-word arithmetic (Dekker), where a number is a float and a much smaller tail, from the series
//! `log(m) = 2z + z³ · (2/3 + 2z²/5 + …)` with `z = (m - 1) / (m + 1)`.

use super::{Machine, constant, exp, log, polynomial};

/// The coefficients of `2/5 + 2s/7 + …`, as a polynomial in `s = z²`.
const SERIES: [u32; 4] = [0x3ecc_cccc, 0x3e92_49db, 0x3e63_1ed4, 0x3e48_41f6];
const TWO_THIRDS: [u32; 2] = [0x3f2a_aaab, 0xb2aa_aaab];
/// The first part is short enough that its product with any exponent is exact.
const LN_2: [u32; 2] = [0x3f31_7200, 0x35bf_be8e];

/// A float and its tail.
type Pair<M> = (<M as Machine>::Float, <M as Machine>::Float);

/// The sum and its rounding error, where `a` is the larger or is zero.
fn two_sum<M: Machine>(m: &M, a: M::Float, b: M::Float) -> Pair<M> {
    let sum = m.add(a, b);
    (sum, m.add(m.sub(a, sum), b))
}

fn product<M: Machine>(m: &M, (a, a_tail): Pair<M>, (b, b_tail): Pair<M>) -> Pair<M> {
    let product = m.mul(a, b);
    (product, m.fma(a_tail, b, m.fma(a, b_tail, m.fma(a, b, m.neg(product)))))
}

fn sum<M: Machine>(m: &M, (a, a_tail): Pair<M>, (b, b_tail): Pair<M>) -> Pair<M> {
    let (sum, error) = two_sum(m, a, b);
    (sum, m.add(error, m.add(a_tail, b_tail)))
}

/// `x^y`, for a positive finite `x` and a finite `y`.
pub(super) fn power<M: Machine>(m: &M, x: M::Float, y: M::Float) -> M::Float {
    let (e, f) = log::split(m, x);
    let (d, d_tail) = two_sum(m, m.float(2.0), f);
    let z = m.div(f, d);
    let z = (z, m.div(m.fma(m.neg(z), d_tail, m.fma(m.neg(z), d, f)), d));
    let square = product(m, z, z);
    let rest = m.mul(polynomial(m, square.0, SERIES), square.0);
    let (factor, error) = two_sum(m, constant(m, TWO_THIRDS[0]), rest);
    let factor = (factor, m.add(error, constant(m, TWO_THIRDS[1])));
    let odd_terms = product(m, product(m, square, z), factor);
    let log_mantissa = sum(m, (m.add(z.0, z.0), m.add(z.1, z.1)), odd_terms);
    let log_scale = (m.mul(e, constant(m, LN_2[0])), m.mul(e, constant(m, LN_2[1])));
    let (log, log_tail) = sum(m, log_scale, log_mantissa);
    let (log, log_tail) = two_sum(m, log, log_tail);

    let p = m.mul(y, log);
    let tail = m.fma(y, log_tail, m.fma(y, log, m.neg(p)));
    // Where `p` is out of the exponential's range, its tail may be huge or NaN.
    let tail = m.select(m.less(m.abs(p), m.float(128.0)), tail, m.float(0.0));
    exp::with_tail(m, p, Some(tail))
}
