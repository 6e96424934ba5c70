//! One tensor's AdamW update, done in place.
//!
//! The inputs are the weights, the first and second moments, the gradient, an f32 `[4]` of factors and a bool. The
//! factors, which all tensors of a step have in common, are:
//!
//! 1. the gradient's scale, from clipping;
//! 2. what the weights are multiplied by, from decoupled weight decay;
//! 3. the step size, which is the learning rate over the first moment's bias correction;
//! 4. the square root of the second moment's bias correction.
//!
//! If the bool is false, nothing changes.

use super::formula::Formula;
use super::last_axis::unstack;
use super::prelude::*;

/// The attributes of `adamw`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AdamWSettings {
    /// The decay rate of the first moment.
    pub beta1: f32,
    /// The decay rate of the second moment.
    pub beta2: f32,
    /// What is added to the denominator.
    pub eps: f32,
}

impl AdamWSettings {
    /// The attributes of a call.
    pub fn of(call: &Call) -> Result<Self> {
        Ok(Self { beta1: call.attr("beta1")?, beta2: call.attr("beta2")?, eps: call.attr("eps")? })
    }
}

fn adamw(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let types = call.inputs();
    common_dtype(&types[..5], &[F32])?;
    ensure!(types[1..4].iter().all(|ty| *ty == types[0]), "the first four shapes differ");
    let fits = types[4].shape() == [4] && types[5] == TensorType::new(Bool, [])?;
    ensure!(fits, "the last two inputs must be f32[4] and bool[]");
    let AdamWSettings { beta1, beta2, eps } = AdamWSettings::of(call)?;
    let [w, m, v, gradient, factors, apply] = std::array::from_fn(|input| inputs[input]);
    let [clip_scale, decay_factor, step_size, sqrt_correction] = unstack(g, factors)?;

    let clipped = g.mul(gradient, clip_scale)?;
    let m_next = expression!(g, fma(sub(clipped, m), [1.0 - beta1], m));
    let v_next = expression!(g, fma(mul(clipped, [1.0 - beta2]), clipped, mul(v, [beta2])));
    let direction = expression!(g, div(m_next, add(div(sqrt(v_next), sqrt_correction), [eps])));
    let w_next = expression!(g, sub(mul(w, decay_factor), mul(direction, step_size)));
    Ok(vec![g.select(apply, w_next, w)?, g.select(apply, m_next, m)?, g.select(apply, v_next, v)?])
}

const ATTRIBUTES: &[AttrSpec] = &[
    AttrSpec::new("beta1", AttrKind::Float).or("0.9"),
    AttrSpec::new("beta2", AttrKind::Float).or("0.999"),
    AttrSpec::new("eps", AttrKind::Float).or("1e-8"),
];

register_op! {
    const { Formula::new("adamw", 6..=6, adamw).with_attributes(ATTRIBUTES).with_in_place(3) },
}
