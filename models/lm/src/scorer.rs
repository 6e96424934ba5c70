//! Scoring texts and continuations of any length, with exact totals.

use isobit_core::float::with_standard_mode;
use isobit_core::{Hash, Result, Tensor, ensure};
use isobit_ops::host::exp;

use crate::{Conversation, Model};

/// The log-probabilities of a text's tokens.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// Every token, with those of any prompt.
    pub tokens: Vec<u32>,
    /// One for each of the last tokens: those of a continuation, or all but the first.
    pub logprobs: Vec<f32>,
    /// Whether each of those tokens was the likeliest, so that greedy decoding gives them all.
    pub is_greedy: bool,
}

impl Score {
    /// The total of its log-probabilities.
    pub fn total(&self) -> ScoreTotal {
        let mut total = ScoreTotal::default();
        with_standard_mode(|| {
            for &logprob in &self.logprobs {
                total.logprob += f64::from(logprob);
            }
        });
        ScoreTotal { tokens: self.logprobs.len(), ..total }
    }

    /// The hash of the log-probabilities, as an f32 vector.
    pub fn hash(&self) -> Result<Hash> {
        Ok(Tensor::new([self.logprobs.len()], &self.logprobs)?.hash())
    }
}

/// A sum of log-probabilities. It is taken in f64 and in order, so it is the same on every machine.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ScoreTotal {
    /// How many were added.
    pub tokens: usize,
    /// Their sum.
    pub logprob: f64,
}

impl ScoreTotal {
    /// Adds another text's total.
    pub fn add(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.logprob = with_standard_mode(|| self.logprob + other.logprob);
    }

    /// `e^(-logprob / tokens)`, if there are any tokens.
    pub fn perplexity(&self) -> Option<f64> {
        /// The domain of the contract's `exp`.
        const MAX_LOSS: f64 = 700.0;
        with_standard_mode(|| {
            let loss = -self.logprob / self.tokens as f64;
            (self.tokens > 0).then(|| if loss < MAX_LOSS { exp(loss) } else { f64::INFINITY })
        })
    }
}

/// Scores one text after another. It keeps the prefix that a text shares with the last, such as the question of several
/// answers. No result depends on that.
///
/// A text that does not fit the model's context is read in windows, which start a [stride](Self::stride) apart. Each
/// token is scored once, in the first window that predicts it.
pub struct Scorer {
    conversation: Conversation,
    stride: usize,
}

impl Model {
    /// A scorer with an empty KV cache, and a stride of half the context.
    pub fn scorer(&self) -> Scorer {
        Scorer { conversation: self.conversation(), stride: self.context().div_ceil(2) }
    }

    /// The log-probability of each token after the first, given those before it. These are the bits
    /// that [`Token::logprob`](crate::Token::logprob) has.
    pub fn score(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        // The last token is only a target, so a generation that filled the context can be scored.
        let inputs = if tokens.len() > 1 { &tokens[..tokens.len() - 1] } else { tokens };
        // An error gives the length that the caller knows.
        self.check_prompt(if inputs.len() > self.context() { tokens } else { inputs })?;
        self.check_ids(tokens)?;
        Ok(self.scorer().score_window(tokens, 1)?.0)
    }
}

impl Scorer {
    /// The distance between windows, from 1 to the context. A shorter one gives each token more to go on, and takes longer.
    pub fn stride(self, stride: usize) -> Result<Self> {
        let context = self.conversation.model().context();
        ensure!(
            (1..=context).contains(&stride),
            "the stride must be from 1 to the context of {context}, not {stride}"
        );
        Ok(Self { stride, ..self })
    }

    /// The most tokens that a window reads, and the distance between windows.
    pub fn window(&self) -> [usize; 2] {
        [self.conversation.model().context(), self.stride]
    }

    /// A sentence for the user, if a text with this many tokens is read in windows.
    #[doc(hidden)]
    pub fn note(&self, tokens: usize) -> Option<String> {
        let [context, stride] = self.window();
        (tokens > context + 1).then(|| {
            format!("what did not fit the context was read in windows of {context} tokens, {stride} apart")
        })
    }

    /// Scores a plain text. Its first token has nothing before it and is not scored, unless the tokenizer adds a start token.
    pub fn text(&mut self, text: &str) -> Result<Score> {
        self.continuation("", text)
    }

    /// Scores what follows a prompt. The two are tokenised as one text, and a token that spans both is scored.
    pub fn continuation(&mut self, prompt: &str, continuation: &str) -> Result<Score> {
        let tokenizer = self.conversation.model().tokenizer();
        let mut tokens = tokenizer.affixes().prefix.clone();
        let mut first = tokens.len();
        tokenizer.for_each_token(&format!("{prompt}{continuation}"), &mut |(id, span)| {
            tokens.push(id);
            if span.end <= prompt.len() && !prompt.is_empty() {
                first = tokens.len();
            }
        })?;
        ensure!(
            first > 0 || prompt.is_empty() || continuation.is_empty(),
            "the prompt is only part of the text's first token, which cannot be scored; give a longer prompt"
        );
        self.tokens(tokens, first)
    }

    /// Scores the ids from number `first` on, or from number 1 if that is 0.
    pub fn tokens(&mut self, tokens: Vec<u32>, first: usize) -> Result<Score> {
        self.conversation.model().check_ids(&tokens)?;
        let [context, stride] = self.window();
        let mut logprobs = Vec::new();
        let mut is_greedy = true;
        let mut next = first.max(1);
        while next < tokens.len() {
            // The window from `start` predicts the tokens up to number `start + context`.
            let start = next.saturating_sub(context).next_multiple_of(stride);
            let end = tokens.len().min(start + context + 1);
            let (more, are_greedy) = self.score_window(&tokens[start..end], next - start)?;
            logprobs.extend(more);
            is_greedy &= are_greedy;
            next = end;
        }
        ensure!(
            !logprobs.iter().any(|logprob| logprob.is_nan()),
            "the logits are not finite; the weights may be damaged"
        );
        Ok(Score { tokens, logprobs, is_greedy })
    }

    /// Scores `tokens[first..]`, where all but the last token fit the context. Also gives whether all are greedy.
    fn score_window(&mut self, tokens: &[u32], first: usize) -> Result<(Vec<f32>, bool)> {
        let mut is_greedy = true;
        let mut logprobs = Vec::with_capacity(tokens.len() - first);
        let inputs = &tokens[..tokens.len() - 1];
        self.conversation.read_all(inputs, first - 1, usize::MAX, |position, logits| {
            logprobs.push(logits.logprob(tokens[position + 1]));
            is_greedy &= logits.greedy == tokens[position + 1];
        })?;
        Ok((logprobs, is_greedy))
    }
}

impl std::fmt::Debug for Scorer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Scorer(stride {})", self.stride)
    }
}
