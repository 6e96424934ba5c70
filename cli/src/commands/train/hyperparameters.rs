//! The flags that define a run. One that is not given has the checkpoint's value, or its default.

use isobit::train::{Clip, RunOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "The run")]
pub(super) struct HyperparameterArgs {
    /// Sequences in a step [default: 4]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Tokens that a sequence predicts [default: 128], or as many as the longest prompt and its answer need
    #[arg(long, value_name = "N")]
    seq: Option<usize>,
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
    /// Then lower it to 0 along a cosine that ends at this step [default with the flag alone: the last]
    #[arg(long, value_name = "END")]
    cosine: Option<Option<u32>>,
    /// Clip gradients to a norm, or with `auto` to the smoothed norm of earlier steps [default: none]
    #[arg(long, value_name = "NORM|auto|none", value_parser = parse_clip, allow_hyphen_values = true)]
    clip: Option<Clip>,
    /// Train a new LoRA adapter of this rank, and leave the model's own weights frozen
    #[arg(long, value_name = "RANK")]
    lora: Option<usize>,
    /// The adapter's product is multiplied by ALPHA / RANK [default: RANK]
    #[arg(long, value_name = "ALPHA", allow_hyphen_values = true)]
    lora_alpha: Option<f32>,
    /// The layers to adapt, such as q_proj,v_proj [default: all-linear, which is all but the head]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', num_args = 1..)]
    lora_targets: Option<Vec<String>>,
}

fn parse_clip(text: &str) -> Result<Clip, &'static str> {
    match text {
        "none" => Ok(Clip::None),
        "auto" => Ok(Clip::Auto),
        norm => norm.parse().map(Clip::Norm).map_err(|_| "give a number, `auto` or `none`"),
    }
}

impl HyperparameterArgs {
    /// Sets each option whose flag was given.
    pub(super) fn apply(&self, mut options: RunOptions) -> RunOptions {
        if let Some(sequences) = self.batch {
            options = options.batch(sequences);
        }
        if let Some(tokens) = self.seq {
            options = options.tokens(tokens);
        }
        if let Some(rule) = &self.optimizer {
            options = options.optimizer(rule);
        }
        if let Some(rate) = self.lr {
            options = options.learning_rate(rate);
        }
        if let Some(decay) = self.weight_decay {
            options = options.weight_decay(decay);
        }
        if let Some(warmup) = self.warmup {
            options = options.warmup(warmup);
        }
        options = match self.cosine {
            Some(Some(end)) => options.cosine(end),
            Some(None) => options.cosine_to_last_step(),
            None => options,
        };
        if let Some(rank) = self.lora {
            options = options.lora(rank);
        }
        if let Some(alpha) = self.lora_alpha {
            options = options.lora_alpha(alpha);
        }
        if let Some(names) = &self.lora_targets {
            options = options.lora_targets(names.iter().map(|name| name.trim()));
        }
        if let Some(clip) = self.clip {
            options = options.clip(clip);
        }
        if let Some(seed) = self.seed {
            options = options.seed(seed);
        }
        if self.no_shuffle {
            options = options.no_shuffle();
        }
        options
    }
}
