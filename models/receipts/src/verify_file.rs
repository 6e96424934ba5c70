//! Verifying a receipt's file: finding the model and the data that it names, and loading them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use isobit_core::{Error, Result};
use isobit_lm::{Model, ModelOptions};
use isobit_runtime::Device;
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::{Receipt, Verdict};

/// Where [`Receipt::verify_file`] finds a receipt's model and data. Errors name these options by the flags of
/// `isobit verify`.
///
/// By default it uses the names in the receipt. A relative path is tried from the current folder, and then from the
/// receipt's. A hub model may be downloaded, at the commit that the receipt records.
#[derive(Clone, Default)]
pub struct VerifyOptions {
    model: Option<PathBuf>,
    data: Option<PathBuf>,
    context: Option<usize>,
    model_options: ModelOptions,
    on_recompute: Option<Arc<OnRecompute>>,
}

type OnRecompute = dyn Fn(&Device, &Path) + Send + Sync;

impl VerifyOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Another copy of the model, named as for [`Model::load`].
    #[must_use]
    pub fn model(self, name: impl Into<PathBuf>) -> Self {
        Self { model: Some(name.into()), ..self }
    }

    /// Another copy of a training run's data.
    #[must_use]
    pub fn data(self, path: impl Into<PathBuf>) -> Self {
        Self { data: Some(path.into()), ..self }
    }

    /// The context to load the model with. The default is [what the receipt needs](Receipt::context).
    #[must_use]
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// How the model is loaded and compiled. The context comes from [`Self::context`], and not from these options.
    #[must_use]
    pub fn model_options(self, model_options: ModelOptions) -> Self {
        Self { model_options, ..self }
    }

    /// Calls `report` with the device and the model's name, once the model is loaded and before it recomputes anything.
    /// The library itself prints nothing.
    #[must_use]
    pub fn on_recompute(self, report: impl Fn(&Device, &Path) + Send + Sync + 'static) -> Self {
        Self { on_recompute: Some(Arc::new(report)), ..self }
    }

    /// The name to load. The receipt's own hub id means the commit that it recorded, unless a folder has that path.
    fn find_model(&self, receipt: &Receipt, receipt_path: &Path) -> PathBuf {
        let recorded = Path::new(receipt.unpinned_model());
        let elsewhere = self.model.clone().or_else(|| beside_receipt(receipt_path, recorded));
        match elsewhere {
            Some(name) if name != recorded => name,
            _ if recorded.exists() => recorded.into(),
            _ => receipt.model().into(),
        }
    }

    /// The data's path, if it is not the one that the receipt names.
    fn find_data(&self, receipt: &Receipt, receipt_path: &Path) -> Result<Option<PathBuf>> {
        match (&self.data, receipt.data()) {
            (Some(_), None) => {
                Err(Error::io(receipt_path, "is of a generation, so --data does not apply"))
            }
            (Some(given), Some(_)) => Ok(Some(given.clone())),
            (None, Some(recorded)) => Ok(beside_receipt(receipt_path, Path::new(recorded))),
            (None, None) => Ok(None),
        }
    }

    fn load_model(&self, name: &Path, receipt: &Receipt, device: &Device) -> Result<Model> {
        let options = self.model_options.clone().for_receipts(true);
        let options = match self.context {
            Some(tokens) => options.context(tokens),
            None => options.context_up_to(receipt.context()),
        };
        Model::load_with(name, device, &options).map_err(|error| match self.model {
            Some(_) => error,
            None => error.with_remedy("--model says where the receipt's model is"),
        })
    }
}

/// If a recorded path leads nowhere from the current folder, where it leads from the receipt's.
fn beside_receipt(receipt_path: &Path, recorded: &Path) -> Option<PathBuf> {
    if recorded.exists() {
        return None;
    }
    let moved = receipt_path.parent()?.join(recorded);
    moved.exists().then_some(moved)
}

impl fmt::Debug for VerifyOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerifyOptions")
            .field("model", &self.model)
            .field("data", &self.data)
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}

/// What [`Receipt::verify_file`] found. In JSON it is what `isobit verify --json` prints.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// Whether the receipt holds, and if not why.
    pub verdict: Verdict,
    /// The time that recomputing took, without loading the model.
    pub seconds: f64,
}

impl Verification {
    /// The verification as one line of JSON.
    pub fn to_json(&self) -> String {
        // Strings, numbers and a map with string keys cannot fail.
        serde_json::to_string(self).unwrap_or_default()
    }
}

impl Serialize for Verification {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let verdict = &self.verdict;
        let cause = match verdict {
            Verdict::Differs { cause, .. } => Some(cause.to_string()),
            _ => None,
        };
        let object = json!({
            "holds": verdict.holds(),
            "verifiable": !matches!(verdict, Verdict::Unverifiable { .. }),
            "finished": matches!(verdict, Verdict::Holds { finished: true, .. }),
            "cause": cause,
            "step": verdict.step(),
            "message": verdict.to_string(),
            "seconds": self.seconds,
        });
        object.serialize(serializer)
    }
}

impl Receipt {
    /// Reads a receipt's file, finds and loads its model and data, and [verifies](Self::verify) it on a device. This is
    /// what `isobit verify` runs.
    pub fn verify_file(
        path: impl AsRef<Path>,
        device: &Device,
        options: &VerifyOptions,
    ) -> Result<Verification> {
        Self::verify_file_with(path, || Ok(device.clone()), options)
    }

    /// Like [`Self::verify_file`], but opens the device only if there is something to recompute. A file that is not a
    /// receipt needs none, and nor does the receipt of a [bounded run](Self::unverifiable).
    pub fn verify_file_with(
        path: impl AsRef<Path>,
        open_device: impl FnOnce() -> Result<Device>,
        options: &VerifyOptions,
    ) -> Result<Verification> {
        let path = path.as_ref();
        let receipt = Self::read(path)?;
        if let Some(verdict) = receipt.unverifiable() {
            return Ok(Verification { verdict, seconds: 0.0 });
        }
        let data = options.find_data(&receipt, path)?;
        let name = options.find_model(&receipt, path);
        let device = open_device()?;
        let model = options.load_model(&name, &receipt, &device)?;
        if let Some(report) = &options.on_recompute {
            report(&device, &name);
        }
        let start = Instant::now();
        let verdict = receipt.verify(&model, data.as_deref())?;
        Ok(Verification { verdict, seconds: start.elapsed().as_secs_f64() })
    }
}
