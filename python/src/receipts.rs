//! Receipts and their verdicts.

use std::path::PathBuf;

use isobit::models::{Verification, VerifyOptions};
use pyo3::prelude::*;

use crate::calls::detached;
use crate::device::Device;
use crate::model::LanguageModel;

#[pyclass(frozen, module = "isobit._native")]
pub(crate) struct Receipt(pub(crate) isobit::models::Receipt);

/// A verdict's JSON and its text.
type Verdict = (String, String);

fn verdict(verification: Verification) -> Verdict {
    (verification.to_json(), verification.to_string())
}

#[pymethods]
impl Receipt {
    #[new]
    fn new(py: Python<'_>, json: &str) -> PyResult<Self> {
        detached(py, || {
            isobit::models::Receipt::from_json(json).map_err(|error| error.about("the text"))
        })
        .map(Self)
    }

    #[staticmethod]
    fn read(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        detached(py, || isobit::models::Receipt::read(path)).map(Self)
    }

    fn write(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.0.write(isobit::models::Receipt::output_file(&path)?.path()))
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn verify_with(&self, py: Python<'_>, model: &LanguageModel) -> PyResult<Verdict> {
        detached(py, || {
            self.0.verify_with(&model.loaded.get()?.model, &VerifyOptions::new()).map(verdict)
        })
    }
}

#[derive(FromPyObject)]
pub(crate) enum ReceiptOrPath {
    Receipt(Py<Receipt>),
    Path(PathBuf),
}

/// The flags of `isobit verify`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Settings {
    model: Option<PathBuf>,
    lora_adapter: Option<PathBuf>,
    recompute: bool,
    data: Option<PathBuf>,
    result: Option<PathBuf>,
    from_checkpoint: Option<PathBuf>,
    to_step: Option<usize>,
}

#[pyfunction]
pub(crate) fn verify(
    py: Python<'_>,
    receipt: ReceiptOrPath,
    device: &Device,
    settings: Settings,
) -> PyResult<Verdict> {
    let mut options =
        VerifyOptions::new().model_options(isobit_cli::loading(isobit::CompileOptions::new()));
    if let Some(model) = settings.model {
        options = options.model(model);
    }
    options = options.recompute(settings.recompute);
    if let Some(folder) = settings.lora_adapter {
        options = options.lora_adapter(folder);
    }
    if let Some(data) = settings.data {
        options = options.data(data);
    }
    if let Some(result) = settings.result {
        options = options.result(result);
    }
    if let Some(checkpoint) = settings.from_checkpoint {
        options = options.from_checkpoint(checkpoint);
    }
    if let Some(step) = settings.to_step {
        options = options.to_step(step);
    }
    let verification = detached(py, || {
        if device.allows_bounded {
            return Err(isobit::Error::invalid(
                "only exact kernels can verify a receipt; give a device without `allow_bounded`",
            ));
        }
        let device = device.device.get()?;
        match &receipt {
            ReceiptOrPath::Receipt(receipt) => receipt.get().0.verify_on(device, &options),
            ReceiptOrPath::Path(path) => {
                isobit::models::Receipt::verify_file(path, device, &options)
            }
        }
    })?;
    Ok(verdict(verification))
}
