//! One training example: tokens, a loss mask, and the numbers that a loss may read.

use std::collections::BTreeMap;

use isobit_core::{Hasher, Result, ensure};

/// Tokens to train on. Its mask, weights and values have an entry for each token after the first, as
/// [`Model::score`](isobit_lm::Model::score) does.
#[derive(Clone, Debug, PartialEq)]
pub struct Sequence {
    pub(crate) tokens: Vec<u32>,
    pub(crate) mask: Vec<bool>,
    pub(crate) weights: Vec<f32>,
    pub(crate) values: BTreeMap<String, Vec<f32>>,
    /// The ids that its dataset ends the assistant's turns with. A model that learns from it must stop at them.
    pub(crate) turn_ends: Vec<u32>,
}

impl Sequence {
    /// A sequence in which every token after the first is scored, with weight 1.
    pub fn new(tokens: impl Into<Vec<u32>>) -> Self {
        let tokens = tokens.into();
        let targets = tokens.len().saturating_sub(1);
        Self {
            tokens,
            mask: vec![true; targets],
            weights: vec![1.0; targets],
            values: BTreeMap::new(),
            turn_ends: Vec::new(),
        }
    }

    /// A prompt that is only read, then a completion that is scored.
    pub fn completion(prompt: &[u32], completion: &[u32]) -> Self {
        let sequence = Self::new([prompt, completion].concat());
        let mask: Vec<bool> =
            (1..sequence.tokens.len()).map(|position| position >= prompt.len()).collect();
        sequence.masked(mask)
    }

    /// Scores only the tokens whose entry is true.
    #[must_use]
    pub fn masked(self, mask: impl Into<Vec<bool>>) -> Self {
        Self { mask: mask.into(), ..self }
    }

    /// Multiplies every token's loss by one weight, such as the sequence's advantage.
    #[must_use]
    pub fn weight(self, weight: f32) -> Self {
        Self { weights: vec![weight; self.tokens.len().saturating_sub(1)], ..self }
    }

    /// Multiplies each token's loss by its own weight.
    #[must_use]
    pub fn weights(self, weights: impl Into<Vec<f32>>) -> Self {
        Self { weights: weights.into(), ..self }
    }

    /// Attaches numbers that a loss reads with [`Forward::values`](crate::Forward::values).
    #[must_use]
    pub fn values(mut self, name: &str, values: impl Into<Vec<f32>>) -> Self {
        self.values.insert(name.into(), values.into());
        self
    }

    /// The token ids.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Whether each token after the first is scored.
    pub fn mask(&self) -> &[bool] {
        &self.mask
    }

    /// An error unless this fits a step that predicts up to `max_targets` tokens, and whose loss reads exactly the
    /// attached values in `value_names`, which is sorted.
    pub(crate) fn check(&self, max_targets: usize, value_names: &[String]) -> Result<()> {
        let len = self.tokens.len();
        let max_len = max_targets + 1;
        ensure!((2..=max_len).contains(&len), "it has {len} tokens, not from 2 to {max_len}");
        self.expect_one_per_target("mask", self.mask.len())?;
        self.expect_one_per_target("weights", self.weights.len())?;
        for (name, values) in &self.values {
            self.expect_one_per_target(name, values.len())?;
        }
        let given: Vec<_> = self.values.keys().cloned().collect();
        ensure!(given == value_names, "the loss reads the values {value_names:?}, not {given:?}");
        Ok(())
    }

    fn expect_one_per_target(&self, name: &str, entries: usize) -> Result<()> {
        let targets = self.tokens.len() - 1;
        ensure!(
            entries == targets,
            "`{name}` has {entries} entries, but {targets} tokens follow the first"
        );
        Ok(())
    }

    pub(crate) fn write_to(&self, hasher: &mut Hasher) {
        hasher.list(self.tokens.iter().map(|&token| token.into()));
        hasher.list(self.mask.iter().map(|&is_scored| is_scored.into()));
        hasher.number(self.values.len() as u64);
        let attached = self.values.iter().map(|(name, values)| (name.as_str(), values));
        for (name, values) in attached.chain([("", &self.weights)]) {
            hasher.text(name).list(values.iter().map(|value| value.to_bits().into()));
        }
    }

    /// The weight of each target's loss, with 0 for a target that is not scored.
    pub(crate) fn masked_weights(&self) -> Vec<f32> {
        let pairs = self.weights.iter().zip(&self.mask);
        pairs.map(|(&weight, &is_scored)| if is_scored { weight } else { 0.0 }).collect()
    }
}
