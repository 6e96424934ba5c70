//! What a caller asks of a verification.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use isobit_core::{Result, ensure};
use isobit_lm::ModelOptions;
use isobit_runtime::Device;

/// What to check of a receipt, and where its model and data are. Errors name these options by the flags of
/// `isobit verify`.
///
/// By default it uses the names in the receipt. A relative path is tried from the current folder, and then from the
/// receipt's. A hub model comes from the hub's cache, and may be downloaded, at the commit that the receipt records.
#[derive(Clone, Default)]
pub struct VerifyOptions {
    pub(crate) model: Option<PathBuf>,
    pub(crate) adapter: Option<PathBuf>,
    pub(crate) data: Option<PathBuf>,
    pub(crate) result: Option<PathBuf>,
    pub(crate) from: Option<PathBuf>,
    pub(crate) to: Option<usize>,
    pub(crate) recomputes: bool,
    pub(crate) context: Option<usize>,
    pub(crate) model_options: ModelOptions,
    pub(crate) on_load: Option<Arc<OnLoad>>,
    on_step: Option<Arc<OnStep>>,
}

type OnLoad = dyn Fn(&Device, &Path) + Send + Sync;
type OnStep = dyn Fn(usize, usize) + Send + Sync;

impl VerifyOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The model that the receipt should be of, named as for [`Model::load`](isobit_lm::Model::load).
    #[must_use]
    pub fn model(self, name: impl Into<PathBuf>) -> Self {
        Self { model: Some(name.into()), ..self }
    }

    /// The folder of the adapter that the receipt's model should have.
    #[must_use]
    pub fn lora_adapter(self, folder: impl Into<PathBuf>) -> Self {
        Self { adapter: Some(folder.into()), ..self }
    }

    /// Another copy of a training run's data, or of an ONNX run's inputs as a NumPy file.
    #[must_use]
    pub fn data(self, path: impl Into<PathBuf>) -> Self {
        Self { data: Some(path.into()), ..self }
    }

    /// Also checks that a folder holds the model that a training run ends with, or that a file holds an ONNX run's
    /// outputs.
    #[must_use]
    pub fn result(self, folder: impl Into<PathBuf>) -> Self {
        Self { result: Some(folder.into()), ..self }
    }

    /// Replays a training run from one of its checkpoints, and not from its first step.
    #[must_use]
    pub fn from_checkpoint(self, path: impl Into<PathBuf>) -> Self {
        Self { from: Some(path.into()), ..self }
    }

    /// Ends the replay of a training run after this step, which counts from the run's start.
    #[must_use]
    pub fn to_step(self, step: usize) -> Self {
        Self { to: Some(step), ..self }
    }

    /// Replays a training run in less memory, by [recomputing activations](isobit_train::TrainOptions::recompute).
    #[must_use]
    pub fn recompute(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// The context to load the model with. The default is [what the receipts need](crate::Receipt::context).
    #[must_use]
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// How the model is loaded and compiled. The context, the adapter and the activations come from the other options
    /// or from each receipt, and not from these options.
    #[must_use]
    pub fn model_options(self, model_options: ModelOptions) -> Self {
        Self { model_options, ..self }
    }

    /// Calls `report` with the device and the model's name, each time that a model has been loaded. The name may be a
    /// receipt's text. The library itself prints nothing.
    #[must_use]
    pub fn on_load(self, report: impl Fn(&Device, &Path) + Send + Sync + 'static) -> Self {
        Self { on_load: Some(Arc::new(report)), ..self }
    }

    /// Calls `report` after each replayed step of a training run, with the steps so far and the steps to replay.
    #[must_use]
    pub fn on_step(self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { on_step: Some(Arc::new(report)), ..self }
    }

    pub(crate) fn report_step(&self, done: usize, total: usize) {
        if let Some(report) = &self.on_step {
            report(done, total);
        }
    }

    /// An error that names any option which an ONNX run cannot use.
    #[cfg(feature = "onnx")]
    pub(crate) fn expect_none_but_for_onnx(&self) -> Result<()> {
        for (flag, is_given) in [
            ("--from", self.from.is_some()),
            ("--to", self.to.is_some()),
            ("--recompute", self.recomputes),
            ("--context", self.context.is_some()),
            ("--lora-adapter", self.adapter.is_some()),
        ] {
            ensure!(!is_given, "the receipt is of an ONNX model, so {flag} does not apply");
        }
        Ok(())
    }

    /// An error that names any option which only a training run can use.
    pub(crate) fn expect_none_for_training(&self) -> Result<()> {
        for (flag, is_given) in [
            ("--data", self.data.is_some()),
            ("--result", self.result.is_some()),
            ("--from", self.from.is_some()),
            ("--to", self.to.is_some()),
            ("--recompute", self.recomputes),
        ] {
            ensure!(!is_given, "the receipt is of a generation, so {flag} does not apply");
        }
        Ok(())
    }
}

impl fmt::Debug for VerifyOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerifyOptions")
            .field("model", &self.model)
            .field("adapter", &self.adapter)
            .field("data", &self.data)
            .field("result", &self.result)
            .field("from", &self.from)
            .field("to", &self.to)
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}
