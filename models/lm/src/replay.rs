//! Recomputing a generation by teacher forcing.
//!
//! Prefill gives the bits of decoding, so with every token known at once, many steps are recomputed in one.

use std::ops::ControlFlow;

use isobit_core::{Hash, Result};

use crate::sampler::Sampler;
use crate::{Completion, step};

/// What one step of a generation gives when it is recomputed.
#[derive(Clone, Copy, Debug)]
pub struct ReplayedStep {
    /// The token that the sampler draws, or the claimed one if that cannot be checked.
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
    ///
    /// Under a schema, `masks` are the hashes that each step's mask is said to have had. From the first that is not
    /// reproduced, tokens are taken as they are claimed, and [`Self::mask_hashes`] gets no more.
    #[doc(hidden)]
    pub fn replay<T>(
        &mut self,
        claimed: &[u32],
        masks: Option<&[String]>,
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

        let mut sampler = Sampler::new(&model);
        model.conversation().read(&inputs, first, usize::MAX, |position, logits| {
            let index = position - first;
            let own_mask = self.next_place().mask.map(|mask| mask.hash().to_string());
            let is_reproduced = masks.is_none_or(|masks| masks.get(index) == own_mask.as_ref());
            let token = if is_reproduced || claimed[index] as usize >= vocabulary {
                sampler.choose(&[(self.next_place(), logits)])?[0]
            } else {
                self.drop_grammar();
                claimed[index]
            };
            let logits_hash = step::row_hash(logits.values)?;
            let flow =
                check(self, ReplayedStep { token, logits_hash, is_finite: logits.is_finite() });
            if flow.is_continue() {
                self.push(token, logits, context)?;
            }
            Ok(flow)
        })
    }
}
