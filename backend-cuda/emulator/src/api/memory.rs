//! Allocations, copies and fills.

use std::ffi::c_void;

use super::{Handle, Out, context, context_outside_capture, give};
use crate::context::Context;
use crate::error::{Result, error, require};
use crate::memory::Kind;
use crate::work::{Pageable, Work};

const HOST_ALLOC_FLAGS: u32 = 0b111;
const HOST_ALLOC_DEVICE_MAP: u32 = 0b010;

export! {
    /// Gives the free and the total bytes of device memory.
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let context = context()?;
        give(free, || Ok(context.memory.available()))?;
        give(total, || Ok(context.memory.capacity))
    }

    /// Allocates device memory, which counts as unwritten.
    fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) {
        let context = context_outside_capture("allocating")?;
        give(address, || Ok(context.memory.allocate(bytes, Kind::Device)?.address))
    }

    /// Frees device memory.
    fn cuMemFree_v2(address: u64) {
        context_outside_capture("freeing")?.memory.free_device(address)
    }

    /// Allocates pinned host memory, which counts as written.
    fn cuMemHostAlloc(pointer: Out<*mut c_void>, bytes: usize, flags: u32) {
        let context = context_outside_capture("allocating")?;
        require!(flags & !HOST_ALLOC_FLAGS == 0, InvalidValue, "unknown flags {flags:#x}");
        let kind = Kind::Pinned { mapped: flags & HOST_ALLOC_DEVICE_MAP != 0 };
        give(pointer, || Ok(context.memory.allocate(bytes, kind)?.host_pointer(0).cast()))
    }

    /// Gives the device's address for mapped pinned memory, which differs from the host's.
    fn cuMemHostGetDevicePointer_v2(address: Out<u64>, pointer: *mut c_void, flags: u32) {
        let memory = &context()?.memory;
        require!(flags == 0, InvalidValue, "unknown flags {flags:#x}");
        let found = memory.pinned_address(pointer.addr());
        let found = found.ok_or_else(|| error!(InvalidValue, "{pointer:?} is not pinned memory"))?;
        let is_mapped = memory.near(found)?.kind == Kind::Pinned { mapped: true };
        require!(is_mapped, InvalidValue, "{pointer:?} lacks CU_MEMHOSTALLOC_DEVICEMAP");
        give(address, || Ok(found))
    }

    /// Frees pinned host memory.
    fn cuMemFreeHost(pointer: *mut c_void) {
        context_outside_capture("freeing")?.memory.free_pinned(pointer.addr())
    }

    /// Fills device memory with a byte.
    fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle) {
        submit(stream, bytes, |_| Ok(Work::Fill { to, value, bytes }))
    }

    /// Copies to the device. In a graph, the copy reads the host's memory at each launch.
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: Handle) {
        submit(stream, bytes, |context| match context.memory.pinned_address(from.addr()) {
            Some(from) => Ok(Work::Copy { to, from, bytes }),
            None => {
                // SAFETY: the caller keeps the source valid for as long as the copy may run.
                let from = unsafe { Pageable::new(from.cast_mut().cast()) }?;
                Ok(Work::Upload { to, from, bytes })
            }
        })
    }

    /// Copies to the host. Every byte must have been written.
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: Handle) {
        submit(stream, bytes, |context| match context.memory.pinned_address(to.addr()) {
            Some(to) => Ok(Work::Copy { to, from, bytes }),
            None => {
                // SAFETY: the caller keeps the destination valid for as long as the copy may run.
                let to = unsafe { Pageable::new(to.cast()) }?;
                Ok(Work::Download { to, from, bytes })
            }
        })
    }

    /// Copies within the device. The copy of an unwritten byte counts as unwritten.
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) {
        submit(stream, bytes, |_| Ok(Work::Copy { to, from, bytes }))
    }
}

fn submit(stream: Handle, bytes: usize, work: impl FnOnce(&Context) -> Result<Work>) -> Result {
    let context = context()?;
    if bytes == 0 {
        return context.objects().streams.graph_under_capture(stream).map(drop);
    }
    context.submit(stream, work(&context)?)
}
