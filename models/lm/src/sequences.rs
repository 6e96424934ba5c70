//! The sequences in a KV cache: which tokens each slot holds, and the steps that extend them.

use isobit_core::{Result, Tensor};
use isobit_runtime::Instance;

use crate::completion::Sampled;
use crate::decoder::{DecodeStep, KvCache, NewTokens};
use crate::sampler::{GreedyRows, Place, Sampler};
use crate::step::Head;
use crate::{Completion, Model, Token};

pub(crate) struct Sequences {
    model: Model,
    /// Made at the first step.
    cache: Option<Box<dyn KvCache>>,
    sampler: Sampler,
    /// For each slot, the tokens whose keys and values are in the cache.
    cached: Vec<Vec<u32>>,
    /// The revision of the weights that filled the cache.
    revision: u64,
}

impl Sequences {
    pub(crate) fn new(model: &Model, slots: usize) -> Self {
        Self {
            model: model.clone(),
            cache: None,
            sampler: Sampler::new(model),
            cached: vec![Vec::new(); slots],
            revision: model.revision(),
        }
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    pub(crate) fn cached(&self, slot: usize) -> &[u32] {
        &self.cached[slot]
    }

    pub(crate) fn truncate(&mut self, slot: usize, tokens: usize) {
        self.cached[slot].truncate(tokens);
    }

    /// Keeps the prefix that a slot shares with a prompt.
    pub(crate) fn keep_prefix(&mut self, slot: usize, prompt: &[u32]) {
        // The last token runs again even if it is cached, since its logits were not kept.
        let reusable = &prompt[..prompt.len() - 1];
        let shared = self.cached[slot].iter().zip(reusable).take_while(|(a, b)| a == b).count();
        self.truncate(slot, shared);
    }

    /// Empties every slot if the weights have changed since the cache was filled.
    pub(crate) fn invalidate_if_stale(&mut self) {
        let revision = self.model.revision();
        if self.revision != revision {
            self.revision = revision;
            self.cached.iter_mut().for_each(Vec::clear);
        }
    }

    pub(crate) fn release_prefill_memory(&mut self) {
        if let Some(cache) = &mut self.cache {
            cache.release_prefill_memory();
        }
    }

    /// Computes the next token of a completion, after prefilling whatever its slot lacks. `None` if it has ended.
    pub(crate) fn advance(
        &mut self,
        slot: usize,
        completion: &mut Completion,
    ) -> Result<Option<Token>> {
        self.invalidate_if_stale();
        let chunk = self.model.config().prefill_chunk();
        while !completion.has_ended() {
            let pending = &completion.sequence()[self.cached[slot].len()..];
            if pending.len() > chunk {
                self.step(&[(slot, &pending[..chunk])], Head::None, None)?;
                continue;
            }
            let sampled = self.sample(&[(slot, completion)])?.remove(0);
            return completion.push(sampled, self.model.context()).map(Some);
        }
        Ok(None)
    }

    /// Samples a token for each completion in one step. Their slots must all lack the same number of tokens.
    pub(crate) fn sample(&mut self, completions: &[(usize, &Completion)]) -> Result<Vec<Sampled>> {
        let mut pending = Vec::new();
        let mut places = Vec::new();
        for &(slot, completion) in completions {
            pending.push((slot, &completion.sequence()[self.cached[slot].len()..]));
            places.push(completion.next_place());
        }
        self.choose(&pending, &places)
    }

    /// Runs tokens after the cached ones of each slot, and chooses a token for each place. The places are those after the
    /// last few tokens of each slot, in order.
    pub(crate) fn choose(
        &mut self,
        pending: &[(usize, &[u32])],
        places: &[Place<'_>],
    ) -> Result<Vec<Sampled>> {
        let head = Head::Greedy { sequences: pending.len(), rows: places.len() / pending.len() };
        let greedy = GreedyRows::read(self.step(pending, head, None)?, places)?;
        self.sampler.choose(&greedy, places)
    }

    /// Runs tokens after the cached ones of each slot, and gives the instance that holds the outputs of `head`.
    pub(crate) fn step(
        &mut self,
        pending: &[(usize, &[u32])],
        head: Head,
        head_input: Option<(&'static str, Tensor)>,
    ) -> Result<&Instance> {
        let cache = match &mut self.cache {
            Some(cache) => cache,
            none => none.insert(self.model.decoder().new_cache(&self.model)?),
        };
        let sequences: Vec<NewTokens<'_>> = pending
            .iter()
            .map(|&(slot, tokens)| NewTokens { slot, start: self.cached[slot].len(), tokens })
            .collect();
        let step = DecodeStep { sequences: &sequences, head, head_input };
        let instance = cache.step(&self.model, &step).inspect_err(|_| {
            for &(slot, _) in pending {
                self.cached[slot].clear();
            }
        })?;
        self.model.expect_revision(self.revision)?;
        for &(slot, tokens) in pending {
            self.cached[slot].extend(tokens);
        }
        Ok(instance)
    }
}
