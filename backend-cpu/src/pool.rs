//! Threads for launches that last microseconds.
//!
//! Waking a sleeping thread takes longer than most launches, so workers spin between them, for a
//! bounded time. A launch waits for its tasks and never for a thread, so a worker that the system has
//! set aside holds nothing up unless it is in the middle of a task.
//!
//! Each thread starts on a consecutive share of the tasks, and then helps with the others'. So launches that cut their
//! rows alike find them in the same core's cache, and a thread can fetch its next weights while it has nothing to do.

use std::cell::UnsafeCell;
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

use crate::upcoming::{Fetcher, Upcoming};

/// Long enough to span the host's work between two decode steps.
const SPIN: Duration = Duration::from_millis(1);

/// Takes a task's number and the running thread's.
type Job<'a> = dyn Fn(usize, usize) -> Result<()> + Sync + 'a;

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

/// A cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

#[derive(Default)]
struct Shared {
    /// For each thread, the tasks that are left of its share.
    unclaimed: Vec<Counter>,
    unfinished: Counter,
    sleepers: Counter,
    /// The job, its number of tasks, and what follows it. Written only while no task is unfinished, and read only by a
    /// thread that holds a task.
    job: UnsafeCell<Option<(&'static Job<'static>, usize, Upcoming)>>,
    /// A task's error or panic.
    failure: Mutex<Option<Error>>,
    closing: AtomicBool,
}

// SAFETY: `job` is the only field that is not `Sync`, and its comment gives the rule.
unsafe impl Sync for Shared {}

impl Pool {
    /// A pool in which the caller is one of `threads`.
    pub(crate) fn new(threads: usize) -> Result<Self> {
        let unclaimed = (0..threads).map(|_| Counter::default()).collect();
        let mut pool = Self {
            shared: Arc::new(Shared { unclaimed, ..Shared::default() }),
            workers: Vec::new(),
        };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let worker = std::thread::Builder::new()
                .name(format!("isobit-{thread}"))
                .spawn(move || with_standard_mode(|| shared.serve(thread)))
                .map_err(|error| {
                    Error::new(ErrorKind::Device, format!("cannot start a thread: {error}"))
                })?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    /// Runs each task once, and returns when all have finished.
    pub(crate) fn run(&mut self, tasks: usize, upcoming: Upcoming, job: &Job<'_>) -> Result<()> {
        let shared = &*self.shared;
        if tasks == 1 || self.workers.is_empty() {
            (0..tasks).for_each(|task| shared.attempt(job, task, 0));
        } else {
            // SAFETY: no task is unfinished, so no thread reads the cell. None uses the job after the
            // wait below, so its lifetime may be hidden.
            unsafe {
                *shared.job.get() =
                    Some((std::mem::transmute::<&Job<'_>, &Job<'static>>(job), tasks, upcoming))
            };
            shared.unfinished.0.store(tasks, Relaxed);
            for (thread, unclaimed) in shared.unclaimed.iter().enumerate().rev() {
                unclaimed
                    .0
                    .store(shared.edge(tasks, thread + 1) - shared.edge(tasks, thread), Release);
            }
            fence(SeqCst);
            if shared.sleepers.0.load(SeqCst) > 0 {
                self.workers.iter().for_each(|worker| worker.thread().unpark());
            }
            let mut fetcher = Fetcher::default();
            shared.work(0, &mut fetcher);
            while !spin_until(&mut fetcher, || shared.unfinished.0.load(Acquire) == 0) {}
        }
        shared.failure.lock().take().map_or(Ok(()), Err)
    }
}

impl Shared {
    /// Where a thread's share of some tasks starts. Thread 0 gets any larger share, since it starts first.
    fn edge(&self, tasks: usize, thread: usize) -> usize {
        let threads = self.unclaimed.len();
        tasks / threads * thread + (tasks % threads * thread).div_ceil(threads)
    }

    fn serve(&self, thread: usize) {
        let wanted = || self.unclaimed[thread].0.load(SeqCst) > 0 || self.closing.load(SeqCst);
        let mut fetcher = Fetcher::default();
        while !self.closing.load(SeqCst) {
            if !spin_until(&mut fetcher, wanted) {
                // Either the caller sees a sleeper and wakes it, or the sleeper sees the tasks.
                self.sleepers.0.fetch_add(1, SeqCst);
                if !wanted() {
                    std::thread::park();
                }
                self.sleepers.0.fetch_sub(1, SeqCst);
            }
            self.work(thread, &mut fetcher);
        }
    }

    fn work(&self, thread: usize, fetcher: &mut Fetcher) {
        let threads = self.unclaimed.len();
        for owner in (thread..threads).chain(0..thread) {
            let (unclaimed, mut done) = (&self.unclaimed[owner].0, 0);
            while let Ok(left) =
                unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1))
            {
                // SAFETY: this thread holds a task, so the job is in place and stays so.
                if let Some((job, tasks, upcoming)) = unsafe { *self.job.get() } {
                    self.attempt(job, self.edge(tasks, owner + 1) - left, thread);
                    fetcher.aim(upcoming, |tasks| {
                        self.edge(tasks, thread)..self.edge(tasks, thread + 1)
                    });
                }
                done += 1;
            }
            if done > 0 {
                self.unfinished.0.fetch_sub(done, Release);
            }
        }
    }

    fn attempt(&self, job: &Job<'_>, task: usize, thread: usize) {
        let message = match catch_unwind(AssertUnwindSafe(|| job(task, thread))) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => format!("the kernel panicked: {}", panic_message(&*panic)),
        };
        *self.failure.lock() = Some(Error::new(ErrorKind::Device, message));
    }
}

/// Whether `ready` came true within [`SPIN`]. It yields now and then, in case cores are short.
fn spin_until(fetcher: &mut Fetcher, ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..512 {
            if ready() {
                return true;
            }
            if !fetcher.fetch_some() {
                std::hint::spin_loop();
            }
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return false;
        }
        std::thread::yield_now();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to pass on.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_across_sleeps() {
        let mut pool = Pool::new(4).unwrap();
        let runs: Vec<AtomicUsize> = (0..9).map(|_| AtomicUsize::new(0)).collect();
        for round in 0..2000 {
            if round % 500 == 0 {
                std::thread::sleep(3 * SPIN);
            }
            pool.run(round % 10, Upcoming::default(), &|task, _| {
                runs[task].fetch_add(1, Relaxed);
                Ok(())
            })
            .unwrap();
        }
        let counts: Vec<usize> = runs.iter().map(|count| count.load(Relaxed)).collect();
        assert_eq!(counts, [1800, 1600, 1400, 1200, 1000, 800, 600, 400, 200]);
    }

    #[test]
    fn a_launch_does_not_wait_for_threads_that_never_come() {
        let unclaimed = (0..4).map(|_| Counter::default()).collect();
        let shared = Arc::new(Shared { unclaimed, ..Shared::default() });
        let (mut pool, ran) =
            (Pool { shared, workers: vec![std::thread::spawn(|| ())] }, Mutex::new(Vec::new()));
        pool.run(7, Upcoming::default(), &|task, thread| {
            ran.lock().push((task, thread));
            Ok(())
        })
        .unwrap();
        assert_eq!(*ran.lock(), [0, 1, 2, 3, 4, 5, 6].map(|task| (task, 0)));
    }

    #[test]
    fn a_panicking_task_is_an_error_and_the_pool_goes_on() {
        let mut pool = Pool::new(2).unwrap();
        let error = pool
            .run(8, Upcoming::default(), &|task, _| {
                if task == 5 { panic!("not five") } else { Ok(()) }
            })
            .unwrap_err();
        assert_eq!(error.to_string(), "the kernel panicked: not five");
        assert!(pool.run(8, Upcoming::default(), &|_, _| Ok(())).is_ok());
    }

    #[test]
    fn idle_workers_sleep() {
        let mut pool = Pool::new(3).unwrap();
        pool.run(8, Upcoming::default(), &|_, _| Ok(())).unwrap();
        let asleep = (0..5000).any(|_| {
            std::thread::sleep(SPIN);
            pool.shared.sleepers.0.load(SeqCst) == 2
        });
        assert!(asleep);
    }
}
