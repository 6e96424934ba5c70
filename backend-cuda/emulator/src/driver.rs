//! Initialisation, devices and the current context.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::context::{Context, new_handle};
use crate::error::{Result, error, require};
use crate::settings::EmulatorSettings;

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

thread_local! {
    /// The handle of the thread's context, or zero.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct Driver {
    pub(crate) settings: EmulatorSettings,
    devices: Vec<Device>,
}

pub(crate) struct Device {
    /// The same for every life of the primary context.
    context_handle: usize,
    /// The primary context, and how many times it is retained.
    primary: Mutex<Option<(Arc<Context>, usize)>>,
}

impl Driver {
    /// Reads the settings, if this is the first call.
    pub(crate) fn start() -> Result<&'static Self> {
        let driver = DRIVER.get_or_init(|| {
            let settings = EmulatorSettings::from_environment()?;
            let device = |_| Device { context_handle: new_handle(), primary: Mutex::new(None) };
            Ok(Self { devices: (0..settings.devices).map(device).collect(), settings })
        });
        driver.as_ref().map_err(Clone::clone)
    }

    pub(crate) fn started() -> Option<&'static Self> {
        DRIVER.get()?.as_ref().ok()
    }

    /// The driver, once `cuInit` has succeeded.
    pub(crate) fn get() -> Result<&'static Self> {
        Self::started()
            .filter(|driver| !driver.devices.is_empty())
            .ok_or_else(|| error!(NotInitialized, "cuInit has not succeeded"))
    }

    pub(crate) fn device(&self, ordinal: i32) -> Result<&Device> {
        let device = usize::try_from(ordinal).ok().and_then(|index| self.devices.get(index));
        device.ok_or_else(|| error!(InvalidDevice, "there is no device {ordinal}"))
    }

    pub(crate) fn retain(&self, ordinal: i32) -> Result<usize> {
        let device = self.device(ordinal)?;
        let new = || Context::new(self.settings.memory, self.settings.defects_of(ordinal));
        device.primary.lock().get_or_insert_with(|| (Arc::new(new()), 0)).1 += 1;
        Ok(device.context_handle)
    }

    pub(crate) fn release(&self, ordinal: i32) -> Result {
        let mut primary = self.device(ordinal)?.primary.lock();
        match &mut *primary {
            None => return Err(error!(InvalidContext, "the primary context is not retained")),
            Some((_, 1)) => *primary = None,
            Some((_, count)) => *count -= 1,
        }
        Ok(())
    }

    pub(crate) fn set_current(&self, handle: usize) -> Result {
        let is_known = handle == 0 || self.owner_of(handle).is_some();
        require!(is_known, InvalidContext, "{handle:#x} is not a context");
        CURRENT.set(handle);
        Ok(())
    }

    pub(crate) fn current_handle(&self) -> usize {
        CURRENT.get()
    }

    pub(crate) fn current(&self) -> Result<Arc<Context>> {
        let device = self
            .owner_of(CURRENT.get())
            .ok_or_else(|| error!(InvalidContext, "the thread has no current context"))?;
        let context = device.primary.lock().as_ref().map(|(context, _)| context.clone());
        context.ok_or_else(|| error!(ContextIsDestroyed, "the current context has been released"))
    }

    fn owner_of(&self, context_handle: usize) -> Option<&Device> {
        self.devices.iter().find(|device| device.context_handle == context_handle)
    }
}
