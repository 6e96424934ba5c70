//! What one prompt has generated so far, and the rules that end it.

use isobit_core::{Hash, Result, ensure};
use isobit_ops::host::random_key;
use isobit_runtime::Instance;

use crate::text::TextStream;
use crate::{GenerateOptions, Model, Stop, Token, step};

/// A prompt and what has followed it so far.
#[derive(Clone)]
pub struct Completion {
    pub(crate) model: Model,
    pub(crate) options: GenerateOptions,
    /// The prompt, then the tokens so far.
    pub(crate) sequence: Vec<u32>,
    prompt_len: usize,
    stream: TextStream,
    text: String,
    logprobs: Vec<f32>,
    pub(crate) hashes: Vec<Hash>,
    pub(crate) stop: Option<Stop>,
}

/// What a step drew for one sequence.
#[derive(Clone, Copy)]
pub(crate) struct Draw {
    pub(crate) id: u32,
    pub(crate) logprob: f32,
    pub(crate) logits_hash: Option<Hash>,
}

impl Draw {
    pub(crate) fn all(step: &Instance, hashed: bool) -> Result<Vec<Self>> {
        let (ids, logprobs) = (step.get("token")?, step.get("logprobs")?);
        let hash = |logits: isobit_core::Tensor| {
            step::logit_hashes(logits.values()?, logits.ty().row_len())
        };
        let hashes = if hashed { step.get("logits").and_then(hash)? } else { Vec::new() };
        let draws = ids.values::<i32>()?.iter().zip(logprobs.values::<f32>()?).enumerate();
        Ok(draws
            .map(|(i, (&id, &logprob))| Self {
                id: id as u32,
                logprob,
                logits_hash: hashes.get(i).copied(),
            })
            .collect())
    }
}

impl Completion {
    pub(crate) fn new(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        model.check_prompt(prompt)?;
        model.check_ids(&options.stop_tokens)?;
        options.sampling.check()?;
        Ok(Self {
            model: model.clone(),
            options: options.clone(),
            sequence: prompt.to_vec(),
            prompt_len: prompt.len(),
            stream: TextStream::after(model.tokenizer(), prompt),
            text: String::new(),
            logprobs: Vec::new(),
            hashes: Vec::new(),
            stop: (options.max_tokens == Some(0)).then_some(Stop::MaxTokens),
        })
    }

    /// The prompt's ids.
    pub fn prompt(&self) -> &[u32] {
        &self.sequence[..self.prompt_len]
    }

    /// The ids generated so far.
    pub fn tokens(&self) -> &[u32] {
        &self.sequence[self.prompt_len..]
    }

    /// Their text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Their [log-probabilities](Token::logprob).
    pub fn logprobs(&self) -> &[f32] {
        &self.logprobs
    }

    /// The hash over each step's logits so far, if hashing was asked for.
    pub fn hash(&self) -> Option<Hash> {
        self.options.hash.then(|| Hash::of_all(self.hashes.iter().copied()))
    }

    /// Why it ended, once it has.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }

    /// Whether it has ended, which it does here if it was cancelled.
    pub(crate) fn has_ended(&mut self) -> bool {
        self.stop = self.stop.or(self.options.cancel.is_cancelled().then_some(Stop::Cancelled));
        self.stop.is_some()
    }

    /// The key of the draw for the token at a position.
    pub(crate) fn key(&self, position: usize) -> [i32; 4] {
        random_key(self.options.seed, self.options.stream, position as u32)
    }

    /// Adds a token, in a context of this many.
    pub(crate) fn accept(
        &mut self,
        Draw { id, logprob, logits_hash }: Draw,
        context: usize,
    ) -> Result<Token> {
        let Self { model, options, sequence, .. } = self;
        // Such a step would give the same token and the same hash whatever the prompt.
        ensure!(
            !logprob.is_nan(),
            "the logits after {} tokens are not finite; the weights may be damaged",
            sequence.len()
        );
        let logits_hash = logits_hash.filter(|_| options.hash);
        sequence.push(id);
        self.logprobs.push(logprob);
        self.hashes.extend(logits_hash);
        let is_stop = options.stop_tokens.contains(&id)
            || !options.ignore_stops && model.stop_tokens().contains(&id);
        self.stop = if is_stop {
            Some(Stop::StopToken)
        } else if options.max_tokens == Some(sequence.len() - self.prompt_len) {
            Some(Stop::MaxTokens)
        } else {
            (sequence.len() > context).then_some(Stop::ContextFull)
        };
        let text =
            self.stream.push(model.tokenizer(), (!is_stop).then_some(id), self.stop.is_some())?;
        self.text += &text;
        Ok(Token { id, text, logprob, logits_hash })
    }
}

impl std::fmt::Debug for Completion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Completion({} tokens, stop: {:?})", self.tokens().len(), self.stop)
    }
}
