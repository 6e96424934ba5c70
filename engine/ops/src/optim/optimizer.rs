//! The optimisers.

use crate::{Ops, expression};
use isobit_core::{Error, Graph, Result, Value};

use super::settings::{Rule, Settings};
use super::{Clip, Update, update};

/// Adds to a graph the nodes and the state that update its parameters at every step.
///
/// A parameter is an f32 [state](Graph::state). A step whose gradients' norm is not finite changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    pub(crate) settings: Settings,
}

impl Optimizer {
    /// Gradient descent, with no momentum and no decay.
    pub fn sgd(rate: f32) -> Self {
        let settings = Settings {
            rule: Rule::Sgd,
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
        Self { settings }
    }

    /// AdamW with PyTorch's formula and defaults: betas 0.9 and 0.999, eps 1e-8, and weight decay 0.01.
    pub fn adamw(rate: f32) -> Self {
        Self::sgd(rate)
            .with(|s| s.rule = Rule::AdamW)
            .betas(0.9, 0.999)
            .eps(1e-8)
            .weight_decay(0.01)
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// The learning rate, before any schedule.
    #[must_use]
    pub fn rate(self, rate: f32) -> Self {
        self.with(|s| s.rate = rate)
    }

    /// Decoupled decay: each step scales the weights by `1 - rate × decay`.
    #[must_use]
    pub fn weight_decay(self, decay: f32) -> Self {
        self.with(|s| s.weight_decay = decay)
    }

    /// SGD's momentum.
    #[must_use]
    pub fn momentum(self, momentum: f32) -> Self {
        self.with(|s| s.momentum = Some(momentum))
    }

    /// How much of each of AdamW's moments a step keeps.
    #[must_use]
    pub fn betas(self, first: f32, second: f32) -> Self {
        self.with(|s| s.betas = Some([first, second]))
    }

    /// What AdamW adds to its denominator.
    #[must_use]
    pub fn eps(self, eps: f32) -> Self {
        self.with(|s| s.eps = Some(eps))
    }

    /// Raises the rate linearly over the first `steps`.
    #[must_use]
    pub fn warmup(self, steps: u32) -> Self {
        self.with(|s| s.warmup = steps)
    }

    /// After the warm-up, lowers the rate along half a cosine. After step `end`, it stays at `left` times the rate.
    #[must_use]
    pub fn cosine(self, end: u32, left: f32) -> Self {
        self.with(|s| s.cosine = Some((end, left)))
    }

    /// How gradients are clipped.
    #[must_use]
    pub fn clip(self, clip: Clip) -> Self {
        let norm = if let Clip::Norm(norm) = clip { Some(norm) } else { None };
        self.with(|s| (s.clip_norm, s.clip_auto) = (norm, clip == Clip::Auto))
    }

    /// The prefix of its state's names, by default `optimizer`. Each optimiser in a graph needs its own.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        self.with(|s| s.name = name.into())
    }

    /// `sgd` or `adamw`.
    pub fn rule(&self) -> &'static str {
        if self.settings.rule == Rule::Sgd { "sgd" } else { "adamw" }
    }

    /// An error if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        self.settings.check()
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
        g.transaction(|g| {
            update::build(g, &self.settings, parameters, gradients, factor, condition)
        })
        .map_err(|error| error.about(&self.settings.name))
    }

    /// Writes its settings in the layout that receipts hash.
    #[doc(hidden)]
    pub fn write_to(&self, hasher: &mut isobit_core::Hasher) {
        let s = &self.settings;
        let (end, left) = s.cosine.unzip();
        hasher
            .text(self.rule())
            .text(&s.name)
            .number(s.warmup.into())
            .number(end.unwrap_or(0).into())
            .number(s.clip_auto.into());
        let [beta1, beta2] = [0, 1].map(|i| s.betas.map(|betas| betas[i]));
        for number in
            [Some(s.rate), Some(s.weight_decay), s.momentum, beta1, beta2, s.eps, left, s.clip_norm]
        {
            hasher.list(number.iter().map(|number| number.to_bits().into()));
        }
    }

    #[doc(hidden)]
    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(&self.settings).map_err(|error| Error::invalid(error.to_string()))
    }

    #[doc(hidden)]
    pub fn from_json(text: &str) -> Result<Self> {
        let settings =
            serde_json::from_str(text).map_err(|error| Error::invalid(error.to_string()))?;
        Ok(Self { settings })
    }
}
