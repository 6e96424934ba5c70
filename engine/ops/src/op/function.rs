//! The functions of rule 6 and the activations, as ops.

use std::f64::consts::{FRAC_PI_2, TAU};

use super::elementwise::each;
use super::function_slope as slope;
use super::prelude::*;
use crate::functions::{self as f, build};

/// The input's gradient, from the input, the output and the output's gradient.
type Slope = fn(&mut Graph, [Value; 3]) -> Result<Value>;

struct Unary {
    name: &'static str,
    program: fn(&mut Graph, Value) -> Result<Value>,
    slope: Slope,
    /// The true function's image of an interval. An activation has none: its formula bounds it.
    image: Option<fn(Interval) -> Interval>,
}

fn infer(call: &Call) -> Result<Vec<TensorType>> {
    one(common_dtype(call.inputs(), &[F32])?, call.inputs()[0].shape())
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
        infer(call)
    }

    fn decompose(&self, g: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(vec![(self.program)(g, inputs[0])?])
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        b.give(0, (self.slope)(g, [b.inputs()[0], b.outputs()[0], b.upstream()[0]])?);
        Ok(())
    }

    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        Ok(self.image.map_or(Bound::Decomposition, |image| {
            each(call, inputs, |x| rounding.function(x[0], image))
        }))
    }
}

struct Gelu;

impl Op for Gelu {
    signature!("gelu", Composite, 1..=1, "approximate": Text = "none");
    elementwise!();

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        let approximate: &str = call.attr("approximate")?;
        ensure!(
            matches!(approximate, "none" | "tanh"),
            "`approximate` is none or tanh, not {approximate}"
        );
        infer(call)
    }

    fn decompose(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        let tanh = call.attr::<&str>("approximate")? == "tanh";
        Ok(vec![if tanh {
            build::<f::GeluTanh>(g, inputs[0])
        } else {
            build::<f::GeluErf>(g, inputs[0])
        }?])
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let tanh = b.call().attr::<&str>("approximate")? == "tanh";
        let slope: Slope = if tanh { slope::gelu_tanh } else { slope::gelu_erf };
        b.give(0, slope(g, [b.inputs()[0], b.outputs()[0], b.upstream()[0]])?);
        Ok(())
    }
}

/// The image under a wave of period 2π that has a crest at `crest`.
fn wave(x: Interval, wave: fn(f64) -> f64, crest: f64) -> Interval {
    let ends = Interval::point(wave(x.low())).hull(Interval::point(wave(x.high())));
    let reaches = |phase: f64| {
        x.low() < x.high() && ((x.low() - phase) / TAU).ceil() * TAU + phase <= x.high()
    };
    let with = |image: Interval, phase, value| {
        if reaches(phase) { image.hull(Interval::point(value)) } else { image }
    };
    let image = with(with(ends, crest, 1.0), crest + TAU / 2.0, -1.0).or_nan(x.may_be_nan());
    // Past this size a whole period fits between neighbouring f32 values.
    if x.low() < x.high() && x.magnitude() > 1e9 {
        image.hull(Interval::new(-1.0, 1.0))
    } else {
        image
    }
}

register_op! {
    Unary { name: "exp", program: build::<f::Exp>, slope: slope::exp, image: Some(|x| x.map(exp)) },
    Unary { name: "log", program: build::<f::Log>, slope: slope::log, image: Some(|x| x.map_from_zero(libm::log)) },
    Unary { name: "tanh", program: build::<f::Tanh>, slope: slope::tanh, image: Some(|x| x.map(libm::tanh)) },
    Unary { name: "erf", program: build::<f::Erf>, slope: slope::erf, image: Some(|x| x.map(libm::erf)) },
    Unary { name: "sin", program: build::<f::Sin>, slope: slope::sin, image: Some(|x| wave(x, libm::sin, FRAC_PI_2)) },
    Unary { name: "cos", program: build::<f::Cos>, slope: slope::cos, image: Some(|x| wave(x, libm::cos, 0.0)) },
    Unary { name: "sigmoid", program: build::<f::Sigmoid>, slope: slope::sigmoid, image: None },
    Unary { name: "silu", program: build::<f::Silu>, slope: slope::silu, image: None },
    Unary { name: "relu", program: build::<f::Relu>, slope: slope::relu, image: None },
    Gelu,
}

/// `e^x`, finite for finite `x`, so that an overflow may also saturate.
pub(super) fn exp(x: f64) -> f64 {
    libm::exp(if x.is_finite() { x.min(700.0) } else { x })
}
