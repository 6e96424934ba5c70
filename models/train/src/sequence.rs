//! One example.

use std::collections::BTreeMap;

use isobit_core::{Result, ensure};

/// Tokens to train on. Its mask, weights and values have an entry for each token after the first, as
/// [`Model::score`](isobit_lm::Model::score) does.
#[derive(Clone, Debug, PartialEq)]
pub struct Sequence {
    pub(crate) tokens: Vec<u32>,
    pub(crate) mask: Vec<bool>,
    pub(crate) weights: Vec<f32>,
    pub(crate) values: BTreeMap<String, Vec<f32>>,
    /// The tokens that its data ends turns with, at which a model that learns from it must stop.
    pub(crate) turn_ends: Vec<u32>,
}

impl Sequence {
    /// Every token after the first is scored, with weight 1.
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
            (1..sequence.tokens.len()).map(|token| token >= prompt.len()).collect();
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

    /// Its tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Which of those after the first are scored.
    pub fn mask(&self) -> &[bool] {
        &self.mask
    }

    /// An error unless it fits a step that predicts `most` tokens and reads the values called `names`.
    pub(crate) fn check(&self, most: usize, names: &[String]) -> Result<()> {
        let len = self.tokens.len();
        ensure!((2..=most + 1).contains(&len), "it has {len} tokens, not from 2 to {}", most + 1);
        let values = self.values.iter().map(|(name, values)| (name.as_str(), values.len()));
        for (name, given) in
            [("mask", self.mask.len()), ("weights", self.weights.len())].into_iter().chain(values)
        {
            ensure!(
                given == len - 1,
                "`{name}` has {given} entries, but {} tokens follow the first",
                len - 1
            );
        }
        let given: Vec<_> = self.values.keys().cloned().collect();
        ensure!(given == names, "the loss reads the values {names:?}, not {given:?}");
        Ok(())
    }
}
