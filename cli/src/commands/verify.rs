use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use isobit::models::{Model, Receipt, Verdict};
use isobit::{CompileOptions, Error, Result};
use serde_json::json;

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
                "finished": matches!(verdict, Verdict::Holds { finished: true, .. }),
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

    /// A relative path that is not there from here, but is from the receipt's folder.
    fn beside(&self, path: &str) -> Option<PathBuf> {
        Some(self.receipt.parent()?.join(path))
            .filter(|moved| !Path::new(path).exists() && moved.exists())
    }

    /// The receipt's own hub id means the commit that it recorded, unless a folder has that path.
    fn find_model(&self, receipt: &Receipt) -> PathBuf {
        let recorded = Path::new(receipt.model_name());
        let given = self.model.clone().or_else(|| self.beside(receipt.model_name()));
        match given {
            Some(given) if given != recorded => given,
            _ if recorded.exists() => recorded.into(),
            _ => receipt.model().into(),
        }
    }

    fn recompute(&self, receipt: &Receipt) -> Result<(Verdict, f64)> {
        if self.data.is_some() && receipt.data().is_none() {
            return Err(Error::io(&self.receipt, "is of a generation, so --data does not apply"));
        }
        let name = &self.find_model(receipt);
        let (data, device) = (
            self.data.clone().or(receipt.data().and_then(|data| self.beside(data))),
            self.device.open()?,
        );
        let options = loading(CompileOptions::new()).for_receipts(true);
        let options = match self.context {
            Some(context) => options.context(context),
            None => options.context_up_to(receipt.context()),
        };
        let hint = |error: Error| match self.model {
            None => Error::new(
                error.kind(),
                format!("{error}; --model says where the receipt's model is"),
            ),
            Some(_) => error,
        };
        let (model, start) =
            (Model::load_with(name, &device, &options).map_err(hint)?, Instant::now());
        output::note(format_args!("{device}: recomputing with {}", name.display()));
        Ok((receipt.verify(&model, data.as_deref())?, start.elapsed().as_secs_f64()))
    }
}
