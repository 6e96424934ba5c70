//! Softmax and the norms.
//!
//! In fp16 a square overflows from 256, and real models have activations in the thousands. So a row is divided by its
//! largest magnitude before it is squared, and its root mean square is scaled back afterwards.

use isobit_core::{Call, Result};

use super::{LoweredValue, Lowerer};
use crate::mil::{Arg, Var};

/// The least normal number in fp16.
const MIN_SCALE: f32 = 1.0 / 16384.0;
/// The reciprocal of this scale is still normal, and the largest number in fp16 is only 4 times more.
const MAX_SCALE: f32 = 16384.0;

pub(super) fn softmax(
    lowerer: &mut Lowerer,
    _: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    lowerer.row_major(&inputs[0]).map(|x| LoweredValue::row_major(lowerer.softmax(&x)))
}

impl Lowerer {
    pub(super) fn softmax(&mut self, x: &Var) -> Var {
        self.mil.op(
            "softmax",
            &[("x", Arg::Var(x)), ("axis", Arg::Int(x.shape.len() - 1))],
            &x.shape,
        )
    }

    fn reduce(&mut self, kind: &str, x: &Var, axis: usize) -> Var {
        let shape = [&x.shape[..axis], &[1], &x.shape[axis + 1..]].concat();
        self.mil.op(
            kind,
            &[("x", Arg::Var(x)), ("axes", Arg::Ints(&[axis])), ("keep_dims", Arg::Bool(true))],
            &shape,
        )
    }

    /// `sqrt(mean(x²) + eps)`.
    fn root_mean_square(&mut self, x: &Var, axis: usize, eps: f32) -> Result<Var> {
        let magnitudes = self.unary("abs", x);
        let largest = self.reduce("reduce_max", &magnitudes, axis);
        let least = Arg::Number(eps.sqrt().clamp(MIN_SCALE, MAX_SCALE));
        let most = Arg::Number(MAX_SCALE);
        let scale = self.mil.op(
            "clip",
            &[("x", Arg::Var(&largest)), ("alpha", least), ("beta", most)],
            &largest.shape,
        );
        let scaled = self.binary("real_div", x, &scale)?;
        let squares = self.binary("mul", &scaled, &scaled)?;
        let mean = self.reduce("reduce_mean", &squares, axis);
        // `eps` itself would be subnormal, but its root is not.
        let floor = self.mil.op(
            "real_div",
            &[("x", Arg::Number(eps.sqrt())), ("y", Arg::Var(&scale))],
            &scale.shape,
        );
        let floor = self.binary("mul", &floor, &floor)?;
        let total = self.binary("add", &mean, &floor)?;
        let root = self.unary("sqrt", &total);
        self.binary("mul", &root, &scale)
    }
}

/// `rms_norm`, or with a bias `layer_norm`.
pub(super) fn norm(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let is_channels_first = inputs[0].is_channels_first();
    let vars = inputs.iter().map(|input| {
        if is_channels_first { lowerer.channels_first(input) } else { lowerer.row_major(input) }
    });
    let vars = vars.collect::<Result<Vec<_>>>()?;
    let mut x = vars[0].clone();
    let axis = if is_channels_first { 1 } else { vars[0].shape.len() - 1 };
    let bias = vars.get(2);
    if bias.is_some() {
        let mean = lowerer.reduce("reduce_mean", &x, axis);
        x = lowerer.binary("sub", &x, &mean)?;
    }
    let rms = lowerer.root_mean_square(&x, axis, call.attr("eps")?)?;
    let normalised = lowerer.binary("real_div", &x, &rms)?;
    let mut result = lowerer.binary("mul", &normalised, &vars[1])?;
    if let Some(bias) = bias {
        result = lowerer.binary("add", &result, bias)?;
    }
    Ok(if is_channels_first {
        LoweredValue::channels_first(result)
    } else {
        LoweredValue::row_major(result)
    })
}
