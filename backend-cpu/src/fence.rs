//! Buffers between fences, for the conformance suite: pages where even a read is noticed.
//!
//! An unreadable page would end the process, which may be a user's. So a fence is memory that is mapped but has never
//! been touched. The first access to such a page makes it resident, and `mincore` shows that afterwards. Prefetches and
//! masked loads take no page fault, so they stay legal.

use std::sync::{Arc, Weak};

use isobit_core::Result;
use isobit_core::internal::Fence;
use memmap2::MmapRaw;
use parking_lot::Mutex;

use crate::memory::{PageSize, map_anonymous};
use crate::simd::CACHE_LINE;

/// A multiple of every page size that Linux has by default.
const FENCE_BYTES: usize = 64 << 10;
/// The most that a pool keeps for reuse. Mapping memory and touching it first costs more than most cases do.
const POOLED_BYTES: usize = 32 << 20;

/// The least recently used comes first.
type FreeMappings = Mutex<Vec<Arc<MmapRaw>>>;

#[derive(Default)]
pub(crate) struct FencePool(Arc<FreeMappings>);

/// A fence, room for a buffer, and another fence.
pub(crate) struct FencedMapping {
    mapping: Arc<MmapRaw>,
    pool: Weak<FreeMappings>,
}

impl FencePool {
    /// A mapping, and the start of `len` zeroed bytes in it that touch `fence`. `None` if this system cannot tell
    /// which pages have been touched.
    pub(crate) fn zeroed(
        &self,
        len: usize,
        fence: Fence,
    ) -> Result<Option<(FencedMapping, *mut u8)>> {
        let room = match len {
            ..=POOLED_BYTES => len.next_power_of_two().max(FENCE_BYTES),
            _ => len.saturating_add(FENCE_BYTES - 1) / FENCE_BYTES * FENCE_BYTES,
        };
        let mapping_len = room.saturating_add(2 * FENCE_BYTES);
        loop {
            let reused = self.take(mapping_len);
            let is_new = reused.is_none();
            let mapping = match reused {
                Some(mapping) => mapping,
                None => map_anonymous(mapping_len, PageSize::Base)?,
            };
            let offset = match fence {
                Fence::Before => FENCE_BYTES,
                Fence::After => FENCE_BYTES + room - len.next_multiple_of(CACHE_LINE),
            };
            let start = mapping.as_mut_ptr().wrapping_add(offset);
            // SAFETY: the bytes lie between the fences, and no buffer has the mapping yet.
            unsafe { start.write_bytes(0, len) };
            // This comes after the write, which a system may answer with a huge page.
            if touched_fence(&mapping).is_none() {
                let pool = Arc::downgrade(&self.0);
                return Ok(Some((FencedMapping { mapping, pool }, start)));
            } else if is_new {
                return Ok(None);
            }
        }
    }

    fn take(&self, mapping_len: usize) -> Option<Arc<MmapRaw>> {
        let mut free = self.0.lock();
        let place = free.iter().rposition(|mapping| mapping.len() == mapping_len)?;
        Some(free.remove(place))
    }
}

impl FencedMapping {
    pub(crate) fn touched_fence(&self) -> Option<Fence> {
        touched_fence(&self.mapping)
    }
}

impl Drop for FencedMapping {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade().filter(|_| self.mapping.len() < POOLED_BYTES) else {
            return;
        };
        let mut free = pool.lock();
        free.push(self.mapping.clone());
        while free.iter().map(|mapping| mapping.len()).sum::<usize>() > POOLED_BYTES {
            free.remove(0);
        }
    }
}

fn touched_fence(mapping: &MmapRaw) -> Option<Fence> {
    let is_touched = |offset| may_be_resident(mapping.as_mut_ptr().wrapping_add(offset));
    if is_touched(mapping.len() - FENCE_BYTES) {
        Some(Fence::After)
    } else if is_touched(0) {
        Some(Fence::Before)
    } else {
        None
    }
}

/// False only if no page of the fence at this address is resident.
#[cfg(target_os = "linux")]
fn may_be_resident(fence: *mut u8) -> bool {
    let mut pages = [0u8; FENCE_BYTES / 4096];
    // SAFETY: the call writes one byte for each page, and a page has at least 4096 bytes.
    let status = unsafe { libc::mincore(fence.cast(), FENCE_BYTES, pages.as_mut_ptr()) };
    status != 0 || pages.iter().any(|page| page & 1 == 1)
}

#[cfg(not(target_os = "linux"))]
fn may_be_resident(_: *mut u8) -> bool {
    true
}
