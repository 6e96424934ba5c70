//! An optimiser's hyperparameters. The serialised field names are part of the checkpoint format.

use isobit_core::{Result, ensure};
use serde::{Deserialize, Serialize};

/// How gradients are scaled down when their norm, taken over all parameters, is large.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Clip {
    /// Gradients are not clipped.
    #[default]
    None,
    /// Gradients are clipped to at most this norm.
    Norm(f32),
    /// Gradients are clipped to at most the moving average of earlier steps' norms. The first step is not clipped.
    Auto,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum UpdateRule {
    Sgd,
    AdamW,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OptimizerConfig {
    pub(crate) rule: UpdateRule,
    /// The prefix of the names of the optimiser's state.
    pub(crate) name: String,
    /// The learning rate, before the schedule.
    pub(crate) rate: f32,
    pub(crate) weight_decay: f32,
    pub(crate) momentum: Option<f32>,
    pub(crate) betas: Option<[f32; 2]>,
    pub(crate) eps: Option<f32>,
    pub(crate) warmup: u32,
    /// The last step of the decay, and the fraction of the learning rate that is left after it.
    pub(crate) cosine: Option<(u32, f32)>,
    pub(crate) clip_norm: Option<f32>,
    pub(crate) clip_auto: bool,
}

impl OptimizerConfig {
    pub(crate) fn check(&self) -> Result<()> {
        for (name, value) in [("learning rate", self.rate), ("weight decay", self.weight_decay)] {
            let is_valid = value >= 0.0 && value.is_finite();
            ensure!(is_valid, "the {name} must be finite and 0 or more, not {value}");
        }
        for (name, value) in [("eps", self.eps), ("the clipping norm", self.clip_norm)] {
            if let Some(value) = value {
                let is_valid = value > 0.0 && value.is_finite();
                ensure!(is_valid, "{name} must be finite and above 0, not {value}");
            }
        }
        for decay in self.betas.into_iter().flatten().chain(self.momentum) {
            let is_valid = (0.0..1.0).contains(&decay);
            ensure!(is_valid, "betas and momentum must be from 0 to below 1, not {decay}");
        }
        match self.rule {
            UpdateRule::Sgd => {
                ensure!(self.betas.is_none() && self.eps.is_none(), "SGD has no betas or eps")
            }
            UpdateRule::AdamW => ensure!(self.momentum.is_none(), "AdamW has betas, not momentum"),
        }
        if let Some((end, final_fraction)) = self.cosine {
            let warmup = self.warmup;
            ensure!(
                end > warmup,
                "the cosine must end after the {warmup} steps of warm-up, not at {end}"
            );
            ensure!(
                (0.0..=1.0).contains(&final_fraction),
                "the cosine must leave from 0 to 1 of the rate, not {final_fraction}"
            );
        }
        Ok(())
    }
}
