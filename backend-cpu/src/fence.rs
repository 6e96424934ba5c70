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
/// The room between the fences of a mapping that is kept for reuse, since mapping costs more than most cases.
const POOLED_BYTES: usize = 2 * FENCE_BYTES;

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
        let room =
            (len.saturating_add(FENCE_BYTES - 1) / FENCE_BYTES * FENCE_BYTES).max(POOLED_BYTES);
        loop {
            let reused = if room == POOLED_BYTES { self.0.lock().pop() } else { None };
            let is_new = reused.is_none();
            let mapping = match reused {
                Some(mapping) => mapping,
                None => map_anonymous(room.saturating_add(2 * FENCE_BYTES), PageSize::Base)?,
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
}

impl FencedMapping {
    pub(crate) fn touched_fence(&self) -> Option<Fence> {
        touched_fence(&self.mapping)
    }
}

impl Drop for FencedMapping {
    fn drop(&mut self) {
        let is_pooled = self.mapping.len() == POOLED_BYTES + 2 * FENCE_BYTES;
        if is_pooled && let Some(pool) = self.pool.upgrade() {
            pool.lock().push(self.mapping.clone());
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
