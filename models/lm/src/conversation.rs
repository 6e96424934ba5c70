//! One sequence and its KV cache.

use isobit_core::{DType, Result, Tensor, TensorType, ensure};
use isobit_text::Message;

use crate::sequences::Sequences;
use crate::step::Head;
use crate::{Completion, GenerateOptions, Generation, Model, Token};

/// A conversation's cache has only this slot.
const SLOT: usize = 0;

/// A sequence of tokens with their KV cache.
///
/// Each call takes the whole prompt. The prefix that it shares with the cache is kept and the rest is
/// dropped, so a later turn costs only its new tokens. No result depends on what was cached.
pub struct Conversation {
    sequences: Sequences,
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
        let completion = Completion::new(self.model(), prompt, options)?;
        self.sequences.invalidate_if_stale();
        self.sequences.keep_prefix(SLOT, prompt);
        Ok(Generation { conversation: self, completion })
    }

    /// The tokens whose keys and values are cached. The last token generated is not yet among them.
    pub fn cached(&self) -> &[u32] {
        self.sequences.cached(SLOT)
    }

    /// Forgets all but the first `tokens`.
    pub fn truncate(&mut self, tokens: usize) {
        self.sequences.truncate(SLOT, tokens);
    }

    pub(crate) fn model(&self) -> &Model {
        self.sequences.model()
    }

    pub(crate) fn advance(&mut self, completion: &mut Completion) -> Result<Option<Token>> {
        self.sequences.advance(SLOT, completion)
    }
}

impl Model {
    /// Starts a sequence with an empty KV cache of its own.
    pub fn conversation(&self) -> Conversation {
        Conversation { sequences: Sequences::new(self, 1) }
    }

    /// The logits after each token, `[tokens, vocabulary]`, computed `chunk` tokens at a step.
    /// The chunk size changes no bit.
    pub fn logits(&self, tokens: &[u32], chunk: usize) -> Result<Tensor> {
        self.check_prompt(tokens)?;
        ensure!(chunk > 0, "the chunk size must be 1 or more");
        let chunk = chunk.min(tokens.len());
        let ty = TensorType::new(DType::F32, [tokens.len(), self.vocabulary()])?;
        let mut sequences = Sequences::new(self, 1);
        Tensor::filled_by(ty, |bytes| {
            let logits: &mut [f32] = bytemuck::cast_slice_mut(bytes);
            for (tokens, rows) in
                tokens.chunks(chunk).zip(logits.chunks_mut(chunk * self.vocabulary()))
            {
                sequences
                    .step(&[(SLOT, tokens)], Head::Logits, None)?
                    .get_values("logits", rows)?;
            }
            Ok(())
        })
    }
}

impl std::fmt::Debug for Conversation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Conversation({} tokens cached)", self.cached().len())
    }
}
