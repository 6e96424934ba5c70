//! The `verify` command.

use std::path::PathBuf;
use std::process::ExitCode;

use isobit::models::{FileVerification, Receipt, VerifyOptions};
use isobit::{CompileOptions, Error, Result};

use crate::device_options::DeviceArgs;
use crate::options::{loading, progress_bar};
use crate::output;

/// Recompute receipts, and say whether they hold and what that covers
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  isobit generate \"Hello\" --receipt r.json\n  isobit verify r.json --backend wgpu\n  \
isobit verify run.json --from tuned/checkpoint-900.isobit --result tuned"
)]
pub(crate) struct Verify {
    /// Files from the --receipt of `generate`, `train` or `run`, or folders of them
    #[arg(required = true, value_name = "RECEIPT")]
    receipts: Vec<PathBuf>,
    /// The model that they should be of, such as hf://OWNER/NAME [default: the one that each names]
    #[arg(long)]
    model: Option<PathBuf>,
    /// The adapter that they should be of [default: the one that each names, or with --model none]
    #[arg(long, value_name = "DIR")]
    lora_adapter: Option<PathBuf>,
    /// Where a training run's data is [default: the path that the receipt names], or your copy of an ONNX run's inputs
    #[arg(long, value_name = "F")]
    data: Option<PathBuf>,
    /// Also check that this folder holds the model that a training run ends with, or this file an ONNX run's outputs
    #[arg(long, value_name = "PATH")]
    result: Option<PathBuf>,
    /// Replay a training run from this checkpoint of its own [default: its first step]
    #[arg(long, value_name = "CHECKPOINT")]
    from: Option<PathBuf>,
    /// Replay a training run up to this step [default: its last]
    #[arg(long, value_name = "STEP")]
    to: Option<usize>,
    /// Replay a training run in less memory, by recomputing activations
    #[arg(long)]
    recompute: bool,
    /// Tokens to make room for [default: what the receipts need]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Print a line of JSON for each receipt
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// How many receipts had each outcome.
#[derive(Default)]
struct Tally {
    held: usize,
    failed: usize,
    without_verdict: usize,
}

impl Verify {
    pub(crate) fn run(self) -> Result<ExitCode> {
        if self.device.allow_bounded {
            return Err(Error::invalid(
                "only exact kernels can verify a receipt; leave out --allow-bounded",
            ));
        }
        let options = self.options();
        let verifications = Receipt::verify_files(&self.receipts, || self.device.open(), &options)?;
        let is_one_file = matches!(&self.receipts[..], [path] if !path.is_dir());
        let mut tally = Tally::default();
        for found in verifications {
            match &found.result {
                Ok(verification) if verification.verdict.holds() => tally.held += 1,
                Ok(_) => tally.failed += 1,
                Err(error) if is_one_file => return Err(error.clone()),
                Err(error) => {
                    output::note(format_args!("error: {error}"));
                    tally.without_verdict += 1;
                }
            }
            self.print(&found, is_one_file)?;
        }

        let Tally { held, failed, without_verdict } = tally;
        if !is_one_file && !self.json {
            let total = held + failed + without_verdict;
            output::print_line(format_args!(
                "of {total} receipts, {held} hold, {failed} do not, and {without_verdict} could not be checked"
            ))?;
        }
        Ok(ExitCode::from(if without_verdict > 0 { 2 } else { u8::from(failed > 0) }))
    }

    fn print(&self, found: &FileVerification, is_one_file: bool) -> Result<()> {
        match &found.result {
            _ if self.json => output::print_line(found.to_json()),
            Ok(verification) if is_one_file => output::print_line(verification),
            Ok(verification) => output::print_line(format_args!("{verification}\n")),
            Err(_) => Ok(()),
        }
    }

    fn options(&self) -> VerifyOptions {
        let bar = progress_bar("step {pos}/{len} {wide_bar} {eta} left");
        let mut options = VerifyOptions::new()
            .recompute(self.recompute)
            .model_options(loading(CompileOptions::new()))
            .on_load(|device, model| {
                output::note(format_args!("{device}: recomputing with {model:?}"))
            })
            .on_step(move |done, total| {
                if done == 1 {
                    bar.reset();
                    bar.set_length(total as u64);
                }
                bar.set_position(done as u64);
                if done == total {
                    bar.finish_and_clear();
                }
            });
        if let Some(model) = &self.model {
            options = options.model(model);
        }
        if let Some(folder) = &self.lora_adapter {
            options = options.lora_adapter(folder);
        }
        if let Some(data) = &self.data {
            options = options.data(data);
        }
        if let Some(folder) = &self.result {
            options = options.result(folder);
        }
        if let Some(checkpoint) = &self.from {
            options = options.from_checkpoint(checkpoint);
        }
        if let Some(step) = self.to {
            options = options.to_step(step);
        }
        if let Some(context) = self.context {
            options = options.context(context);
        }
        options
    }
}
