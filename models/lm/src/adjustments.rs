//! The settings that change which tokens can be drawn, besides temperature, top-k and top-p.

use std::collections::{BTreeMap, BTreeSet};

use isobit_core::{Result, ensure};
use serde::{Deserialize, Serialize};

/// OpenAI's limits.
const MAX_BIAS: f32 = 100.0;
const MAX_PENALTY: f32 = 2.0;

/// Biases, penalties and min-p. Receipts hold them in this form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[doc(hidden)]
pub struct Adjustments {
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub min_p: f32,
    /// In order of id.
    pub logit_bias: Vec<(u32, f32)>,
}

impl Default for Adjustments {
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            min_p: 0.0,
            logit_bias: Vec::new(),
        }
    }
}

impl Adjustments {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { repetition_penalty, min_p, .. } = *self;
        ensure!(
            repetition_penalty > 0.0 && repetition_penalty.is_finite(),
            "the repetition penalty must be finite and above 0, not {repetition_penalty}"
        );
        for (name, penalty) in
            [("frequency", self.frequency_penalty), ("presence", self.presence_penalty)]
        {
            ensure!(
                penalty.abs() <= MAX_PENALTY,
                "the {name} penalty must be from -{MAX_PENALTY} to {MAX_PENALTY}, not {penalty}"
            );
        }
        ensure!((0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1, not {min_p}");
        let mut previous = None;
        for &(id, bias) in &self.logit_bias {
            ensure!(
                bias.abs() <= MAX_BIAS,
                "the bias of token {id} must be from -{MAX_BIAS} to {MAX_BIAS}, not {bias}"
            );
            ensure!(previous != Some(id), "token {id} has two biases");
            ensure!(previous.replace(id) < Some(id), "the biases are not in order of id");
        }
        Ok(())
    }

    pub fn changes_logits(&self) -> bool {
        self.repetition_penalty != 1.0 || self.counts_tokens() || !self.logit_bias.is_empty()
    }

    fn counts_tokens(&self) -> bool {
        self.frequency_penalty != 0.0 || self.presence_penalty != 0.0
    }

    /// Changes the logits that follow a prompt and the tokens generated from it, as the contract says.
    pub(crate) fn apply(&self, logits: &mut [f32], prompt: &[u32], generated: &[u32]) {
        for &(id, bias) in &self.logit_bias {
            logits[id as usize] += bias;
        }
        if self.repetition_penalty != 1.0 {
            for &id in BTreeSet::from_iter(prompt.iter().chain(generated)) {
                let logit = &mut logits[id as usize];
                if *logit < 0.0 {
                    *logit *= self.repetition_penalty;
                } else {
                    *logit /= self.repetition_penalty;
                }
            }
        }
        if self.counts_tokens() {
            let mut counts = BTreeMap::<u32, u32>::new();
            for &id in generated {
                *counts.entry(id).or_default() += 1;
            }
            for (id, count) in counts {
                let logit = &mut logits[id as usize];
                *logit = *logit - self.frequency_penalty * count as f32 - self.presence_penalty;
            }
        }
    }
}
