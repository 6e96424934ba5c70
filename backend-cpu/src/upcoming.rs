//! Fetching weights between launches.
//!
//! Decoding goes at the speed of memory, which would stand idle during each wait and each small launch.

use std::ops::Range;

use crate::simd::{LINE, prefetch};

/// The most that a thread fetches before it is needed. It must stay in the second-level cache.
const MOST: usize = 384 << 10;
/// Lines fetched between two looks for work.
const BURST: usize = 8;

/// The addresses that a later launch will read once, in equal consecutive parts. They are never dereferenced here.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Upcoming {
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) tasks: usize,
}

/// One thread's progress through its share.
#[derive(Default)]
pub(crate) struct Fetcher {
    aim: Upcoming,
    left: Range<usize>,
}

impl Fetcher {
    /// Starts on the part of these tasks, unless it is already there.
    pub(crate) fn aim(&mut self, upcoming: Upcoming, tasks: impl FnOnce(usize) -> Range<usize>) {
        if std::mem::replace(&mut self.aim, upcoming) != upcoming {
            let (own, each) = (tasks(upcoming.tasks), upcoming.len / upcoming.tasks.max(1));
            let start = upcoming.start + own.start * each;
            self.left = start..start + MOST.min(own.len() * each);
        }
    }

    /// Gives false if there was nothing left to fetch.
    pub(crate) fn fetch_some(&mut self) -> bool {
        let burst = self.left.start..self.left.end.min(self.left.start + BURST * LINE);
        self.left.start = burst.end;
        burst
            .clone()
            .step_by(LINE)
            .for_each(|address| prefetch(std::ptr::without_provenance(address)));
        !burst.is_empty()
    }
}
