//! The management library. It lists the devices backwards, as a real one may, and their counters step every 10 ms.
//! A counter that is polled faster than that fails from then on.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::device::{NAME, pci_address, write_text};
use super::{Handle, Out};
use crate::settings::EmulatorSettings;

const UNINITIALIZED: u32 = 1;
const INVALID_ARGUMENT: u32 = 2;
const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const UNKNOWN: u32 = 999;

/// When each device's counter was last polled, or `None` once that was too soon.
static POLLED: Mutex<BTreeMap<Handle, Option<Instant>>> = Mutex::new(BTreeMap::new());

static STARTED: LazyLock<Option<(EmulatorSettings, Instant)>> =
    LazyLock::new(|| Some((EmulatorSettings::from_environment().ok()?, Instant::now())));

/// A handle is a device's ordinal in CUDA, plus one.
fn answer<T>(out: Out<T>, value: impl FnOnce(&EmulatorSettings, Instant) -> Result<T, u32>) -> u32 {
    let (Some(out), Some((settings, start))) = (out, &*STARTED) else { return INVALID_ARGUMENT };
    value(settings, *start).map(|value| _ = out.write(value)).err().unwrap_or(0)
}

/// Starts the library.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> u32 {
    if STARTED.is_some() { 0 } else { UNINITIALIZED }
}

/// Ends a use of the library.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> u32 {
    0
}

/// Gives the number of devices.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: Out<u32>) -> u32 {
    answer(count, |settings, _| Ok(settings.devices.into()))
}

/// Gives the device with this index.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: Out<Handle>) -> u32 {
    answer(device, |settings, _| {
        let handle = usize::from(settings.devices).saturating_sub(index as usize);
        (handle > 0).then_some(handle).ok_or(INVALID_ARGUMENT)
    })
}

/// Gives the device at a PCI address.
///
/// # Safety
/// `address` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(
    address: *const c_char,
    device: Out<Handle>,
) -> u32 {
    // SAFETY: the caller's duty.
    let address = unsafe { CStr::from_ptr(address) }.to_string_lossy();
    answer(device, |settings, _| {
        let is_there = |&ordinal: &u8| pci_address(ordinal.into()).eq_ignore_ascii_case(&address);
        (0..settings.devices)
            .find(is_there)
            .map(|ordinal| usize::from(ordinal) + 1)
            .ok_or(NOT_FOUND)
    })
}

/// Gives a device's index.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetIndex(device: Handle, index: Out<u32>) -> u32 {
    answer(index, |settings, _| {
        u32::from(settings.devices).checked_sub(device as u32).ok_or(INVALID_ARGUMENT)
    })
}

/// Writes a device's name, cut to fit.
///
/// # Safety
/// `name` has room for `capacity` bytes, which is not 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(_: Handle, name: *mut c_char, capacity: u32) -> u32 {
    // SAFETY: the caller's duty.
    unsafe { write_text(NAME, name, capacity as usize) };
    0
}

/// Gives the millijoules that a device has used.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTotalEnergyConsumption(
    device: Handle,
    millijoules: Out<u64>,
) -> u32 {
    answer(millijoules, |settings, start| {
        let mut polled = POLLED.lock();
        let is_in_time = match polled.get(&device) {
            Some(last) => last.is_some_and(|last| last.elapsed() >= Duration::from_millis(10)),
            None => true,
        };
        polled.insert(device, is_in_time.then(Instant::now));
        if !is_in_time {
            return Err(UNKNOWN);
        }
        let milliseconds = start.elapsed().as_millis() as u64 / 10 * 10;
        (settings.watts > 0)
            .then(|| settings.watts * device as u64 * milliseconds)
            .ok_or(NOT_SUPPORTED)
    })
}
