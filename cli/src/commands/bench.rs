use std::process::ExitCode;
use std::time::Instant;

use isobit::models::{Conversation, GenerateOptions};
use isobit::{Random, Result};
use serde_json::json;

use super::bench_op::{BenchOp, median};
use crate::options::ModelArgs;
use crate::output;

/// Measure prefill and decode speed, each from an empty cache, or one op
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  isobit bench --model random:135m --backend wgpu\n  \
isobit bench --backend cuda --op matmul --shape 4096x4096 --shape 4096x4096 --against cublas")]
pub(crate) struct Bench {
    /// Tokens in the prompt; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 512, conflicts_with = "op")]
    prefill: usize,
    /// Tokens decoded one at a time; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 128, conflicts_with = "op")]
    decode: usize,
    /// Timed runs of each, after one to warm up; the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    op: BenchOp,
    #[command(flatten)]
    model: ModelArgs,
}

impl Bench {
    pub(crate) fn run(self) -> Result<ExitCode> {
        if self.op.run(&self.model.device, self.repeat, self.json)? {
            return Ok(ExitCode::SUCCESS);
        }
        let model = self.model.load()?;
        let (longest, context) = (self.prefill.max(self.decode), model.context());
        if longest > context {
            return Err(isobit::Error::invalid(format!(
                "{longest} tokens do not fit the context of {context}"
            )));
        }
        let mut random = Random::new(0, 0);
        let prompt: Vec<u32> =
            (0..self.prefill.max(1)).map(|_| random.below(model.vocabulary()) as u32).collect();
        let mut conversation = model.conversation();
        let prefill = self.speed(&mut conversation, &prompt, 1, self.prefill)?;
        let decode = self.speed(&mut conversation, &prompt[..1], self.decode, self.decode)?;

        if self.json {
            output::print_line(json!({
                "model": self.model.source.model.display().to_string(),
                "device": model.device().to_string(),
                "prefill": self.prefill,
                "decode": self.decode,
                "prefill_tok_s": prefill,
                "decode_tok_s": decode,
            }))?;
        } else {
            output::print_line(format_args!(
                "{} on {}",
                self.model.source.model.display(),
                model.device()
            ))?;
            for (name, tokens, speed) in
                [("prefill", self.prefill, prefill), ("decode", self.decode, decode)]
            {
                speed
                    .map(|speed| {
                        output::print_line(format_args!(
                            "{name:<7} {tokens:>5} tokens {speed:>9.1} tokens/s"
                        ))
                    })
                    .transpose()?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// The median rate at which `counted` tokens go through the model, sampling and decoding text included.
    fn speed(
        &self,
        conversation: &mut Conversation,
        prompt: &[u32],
        generated: usize,
        counted: usize,
    ) -> Result<Option<f64>> {
        if counted == 0 {
            return Ok(None);
        }
        let mut run = |generated| {
            conversation.truncate(0);
            let start = Instant::now();
            conversation
                .complete(prompt, &GenerateOptions::new().max_tokens(generated).ignore_stops(true))?
                .text()?;
            Ok(counted as f64 / start.elapsed().as_secs_f64())
        };
        run(1)?;
        let mut rates = (0..self.repeat).map(|_| run(generated)).collect::<Result<Vec<f64>>>()?;
        Ok(Some(median(&mut rates)))
    }
}
