//! What one prompt has generated so far, and the rules that end it.

use isobit_core::{Hash, Result, ensure};
use isobit_text::TextStream;

use crate::sampler::Place;
use crate::stop_strings::StopFilter;
use crate::{GenerateOptions, Model, Stop, Token, TopLogprob};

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
    top_logprobs: Vec<Vec<TopLogprob>>,
    /// The hash of each step's logits, if hashing was asked for.
    hashes: Vec<Hash>,
    pub(crate) stop: Option<Stop>,
}

/// The token that a step sampled for one sequence.
#[derive(Clone, Default)]
pub(crate) struct Sampled {
    pub(crate) id: u32,
    pub(crate) logprob: f32,
    pub(crate) logits_hash: Option<Hash>,
    pub(crate) top: Vec<TopLogprob>,
}

impl Completion {
    /// A prompt that nothing has followed yet.
    #[doc(hidden)]
    pub fn new(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        model.check_prompt(prompt)?;
        model.check_ids(&options.stop_tokens)?;
        options.check()?;
        let biased: Vec<u32> = options.adjustments.logit_bias.iter().map(|&(id, _)| id).collect();
        model.check_ids(&biased).map_err(|error| error.about("the logit bias"))?;
        Ok(Self {
            model: model.clone(),
            options: options.clone(),
            sequence: prompt.to_vec(),
            prompt_len: prompt.len(),
            stream: TextStream::after(model.tokenizer(), prompt),
            stop_filter: StopFilter::default(),
            text: String::new(),
            logprobs: Vec::new(),
            top_logprobs: Vec::new(),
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

    /// The [likeliest tokens](Token::top_logprobs) in the place of each generated one. It is empty unless they were asked for.
    pub fn top_logprobs(&self) -> &[Vec<TopLogprob>] {
        &self.top_logprobs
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

    pub(crate) fn next_place(&self) -> Place<'_> {
        Place { options: &self.options, prompt: self.prompt(), generated: self.tokens() }
    }

    /// Appends a token, and decides whether it ends a generation in a context of `context` tokens.
    pub(crate) fn push(&mut self, sampled: Sampled, context: usize) -> Result<Token> {
        let Sampled { id, logprob, logits_hash, top } = sampled;
        // Such a step would give the same token and the same hash whatever the prompt.
        ensure!(
            !logprob.is_nan(),
            "the logits after {} tokens are not finite; the weights may be damaged",
            self.sequence.len()
        );
        self.sequence.push(id);
        self.logprobs.push(logprob);
        self.hashes.extend(logits_hash);
        if !top.is_empty() {
            self.top_logprobs.push(top.clone());
        }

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
        Ok(Token { id, text, logprob, top_logprobs: top, logits_hash })
    }
}

impl std::fmt::Debug for Completion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Completion({} tokens, stop: {:?})", self.tokens().len(), self.stop)
    }
}
