//! Initialisation, devices and contexts.

use std::ffi::c_char;

use super::{Handle, Out, context_outside_capture, give};
use crate::driver::Driver;
use crate::error::{Result, error, require};
use crate::kernel::Space;
use crate::machine::{MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::settings::EmulatorSettings;

pub(super) const NAME: &str = "isobit PTX emulator";

pub(super) fn pci_address(device: u32) -> String {
    format!("0000:{:02X}:00.0", 0x0a + device)
}

export! {
    /// Starts the driver. The first call reads the environment.
    fn cuInit(flags: u32) {
        require!(flags == 0, InvalidValue, "cuInit's flags must be zero");
        require!(Driver::start()?.settings.devices > 0, NoDevice, "there is no CUDA device");
        Ok(())
    }

    /// Gives the driver's version, even before `cuInit`.
    fn cuDriverGetVersion(version: Out<i32>) {
        give(version, || match Driver::started() {
            Some(driver) => Ok(driver.settings.driver_version as i32),
            None => Ok(EmulatorSettings::from_environment()?.driver_version as i32),
        })
    }

    /// Gives the number of devices.
    fn cuDeviceGetCount(count: Out<i32>) {
        give(count, || Ok(Driver::get()?.settings.devices.into()))
    }

    /// Gives the device with this ordinal.
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        give(device, || Driver::get()?.device(ordinal).map(|_| ordinal))
    }

    /// Writes the device's name, cut to fit.
    fn cuDeviceGetName(name: *mut c_char, capacity: i32, device: i32) {
        settings_of(device)?;
        require!(!name.is_null() && capacity > 0, InvalidValue, "there is no room for the name");
        // SAFETY: the caller gives a buffer of this capacity.
        unsafe { write_text(NAME, name, capacity as usize) };
        Ok(())
    }

    /// Writes the device's PCI address, cut to fit.
    fn cuDeviceGetPCIBusId(address: *mut c_char, capacity: i32, device: i32) {
        settings_of(device)?;
        require!(!address.is_null() && capacity > 0, InvalidValue, "there is no room for the address");
        // SAFETY: the caller gives a buffer of this capacity.
        unsafe { write_text(&pci_address(device as u32), address, capacity as usize) };
        Ok(())
    }

    /// Gives one of the device's attributes.
    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) {
        give(value, || Ok(attribute_value(attribute, settings_of(device)?)? as i32))
    }

    /// Gives the size of the device's memory.
    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        give(bytes, || Ok(settings_of(device)?.memory))
    }

    /// Retains the device's primary context, without making it current.
    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) {
        give(context, || Driver::get()?.retain(device))
    }

    /// Releases the primary context. The last release destroys it, with all it owns and its fault.
    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        Driver::get()?.release(device)
    }

    /// Sets the calling thread's context, or clears it if null.
    fn cuCtxSetCurrent(context: Handle) {
        Driver::get()?.set_current(context)
    }

    /// Gives the calling thread's context, or null.
    fn cuCtxGetCurrent(context: Out<Handle>) {
        give(context, || Ok(Driver::get()?.current_handle()))
    }

    /// Reports any kernel's fault.
    fn cuCtxSynchronize() {
        context_outside_capture("synchronising")?.synchronize()
    }
}

fn settings_of(device: i32) -> Result<&'static EmulatorSettings> {
    let driver = Driver::get()?;
    driver.device(device).map(|_| &driver.settings)
}

/// The numbers are those of `CUdevice_attribute`.
fn attribute_value(attribute: u32, settings: &EmulatorSettings) -> Result<u32> {
    Ok(match attribute {
        1 | 39 => MAX_THREADS, // per block and per multiprocessor
        2..=4 => MAX_BLOCK[attribute as usize - 2],
        5..=7 => MAX_GRID[attribute as usize - 5],
        8 | 81 | 97 => Space::MAX_SHARED_BYTES as u32, // per block, per multiprocessor and opt-in
        10 => 32,                                      // warp size
        12 | 82 => 65536,                              // registers per block and multiprocessor
        16 => 4,                                       // multiprocessors
        17 | 18 | 20 | 115 => 0, // time limit, integrated, compute mode and memory pools
        19 | 31 | 41 => 1,       // maps host memory, concurrent kernels and unified addressing
        75 => settings.capability / 10,
        76 => settings.capability % 10,
        _ => return Err(error!(InvalidValue, "attribute {attribute} is not emulated")),
    })
}

/// Writes as much of the text as fits before a terminating zero, and gives that length.
///
/// # Safety
///
/// The buffer must have room for `capacity` bytes, which must not be zero.
pub(super) unsafe fn write_text(text: &str, buffer: *mut c_char, capacity: usize) -> usize {
    let length = text.len().min(capacity - 1);
    // SAFETY: the text and the zero take no more than `capacity` bytes.
    unsafe {
        buffer.copy_from(text.as_ptr().cast(), length);
        buffer.add(length).write(0);
    }
    length
}
