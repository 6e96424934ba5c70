//! Host memory, zeroed and aligned to cache lines.

use std::any::Any;
use std::sync::{Arc, Weak};

use isobit_core::{Buffer, Error, Result};
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::simd::LINE;

/// From this size on, memory is mapped, so that pages cost nothing until they are touched. That is
/// why an unused part of a KV cache is free.
const MAPPED: usize = 64 << 10;
const SLAB: usize = 32 << 20;

pub(crate) struct Memory {
    start: *mut u8,
    len: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the bytes are plain data, and the `unsafe fn`s that reach them forbid races.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Huge pages suit memory that is used whole.
    pub(crate) fn zeroed(len: usize, huge_pages: bool) -> Result<Self> {
        if len >= MAPPED {
            return Ok(Self::part_of(map(len, huge_pages)?, 0, len));
        }
        let mut bytes = vec![0u8; len + LINE];
        let start = bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(LINE));
        Ok(Self { start, len, _owner: Arc::new(bytes) })
    }

    fn part_of(map: Arc<MmapRaw>, offset: usize, len: usize) -> Self {
        assert!(offset + len <= map.len());
        Self { start: map.as_mut_ptr().wrapping_add(offset), len, _owner: map }
    }

    /// The address of a range, which must lie inside.
    pub(crate) fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "the range lies outside the buffer"
        );
        self.start.wrapping_add(offset)
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: no other `Memory` overlaps this one, and it is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Buffer for Memory {
    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range is checked, and the caller excludes races.
        unsafe {
            self.range(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range is checked, and the caller excludes races.
        unsafe {
            self.range(offset, bytes.len()).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len())
        };
        Ok(())
    }
}

fn map(len: usize, huge_pages: bool) -> Result<Arc<MmapRaw>> {
    let map = MmapRaw::from(
        MmapOptions::new().len(len).map_anon().map_err(|_| Error::out_of_memory(len))?,
    );
    #[cfg(target_os = "linux")]
    {
        // Only advice: without it the memory works the same.
        let _ = map.advise(if huge_pages {
            memmap2::Advice::HugePage
        } else {
            memmap2::Advice::NoHugePage
        });
    }
    let _ = huge_pages;
    Ok(Arc::new(map))
}

/// Lays weights end to end in large mappings, where huge pages can hold them. Decoding reads every
/// weight once, and would otherwise miss the TLB every 4 KiB.
#[derive(Default)]
pub(crate) struct Slabs(Mutex<(Weak<MmapRaw>, usize)>);

impl Slabs {
    pub(crate) fn zeroed(&self, len: usize) -> Result<Memory> {
        if len < MAPPED {
            return Memory::zeroed(len, false);
        }
        let (current, used) = &mut *self.0.lock();
        let slab = match current.upgrade() {
            Some(slab) if *used + len <= slab.len() => slab,
            _ => {
                let slab = map(len.max(SLAB), true)?;
                (*current, *used) = (Arc::downgrade(&slab), 0);
                slab
            }
        };
        let offset = std::mem::replace(used, (*used + len).next_multiple_of(LINE));
        Ok(Memory::part_of(slab, offset, len))
    }
}
