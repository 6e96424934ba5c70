//! Rounding floats to integers, and dividing integers. Both are exact, so their methods are no part of the contract.

use super::elementwise::{bound_each_element, output_shape};
use super::prelude::*;

/// From this magnitude on, every f32 is an integer. Adding it to a smaller one rounds that to the nearest.
const ALL_INTEGERS: f32 = 8_388_608.0;

#[derive(Clone, Copy)]
enum Mode {
    Nearest,
    Floor,
    Ceil,
    Trunc,
}

impl Mode {
    fn of(call: &Call) -> Result<Self> {
        match call.attr("mode")? {
            "nearest" => Ok(Self::Nearest),
            "floor" => Ok(Self::Floor),
            "ceil" => Ok(Self::Ceil),
            "trunc" => Ok(Self::Trunc),
            other => {
                Err(Error::invalid(format!("`mode` is nearest, floor, ceil or trunc, not {other}")))
            }
        }
    }
}

struct Round;

impl Op for Round {
    signature!("round", Composite, 1..=1, "mode": Text = "nearest");

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        Mode::of(call)?;
        one_output(common_dtype(call.inputs(), &[F32])?, call.inputs()[0].shape())
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let x = inputs[0];
        let a = g.abs(x)?;
        let big = g.scalar(ALL_INTEGERS);
        let nearest = expression!(g, select(less(a, big), sub(add(a, big), big), a));
        let down = expression!(g, select(less(a, nearest), sub(nearest, 1.0), nearest));
        let up = expression!(g, select(less(nearest, a), add(nearest, 1.0), nearest));
        let magnitude = match Mode::of(call)? {
            Mode::Nearest => nearest,
            Mode::Trunc => down,
            Mode::Floor => expression!(g, select(less(x, 0.0), up, down)),
            Mode::Ceil => expression!(g, select(less(x, 0.0), down, up)),
        };
        let sign = expression!(g, bitwise_and(bitcast(x), [i32::MIN]));
        Ok(vec![expression!(g, bitcast(bitwise_or(bitcast(magnitude), sign)))])
    }

    fn gradient(&self, _: &mut Graph, _: &mut Backward) -> Result<()> {
        Ok(())
    }
}

impl Round {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let round = match Mode::of(call)? {
            Mode::Nearest => f64::round_ties_even,
            Mode::Floor => f64::floor,
            Mode::Ceil => f64::ceil,
            Mode::Trunc => f64::trunc,
        };
        Ok(bound_each_element(call, inputs, |x| rounding.round(x[0].map(round))))
    }
}

/// The quotient of i32 values, truncated. Dividing by 0 gives 0.
struct DivInt;

impl Op for DivInt {
    signature!("div_int", Composite, 2..=2);

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        one_output(common_dtype(call.inputs(), &[I32])?, output_shape(call)?)
    }

    /// Two divisions in f32 each gain over 21 bits. The quotient is then exact, or 1 too far from zero.
    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let [a, b] = [inputs[0], inputs[1]];
        let divisor = g.cast(b, F32)?;
        let mut quotient = g.scalar(0);
        let mut remainder = a;
        for _ in 0..2 {
            let dividend = g.cast(remainder, F32)?;
            let estimate = g.div(dividend, divisor)?;
            let estimate = g.cast(estimate, I32)?;
            quotient = g.add(quotient, estimate)?;
            remainder = expression!(g, sub(remainder, mul(estimate, b)));
        }
        let is_too_far = expression!(g, select(less(a, 0), less(0, remainder), less(remainder, 0)));
        let unit = expression!(g, select(less(bitwise_xor(a, b), 0), [-1], 1));
        let quotient = expression!(g, select(is_too_far, sub(quotient, unit), quotient));
        Ok(vec![expression!(g, select(equal(b, 0), 0, quotient))])
    }
}

register_op!(Round, DivInt);
register_bound!(Round);
register_bound!(DivInt => Bound::Exact);
