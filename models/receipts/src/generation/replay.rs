//! Recomputing a generation by teacher forcing.
//!
//! The recorded tokens are prefilled, which gives decoding's bits for many steps at once. Each step's logits must have
//! the recorded hash, and the sampler must draw the recorded token from them.

use std::ops::ControlFlow;

use isobit_core::Error;
use isobit_lm::{Completion, Model, ReplayedStep};

use super::{GenerationRecord, stop_name};
use crate::verdict::{Check, Halt};
use crate::{Cause, Verdict};

impl GenerationRecord {
    /// Checks that the request gives the prompt, and the prompt its ids. Gives any note from the chat template.
    pub(crate) fn check_prompt(
        &self,
        model: &Model,
        may_be_misread: bool,
    ) -> Check<Option<String>> {
        model.check_ids(&self.prompt_tokens).map_err(|error| Cause::Input.halt(error))?;
        if let Some(request) = &self.request {
            let prompt = request.to_request().and_then(|request| request.encode(model));
            let prompt = prompt.map_err(|error| Cause::Input.halt(error.about("its request")))?;
            if self.prompt.as_ref() != Some(&prompt.text) || self.prompt_tokens != prompt.tokens {
                return Err(Cause::Input.halt("the model makes another prompt of its request"));
            }
            return Ok(prompt.note);
        }
        let tokenizer = model.tokenizer();
        if let Some(text) = &self.prompt
            && !tokenizer.can_encode_to(text, &self.prompt_tokens)?
        {
            let mut detail = String::from("the prompt's text and its ids do not match");
            if may_be_misread && tokenizer.is_changed_by_config() {
                detail += ". If the receipt is from the first release, that misread the tokenizer: it passed over the \
                           settings in `tokenizer_config.json`";
            }
            return Err(Cause::Input.halt(detail));
        }
        Ok(None)
    }

    /// Recomputes every step from the prompt's ids, and gives the generation that they make.
    pub(crate) fn replay(&self, model: &Model) -> Check<Completion> {
        // Past the model's own limit no context would do, so that is the receipt's fault and gets a verdict.
        let needed = self.context();
        if needed > model.context() && needed <= model.config().max_positions {
            let message = format!("the receipt needs a context of {needed} tokens");
            return Err(Error::context_too_long(needed, model.context(), message).into());
        }
        let options = self.settings.to_options(model);
        let completion = options.and_then(|mut options| {
            // Where the schema cannot be followed here, no mask is reproduced, and the logits are still checked.
            Completion::new(model, &self.prompt_tokens, &options).or_else(|error| {
                options.json_schema.take().ok_or(error)?;
                Completion::new(model, &self.prompt_tokens, &options)
            })
        });
        let mut completion = completion.map_err(|error| Cause::Input.halt(error))?;
        self.replay_steps(&mut completion)?;
        let reproduced = completion.mask_hashes().len();
        if self.masks.is_some() && reproduced < completion.tokens().len() {
            return Err(Halt::Verdict(Verdict::MaskNotReproduced { step: reproduced + 1 }));
        }
        self.compare_ending(&completion)?;
        Ok(completion)
    }

    fn replay_steps(&self, completion: &mut Completion) -> Check {
        let check = |completion: &Completion, step: ReplayedStep| {
            let index = completion.tokens().len();
            let detail = if let Some(stop) = completion.stop() {
                format!("the generation had already ended, by {}", stop.name())
            } else if self.steps.get(index) != Some(&step.logits_hash.to_string()) {
                format!("its logits have hash {}", step.logits_hash)
            } else if self.tokens[index] != step.token {
                format!("it gives token {}, not {}", step.token, self.tokens[index])
            } else if !step.is_finite {
                "its logits are not finite".into()
            } else {
                return ControlFlow::Continue(());
            };
            ControlFlow::Break(Cause::Output.halt_at(index + 1, detail))
        };
        match completion.replay(
            &self.tokens,
            self.masks.as_deref(),
            self.settings.context,
            check,
        )? {
            ControlFlow::Break(halt) => Err(halt),
            ControlFlow::Continue(()) => Ok(()),
        }
    }

    /// Compares the rest of the output, once every step that could run has matched.
    fn compare_ending(&self, completion: &Completion) -> Check {
        let steps = completion.tokens().len();
        if self.tokens.len() != steps {
            let detail =
                format!("it lists {} tokens, of which {steps} could run", self.tokens.len());
            return Err(Cause::Output.halt_at(steps + 1, detail));
        }
        let stop = stop_name(completion.stop());
        if self.stop != stop {
            let detail = format!("it ends as {stop:?}, not {:?}", self.stop);
            // If the model would have gone on, the next step is the one that differs.
            return Err(match completion.stop() {
                Some(_) => Cause::Output.halt(detail),
                None => Cause::Output.halt_at(steps + 1, detail),
            });
        }
        if self.text != completion.text() {
            let detail = format!("the text of its tokens is {:?}", completion.text());
            return Err(Cause::Output.halt(detail));
        }
        if completion.hash().is_none_or(|hash| hash.to_string() != self.hash) {
            return Err(Cause::Output.halt("its `hash` is not that of its steps"));
        }
        Ok(())
    }
}
