//! What a forked child may use.
//!
//! A child has only the thread that forked. The `cpu` backend does without its workers, since a caller steals their
//! tasks. A GPU's driver does not survive, and a lock that another thread held is never released.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use isobit::{Error, ErrorKind, Result};
use pyo3::prelude::*;

// These change only under the GIL, which the thread that forks holds.
static FORKS: AtomicUsize = AtomicUsize::new(0);
static ACTIVE_CALLS: AtomicUsize = AtomicUsize::new(0);
static WAS_FORKED_IN_CALL: AtomicBool = AtomicBool::new(false);
static HAS_DRIVER: AtomicBool = AtomicBool::new(false);
static HAS_PARENTS_DRIVER: AtomicBool = AtomicBool::new(false);

/// Tells the module that this process is a new child.
#[pyfunction]
pub(crate) fn after_fork() {
    FORKS.fetch_add(1, Relaxed);
    WAS_FORKED_IN_CALL.fetch_or(ACTIVE_CALLS.load(Relaxed) > 0, Relaxed);
    HAS_PARENTS_DRIVER.store(HAS_DRIVER.load(Relaxed), Relaxed);
}

fn refusal(when: &str) -> Error {
    let message =
        format!("this process was forked {when}; start it with multiprocessing's \"spawn\" method");
    Error::new(ErrorKind::Unavailable, message)
}

/// Counts as a call until it is dropped.
pub(crate) struct ActiveCall(());

impl ActiveCall {
    pub(crate) fn begin() -> Result<Self> {
        if WAS_FORKED_IN_CALL.load(Relaxed) {
            return Err(refusal("during a call to isobit, and so cannot use it"));
        }
        ACTIVE_CALLS.fetch_add(1, Relaxed);
        Ok(Self(()))
    }
}

impl Drop for ActiveCall {
    fn drop(&mut self) {
        ACTIVE_CALLS.fetch_sub(1, Relaxed);
    }
}

/// Comes before any use of a GPU or a plug-in.
pub(crate) fn use_driver() -> Result<()> {
    if HAS_PARENTS_DRIVER.load(Relaxed) {
        return Err(refusal("after isobit opened a GPU or a plug-in, and so cannot use one"));
    }
    HAS_DRIVER.store(true, Relaxed);
    Ok(())
}

/// Something that holds a device. A child never drops its parent's, which would wait for threads that it lacks.
pub(crate) struct OnDevice<T> {
    value: ManuallyDrop<T>,
    forks: usize,
    has_driver: bool,
}

impl<T> OnDevice<T> {
    pub(crate) fn new(value: T, has_driver: bool) -> Self {
        Self { value: ManuallyDrop::new(value), forks: FORKS.load(Relaxed), has_driver }
    }

    /// Another value on the same device.
    pub(crate) fn with<U>(&self, value: U) -> OnDevice<U> {
        OnDevice::new(value, self.has_driver)
    }

    pub(crate) fn get(&self) -> Result<&T> {
        if self.has_driver {
            use_driver()?;
        }
        Ok(&self.value)
    }
}

impl<T> Drop for OnDevice<T> {
    fn drop(&mut self) {
        if self.forks == FORKS.load(Relaxed) {
            // SAFETY: this is the value's last use.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
