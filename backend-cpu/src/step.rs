//! A linked step: its launches, in waves that each end with the threads meeting.

use std::ops::Range;
use std::sync::Arc;

use isobit_core::{Executable, Result, RunContext};
use parking_lot::Mutex;

use crate::pool::Pool;
use crate::upcoming::Upcoming;
use crate::work::BoundWork;

/// Fewer launches are not worth waking another thread for.
const SHORTEST_WAVE: usize = 3;
/// Every pair in a wave is compared.
const LONGEST_WAVE: usize = 64;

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
            let len = 1 + (1..rest.len().min(LONGEST_WAVE)).take_while(joins).count();
            let end = start + if len < SHORTEST_WAVE { 1 } else { len };
            waves.push(start..end);
            start = end;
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
        let mut pool = self.pool.lock();
        // SAFETY: the caller's duty, and each range below is a wave or one launch.
        let mut run = |launches| unsafe { self.run_together(&mut pool, launches) };
        if context.times().is_none() {
            return self.waves.iter().cloned().try_for_each(run);
        }
        (0..self.launches.len()).try_for_each(|index| context.time(index, || run(index..index + 1)))
    }
}

#[cfg(test)]
mod tests {
    use isobit_core::{Binding, Buffer, DType, Graph, Launch, Lowering};
    use isobit_ops::Ops;

    use super::*;
    use crate::Work;
    use crate::memory::Memory;

    /// The lengths of the waves, when each launch reads one slot, writes another, and has this much scratch in slot 9.
    fn waves(launches: &[(usize, usize, usize)], overlapping: bool) -> Vec<usize> {
        let memory: Arc<dyn Buffer> = Arc::new(Memory::zeroed(4096, false).unwrap());
        let slot = |slot: usize| Binding::new(memory.clone(), 256 * slot, 256);
        let mut g = Graph::new();
        let x = g.input("x", DType::F32, [64]).unwrap();
        g.neg(x).unwrap();
        let bind = |&(from, to, scratch): &(usize, usize, usize)| {
            let work = Work::new(1, |_| ()).with_scratch(scratch);
            let lowering = Lowering::new(if overlapping { work.overlapping() } else { work });
            let (call, scratch) = (g.nodes()[0].call().clone(), (scratch > 0).then(|| slot(9)));
            BoundWork::new(
                &Launch::new(call, lowering, vec![slot(from)], vec![slot(to)], scratch),
                2,
            )
            .unwrap()
        };
        let pool = Arc::new(Mutex::new(Pool::new(2).unwrap()));
        Step::new(launches.iter().map(bind).collect(), pool).waves.iter().map(Range::len).collect()
    }

    #[test]
    fn only_launches_that_cannot_disturb_each_other_share_a_wave() {
        let with_last = |last| waves(&[(0, 1, 64), (0, 2, 64), (3, 4, 64), last], true);
        for harmless in [(0, 5, 64), (3, 5, 0)] {
            assert_eq!(with_last(harmless), [4], "{harmless:?}");
        }
        // It reads, overwrites or writes again what another uses, or divides the scratch differently, or uses that slot.
        for harmful in [(1, 5, 64), (5, 0, 64), (5, 2, 64), (0, 5, 128), (9, 5, 0), (0, 9, 0)] {
            assert_eq!(with_last(harmful)[1..].iter().sum::<usize>(), 1, "{harmful:?}");
        }
        assert_eq!(waves(&[(0, 1, 0), (0, 2, 0), (0, 3, 0)], false), [1, 1, 1]);
    }
}
