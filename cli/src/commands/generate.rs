use std::process::ExitCode;
use std::time::{Duration, Instant};

use isobit::models::{GenerateOptions, Message, Stop};
use isobit::{Result, Sampling};
use serde_json::json;

use crate::options::{ModelArgs, non_empty};
use crate::output;

/// Stream a model's answer to a prompt
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  isobit generate \"Why is the sky blue?\" --temperature 0.7 --top-p 0.9 --seed 1"
)]
pub(crate) struct Generate {
    /// What to say to the model
    prompt: String,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long)]
    raw: bool,
    /// Stop after this many tokens
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// 0 is greedy [default: 0, or 1 with --top-k or --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens only; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities reach P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// The seed of the draws
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Do not hash the logits
    #[arg(long)]
    no_hash: bool,
    /// Print one JSON object at the end instead of streaming text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

impl Generate {
    fn sampling(&self) -> Sampling {
        let implied = if self.top_k.is_some() || self.top_p.is_some() { 1.0 } else { 0.0 };
        Sampling::temperature(self.temperature.unwrap_or(implied))
            .top_k(self.top_k.unwrap_or(0))
            .top_p(self.top_p.unwrap_or(1.0))
    }

    pub(crate) fn run(self) -> Result<ExitCode> {
        let prompt = non_empty(&self.prompt)?;
        self.sampling().check()?;
        let options = GenerateOptions::new()
            .max_tokens(self.max_tokens)
            .sampling(self.sampling())
            .seed(self.seed)
            .hash(!self.no_hash);
        let model = self.model.load()?;
        if !self.raw && !model.has_chat_template() {
            output::note(
                "note: the model has no chat template, so the prompt is continued as plain text",
            );
        }
        let raw = self.raw || !model.has_chat_template();
        let prompt = if raw {
            model.encode(prompt)?
        } else {
            model.encode_chat(&[Message::user(prompt)])?
        };

        let mut conversation = model.conversation();
        let mut generation = conversation.complete(&prompt, &options)?;
        let (mut text, mut logprobs) = (String::new(), Vec::new());
        let (start, mut first, mut last) = (Instant::now(), None, Duration::ZERO);
        for token in generation.by_ref() {
            let token = token?;
            last = start.elapsed();
            first.get_or_insert(last);
            if !self.json && !output::print(&token.text)? {
                return Ok(ExitCode::SUCCESS);
            }
            text += &token.text;
            logprobs.push(token.logprob);
        }

        // The first token comes from the prompt's step, so decoding is timed from there.
        let prefill = first.map(|first| prompt.len() as f64 / first.as_secs_f64());
        let decode = first
            .filter(|_| logprobs.len() > 1)
            .map(|first| (logprobs.len() - 1) as f64 / (last - first).as_secs_f64());
        let (stop, remark) = match generation.stop() {
            Some(Stop::MaxTokens) => ("max_tokens", "; stopped by --max-tokens"),
            Some(Stop::ContextFull) => ("context_full", "; the context is full"),
            _ => ("stop_token", ""),
        };
        if self.json {
            output::print_line(json!({
                "prompt_tokens": prompt,
                "tokens": generation.tokens(),
                "text": text,
                "logprobs": logprobs,
                "hash": generation.hash().map(|hash| hash.to_string()),
                "stop": stop,
                "bounded_kernels": model.decode_program().plan().bounded_kernels(),
                "prefill_tok_s": prefill,
                "decode_tok_s": decode,
            }))?;
            return Ok(ExitCode::SUCCESS);
        }
        output::print_line("")?;
        let speed = |rate: Option<f64>| {
            rate.map_or(String::new(), |rate| format!(" at {rate:.1} tokens/s"))
        };
        let (read, written, device) = (prompt.len(), logprobs.len(), model.device());
        output::note(format_args!(
            "\n{device}: read {read}{}, wrote {written}{}{remark}",
            speed(prefill),
            speed(decode)
        ));
        generation.hash().inspect(|hash| output::note(format_args!("hash {hash}")));
        Ok(ExitCode::SUCCESS)
    }
}
