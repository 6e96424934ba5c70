//! A fork-join thread pool with work stealing, for parallel loops that last microseconds.
//!
//! **Spinning.** Waking a parked thread takes longer than most launches, so an idle worker spins for [`SPIN_TIME`]
//! before it parks. While a thread spins, it [prefetches](crate::prefetch) the weights that it will read next.
//!
//! **Scheduling.** A job's tasks are split statically, into one consecutive range for each thread. So launches that
//! partition their rows alike find them in the same core's cache, and a thread knows which weights to prefetch. A
//! thread's queue is one atomic counter of the tasks left in its range, and a decrement claims the next task. A thread
//! that has emptied its own queue steals from the other queues in the same way.
//!
//! **Joining.** The caller is thread 0. It waits for the count of unfinished tasks to reach zero, and never for a
//! particular thread. So a worker that the OS has descheduled delays nothing, unless it has claimed a task.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use isobit_core::float::with_standard_mode;
use isobit_core::internal::panic_message;
use isobit_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::prefetch::{Prefetcher, WeightStream};

/// How long an idle worker spins before it parks: long enough to span the host's work between two decode steps.
const SPIN_TIME: Duration = Duration::from_millis(1);
/// How many times a spinning thread polls before it reads the clock and yields its core.
const POLLS_PER_YIELD: usize = 512;

/// The body of a parallel loop. Its arguments are the task's number and the running thread's number.
type LoopBody<'a> = dyn Fn(usize, usize) -> Result<()> + Sync + 'a;

/// The parallel loop that the pool is running.
#[derive(Clone, Copy)]
struct Job {
    /// Really borrowed for one call of [`ThreadPool::run`].
    body: &'static LoopBody<'static>,
    tasks: usize,
    next_weights: WeightStream,
}

pub(crate) struct ThreadPool {
    state: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
}

/// A counter with a cache line of its own, which prevents false sharing.
#[derive(Default)]
#[repr(align(128))]
struct PaddedCounter(AtomicUsize);

#[derive(Default)]
struct PoolState {
    /// For each thread, how many tasks at the end of its range are unclaimed.
    queues: Vec<PaddedCounter>,
    unfinished_tasks: PaddedCounter,
    parked_workers: PaddedCounter,
    /// Written only while no task is unfinished, and read only by a thread that has claimed a task.
    job: UnsafeCell<Option<Job>>,
    /// The error or panic of one of the job's tasks.
    failure: Mutex<Option<Error>>,
    shutdown: AtomicBool,
}

// SAFETY: `job` is the only field that is not `Sync`, and the rule in its comment excludes races.
unsafe impl Sync for PoolState {}

impl ThreadPool {
    /// A pool of `threads` threads, counting the one that calls [`Self::run`].
    pub(crate) fn new(threads: usize) -> Result<Self> {
        // If a spawn fails, dropping the pool stops the workers that did start.
        let mut pool = Self { state: Arc::new(PoolState::new(threads)), workers: Vec::new() };
        for thread in 1..threads {
            let state = pool.state.clone();
            let worker = std::thread::Builder::new()
                .name(format!("isobit-{thread}"))
                .spawn(move || with_standard_mode(|| state.worker_loop(thread)))
                .map_err(|error| {
                    Error::new(ErrorKind::Device, format!("cannot start a thread: {error}"))
                        .with_source(error)
                })?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.state.queues.len()
    }

    /// Calls `body` once for each task, and returns when all have finished. Threads that run out of tasks prefetch
    /// `next_weights`.
    pub(crate) fn run(
        &mut self,
        tasks: usize,
        next_weights: WeightStream,
        body: &LoopBody<'_>,
    ) -> Result<()> {
        if tasks == 1 || self.workers.is_empty() {
            for task in 0..tasks {
                self.state.run_task(body, task, 0);
            }
        } else {
            self.fork_join(tasks, next_weights, body);
        }
        match self.state.failure.lock().take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    fn fork_join(&mut self, tasks: usize, next_weights: WeightStream, body: &LoopBody<'_>) {
        let state = &*self.state;
        // SAFETY: no thread uses the body after the join below, so its lifetime may be erased.
        let body = unsafe { std::mem::transmute::<&LoopBody<'_>, &LoopBody<'static>>(body) };
        // SAFETY: no task is unfinished, so no thread reads the cell.
        unsafe { *state.job.get() = Some(Job { body, tasks, next_weights }) };

        // Fork. Each `Release` store publishes the job to the threads that claim a task from that queue.
        state.unfinished_tasks.0.store(tasks, Relaxed);
        for (thread, queue) in state.queues.iter().enumerate().rev() {
            let range = state.task_range(tasks, thread);
            queue.0.store(range.end - range.start, Release);
        }
        // The fence orders the stores above before the load below, which `worker_loop` relies on.
        fence(SeqCst);
        if state.parked_workers.0.load(SeqCst) > 0 {
            for worker in &self.workers {
                worker.thread().unpark();
            }
        }

        let mut prefetcher = Prefetcher::default();
        state.drain_queues(0, &mut prefetcher);

        // Join. The caller never parks.
        let is_finished = || state.unfinished_tasks.0.load(Acquire) == 0;
        while !spin_until(&mut prefetcher, is_finished) {}
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.shutdown.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to pass on.
            let _ = worker.join();
        }
    }
}

impl PoolState {
    fn new(threads: usize) -> Self {
        let queues = (0..threads).map(|_| PaddedCounter::default()).collect();
        Self { queues, ..Self::default() }
    }

    /// `⌈tasks · thread / threads⌉`, without overflow. Rounding up gives thread 0, which starts first, a longer range.
    fn first_task(&self, tasks: usize, thread: usize) -> usize {
        let threads = self.queues.len();
        tasks / threads * thread + (tasks % threads * thread).div_ceil(threads)
    }

    /// The tasks that start in a thread's queue.
    fn task_range(&self, tasks: usize, thread: usize) -> Range<usize> {
        self.first_task(tasks, thread)..self.first_task(tasks, thread + 1)
    }

    fn worker_loop(&self, thread: usize) {
        let should_wake = || self.queues[thread].0.load(SeqCst) > 0 || self.shutdown.load(SeqCst);
        let mut prefetcher = Prefetcher::default();
        while !self.shutdown.load(SeqCst) {
            if !spin_until(&mut prefetcher, should_wake) {
                // No wake-up is lost: either `fork_join` sees this increment and unparks the worker, or the worker
                // sees its tasks here.
                self.parked_workers.0.fetch_add(1, SeqCst);
                if !should_wake() {
                    std::thread::park();
                }
                self.parked_workers.0.fetch_sub(1, SeqCst);
            }
            self.drain_queues(thread, &mut prefetcher);
        }
    }

    /// Runs the tasks in this thread's queue, and then steals from each other queue in turn.
    fn drain_queues(&self, thread: usize, prefetcher: &mut Prefetcher) {
        let threads = self.queues.len();
        for owner in (thread..threads).chain(0..thread) {
            let queue = &self.queues[owner].0;
            let mut finished = 0;
            while let Ok(unclaimed) = queue.fetch_update(Acquire, Relaxed, |n| n.checked_sub(1)) {
                // SAFETY: this thread has claimed a task, so the job is in place until the task counts as finished.
                if let Some(job) = unsafe { *self.job.get() } {
                    let task = self.first_task(job.tasks, owner + 1) - unclaimed;
                    self.run_task(job.body, task, thread);
                    prefetcher.set_target(job.next_weights, |tasks| self.task_range(tasks, thread));
                }
                finished += 1;
            }
            // Every thread writes this counter, so it is updated once for each queue and not for each task.
            if finished > 0 {
                self.unfinished_tasks.0.fetch_sub(finished, Release);
            }
        }
    }

    /// Runs one task, and records its error or panic in `failure`.
    fn run_task(&self, body: &LoopBody<'_>, task: usize, thread: usize) {
        let message = match catch_unwind(AssertUnwindSafe(|| body(task, thread))) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => format!("the kernel panicked: {}", panic_message(&*panic)),
        };
        *self.failure.lock() = Some(Error::new(ErrorKind::Device, message));
    }
}

/// Polls `is_ready` for up to [`SPIN_TIME`], prefetching between polls, and returns whether it came true. The thread
/// yields now and then, in case there are more threads than cores.
fn spin_until(prefetcher: &mut Prefetcher, is_ready: impl Fn() -> bool) -> bool {
    // A short wait never reads the clock.
    let mut start = None;
    loop {
        for _ in 0..POLLS_PER_YIELD {
            if is_ready() {
                return true;
            }
            if !prefetcher.advance() {
                std::hint::spin_loop();
            }
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
            return false;
        }
        std::thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_after_workers_park() {
        let mut pool = ThreadPool::new(4).unwrap();
        let runs: Vec<AtomicUsize> = (0..9).map(|_| AtomicUsize::new(0)).collect();
        let count_run = |task: usize, _| {
            runs[task].fetch_add(1, Relaxed);
            Ok(())
        };
        for round in 0..2000 {
            if round % 500 == 0 {
                std::thread::sleep(3 * SPIN_TIME);
            }
            pool.run(round % 10, WeightStream::default(), &count_run).unwrap();
        }
        let counts: Vec<usize> = runs.iter().map(|count| count.load(Relaxed)).collect();
        assert_eq!(counts, [1800, 1600, 1400, 1200, 1000, 800, 600, 400, 200]);
    }

    #[test]
    fn the_caller_steals_the_tasks_of_workers_that_never_run() {
        let state = Arc::new(PoolState::new(4));
        let mut pool = ThreadPool { state, workers: vec![std::thread::spawn(|| ())] };
        let ran = Mutex::new(Vec::new());
        let record = |task, thread| {
            ran.lock().push((task, thread));
            Ok(())
        };
        pool.run(7, WeightStream::default(), &record).unwrap();
        assert_eq!(*ran.lock(), [0, 1, 2, 3, 4, 5, 6].map(|task| (task, 0)));
    }

    #[test]
    fn a_panicking_task_is_an_error_and_the_pool_goes_on() {
        let mut pool = ThreadPool::new(2).unwrap();
        let panic_on_five = |task, _| if task == 5 { panic!("not five") } else { Ok(()) };
        let error = pool.run(8, WeightStream::default(), &panic_on_five).unwrap_err();
        assert_eq!(error.to_string(), "the kernel panicked: not five");
        assert!(pool.run(8, WeightStream::default(), &|_, _| Ok(())).is_ok());
    }

    #[test]
    fn idle_workers_park() {
        let mut pool = ThreadPool::new(3).unwrap();
        pool.run(8, WeightStream::default(), &|_, _| Ok(())).unwrap();
        let both_parked = (0..5000).any(|_| {
            std::thread::sleep(SPIN_TIME);
            pool.state.parked_workers.0.load(SeqCst) == 2
        });
        assert!(both_parked);
    }
}
