//! Matmul. With a constant matrix it is a 1×1 convolution, which is what the Neural Engine runs best.

use half::f16;
use isobit_core::{Call, Result};

use super::lowerer::Repr;
use super::{LoweredValue, Lowerer};
use crate::mil::{Arg, Var};

pub(super) fn lower(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let transpose_a: bool = call.attr("transpose_a")?;
    let transpose_b: bool = call.attr("transpose_b")?;
    if let Repr::Constant(constant) = &inputs[1].repr
        && let [rows, columns] = inputs[1].shape[..]
        && inputs[0].shape.len() == 2
        && !transpose_a
    {
        let x = lowerer.channels_first(&inputs[0])?;
        let mut weights = lowerer.weights(constant)?;
        if !transpose_b {
            weights = (0..rows * columns).map(|i| weights[i % rows * columns + i / rows]).collect();
        }
        return Ok(LoweredValue::channels_first(lowerer.convolve(&x, &weights)));
    }
    let a = lowerer.row_major(&inputs[0])?;
    let b = lowerer.row_major(&inputs[1])?;
    Ok(LoweredValue::row_major(lowerer.matmul(
        &a,
        &b,
        [transpose_a, transpose_b],
        call.outputs()[0].shape(),
    )))
}

impl Lowerer {
    /// `x` is `[1, inputs, 1, S]`, and the weights are `[outputs, inputs]`.
    pub(crate) fn convolve(&mut self, x: &Var, weights: &[f16]) -> Var {
        let inputs = x.shape[1];
        let outputs = weights.len() / x.shape[1];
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
        [transpose_x, transpose_y]: [bool; 2],
        shape: &[usize],
    ) -> Var {
        let args = [
            ("x", Arg::Var(x)),
            ("y", Arg::Var(y)),
            ("transpose_x", Arg::Bool(transpose_x)),
            ("transpose_y", Arg::Bool(transpose_y)),
        ];
        self.mil.op("matmul", &args, shape)
    }
}
