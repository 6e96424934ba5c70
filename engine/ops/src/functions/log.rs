use super::{Function, LN_2_HIGH, LN_2_LOW, Machine, constant, polynomial};

/// The natural logarithm, within 2 ULP, as `e · ln 2 + log(1 + f)` with `1 + f` in `[√½, √2)`.
pub struct Log;

const SQRT_HALF: i32 = 0x3f35_04f3;
/// `(log(1 + f) - f) / f²`.
const SERIES: [u32; 9] = [
    0xbeff_fffc,
    0x3eaa_aaa8,
    0xbe80_021c,
    0x3e4c_d214,
    0xbe2a_1201,
    0x3e11_3595,
    0xbe07_a787,
    0x3e04_3f30,
    0xbd9c_1f5e,
];

impl Function for Log {
    const OP: Option<&'static str> = Some("log");

    #[inline(always)]
    fn eval<M: Machine>(m: &M, x: M::Float) -> M::Float {
        let subnormal = m.less(x, m.float(f32::MIN_POSITIVE));
        let scaled = m.select(subnormal, m.mul(x, m.float(8_388_608.0)), x);
        let shifted = m.sub_int(m.bits(scaled), m.int(SQRT_HALF));
        let e = m.sub_int(
            m.shift_right(shifted, m.int(23)),
            m.select_int(subnormal, m.int(23), m.int(0)),
        );
        let e = m.to_float(e);
        let mantissa = m.with_bits(m.add_int(m.and(shifted, m.int(0x7f_ffff)), m.int(SQRT_HALF)));
        let f = m.sub(mantissa, m.float(1.0));

        let y = m.fma(m.mul(f, f), polynomial(m, f, SERIES), f);
        let y = m.fma(e, constant(m, LN_2_HIGH), m.fma(e, constant(m, LN_2_LOW), y));

        let y = m.select(m.less(x, m.float(f32::INFINITY)), y, x);
        let y = m.select(m.less_equal(x, m.float(0.0)), m.float(f32::NEG_INFINITY), y);
        m.select(m.less(x, m.float(0.0)), m.float(f32::NAN), y)
    }
}
