//! Checked access to shared memory.
//!
//! Time is counted in *phases*, which end at each barrier and with each block. Two accesses race
//! if they are by different threads in one phase and one of them writes. Counting on across blocks
//! also makes the previous block's writes stale without clearing anything.

use super::access::Addresses;
use super::lanes::{Mask, Row, first_lane, lanes_of, mask_where};
use super::races::Clock;
use super::{Fault, FaultResult};
use crate::error::error;
use crate::kernel::Space;

/// Stands for two or more threads.
const SEVERAL: u16 = u16::MAX;

#[derive(Clone, Default)]
struct Word {
    value: u32,
    written_in: u32,
    read_in: u32,
    writer: u16,
    reader: u16,
}

pub(super) struct Shared<'a> {
    space: &'a Space,
    words: Vec<Word>,
    phase: u32,
    first_phase_of_block: u32,
}

impl<'a> Shared<'a> {
    pub(super) fn new(space: &'a Space) -> Self {
        Self { space, words: vec![Word::default(); space.words], phase: 0, first_phase_of_block: 0 }
    }

    pub(super) fn clock(&self) -> Clock {
        Clock { phase: self.phase, first_phase_of_block: self.first_phase_of_block }
    }

    pub(super) fn start_block(&mut self) {
        self.pass_barrier();
        self.first_phase_of_block = self.phase;
    }

    pub(super) fn pass_barrier(&mut self) {
        self.phase = self.phase.checked_add(1).expect("a launch has fewer than 2^32 phases");
    }

    #[inline(always)]
    pub(super) fn load<const WORDS: usize>(
        &mut self,
        addresses: &Addresses,
        mask: Mask,
        first_thread: usize,
        data: &mut [Row; WORDS],
    ) -> FaultResult {
        let is_broadcast = addresses.are_equal(mask);
        let first = first_lane(mask);
        // Two readers show every race that more would.
        let readers = if is_broadcast { 1 << first | 1 << mask.ilog2() } else { mask };
        let (phase, first_phase) = (self.phase, self.first_phase_of_block);
        let starts = self.locate(addresses, readers, 4 * WORDS as u32)?;
        for lane in lanes_of(readers) {
            let (start, thread) = (starts[lane] as usize, first_thread.wrapping_add(lane) as u16);
            for (row, word) in data.iter_mut().zip(&mut self.words[start..][..WORDS]) {
                if word.written_in < first_phase {
                    return Err(unwritten(addresses.of(lane), lane));
                }
                if word.written_in == phase && word.writer != thread {
                    return Err(race("read after a write", word.writer, addresses.of(lane), lane));
                }
                word.reader =
                    if word.read_in == phase && word.reader != thread { SEVERAL } else { thread };
                word.read_in = phase;
                row[lane] = word.value;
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
        mask: Mask,
        first_thread: usize,
        data: [&Row; WORDS],
    ) -> FaultResult {
        let phase = self.phase;
        let starts = self.locate(addresses, mask, 4 * WORDS as u32)?;
        for lane in lanes_of(mask) {
            let (start, thread) = (starts[lane] as usize, first_thread.wrapping_add(lane) as u16);
            for (row, word) in data.iter().zip(&mut self.words[start..][..WORDS]) {
                if word.written_in == phase && word.writer != thread {
                    return Err(race("write after a write", word.writer, addresses.of(lane), lane));
                }
                if word.read_in == phase && word.reader != thread {
                    return Err(race("write after a read", word.reader, addresses.of(lane), lane));
                }
                (word.value, word.written_in, word.writer) = (row[lane], phase, thread);
            }
        }
        Ok(())
    }

    /// The first word of each lane's access.
    #[inline(always)]
    fn locate(&self, addresses: &Addresses, mask: Mask, bytes: u32) -> FaultResult<Row> {
        let check = |lane| {
            self.space.locate(addresses.of(lane), bytes).map_err(|error| error.in_lane(lane))
        };
        let first = first_lane(mask);
        let first_word = check(first)?;
        let (variable, offset) = self.space.variable_at(addresses.of(first));
        let (base, last) =
            (addresses.low[first] - offset, variable.map_or(0, |found| found.bytes) - bytes);
        let base_word = first_word as u32 - offset / 4;

        // Nearly always, every lane is in the first lane's variable and needs no search.
        let offsets = Row::from_fn(|lane| addresses.low[lane].wrapping_sub(base));
        let mut starts = Row::from_fn(|lane| base_word.wrapping_add(offsets[lane] / 4));
        let elsewhere = mask_where(|lane| {
            (offsets[lane] > last) | (offsets[lane] & (bytes - 1) | addresses.high[lane] != 0)
        });
        for lane in lanes_of(mask & elsewhere) {
            starts[lane] = check(lane)? as u32;
        }
        Ok(starts)
    }
}

#[cold]
fn unwritten(address: u64, lane: usize) -> Box<Fault> {
    error!(LaunchFailed, "read of unwritten shared memory at address {address:#x}").in_lane(lane)
}

#[cold]
fn race(kind: &str, other: u16, address: u64, lane: usize) -> Box<Fault> {
    let other =
        if other == SEVERAL { "several threads".to_owned() } else { format!("thread {other}") };
    error!(
        LaunchFailed,
        "shared-memory race at address {address:#x}: {kind} by {other}, with no barrier between"
    )
    .in_lane(lane)
}
