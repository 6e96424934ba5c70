//! Host memory, zeroed and aligned to cache lines.

use std::any::Any;
use std::sync::{Arc, Weak};

use isobit_core::internal::Fence;
use isobit_core::{Buffer, Error, Result};
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::fence::{FencePool, FencedMapping};
use crate::simd::CACHE_LINE;

/// Buffers of at least this many bytes are anonymous mappings, whose pages cost nothing until they are touched. So the
/// unused part of a KV cache is free.
const MMAP_THRESHOLD: usize = 64 << 10;
/// The bytes of a [`WeightArena`]'s first slab. Later ones double, since each wastes the rest of its last huge page.
const MIN_SLAB_BYTES: usize = 32 << 20;
const MAX_SLAB_BYTES: usize = 256 << 20;

/// The pages that a mapping asks Linux for.
#[derive(Clone, Copy)]
pub(crate) enum PageSize {
    /// Ordinary pages, for memory that may stay mostly untouched.
    Base,
    /// Transparent huge pages, for memory that is used whole.
    Huge,
}

/// A range of bytes in a heap allocation or a mapping, which the buffer keeps alive.
pub(crate) struct HostBuffer {
    start: *mut u8,
    len: usize,
    allocation: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the bytes are plain data, and the `unsafe fn`s that reach them forbid races.
unsafe impl Send for HostBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    pub(crate) fn zeroed(len: usize, pages: PageSize) -> Result<Self> {
        if len >= MMAP_THRESHOLD {
            return Ok(Self::in_mapping(map_anonymous(len, pages)?, 0, len));
        }
        let mut bytes = vec![0u8; len + CACHE_LINE];
        let start = bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE));
        Ok(Self { start, len, allocation: Arc::new(bytes) })
    }

    pub(crate) fn fenced(pool: &FencePool, len: usize, fence: Fence) -> Result<Option<Self>> {
        let Some((mapping, start)) = pool.zeroed(len, fence)? else { return Ok(None) };
        Ok(Some(Self { start, len, allocation: Arc::new(mapping) }))
    }

    fn in_mapping(mapping: Arc<MmapRaw>, offset: usize, len: usize) -> Self {
        assert!(offset + len <= mapping.len());
        Self { start: mapping.as_mut_ptr().wrapping_add(offset), len, allocation: mapping }
    }

    /// The address of the `len` bytes at `offset`. Panics unless they lie inside the buffer.
    pub(crate) fn checked_ptr(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "the range lies outside the buffer"
        );
        self.start.wrapping_add(offset)
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: no other `HostBuffer` overlaps this one, which is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Buffer for HostBuffer {
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let destination = self.checked_ptr(offset, bytes.len());
        // SAFETY: the range is checked, and the caller excludes races.
        unsafe { destination.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let source = self.checked_ptr(offset, bytes.len());
        // SAFETY: the range is checked, and the caller excludes races.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn touched_fence(&self) -> Option<Fence> {
        self.allocation.downcast_ref::<FencedMapping>()?.touched_fence()
    }
}

/// The memory and the swap that this process could still use. A mapping past that succeeds, and is fatal once touched.
pub(crate) fn free_memory() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // Other systems compress memory and grow their swap, so what they call available is far below their limit.
    let mut free =
        if cfg!(target_os = "linux") { system.available_memory() } else { system.total_memory() };
    if let Some(limits) = system.cgroup_limits() {
        free = free.min(limits.total_memory.saturating_sub(limits.rss));
    }
    (system.total_memory() > 0).then(|| free + system.free_swap())
}

pub(crate) fn map_anonymous(len: usize, pages: PageSize) -> Result<Arc<MmapRaw>> {
    let mapping = MmapOptions::new().len(len).map_anon().map_err(|_| Error::out_of_memory(len))?;
    let mapping = MmapRaw::from(mapping);
    advise(&mapping, pages);
    Ok(Arc::new(mapping))
}

#[cfg(target_os = "linux")]
fn advise(mapping: &MmapRaw, pages: PageSize) {
    let advice = match pages {
        PageSize::Base => memmap2::Advice::NoHugePage,
        PageSize::Huge => memmap2::Advice::HugePage,
    };
    // The memory works the same if the system refuses the advice.
    let _ = mapping.advise(advice);
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &MmapRaw, _: PageSize) {}

/// A bump allocator that lays weights end to end in slabs of huge pages. A decode step reads every weight once, and
/// would otherwise miss the TLB every 4 KiB.
#[derive(Default)]
pub(crate) struct WeightArena(Mutex<CurrentSlab>);

/// The slab that is being filled.
#[derive(Default)]
struct CurrentSlab {
    /// Only the buffers in a slab own it, so the slab is unmapped with the last of them.
    mapping: Weak<MmapRaw>,
    used: usize,
}

impl WeightArena {
    pub(crate) fn zeroed(&self, len: usize) -> Result<HostBuffer> {
        if len < MMAP_THRESHOLD {
            return HostBuffer::zeroed(len, PageSize::Base);
        }
        let mut slab = self.0.lock();
        let mapping = match slab.mapping.upgrade() {
            Some(mapping) if slab.used + len <= mapping.len() => mapping,
            full => {
                let doubled = full.map_or(0, |mapping| mapping.len().next_power_of_two() * 2);
                let slab_bytes = doubled.clamp(MIN_SLAB_BYTES, MAX_SLAB_BYTES);
                let mapping = map_anonymous(len.max(slab_bytes), PageSize::Huge)?;
                *slab = CurrentSlab { mapping: Arc::downgrade(&mapping), used: 0 };
                mapping
            }
        };
        let offset = slab.used;
        slab.used = (offset + len).next_multiple_of(CACHE_LINE);
        Ok(HostBuffer::in_mapping(mapping, offset, len))
    }
}
