//! Where meters are looked for.

use std::path::PathBuf;

use isobit_core::Result;

use crate::EnergyModel;

/// Where to find counters, and how to estimate without them. What is not set comes from the environment.
#[derive(Clone, Debug, Default)]
pub struct MeterOptions {
    powercap: Option<PathBuf>,
    nvml: Option<PathBuf>,
    powermetrics: Option<PathBuf>,
    model: Option<EnergyModel>,
}

fn or_variable(given: &Option<PathBuf>, name: &str) -> Option<PathBuf> {
    given
        .clone()
        .or_else(|| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from))
}

impl MeterOptions {
    /// The environment's settings, or else the system's own places.
    pub fn new() -> Self {
        Self::default()
    }

    /// The folder of RAPL zones, in place of `ISOBIT_POWERCAP` or `/sys/class/powercap`.
    #[must_use]
    pub fn powercap(self, folder: impl Into<PathBuf>) -> Self {
        Self { powercap: Some(folder.into()), ..self }
    }

    /// NVIDIA's management library, in place of `ISOBIT_NVML` or the system's.
    #[must_use]
    pub fn nvml(self, library: impl Into<PathBuf>) -> Self {
        Self { nvml: Some(library.into()), ..self }
    }

    /// A file that `powermetrics` is writing, in place of `ISOBIT_POWERMETRICS` or starting it as root.
    #[must_use]
    pub fn powermetrics(self, file: impl Into<PathBuf>) -> Self {
        Self { powermetrics: Some(file.into()), ..self }
    }

    /// The estimate's coefficients, in place of the file `ISOBIT_ENERGY_MODEL` or the defaults.
    #[must_use]
    pub fn model(self, model: EnergyModel) -> Self {
        Self { model: Some(model), ..self }
    }

    pub(crate) fn powercap_folder(&self) -> Option<PathBuf> {
        or_variable(&self.powercap, "ISOBIT_POWERCAP")
    }

    pub(crate) fn nvml_library(&self) -> Option<PathBuf> {
        or_variable(&self.nvml, "ISOBIT_NVML")
    }

    pub(crate) fn powermetrics_file(&self) -> Option<PathBuf> {
        // A folder that was set outranks the environment.
        or_variable(&self.powermetrics, "ISOBIT_POWERMETRICS")
            .filter(|_| self.powermetrics.is_some() || self.powercap.is_none())
    }

    pub(crate) fn energy_model(&self) -> Result<EnergyModel> {
        let file = || or_variable(&None, "ISOBIT_ENERGY_MODEL").map(EnergyModel::read);
        self.model.clone().map(Ok).or_else(file).unwrap_or_else(|| Ok(EnergyModel::default()))
    }
}
