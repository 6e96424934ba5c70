//! Recomputing a generation by teacher forcing.
//!
//! Prefill gives the bits of decoding, so with every token known at once, many steps are recomputed in one.

use std::ops::ControlFlow;

use isobit_core::{Hash, Result};

use crate::Completion;
use crate::completion::Sampled;
use crate::sequences::Sequences;
use crate::step::{self, Head};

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
    /// `check` sees each step before its token is appended, and must break if that is not the claimed token. The
    /// log-probabilities are left at 0.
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
        let mut logits = Vec::new();
        for tokens in inputs.chunks(chunk_len) {
            let start = sequences.cached(0).len();
            let positions = first.max(start)..start + tokens.len();
            let keys: Vec<_> = positions.map(|position| self.random_key(position + 1)).collect();
            if keys.is_empty() {
                sequences.step(&[(0, tokens)], Head::None, None)?;
                continue;
            }
            let head = Head::Replay { rows: keys.len(), sampling: self.options().sampling };
            let instance = sequences.step(&[(0, tokens)], head, Some(step::key_input(&keys)?))?;
            logits.resize(keys.len() * vocabulary, 0.0);
            instance.get_values("logits", &mut logits)?;
            let drawn = instance.get("token")?;
            let largest = instance.get("largest")?;
            for (row, logits_hash) in step::row_hashes(&logits, vocabulary)?.into_iter().enumerate()
            {
                let token = drawn.values::<i32>()?[row] as u32;
                let is_finite = largest.values::<f32>()?[row].is_finite();
                if let ControlFlow::Break(found) =
                    check(self, ReplayedStep { token, logits_hash, is_finite })
                {
                    return Ok(ControlFlow::Break(found));
                }
                self.push(
                    Sampled { id: token, logprob: 0.0, logits_hash: Some(logits_hash) },
                    context,
                )?;
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
