//! The sine and the cosine, by Payne–Hanek range reduction and two polynomials.
//!
//! The argument is written as `quadrant · π/2 + r` with `|r| ≤ π/4`. The quadrant then picks `sin(r)` or `cos(r)`, and
//! the sign. To be accurate for every finite argument, the reduction multiplies the integer mantissa by a 96-bit window
//! of the bits of 2/π, which the exponent selects. It gives `r` as the sum of two floats.

use super::{Function, Machine, constant, polynomial, times_sign};

/// The sine, within 2 ULP for every finite argument.
pub struct Sin;

/// The cosine, within 2 ULP for every finite argument.
pub struct Cos;

/// The bits of 2/π, after one word of zeros for the places before the point.
const TWO_OVER_PI: [u32; 8] =
    [0, 0xa2f9_836e, 0x4e44_1529, 0xfc27_57d1, 0xf534_ddc0, 0xdb62_9599, 0x3c43_9041, 0xfe51_63ab];
const QUARTER_PI: u32 = 0x3f49_0fdb;
/// π/2 as the sum of two floats.
const HALF_PI_HIGH: u32 = 0x3fc9_0fdb;
const HALF_PI_LOW: u32 = 0xb33b_bd2e;
const TWO_TO_MINUS_21: u32 = 0x3500_0000;
const TWO_TO_MINUS_42: u32 = 0x2a80_0000;
const TWO_TO_MINUS_62: u32 = 0x2080_0000;
/// The coefficients of `(sin(r) / r - 1) / r²`, as a polynomial in `r²`.
const SINE: [u32; 3] = [0xbe2a_aaa3, 0x3c08_83bc, 0xb94c_a9ff];
/// The coefficients of `(cos(r) - 1) / r²`, as a polynomial in `r²`.
const COSINE: [u32; 4] = [0xbf00_0000, 0x3d2a_aaa5, 0xbab6_0614, 0x37cc_f406];

impl Function for Sin {
    const OP: Option<&'static str> = Some("sin");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        times_sign(m, shifted_sine(m, m.abs(x), 0), x)
    }
}

impl Function for Cos {
    const OP: Option<&'static str> = Some("cos");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        shifted_sine(m, m.abs(x), 1)
    }
}

/// `sin(a + quarters · π/2)` for `a ≥ 0`.
#[inline(always)]
fn shifted_sine<M: Machine>(m: &M, a: M::Float, quarters: i32) -> M::Float {
    // An argument below π/4 needs no reduction.
    let reduced = reduce(m, a);
    let is_small = m.less(a, constant(m, QUARTER_PI));
    let quadrant = m.add_int(m.select_int(is_small, m.int(0), reduced.quadrant), m.int(quarters));
    let r = m.select(is_small, a, reduced.r);
    let tail = m.select(is_small, m.float(0.0), reduced.tail);

    // To first order, the tail adds `tail` to the sine and `-r · tail` to the cosine.
    let square = m.mul(r, r);
    let sine = m.add(m.fma(m.mul(polynomial(m, square, SINE), square), r, tail), r);
    let cosine_minus_one = m.fma(polynomial(m, square, COSINE), square, m.neg(m.mul(r, tail)));
    let cosine = m.add(cosine_minus_one, m.float(1.0));

    // Bit 0 of the quadrant picks the polynomial, and bit 1 the sign. Each is tested by shifting it to the sign bit.
    let is_odd = m.less_int(m.shift_left(quadrant, m.int(31)), m.int(0));
    let is_negative = m.less_int(m.shift_left(quadrant, m.int(30)), m.int(0));
    let y = m.select(is_odd, cosine, sine);
    let is_finite = m.less(a, m.float(f32::INFINITY));
    m.select(is_finite, m.select(is_negative, m.neg(y), y), m.float(f32::NAN))
}

/// An angle as `quadrant · π/2 + r + tail`, modulo 2π. `tail` is the part that `r` is too coarse to hold.
struct ReducedAngle<M: Machine> {
    quadrant: M::Int,
    r: M::Float,
    tail: M::Float,
}

/// Payne–Hanek reduction of `a ≥ π/4`.
#[inline(always)]
fn reduce<M: Machine>(m: &M, a: M::Float) -> ReducedAngle<M> {
    let mantissa = m.or(m.and(m.bits(a), m.int(0x7f_ffff)), m.int(0x80_0000));
    // The bits of 2/π before this offset only add multiples of 2π, so the window starts here.
    let offset = m.sub_int(m.shift_right(m.bits(a), m.int(23)), m.int(120));
    let words = [
        table_word(m, offset, 0),
        table_word(m, offset, 1),
        table_word(m, offset, 2),
        table_word(m, offset, 3),
    ];
    let window = [
        funnel_shift(m, words[0], words[1], offset),
        funnel_shift(m, words[1], words[2], offset),
        funnel_shift(m, words[2], words[3], offset),
    ];

    // Long multiplication gives `high:low`, which is a · 2/π modulo 4, with 62 bits after the point.
    let from_below = m.mul_high(mantissa, window[2]);
    let low = m.add_int(m.mul_int(mantissa, window[1]), from_below);
    // Flipping both sign bits makes the signed comparison an unsigned one.
    let has_carry = m.less_int(m.xor(low, m.int(i32::MIN)), m.xor(from_below, m.int(i32::MIN)));
    let high = m.add_int(m.mul_int(mantissa, window[0]), m.mul_high(mantissa, window[1]));
    let high = m.add_int(high, m.select_int(has_carry, m.int(1), m.int(0)));

    // Rounding to the nearest quadrant leaves a signed fraction in `high:low`.
    let quadrant = m.shift_right_logical(m.add_int(high, m.int(1 << 29)), m.int(30));
    let high = m.sub_int(high, m.shift_left(quadrant, m.int(30)));

    // The fraction is cut into three parts that floats hold exactly.
    let middle_bits = m.or(
        m.shift_left(m.and(high, m.int(0x1ff)), m.int(12)),
        m.shift_right_logical(low, m.int(20)),
    );
    let top = m.mul(m.to_float(m.shift_right(high, m.int(9))), constant(m, TWO_TO_MINUS_21));
    let middle = m.mul(m.to_float(middle_bits), constant(m, TWO_TO_MINUS_42));
    let bottom = m.mul(m.to_float(m.and(low, m.int(0xf_ffff))), constant(m, TWO_TO_MINUS_62));

    // Two steps of Dekker's Fast2Sum add the parts into a rounded fraction and its rounding error.
    let rough = m.add(top, middle);
    let rest = m.add(m.add(m.sub(top, rough), middle), bottom);
    let fraction = m.add(rough, rest);
    let error = m.add(m.sub(rough, fraction), rest);

    // The fraction is multiplied by π/2 in the same double-float form. An `fma` recovers the product's rounding error.
    let half_pi = constant(m, HALF_PI_HIGH);
    let r = m.mul(fraction, half_pi);
    let tail = m.fma(fraction, constant(m, HALF_PI_LOW), m.fma(fraction, half_pi, m.neg(r)));
    ReducedAngle { quadrant, r, tail: m.fma(error, half_pi, tail) }
}

/// Word `offset / 32 + ahead` of [`TWO_OVER_PI`]. A [`Machine`] cannot index memory, so selects choose the word.
#[inline(always)]
fn table_word<M: Machine>(m: &M, offset: M::Int, ahead: usize) -> M::Int {
    let mut word = m.int(TWO_OVER_PI[4 + ahead] as i32);
    for index in [3, 2, 1, 0] {
        let is_within = m.less_int(offset, m.int(32 * (index as i32 + 1)));
        word = m.select_int(is_within, m.int(TWO_OVER_PI[index + ahead] as i32), word);
    }
    word
}

/// The upper word of `high:low` after a left shift by `offset` modulo 32.
#[inline(always)]
fn funnel_shift<M: Machine>(m: &M, high: M::Int, low: M::Int, offset: M::Int) -> M::Int {
    // Counts are taken modulo 32, so a right shift by up to 32 takes two steps.
    let halved = m.shift_right_logical(low, m.int(1));
    let from_low = m.shift_right_logical(halved, m.sub_int(m.int(31), offset));
    m.or(m.shift_left(high, offset), from_low)
}
