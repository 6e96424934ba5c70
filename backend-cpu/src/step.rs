//! A linked step: its launches, in waves that each end with the threads meeting.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use isobit_core::{Executable, Result, RunContext};

use crate::pool::Pool;
use crate::upcoming::Upcoming;
use crate::work::BoundWork;

/// The launches in a wave. A shorter run is not worth waking another thread for.
const WAVE: Range<usize> = 3..64;

pub(crate) struct Step {
    launches: Vec<BoundWork>,
    /// For each launch, the next weights to be streamed after it.
    upcoming: Vec<Upcoming>,
    /// Consecutive launches, most often one, that run together.
    waves: Vec<Range<usize>>,
    pool: Arc<Mutex<Pool>>,
}

impl Step {
    pub(crate) fn new(launches: Vec<BoundWork>, pool: Arc<Mutex<Pool>>) -> Self {
        let mut upcoming = vec![Upcoming::default(); launches.len()];
        for index in (1..launches.len()).rev() {
            upcoming[index - 1] = launches[index].streamed().unwrap_or(upcoming[index]);
        }
        let (mut waves, mut start) = (Vec::new(), 0);
        while let Some(first) = launches.get(start) {
            let rest = &launches[start..];
            let joins = |&len: &usize| {
                (rest[len].op(), rest[len].tasks()) == (first.op(), first.tasks())
                    && rest[..len].iter().all(|earlier| earlier.can_overlap(&rest[len]))
            };
            let len = 1 + (1..rest.len().min(WAVE.end)).take_while(joins).count();
            let end = start + if len < WAVE.start { 1 } else { len };
            waves.push(std::mem::replace(&mut start, end)..end);
        }
        Self { launches, upcoming, waves, pool }
    }

    /// # Safety
    /// The duties of [`Executable::run`] are met, and the launches are one or more of a wave.
    unsafe fn run_together(&self, pool: &mut Pool, wave: Range<usize>) -> Result<()> {
        let (upcoming, launches) = (self.upcoming[wave.end - 1], &self.launches[wave]);
        let each = launches[0].tasks();
        // SAFETY: the caller vouches for the memory, and a wave's launches can overlap. The pool runs each task once,
        // and gives each of its threads a number of its own.
        let task = |task: usize, thread| unsafe { launches[task / each].run(task % each, thread) };
        pool.run(launches.len() * each, upcoming, &task)
            .map_err(|error| error.about(launches[0].op()))
    }
}

impl Executable for Step {
    unsafe fn run(&mut self, context: &mut RunContext<'_>) -> Result<()> {
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's duty, and each range below is a wave or one launch.
        let mut run = |launches| unsafe { self.run_together(&mut pool, launches) };
        if context.times().is_none() {
            return self.waves.iter().cloned().try_for_each(run);
        }
        (0..self.launches.len()).try_for_each(|index| context.time(index, || run(index..index + 1)))
    }
}
