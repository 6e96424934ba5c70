//! One sequence and its KV cache.

use std::ops::ControlFlow;

use isobit_core::{DType, Result, Tensor, TensorType, ensure};
use isobit_text::Message;

use crate::cache::{Cache, Extension, Turn, rows_to_take};
use crate::logits::Logits;
use crate::pages::{Sequence, common_prefix};
use crate::sampler::Sampler;
use crate::{Completion, GenerateOptions, Generation, Model, Token};

/// A sequence of tokens with their KV cache.
///
/// Each call takes the whole prompt. The prefix that it shares with the cache is kept and the rest is
/// dropped, so a later turn costs only its new tokens. No result depends on what was cached.
pub struct Conversation {
    /// It has the pages of one context, so the sequence always finds room.
    cache: Cache,
    sequence: Sequence,
    sampler: Sampler,
}

impl Conversation {
    /// Streams the reply to a chat.
    pub fn chat(
        &mut self,
        messages: &[Message],
        options: &GenerateOptions,
    ) -> Result<Generation<'_>> {
        let prompt = self.model().encode_chat(messages)?;
        self.complete(&prompt, options)
    }

    /// Streams what follows the ids in `prompt`. No work is done until the first token is asked for.
    pub fn complete(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Generation<'_>> {
        let mut completion = Completion::new(self.model(), prompt, options)?;
        self.keep_prefix(completion.reusable());
        completion.cached_tokens = self.sequence.len();
        Ok(Generation { conversation: self, completion })
    }

    /// The tokens whose keys and values are cached. The last token generated is not yet among them.
    pub fn cached(&self) -> &[u32] {
        self.sequence.tokens()
    }

    /// Forgets all but the first `tokens`.
    pub fn truncate(&mut self, tokens: usize) {
        self.cache.pool.truncate(&mut self.sequence, tokens);
    }

    pub(crate) fn model(&self) -> &Model {
        &self.cache.model
    }

    fn keep_prefix(&mut self, tokens: &[u32]) {
        self.cache.clear_if_stale([&mut self.sequence]);
        self.truncate(common_prefix(self.cached(), tokens));
    }

    /// How many tokens the next step takes toward `len` in all. It also makes room for them.
    fn next_rows(&mut self, len: usize, max_rows: usize) -> usize {
        self.cache.pool.reserve(&mut self.sequence, len);
        rows_to_take((len - self.sequence.len()).min(self.cache.limits.rows).min(max_rows))
    }

    /// Computes the next token of a completion, after prefilling whatever the cache lacks. `None` if it has ended.
    pub(crate) fn advance(&mut self, completion: &mut Completion) -> Result<Option<Token>> {
        self.cache.clear_if_stale([&mut self.sequence]);
        while !completion.has_ended() {
            let rows = self.next_rows(completion.inputs().len(), usize::MAX);
            let turn = Turn { sequence: &mut self.sequence, completion, rows };
            if let Some((_, token)) = self.cache.advance(&mut self.sampler, vec![turn]).pop() {
                return token.map(Some);
            }
        }
        Ok(None)
    }

    /// Runs tokens that fit the context, at most `max_rows` at a step. `visit` gets the logits after each one from number
    /// `first` on, with its position, until it breaks.
    pub(crate) fn read<T>(
        &mut self,
        tokens: &[u32],
        first: usize,
        max_rows: usize,
        mut visit: impl FnMut(usize, Logits<'_>) -> Result<ControlFlow<T>>,
    ) -> Result<ControlFlow<T>> {
        self.keep_prefix(&tokens[..first.min(tokens.len())]);
        let mut flow = ControlFlow::Continue(());
        while flow.is_continue() && self.sequence.len() < tokens.len() {
            let rows = self.next_rows(tokens.len(), max_rows);
            let tokens = tokens[self.sequence.len()..][..rows].to_vec();
            let extension = Extension { sequence: &mut self.sequence, tokens, first_output: first };
            self.cache.step(&mut [extension], true, &mut |outputs| {
                for output in outputs {
                    if flow.is_continue() {
                        flow = visit(output.position, output.logits)?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(flow)
    }

    /// [`Self::read`], to the end.
    pub(crate) fn read_all(
        &mut self,
        tokens: &[u32],
        first: usize,
        max_rows: usize,
        mut visit: impl FnMut(usize, Logits<'_>),
    ) -> Result<()> {
        let visit = |position, logits: Logits<'_>| {
            visit(position, logits);
            Ok(ControlFlow::<()>::Continue(()))
        };
        self.read(tokens, first, max_rows, visit).map(drop)
    }
}

impl Model {
    /// Starts a sequence with an empty KV cache of its own.
    pub fn conversation(&self) -> Conversation {
        let pages = self.context().div_ceil(self.decoder().limits().page_len);
        Conversation {
            cache: Cache::new(self, pages),
            sequence: Sequence::default(),
            sampler: Sampler::new(self),
        }
    }

    /// The logits after each token, `[tokens, vocabulary]`, computed at most `chunk` tokens at a step.
    /// The chunk size changes no bit.
    pub fn logits(&self, tokens: &[u32], chunk: usize) -> Result<Tensor> {
        self.check_prompt(tokens)?;
        ensure!(chunk > 0, "the chunk size must be 1 or more");
        let vocabulary = self.vocabulary();
        let ty = TensorType::new(DType::F32, [tokens.len(), vocabulary])?;
        Tensor::filled_by(ty, |bytes| {
            let rows: &mut [f32] = bytemuck::cast_slice_mut(bytes);
            self.conversation().read_all(tokens, 0, chunk, |position, logits| {
                rows[position * vocabulary..][..vocabulary].copy_from_slice(logits.values);
            })
        })
    }
}

impl std::fmt::Debug for Conversation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Conversation({} tokens cached)", self.cached().len())
    }
}
