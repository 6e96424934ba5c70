//! A device's primary context, and handles that are given back when they are dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cudarc::driver::sys::{self, CUresult};
use isobit_core::Result;
use parking_lot::{Mutex, MutexGuard};

use crate::library::{check, get};

pub(crate) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    /// Whether a submission has stopped before its end, with no error from the driver.
    pub(crate) has_dropped_work: AtomicBool,
}

// SAFETY: the driver's handles may be used from any thread on which their context is current.
unsafe impl Send for Context {}
// SAFETY: as above, and the driver's functions are thread-safe.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(device: sys::CUdevice) -> Result<Arc<Self>> {
        // SAFETY: the call writes the handle.
        let handle = unsafe {
            get("opening the GPU", |handle| sys::cuDevicePrimaryCtxRetain(handle, device))?
        };
        Ok(Arc::new(Self { device, handle, has_dropped_work: false.into() }))
    }

    /// Runs driver calls with this context current, and then puts back the caller's own.
    pub(crate) fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the first call writes a handle. Ours is retained, and the other was current just now.
        unsafe {
            let outer = get("asking for the current context", |outer| sys::cuCtxGetCurrent(outer))?;
            if outer == self.handle {
                return calls();
            }
            check("entering the GPU's context", sys::cuCtxSetCurrent(self.handle))?;
            let result = calls();
            check("leaving the GPU's context", sys::cuCtxSetCurrent(outer)).and(result)
        }
    }

    /// Keeps other threads from capturing, allocating and freeing. No [`Owned`] may be dropped meanwhile.
    pub(crate) fn lock_captures(&self) -> MutexGuard<'_, ()> {
        // Allocating or freeing may synchronise the primary context, which would invalidate a capture. Every `Context`
        // on a GPU shares that context, so the lock is global.
        static CAPTURE_LOCK: Mutex<()> = Mutex::new(());
        CAPTURE_LOCK.lock()
    }

    /// # Safety
    /// If `create` succeeds, it has written a handle that `destroy` gives back.
    pub(crate) unsafe fn own<T: Copy>(
        self: &Arc<Self>,
        doing: &str,
        create: impl FnOnce(*mut T) -> CUresult,
        destroy: unsafe fn(T) -> CUresult,
    ) -> Result<Owned<T>> {
        let _capture_lock = self.lock_captures();
        // SAFETY: the caller's duty.
        let handle = self.enter(|| unsafe { get(doing, create) })?;
        Ok(Owned { context: self.clone(), handle, destroy })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: `new` retained the context. If this fails, there is nothing left to do.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// A driver handle that is destroyed on drop: memory, a stream, a module or a graph.
pub(crate) struct Owned<T: Copy> {
    pub(crate) context: Arc<Context>,
    pub(crate) handle: T,
    destroy: unsafe fn(T) -> CUresult,
}

// SAFETY: as for `Context`.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as for `Context`.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        let _capture_lock = self.context.lock_captures();
        // SAFETY: the handle is live, and all work is waited for before its owner returns. It fails only
        // after a fault, when the whole context is beyond use.
        let _ = self.context.enter(|| check("freeing", unsafe { (self.destroy)(self.handle) }));
    }
}
