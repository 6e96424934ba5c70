//! Opening the devices that a suite checks.

use isobit_core::{Backend, DeviceOptions, ErrorKind, Reason, Registry, Result};
use isobit_runtime::Device;

use super::Suite;
use super::replay::device_command;
use crate::{Failure, Outcome, Status};

/// An open device under test.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) name: String,
    pub(super) device: Device,
    /// The same device opened in ways that must not matter.
    pub(super) variations: Vec<Device>,
}

type Open = fn(&Registry, &str, &DeviceOptions) -> Result<Device>;

impl Target {
    pub(super) fn open(
        name: &str,
        registry: &Registry,
        backend: &dyn Backend,
        options: &DeviceOptions,
        open: Open,
    ) -> Result<Self> {
        let device = open(registry, backend.name(), options)?;
        let mut variations = Vec::new();
        for variation in backend.variations(options) {
            variations.push(open(registry, backend.name(), &variation)?);
        }
        Ok(Self { name: name.into(), device, variations })
    }
}

impl Suite {
    /// The devices that open, and an outcome for each that is absent or fails its self-test.
    pub(super) fn open(&self, registry: &Registry) -> Result<(Vec<Target>, Vec<Outcome>)> {
        let mut backends = Vec::new();
        for name in &self.backends {
            backends.push(registry.backend(name)?);
        }
        if backends.is_empty() {
            backends.extend(registry.backends());
        }
        let mut targets = Vec::new();
        let mut outcomes = Vec::new();
        for backend in backends {
            targets.extend(self.open_backend(registry, backend, &mut outcomes)?);
        }
        Ok((targets, outcomes))
    }

    fn open_backend(
        &self,
        registry: &Registry,
        backend: &dyn Backend,
        outcomes: &mut Vec<Outcome>,
    ) -> Result<Vec<Target>> {
        let wanted = self.options.get(backend.name()).cloned().unwrap_or_default();
        let mut targets = Vec::new();
        let mut absence = None;
        let mut is_present = false;
        for (name, options) in devices_of(backend, &wanted) {
            let open = |open| Target::open(&name, registry, backend, &options, open);
            match open(Device::open_in) {
                Ok(target) => targets.push(target),
                Err(error) if error.reason() == Some(&Reason::WrongResults) => {
                    is_present = true;
                    let mut detail = error.to_string();
                    // The other rows then show which of its kernels are wrong.
                    match open(Device::open_untested) {
                        Ok(target) => targets.push(target),
                        Err(error) => {
                            detail += &format!("; it does not open untested either: {error}")
                        }
                    }
                    let replay = device_command(registry, backend.name(), &options, []);
                    let failure = Failure::new("", "self-test", detail, replay);
                    outcomes.push(Outcome::failed(&name, "self-test", failure));
                }
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    outcomes.push(Outcome::new(
                        &name,
                        "device",
                        Status::Skipped(error.to_string()),
                    ));
                    absence = Some(error);
                }
                Err(error) => return Err(error),
            }
        }
        let was_asked_for = !self.backends.is_empty() || wanted != DeviceOptions::new();
        match absence {
            Some(error) if was_asked_for && targets.is_empty() && !is_present => Err(error),
            _ => Ok(targets),
        }
    }
}

/// The name and the options of each of a backend's devices that agrees with `wanted`.
fn devices_of(backend: &dyn Backend, wanted: &DeviceOptions) -> Vec<(String, DeviceOptions)> {
    let mut devices = backend.devices();
    devices.retain(|device| {
        wanted.iter().all(|(key, value)| device.get(key).is_none_or(|own| own == value))
    });
    if devices.is_empty() {
        // Opening it gives the backend's own account of what is wrong.
        devices.push(DeviceOptions::new());
    }
    let mut named = Vec::new();
    for mut options in devices {
        let mut name = backend.name().to_string();
        for (_, value) in options.iter() {
            name += &format!(" {value}");
        }
        for (key, value) in wanted.iter() {
            options = options.with(key, value);
        }
        named.push((name, options));
    }
    named
}
