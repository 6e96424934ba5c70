//! What one prompt has generated so far, and the rules that end it.

use isobit_core::{Hash, Result, Tensor, ensure};
use isobit_text::TextStream;

use crate::grammar::Grammar;
use crate::logits::Logits;
use crate::sampler::Place;
use crate::stop_strings::StopFilter;
use crate::{GenerateOptions, Model, Stop, Token, TopLogprob, step};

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
    prompt_logprobs: Vec<f32>,
    prompt_top_logprobs: Vec<Vec<TopLogprob>>,
    /// The state of the schema, while the generation goes on.
    grammar: Option<Grammar>,
    mask_hashes: Vec<Hash>,
    pub(crate) cached_tokens: usize,
    stop: Option<Stop>,
}

impl Completion {
    /// A prompt that nothing has followed yet.
    #[doc(hidden)]
    pub fn new(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        Self::like(None, model, prompt, options)
    }

    /// [`Self::new`], where `earlier` has not begun and has the same schema and stop tokens, which are then not compiled again.
    #[doc(hidden)]
    pub fn like(
        earlier: Option<&Self>,
        model: &Model,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Self> {
        model.check_prompt(prompt)?;
        model.check_ids(&options.stop_tokens)?;
        options.check()?;
        let biased: Vec<u32> = options.adjustments.logit_bias.iter().map(|&(id, _)| id).collect();
        model.check_ids(&biased).map_err(|error| error.about("the logit bias"))?;
        let grammar = options.json_schema.as_ref().map(|schema| {
            if let Some(grammar) = earlier.and_then(|earlier| earlier.grammar.clone()) {
                return Ok(grammar);
            }
            let grammar = Grammar::new(model, schema, stop_tokens(model, options).collect());
            grammar.map_err(|error| error.about("the JSON schema"))
        });
        let scores_prompt = options.prompt_logprobs && prompt.len() > 1;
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
            prompt_logprobs: Vec::new(),
            prompt_top_logprobs: Vec::new(),
            grammar: grammar.transpose()?,
            mask_hashes: Vec::new(),
            cached_tokens: 0,
            stop: (options.max_tokens == Some(0) && !scores_prompt).then_some(Stop::MaxTokens),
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

    /// The log-probability of each of the prompt's tokens after the first, if they were
    /// [asked for](GenerateOptions::prompt_logprobs).
    pub fn prompt_logprobs(&self) -> &[f32] {
        &self.prompt_logprobs
    }

    /// The hash of those, as [`Score::hash`](crate::Score::hash) gives it, if they were asked for.
    pub fn prompt_logprobs_hash(&self) -> Option<Hash> {
        let logprobs = Tensor::new([self.prompt_logprobs.len()], &self.prompt_logprobs);
        logprobs.ok().filter(|_| self.options.prompt_logprobs).map(|logprobs| logprobs.hash())
    }

    /// The likeliest tokens in the place of each of those, if both were asked for.
    pub fn prompt_top_logprobs(&self) -> &[Vec<TopLogprob>] {
        &self.prompt_top_logprobs
    }

    /// How many of the prompt's tokens were found in the KV cache, and so were not read again.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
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

    /// The hash of the schema's mask at each step.
    #[doc(hidden)]
    pub fn mask_hashes(&self) -> &[Hash] {
        &self.mask_hashes
    }

    pub(crate) fn sequence(&self) -> &[u32] {
        &self.sequence
    }

    /// The tokens that must go through the model before the next is chosen, or the prompt is scored.
    pub(crate) fn inputs(&self) -> &[u32] {
        let only_scores = self.options.max_tokens == Some(0);
        &self.sequence[..self.sequence.len() - usize::from(only_scores)]
    }

    /// The first tokens, whose logits are not needed, so that a cache can stand for them.
    pub(crate) fn reusable(&self) -> &[u32] {
        let len = if self.is_scoring_prompt() {
            self.prompt_logprobs.len()
        } else {
            self.sequence.len() - 1
        };
        &self.sequence[..len]
    }

    fn is_scoring_prompt(&self) -> bool {
        self.options.prompt_logprobs && self.prompt_logprobs.len() + 1 < self.prompt_len
    }

    /// Whether its logits must come to the host.
    pub(crate) fn needs_logits(&self) -> bool {
        self.options.hash
            || self.options.top_logprobs > 0
            || self.is_scoring_prompt()
            || self.next_place().needs_logits()
    }

    pub(crate) fn fail(&mut self) {
        self.stop = Some(Stop::Failed);
    }

    pub(crate) fn drop_grammar(&mut self) {
        self.grammar = None;
    }

    /// Whether the generation has ended. This is also where a cancellation takes effect.
    pub(crate) fn has_ended(&mut self) -> bool {
        if self.stop.is_none() && self.options.cancel.is_cancelled() {
            self.stop = Some(Stop::Cancelled);
        }
        self.stop.is_some()
    }

    pub(crate) fn next_place(&self) -> Place<'_> {
        let mask = self.grammar.as_ref().map(Grammar::mask);
        Place { options: &self.options, prompt: self.prompt(), generated: self.tokens(), mask }
    }

    /// Scores the next token of the prompt, from the logits before it.
    pub(crate) fn score_prompt(&mut self, logits: Logits<'_>) -> Result<()> {
        let position = self.prompt_logprobs.len() + 1;
        expect_finite(logits, position)?;
        self.prompt_logprobs.push(logits.logprob(self.sequence[position]));
        if self.options.top_logprobs > 0 {
            self.prompt_top_logprobs.push(logits.top(self.options.top_logprobs));
        }
        if !self.is_scoring_prompt() && self.options.max_tokens == Some(0) {
            self.stop = Some(Stop::MaxTokens);
        }
        Ok(())
    }

    /// Appends the token that was chosen from `logits`, and decides whether it ends a generation in a context of `context`
    /// tokens.
    pub(crate) fn push(&mut self, id: u32, logits: Logits<'_>, context: usize) -> Result<Token> {
        expect_finite(logits, self.sequence.len())?;
        let is_stop_token = stop_tokens(&self.model, &self.options).any(|stop| stop == id);
        let mut is_schema_complete = false;
        if let Some(grammar) = &mut self.grammar {
            let mask_hash = grammar.mask().hash();
            if !is_stop_token {
                is_schema_complete =
                    grammar.push(id).map_err(|error| error.about("the JSON schema"))?;
            }
            self.mask_hashes.push(mask_hash);
        }
        let logprob = logits.logprob(id);
        let logits_hash = self.options.hash.then(|| step::row_hash(logits.values)).transpose()?;
        let top = logits.top(self.options.top_logprobs);
        self.sequence.push(id);
        self.logprobs.push(logprob);
        self.hashes.extend(logits_hash);
        if !top.is_empty() {
            self.top_logprobs.push(top.clone());
        }

        self.stop = if is_stop_token {
            Some(Stop::StopToken)
        } else if is_schema_complete {
            Some(Stop::SchemaComplete)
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
        if self.stop.is_some() {
            self.drop_grammar();
        }
        self.text += &text;
        Ok(Token { id, text, logprob, top_logprobs: top, logits_hash })
    }
}

/// The tokens that end a generation.
fn stop_tokens<'a>(
    model: &'a Model,
    options: &'a GenerateOptions,
) -> impl Iterator<Item = u32> + 'a {
    let own = if options.ignore_stops { &[] } else { model.stop_tokens() };
    options.stop_tokens.iter().chain(own).copied()
}

/// Such a step would give the same token and the same hash whatever the prompt.
fn expect_finite(logits: Logits<'_>, after: usize) -> Result<()> {
    ensure!(
        logits.is_finite(),
        "the logits after {after} tokens are not finite; the weights may be damaged"
    );
    Ok(())
}

impl std::fmt::Debug for Completion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Completion({} tokens, stop: {:?})", self.tokens().len(), self.stop)
    }
}
