//! SGD and AdamW, with a learning rate schedule and gradient clipping.

use isobit_core::{Error, Graph, Hasher, Result, Value};

use super::config::{OptimizerConfig, UpdateRule};
use super::{Clip, Update, update};
use crate::{Ops, expression};

/// Adds to a graph the nodes and the state that update its parameters at every step.
///
/// A parameter is an f32 [state](Graph::state). A step whose gradients' norm is not finite changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    config: OptimizerConfig,
}

impl Optimizer {
    /// Gradient descent, with no momentum and no decay.
    pub fn sgd(rate: f32) -> Self {
        let config = OptimizerConfig {
            rule: UpdateRule::Sgd,
            name: "optimizer".into(),
            rate,
            weight_decay: 0.0,
            momentum: None,
            betas: None,
            eps: None,
            warmup: 0,
            cosine: None,
            clip_norm: None,
            clip_auto: false,
        };
        Self { config }
    }

    /// AdamW with PyTorch's formula and defaults: betas 0.9 and 0.999, eps 1e-8, and weight decay 0.01.
    pub fn adamw(rate: f32) -> Self {
        let mut optimizer = Self::sgd(rate);
        optimizer.config.rule = UpdateRule::AdamW;
        optimizer.betas(0.9, 0.999).eps(1e-8).weight_decay(0.01)
    }

    /// The learning rate, before any schedule.
    #[must_use]
    pub fn rate(mut self, rate: f32) -> Self {
        self.config.rate = rate;
        self
    }

    /// Decoupled weight decay: each step scales the weights by `1 - rate × decay`.
    #[must_use]
    pub fn weight_decay(mut self, decay: f32) -> Self {
        self.config.weight_decay = decay;
        self
    }

    /// SGD's momentum.
    #[must_use]
    pub fn momentum(mut self, momentum: f32) -> Self {
        self.config.momentum = Some(momentum);
        self
    }

    /// The decay rates of AdamW's two moments: how much of each a step keeps.
    #[must_use]
    pub fn betas(mut self, first: f32, second: f32) -> Self {
        self.config.betas = Some([first, second]);
        self
    }

    /// What AdamW adds to its denominator.
    #[must_use]
    pub fn eps(mut self, eps: f32) -> Self {
        self.config.eps = Some(eps);
        self
    }

    /// Raises the learning rate linearly over the first `steps`.
    #[must_use]
    pub fn warmup(mut self, steps: u32) -> Self {
        self.config.warmup = steps;
        self
    }

    /// Cosine decay: after the warm-up, the learning rate falls along half a cosine. After step `end`, the rate stays
    /// at `left` times its peak.
    #[must_use]
    pub fn cosine(mut self, end: u32, left: f32) -> Self {
        self.config.cosine = Some((end, left));
        self
    }

    /// How gradients are clipped.
    #[must_use]
    pub fn clip(mut self, clip: Clip) -> Self {
        self.config.clip_auto = clip == Clip::Auto;
        self.config.clip_norm = match clip {
            Clip::Norm(norm) => Some(norm),
            Clip::None | Clip::Auto => None,
        };
        self
    }

    /// The prefix of the optimiser's state names, by default `optimizer`. Each optimiser in a graph needs its own.
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        self.config.name = name.into();
        self
    }

    /// The name of the update rule: `sgd` or `adamw`.
    pub fn rule(&self) -> &'static str {
        match self.config.rule {
            UpdateRule::Sgd => "sgd",
            UpdateRule::AdamW => "adamw",
        }
    }

    /// An error if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        self.config.check()
    }

    /// Adds the gradients of `loss` and the update. A step whose loss is not finite changes nothing.
    pub fn minimize(&self, g: &mut Graph, loss: Value, parameters: &[Value]) -> Result<Update> {
        g.transaction(|g| {
            let gradients = g.gradients(loss, parameters)?;
            let loss = g.reshape(loss, &[])?;
            let finite = expression!(g, less(abs(loss), [f32::INFINITY]));
            self.steer(g, parameters, &gradients, None, Some(finite))
        })
    }

    /// Adds the update for gradients that the graph already has.
    pub fn apply(
        &self,
        g: &mut Graph,
        parameters: &[Value],
        gradients: &[Value],
    ) -> Result<Update> {
        self.steer(g, parameters, gradients, None, None)
    }

    /// [`Self::apply`], under the graph's control: an f32 `factor` multiplies the rate, and nothing changes in a step
    /// where the bool `condition` is false.
    pub fn steer(
        &self,
        g: &mut Graph,
        parameters: &[Value],
        gradients: &[Value],
        factor: Option<Value>,
        condition: Option<Value>,
    ) -> Result<Update> {
        self.check()?;
        g.transaction(|g| update::build(g, &self.config, parameters, gradients, factor, condition))
            .map_err(|error| error.about(&self.config.name))
    }

    /// Writes the hyperparameters in the layout that receipts hash.
    #[doc(hidden)]
    pub fn write_to(&self, hasher: &mut Hasher) {
        let config = &self.config;
        let (cosine_end, final_fraction) = config.cosine.unzip();
        hasher
            .text(self.rule())
            .text(&config.name)
            .number(config.warmup.into())
            .number(cosine_end.unwrap_or(0).into())
            .number(config.clip_auto.into());
        let floats = [
            Some(config.rate),
            Some(config.weight_decay),
            config.momentum,
            config.betas.map(|[beta1, _]| beta1),
            config.betas.map(|[_, beta2]| beta2),
            config.eps,
            final_fraction,
            config.clip_norm,
        ];
        // Each is a list of one number, or of none if it is absent.
        for float in floats {
            hasher.list(float.iter().map(|float| float.to_bits().into()));
        }
    }

    /// The hyperparameters, as a checkpoint stores them.
    #[doc(hidden)]
    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(&self.config).map_err(|error| Error::invalid(error.to_string()))
    }

    /// Reads what [`Self::to_json`] wrote.
    #[doc(hidden)]
    pub fn from_json(text: &str) -> Result<Self> {
        let config =
            serde_json::from_str(text).map_err(|error| Error::invalid(error.to_string()))?;
        Ok(Self { config })
    }
}
