//! The settings that decide a run's bits. One that is not given has the checkpoint's value, or else its default.
//!
//! Given values are laid over the checkpoint's here, and [`Trainer::resume`](crate::Trainer::resume) then refuses any
//! that differ.

use std::fmt;

use isobit_core::{Error, Result, ensure};
use isobit_lm::Lora;
use isobit_ops::optim::{Clip, Optimizer};

use super::ORDER_NOTE;
use crate::checkpoint::mismatch;
use crate::options::DEFAULT_LEARNING_RATE;
use crate::{Checkpoint, Dataset, TrainOptions};

#[derive(Clone, Debug, Default)]
pub(super) struct Hyperparameters {
    pub(super) batch: Option<usize>,
    pub(super) tokens: Option<usize>,
    /// The name of the optimiser's update rule.
    pub(super) rule: Option<String>,
    pub(super) learning_rate: Option<f32>,
    pub(super) weight_decay: Option<f32>,
    pub(super) warmup: Option<u32>,
    pub(super) cosine_end: Option<CosineEnd>,
    pub(super) clip: Option<Clip>,
    pub(super) lora_rank: Option<usize>,
    pub(super) lora_alpha: Option<f32>,
    pub(super) lora_targets: Option<Vec<String>>,
    pub(super) order: Option<DataOrder>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum CosineEnd {
    Step(u32),
    LastStep,
}

impl Hyperparameters {
    /// `last_step` is `None` while it depends on data that has not been read.
    pub(super) fn resolve(
        &self,
        checkpoint: Option<&Checkpoint>,
        last_step: Option<usize>,
    ) -> Result<TrainOptions> {
        let mut options = checkpoint.map_or_else(TrainOptions::new, Checkpoint::options);
        options.batch = self.batch.unwrap_or(options.batch);
        options.tokens = self.tokens.unwrap_or(options.tokens);

        let mut optimizer = options.optimizer.clone();
        if let Some(rule) = &self.rule
            && rule != optimizer.rule()
        {
            if checkpoint.is_some() {
                return Err(mismatch(format!("the run has --optimizer {}", optimizer.rule())));
            }
            optimizer = default_optimizer(rule)?;
        }
        if let Some(rate) = self.learning_rate {
            optimizer = optimizer.rate(rate);
        }
        if let Some(decay) = self.weight_decay {
            optimizer = optimizer.weight_decay(decay);
        }
        if let Some(steps) = self.warmup {
            optimizer = optimizer.warmup(steps);
        }
        if let Some(clip) = self.clip {
            optimizer = optimizer.clip(clip);
        }
        let cosine_end = match self.cosine_end {
            Some(CosineEnd::Step(end)) => Some(end),
            Some(CosineEnd::LastStep) => {
                last_step.map(|end| u32::try_from(end).unwrap_or(u32::MAX))
            }
            None => None,
        };
        if let Some(end) = cosine_end {
            optimizer = optimizer.cosine(end, 0.0);
        }
        options.lora = self.resolve_lora(options.lora.take())?;
        Ok(options.optimizer(optimizer))
    }

    fn resolve_lora(&self, saved: Option<Lora>) -> Result<Option<Lora>> {
        let seed = match self.order {
            Some(DataOrder::Shuffled { seed }) => seed,
            Some(DataOrder::Sequential) | None => 0,
        };
        let mut lora = match (saved, self.lora_rank) {
            (Some(saved), Some(rank)) => saved.with_rank(rank),
            (Some(saved), None) => saved,
            (None, Some(rank)) => Lora::new(rank).seed(seed),
            (None, None) => {
                ensure!(
                    self.lora_alpha.is_none() && self.lora_targets.is_none(),
                    "--lora-alpha and --lora-targets are for a new adapter; give --lora too"
                );
                return Ok(None);
            }
        };
        if let Some(alpha) = self.lora_alpha {
            lora = lora.alpha(alpha);
        }
        if let Some(targets) = &self.lora_targets {
            lora = lora.targets(targets);
        }
        Ok(Some(lora))
    }

    pub(super) fn data_order(&self, checkpoint: Option<&Checkpoint>) -> Result<DataOrder> {
        let Some(checkpoint) = checkpoint else {
            return Ok(self.order.unwrap_or(DataOrder::Shuffled { seed: 0 }));
        };
        let Some(saved) = checkpoint.note(ORDER_NOTE) else {
            return Err(Error::invalid("the checkpoint is not from `isobit train`"));
        };
        if let Some(given) = self.order
            && given.to_string() != saved
        {
            return Err(mismatch(format!("the run has {saved}, so it cannot resume with {given}")));
        }
        Ok(DataOrder::from_note(saved))
    }
}

fn default_optimizer(rule: &str) -> Result<Optimizer> {
    match rule {
        "adamw" => Ok(Optimizer::adamw(DEFAULT_LEARNING_RATE)),
        "sgd" => Ok(Optimizer::sgd(DEFAULT_LEARNING_RATE)),
        _ => Err(Error::invalid(format!("the optimiser must be `adamw` or `sgd`, not `{rule}`"))),
    }
}

/// The order of each epoch's sequences. It prints as the command's flag, which is how a checkpoint's note stores it.
#[derive(Clone, Copy, Debug)]
pub(super) enum DataOrder {
    Shuffled { seed: u64 },
    Sequential,
}

impl DataOrder {
    fn from_note(note: &str) -> Self {
        match note.strip_prefix("--seed ").map(str::parse) {
            Some(Ok(seed)) => Self::Shuffled { seed },
            _ => Self::Sequential,
        }
    }

    pub(super) fn apply(self, data: Dataset) -> Dataset {
        match self {
            Self::Shuffled { seed } => data.shuffled(seed),
            Self::Sequential => data,
        }
    }
}

impl fmt::Display for DataOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shuffled { seed } => write!(f, "--seed {seed}"),
            Self::Sequential => f.write_str("--no-shuffle"),
        }
    }
}
