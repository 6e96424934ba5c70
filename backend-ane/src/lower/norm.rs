//! Softmax and the norms.
//!
//! In fp16 a square overflows from 256, and real models have activations in the thousands. So a row is divided by its
//! largest magnitude before it is squared, and its root mean square is scaled back afterwards.

use isobit_core::{Call, Result};

use super::{Lowerer, Operand};
use crate::mil::{Arg, Var};

/// The least normal number.
const LEAST_SCALE: f32 = 1.0 / 16384.0;
/// Its reciprocal is still normal, and the largest number is only 4 times more.
const MOST_SCALE: f32 = 16384.0;

pub(super) fn softmax(l: &mut Lowerer, _: &Call, inputs: &[Operand]) -> Result<Operand> {
    l.plain(&inputs[0]).map(|x| Operand::plain(l.softmax(&x)))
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
        let sizes = self.unary("abs", x);
        let largest = self.reduce("reduce_max", &sizes, axis);
        let (least, most) =
            (Arg::Number(eps.sqrt().clamp(LEAST_SCALE, MOST_SCALE)), Arg::Number(MOST_SCALE));
        let scale = self.mil.op(
            "clip",
            &[("x", Arg::Var(&largest)), ("alpha", least), ("beta", most)],
            &largest.shape,
        );
        let small = self.binary("real_div", x, &scale)?;
        let squares = self.binary("mul", &small, &small)?;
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
pub(super) fn norm(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let has_channels = inputs[0].has_channels();
    let vars =
        inputs.iter().map(|input| if has_channels { l.channels(input) } else { l.plain(input) });
    let vars = vars.collect::<Result<Vec<_>>>()?;
    let (mut x, axis, bias) =
        (vars[0].clone(), if has_channels { 1 } else { vars[0].shape.len() - 1 }, vars.get(2));
    if bias.is_some() {
        let mean = l.reduce("reduce_mean", &x, axis);
        x = l.binary("sub", &x, &mean)?;
    }
    let size = l.root_mean_square(&x, axis, call.attr("eps")?)?;
    let unit = l.binary("real_div", &x, &size)?;
    let weighted = l.binary("mul", &unit, &vars[1])?;
    let result = bias.map_or(Ok(weighted.clone()), |bias| l.binary("add", &weighted, bias))?;
    Ok(if has_channels { Operand::channels(result) } else { Operand::plain(result) })
}
