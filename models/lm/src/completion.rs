//! What one prompt has generated so far, and the rules that end it.

use isobit_core::{Hash, Result, ensure};
use isobit_ops::host::random_key;
use isobit_runtime::Instance;
use isobit_text::TextStream;

use crate::stop_strings::{self, StopFilter};
use crate::{GenerateOptions, Model, Stop, Token, step};

/// A prompt and what has followed it so far.
#[derive(Clone)]
pub struct Completion {
    model: Model,
    options: GenerateOptions,
    /// The prompt, then the tokens so far.
    sequence: Vec<u32>,
    prompt_len: usize,
    stream: TextStream,
    stop_filter: StopFilter,
    text: String,
    logprobs: Vec<f32>,
    /// The hash of each step's logits, if hashing was asked for.
    hashes: Vec<Hash>,
    pub(crate) stop: Option<Stop>,
}

/// The token that a step sampled for one sequence.
#[derive(Clone, Copy)]
pub(crate) struct Sampled {
    pub(crate) id: u32,
    pub(crate) logprob: f32,
    pub(crate) logits_hash: Option<Hash>,
}

impl Sampled {
    /// Reads the outputs of a step with [`Head::Sample`](step::Head::Sample), one for each sequence.
    pub(crate) fn read_all(instance: &Instance, wants_hashes: bool) -> Result<Vec<Self>> {
        let mut hashes = Vec::new();
        if wants_hashes {
            let logits = instance.get("logits")?;
            hashes = step::row_hashes(logits.values()?, logits.ty().row_len())?;
        }
        let ids = instance.get("token")?;
        let logprobs = instance.get("logprobs")?;
        let rows = ids.values::<i32>()?.iter().zip(logprobs.values::<f32>()?).enumerate();
        let sampled = rows.map(|(row, (&id, &logprob))| Self {
            id: id as u32,
            logprob,
            logits_hash: hashes.get(row).copied(),
        });
        Ok(sampled.collect())
    }
}

impl Completion {
    /// A prompt that nothing has followed yet.
    #[doc(hidden)]
    pub fn new(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        model.check_prompt(prompt)?;
        model.check_ids(&options.stop_tokens)?;
        options.sampling.check()?;
        stop_strings::check(&options.stop_strings)?;
        Ok(Self {
            model: model.clone(),
            options: options.clone(),
            sequence: prompt.to_vec(),
            prompt_len: prompt.len(),
            stream: TextStream::after(model.tokenizer(), prompt),
            stop_filter: StopFilter::default(),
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

    /// The text of the generated tokens.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The [log-probability](Token::logprob) of each generated token.
    pub fn logprobs(&self) -> &[f32] {
        &self.logprobs
    }

    /// The hash over each step's logits so far, if hashing was asked for.
    pub fn hash(&self) -> Option<Hash> {
        self.options.hash.then(|| Hash::of_all(self.hashes.iter().copied()))
    }

    /// Why the generation ended, once it has.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }

    /// The model that generates it.
    #[doc(hidden)]
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The options that it is generated with.
    #[doc(hidden)]
    pub fn options(&self) -> &GenerateOptions {
        &self.options
    }

    /// The hash of each step's logits.
    #[doc(hidden)]
    pub fn step_hashes(&self) -> &[Hash] {
        &self.hashes
    }

    pub(crate) fn sequence(&self) -> &[u32] {
        &self.sequence
    }

    /// Whether the generation has ended. This is also where a cancellation takes effect.
    pub(crate) fn has_ended(&mut self) -> bool {
        if self.stop.is_none() && self.options.cancel.is_cancelled() {
            self.stop = Some(Stop::Cancelled);
        }
        self.stop.is_some()
    }

    /// The key of the random draw for the token at a position.
    pub(crate) fn random_key(&self, position: usize) -> [i32; 4] {
        random_key(self.options.seed, self.options.stream, position as u32)
    }

    /// Appends a token, and decides whether it ends a generation in a context of `context` tokens.
    pub(crate) fn push(&mut self, sampled: Sampled, context: usize) -> Result<Token> {
        let Sampled { id, logprob, logits_hash } = sampled;
        // Such a step would give the same token and the same hash whatever the prompt.
        ensure!(
            !logprob.is_nan(),
            "the logits after {} tokens are not finite; the weights may be damaged",
            self.sequence.len()
        );
        let logits_hash = logits_hash.filter(|_| self.options.hash);
        self.sequence.push(id);
        self.logprobs.push(logprob);
        self.hashes.extend(logits_hash);

        let is_stop_token = self.options.stop_tokens.contains(&id)
            || (!self.options.ignore_stops && self.model.stop_tokens().contains(&id));
        self.stop = if is_stop_token {
            Some(Stop::StopToken)
        } else if self.options.max_tokens == Some(self.tokens().len()) {
            Some(Stop::MaxTokens)
        } else if self.sequence.len() > context {
            Some(Stop::ContextFull)
        } else {
            None
        };
        let printed = if is_stop_token { None } else { Some(id) };
        let text = self.stream.push(self.model.tokenizer(), printed, self.stop.is_some())?;
        let (text, has_stop_string) =
            self.stop_filter.push(&self.options.stop_strings, &text, self.stop.is_some());
        if has_stop_string {
            self.stop = Some(Stop::StopString);
        }
        self.text += &text;
        Ok(Token { id, text, logprob, logits_hash })
    }
}

impl std::fmt::Debug for Completion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Completion({} tokens, stop: {:?})", self.tokens().len(), self.stop)
    }
}
