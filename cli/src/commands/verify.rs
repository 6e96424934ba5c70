//! The `verify` command.

use std::path::PathBuf;
use std::process::ExitCode;

use isobit::models::{Receipt, VerifyOptions};
use isobit::{CompileOptions, Result};

use crate::device_options::DeviceArgs;
use crate::options::loading;
use crate::output;

/// Recompute a receipt, and say whether it holds
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  isobit generate \"Hello\" --receipt r.json\n  isobit verify r.json --backend wgpu"
)]
pub(crate) struct Verify {
    /// A file from `generate --receipt` or `train --receipt`
    receipt: PathBuf,
    /// Where the model is [default: the path, or the id and commit, that the receipt names]
    #[arg(long)]
    model: Option<PathBuf>,
    /// Where a training run's data is [default: the path that the receipt names]
    #[arg(long, value_name = "F")]
    data: Option<PathBuf>,
    /// Tokens to make room for [default: what the receipt needs]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

impl Verify {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let verification =
            Receipt::verify_file_with(&self.receipt, || self.device.open(), &self.options())?;
        if self.json {
            output::print_line(verification.to_json())?;
        } else {
            output::print_line(&verification.verdict)?;
        }
        Ok(if verification.verdict.holds() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn options(&self) -> VerifyOptions {
        let mut options = VerifyOptions::new()
            .model_options(loading(CompileOptions::new()))
            .on_recompute(|device, model| {
                output::note(format_args!("{device}: recomputing with {}", model.display()));
            });
        if let Some(model) = &self.model {
            options = options.model(model);
        }
        if let Some(data) = &self.data {
            options = options.data(data);
        }
        if let Some(context) = self.context {
            options = options.context(context);
        }
        options
    }
}
