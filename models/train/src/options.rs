//! The settings of a [`Trainer`](crate::Trainer).

use std::sync::Arc;

use isobit_core::{Graph, Result, Value, ensure};
use isobit_lm::{Lora, Model};
use isobit_ops::optim::Optimizer;
use isobit_ops::{Ops, expression};

use crate::{Forward, Workers};

/// The tokens that a sequence predicts by default.
pub(crate) const DEFAULT_TOKENS: usize = 128;
pub(crate) const DEFAULT_LEARNING_RATE: f32 = 1e-4;
const DEFAULT_BATCH: usize = 4;
/// By default a group has as many sequences as make this many tokens.
const DEFAULT_GROUP_TOKENS: usize = 1024;
/// It has fewer if their activations would take more bytes than this.
const DEFAULT_GROUP_BYTES: usize = 2 << 30;
/// A worker holds the gradient of each of a group's sequences, so by default it has no more than fit in this.
const DEFAULT_GROUP_GRADIENT_BYTES: u64 = 512 << 20;
const MAX_BATCH: usize = 1 << 16;
/// Each sequence of a group adds nodes to the step's graph.
const MAX_GROUP: usize = 1024;

type LossFn = dyn Fn(&mut Graph, &mut Forward<'_>) -> Result<Value> + Send + Sync;

/// How to fine-tune. The default is 4 sequences of 128 tokens a step, cross-entropy, and AdamW at a rate of 1e-4.
#[derive(Clone)]
pub struct TrainOptions {
    pub(crate) batch: usize,
    pub(crate) tokens: usize,
    pub(crate) group: Option<usize>,
    pub(crate) recomputes: bool,
    pub(crate) lora: Option<Lora>,
    pub(crate) workers: Option<Arc<dyn Workers>>,
    pub(crate) optimizer: Optimizer,
    pub(crate) statistics: bool,
    pub(crate) loss: Option<Arc<LossFn>>,
    /// Present if the loss is the clipped policy gradient.
    pub(crate) clip_range: Option<[f32; 2]>,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            batch: DEFAULT_BATCH,
            tokens: DEFAULT_TOKENS,
            group: None,
            recomputes: false,
            lora: None,
            workers: None,
            optimizer: Optimizer::adamw(DEFAULT_LEARNING_RATE),
            statistics: false,
            loss: None,
            clip_range: None,
        }
    }
}

impl TrainOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most sequences in a step.
    #[must_use]
    pub fn batch(self, sequences: usize) -> Self {
        Self { batch: sequences, ..self }
    }

    /// The most tokens that a sequence predicts. The sequence has one token more, since nothing predicts its first.
    #[must_use]
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens, ..self }
    }

    /// The most sequences that run at once: the micro-batch of gradient accumulation. This trades memory for speed, and
    /// changes no bit. By default, as many as make 1024 tokens, or about 2 GB of activations if that is fewer.
    #[must_use]
    pub fn group(self, sequences: usize) -> Self {
        Self { group: Some(sequences), ..self }
    }

    /// Keeps only each block's input, and computes the rest again in the backward pass. This is also known as gradient
    /// checkpointing. It trades speed for memory, and changes no bit.
    #[must_use]
    pub fn recompute(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// Trains a new adapter, and leaves the model's own weights frozen. A model that was loaded with an adapter needs
    /// no such option, since that adapter is what is trained.
    #[must_use]
    pub fn lora(self, lora: Lora) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// Shares each step with other processes, and gives the bits of one. Every worker must make its trainer, and call
    /// `step` with the same whole batches.
    #[must_use]
    pub fn workers(self, workers: Arc<dyn Workers>) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// How weights are updated.
    #[must_use]
    pub fn optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer, ..self }
    }

    /// Also computes [statistics](crate::GroupStatistics) at each step. They change no bit.
    #[must_use]
    pub fn statistics(self, statistics: bool) -> Self {
        Self { statistics, ..self }
    }

    /// Replaces cross-entropy. `loss` gives each token's loss, an f32 `[sequences, tokens]`, for one group. So
    /// that grouping changes no bit, it must not mix sequences.
    #[must_use]
    pub fn loss(
        self,
        loss: impl Fn(&mut Graph, &mut Forward<'_>) -> Result<Value> + Send + Sync + 'static,
    ) -> Self {
        Self { loss: Some(Arc::new(loss)), clip_range: None, ..self }
    }

    /// Replaces cross-entropy by the clipped policy-gradient loss of PPO and GRPO. Each sequence attaches the
    /// [values](crate::Sequence::values) `advantages` and `old_logprobs`.
    ///
    /// With `r = exp(logprob - old_logprob)`, a token's loss is `-min(r·A, clamp(r, 1 - low, 1 + high)·A)`.
    pub fn clipped_policy_gradient(self, low: f32, high: f32) -> Result<Self> {
        ensure!(
            (0.0..=1.0).contains(&low) && high >= 0.0,
            "the clip range must be from 0 to 1 below and 0 or more above, not {low} and {high}"
        );
        let options = self.loss(move |g, forward| {
            let advantages = forward.values(g, "advantages")?;
            let old_logprobs = forward.values(g, "old_logprobs")?;
            let [logprobs, low, high] = [forward.logprobs, g.scalar(low), g.scalar(high)];
            let change = g.sub(logprobs, old_logprobs)?;
            let ratio = g.exp(change)?;
            let floor = expression!(g, sub(1.0, low));
            let ceiling = expression!(g, add(1.0, high));
            let is_negative = expression!(g, less(advantages, 0.0));
            let limit = g.select(is_negative, floor, ceiling)?;
            let is_clipped =
                expression!(g, select(is_negative, less(ratio, limit), less(limit, ratio)));
            // A clipped ratio may have overflowed, so its gradient is stopped before `exp`, and not after.
            let unclipped = expression!(g, exp(select(is_clipped, 0.0, change)));
            Ok(expression!(g, neg(mul(select(is_clipped, limit, unclipped), advantages))))
        });
        Ok(Self { clip_range: Some([low, high]), ..options })
    }

    /// The value of [`Self::batch`].
    pub fn get_batch(&self) -> usize {
        self.batch
    }

    /// The value of [`Self::tokens`].
    pub fn get_tokens(&self) -> usize {
        self.tokens
    }

    /// The value of [`Self::optimizer`].
    pub fn get_optimizer(&self) -> &Optimizer {
        &self.optimizer
    }

    /// The value of [`Self::lora`].
    pub fn get_lora(&self) -> Option<&Lora> {
        self.lora.as_ref()
    }

    /// Whether [`Self::loss`] has replaced cross-entropy.
    pub fn has_custom_loss(&self) -> bool {
        self.loss.is_some()
    }

    /// An error if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        let batch = self.batch;
        ensure!(
            (1..=MAX_BATCH).contains(&batch),
            "a batch must have from 1 to {MAX_BATCH} sequences, not {batch}"
        );
        ensure!(self.tokens > 0, "a sequence must have 1 or more tokens");
        ensure!(self.group != Some(0), "a group must have 1 or more sequences");
        self.lora.as_ref().map_or(Ok(()), Lora::check)?;
        self.optimizer.check()
    }

    /// The sequences that this worker runs at once. `model` is trainable.
    pub(crate) fn group_size(&self, model: &Model) -> Result<usize> {
        let token_bytes = model.config().training_bytes_per_token(self.recomputes);
        let mut default = DEFAULT_GROUP_TOKENS.min(DEFAULT_GROUP_BYTES / token_bytes) / self.tokens;
        let Some(workers) = &self.workers else {
            return Ok(even_share(self.batch, self.group.unwrap_or(default), 0, 1));
        };
        let gradient_bytes = model.parameter_count()? * size_of::<f32>() as u64;
        default = default.min((DEFAULT_GROUP_GRADIENT_BYTES / gradient_bytes) as usize);
        Ok(even_share(self.batch, self.group.unwrap_or(default), workers.rank(), workers.count()))
    }
}

/// The smallest group that needs no more rounds than a group of `limit` does, since a padded row costs a real one's time.
fn even_share(batch: usize, limit: usize, rank: usize, workers: usize) -> usize {
    let rounds = batch.div_ceil(workers).div_ceil(limit.clamp(1, MAX_GROUP));
    let round = batch.div_ceil(rounds);
    (round / workers + usize::from(rank < round % workers)).max(1)
}

impl std::fmt::Debug for TrainOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TrainOptions")
            .field("batch", &self.batch)
            .field("tokens", &self.tokens)
            .field("group", &self.group)
            .field("lora", &self.lora)
            .field("optimizer", &self.optimizer)
            .finish_non_exhaustive()
    }
}

#[test]
fn groups_are_as_even_as_the_batch_allows() {
    let shares = |batch, limit, workers| -> Vec<usize> {
        (0..workers).map(|rank| even_share(batch, limit, rank, workers)).collect()
    };
    assert_eq!(shares(9, 8, 1), [5]);
    assert_eq!(shares(4, 0, 1), [1]);
    assert_eq!(shares(7, 8, 3), [3, 2, 2]);
    assert_eq!(shares(7, 2, 3), [2, 1, 1]);
    assert_eq!(shares(2, 8, 3), [1, 1, 1]);
}
