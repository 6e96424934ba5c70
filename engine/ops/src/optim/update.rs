//! The nodes of one update. `docs/contract-training.md` gives the same formulas.

use std::f32::consts::PI;

use isobit_core::DType::{F32, I32};
use isobit_core::{Attrs, Error, Graph, Result, Source, Value, ensure};

use super::config::{OptimizerConfig, UpdateRule};
use crate::op::statistics::total_of_products;
use crate::{Ops, expression, host};

/// The values of an update, which a graph may output or compute with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update {
    /// This step's learning rate.
    pub rate: Value,
    /// The norm of all the gradients together, before clipping.
    pub gradient_norm: Value,
    /// The norm that the gradients were clipped to, which may be infinite.
    pub clip_limit: Value,
    /// A bool: whether the step changed anything.
    pub applied: Value,
    /// Each parameter's next moments: two for AdamW, one for SGD with momentum, and otherwise none.
    pub moments: Vec<Vec<Value>>,
}

/// The scalars that the updates of all parameters have in common.
struct UpdateScalars {
    /// What clipping multiplies the gradients by.
    clip_scale: Value,
    /// What weight decay multiplies the weights by.
    decay_factor: Value,
    learning_rate: Value,
    /// A bool. If it is false, no state changes.
    applied: Value,
}

/// Adds the optimiser's state, and the nodes that update it and the parameters.
pub(crate) fn build(
    g: &mut Graph,
    config: &OptimizerConfig,
    parameters: &[Value],
    gradients: &[Value],
    rate_factor: Option<Value>,
    condition: Option<Value>,
) -> Result<Update> {
    let names = parameter_names(g, parameters, gradients)?;
    g.set_label(&config.name);
    let sum_of_squares = total_of_products(g, gradients, gradients)?;
    let gradient_norm = g.sqrt(sum_of_squares)?;

    let steps_taken = g.state(&format!("{}.steps", config.name), I32, [])?;
    let step = expression!(g, add(steps_taken, 1));
    let t = g.cast(step, F32)?;
    let mut learning_rate = scheduled_rate(g, config, t)?;
    if let Some(rate_factor) = rate_factor {
        let rate_factor = g.reshape(rate_factor, &[])?;
        learning_rate = g.mul(learning_rate, rate_factor)?;
    }

    // `maximum` propagates NaN, so one comparison shows whether both numbers are finite.
    let mut applied =
        expression!(g, less(maximum(gradient_norm, abs(learning_rate)), [f32::INFINITY]));
    if let Some(condition) = condition {
        let condition = g.reshape(condition, &[])?;
        applied = g.bitwise_and(applied, condition)?;
    }
    assign_if(g, applied, steps_taken, step)?;

    let clip_limit = clip_limit(g, config, gradient_norm, applied)?;
    let clip_scale = expression!(g, minimum(div(clip_limit, add(gradient_norm, 1e-6)), 1.0));
    let decay_factor = expression!(g, sub(1.0, mul(learning_rate, [config.weight_decay])));
    let scalars = UpdateScalars { clip_scale, decay_factor, learning_rate, applied };
    let adamw = match config.rule {
        UpdateRule::AdamW => Some(AdamW::new(g, config, &scalars, t)?),
        UpdateRule::Sgd => None,
    };

    let mut moments = Vec::new();
    for ((&weights, &gradient), name) in parameters.iter().zip(gradients).zip(&names) {
        let parameter = Parameter { name, weights, gradient };
        moments.push(match &adamw {
            Some(adamw) => adamw.update(g, config, &parameter)?,
            None => sgd_update(g, config, &scalars, &parameter)?,
        });
    }
    Ok(Update { rate: learning_rate, gradient_norm, clip_limit, applied, moments })
}

/// Checks the parameters against their gradients, and gives the names of the parameters' state.
fn parameter_names(g: &Graph, parameters: &[Value], gradients: &[Value]) -> Result<Vec<String>> {
    ensure!(!parameters.is_empty(), "there are no parameters");
    ensure!(
        parameters.len() == gradients.len(),
        "there are {} parameters and {} gradients",
        parameters.len(),
        gradients.len()
    );
    let mut names = Vec::new();
    for (&parameter, &gradient) in parameters.iter().zip(gradients) {
        let Source::State(name) = g.source(parameter)? else {
            return Err(Error::invalid("a parameter must come from `Graph::state`"));
        };
        let ty = g.ty(parameter)?;
        let gradient_ty = g.ty(gradient)?;
        ensure!(ty.dtype() == F32, "`{name}` is {ty}, but parameters are f32");
        ensure!(ty == gradient_ty, "`{name}` is {ty}, but its gradient is {gradient_ty}");
        names.push(name.clone());
    }
    Ok(names)
}

/// Assigns `next` to `state` in steps where `condition` is true. Gives the state's value after the step.
fn assign_if(g: &mut Graph, condition: Value, state: Value, next: Value) -> Result<Value> {
    let next = g.select(condition, next, state)?;
    g.assign(state, next)?;
    Ok(next)
}

/// The learning rate at step `t`, counted from 1: a linear warm-up, then cosine decay.
fn scheduled_rate(g: &mut Graph, config: &OptimizerConfig, t: Value) -> Result<Value> {
    let mut rate = g.scalar(config.rate);
    let warmup = config.warmup as f32;
    if config.warmup > 0 {
        rate = expression!(g, mul(rate, minimum(div(t, [warmup]), 1.0)));
    }
    if let Some((end, final_fraction)) = config.cosine {
        let decay_steps = (end - config.warmup) as f32;
        let progress = expression!(g, div(sub(t, [warmup + 1.0]), [decay_steps]));
        let progress = expression!(g, minimum(maximum(progress, 0.0), 1.0));
        let cosine = expression!(g, mul(add(cos(mul(progress, [PI])), 1.0), 0.5));
        rate = expression!(g, mul(rate, fma(cosine, [1.0 - final_fraction], [final_fraction])));
    }
    Ok(rate)
}

/// The norm that this step's gradients are clipped to, which may be infinite.
fn clip_limit(
    g: &mut Graph,
    config: &OptimizerConfig,
    gradient_norm: Value,
    applied: Value,
) -> Result<Value> {
    if !config.clip_auto {
        return Ok(g.scalar(config.clip_norm.unwrap_or(f32::INFINITY)));
    }
    let slot = g.state(&format!("{}.norm", config.name), F32, [4])?;
    let [next_slot, ..] = g.moving_average(slot, gradient_norm, None)?;
    assign_if(g, applied, slot, next_slot)?;
    // The limit is the mean from before this step, which is 0 while the slot is empty.
    let mean = g.slice(slot, 0, 0, 1)?;
    let mean = g.reshape(mean, &[])?;
    Ok(expression!(g, select(equal(mean, 0.0), [f32::INFINITY], mean)))
}

struct Parameter<'a> {
    name: &'a str,
    weights: Value,
    gradient: Value,
}

impl Parameter<'_> {
    /// Declares the state of this parameter's first moment, `m`, or second moment, `v`.
    fn moment(&self, g: &mut Graph, config: &OptimizerConfig, moment: &str) -> Result<Value> {
        let shape = g.ty(self.weights)?.shape().to_vec();
        g.state(&format!("{}.{moment}.{}", config.name, self.name), F32, shape)
    }
}

/// Updates one parameter by SGD, and gives its next velocity if there is momentum.
fn sgd_update(
    g: &mut Graph,
    config: &OptimizerConfig,
    scalars: &UpdateScalars,
    parameter: &Parameter,
) -> Result<Vec<Value>> {
    let &UpdateScalars { clip_scale, decay_factor, learning_rate, applied } = scalars;
    let &Parameter { weights, gradient, .. } = parameter;
    let mut moments = Vec::new();
    let direction = if let Some(momentum) = config.momentum {
        let velocity = parameter.moment(g, config, "m")?;
        let clipped = g.mul(gradient, clip_scale)?;
        let next_velocity = expression!(g, fma(velocity, [momentum], clipped));
        moments.push(assign_if(g, applied, velocity, next_velocity)?);
        next_velocity
    } else {
        g.mul(gradient, clip_scale)?
    };
    let next = expression!(g, sub(mul(weights, decay_factor), mul(direction, learning_rate)));
    assign_if(g, applied, weights, next)?;
    Ok(moments)
}

/// The operands and attributes that every parameter's `adamw` node has in common.
struct AdamW {
    factors: Value,
    applied: Value,
    attrs: Attrs,
}

impl AdamW {
    fn new(
        g: &mut Graph,
        config: &OptimizerConfig,
        scalars: &UpdateScalars,
        t: Value,
    ) -> Result<Self> {
        let (Some([beta1, beta2]), Some(eps)) = (config.betas, config.eps) else {
            return Err(Error::invalid("AdamW needs betas and eps"));
        };
        let correction1 = bias_correction(g, beta1, t)?;
        let correction2 = bias_correction(g, beta2, t)?;
        let step_size = g.div(scalars.learning_rate, correction1)?;
        let sqrt_correction2 = g.sqrt(correction2)?;
        let mut factors = [scalars.clip_scale, scalars.decay_factor, step_size, sqrt_correction2];
        for factor in &mut factors {
            *factor = g.reshape(*factor, &[1])?;
        }
        let attrs = Attrs::new().with("beta1", beta1).with("beta2", beta2).with("eps", eps);
        Ok(Self { factors: g.concat(&factors, 0)?, applied: scalars.applied, attrs })
    }

    /// Updates one parameter, and gives its two next moments.
    fn update(
        &self,
        g: &mut Graph,
        config: &OptimizerConfig,
        parameter: &Parameter,
    ) -> Result<Vec<Value>> {
        let m = parameter.moment(g, config, "m")?;
        let v = parameter.moment(g, config, "v")?;
        let inputs = [parameter.weights, m, v, parameter.gradient, self.factors, self.applied];
        let next = g.apply_named("adamw", &inputs, &self.attrs)?;
        for (state, &next) in [parameter.weights, m, v].into_iter().zip(&next) {
            g.assign(state, next)?;
        }
        Ok(next[1..].to_vec())
    }
}

/// Adam's bias correction, `1 - beta^t`.
///
/// The direct form suffers from cancellation in the first steps. With `h = tanh(-t · ln(beta) / 2)`, the correction
/// equals `2h / (h + 1)`.
fn bias_correction(g: &mut Graph, beta: f32, t: Value) -> Result<Value> {
    let half_log = if beta == 0.0 { f32::INFINITY } else { (host::ln(beta.into()) * -0.5) as f32 };
    let h = expression!(g, tanh(mul(t, [half_log])));
    Ok(expression!(g, div(add(h, h), add(h, 1.0))))
}
