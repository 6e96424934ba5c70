use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use isobit::models::{Model, Receipt, Verdict};
use isobit::{CompileOptions, Result};
use serde_json::json;

use crate::options::{DeviceArgs, loading};
use crate::output;

/// Recompute a receipt, and say whether it holds
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  isobit generate \"Hello\" --receipt r.json\n  isobit verify r.json --backend wgpu"
)]
pub(crate) struct Verify {
    /// A file from `generate --receipt` or `train --receipt`
    receipt: PathBuf,
    /// Where the model is [default: the id or path that the receipt names]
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
        let receipt = Receipt::read(&self.receipt)?;
        let (verdict, seconds) = receipt
            .unverifiable()
            .map_or_else(|| self.recompute(&receipt), |verdict| Ok((verdict, 0.0)))?;
        let (holds, cause) = match &verdict {
            Verdict::Differs { cause, .. } => (false, Some(cause.to_string())),
            other => (matches!(other, Verdict::Holds { .. }), None),
        };
        if self.json {
            output::print_line(json!({
                "holds": holds,
                "verifiable": receipt.unverifiable().is_none(),
                "cause": cause,
                "step": verdict.step(),
                "message": verdict.to_string(),
                "seconds": seconds,
            }))?;
        } else {
            output::print_line(verdict)?;
        }
        Ok(if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn recompute(&self, receipt: &Receipt) -> Result<(Verdict, f64)> {
        let (name, device) =
            (self.model.as_deref().unwrap_or(receipt.model().as_ref()), self.device.open()?);
        let options = loading(CompileOptions::new());
        let options = match self.context {
            Some(context) => options.context(context),
            None => options.context_up_to(receipt.context()),
        };
        let hint = |error: isobit::Error| match self.model {
            None => isobit::Error::new(
                error.kind(),
                format!("{error}; --model says where the receipt's model is"),
            ),
            Some(_) => error,
        };
        let (model, start) =
            (Model::load_with(name, &device, &options).map_err(hint)?, Instant::now());
        output::note(format_args!("{device}: recomputing with {}", name.display()));
        Ok((receipt.verify(&model, self.data.as_deref())?, start.elapsed().as_secs_f64()))
    }
}
