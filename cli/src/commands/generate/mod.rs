//! The `generate` command. `request` holds a prompt's settings, and `prompts` answers a file of them.

mod prompts;
mod request;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use isobit::Result;
use isobit::energy::Recording;
use isobit::internal::input::{MAX_PROMPT_BYTES, read_text};
use isobit::models::{Completion, Model, Receipt, Stop};
use serde_json::{Value, json};

use self::request::Request;
use crate::metering::{MeterArgs, Spent};
use crate::options::ModelArgs;
use crate::output;

/// Stream a model's answer to a prompt
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  isobit generate \"Why is the sky blue?\" --temperature 0.7 --top-p 0.9 --seed 1\n  \
isobit generate --prompts prompts.jsonl --model model.gguf"
)]
pub(crate) struct Generate {
    #[command(flatten)]
    request: Request,
    /// Answer each line of a JSON Lines file with a line of JSON, as they come; - is standard input
    #[arg(long, value_name = "F.jsonl", conflicts_with_all = ["prompt", "receipt"])]
    prompts: Option<PathBuf>,
    /// How many of those are decoded at a time; this changes no bit
    #[arg(long, value_name = "N", default_value_t = 8, conflicts_with = "prompt")]
    batch: usize,
    /// Write a receipt that `isobit verify` can recompute
    #[arg(long, value_name = "F", conflicts_with = "no_hash")]
    receipt: Option<PathBuf>,
    /// Do not hash the logits
    #[arg(long)]
    no_hash: bool,
    /// Print one JSON object at the end instead of streaming text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    meter: MeterArgs,
}

impl Generate {
    pub(crate) fn run(mut self) -> Result<ExitCode> {
        crate::paths::expect_distinct(&[
            ("--model", Some(&self.model.source.model)),
            ("--prompts", self.prompts.as_deref()),
            ("--receipt", self.receipt.as_deref()),
            ("--trace", self.meter.trace_path()),
        ])?;
        if let Some(path) = &self.prompts {
            return self.run_many(path);
        }
        if self.request.prompt.as_deref() == Some("-") {
            let text = read_text(std::io::stdin(), MAX_PROMPT_BYTES as u64);
            self.request.prompt = Some(text.map_err(|error| error.about("standard input"))?);
        }
        self.run_one().map(|()| ExitCode::SUCCESS)
    }

    fn load(&self) -> Result<Model> {
        self.model.load_metered(&self.meter, self.receipt.is_some())
    }

    fn run_one(&self) -> Result<()> {
        self.request.check()?;
        let draft =
            self.receipt.as_deref().map(crate::paths::OutputFile::for_receipt).transpose()?;
        let model = self.load()?;
        let ((text, prompt), mut conversation) =
            (self.request.encode(&model)?, model.conversation());
        let mut generation =
            conversation.complete(&prompt, &self.request.options().hash(!self.no_hash))?;
        let (device, mut reading) = (model.device(), None);
        let (trace, mut recording) = (self.meter.trace(device)?, self.meter.record(device)?);
        let (start, mut first, mut last) = (Instant::now(), None, Duration::ZERO);
        for token in generation.by_ref() {
            let token = token?;
            last = start.elapsed();
            if first.is_none() {
                first = Some(last);
                reading = Spent::of(recording.take(), prompt.len(), "token");
                recording = self.meter.record(device)?;
            }
            // A receipt or a timeline is still wanted when the reader of the text has gone.
            if !self.json && !output::print(&token.text)? && draft.is_none() && trace.is_none() {
                return Ok(());
            }
        }
        let (completion, written) = (generation.completion(), generation.tokens().len());
        let writing = Spent::of(recording, written.saturating_sub(1), "token");
        let trace = trace.map(Recording::finish);
        if let Some(draft) = draft {
            let receipt = Receipt::of_generation(completion, Some(&text))?;
            receipt.write(draft.path())?;
        }

        // The first token comes from the prompt's step, so decoding is timed from there.
        let prefill = first.map(|first| prompt.len() as f64 / first.as_secs_f64());
        let decode = first
            .filter(|_| written > 1)
            .map(|first| (written - 1) as f64 / (last - first).as_secs_f64());
        if self.json {
            let mut result = describe(completion, &model);
            (result["prefill_tok_s"], result["decode_tok_s"]) = (prefill.into(), decode.into());
            let [prefill, decode] =
                [&reading, &writing].map(|spent| spent.as_ref().map(Spent::json));
            result["energy"] =
                self.meter.is_on().then(|| json!({ "prefill": prefill, "decode": decode })).into();
            return output::print_line(result).and_then(|()| self.meter.write_trace(trace));
        }
        output::print_line("")?;
        let speed = |rate: Option<f64>| {
            rate.map_or(String::new(), |rate| format!(" at {rate:.1} tokens/s"))
        };
        let remark = match completion.stop() {
            Some(Stop::MaxTokens) => "; stopped by --max-tokens",
            Some(Stop::ContextFull) => "; the context is full",
            _ => "",
        };
        let read = prompt.len();
        output::note(format_args!(
            "\n{device}: read {read}{}, wrote {written}{}{remark}",
            speed(prefill),
            speed(decode)
        ));
        match (reading, writing) {
            (Some(read), Some(wrote)) if read.each.source() != wrote.each.source() => {
                output::note(format_args!("energy: read at {read}\nenergy: wrote at {wrote}"))
            }
            (Some(read), Some(wrote)) => output::note(format_args!(
                "energy: read at {} a token, wrote at {wrote}",
                read.each
            )),
            (Some(read), None) => output::note(format_args!("energy: read at {read}")),
            _ => {}
        }
        completion.hash().inspect(|hash| output::note(format_args!("hash {hash}")));
        self.meter.write_trace(trace)
    }
}

fn describe(completion: &Completion, model: &Model) -> Value {
    json!({
        "prompt_tokens": completion.prompt(),
        "tokens": completion.tokens(),
        "text": completion.text(),
        "logprobs": completion.logprobs(),
        "hash": completion.hash().map(|hash| hash.to_string()),
        "stop": completion.stop().map(Stop::name),
        "bounded_kernels": model.bounded_kernels(),
    })
}
