//! One sequence and its KV cache.

use isobit_core::{DType, Result, Tensor, TensorType, ensure};
use isobit_runtime::{Instance, State};

use crate::attention::in_slots;
use crate::completion::Draw;
use crate::recent::Recent;
use crate::sharded::Sequence;
use crate::step::{self, Head};
use crate::{Completion, GenerateOptions, Generation, Message, Model, Token};

/// Tokens of a prompt in one step.
pub(crate) const PREFILL_CHUNK: usize = 512;
/// Tokens in a step that needs logits for all of them. Its memory grows with the vocabulary.
const SCORE_CHUNK: usize = 48;
/// A chunk of a prompt, and one token for up to two heads.
const CACHED_INSTANCES: usize = 3;

/// A sequence of tokens with their KV cache.
///
/// Each call takes the whole prompt. The start that it shares with the cache is kept and the rest is
/// dropped, so a later turn costs only its new tokens. No result depends on what was cached.
pub struct Conversation {
    pub(crate) model: Model,
    /// Made at the first step.
    state: Option<State>,
    /// In its place, if the model is sharded.
    sequence: Option<Sequence>,
    /// Which of the state's caches is its own.
    slot: usize,
    /// That of the weights that filled the cache.
    revision: u64,
    instances: Recent<(usize, Head), Instance>,
    cached: Vec<u32>,
}

impl Conversation {
    pub(crate) fn new(model: &Model) -> Self {
        let (revision, instances) = (model.revision(), Recent::new(CACHED_INSTANCES));
        Self {
            model: model.clone(),
            state: None,
            sequence: None,
            slot: 0,
            revision,
            instances,
            cached: Vec::new(),
        }
    }

    /// One whose cache is among others in `state`.
    pub(crate) fn in_slot(model: &Model, state: &State, slot: usize) -> Self {
        Self { state: Some(state.clone()), slot, ..Self::new(model) }
    }

    /// Frees the memory of its steps, and keeps its cache.
    pub(crate) fn release_memory(&mut self) {
        self.instances = Recent::new(CACHED_INSTANCES);
    }

    /// Empties the cache if the weights have changed since it was filled.
    pub(crate) fn follow_weights(&mut self) {
        let revision = self.model.revision();
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.cached.clear();
        }
    }

    /// Streams the reply to a chat.
    pub fn chat(
        &mut self,
        messages: &[Message],
        options: &GenerateOptions,
    ) -> Result<Generation<'_>> {
        let prompt = self.model.encode_chat(messages)?;
        self.complete(&prompt, options)
    }

    /// Streams what follows the ids in `prompt`. No work is done until the first token is asked for.
    pub fn complete(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Generation<'_>> {
        let completion = Completion::new(&self.model, prompt, options)?;
        self.keep_start_of(prompt);
        Ok(Generation { conversation: self, completion })
    }

    pub(crate) fn keep_start_of(&mut self, prompt: &[u32]) {
        // The last token runs again even if it is cached, since its logits were not kept.
        let shared =
            self.cached.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
        self.truncate(shared);
    }

    /// The next token of a completion whose start is cached, unless it has ended.
    pub(crate) fn advance(&mut self, completion: &mut Completion) -> Result<Option<Token>> {
        self.follow_weights();
        while !completion.has_ended() {
            let pending = &completion.sequence[self.cached.len()..];
            if pending.len() > PREFILL_CHUNK {
                self.feed(&pending[..PREFILL_CHUNK], Head::None, None)?;
                continue;
            }
            let (key, context) = (
                Tensor::new([1, 4], &completion.key(completion.sequence.len()))?,
                self.model.context(),
            );
            let step = self.feed(
                pending,
                Head::Next(vec![completion.options.sampling]),
                Some(("key", key)),
            )?;
            return completion
                .accept(Draw::all(step, completion.options.hash)?[0], context)
                .map(Some);
        }
        Ok(None)
    }

    /// Notes that a step has added `tokens` to the cache.
    pub(crate) fn record(&mut self, tokens: &[u32]) -> Result<()> {
        self.model.expect_revision(self.revision)?;
        self.cached.extend(tokens);
        Ok(())
    }

    /// The tokens whose keys and values are cached. The last token generated is not yet among them.
    pub fn cached(&self) -> &[u32] {
        &self.cached
    }

    /// Forgets all but the first `tokens`.
    pub fn truncate(&mut self, tokens: usize) {
        self.cached.truncate(tokens);
    }

    pub(crate) fn score(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        // The last token is only a target, so a generation that filled the context can be scored.
        let fed = &tokens[..tokens.len().min(tokens.len().max(2) - 1)];
        self.model.check_prompt(if fed.len() > self.model.context() { tokens } else { fed })?;
        self.model.check_ids(tokens)?;
        let mut logprobs = vec![0.0; tokens.len() - 1];
        let chunks = fed.chunks(SCORE_CHUNK).zip(tokens[1..].chunks(SCORE_CHUNK));
        for ((fed, targets), logprobs) in chunks.zip(logprobs.chunks_mut(SCORE_CHUNK)) {
            self.feed(fed, Head::Score, Some(("targets", step::ids(targets)?)))?
                .get_values("logprobs", logprobs)?;
        }
        Ok(logprobs)
    }

    pub(crate) fn logits(&mut self, tokens: &[u32], chunk: usize) -> Result<Tensor> {
        self.model.check_prompt(tokens)?;
        ensure!(chunk > 0, "the chunk size must be 1 or more");
        let ty = TensorType::new(DType::F32, [tokens.len(), self.model.vocabulary()])?;
        let chunk_bytes = ty.byte_len() / tokens.len() * chunk.min(tokens.len());
        Tensor::filled_by(ty, |bytes| {
            tokens.chunks(chunk).zip(bytes.chunks_mut(chunk_bytes)).try_for_each(
                |(tokens, bytes)| {
                    self.feed(tokens, Head::Logits, None)?
                        .get_values("logits", bytemuck::cast_slice_mut::<_, f32>(bytes))
                },
            )
        })
    }

    /// Runs `tokens` after the cached ones. `extra` is the head's own input.
    pub(crate) fn feed(
        &mut self,
        tokens: &[u32],
        head: Head,
        extra: Option<(&'static str, Tensor)>,
    ) -> Result<&Instance> {
        let (rows, inputs) = match self.model.sharded() {
            Some(sharded) => {
                let rows = head.rows(tokens.len());
                let logits = sharded.feed(&mut self.sequence, tokens, self.cached.len(), rows);
                (rows, vec![("rows".into(), logits.inspect_err(|_| self.cached.clear())?)])
            }
            None => (tokens.len(), step::inputs(&[(tokens, self.cached.len())])?),
        };
        let state = self.state.take().map_or_else(|| self.model.new_state(), Ok)?;
        let state = self.state.insert(state);
        let bind = || match self.model.program(rows, &head)? {
            on_host if self.model.sharded().is_some() => on_host.instance(),
            program => program.bind_renamed(state, |name| in_slots(name, &[self.slot])),
        };
        if rows > 1 {
            // Chunks need most of the memory, so a prompt of any length has one at a time.
            self.instances.retain(|kept| kept.0 <= 1 || (kept.0, &kept.1) == (rows, &head));
        }
        let instance = self.instances.get_or((rows, head.clone()), bind)?;
        inputs.iter().try_for_each(|(name, tensor)| instance.set(name, tensor))?;
        extra.map(|(name, tensor)| instance.set(name, &tensor)).transpose()?;
        instance.step()?;
        self.model.expect_revision(self.revision)?;
        self.cached.extend(tokens);
        Ok(instance)
    }
}

impl std::fmt::Debug for Conversation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Conversation({} tokens cached)", self.cached.len())
    }
}
