//! A plug-in's own backend.

use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{Backend, DeviceOptions, Driver, Result};

use super::device::LoadedDriver;
use super::{name, required};
use crate::abi::{self, AddOptions, Opaque, Table};
use crate::options::{self, with_options};
use crate::status::check;

pub(super) struct LoadedBackend {
    table: &'static abi::Backend,
    name: String,
}

impl LoadedBackend {
    /// # Safety
    /// The table is as the header says.
    pub(super) unsafe fn new(table: &'static abi::Backend) -> Result<Self> {
        // SAFETY: the caller's duty.
        let name = unsafe { name(table.name, "a backend's name")? };
        required(table.open, "open")
            .map_err(|error| error.about(format_args!("backend `{name}`")))?;
        Ok(Self { table, name })
    }
}

/// The options that `list` adds.
fn collect(list: impl FnOnce(AddOptions, Opaque)) -> Vec<DeviceOptions> {
    unsafe extern "C" fn add(found: Opaque, words: *const abi::Text) {
        // SAFETY: `found` is the vector below, which nothing else uses meanwhile.
        unsafe { (*found.cast::<Vec<DeviceOptions>>()).extend(options::read(words)) };
    }
    let mut found = Vec::new();
    with_standard_mode(|| list(add, (&raw mut found).cast()));
    found
}

impl Backend for LoadedBackend {
    fn name(&self) -> &str {
        &self.name
    }

    fn devices(&self) -> Vec<DeviceOptions> {
        let Some(devices) = self.table.devices else { return vec![DeviceOptions::new()] };
        // SAFETY: `add` takes that list.
        collect(|add, list| unsafe { devices(self.table.data, add, list) })
    }

    fn variations(&self, device: &DeviceOptions) -> Vec<DeviceOptions> {
        let Some(variations) = self.table.variations else { return Vec::new() };
        with_options(device, |words| {
            // SAFETY: `add` takes that list.
            collect(|add, list| unsafe { variations(self.table.data, words, add, list) })
        })
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        let (open, mut table) = (required(self.table.open, "open")?, abi::Device::empty());
        // SAFETY: the options and the table are whole, and then the table is that of an open device.
        unsafe {
            with_options(options, |words| {
                check(|error| open(self.table.data, words, &mut table, error))
            })?;
            Ok(Arc::new(LoadedDriver::new(table)?))
        }
    }
}
