//! Rule 6 (functions) and the activations, as ops. Their programs are in [`crate::functions`].

use std::f64::consts::{FRAC_PI_2, TAU};

use super::elementwise::bound_each_element;
use super::function_gradient::{self as gradient, UnaryGradient, UnaryNode};
use super::prelude::*;
use crate::functions::{self as f, build};

/// A function of one float that has no attributes.
struct Unary {
    name: &'static str,
    program: fn(&mut Graph, Value) -> Result<Value>,
    gradient: UnaryGradient,
    /// The true function's image of an interval. An activation has none, since its decomposition bounds it.
    image: Option<fn(Interval) -> Interval>,
}

fn infer_unary(call: &Call) -> Result<Vec<TensorType>> {
    one_output(common_dtype(call.inputs(), &[F32])?, call.inputs()[0].shape())
}

impl Op for Unary {
    elementwise!();

    fn name(&self) -> &str {
        self.name
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        infer_unary(call)
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(vec![(self.program)(g, inputs[0])?])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        backward.give(0, (self.gradient)(g, UnaryNode::of(backward))?);
        Ok(())
    }
}

impl Unary {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let Some(image) = self.image else { return Ok(Bound::Decomposition) };
        Ok(bound_each_element(call, inputs, |x| rounding.function(x[0], image)))
    }
}

/// GELU, by the error function or by its tanh approximation.
struct Gelu;

fn uses_tanh(call: &Call) -> Result<bool> {
    match call.attr("approximate")? {
        "none" => Ok(false),
        "tanh" => Ok(true),
        other => Err(Error::invalid(format!("`approximate` is none or tanh, not {other}"))),
    }
}

impl Op for Gelu {
    signature!("gelu", Composite, 1..=1, "approximate": Text = "none");
    elementwise!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        uses_tanh(call)?;
        infer_unary(call)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let program = if uses_tanh(call)? { build::<f::GeluTanh> } else { build::<f::GeluErf> };
        Ok(vec![program(g, inputs[0])?])
    }

    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let gradient =
            if uses_tanh(backward.call())? { gradient::gelu_tanh } else { gradient::gelu_erf };
        backward.give(0, gradient(g, UnaryNode::of(backward))?);
        Ok(())
    }
}

/// The image of `x` under `e^x`. A finite end stays finite, so that an overflow may also saturate.
pub(super) fn exp_image(x: Interval) -> Interval {
    x.map(|end| libm::exp(if end.is_finite() { end.min(700.0) } else { end }))
}

/// The image of `x` under `sin` or `cos`, which has a maximum at `peak`.
fn sinusoid_image(x: Interval, sinusoid: fn(f64) -> f64, peak: f64) -> Interval {
    let mut image = Interval::point(sinusoid(x.low())).hull(Interval::point(sinusoid(x.high())));
    if x.low() < x.high() {
        let reaches = |phase: f64| ((x.low() - phase) / TAU).ceil() * TAU + phase <= x.high();
        // Past this size a whole period fits between neighbouring f32 values.
        let spans_a_period = x.magnitude() > 1e9;
        if spans_a_period || reaches(peak) {
            image = image.hull(Interval::point(1.0));
        }
        if spans_a_period || reaches(peak + TAU / 2.0) {
            image = image.hull(Interval::point(-1.0));
        }
    }
    image.or_nan(x.may_be_nan())
}

register_op!(
    Unary {
        name: "exp",
        program: build::<f::Exp>,
        gradient: gradient::exp,
        image: Some(exp_image)
    },
    Unary {
        name: "log",
        program: build::<f::Log>,
        gradient: gradient::log,
        image: Some(|x| x.map_from_zero(libm::log)),
    },
    Unary {
        name: "tanh",
        program: build::<f::Tanh>,
        gradient: gradient::tanh,
        image: Some(|x| x.map(libm::tanh)),
    },
    Unary {
        name: "erf",
        program: build::<f::Erf>,
        gradient: gradient::erf,
        image: Some(|x| x.map(libm::erf)),
    },
    Unary {
        name: "sin",
        program: build::<f::Sin>,
        gradient: gradient::sin,
        image: Some(|x| sinusoid_image(x, libm::sin, FRAC_PI_2)),
    },
    Unary {
        name: "cos",
        program: build::<f::Cos>,
        gradient: gradient::cos,
        image: Some(|x| sinusoid_image(x, libm::cos, 0.0)),
    },
    Unary {
        name: "sigmoid",
        program: build::<f::Sigmoid>,
        gradient: gradient::sigmoid,
        image: None
    },
    Unary { name: "silu", program: build::<f::Silu>, gradient: gradient::silu, image: None },
    Unary { name: "relu", program: build::<f::Relu>, gradient: gradient::relu, image: None },
    Gelu,
);
register_bound!(Unary);
