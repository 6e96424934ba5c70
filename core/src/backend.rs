//! Families of devices, and opening one.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::{Driver, EnergyCounter, Error, Hardware, Kernel, Result};

/// A family of devices that share kernels.
pub trait Backend: Send + Sync {
    /// The name that `--backend` takes. No built-in backend will ever have a `-` in its name.
    fn name(&self) -> &str;

    /// The options that open each distinct device, including those that this machine lacks.
    fn devices(&self) -> Vec<DeviceOptions> {
        vec![DeviceOptions::new()]
    }

    /// Other ways to open `device` that must not change a bit, such as thread counts.
    fn variations(&self, _device: &DeviceOptions) -> Vec<DeviceOptions> {
        Vec::new()
    }

    /// Opens a device. A device that this machine lacks is an [`ErrorKind::Unavailable`] error.
    ///
    /// The calling thread is in the standard floating-point mode, so threads that it starts are too.
    ///
    /// [`ErrorKind::Unavailable`]: crate::ErrorKind::Unavailable
    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>>;

    /// Opens a device without its self-test, after [`Self::open`] has refused it with [`Reason::WrongResults`]. The
    /// conformance suite then finds which kernels are wrong.
    ///
    /// [`Reason::WrongResults`]: crate::Reason::WrongResults
    #[doc(hidden)]
    fn open_untested(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        self.open(options)
    }

    /// Opens a driver that needs no hardware, whose steps can be [exported](crate::Executable::export) but not run.
    fn open_for_export(&self, _options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Err(Error::unsupported("it generates no code to export"))
    }

    /// Kernels that are registered with the backend. This suits kernels that are made at run time.
    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        Vec::new()
    }
}

impl fmt::Debug for dyn Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Named settings for opening a device. A backend refuses any setting that it does not know.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceOptions(BTreeMap<String, String>);

impl DeviceOptions {
    /// The backend's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds or replaces a setting. `cpu` knows `threads` and `isa`, `wgpu` knows `adapter` and
    /// `arithmetic`, and `cuda` knows `device`.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.0.insert(name.into(), value.to_string());
        self
    }

    /// The value of a setting, if it was given.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Each name and value, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// An error if any setting is not among `known`.
    pub fn expect_only(&self, known: &[&str]) -> Result<()> {
        let Some(name) = self.0.keys().find(|name| !known.contains(&name.as_str())) else {
            return Ok(());
        };
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        Err(Error::invalid(format!("there is no option `{name}`; it has {known}")))
    }
}

/// A description of an open device, and of how to meter its energy.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    description: String,
    details: Vec<String>,
    hardware: Hardware,
    counter: Option<Arc<dyn EnergyCounter>>,
}

impl DeviceInfo {
    /// A device described in a few words, such as `avx2, 2 threads`.
    pub fn new(description: impl Into<String>) -> Self {
        Self {
            description: description.into(),
            details: Vec::new(),
            hardware: Hardware::Other,
            counter: None,
        }
    }

    /// Names the hardware that runs the device's launches, which decides the energy meter that is read.
    #[must_use]
    pub fn on(self, hardware: Hardware) -> Self {
        Self { hardware, ..self }
    }

    /// Gives the device an energy counter of its own. The host's energy is added, unless the hardware is the CPU.
    #[must_use]
    pub fn with_energy_counter(self, counter: Arc<dyn EnergyCounter>) -> Self {
        Self { counter: Some(counter), ..self }
    }

    /// The hardware that runs the device's launches.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// The device's own energy counter, if it has one.
    pub fn energy_counter(&self) -> Option<&Arc<dyn EnergyCounter>> {
        self.counter.as_ref()
    }

    /// Adds a line about the device, such as how it computes and why.
    #[must_use]
    pub fn with_detail(mut self, line: impl Into<String>) -> Self {
        self.details.push(line.into());
        self
    }

    /// The lines that [`Self::with_detail`] added.
    pub fn details(&self) -> &[String] {
        &self.details
    }

    /// The device in a few words.
    pub fn description(&self) -> &str {
        &self.description
    }
}
