//! The `merge` command.

use std::path::PathBuf;
use std::process::ExitCode;

use isobit::internal::files::FolderLock;
use isobit::internal::files::folder::CHECKPOINT;
use isobit::internal::files::output::expect_no_model;
use isobit::models::SaveOptions;
use isobit::{DType, Error, Result};

use crate::options::{ModelArgs, saved_dtype};
use crate::output;

/// Add a LoRA adapter into its model's weights, and write a whole model
#[derive(clap::Args)]
#[command(after_help = "Example:\n  isobit merge --lora-adapter tuned -o merged --save-dtype bf16")]
pub(crate) struct Merge {
    /// The folder for the model
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Replace a model that the output folder holds
    #[arg(long)]
    overwrite: bool,
    /// The type of the weights
    #[arg(long, value_name = "TYPE", default_value = "f32", value_parser = saved_dtype())]
    save_dtype: DType,
    #[command(flatten)]
    model: ModelArgs,
}

impl Merge {
    pub(crate) fn run(self) -> Result<ExitCode> {
        if self.model.source.given_model().is_none() {
            return Err(Error::invalid("give --lora-adapter the adapter to merge"));
        }
        let _lock = FolderLock::take(&self.output)?;
        if self.output.join(CHECKPOINT).exists() {
            return Err(Error::already_exists(
                &self.output,
                "is the folder of a training run; choose another",
            ));
        }
        if !self.overwrite {
            expect_no_model(&self.output)?;
        }
        let options = SaveOptions::new().merge(true).dtype(self.save_dtype);
        self.model.load()?.save_with(&self.output, &options)?;
        output::print_line(format_args!("wrote {}", self.output.display()))?;
        Ok(ExitCode::SUCCESS)
    }
}
