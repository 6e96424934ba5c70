//! `x` to the power `y`, by rule 6 (functions), with the special cases of IEEE 754.

use super::elementwise::{bound_each_element, output_shape};
use super::prelude::*;
use crate::functions::build_power;

struct Pow;

impl Op for Pow {
    signature!("pow", Composite, 2..=2);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        one_output(common_dtype(call.inputs(), &[F32])?, output_shape(call)?)
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let [x, y] = [inputs[0], inputs[1]];
        let a = g.abs(x)?;
        let infinity = g.scalar(f32::INFINITY);
        let is_ordinary =
            expression!(g, bitwise_and(less(0.0, a), less(maximum(a, abs(y)), infinity)));
        let ordinary = build_power(g, a, y)?;
        let limit = expression!(g, select(bitwise_xor(less(a, 1.0), less(y, 0.0)), 0.0, infinity));
        let magnitude =
            expression!(g, select(equal(a, 1.0), 1.0, select(is_ordinary, ordinary, limit)));

        let is_integer = expression!(g, equal(round(y), y));
        let half = expression!(g, mul(y, 0.5));
        let is_odd = expression!(g, bitwise_and(is_integer, not_equal(round(half), half)));
        let is_negated = expression!(g, bitwise_and(is_odd, less(bitcast(x), 0)));
        let signed = expression!(g, select(is_negated, neg(magnitude), magnitude));

        let is_finite_negative = expression!(g, bitwise_and(less(x, 0.0), less(a, infinity)));
        let has_value =
            expression!(g, select(is_finite_negative, is_integer, less_equal(0.0, maximum(a, y))));
        let is_one = expression!(g, bitwise_or(equal(x, 1.0), equal(y, 0.0)));
        Ok(vec![expression!(g, select(is_one, 1.0, select(has_value, signed, [f32::NAN])))])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let [x, y] = [0, 1].map(|input| backward.inputs()[input]);
        let power = backward.outputs()[0];
        let dy = backward.upstream()[0];
        if backward.wants(0) {
            let slope = expression!(g, select(equal(y, 0.0), 0.0, mul(y, pow(x, sub(y, 1.0)))));
            backward.give(0, g.mul(dy, slope)?);
        }
        if backward.wants(1) {
            let slope = expression!(g, select(equal(x, 0.0), 0.0, mul(power, log(x))));
            backward.give(1, g.mul(dy, slope)?);
        }
        Ok(())
    }
}

/// The values of `x^y`. For a base that is not negative, it is monotonic in each operand.
fn image(x: Interval, y: Interval) -> Interval {
    // A finite power stays finite, so that an overflow may also saturate.
    let power = |x: f64, y: f64| {
        let most = if x != 0.0 && x.is_finite() && y.is_finite() { 1e300 } else { f64::INFINITY };
        Interval::point(libm::pow(x, y).clamp(-most, most))
    };
    if x.may_be_nan() || y.may_be_nan() {
        return Interval::new(f64::NEG_INFINITY, f64::INFINITY).or_nan(true);
    }
    if x.high() < 0.0 && y.low() == y.high() {
        return power(x.low(), y.low()).hull(power(x.high(), y.low()));
    }
    let least = if x.contains(0.0) { 0.0 } else { x.low().abs().min(x.high().abs()) };
    let at = |base| power(base, y.low()).hull(power(base, y.high()));
    let magnitudes = at(least).hull(at(x.magnitude()));
    if x.low() > 0.0 { magnitudes } else { magnitudes.hull(-magnitudes).or_nan(x.low() < 0.0) }
}

impl Pow {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        Ok(bound_each_element(call, inputs, |x| rounding.function(x[0], |base| image(base, x[1]))))
    }
}

register_op!(Pow);
register_bound!(Pow);
