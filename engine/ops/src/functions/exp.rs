use super::{Function, LN_2_HIGH, LN_2_LOW, Machine, constant, polynomial};

/// `e^x`, within 2 ULP, as `2^n · e^r` with `|r| ≤ ln 2 / 2`.
pub struct Exp;

const LOG2_E: u32 = 0x3fb8_aa3b;
/// 1.5 · 2^23. Adding it rounds to an integer, which lands in the low bits.
const ROUNDER: u32 = 0x4b40_0000;
/// `(e^r - 1 - r) / r²`.
const SERIES: [u32; 5] = [0x3eff_fffe, 0x3e2a_aa49, 0x3d2a_ac57, 0x3c09_1cbf, 0x3ab5_2749];

impl Function for Exp {
    const OP: Option<&'static str> = Some("exp");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let (low, high, one) = (m.float(-104.0), m.float(89.0), m.float(1.0));
        let x = m.select(m.less(x, low), low, x);
        let x = m.select(m.less(high, x), high, x);

        let rounded = m.fma(x, constant(m, LOG2_E), constant(m, ROUNDER));
        let minus_n = m.sub(constant(m, ROUNDER), rounded);
        let r = m.fma(minus_n, constant(m, LN_2_HIGH), x);
        let r = m.fma(minus_n, constant(m, LN_2_LOW), r);
        let y = m.fma(m.fma(polynomial(m, r, SERIES), r, one), r, one);

        // 2^n may not be an f32, but its two halves are, and only the second product rounds.
        let n = m.sub_int(m.bits(rounded), m.int(ROUNDER as i32));
        let half = m.shift_right(n, m.int(1));
        m.mul(m.mul(y, power_of_two(m, half)), power_of_two(m, m.sub_int(n, half)))
    }
}

#[inline(always)]
fn power_of_two<M: Machine>(m: &M, n: M::Int) -> M::Float {
    m.with_bits(m.shift_left(m.add_int(n, m.int(127)), m.int(23)))
}
