use std::path::PathBuf;
use std::process::ExitCode;

use isobit::models::{self, Model, PlainText, RawJson, ScoreTotal, Scorer, TextFile};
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
    /// Plain text, tokenised without the chat template; - is standard input
    #[arg(required_unless_present = "data", conflicts_with = "data")]
    text: Option<String>,
    /// What comes before the text, and is not scored
    #[arg(long, value_name = "TEXT", conflicts_with = "data")]
    prompt: Option<String>,
    /// A .txt file that is one text, or JSON Lines of strings or of objects with `text`, or with `prompt` and `continuation` or `completion`; - is standard input
    #[arg(long, value_name = "F")]
    data: Option<PathBuf>,
    /// The field of each object that holds its text; other fields are then passed over
    #[arg(long, value_name = "NAME", conflicts_with = "text")]
    field: Option<String>,
    /// With --field, the field that holds each text's prompt
    #[arg(long, value_name = "NAME", requires = "field")]
    prompt_field: Option<String>,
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
        if let Some(path) = &self.data {
            let mut file = TextFile::open(path, PlainText::Whole, self.field.as_deref())?;
            if let Some(name) = &self.prompt_field {
                file = file.prompt_field(name)?;
            }
            self.score_file(file)?;
        } else {
            self.score_text()?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn load(&self) -> Result<(Model, Scorer)> {
        let model = self.model.load()?;
        let mut scorer = model.scorer();
        if let Some(stride) = self.stride {
            scorer = scorer.stride(stride)?;
        }
        Ok((model, scorer))
    }

    fn score_text(&self) -> Result<()> {
        let mut text = self.text.clone().unwrap_or_default();
        if text == "-" {
            let record = TextFile::plain_stdin(PlainText::Whole)?.next().transpose()?;
            text = record.map(|record| record.text).unwrap_or_default();
        } else {
            output::note_if_file(&text);
        }
        if text.is_empty() {
            return Err(Error::invalid("the text is empty"));
        }
        let (model, mut scorer) = self.load()?;
        let score = scorer.continuation(self.prompt.as_deref().unwrap_or_default(), &text)?;
        if score.logprobs.is_empty() {
            return Err(Error::invalid(
                "the text has no token to score, since a first token has nothing before it",
            ));
        }
        note_windows(&scorer, score.tokens.len());
        if self.json {
            return output::print_line(with_method(describe_tokens(&score)?, &model, &scorer));
        }
        output::print_line(summary(score.total(), score.hash()?))
    }

    fn score_file(&self, mut file: TextFile) -> Result<()> {
        let (model, mut scorer) = self.load()?;
        let mut total = ScoreTotal::default();
        let mut hashes = Vec::new();
        let mut longest = 0;
        while let Some(record) = file.next().transpose()? {
            let score = match record.prompt.as_deref() {
                Some(_) if record.text.is_empty() => {
                    Err(Error::invalid("its continuation is empty"))
                }
                prompt => scorer.continuation(prompt.unwrap_or_default(), &record.text),
            };
            let score = score.map_err(|error| file.locate(&record, error))?;
            total.add(score.total());
            hashes.push(score.hash()?);
            longest = longest.max(score.tokens.len());
            let id = record.id.as_ref().map(RawJson::as_str);
            let line = if self.json {
                let mut object = describe_tokens(&score)?;
                object["line"] = record.line.into();
                output::with_raw_field(&object, "id", id)
            } else {
                let id = id.map(|id| format!(", id {id}")).unwrap_or_default();
                format!("line {}{id}: {}", record.line, summary(score.total(), score.hash()?))
            };
            if !output::print(format_args!("{line}\n"))? {
                return Ok(());
            }
        }
        if total.tokens == 0 {
            return Err(Error::io(file.path(), "has no token to score"));
        }
        note_windows(&scorer, longest);
        let texts = hashes.len();
        let hash = Hash::of_all(hashes);
        if !self.json {
            return output::print_line(format_args!("total: {}", summary(total, hash)));
        }
        let mut object = with_method(describe(total, hash), &model, &scorer);
        object["texts"] = texts.into();
        output::print_line(json!({ "total": object }))
    }
}

fn note_windows(scorer: &Scorer, longest: usize) {
    if let Some(note) = scorer.note(longest) {
        output::note(format_args!("note: {note}"));
    }
}

fn with_method(mut object: Value, model: &Model, scorer: &Scorer) -> Value {
    let [context, stride] = scorer.window();
    object["context"] = context.into();
    object["stride"] = stride.into();
    object["activations"] = model.activations().name().into();
    object["bounded_kernels"] = model.bounded_kernels().into();
    object
}

fn summary(total: ScoreTotal, hash: Hash) -> String {
    let Some(perplexity) = total.perplexity() else { return "no token to score".into() };
    format!(
        "{} tokens, log-probability {:.4}, perplexity {perplexity:.4}, hash {hash}",
        total.tokens, total.logprob
    )
}

/// With nothing scored, a log-probability of 0 would win every comparison.
fn describe(total: ScoreTotal, hash: Hash) -> Value {
    let logprob = (total.tokens > 0).then_some(total.logprob);
    json!({ "scored": total.tokens, "logprob": logprob, "perplexity": total.perplexity(), "hash": hash.to_string() })
}

fn describe_tokens(score: &models::Score) -> Result<Value> {
    let mut object = describe(score.total(), score.hash()?);
    object["is_greedy"] = score.is_greedy.into();
    object["tokens"] = score.tokens.as_slice().into();
    object["logprobs"] = score.logprobs.iter().copied().map(f64::from).collect();
    Ok(object)
}
