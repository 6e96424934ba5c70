//! Allocations, their addresses and which of their bytes are written.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use parking_lot::Mutex;

use crate::error::{Result, error, require};

/// The entry of [`Allocation::written`] for a word whose four bytes are all written.
pub(crate) const WHOLE_WORD: u8 = 0b1111;

/// No 64-bit processor maps this address, so the host faults if it follows a device pointer.
const FIRST_ADDRESS: u64 = 1 << 62;
/// Allocations lie this far apart, so that an overrun never lands in another.
const SPACING: u64 = 1 << 36;
/// Addresses are never used again, so that a stale pointer never becomes valid.
static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(FIRST_ADDRESS);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Device,
    Pinned { mapped: bool },
}

pub(crate) struct Allocation {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) kind: Kind,
    /// The words, and then a byte for each of them.
    storage: *mut u8,
    layout: Layout,
}

// SAFETY: the allocation owns its storage, and no thread in particular has to free it.
unsafe impl Send for Allocation {}
// SAFETY: safe code reaches the storage only as atomics.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn new(bytes: usize, kind: Kind) -> Option<Self> {
        if bytes as u64 > SPACING / 2 {
            return None;
        }
        // With a small alignment, the system zeroes pages only as they are touched.
        let alignment = if kind == Kind::Device { 4 } else { 4096 };
        let layout = Layout::from_size_align(5 * bytes.div_ceil(4).max(1), alignment).ok()?;
        // SAFETY: the layout's size is not zero.
        let storage = unsafe { alloc::alloc_zeroed(layout) };
        if storage.is_null() {
            return None;
        }
        let allocation = Self {
            address: NEXT_ADDRESS.fetch_add(SPACING, Relaxed),
            bytes,
            kind,
            storage,
            layout,
        };
        if kind != Kind::Device {
            allocation.mark_written(0..bytes);
        }
        Some(allocation)
    }

    #[inline(always)]
    pub(crate) fn words(&self) -> &[AtomicU32] {
        // SAFETY: the storage starts with this many aligned and initialised words.
        unsafe { std::slice::from_raw_parts(self.storage.cast(), self.bytes.div_ceil(4)) }
    }

    /// For each word, a bit for each byte that is written.
    #[inline(always)]
    pub(crate) fn written(&self) -> &[AtomicU8] {
        let words = self.bytes.div_ceil(4);
        // SAFETY: an initialised byte for each word follows the words.
        unsafe { std::slice::from_raw_parts(self.storage.add(4 * words).cast(), words) }
    }

    pub(crate) fn host_pointer(&self, offset: usize) -> *mut u8 {
        self.storage.wrapping_add(offset)
    }

    pub(crate) fn mark_written(&self, bytes: Range<usize>) {
        for (word, bits) in words_of(bytes) {
            if bits == WHOLE_WORD {
                self.written()[word].store(bits, Relaxed);
            } else {
                self.written()[word].fetch_or(bits, Relaxed);
            }
        }
    }

    pub(crate) fn first_unwritten(&self, bytes: Range<usize>) -> Option<usize> {
        words_of(bytes).find_map(|(word, bits)| {
            let missing = bits & !self.written()[word].load(Relaxed);
            (missing != 0).then(|| 4 * word + missing.trailing_zeros() as usize)
        })
    }

    /// Makes each byte from `start` on count as written just if its counterpart in `source` does.
    pub(crate) fn copy_marks(&self, start: usize, source: &Self, bytes: Range<usize>) {
        for (to, from) in (start..).zip(bytes) {
            let (marks, bit) = (&self.written()[to / 4], 1 << (to % 4));
            let is_written = source.written()[from / 4].load(Relaxed) & 1 << (from % 4) != 0;
            if is_written != (marks.load(Relaxed) & bit != 0) {
                marks.fetch_xor(bit, Relaxed);
            }
        }
    }

    pub(crate) fn describe(&self, address: u64) -> String {
        let offset = address - self.address;
        format!("address {address:#x}, offset {offset} of an allocation of {} bytes", self.bytes)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the storage with this layout.
        unsafe { alloc::dealloc(self.storage, self.layout) };
    }
}

/// Each word that a range of bytes touches, with a bit for each byte of it in the range.
fn words_of(bytes: Range<usize>) -> impl Iterator<Item = (usize, u8)> {
    (bytes.start / 4..bytes.end.div_ceil(4)).map(move |word| {
        let (before, after) =
            (bytes.start.saturating_sub(4 * word), (4 * word + 4).saturating_sub(bytes.end));
        (word, WHOLE_WORD << before & WHOLE_WORD >> after)
    })
}

/// The allocations of a context.
pub(crate) struct Memory {
    pub(crate) capacity: usize,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    by_address: BTreeMap<u64, Arc<Allocation>>,
    pinned_by_host_address: BTreeMap<usize, Arc<Allocation>>,
    device_bytes: usize,
}

impl Memory {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, table: Mutex::default() }
    }

    pub(crate) fn available(&self) -> usize {
        self.capacity - self.table.lock().device_bytes
    }

    pub(crate) fn allocate(&self, bytes: usize, kind: Kind) -> Result<Arc<Allocation>> {
        require!(bytes > 0, InvalidValue, "an allocation cannot be empty");
        let mut table = self.table.lock();
        let available = self.capacity - table.device_bytes;
        let fits = kind != Kind::Device || bytes <= available;
        require!(fits, OutOfMemory, "out of memory: {bytes} bytes wanted, {available} free");
        let allocation = Allocation::new(bytes, kind)
            .map(Arc::new)
            .ok_or_else(|| error!(OutOfMemory, "out of memory: the host has no {bytes} bytes"))?;
        table.by_address.insert(allocation.address, allocation.clone());
        if kind == Kind::Device {
            table.device_bytes += bytes;
        } else {
            table.pinned_by_host_address.insert(allocation.storage.addr(), allocation.clone());
        }
        Ok(allocation)
    }

    pub(crate) fn free_device(&self, address: u64) -> Result {
        let mut table = self.table.lock();
        let bytes = table
            .by_address
            .get(&address)
            .filter(|found| found.kind == Kind::Device)
            .map(|found| found.bytes);
        table.device_bytes -= bytes
            .ok_or_else(|| error!(InvalidValue, "{address:#x} is not a live device allocation"))?;
        table.by_address.remove(&address);
        Ok(())
    }

    pub(crate) fn free_pinned(&self, host_address: usize) -> Result {
        let mut table = self.table.lock();
        let allocation = table.pinned_by_host_address.remove(&host_address).ok_or_else(|| {
            error!(InvalidValue, "{host_address:#x} is not a live pinned allocation")
        })?;
        table.by_address.remove(&allocation.address);
        Ok(())
    }

    /// The allocation that an address is in, or has run off the end of.
    pub(crate) fn near(&self, address: u64) -> Result<Arc<Allocation>> {
        let found = self.table.lock().by_address.get(&(address - address % SPACING)).cloned();
        found.ok_or_else(|| {
            let was_issued = (FIRST_ADDRESS..NEXT_ADDRESS.load(Relaxed)).contains(&address);
            if was_issued && address % SPACING < SPACING / 2 {
                error!(
                    InvalidValue,
                    "address {address:#x} is in freed memory, or another context's"
                )
            } else {
                error!(InvalidValue, "out-of-bounds address {address:#x} is in no allocation")
            }
        })
    }

    /// The allocation that holds all of these bytes, and their range in it.
    pub(crate) fn span(
        &self,
        address: u64,
        bytes: usize,
    ) -> Result<(Arc<Allocation>, Range<usize>)> {
        let allocation = self.near(address)?;
        let start = (address - allocation.address) as usize;
        let end = start.saturating_add(bytes);
        require!(
            end <= allocation.bytes,
            InvalidValue,
            "out-of-bounds range of {bytes} bytes at {}",
            allocation.describe(address)
        );
        Ok((allocation, start..end))
    }

    /// The device's address for a byte of pinned memory.
    pub(crate) fn pinned_address(&self, host_address: usize) -> Option<u64> {
        let table = self.table.lock();
        let (start, allocation) =
            table.pinned_by_host_address.range(..=host_address).next_back()?;
        let offset = host_address - start;
        (offset < allocation.bytes).then(|| allocation.address + offset as u64)
    }
}
