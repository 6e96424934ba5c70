//! An optimiser's numbers. Their names are part of the checkpoint format.

use isobit_core::{Result, ensure};
use serde::{Deserialize, Serialize};

/// How gradients are scaled down when their norm, taken over all parameters, is large.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Clip {
    /// They are not.
    #[default]
    None,
    /// To at most this norm.
    Norm(f32),
    /// To at most the moving average of earlier steps' norms. The first step is not clipped.
    Auto,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Rule {
    Sgd,
    AdamW,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) rule: Rule,
    pub(crate) name: String,
    pub(crate) rate: f32,
    pub(crate) weight_decay: f32,
    pub(crate) momentum: Option<f32>,
    pub(crate) betas: Option<[f32; 2]>,
    pub(crate) eps: Option<f32>,
    pub(crate) warmup: u32,
    /// The last step of the decay, and the share of the rate that is left after it.
    pub(crate) cosine: Option<(u32, f32)>,
    pub(crate) clip_norm: Option<f32>,
    pub(crate) clip_auto: bool,
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        for (name, size) in [("learning rate", self.rate), ("weight decay", self.weight_decay)] {
            ensure!(
                size >= 0.0 && size.is_finite(),
                "the {name} must be finite and 0 or more, not {size}"
            );
        }
        for (name, size) in [("eps", self.eps), ("the clipping norm", self.clip_norm)] {
            let size = size.unwrap_or(1.0);
            ensure!(
                size > 0.0 && size.is_finite(),
                "{name} must be finite and above 0, not {size}"
            );
        }
        for share in self.betas.into_iter().flatten().chain(self.momentum) {
            ensure!(
                (0.0..1.0).contains(&share),
                "betas and momentum must be from 0 to below 1, not {share}"
            );
        }
        match self.rule {
            Rule::Sgd => {
                ensure!(self.betas.is_none() && self.eps.is_none(), "SGD has no betas or eps")
            }
            Rule::AdamW => ensure!(self.momentum.is_none(), "AdamW has betas, not momentum"),
        }
        if let Some((end, left)) = self.cosine {
            let warmup = self.warmup;
            ensure!(
                end > warmup,
                "the cosine must end after the {warmup} steps of warm-up, not at {end}"
            );
            ensure!(
                (0.0..=1.0).contains(&left),
                "the cosine must leave from 0 to 1 of the rate, not {left}"
            );
        }
        Ok(())
    }
}
