//! Ops on each element, in whichever layout their operands have.

use isobit_core::{Call, Result};

use super::operand::Form;
use super::{Lowerer, Operand};
use crate::mil::Arg;

pub(super) fn binary(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let kind = if call.op().name() == "div" { "real_div" } else { call.op().name() };
    if inputs.iter().any(Operand::has_channels) && call.outputs()[0].rank() == 2 {
        let (x, y) = (l.channels(&inputs[0])?, l.channels(&inputs[1])?);
        return l.binary(kind, &x, &y).map(Operand::channels);
    }
    let (x, y) = (l.plain(&inputs[0])?, l.plain(&inputs[1])?);
    l.binary(kind, &x, &y).map(Operand::plain)
}

pub(super) fn unary(l: &mut Lowerer, call: &Call, inputs: &[Operand]) -> Result<Operand> {
    let (x, wrap): (_, fn(_) -> _) = match &inputs[0].form {
        Form::Channels(var) => (var.clone(), Operand::channels),
        _ => (l.plain(&inputs[0])?, Operand::plain),
    };
    Ok(wrap(match call.op().name() {
        "gelu" => {
            let mode = if call.attr::<&str>("approximate")? == "tanh" {
                "TANH_APPROXIMATION"
            } else {
                "EXACT"
            };
            l.mil.op("gelu", &[("x", Arg::Var(&x)), ("mode", Arg::Text(mode))], &x.shape)
        }
        kind => l.unary(kind, &x),
    }))
}

pub(super) fn rope(l: &mut Lowerer, _: &Call, inputs: &[Operand]) -> Result<Operand> {
    let (x, cos, sin) = (l.plain(&inputs[0])?, l.plain(&inputs[1])?, l.plain(&inputs[2])?);
    let (axis, half) = (x.shape.len() - 1, cos.shape[cos.shape.len() - 1]);
    let [low, high] = [0, half].map(|start| l.slice(&x, axis, start, half, 1));
    let mut turn = |kind, own, other| {
        let (kept, crossed) = (l.binary("mul", own, &cos)?, l.binary("mul", other, &sin)?);
        l.binary(kind, &kept, &crossed)
    };
    let halves = [turn("sub", &low, &high)?, turn("add", &high, &low)?];
    Ok(Operand::plain(l.concat(&halves, axis)))
}
