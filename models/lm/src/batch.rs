//! Several prompts decoded together, so that a step reads the weights once for all of them.

use std::collections::{BTreeMap, VecDeque};

use isobit_core::{Result, Tensor, ensure};
use isobit_runtime::{Instance, State};

use crate::attention::in_slots;
use crate::completion::Draw;
use crate::step::{self, Head};
use crate::{Completion, Conversation, GenerateOptions, Model, Stop, Token};

/// Each sequence adds nodes to the step's graph.
const MAX_WIDTH: usize = 256;

/// An iterator over the tokens of several prompts, each with its prompt's number. Each prompt gets the bits that it
/// gets alone.
///
/// When one ends, the next that was added takes its place. An error ends only the prompts that it is reported for.
pub struct Batch {
    model: Model,
    state: State,
    width: usize,
    /// By number.
    completions: BTreeMap<usize, Completion>,
    added: usize,
    /// The first number that has not been given a slot.
    started: usize,
    /// Each cache, and the number of the prompt that has it.
    slots: Vec<(Conversation, Option<usize>)>,
    /// The last step, with its head and the slots that it was bound to.
    step: Option<(Head, Vec<usize>, Instance)>,
    ready: VecDeque<(usize, Result<Token>)>,
}

impl Model {
    /// An empty batch that decodes up to `width` prompts at a time.
    pub fn batch(&self, width: usize) -> Result<Batch> {
        ensure!(
            (1..=MAX_WIDTH).contains(&width),
            "a batch must decode from 1 to {MAX_WIDTH} prompts at a time, not {width}"
        );
        Ok(Batch {
            model: self.clone(),
            state: self.new_state()?,
            width,
            completions: BTreeMap::new(),
            added: 0,
            started: 0,
            slots: Vec::new(),
            step: None,
            ready: VecDeque::new(),
        })
    }
}

impl Batch {
    /// Adds a prompt, at any time, and gives its number.
    pub fn add(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<usize> {
        self.completions.insert(self.added, Completion::new(&self.model, prompt, options)?);
        self.added += 1;
        Ok(self.added - 1)
    }

    /// A prompt, with what has been computed for it. That may be ahead of the iterator.
    pub fn completion(&self, number: usize) -> Option<&Completion> {
        self.completions.get(&number)
    }

    /// Takes a prompt out, whether or not it has ended. Until then the batch keeps it.
    pub fn remove(&mut self, number: usize) -> Option<Completion> {
        self.completions.remove(&number)
    }

    /// Runs to the end or to the first error, and gives the prompts that it holds, in order.
    pub fn finish(mut self) -> Result<Vec<Completion>> {
        self.try_for_each(|(number, token)| {
            token.map(drop).map_err(|error| error.about(format_args!("prompt {number}")))
        })?;
        Ok(self.completions.into_values().collect())
    }

    fn report(&mut self, number: usize, token: Result<Token>) {
        if let Some(completion) = self.completions.get_mut(&number).filter(|_| token.is_err()) {
            completion.stop = Some(Stop::Failed);
        }
        self.ready.push_back((number, token));
    }

    /// Gives waiting prompts the slots that are free, and gives the slots in use.
    fn fill_slots(&mut self) -> Vec<usize> {
        for (_, owner) in &mut self.slots {
            owner.take_if(|number| {
                self.completions.get_mut(number).is_none_or(Completion::has_ended)
            });
        }
        for (&number, completion) in self.completions.range_mut(self.started..) {
            if !completion.has_ended() {
                let slot = self.slots.iter().take_while(|(_, owner)| owner.is_some()).count();
                if slot == self.width {
                    break;
                } else if slot == self.slots.len() {
                    self.slots.push((Conversation::in_slot(&self.model, &self.state, slot), None));
                }
                self.slots[slot].0.keep_start_of(completion.prompt());
                self.slots[slot].1 = Some(number);
            }
            self.started = number + 1;
        }
        (0..self.slots.len()).filter(|&slot| self.slots[slot].1.is_some()).collect()
    }

    /// Computes at least one token or ends a prompt. Gives false if all have ended.
    fn advance(&mut self) -> bool {
        let slots = self.fill_slots();
        let numbers: Vec<usize> = slots.iter().filter_map(|&slot| self.slots[slot].1).collect();
        // A prompt is read alone, since it has rows enough of its own. Shards take one sequence at a time.
        for (&slot, &number) in slots.iter().zip(&numbers) {
            let (conversation, Some(completion)) =
                (&mut self.slots[slot].0, self.completions.get_mut(&number))
            else {
                continue;
            };
            conversation.follow_weights();
            if completion.sequence.len() > conversation.cached().len() + 1
                || self.model.sharded().is_some()
            {
                let token = conversation.advance(completion).transpose();
                conversation.release_memory();
                token.into_iter().for_each(|token| self.report(number, token));
                return true;
            }
        }
        if slots.is_empty() {
            return false;
        }
        let draws = self.decode(&slots, &numbers);
        for (i, number) in numbers.into_iter().enumerate() {
            let draw = draws.as_ref().map(|draws| draws[i]).map_err(Clone::clone);
            let Some(completion) = self.completions.get_mut(&number) else { continue };
            let token = draw.and_then(|draw| completion.accept(draw, self.model.context()));
            self.report(number, token);
        }
        true
    }

    /// One token for each of these prompts, whose caches hold all but their last token.
    fn decode(&mut self, slots: &[usize], numbers: &[usize]) -> Result<Vec<Draw>> {
        let completions: Vec<&Completion> =
            numbers.iter().map(|&number| &self.completions[&number]).collect();
        let head =
            Head::Next(completions.iter().map(|completion| completion.options.sampling).collect());
        let kept = self
            .step
            .take()
            .filter(|(own_head, own_slots, _)| (own_head, &own_slots[..]) == (&head, slots));
        let bind = || {
            self.model.program(1, &head)?.bind_renamed(&self.state, |name| in_slots(name, slots))
        };
        let instance = kept.map_or_else(bind, |(.., instance)| Ok(instance))?;
        let (.., instance) = self.step.insert((head, slots.to_vec(), instance));

        let last = |completion: &&Completion| completion.sequence.len() - 1;
        let sequences: Vec<_> =
            completions.iter().map(|c| (&c.sequence[last(c)..], last(c))).collect();
        step::inputs(&sequences)?
            .iter()
            .try_for_each(|(name, tensor)| instance.set(name, tensor))?;
        let keys: Vec<_> = completions.iter().map(|c| c.key(c.sequence.len())).collect();
        instance.set("key", &Tensor::new([keys.len(), 4], keys.as_flattened())?)?;
        instance.step()?;
        slots
            .iter()
            .zip(&sequences)
            .try_for_each(|(&slot, (token, _))| self.slots[slot].0.record(token))?;
        Draw::all(instance, completions.iter().any(|completion| completion.options.hash))
    }
}

impl Iterator for Batch {
    type Item = (usize, Result<Token>);

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() && self.advance() {}
        self.ready.pop_front()
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Batch({} prompts, {} at a time)", self.completions.len(), self.width)
    }
}
