//! Devices.

use std::collections::BTreeMap;
use std::path::PathBuf;

use isobit::extend::Registry;
use isobit::models::ModelOptions;
use isobit::plugins::Plugin;
use isobit::{CompileOptions, DeviceOptions};
use pyo3::prelude::*;

use crate::calls::detached;
use crate::forks::{OnDevice, use_driver};

#[pyclass(frozen, module = "isobit._native")]
pub(crate) struct Device {
    pub(crate) device: OnDevice<isobit::Device>,
    pub(crate) compile: CompileOptions,
    pub(crate) allows_bounded: bool,
    #[pyo3(get)]
    description: String,
}

#[pymethods]
impl Device {
    #[new]
    fn new(
        py: Python<'_>,
        backend: &str,
        options: BTreeMap<String, String>,
        plugins: Vec<PathBuf>,
        allow_bounded: bool,
    ) -> PyResult<Self> {
        detached(py, || {
            let mut registry = Registry::linked()?.clone();
            let has_driver = !plugins.is_empty() || !matches!(backend, "cpu" | "reference");
            if plugins.is_empty() {
                registry.backend(backend)?;
            }
            if has_driver {
                use_driver()?;
            }
            for path in &plugins {
                // SAFETY: the user named this library, to have it run.
                unsafe { Plugin::load(path) }?.add_to(&mut registry)?;
            }
            let mut own = DeviceOptions::new();
            for (name, value) in &options {
                own = own.with(name, value);
            }
            let own = isobit::internal::share_machine(backend, own);
            let device = isobit::Device::open_in(&registry, backend, &own)?;
            Ok(Self {
                description: device.to_string(),
                device: OnDevice::new(device, has_driver),
                compile: CompileOptions::new().allow_bounded(allow_bounded),
                allows_bounded: allow_bounded,
            })
        })
    }
}

impl Device {
    /// Options that compile as this device does, and show a download's progress as the command does.
    pub(crate) fn model_options(&self, context: Option<usize>) -> ModelOptions {
        let options = isobit_cli::loading(self.compile.clone());
        match context {
            Some(tokens) => options.context(tokens),
            None => options,
        }
    }
}

/// The backend, the options and the description of each device that opens.
type Listed = (String, BTreeMap<String, String>, String);

#[pyfunction]
pub(crate) fn list_devices(py: Python<'_>) -> PyResult<Vec<Listed>> {
    detached(py, || {
        use_driver()?;
        let mut listed = Vec::new();
        for status in isobit::Device::list()? {
            let Ok(info) = status.info else { continue };
            let options = status.options.iter().map(|(name, value)| (name.into(), value.into()));
            listed.push((status.backend, options.collect(), info.description().into()));
        }
        Ok(listed)
    })
}
