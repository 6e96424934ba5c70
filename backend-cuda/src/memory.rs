//! Buffers.
//!
//! A small input or output has a staging buffer in mapped pinned memory, which holds its contents between steps. A
//! step's first kernel copies the staging buffers to the device, and its last copies them back. So the host sets a
//! position or reads a token with no driver call, and no other kernel reads across the bus.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys;
use isobit_core::{Buffer, Result, Usage};
use parking_lot::Mutex;

use crate::context::{Context, Owned};
use crate::library::{check, get};
use crate::stream::Stream;

/// The largest buffer that is staged. Each takes one slot of this size, on the host and on the device.
const SLOT_BYTES: usize = 4096;
/// Pinning memory is slow, so slots are allocated together and reused.
const SLOTS_IN_SLAB: usize = 64;

/// The allocator of a device's buffers.
pub(crate) struct Heap {
    copies: Stream,
    free: Mutex<Vec<Slot>>,
}

/// Host memory that kernels can reach.
pub(crate) struct Pinned {
    pub(crate) host: Owned<*mut c_void>,
    /// The memory's address on the device.
    pub(crate) mapped: sys::CUdeviceptr,
}

impl Pinned {
    pub(crate) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let doing = "cannot pin host memory";
        // SAFETY: each call writes an address, and the second is given memory that was allocated as mapped.
        unsafe {
            let pin = |address| sys::cuMemHostAlloc(address, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP);
            let host = context.own(doing, pin, sys::cuMemFreeHost)?;
            let mapped = context.enter(|| {
                get(doing, |mapped| sys::cuMemHostGetDevicePointer_v2(mapped, host.handle, 0))
            })?;
            Ok(Self { host, mapped })
        }
    }
}

struct Slab {
    device: Owned<sys::CUdeviceptr>,
    staging: Pinned,
}

struct Slot {
    slab: Arc<Slab>,
    offset: usize,
}

impl Slot {
    fn host(&self, offset: usize) -> *mut u8 {
        self.slab.staging.host.handle.cast::<u8>().wrapping_add(self.offset + offset)
    }
}

impl Heap {
    pub(crate) fn new(copies: Stream) -> Arc<Self> {
        Arc::new(Self { copies, free: Mutex::default() })
    }

    pub(crate) fn free_bytes(&self) -> Result<u64> {
        let doing = "asking for the GPU's free memory";
        let mut free = 0;
        let mut total = 0;
        self.copies.run(doing, |_| {
            // SAFETY: the call writes both numbers.
            check(doing, unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })
        })?;
        Ok(free as u64)
    }

    fn zeroed(&self, bytes: usize) -> Result<Owned<sys::CUdeviceptr>> {
        let doing = format!("cannot allocate {bytes} bytes on the GPU");
        // SAFETY: the first call writes the address of `bytes` bytes, which the second fills.
        unsafe {
            let memory = self.copies.context().own(
                &doing,
                |address| sys::cuMemAlloc_v2(address, bytes),
                sys::cuMemFree_v2,
            )?;
            self.copies.run(&doing, |stream| {
                check(&doing, sys::cuMemsetD8Async(memory.handle, 0, bytes, stream))
            })?;
            Ok(memory)
        }
    }

    fn slot(&self) -> Result<Slot> {
        let mut free = self.free.lock();
        if let Some(slot) = free.pop() {
            return Ok(slot);
        }
        let bytes = SLOT_BYTES * SLOTS_IN_SLAB;
        let staging = Pinned::new(self.copies.context(), bytes)?;
        let slab = Arc::new(Slab { device: self.zeroed(bytes)?, staging });
        free.extend(
            (1..SLOTS_IN_SLAB).map(|index| Slot { slab: slab.clone(), offset: index * SLOT_BYTES }),
        );
        Ok(Slot { slab, offset: 0 })
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize, usage: Usage) -> Result<Memory> {
        // A kernel may read a buffer's last bytes with a 16-byte load.
        let len = bytes.max(1).checked_next_multiple_of(16).unwrap_or(usize::MAX);
        let placement = if len <= SLOT_BYTES && matches!(usage, Usage::Input | Usage::Output) {
            let slot = self.slot()?;
            // SAFETY: the slot is ours, and holds that many bytes.
            unsafe { slot.host(0).write_bytes(0, len) };
            Placement::Staged(slot)
        } else {
            Placement::Device(self.zeroed(len)?)
        };
        Ok(Memory { heap: self.clone(), placement, len })
    }
}

enum Placement {
    Device(Owned<sys::CUdeviceptr>),
    Staged(Slot),
}

pub(crate) struct Memory {
    heap: Arc<Heap>,
    placement: Placement,
    /// The size in bytes, padded to a multiple of 16.
    pub(crate) len: usize,
}

impl Memory {
    /// The device address that kernels use.
    pub(crate) fn address(&self) -> u64 {
        match &self.placement {
            Placement::Device(memory) => memory.handle,
            Placement::Staged(slot) => slot.slab.device.handle + slot.offset as u64,
        }
    }

    /// The device's address for the staging buffer in host memory, if there is one.
    pub(crate) fn staging_address(&self) -> Option<u64> {
        let Placement::Staged(slot) = &self.placement else { return None };
        Some(slot.slab.staging.mapped + slot.offset as u64)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Placement::Staged(Slot { slab, offset }) = &self.placement {
            let mut free = self.heap.free.lock();
            free.push(Slot { slab: slab.clone(), offset: *offset });
        }
    }
}

impl Buffer for Memory {
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (to, from, doing) =
            (self.address() + offset as u64, bytes.as_ptr(), "copying to the GPU");
        // SAFETY: the range is inside the buffer and unused, by the caller's duty. The copy is waited for.
        unsafe {
            match &self.placement {
                Placement::Staged(slot) => slot.host(offset).copy_from(from, bytes.len()),
                Placement::Device(_) if bytes.is_empty() => {}
                Placement::Device(_) => self.heap.copies.run(doing, |stream| {
                    check(doing, sys::cuMemcpyHtoDAsync_v2(to, from.cast(), bytes.len(), stream))
                })?,
            }
        }
        Ok(())
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (to, from, doing) =
            (bytes.as_mut_ptr(), self.address() + offset as u64, "copying from the GPU");
        // SAFETY: as for `write`.
        unsafe {
            match &self.placement {
                Placement::Staged(slot) => slot.host(offset).copy_to(to, bytes.len()),
                Placement::Device(_) if bytes.is_empty() => {}
                Placement::Device(_) => self.heap.copies.run(doing, |stream| {
                    check(doing, sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes.len(), stream))
                })?,
            }
        }
        Ok(())
    }
}
