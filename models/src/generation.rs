//! The stream of generated tokens.

use isobit_core::{Hash, Result, Tensor, ensure};
use isobit_ops::host::random_key;

use crate::step::{Head, single};
use crate::text::TextStream;
use crate::{Conversation, GenerateOptions};

/// Tokens of the prompt in one step.
const PREFILL_CHUNK: usize = 192;

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// The text that it completes. This is empty for a stop token, or inside a character.
    pub text: String,
    /// Its log-probability under the model, before temperature, top-k and top-p.
    pub logprob: f32,
    /// The hash of the logits that it was drawn from, if hashing was asked for.
    pub logits_hash: Option<Hash>,
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The model gave a stop token, which was the last token of the stream.
    StopToken,
    /// The limit on tokens was reached.
    MaxTokens,
    /// There is no room for another token.
    ContextFull,
    /// It was cancelled.
    Cancelled,
    /// The last item of the stream was an error.
    Failed,
}

/// An iterator that computes a token each time it is asked. Dropping it early is safe.
pub struct Generation<'a> {
    conversation: &'a mut Conversation,
    options: GenerateOptions,
    /// The prompt, then the tokens so far.
    sequence: Vec<u32>,
    prompt_len: usize,
    text: TextStream,
    hashes: Vec<Hash>,
    stop: Option<Stop>,
}

impl<'a> Generation<'a> {
    pub(crate) fn new(
        conversation: &'a mut Conversation,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Self {
        Self {
            conversation,
            options: options.clone(),
            sequence: prompt.to_vec(),
            prompt_len: prompt.len(),
            text: TextStream::after(prompt),
            hashes: Vec::new(),
            stop: (options.max_tokens == Some(0)).then_some(Stop::MaxTokens),
        }
    }

    /// The prompt's ids.
    pub fn prompt(&self) -> &[u32] {
        &self.sequence[..self.prompt_len]
    }

    /// The ids generated so far.
    pub fn tokens(&self) -> &[u32] {
        &self.sequence[self.prompt_len..]
    }

    /// The hash over each step's logits so far, if hashing was asked for.
    pub fn hash(&self) -> Option<Hash> {
        self.options.hash.then(|| Hash::of_all(self.hashes.iter().copied()))
    }

    /// Why it ended, once it has.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }

    /// Runs to the end, and gives the text from here on.
    pub fn text(&mut self) -> Result<String> {
        self.map(|token| Ok(token?.text)).collect()
    }

    fn advance(&mut self) -> Result<Option<Token>> {
        let Self { conversation, options, sequence, .. } = self;
        conversation.follow_weights();
        let pending = loop {
            if options.cancel.is_cancelled() {
                self.stop = Some(Stop::Cancelled);
                return Ok(None);
            }
            let pending = &sequence[conversation.cached().len()..];
            if pending.len() <= PREFILL_CHUNK {
                break pending;
            }
            conversation.feed(&pending[..PREFILL_CHUNK], Head::None, None)?;
        };
        let key =
            Tensor::new([1, 4], &random_key(options.seed, options.stream, sequence.len() as u32))?;
        let step = conversation.feed(pending, Head::Next(options.sampling), Some(("key", key)))?;
        let (id, logprob) =
            (single::<i32>(step, "token")? as u32, single::<f32>(step, "logprobs")?);
        // Such a step would give the same token and the same hash whatever the prompt.
        ensure!(
            !logprob.is_nan(),
            "the logits after {} tokens are not finite; the weights may be damaged",
            sequence.len()
        );
        let logits_hash =
            options.hash.then(|| step.get("logits").map(|logits| logits.hash())).transpose()?;
        sequence.push(id);
        self.hashes.extend(logits_hash);

        let model = &conversation.model;
        self.stop = if !options.ignore_stops && model.stop_tokens().contains(&id) {
            Some(Stop::StopToken)
        } else if options.max_tokens == Some(sequence.len() - self.prompt_len) {
            Some(Stop::MaxTokens)
        } else {
            (sequence.len() > model.context()).then_some(Stop::ContextFull)
        };
        let shown = (self.stop != Some(Stop::StopToken)).then_some(id);
        let text = self.text.push(model.tokenizer(), shown, self.stop.is_some())?;
        Ok(Some(Token { id, text, logprob, logits_hash }))
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        if self.stop.is_some() {
            return None;
        }
        self.advance().inspect_err(|_| self.stop = Some(Stop::Failed)).transpose()
    }
}

impl std::fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Generation({} tokens, stop: {:?})", self.tokens().len(), self.stop)
    }
}
