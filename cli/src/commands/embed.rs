use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use isobit::internal::files::output::{OutputFile, expect_distinct};
use isobit::models::{EmbedOptions, Embedder, EncodedText, PlainText, RawJson, TextFile};
use isobit::{Error, Result, Tensor};
use serde_json::json;

use crate::device_options::DeviceArgs;
use crate::options::{loading, note_bounded};
use crate::output;

/// Write a vector for each text, [texts, size], to a NumPy file
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  isobit embed \"A cat sits.\" \"A dog runs.\" -o vectors.npy\n  \
isobit embed --data passages.jsonl --truncate -o vectors.npy"
)]
pub(crate) struct Embed {
    /// The texts, or - alone for a text on each line of standard input
    #[arg(value_name = "TEXT", required_unless_present = "data", conflicts_with = "data")]
    texts: Vec<String>,
    /// A .txt file with a text on each line, or JSON Lines of strings or of objects with `text`; - is standard input
    #[arg(long, value_name = "F")]
    data: Option<PathBuf>,
    /// The field of each object that holds its text; other fields are then passed over
    #[arg(long, value_name = "NAME", conflicts_with = "texts")]
    field: Option<String>,
    /// Cut the end off a text that is past the model's limit, which is otherwise an error
    #[arg(long)]
    truncate: bool,
    /// Put the model's prompt of this name, such as query, before each text
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// The file to write
    #[arg(short, long, value_name = "F.npy")]
    output: PathBuf,
    /// Print the shape, the hash, the counts and each row's `id` as JSON
    #[arg(long)]
    json: bool,
    /// A Hugging Face id, ID@REVISION, or a folder
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2", help_heading = "Model")]
    model: PathBuf,
    /// The most tokens in a text [default: the model's own setting]
    #[arg(long, value_name = "N", help_heading = "Model")]
    context: Option<usize>,
    #[command(flatten)]
    device: DeviceArgs,
}

impl Embed {
    pub(crate) fn run(self) -> Result<ExitCode> {
        expect_distinct(&[
            ("--model", Some(&self.model)),
            ("--data", self.data.as_deref()),
            ("-o", Some(&self.output)),
        ])?;
        if !self.output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")) {
            return Err(Error::invalid("-o must name a .npy file"));
        }
        let file = OutputFile::new(&self.output)?;
        let data = self.open_data()?;
        let mut options = loading(self.device.compile());
        if let Some(tokens) = self.context {
            options = options.context(tokens);
        }
        let embedder = Embedder::load_with(&self.model, &self.device.open()?, &options)?;

        let start = Instant::now();
        let (texts, ids): (Vec<_>, Vec<_>) = self.encode(&embedder, data)?.into_iter().unzip();
        let vectors = embedder.embed_tokens(&texts)?;
        let seconds = start.elapsed().as_secs_f64();
        file.write_npy(&vectors)?;

        note_bounded(&embedder.bounded_kernels());
        let truncated = texts.iter().filter(|text| text.truncated_tokens > 0).count();
        if truncated > 0 {
            output::note(format_args!(
                "note: {truncated} of {} texts were cut to {} tokens",
                texts.len(),
                embedder.max_tokens()
            ));
        }
        if !self.json {
            output::print_line(format_args!(
                "{}  {}  {}",
                vectors.hash(),
                vectors.ty(),
                self.output.display()
            ))?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut row_hashes = Vec::new();
        for row in vectors.values::<f32>()?.chunks(embedder.size()) {
            row_hashes.push(Tensor::new([row.len()], row)?.hash().to_string());
        }
        let summary = json!({
            "row_hashes": row_hashes,
            "shape": vectors.shape(), "hash": vectors.hash().to_string(), "truncated": truncated, "seconds": seconds,
            "tokens": texts.iter().map(|text| text.tokens.len()).sum::<usize>(), "bounded_kernels": embedder.bounded_kernels(),
        });
        let ids: Vec<&str> =
            ids.iter().map(|id| id.as_ref().map_or("null", RawJson::as_str)).collect();
        let has_ids = ids.iter().any(|&id| id != "null");
        output::print_line(output::with_raw_field(
            &summary,
            "ids",
            has_ids.then(|| format!("[{}]", ids.join(","))).as_deref(),
        ))?;
        Ok(ExitCode::SUCCESS)
    }

    fn open_data(&self) -> Result<Option<TextFile>> {
        if let Some(path) = &self.data {
            return TextFile::open(path, PlainText::Lines, self.field.as_deref()).map(Some);
        }
        match &self.texts[..] {
            [only] if only == "-" => return TextFile::plain_stdin(PlainText::Lines).map(Some),
            texts if texts.iter().any(|text| text == "-") => {
                return Err(Error::invalid("- is standard input, and cannot go with other texts"));
            }
            texts => texts.iter().for_each(|text| output::note_if_file(text)),
        }
        Ok(None)
    }

    fn encode(
        &self,
        embedder: &Embedder,
        data: Option<TextFile>,
    ) -> Result<Vec<(EncodedText, Option<RawJson>)>> {
        let mut options = EmbedOptions::new().truncate(self.truncate);
        if let Some(name) = &self.prompt_name {
            options = options.prompt_name(name);
        }
        embedder.prompt(&options)?;
        let Some(mut file) = data else {
            let texts = embedder.encode_all(&self.texts, &options)?;
            return Ok(texts.into_iter().map(|text| (text, None)).collect());
        };
        let mut texts = Vec::new();
        while let Some(record) = file.next().transpose()? {
            let text = match record.prompt {
                Some(_) => Err(Error::invalid(
                    "has a `prompt` and a `continuation`, which only `score` takes",
                )),
                None => embedder.encode(&record.text, &options),
            };
            texts.push((text.map_err(|error| file.locate(&record, error))?, record.id));
        }
        if texts.is_empty() {
            return Err(Error::io(file.path(), "has no texts"));
        }
        Ok(texts)
    }
}
