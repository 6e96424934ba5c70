//! Prefetching the next GEMV's weights while a thread has nothing to do.
//!
//! Decoding is bound by memory bandwidth, and memory would stand idle at each barrier and during each small launch. So
//! a spinning thread prefetches the start of the weights that its own tasks of the next GEMV will read.

use std::ops::Range;

use crate::simd::{CACHE_LINE, prefetch};

/// The most that a thread prefetches for one launch. The lines must stay in L2 until they are used.
const MAX_BYTES: usize = 384 << 10;
/// The cache lines that a thread prefetches between two polls for work.
const LINES_PER_POLL: usize = 8;

/// Memory that a later launch reads once, in one equal consecutive part for each task. The default is empty.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct WeightStream {
    /// Only ever prefetched, never dereferenced, so the memory need not stay alive.
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) tasks: usize,
}

/// One thread's progress through its part of a [`WeightStream`].
#[derive(Default)]
pub(crate) struct Prefetcher {
    stream: WeightStream,
    /// The addresses that are still to be prefetched.
    remaining: Range<usize>,
}

impl Prefetcher {
    /// Switches to `stream`, unless that is already the target. `own_tasks` maps a launch's number of tasks to the
    /// tasks that this thread starts with.
    pub(crate) fn set_target(
        &mut self,
        stream: WeightStream,
        own_tasks: impl FnOnce(usize) -> Range<usize>,
    ) {
        if self.stream == stream {
            return;
        }
        self.stream = stream;
        let tasks = own_tasks(stream.tasks);
        let bytes_per_task = stream.len / stream.tasks.max(1);
        let start = stream.address + tasks.start * bytes_per_task;
        self.remaining = start..start + MAX_BYTES.min(tasks.len() * bytes_per_task);
    }

    /// Prefetches the next few cache lines. Returns false if none were left.
    pub(crate) fn advance(&mut self) -> bool {
        let start = self.remaining.start;
        let end = self.remaining.end.min(start + LINES_PER_POLL * CACHE_LINE);
        self.remaining.start = end;
        for address in (start..end).step_by(CACHE_LINE) {
            prefetch(std::ptr::without_provenance(address));
        }
        start < end
    }
}
