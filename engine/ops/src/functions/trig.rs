use super::{Function, Machine, constant, polynomial, times_sign};

/// The sine, within 2 ULP for every finite argument.
pub struct Sin;

/// The cosine, within 2 ULP for every finite argument.
pub struct Cos;

/// The bits of 2/π, after one word of zeros for the places before the point.
const TWO_OVER_PI: [u32; 8] =
    [0, 0xa2f9_836e, 0x4e44_1529, 0xfc27_57d1, 0xf534_ddc0, 0xdb62_9599, 0x3c43_9041, 0xfe51_63ab];
const QUARTER_PI: u32 = 0x3f49_0fdb;
const HALF_PI_HIGH: u32 = 0x3fc9_0fdb;
const HALF_PI_LOW: u32 = 0xb33b_bd2e;
/// `(sin(r) / r - 1) / r²`, in `r²`.
const SINE: [u32; 3] = [0xbe2a_aaa3, 0x3c08_83bc, 0xb94c_a9ff];
/// `(cos(r) - 1) / r²`, in `r²`.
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
    let (quadrant, r, tail) = reduce(m, a);
    let small = m.less(a, constant(m, QUARTER_PI));
    let quadrant = m.add_int(m.select_int(small, m.int(0), quadrant), m.int(quarters));
    let (r, tail) = (m.select(small, a, r), m.select(small, m.float(0.0), tail));

    let square = m.mul(r, r);
    let sine = m.add(m.fma(m.mul(polynomial(m, square, SINE), square), r, tail), r);
    let cosine =
        m.add(m.fma(polynomial(m, square, COSINE), square, m.neg(m.mul(r, tail))), m.float(1.0));

    let odd = m.less_int(m.shift_left(quadrant, m.int(31)), m.int(0));
    let negative = m.less_int(m.shift_left(quadrant, m.int(30)), m.int(0));
    let y = m.select(odd, cosine, sine);
    m.select(m.less(a, m.float(f32::INFINITY)), m.select(negative, m.neg(y), y), m.float(f32::NAN))
}

/// Payne and Hanek's reduction: `a = quadrant · π/2 + r + tail` modulo 2π, for `a ≥ π/4`.
#[inline(always)]
fn reduce<M: Machine>(m: &M, a: M::Float) -> (M::Int, M::Float, M::Float) {
    let mantissa = m.or(m.and(m.bits(a), m.int(0x7f_ffff)), m.int(0x80_0000));
    // Earlier bits of 2/π only add whole turns.
    let offset = m.sub_int(m.shift_right(m.bits(a), m.int(23)), m.int(120));
    let words = [word(m, offset, 0), word(m, offset, 1), word(m, offset, 2), word(m, offset, 3)];
    let first = funnel(m, words[0], words[1], offset);
    let second = funnel(m, words[1], words[2], offset);
    let third = funnel(m, words[2], words[3], offset);

    // `high:low` is a · 2/π modulo 4, with 62 bits after the point.
    let spill = m.mul_high(mantissa, third);
    let low = m.add_int(m.mul_int(mantissa, second), spill);
    let carried = m.less_int(m.xor(low, m.int(i32::MIN)), m.xor(spill, m.int(i32::MIN)));
    let high = m.add_int(m.mul_int(mantissa, first), m.mul_high(mantissa, second));
    let high = m.add_int(high, m.select_int(carried, m.int(1), m.int(0)));
    let quadrant = m.shift_right_logical(m.add_int(high, m.int(1 << 29)), m.int(30));
    let high = m.sub_int(high, m.shift_left(quadrant, m.int(30)));

    // The signed fraction, as three exact floats and then as a rounded sum with its error.
    let middle = m.or(
        m.shift_left(m.and(high, m.int(0x1ff)), m.int(12)),
        m.shift_right_logical(low, m.int(20)),
    );
    let top = m.mul(m.to_float(m.shift_right(high, m.int(9))), constant(m, 0x3500_0000));
    let middle = m.mul(m.to_float(middle), constant(m, 0x2a80_0000));
    let bottom = m.mul(m.to_float(m.and(low, m.int(0xf_ffff))), constant(m, 0x2080_0000));
    let rough = m.add(top, middle);
    let rest = m.add(m.add(m.sub(top, rough), middle), bottom);
    let fraction = m.add(rough, rest);
    let error = m.add(m.sub(rough, fraction), rest);

    let half_pi = constant(m, HALF_PI_HIGH);
    let r = m.mul(fraction, half_pi);
    let tail = m.fma(fraction, constant(m, HALF_PI_LOW), m.fma(fraction, half_pi, m.neg(r)));
    (quadrant, r, m.fma(error, half_pi, tail))
}

/// Word `offset / 32 + ahead` of the table, chosen without indexing memory.
#[inline(always)]
fn word<M: Machine>(m: &M, offset: M::Int, ahead: usize) -> M::Int {
    let mut word = m.int(TWO_OVER_PI[4 + ahead] as i32);
    for index in [3, 2, 1, 0] {
        let reached = m.less_int(offset, m.int(32 * (index as i32 + 1)));
        word = m.select_int(reached, m.int(TWO_OVER_PI[index + ahead] as i32), word);
    }
    word
}

/// The 32 bits of `high:low` that start `offset` modulo 32 bits in.
#[inline(always)]
fn funnel<M: Machine>(m: &M, high: M::Int, low: M::Int, offset: M::Int) -> M::Int {
    let from_low =
        m.shift_right_logical(m.shift_right_logical(low, m.int(1)), m.sub_int(m.int(31), offset));
    m.or(m.shift_left(high, offset), from_low)
}
