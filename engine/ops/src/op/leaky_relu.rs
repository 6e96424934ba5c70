//! Leaky ReLU: `x` where `x` is positive, and otherwise `x * negative_slope`.

use super::formula::Formula;
use super::prelude::*;

const ATTRIBUTES: &[AttrSpec] = &[AttrSpec::new("negative_slope", AttrKind::Float).or("0.01")];

fn leaky_relu(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let x = inputs[0];
    let negative_slope: f32 = call.attr("negative_slope")?;
    Ok(vec![expression!(g, select(less(0.0, x), x, mul(x, [negative_slope])))])
}

register_op!(const { Formula::new("leaky_relu", 1..=1, leaky_relu).with_attributes(ATTRIBUTES) });
