//! Ops on each element, in whichever layout their operands have.

use isobit_core::{Call, Result};

use super::lowerer::Repr;
use super::{LoweredValue, Lowerer};
use crate::mil::Arg;

pub(super) fn binary(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let kind = if call.op().name() == "div" { "real_div" } else { call.op().name() };
    if inputs.iter().any(LoweredValue::is_channels_first) && call.outputs()[0].rank() == 2 {
        let x = lowerer.channels_first(&inputs[0])?;
        let y = lowerer.channels_first(&inputs[1])?;
        return lowerer.binary(kind, &x, &y).map(LoweredValue::channels_first);
    }
    let x = lowerer.row_major(&inputs[0])?;
    let y = lowerer.row_major(&inputs[1])?;
    lowerer.binary(kind, &x, &y).map(LoweredValue::row_major)
}

pub(super) fn unary(
    lowerer: &mut Lowerer,
    call: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let (x, wrap): (_, fn(_) -> _) = match &inputs[0].repr {
        Repr::ChannelsFirst(var) => (var.clone(), LoweredValue::channels_first),
        _ => (lowerer.row_major(&inputs[0])?, LoweredValue::row_major),
    };
    Ok(wrap(match call.op().name() {
        "gelu" => {
            let mode = if call.attr::<&str>("approximate")? == "tanh" {
                "TANH_APPROXIMATION"
            } else {
                "EXACT"
            };
            lowerer.mil.op("gelu", &[("x", Arg::Var(&x)), ("mode", Arg::Text(mode))], &x.shape)
        }
        kind => lowerer.unary(kind, &x),
    }))
}

pub(super) fn rope(
    lowerer: &mut Lowerer,
    _: &Call,
    inputs: &[LoweredValue],
) -> Result<LoweredValue> {
    let x = lowerer.row_major(&inputs[0])?;
    let cos = lowerer.row_major(&inputs[1])?;
    let sin = lowerer.row_major(&inputs[2])?;
    let axis = x.shape.len() - 1;
    let half = cos.shape[cos.shape.len() - 1];
    let [low, high] = [0, half].map(|start| lowerer.slice(&x, axis, start, half, 1));
    let mut rotate = |kind, own, other| {
        let kept = lowerer.binary("mul", own, &cos)?;
        let crossed = lowerer.binary("mul", other, &sin)?;
        lowerer.binary(kind, &kept, &crossed)
    };
    let halves = [rotate("sub", &low, &high)?, rotate("add", &high, &low)?];
    Ok(LoweredValue::row_major(lowerer.concat(&halves, axis)))
}
