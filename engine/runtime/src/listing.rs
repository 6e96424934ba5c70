//! Listing the devices of this machine.

use isobit_core::{Backend, DeviceInfo, DeviceOptions, Grade, Registry, Result};

use crate::Device;

/// A device that a backend offers, and whether it opens here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceStatus {
    /// The backend's name.
    pub backend: String,
    /// The options that select this device.
    pub options: DeviceOptions,
    /// Whether the backend has exact kernels. Any bounded ones then run only when they are allowed.
    pub is_exact: bool,
    /// Whether this is the device that the backend opens with no options.
    pub is_default: bool,
    /// What the device is, or why it is unavailable.
    pub info: Result<DeviceInfo>,
}

impl Device {
    /// Every device of the linked backends. Each is opened once, which on a GPU runs its self-test.
    pub fn list() -> Result<Vec<DeviceStatus>> {
        Ok(Self::list_in(Registry::linked()?).collect())
    }

    /// The same for the backends of a registry. A backend's devices are opened when the iterator reaches them.
    pub fn list_in(registry: &Registry) -> impl Iterator<Item = DeviceStatus> {
        registry.backends().flat_map(|backend| devices_of(registry, backend))
    }
}

fn devices_of(registry: &Registry, backend: &dyn Backend) -> Vec<DeviceStatus> {
    let name = backend.name();
    let is_exact = registry
        .kernels()
        .iter()
        .any(|kernel| kernel.backend() == name && kernel.grade() == Grade::Exact);
    let default = Device::open_in(registry, name, &DeviceOptions::new());
    let candidates = backend.devices();
    let is_only_one = candidates.len() == 1;
    let mut devices = Vec::new();
    for options in candidates {
        let device =
            if is_only_one { default.clone() } else { Device::open_in(registry, name, &options) };
        let is_default = match (&device, &default) {
            (Ok(device), Ok(default)) => {
                device.info().description() == default.info().description()
            }
            _ => false,
        };
        let info = device.map(|device| device.info().clone());
        devices.push(DeviceStatus { backend: name.into(), options, is_exact, is_default, info });
    }
    devices
}
