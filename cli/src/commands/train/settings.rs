//! The flags that define a run. One that is not given has the checkpoint's value, or its default.

use isobit::train::{Checkpoint, Clip, Optimizer, TrainOptions};
use isobit::{Error, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "The run")]
pub(super) struct RunSettings {
    /// Sequences in a step [default: 4]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Tokens that a sequence predicts [default: 128], or as many as the longest prompt and its answer need
    #[arg(long, value_name = "N")]
    pub(super) seq: Option<usize>,
    /// The learning rate [default: 1e-4]
    #[arg(long, value_name = "RATE", allow_hyphen_values = true)]
    lr: Option<f32>,
    /// The seed of the order of the sequences [default: 0]
    #[arg(long, value_name = "S", conflicts_with = "no_shuffle")]
    seed: Option<u64>,
    /// Take the sequences in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// The update rule [default: adamw]
    #[arg(long, value_parser = ["adamw", "sgd"])]
    optimizer: Option<String>,
    /// Decoupled weight decay [default: 0.01 for adamw, 0 for sgd]
    #[arg(long, value_name = "DECAY", allow_hyphen_values = true)]
    weight_decay: Option<f32>,
    /// Raise the rate linearly over this many steps [default: 0]
    #[arg(long, value_name = "N")]
    warmup: Option<u32>,
    /// Then lower it to 0 along a cosine that ends at this step [default with the flag alone: --steps]
    #[arg(long, value_name = "END")]
    cosine: Option<Option<u32>>,
    /// Clip gradients to a norm, or with `auto` to the smoothed norm of earlier steps [default: none]
    #[arg(long, value_name = "NORM|auto|none", value_parser = parse_clip, allow_hyphen_values = true)]
    clip: Option<Clip>,
}

fn parse_clip(text: &str) -> std::result::Result<Clip, &'static str> {
    match text {
        "none" => Ok(Clip::None),
        "auto" => Ok(Clip::Auto),
        norm => norm.parse().map(Clip::Norm).map_err(|_| "give a number, `auto` or `none`"),
    }
}

impl RunSettings {
    pub(super) fn options(
        &self,
        checkpoint: Option<&Checkpoint>,
        steps: u32,
    ) -> Result<TrainOptions> {
        let options = checkpoint.map_or_else(TrainOptions::new, Checkpoint::options);
        let optimizer = match (self.optimizer.as_deref(), options.get_optimizer()) {
            (Some("sgd"), saved) if saved.rule() != "sgd" => Optimizer::sgd(1e-4),
            (Some("adamw"), saved) if saved.rule() != "adamw" => Optimizer::adamw(1e-4),
            (_, saved) => saved.clone(),
        };
        if checkpoint.is_some() && optimizer.rule() != options.get_optimizer().rule() {
            return Err(Error::invalid(format!(
                "the run has --optimizer {}",
                options.get_optimizer().rule()
            )));
        }
        let optimizer = self.lr.into_iter().fold(optimizer, Optimizer::rate);
        let optimizer = self.weight_decay.into_iter().fold(optimizer, Optimizer::weight_decay);
        let optimizer = self.warmup.into_iter().fold(optimizer, Optimizer::warmup);
        let optimizer = self.clip.into_iter().fold(optimizer, Optimizer::clip);
        let optimizer = self
            .cosine
            .iter()
            .fold(optimizer, |optimizer, end| optimizer.cosine(end.unwrap_or(steps), 0.0));
        let options = self.batch.into_iter().fold(options, TrainOptions::batch);
        Ok(self.seq.into_iter().fold(options, TrainOptions::tokens).optimizer(optimizer))
    }

    /// The seed of the shuffle, if there is one.
    pub(super) fn seed(&self, checkpoint: Option<&Checkpoint>) -> Result<Option<u64>> {
        let given = if self.no_shuffle { Some(None) } else { self.seed.map(Some) };
        let Some(checkpoint) = checkpoint else { return Ok(given.unwrap_or(Some(0))) };
        let saved = checkpoint
            .note("order")
            .ok_or_else(|| Error::invalid("the checkpoint is not from `isobit train`"))?;
        match given.map(order).filter(|given| given != saved) {
            Some(given) => Err(Error::invalid(format!(
                "the run has {saved}, so it cannot resume with {given}"
            ))),
            None => Ok(saved.strip_prefix("--seed ").and_then(|seed| seed.parse().ok())),
        }
    }
}

/// How a checkpoint notes the order of the data.
pub(super) fn order(seed: Option<u64>) -> String {
    seed.map_or("--no-shuffle".into(), |seed| format!("--seed {seed}"))
}
