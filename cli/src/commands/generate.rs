use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use isobit::energy::Recording;
use isobit::internal::files::output::expect_distinct;
use isobit::internal::files::text::{MAX_PROMPT_BYTES, read_text};
use isobit::models::{Model, Receipt, ReceiptFolder, Request, Response, ResponseOptions, Stop};
use isobit::{Device, Error, Result};

use crate::metering::MeterArgs;
use crate::options::{CacheArgs, ModelArgs};
use crate::output;
use crate::request_options::{RequestArgs, message};

/// Stream a model's answer to a prompt
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  isobit generate \"Why is the sky blue?\" --temperature 0.7 --top-p 0.9 --seed 1\n  \
isobit generate --prompts prompts.jsonl --model model.gguf"
)]
pub(crate) struct Generate {
    /// What to say to the model, or - to read that from standard input
    #[arg(required_unless_present = "prompts")]
    prompt: Option<String>,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// Start the answer with this text, and print how the model goes on; not with --json-schema or --prompts
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "prompts", "json_schema"])]
    prefill: Option<String>,
    /// Draw this many answers, each a line of JSON
    #[arg(short, long = "n", value_name = "N", conflicts_with = "choice")]
    n: Option<u32>,
    #[command(flatten)]
    settings: RequestArgs,
    /// Answer each line of a JSON Lines file with a line of JSON, as they come; - is standard input
    #[arg(long, value_name = "F.jsonl", conflicts_with_all = ["prompt", "system"])]
    prompts: Option<PathBuf>,
    /// How many of those are decoded at a time; this changes no bit
    #[arg(long, value_name = "N", default_value_t = 8, conflicts_with = "prompt")]
    batch: usize,
    #[command(flatten)]
    cache: CacheArgs,
    /// Write a receipt that `isobit verify` can recompute; with --prompts or -n, a new folder with one for each answer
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
    pub(crate) fn run(self) -> Result<ExitCode> {
        expect_distinct(&[
            ("--model", Some(self.model.source.model())),
            ("--lora-adapter", self.model.source.separate_adapter()),
            ("--prompts", self.prompts.as_deref()),
            ("--receipt", self.receipt.as_deref()),
            ("--trace", self.meter.trace_path()),
        ])?;
        self.settings.check_output(self.json || self.prompts.is_some() || self.n.is_some())?;
        let request = self.request()?;
        match &self.prompts {
            Some(path) => self.answer_file(path, &request)?,
            None if self.cache.is_given() => {
                return Err(Error::invalid(
                    "--cache-mb is for --prompts; one prompt's cache is its --context",
                ));
            }
            None if self.n.is_some() => self.answer_several(&request)?,
            None => self.answer(&request)?,
        }
        Ok(ExitCode::SUCCESS)
    }

    fn request(&self) -> Result<Request> {
        let mut request = self.settings.request();
        request.raw = Some(self.raw);
        request.n = self.n;
        request.prompt = self.prompt.clone();
        if self.prompt.as_deref() == Some("-") {
            let text = read_text(std::io::stdin(), MAX_PROMPT_BYTES as u64);
            request.prompt = Some(text.map_err(|error| error.about("standard input"))?);
        }
        let mut messages = self.settings.first_messages();
        if !messages.is_empty() || self.prefill.is_some() {
            request.check()?;
            messages.extend(request.prompt.take().map(|prompt| message("user", &prompt)));
            messages.extend(self.prefill.as_ref().map(|start| message("assistant", start)));
            request.continue_final_message = Some(self.prefill.is_some());
            request.messages = Some(serde_json::Value::from(messages).to_string().parse()?);
        }
        Ok(request)
    }

    fn load(&self) -> Result<Model> {
        self.model.load_metered(&self.meter, |options| {
            self.cache.apply(options).for_receipts(self.receipt.is_some())
        })
    }

    fn options(&self) -> ResponseOptions {
        ResponseOptions::new().hash(!self.no_hash).energy(self.meter.is_on())
    }

    fn answer(&self, request: &Request) -> Result<()> {
        request.check()?;
        let receipt_file = self.receipt.as_deref().map(Receipt::output_file).transpose()?;
        let model = self.load()?;
        let mut conversation = model.conversation();
        let mut stream = conversation.respond(request, self.options())?;
        if let Some(note) = &stream.prompt().note {
            output::note(format_args!("note: {note}"));
        }

        let trace = self.meter.trace(model.device())?;
        // A receipt or a timeline is still wanted when the reader of the text has gone.
        let must_finish = receipt_file.is_some() || trace.is_some();
        if !self.json {
            for token in &mut stream {
                let is_read = output::print_generated(&token?.text)?;
                if !is_read && !must_finish {
                    return Ok(());
                }
            }
        }
        let response = stream.finish()?;
        let trace = trace.map(Recording::finish);
        if let Some(file) = receipt_file {
            Receipt::of_request(request, stream.completion())?.write(file.path())?;
            if response.tokens.is_empty() {
                output::note("note: the receipt has no tokens, so it will not hold");
            }
        }

        if self.json {
            output::print_line(response.to_json())?;
        } else {
            output::print_line("")?;
            print_summary(model.device(), &response);
        }
        self.meter.write_trace(trace)
    }

    /// The answers are those of a file with this one line.
    fn answer_several(&self, request: &Request) -> Result<()> {
        request.check()?;
        let line =
            serde_json::to_string(request).map_err(|error| Error::invalid(error.to_string()))?;
        let input = std::io::Cursor::new(line.replace(['\n', '\r'], " "));
        self.answer_lines(Box::new(input), None, &Request::default())
    }

    fn answer_file(&self, path: &Path, defaults: &Request) -> Result<()> {
        let input: Box<dyn Read + Send> = if path == "-" {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(path).map_err(|error| Error::file(path, error))?)
        };
        self.answer_lines(input, Some(path), defaults)
    }

    fn answer_lines(
        &self,
        input: Box<dyn Read + Send>,
        file: Option<&Path>,
        defaults: &Request,
    ) -> Result<()> {
        let path = file.unwrap_or(Path::new("the prompt"));
        let receipts = self.receipt.as_deref().map(ReceiptFolder::create).transpose()?;
        let model = self.load()?;
        let trace = self.meter.trace(model.device())?;
        let mut answers = model.respond_to_lines(input, defaults, self.batch, self.options())?;

        let mut lines = 0;
        let mut failures = 0;
        let mut last_note = None;
        for answer in &mut answers {
            let answer = answer.map_err(|error| error.in_file(path))?;
            lines += 1;
            match &answer.result {
                Ok(Response { note: Some(note), .. }) if last_note.as_ref() != Some(note) => {
                    output::note(format_args!("note: {note}"));
                    last_note = Some(note.clone());
                }
                Ok(_) => {}
                Err(error) if file.is_none() => return Err(error.clone()),
                Err(error) => {
                    failures += 1;
                    output::note(format_args!(
                        "error: {}: line {}: {error}",
                        path.display(),
                        answer.line
                    ));
                }
            }
            // A reader who has an answer can count on its receipt being there.
            if let Some(receipts) = &receipts {
                receipts.add(&answer)?;
                if answer.result.as_ref().is_ok_and(|response| response.tokens.is_empty()) {
                    output::note(format_args!(
                        "note: line {} has no tokens, and so no receipt",
                        answer.line
                    ));
                }
            }
            let is_read = output::print(format_args!("{}\n", answer.to_json()))?;
            if !is_read && trace.is_none() && receipts.is_none() {
                return Ok(());
            }
        }
        if lines == 0 {
            return Err(Error::io(path, "has no prompts"));
        }

        output::note(format_args!(
            "{}: wrote {} tokens in all at {:.1} tokens/s",
            model.device(),
            answers.tokens(),
            answers.tokens_per_second()
        ));
        if let Some(energy) = answers.into_energy() {
            output::note(format_args!("energy, prompts included: {energy}"));
        }
        self.meter.write_trace(trace.map(Recording::finish))?;
        if failures > 0 {
            let problem = format!("{failures} of {lines} lines got an error and no answer");
            return Err(Error::io(path, problem));
        }
        Ok(())
    }
}

fn print_summary(device: &Device, response: &Response) {
    let Some(timings) = &response.timings else { return };
    let speed =
        |rate: Option<f64>| rate.map_or(String::new(), |rate| format!(" at {rate:.1} tokens/s"));
    let remark = match response.stop {
        Some(Stop::MaxTokens) => "; stopped by --max-tokens",
        Some(Stop::ContextFull) => "; the context is full",
        _ => "",
    };
    output::note(format_args!(
        "\n{device}{}: read {}{}, wrote {}{}{remark}",
        output::activations(response.activations),
        response.prompt_tokens.len(),
        speed(timings.prefill_tok_s),
        response.tokens.len(),
        speed(timings.decode_tok_s)
    ));
    if let Some(energy) = &timings.energy
        && let Some(prefill) = &energy.prefill
    {
        output::note(match &energy.decode {
            None => format!("energy: read at {prefill}"),
            Some(decode) if decode.each.source() == prefill.each.source() => {
                format!("energy: read at {} a token, wrote at {decode}", prefill.each)
            }
            Some(decode) => format!("energy: read at {prefill}\nenergy: wrote at {decode}"),
        });
    }
    if let Some(hash) = response.hash {
        output::note(format_args!("hash {hash}"));
    }
}
