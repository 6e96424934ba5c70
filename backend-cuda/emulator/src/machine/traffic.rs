//! Counts of a launch's accesses to global memory.
//!
//! A warp's load or store is one request, which the hardware serves in aligned sectors of 32 bytes. Lanes with the same
//! address count once. No cache is modelled, so a sector counts again in each request that touches it.

use std::fmt;

use super::lanes::{LANES, Mask, Row, lanes_of};

const SECTOR_BYTES: u32 = 32;

/// The loads from one allocation, or the stores to it.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    bytes: u64,
    /// Those of the bytes that instructions moved 16 at a time.
    vector_bytes: u64,
    sectors: u64,
}

impl Traffic {
    /// Counts a request in which each lane of `mask` accesses `size` aligned bytes.
    pub(super) fn add_request(&mut self, offsets: &Row, mask: Mask, size: usize) {
        let mut sorted = [0; LANES];
        for (slot, lane) in sorted.iter_mut().zip(lanes_of(mask)) {
            *slot = offsets[lane];
        }
        let sorted = &mut sorted[..mask.count_ones() as usize];
        sorted.sort_unstable();
        let distinct = |unit: u32| sorted.chunk_by(|a, b| a / unit == b / unit).count() as u64;
        let bytes = distinct(1) * size as u64;
        self.bytes += bytes;
        self.vector_bytes += if size == 16 { bytes } else { 0 };
        self.sectors += distinct(SECTOR_BYTES);
    }
}

/// As a JSON object.
impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bytes, vector_bytes, sectors } = self;
        write!(f, r#"{{"bytes":{bytes},"vector_bytes":{vector_bytes},"sectors":{sectors}}}"#)
    }
}
