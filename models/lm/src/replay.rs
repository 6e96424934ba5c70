//! Recomputing a generation by teacher forcing.
//!
//! Prefill gives the bits of decoding, so with every token known at once, many steps are recomputed in one.

use std::ops::ControlFlow;

use isobit_core::{Error, Hash, Result};

use crate::Completion;
use crate::sampler::Place;
use crate::sequences::Sequences;
use crate::step::Head;

/// The most tokens in a step of a replay. Each has a row of logits.
const REPLAY_CHUNK: usize = 192;

/// What one step of a generation gives when it is recomputed.
#[derive(Clone, Copy, Debug)]
pub struct ReplayedStep {
    /// The token that the sampler draws.
    pub token: u32,
    /// The hash of the logits.
    pub logits_hash: Hash,
    /// Whether the largest logit is finite.
    pub is_finite: bool,
}

impl Completion {
    /// Recomputes, from a bare prompt, the steps that are said to have given `claimed` in a context of `context` tokens.
    ///
    /// `check` sees each step before its token is appended, and must break if that is not the claimed token.
    #[doc(hidden)]
    pub fn replay<T>(
        &mut self,
        claimed: &[u32],
        context: usize,
        mut check: impl FnMut(&Self, ReplayedStep) -> ControlFlow<T>,
    ) -> Result<ControlFlow<T>> {
        let model = self.model().clone();
        let vocabulary = model.vocabulary();
        // The logits at this position give the first generated token.
        let first = self.prompt().len() - 1;
        // What follows an impossible id cannot run, but the step that is said to give it can.
        let possible = claimed.iter().take_while(|&&id| (id as usize) < vocabulary);
        let mut inputs: Vec<u32> = self.prompt().iter().chain(possible).copied().collect();
        inputs.truncate((first + claimed.len()).min(model.context()));

        // Equal chunks share one program.
        let chunk_count = inputs.len().div_ceil(REPLAY_CHUNK).max(1);
        let chunk_len = inputs.len().div_ceil(chunk_count).max(1);
        let mut sequences = Sequences::new(&model, 1);
        let options = self.options().clone();
        for tokens in inputs.chunks(chunk_len) {
            let start = sequences.cached(0).len();
            let place = |position: usize| Place {
                options: &options,
                prompt: &inputs[..=first],
                generated: &inputs[first + 1..position + 1],
            };
            let places: Vec<_> = (first.max(start)..start + tokens.len()).map(place).collect();
            if places.is_empty() {
                sequences.step(&[(0, tokens)], Head::None, None)?;
                continue;
            }
            for sampled in sequences.choose(&[(0, tokens)], &places)? {
                let logits_hash = sampled
                    .logits_hash
                    .ok_or_else(|| Error::invalid("a replay needs a generation that is hashed"))?;
                let is_finite = !sampled.logprob.is_nan();
                let step = ReplayedStep { token: sampled.id, logits_hash, is_finite };
                if let ControlFlow::Break(found) = check(self, step) {
                    return Ok(ControlFlow::Break(found));
                }
                self.push(sampled, context)?;
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
