//! Continuous batching: several prompts decoded together, each taking a slot of the KV cache as one comes free.

use std::collections::{BTreeMap, VecDeque};

use isobit_core::{Result, ensure};

use crate::sequences::Sequences;
use crate::{Completion, GenerateOptions, Model, Stop, Token};

/// Each sequence adds nodes to the step's graph.
const MAX_WIDTH: usize = 256;

/// An iterator over the tokens of several prompts, each with its prompt's number. Each prompt gets the bits that it
/// gets alone.
///
/// When a prompt ends, the next one that was added takes its slot. An error ends only the prompts that it is reported
/// for.
pub struct Batch {
    sequences: Sequences,
    /// For each slot of the cache, the number of the prompt that is running in it.
    slots: Vec<Option<usize>>,
    /// The prompts that have been added and not removed, by number.
    completions: BTreeMap<usize, Completion>,
    next_number: usize,
    /// Prompts from this number on are waiting for a slot.
    first_waiting: usize,
    /// Tokens that have been computed, and that the iterator has not given yet.
    ready: VecDeque<(usize, Result<Token>)>,
}

/// A prompt that has a slot.
#[derive(Clone, Copy)]
struct Running {
    slot: usize,
    number: usize,
}

impl Model {
    /// An empty batch that decodes up to `width` prompts at a time.
    pub fn batch(&self, width: usize) -> Result<Batch> {
        ensure!(
            (1..=MAX_WIDTH).contains(&width),
            "a batch must decode from 1 to {MAX_WIDTH} prompts at a time, not {width}"
        );
        Ok(Batch {
            sequences: Sequences::new(self, width),
            slots: vec![None; width],
            completions: BTreeMap::new(),
            next_number: 0,
            first_waiting: 0,
            ready: VecDeque::new(),
        })
    }
}

impl Batch {
    /// Adds a prompt, at any time, and gives its number.
    pub fn add(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<usize> {
        let completion = Completion::new(self.sequences.model(), prompt, options)?;
        let number = self.next_number;
        self.next_number += 1;
        self.completions.insert(number, completion);
        Ok(number)
    }

    /// A prompt, with what has been computed for it. Its tokens may be ahead of the iterator.
    pub fn completion(&self, number: usize) -> Option<&Completion> {
        self.completions.get(&number)
    }

    /// Takes a prompt out, whether or not it has ended. Until then the batch keeps it.
    pub fn remove(&mut self, number: usize) -> Option<Completion> {
        self.completions.remove(&number)
    }

    /// Runs to the end or to the first error, and gives the prompts that it holds, in order.
    pub fn finish(mut self) -> Result<Vec<Completion>> {
        for (number, token) in &mut self {
            token.map_err(|error| error.about(format_args!("prompt {number}")))?;
        }
        Ok(self.completions.into_values().collect())
    }

    /// Computes at least one token or ends a prompt. Gives false if all have ended.
    fn advance(&mut self) -> bool {
        let running = self.assign_slots();
        if running.is_empty() {
            return false;
        }
        self.sequences.invalidate_if_stale();
        // A prefill runs alone, since it has enough rows of its own to keep the device busy.
        let can_batch = self.sequences.model().decoder().can_batch();
        match running.iter().find(|&&prompt| !can_batch || self.needs_prefill(prompt)) {
            Some(&prompt) => self.advance_alone(prompt),
            None => self.decode_together(&running),
        }
        true
    }

    /// Frees the slots of prompts that have ended, gives them to waiting prompts, and lists the running ones.
    fn assign_slots(&mut self) -> Vec<Running> {
        for slot in &mut self.slots {
            slot.take_if(|number| {
                self.completions.get_mut(number).is_none_or(Completion::has_ended)
            });
        }
        for (&number, completion) in self.completions.range_mut(self.first_waiting..) {
            if !completion.has_ended() {
                let Some(free) = self.slots.iter().position(Option::is_none) else { break };
                self.sequences.keep_prefix(free, completion.prompt());
                self.slots[free] = Some(number);
            }
            self.first_waiting = number + 1;
        }
        let slots = self.slots.iter().enumerate();
        slots.filter_map(|(slot, &number)| Some(Running { slot, number: number? })).collect()
    }

    fn needs_prefill(&self, prompt: Running) -> bool {
        let len = self.completions[&prompt.number].sequence().len();
        len > self.sequences.cached(prompt.slot).len() + 1
    }

    fn advance_alone(&mut self, prompt: Running) {
        if let Some(completion) = self.completions.get_mut(&prompt.number)
            && let Some(token) = self.sequences.advance(prompt.slot, completion).transpose()
        {
            self.report(prompt.number, token);
        }
        // The next prompt has another slot or another length, so it could not use that memory.
        self.sequences.release_prefill_memory();
    }

    /// One token for each of these prompts, whose slots hold all but their last token.
    fn decode_together(&mut self, running: &[Running]) {
        let completions: Vec<(usize, &Completion)> =
            running.iter().map(|prompt| (prompt.slot, &self.completions[&prompt.number])).collect();
        let sampled = self.sequences.sample(&completions);
        let context = self.sequences.model().context();
        for (row, prompt) in running.iter().enumerate() {
            let Some(completion) = self.completions.get_mut(&prompt.number) else { continue };
            let token = match &sampled {
                Ok(sampled) => completion.push(sampled[row].clone(), context),
                Err(error) => Err(error.clone()),
            };
            self.report(prompt.number, token);
        }
    }

    fn report(&mut self, number: usize, token: Result<Token>) {
        if token.is_err()
            && let Some(completion) = self.completions.get_mut(&number)
        {
            completion.stop = Some(Stop::Failed);
        }
        self.ready.push_back((number, token));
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
        write!(f, "Batch({} prompts, {} at a time)", self.completions.len(), self.slots.len())
    }
}
