//! Checked access to global memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::access::Addresses;
use super::footprint::{Footprint, Use};
use super::lanes::{LANES, Mask, Row, first_lane, lane_indices, lanes_of, mask_where};
use super::{Fault, FaultResult};
use crate::error::{Code, Error};
use crate::memory::{Allocation, Memory, WHOLE_WORD};

const UNWRITTEN: &str = "read of unwritten global memory";
const NOT_READ_ONLY: &str = "the launch both writes global memory and loads it with ld.global.nc";

/// One launch's view of global memory.
pub(super) struct Global<'a> {
    memory: &'a Memory,
    /// Spares all but the first access to an allocation from taking a lock.
    windows: Vec<Window>,
    tracks_stores: bool,
}

/// The part of an allocation whose addresses have the same high half. Within it, addresses are
/// checked with 32-bit vector operations.
struct Window {
    high: u32,
    allocation: Arc<Allocation>,
    first_word: usize,
    bytes: usize,
    footprint: Footprint,
}

impl<'a> Global<'a> {
    pub(super) fn new(memory: &'a Memory, has_non_coherent_load: bool) -> Self {
        Self { memory, windows: Vec::new(), tracks_stores: has_non_coherent_load }
    }

    #[inline(always)]
    pub(super) fn load<const WORDS: usize>(
        &mut self,
        addresses: &Addresses,
        mut mask: Mask,
        non_coherent: bool,
        data: &mut [Row; WORDS],
    ) -> FaultResult {
        let is_broadcast = addresses.are_equal(mask);
        let first = first_lane(mask);
        if is_broadcast {
            mask = 1 << first;
        }
        while mask != 0 {
            let (window, group) = self.window(addresses, mask, 4 * WORDS)?;
            mask &= !group;
            let words = &window.allocation.words()[window.first_word..];
            let written = &window.allocation.written()[window.first_word..];
            // This leaves any fault for the loop below to pin on a lane.
            if WORDS == 1
                && let Some(start) = consecutive(addresses, group)
                && written[start..][..LANES]
                    .iter()
                    .fold(WHOLE_WORD, |all, bytes| all & bytes.load(Relaxed))
                    == WHOLE_WORD
                && !(non_coherent && window.footprint.conflicts(Use::NonCoherentLoad, start, LANES))
            {
                for (lane, word) in words[start..][..LANES].iter().enumerate() {
                    data[0][lane] = word.load(Relaxed);
                }
                continue;
            }
            for lane in lanes_of(group) {
                let start = addresses.low[lane] as usize / 4;
                for (index, row) in data.iter_mut().enumerate() {
                    if written[start + index].load(Relaxed) != WHOLE_WORD {
                        return Err(window.fault(Code::LaunchFailed, UNWRITTEN, addresses, lane));
                    }
                    row[lane] = words[start + index].load(Relaxed);
                }
                if non_coherent && window.footprint.conflicts(Use::NonCoherentLoad, start, WORDS) {
                    return Err(window.fault(Code::LaunchFailed, NOT_READ_ONLY, addresses, lane));
                }
            }
        }
        if is_broadcast {
            for row in data {
                *row = Row::splat(row[first]);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn store<const WORDS: usize>(
        &mut self,
        addresses: &Addresses,
        mut mask: Mask,
        data: [&Row; WORDS],
    ) -> FaultResult {
        let is_tracked = self.tracks_stores;
        while mask != 0 {
            let (window, group) = self.window(addresses, mask, 4 * WORDS)?;
            mask &= !group;
            let words = &window.allocation.words()[window.first_word..];
            let written = &window.allocation.written()[window.first_word..];
            if WORDS == 1
                && let Some(start) = consecutive(addresses, group)
                && !(is_tracked && window.footprint.conflicts(Use::Store, start, LANES))
            {
                let (words, written) = (&words[start..][..LANES], &written[start..][..LANES]);
                for lane in 0..LANES {
                    words[lane].store(data[0][lane], Relaxed);
                    written[lane].store(WHOLE_WORD, Relaxed);
                }
                continue;
            }
            for lane in lanes_of(group) {
                let start = addresses.low[lane] as usize / 4;
                if is_tracked && window.footprint.conflicts(Use::Store, start, WORDS) {
                    return Err(window.fault(Code::LaunchFailed, NOT_READ_ONLY, addresses, lane));
                }
                for (index, row) in data.iter().enumerate() {
                    words[start + index].store(row[lane], Relaxed);
                    written[start + index].store(WHOLE_WORD, Relaxed);
                }
            }
        }
        Ok(())
    }

    /// The first lane's window and the lanes that share it, all of them aligned and in bounds.
    #[inline(always)]
    fn window(
        &mut self,
        addresses: &Addresses,
        mask: Mask,
        bytes: usize,
    ) -> FaultResult<(&mut Window, Mask)> {
        let lane = first_lane(mask);
        let high = addresses.high[lane];
        let index = match self.windows.iter().position(|window| window.high == high) {
            Some(index) => index,
            None => self.open(addresses.of(lane)).map_err(|error| error.in_lane(lane))?,
        };
        let window = &mut self.windows[index];
        let group = mask & mask_where(|lane| addresses.high[lane] == high);
        let misaligned = group & mask_where(|lane| addresses.low[lane] & (bytes as u32 - 1) != 0);
        if misaligned != 0 {
            let problem = "misaligned global access";
            return Err(window.fault(
                Code::MisalignedAddress,
                problem,
                addresses,
                first_lane(misaligned),
            ));
        }
        let outside = match window.bytes.checked_sub(bytes) {
            Some(last) => group & mask_where(|lane| addresses.low[lane] > last as u32),
            None => group,
        };
        if outside != 0 {
            let problem = "out-of-bounds global access";
            return Err(window.fault(
                Code::IllegalAddress,
                problem,
                addresses,
                first_lane(outside),
            ));
        }
        Ok((window, group))
    }

    #[cold]
    fn open(&mut self, address: u64) -> Result<usize, Error> {
        let allocation = self
            .memory
            .near(address)
            .map_err(|error| Error { code: Code::IllegalAddress, ..error })?;
        let start = ((address >> 32 << 32) - allocation.address) as usize;
        self.windows.push(Window {
            high: (address >> 32) as u32,
            first_word: start / 4,
            bytes: allocation.bytes.saturating_sub(start).min(1 << 32),
            allocation,
            footprint: Footprint::default(),
        });
        Ok(self.windows.len() - 1)
    }
}

impl Window {
    #[cold]
    fn fault(&self, code: Code, problem: &str, addresses: &Addresses, lane: usize) -> Box<Fault> {
        let place = self.allocation.describe(addresses.of(lane));
        Error { code, detail: format!("{problem} at {place}") }.in_lane(lane)
    }
}

/// The first word, if a whole warp accesses one word after another.
#[inline(always)]
fn consecutive(addresses: &Addresses, mask: Mask) -> Option<usize> {
    let (first, lanes) = (addresses.low[0] / 4, lane_indices());
    let holds = mask == Mask::MAX
        && mask_where(|lane| addresses.low[lane] / 4 != first.wrapping_add(lanes[lane])) == 0;
    holds.then_some(first as usize)
}
