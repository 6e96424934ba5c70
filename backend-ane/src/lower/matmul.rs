//! Matmul. With a constant matrix it is a 1×1 convolution, which is what the Neural Engine runs best.

use half::f16;
use isobit_core::{Call, Result};

use super::operand::Form;
use super::{Lowerer, Operand};
use crate::mil::{Arg, Var};

pub(super) fn lower(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let (turn_a, turn_b): (bool, bool) = (call.attr("transpose_a")?, call.attr("transpose_b")?);
    if let (Form::Constant(constant), &[rows, columns], 2, false) =
        (&inputs[1].form, &inputs[1].shape[..], inputs[0].shape.len(), turn_a)
    {
        let (x, mut weights) = (l.channels(&inputs[0])?, l.weights(constant)?);
        if !turn_b {
            weights = (0..rows * columns).map(|i| weights[i % rows * columns + i / rows]).collect();
        }
        return Ok(Operand::channels(l.convolve(&x, &weights)));
    }
    let (a, b) = (l.plain(&inputs[0])?, l.plain(&inputs[1])?);
    Ok(Operand::plain(l.matmul(&a, &b, [turn_a, turn_b], call.outputs()[0].shape())))
}

impl Lowerer {
    /// `x` is `[1, inputs, 1, S]`, and the weights are `[outputs, inputs]`.
    pub(crate) fn convolve(&mut self, x: &Var, weights: &[f16]) -> Var {
        let (inputs, outputs) = (x.shape[1], weights.len() / x.shape[1]);
        let weight = self.mil.constant(weights, &[outputs, inputs, 1, 1]);
        let args = [
            ("x", Arg::Var(x)),
            ("weight", Arg::Var(&weight)),
            ("strides", Arg::Ints(&[1, 1])),
            ("pad_type", Arg::Text("valid")),
            ("pad", Arg::Ints(&[0; 4])),
            ("dilations", Arg::Ints(&[1, 1])),
            ("groups", Arg::Int(1)),
        ];
        self.mil.op("conv", &args, &[1, outputs, 1, x.shape[3]])
    }

    pub(super) fn matmul(
        &mut self,
        x: &Var,
        y: &Var,
        [turn_x, turn_y]: [bool; 2],
        shape: &[usize],
    ) -> Var {
        let args = [
            ("x", Arg::Var(x)),
            ("y", Arg::Var(y)),
            ("transpose_x", Arg::Bool(turn_x)),
            ("transpose_y", Arg::Bool(turn_y)),
        ];
        self.mil.op("matmul", &args, shape)
    }
}
