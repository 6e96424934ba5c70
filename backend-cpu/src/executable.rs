//! Running a step's launches in order, as fork-join parallel regions.
//!
//! A region is normally one launch. Consecutive independent launches of one op, such as the attention of each sequence
//! in a batch, are merged into one region, which gives the threads more tasks and fewer barriers. Work in several
//! stages has a fork and a join for each.

use std::ops::Range;
use std::sync::Arc;

use isobit_core::internal::Audit;
use isobit_core::{Executable, Result, RunContext};
use parking_lot::Mutex;

use crate::launch::BoundLaunch;
use crate::memory::{HostBuffer, PageSize};
use crate::pool::ThreadPool;
use crate::prefetch::WeightStream;

/// Merging fewer launches than this is not worth waking another thread for.
const MIN_MERGED_LAUNCHES: usize = 3;
/// Bounds the cost of linking, which checks every pair of a region's launches for hazards.
const MAX_MERGED_LAUNCHES: usize = 64;

pub(crate) struct CpuExecutable {
    launches: Vec<BoundLaunch>,
    /// For each launch, the first weights that a later launch streams.
    next_weights: Vec<WeightStream>,
    /// The launches of each parallel region.
    regions: Vec<Range<usize>>,
    pool: Arc<Mutex<ThreadPool>>,
}

impl CpuExecutable {
    pub(crate) fn new(
        mut launches: Vec<BoundLaunch>,
        pool: Arc<Mutex<ThreadPool>>,
    ) -> Result<Self> {
        let mut next_weights = vec![WeightStream::default(); launches.len()];
        for index in (1..launches.len()).rev() {
            next_weights[index - 1] =
                launches[index].weight_stream().unwrap_or(next_weights[index]);
        }

        let mut regions = Vec::new();
        let mut start = 0;
        while start < launches.len() {
            let end = start + first_region_len(&launches[start..]);
            regions.push(start..end);
            start = end;
        }
        bind_shared_memory(&mut launches, &regions)?;
        Ok(Self { launches, next_weights, regions, pool })
    }

    /// # Safety
    /// The duties of [`Executable::run`] are met, and `region` is one of `self.regions` or a single launch.
    unsafe fn run_region(&self, pool: &mut ThreadPool, region: Range<usize>) -> Result<()> {
        let later_weights = self.next_weights[region.end - 1];
        let launches = &self.launches[region];
        let stages = launches[0].stages();
        let mut counts = [0; MAX_MERGED_LAUNCHES];
        for stage in 0..stages {
            let mut tasks_per_launch = 0;
            for (count, launch) in counts.iter_mut().zip(launches) {
                // SAFETY: the caller guarantees the memory, and regions run in order.
                *count = unsafe { launch.active_tasks(stage) };
                tasks_per_launch = tasks_per_launch.max(*count);
            }
            if tasks_per_launch == 0 {
                continue;
            }
            let run_task = |task: usize, thread: usize| {
                let launch = task / tasks_per_launch;
                let index = task % tasks_per_launch;
                if index >= counts[launch] {
                    return Ok(());
                }
                // SAFETY: the caller guarantees the memory, and a region's launches can run concurrently. The pool
                // runs each task once, and gives each of its threads a number of its own.
                unsafe { launches[launch].run_task(stage, index, thread) }
            };
            let own_weights = launches[0].weight_stream().filter(|_| stage + 1 < stages);
            let next_weights = own_weights.unwrap_or(later_weights);
            pool.run(launches.len() * tasks_per_launch, next_weights, &run_task)
                .map_err(|error| error.about(launches[0].op()))?;
        }
        Ok(())
    }

    /// # Safety
    /// The duties of [`Executable::run`] are met.
    unsafe fn run_audited(&self, pool: &mut ThreadPool, audit: Audit) -> Result<()> {
        let threads = pool.threads();
        for launch in &self.launches {
            // SAFETY: no task is running.
            unsafe { launch.poison_shared(audit.poison) };
            for stage in 0..launch.stages() {
                // SAFETY: as in `run_region`.
                let tasks = unsafe { launch.active_tasks(stage) };
                let run_task = |task, thread| {
                    let index = if audit.is_reversed { tasks - 1 - task } else { task };
                    // SAFETY: as in `run_region`.
                    unsafe { launch.run_audited_task(stage, index, thread, threads, audit) }
                };
                pool.run(tasks, WeightStream::default(), &run_task)
                    .map_err(|error| error.about(launch.op()))?;
            }
        }
        Ok(())
    }
}

/// Every region uses the same shared memory, which its launches divide. The runtime's scratch memory would not do,
/// since it is planned for launches that run one after another.
fn bind_shared_memory(launches: &mut [BoundLaunch], regions: &[Range<usize>]) -> Result<()> {
    let bytes_of = |region: &Range<usize>| {
        launches[region.clone()]
            .iter()
            .map(BoundLaunch::shared_bytes)
            .fold(0, usize::saturating_add)
    };
    let bytes = regions.iter().map(bytes_of).max().unwrap_or(0);
    let buffer = Arc::new(HostBuffer::zeroed(bytes, PageSize::Base)?);
    for region in regions {
        let mut offset = 0;
        for launch in &mut launches[region.clone()] {
            launch.bind_shared(&buffer, offset);
            offset += launch.shared_bytes();
        }
    }
    Ok(())
}

/// How many launches from the start of `launches` form one region.
fn first_region_len(launches: &[BoundLaunch]) -> usize {
    let first = &launches[0];
    let mut len = 1;
    for launch in launches.iter().take(MAX_MERGED_LAUNCHES).skip(1) {
        let can_merge = launch.op() == first.op()
            && launch.has_tasks_of(first)
            && launches[..len].iter().all(|earlier| earlier.can_run_concurrently(launch));
        if !can_merge {
            break;
        }
        len += 1;
    }
    if len < MIN_MERGED_LAUNCHES { 1 } else { len }
}

impl Executable for CpuExecutable {
    unsafe fn run(&mut self, context: &mut RunContext<'_>) -> Result<()> {
        let mut pool = self.pool.lock();
        if let Some(audit) = context.audit() {
            // SAFETY: the caller meets the duties of `run`.
            return unsafe { self.run_audited(&mut pool, audit) };
        }
        // SAFETY: the caller meets the duties of `run`, and each range below is a region or a single launch.
        let mut run_region = |region| unsafe { self.run_region(&mut pool, region) };
        if context.times().is_some() {
            // Launches are timed one by one, so none are merged.
            for index in 0..self.launches.len() {
                context.time(index, || run_region(index..index + 1))?;
            }
        } else {
            for region in &self.regions {
                run_region(region.clone())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use isobit_core::{Binding, Buffer, DType, Graph, Launch, Lowering};
    use isobit_ops::Ops;

    use super::*;
    use crate::Work;

    const THREADS: usize = 2;
    const SLOT_BYTES: usize = 256;
    const SCRATCH_SLOT: usize = 9;

    /// A launch that reads one slot of a buffer, writes another, and has its scratch memory in [`SCRATCH_SLOT`].
    #[derive(Clone, Copy, Debug)]
    struct Accesses {
        reads: usize,
        writes: usize,
        scratch_bytes: usize,
    }

    fn region_lengths(launches: &[Accesses], is_concurrent: bool) -> Vec<usize> {
        let buffer: Arc<dyn Buffer> = Arc::new(HostBuffer::zeroed(4096, PageSize::Base).unwrap());
        let slot = |slot: usize| Binding::new(buffer.clone(), SLOT_BYTES * slot, SLOT_BYTES);
        let mut g = Graph::new();
        let x = g.input("x", DType::F32, [64]).unwrap();
        g.neg(x).unwrap();
        let bind = |accesses: &Accesses| {
            let work = Work::new(1, |_| ()).with_scratch(accesses.scratch_bytes);
            let launch = Launch::new(
                g.nodes()[0].call().clone(),
                Lowering::new(if is_concurrent { work.concurrent() } else { work }),
                vec![slot(accesses.reads)],
                vec![slot(accesses.writes)],
                (accesses.scratch_bytes > 0).then(|| slot(SCRATCH_SLOT)),
            );
            BoundLaunch::new(&launch, THREADS).unwrap()
        };
        let pool = Arc::new(Mutex::new(ThreadPool::new(THREADS).unwrap()));
        let executable = CpuExecutable::new(launches.iter().map(bind).collect(), pool).unwrap();
        executable.regions.iter().map(Range::len).collect()
    }

    fn after_three_independent_launches(last: Accesses) -> Vec<usize> {
        let launches = [
            Accesses { reads: 0, writes: 1, scratch_bytes: 64 },
            Accesses { reads: 0, writes: 2, scratch_bytes: 64 },
            Accesses { reads: 3, writes: 4, scratch_bytes: 64 },
            last,
        ];
        region_lengths(&launches, true)
    }

    #[test]
    fn independent_launches_are_merged() {
        for last in [
            Accesses { reads: 0, writes: 5, scratch_bytes: 64 },
            Accesses { reads: 3, writes: 5, scratch_bytes: 0 },
        ] {
            assert_eq!(after_three_independent_launches(last), [4], "{last:?}");
        }
    }

    #[test]
    fn a_hazard_ends_a_region() {
        for (hazard, last) in [
            ("read after write", Accesses { reads: 1, writes: 5, scratch_bytes: 64 }),
            ("write after read", Accesses { reads: 5, writes: 0, scratch_bytes: 64 }),
            ("write after write", Accesses { reads: 5, writes: 2, scratch_bytes: 64 }),
            ("scratch split differently", Accesses { reads: 0, writes: 5, scratch_bytes: 128 }),
            ("reads scratch", Accesses { reads: SCRATCH_SLOT, writes: 5, scratch_bytes: 0 }),
            ("writes scratch", Accesses { reads: 0, writes: SCRATCH_SLOT, scratch_bytes: 0 }),
        ] {
            assert_eq!(after_three_independent_launches(last), [3, 1], "{hazard}");
        }
    }

    #[test]
    fn work_is_only_merged_if_it_opts_in() {
        let launches = [1, 2, 3].map(|writes| Accesses { reads: 0, writes, scratch_bytes: 0 });
        assert_eq!(region_lengths(&launches, false), [1, 1, 1]);
    }
}
