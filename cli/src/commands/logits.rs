use std::path::PathBuf;
use std::process::ExitCode;

use isobit::internal::files::output::{OutputFile, expect_distinct};
use isobit::{Error, Result};
use serde_json::json;

use crate::options::{ModelArgs, TokenArgs};
use crate::output;

/// Write a model's f32 logits, [tokens, vocabulary], to a NumPy file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  isobit logits --tokens 1,2,3 --chunk 1 -o logits.npy")]
pub(crate) struct Logits {
    #[command(flatten)]
    prompt: TokenArgs,
    /// Tokens in each step; this changes no bit [default: all]
    #[arg(long, value_name = "N")]
    chunk: Option<usize>,
    /// The file to write
    #[arg(short, long, value_name = "F.npy")]
    output: PathBuf,
    /// Print the tokens, the shape and the hash as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

impl Logits {
    pub(crate) fn run(self) -> Result<ExitCode> {
        if !self.prompt.is_given() {
            return Err(Error::invalid("give a text or --tokens"));
        }
        expect_distinct(&[
            ("--model", Some(self.model.source.model())),
            ("--lora-adapter", self.model.source.separate_adapter()),
            ("-o", Some(&self.output)),
        ])?;
        let file = OutputFile::new(&self.output)?;
        let model = self.model.load()?;
        let tokens = self.prompt.ids(&model)?;
        let logits = model.logits(&tokens, self.chunk.unwrap_or(usize::MAX))?;
        file.write_npy(&logits)?;
        if self.json {
            output::print_line(
                json!({ "tokens": tokens, "shape": logits.shape(), "hash": logits.hash().to_string() }),
            )?;
        } else {
            output::print_line(format_args!(
                "{}  {}  {}",
                logits.hash(),
                logits.ty(),
                self.output.display()
            ))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
