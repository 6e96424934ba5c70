//! One tensor's AdamW update.

use super::formula::Formula;
use super::prelude::*;

/// The attributes of `adamw`.
///
/// Its inputs are the weights, both moments, the gradient, an f32 `[4]` and a bool. The four are the
/// gradient's scale, the weights' decay factor, the corrected rate, and the root of the second correction.
/// If the bool is false, nothing changes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct AdamWSettings {
    pub beta1: f32,
    pub beta2: f32,
    pub eps: f32,
}

impl AdamWSettings {
    /// The settings of a call.
    pub fn of(call: &Call) -> Result<Self> {
        let (beta1, beta2, eps) = (call.attr("beta1")?, call.attr("beta2")?, call.attr("eps")?);
        Ok(Self { beta1, beta2, eps })
    }
}

fn adamw(g: &mut Graph, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let types = call.inputs();
    common_dtype(&types[..5], &[F32])?;
    ensure!(types[1..4].iter().all(|ty| *ty == types[0]), "the first four shapes differ");
    let fits = types[4].shape() == [4] && types[5] == TensorType::new(Bool, [])?;
    ensure!(fits, "the last two inputs must be f32[4] and bool[]");
    let AdamWSettings { beta1, beta2, eps } = AdamWSettings::of(call)?;
    let [w, m, v, gradient, _, apply] = [0, 1, 2, 3, 4, 5].map(|input| inputs[input]);
    let [scale, keep, rate, root] = super::last_axis::unstack(g, inputs[4])?;

    let d = g.mul(gradient, scale)?;
    let m_next = expression!(g, fma(sub(d, m), [1.0 - beta1], m));
    let v_next = expression!(g, fma(mul(d, [1.0 - beta2]), d, mul(v, [beta2])));
    let ratio = expression!(g, div(m_next, add(div(sqrt(v_next), root), [eps])));
    let w_next = expression!(g, sub(mul(w, keep), mul(ratio, rate)));
    [(w_next, w), (m_next, m), (v_next, v)]
        .into_iter()
        .map(|(new, old)| g.select(apply, new, old))
        .collect()
}

const ATTRIBUTES: &[AttrSpec] = &[
    AttrSpec::new("beta1", AttrKind::Float).or("0.9"),
    AttrSpec::new("beta2", AttrKind::Float).or("0.999"),
    AttrSpec::new("eps", AttrKind::Float).or("1e-8"),
];

register_op!(const { Formula::new("adamw", 6..=6, adamw).with(ATTRIBUTES).changing(3) });
