//! Checked access to global memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::access::Addresses;
use super::footprint::{Footprint, Use};
use super::lanes::{LANES, Mask, Row, first_lane, lane_indices, lanes_of, mask_where};
use super::races::{Clock, Race, Races};
use super::traffic::Traffic;
use super::{Fault, FaultResult};
use crate::error::{Code, Error};
use crate::memory::{Allocation, Memory, WHOLE_WORD};

const UNWRITTEN: &str = "read of unwritten global memory";
const NOT_READ_ONLY: &str = "the launch both writes global memory and loads it with ld.global.nc";

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Load,
    Store,
}

/// One launch's view of global memory.
pub(super) struct Global<'a> {
    memory: &'a Memory,
    /// Spares all but the first access to an allocation from taking a lock.
    windows: Vec<Window>,
    tracks_stores: bool,
    /// If accesses are counted: for the address of each allocation, its traffic in each [`Direction`].
    traffic: Option<HashMap<u64, [Traffic; 2]>>,
}

/// The part of an allocation whose addresses have the same high half. Within it, addresses are
/// checked with 32-bit vector operations.
struct Window {
    high: u32,
    allocation: Arc<Allocation>,
    first_word: usize,
    bytes: usize,
    footprint: Footprint,
    races: Races,
}

impl<'a> Global<'a> {
    pub(super) fn new(memory: &'a Memory, has_non_coherent_load: bool, is_counted: bool) -> Self {
        let traffic = is_counted.then(HashMap::new);
        Self { memory, windows: Vec::new(), tracks_stores: has_non_coherent_load, traffic }
    }

    /// The size and the traffic of the allocation that `pointer` is in, as JSON.
    pub(super) fn traffic_at(&self, pointer: u64) -> String {
        let Ok(allocation) = self.memory.near(pointer) else { return "null".into() };
        let traffic = self.traffic.as_ref().and_then(|all| all.get(&allocation.address));
        let [loads, stores] = traffic.copied().unwrap_or_default();
        format!(r#"{{"size":{},"loads":{loads},"stores":{stores}}}"#, allocation.bytes)
    }

    #[inline(always)]
    pub(super) fn count(
        &mut self,
        direction: Direction,
        addresses: &Addresses,
        mut mask: Mask,
        bytes: usize,
    ) -> FaultResult {
        while mask != 0 && self.traffic.is_some() {
            let (window, group) = self.window(addresses, mask, bytes)?;
            mask &= !group;
            let allocation = window.allocation.address;
            let traffic = self.traffic.get_or_insert_default().entry(allocation).or_default();
            traffic[direction as usize].add_request(&addresses.low, group, bytes);
        }
        Ok(())
    }

    /// Records each lane's words with `access`, which is a read or a write.
    #[inline(always)]
    pub(super) fn check_races<const WORDS: usize>(
        &mut self,
        access: impl Fn(&mut Races, usize, u16, Clock) -> Result<(), Race>,
        addresses: &Addresses,
        mut mask: Mask,
        first_thread: usize,
        now: Clock,
    ) -> FaultResult {
        // Two threads show every race that more would.
        if addresses.are_equal(mask) {
            mask = 1 << first_lane(mask) | 1 << mask.ilog2();
        }
        while mask != 0 {
            let (window, group) = self.window(addresses, mask, 4 * WORDS)?;
            mask &= !group;
            for lane in lanes_of(group) {
                let start = addresses.low[lane] as usize / 4;
                let thread = (first_thread + lane) as u16;
                for word in start..start + WORDS {
                    if let Err((kind, rival)) = access(&mut window.races, word, thread, now) {
                        let problem = format!("global-memory race: {kind} by {rival},");
                        return Err(window.fault(Code::LaunchFailed, &problem, addresses, lane));
                    }
                }
            }
        }
        Ok(())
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
            races: Races::default(),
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
