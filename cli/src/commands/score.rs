use std::path::PathBuf;
use std::process::ExitCode;

use isobit::models::{self, PlainText, RawJson, ScoreTotal, TextFile};
use isobit::{Error, Hash, Result};
use serde_json::{Value, json};

use crate::options::ModelArgs;
use crate::output;

/// Give the log-probability and the perplexity of texts, or of what follows prompts
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  isobit score \" Paris.\" --prompt \"The capital of France is\"\n  \
isobit score --data book.txt --context 1024\n  isobit score --data choices.jsonl --json"
)]
pub(crate) struct Score {
    /// Plain text, tokenised without the chat template
    #[arg(required_unless_present = "data", conflicts_with = "data")]
    text: Option<String>,
    /// What comes before the text, and is not scored
    #[arg(long, value_name = "TEXT", conflicts_with = "data")]
    prompt: Option<String>,
    /// A .txt file that is one text, or JSON Lines of strings or of objects with `text`, or with `prompt` and `continuation`; - is standard input
    #[arg(long, value_name = "F")]
    data: Option<PathBuf>,
    /// The field of each object that holds its text; other fields are then passed over
    #[arg(long, value_name = "NAME", conflicts_with = "text")]
    field: Option<String>,
    /// The distance between the windows of a text that is longer than the context [default: half the context]
    #[arg(long, value_name = "N")]
    stride: Option<usize>,
    /// Print a line of JSON for each text, and with --data a last one with the `total`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

impl Score {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let data = self
            .data
            .as_ref()
            .map(|path| TextFile::open(path, PlainText::Whole, self.field.as_deref()))
            .transpose()?;
        let model = self.model.load()?;
        let mut scorer = model.scorer();
        if let Some(stride) = self.stride {
            scorer = scorer.stride(stride)?;
        }
        let [context, stride] = scorer.window();
        let with_method = |mut object: Value| {
            object["context"] = context.into();
            object["stride"] = stride.into();
            object["activations"] = model.activations().name().into();
            object["bounded_kernels"] = model.bounded_kernels().into();
            object
        };
        let Some((mut file, path)) = data.zip(self.data.as_ref()) else {
            let score = scorer.continuation(
                self.prompt.as_deref().unwrap_or_default(),
                self.text.as_deref().unwrap_or_default(),
            )?;
            if score.logprobs.is_empty() {
                return Err(Error::invalid(
                    "the text has no token to score, since a first token has nothing before it",
                ));
            }
            let line = if self.json {
                with_method(describe_tokens(&score)?).to_string()
            } else {
                summary(score.total(), score.hash()?)
            };
            output::print_line(line)?;
            return Ok(ExitCode::SUCCESS);
        };

        let mut total = ScoreTotal::default();
        let mut hashes = Vec::new();
        let mut has_windows = false;
        while let Some(record) = file.next().transpose()? {
            let score =
                scorer.continuation(record.prompt.as_deref().unwrap_or_default(), &record.text);
            let score = score.map_err(|error| file.locate(&record, error))?;
            total.add(score.total());
            hashes.push(score.hash()?);
            has_windows |= score.tokens.len() > context + 1;
            let line = if self.json {
                let mut object = describe_tokens(&score)?;
                object["line"] = record.line.into();
                output::with_raw_field(&object, "id", record.id.as_ref().map(RawJson::as_str))
            } else {
                format!("line {}: {}", record.line, summary(score.total(), score.hash()?))
            };
            if !output::print(format_args!("{line}\n"))? {
                return Ok(ExitCode::SUCCESS);
            }
        }
        if total.tokens == 0 {
            return Err(Error::io(path, "has no token to score"));
        }
        if has_windows {
            output::note(format_args!(
                "note: long texts were read in windows of {context} tokens, {stride} apart"
            ));
        }
        let texts = hashes.len();
        let hash = Hash::of_all(hashes);
        if self.json {
            let mut object = with_method(describe(total, hash));
            object["texts"] = texts.into();
            output::print_line(json!({ "total": object }))?;
        } else {
            output::print_line(format_args!("total: {}", summary(total, hash)))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn summary(total: ScoreTotal, hash: Hash) -> String {
    let perplexity =
        total.perplexity().map_or("none".into(), |perplexity| format!("{perplexity:.4}"));
    format!(
        "{} tokens, log-probability {:.4}, perplexity {perplexity}, hash {hash}",
        total.tokens, total.logprob
    )
}

fn describe(total: ScoreTotal, hash: Hash) -> Value {
    json!({ "scored": total.tokens, "logprob": total.logprob, "perplexity": total.perplexity(), "hash": hash.to_string() })
}

fn describe_tokens(score: &models::Score) -> Result<Value> {
    let mut object = describe(score.total(), score.hash()?);
    object["tokens"] = score.tokens.as_slice().into();
    object["logprobs"] = score.logprobs.iter().copied().map(f64::from).collect();
    Ok(object)
}
