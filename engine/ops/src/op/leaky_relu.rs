//! ReLU with a slope below zero.

use super::formula::Formula;
use super::prelude::*;

const ATTRIBUTES: &[AttrSpec] = &[AttrSpec::new("negative_slope", AttrKind::Float).or("0.01")];

fn leaky_relu(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    common_dtype(call.inputs(), &[F32])?;
    let (x, slope) = (inputs[0], call.attr::<f32>("negative_slope")?);
    Ok(vec![expression!(g, select(less(0.0, x), x, mul(x, [slope])))])
}

register_op!(const { Formula::new("leaky_relu", 1..=1, leaky_relu).with(ATTRIBUTES) });
