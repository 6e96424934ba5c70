//! A plug-in's open device, its memory and its meter.

use std::sync::Arc;

use isobit_core::float::with_standard_mode;
use isobit_core::{
    Buffer, DeviceInfo, Driver, EnergyCounter, Executable, Hardware, Launch, Result, Usage,
};

use super::executable::PluginExecutable;
use super::required;
use crate::abi::{self, Opaque};
use crate::status::check;

/// Everything made from it holds it, so it closes last.
pub(super) struct Device {
    pub(super) table: abi::Device,
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Some(close) = self.table.close {
            // SAFETY: nothing that was made from it is left.
            with_standard_mode(|| unsafe { close(self.table.state) });
        }
    }
}

pub(super) struct LoadedDriver {
    pub(super) device: Arc<Device>,
    info: DeviceInfo,
}

impl LoadedDriver {
    /// # Safety
    /// `open` filled the table, and succeeded.
    pub(super) unsafe fn new(table: abi::Device) -> Result<Self> {
        let device = Arc::new(Device { table });
        let table = &device.table;
        for (name, is_given) in [
            ("allocate", table.allocate.is_some()),
            ("deallocate", table.deallocate.is_some()),
            ("write", table.write.is_some()),
            ("read", table.read.is_some()),
            ("link", table.link.is_some()),
            ("unlink", table.unlink.is_some()),
            ("submit", table.submit.is_some()),
        ] {
            required(is_given.then_some(()), name)?;
        }
        // SAFETY: the caller's duty.
        let description = unsafe { abi::text(table.description, "the device's description")? };
        let mut lines = description.lines().map(|line| line.replace(char::is_control, "\u{fffd}"));
        let mut info = DeviceInfo::new(lines.next().unwrap_or_default());
        info = lines.fold(info, DeviceInfo::with_detail);
        if table.cpu_threads > 0 {
            info = info.on(Hardware::cpu(table.cpu_threads));
        }
        if !table.meter.is_null() {
            // SAFETY: the caller's duty. The counter holds the device open.
            let (table, name) = unsafe {
                (
                    abi::table(table.meter)?,
                    super::name(abi::table(table.meter)?.name, "the meter's name")?,
                )
            };
            info =
                info.with_energy_counter(Arc::new(Counter { table, name, device: device.clone() }));
        }
        Ok(Self { device, info })
    }
}

impl Driver for LoadedDriver {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn allocate(&self, bytes: usize, usage: Usage) -> Result<Arc<dyn Buffer>> {
        let (table, mut handle) = (&self.device.table, std::ptr::null_mut());
        let (allocate, usage) =
            (required(table.allocate, "allocate")?, abi::number(&abi::USAGES, usage));
        // SAFETY: the device is open.
        check(|error| unsafe { allocate(table.state, bytes, usage, &mut handle, error) })?;
        Ok(Arc::new(Memory { handle, device: self.device.clone() }))
    }

    fn link(&self, launches: Vec<Launch>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(PluginExecutable::link(&self.device, launches)?))
    }
}

pub(super) struct Memory {
    pub(super) handle: Opaque,
    device: Arc<Device>,
}

// SAFETY: the handle is only ever passed back, and the header lets any thread do that.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Buffer for Memory {
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (write, device) =
            (required(self.device.table.write, "write")?, self.device.table.state);
        // SAFETY: the caller's duties are the header's promises.
        check(|error| unsafe {
            write(device, self.handle, offset, bytes.as_ptr().cast(), bytes.len(), error)
        })
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (read, device) = (required(self.device.table.read, "read")?, self.device.table.state);
        // SAFETY: as above.
        check(|error| unsafe {
            read(device, self.handle, offset, bytes.as_mut_ptr().cast(), bytes.len(), error)
        })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(deallocate) = self.device.table.deallocate {
            // SAFETY: steps hold their buffers, so none uses it.
            with_standard_mode(|| unsafe { deallocate(self.device.table.state, self.handle) });
        }
    }
}

struct Counter {
    /// It lasts as long as `device`.
    table: &'static abi::Meter,
    name: String,
    device: Arc<Device>,
}

impl EnergyCounter for Counter {
    fn name(&self) -> &str {
        &self.name
    }

    fn read(&self) -> Result<u64> {
        let (read, mut microjoules) = (required(self.table.read, "read")?, 0);
        // SAFETY: the device is open.
        check(|error| unsafe { read(self.device.table.state, &mut microjoules, error) })
            .map(|()| microjoules)
    }

    fn range(&self) -> Option<u64> {
        Some(self.table.range).filter(|&range| range > 0)
    }

    fn is_modelled(&self) -> bool {
        self.table.is_modelled != 0
    }
}
