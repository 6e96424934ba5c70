//! The nodes of one update. `docs/contract-training.md` gives the same formulas.

use std::f32::consts::PI;

use crate::{Ops, expression, host, total_of_products};
use isobit_core::DType::{F32, I32};
use isobit_core::{Attrs, Error, Graph, Result, Source, Value, ensure};

use super::settings::{Rule, Settings};

/// The values of an update, which a graph may output or compute with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update {
    /// This step's learning rate.
    pub rate: Value,
    /// The norm of all the gradients together, before clipping.
    pub gradient_norm: Value,
    /// The norm that they were clipped to, which may be infinite.
    pub clip_limit: Value,
    /// A bool: whether the step changed anything.
    pub applied: Value,
    /// Each parameter's next moments: two for AdamW, one for SGD with momentum, and otherwise none.
    pub moments: Vec<Vec<Value>>,
}

pub(crate) fn build(
    g: &mut Graph,
    s: &Settings,
    parameters: &[Value],
    gradients: &[Value],
    factor: Option<Value>,
    condition: Option<Value>,
) -> Result<Update> {
    let names = names(g, parameters, gradients)?;
    g.set_label(&s.name);
    let squares = total_of_products(g, gradients.iter().map(|&gradient| (gradient, gradient)))?;
    let norm = g.sqrt(squares)?;

    let steps = g.state(&format!("{}.steps", s.name), I32, [])?;
    let step = expression!(g, add(steps, 1));
    let t = g.cast(step, F32)?;
    let mut rate = scheduled(g, s, t)?;
    if let Some(factor) = factor {
        let factor = g.reshape(factor, &[])?;
        rate = g.mul(rate, factor)?;
    }
    let mut applied = expression!(g, less(maximum(norm, abs(rate)), [f32::INFINITY]));
    if let Some(condition) = condition {
        let condition = g.reshape(condition, &[])?;
        applied = g.bitwise_and(applied, condition)?;
    }
    assign_if(g, applied, steps, step)?;

    let limit = clip_limit(g, s, norm, applied)?;
    let scale = expression!(g, minimum(div(limit, add(norm, 1e-6)), 1.0));
    let keep = expression!(g, sub(1.0, mul(rate, [s.weight_decay])));
    let factors = Factors { scale, keep, rate, applied };
    let adamw = (s.rule == Rule::AdamW).then(|| AdamW::new(g, s, &factors, t)).transpose()?;
    let mut moments = Vec::new();
    for ((&weights, &gradient), name) in parameters.iter().zip(gradients).zip(names) {
        let shape = g.ty(weights)?.shape().to_vec();
        let mut moment = |letter| g.state(&format!("{}.{letter}.{name}", s.name), F32, &shape[..]);
        moments.push(match &adamw {
            Some(adamw) => {
                let states = [weights, moment("m")?, moment("v")?];
                adamw.update(g, states, gradient, applied)?
            }
            None => {
                let velocity = s
                    .momentum
                    .map(|momentum| Ok::<_, Error>((moment("m")?, momentum)))
                    .transpose()?;
                descend(g, &factors, weights, gradient, velocity)?
            }
        });
    }
    Ok(Update { rate, gradient_norm: norm, clip_limit: limit, applied, moments })
}

fn names(g: &Graph, parameters: &[Value], gradients: &[Value]) -> Result<Vec<String>> {
    ensure!(!parameters.is_empty(), "there are no parameters");
    let (count, given) = (parameters.len(), gradients.len());
    ensure!(count == given, "there are {count} parameters and {given} gradients");
    let name = |(&parameter, &gradient): (&Value, &Value)| {
        let Source::State(name) = g.source(parameter)? else {
            return Err(Error::invalid("a parameter must come from `Graph::state`"));
        };
        let (ty, given) = (g.ty(parameter)?, g.ty(gradient)?);
        ensure!(ty.dtype() == F32, "`{name}` is {ty}, but parameters are f32");
        ensure!(ty == given, "`{name}` is {ty}, but its gradient is {given}");
        Ok(name.clone())
    };
    parameters.iter().zip(gradients).map(name).collect()
}

fn assign_if(g: &mut Graph, condition: Value, state: Value, next: Value) -> Result<Value> {
    let next = g.select(condition, next, state)?;
    g.assign(state, next).map(|()| next)
}

/// The rate at step `t`, counted from 1.
fn scheduled(g: &mut Graph, s: &Settings, t: Value) -> Result<Value> {
    let (mut rate, warmup) = (g.scalar(s.rate), s.warmup as f32);
    if s.warmup > 0 {
        rate = expression!(g, mul(rate, minimum(div(t, [warmup]), 1.0)));
    }
    if let Some((end, left)) = s.cosine {
        let done = expression!(g, div(sub(t, [warmup + 1.0]), [(end - s.warmup) as f32]));
        let wave =
            expression!(g, mul(add(cos(mul(minimum(maximum(done, 0.0), 1.0), [PI])), 1.0), 0.5));
        rate = expression!(g, mul(rate, fma(wave, [1.0 - left], [left])));
    }
    Ok(rate)
}

fn clip_limit(g: &mut Graph, s: &Settings, norm: Value, applied: Value) -> Result<Value> {
    if !s.clip_auto {
        return Ok(g.scalar(s.clip_norm.unwrap_or(f32::INFINITY)));
    }
    let slot = g.state(&format!("{}.norm", s.name), F32, [4])?;
    let [next, ..] = g.moving_average(slot, norm, None)?;
    assign_if(g, applied, slot, next)?;
    let mean = g.slice(slot, 0, 0, 1)?;
    let mean = g.reshape(mean, &[])?;
    Ok(expression!(g, select(equal(mean, 0.0), [f32::INFINITY], mean)))
}

struct Factors {
    /// Of the gradients, by clipping.
    scale: Value,
    /// Of the weights, by decay.
    keep: Value,
    rate: Value,
    applied: Value,
}

fn descend(
    g: &mut Graph,
    &Factors { scale, keep, rate, applied }: &Factors,
    weights: Value,
    gradient: Value,
    velocity: Option<(Value, f32)>,
) -> Result<Vec<Value>> {
    let (mut direction, mut moments) = (g.mul(gradient, scale)?, Vec::new());
    if let Some((velocity, momentum)) = velocity {
        direction = expression!(g, fma(velocity, [momentum], direction));
        moments.push(assign_if(g, applied, velocity, direction)?);
    }
    let next = expression!(g, sub(mul(weights, keep), mul(direction, rate)));
    assign_if(g, applied, weights, next).map(|_| moments)
}

/// What every tensor's `adamw` node shares.
struct AdamW {
    factors: Value,
    attrs: Attrs,
}

impl AdamW {
    fn new(g: &mut Graph, s: &Settings, factors: &Factors, t: Value) -> Result<Self> {
        let (Some([beta1, beta2]), Some(eps)) = (s.betas, s.eps) else {
            return Err(Error::invalid("AdamW needs betas and eps"));
        };
        let (first, second) = (correction(g, beta1, t)?, correction(g, beta2, t)?);
        let parts = [factors.scale, factors.keep, g.div(factors.rate, first)?, g.sqrt(second)?];
        let parts = parts.iter().map(|&part| g.reshape(part, &[1])).collect::<Result<Vec<_>>>()?;
        let attrs = Attrs::new().with("beta1", beta1).with("beta2", beta2).with("eps", eps);
        Ok(Self { factors: g.concat(&parts, 0)?, attrs })
    }

    fn update(
        &self,
        g: &mut Graph,
        states: [Value; 3],
        gradient: Value,
        applied: Value,
    ) -> Result<Vec<Value>> {
        let inputs = [states, [gradient, self.factors, applied]];
        let next = g.apply_named("adamw", inputs.as_flattened(), &self.attrs)?;
        states.into_iter().zip(&next).try_for_each(|(state, &next)| g.assign(state, next))?;
        Ok(next[1..].to_vec())
    }
}

/// `1 - beta^t`, by way of `tanh`, since the plain form cancels in the first steps.
fn correction(g: &mut Graph, beta: f32, t: Value) -> Result<Value> {
    let half_log = if beta == 0.0 { f32::INFINITY } else { (host::ln(beta.into()) * -0.5) as f32 };
    let h = expression!(g, tanh(mul(t, [half_log])));
    Ok(expression!(g, div(add(h, h), add(h, 1.0))))
}
