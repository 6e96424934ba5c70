//! The counters of one meter, with a thread that finds their period and then reads them often enough to see
//! every wrap. Nobody waits for that thread unless they ask for the period.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use isobit_core::{Error, Result};
use parking_lot::Mutex;

use crate::zone::{Role, Tally, Zone};
use crate::{Joules, Part, Processor, Source, unavailable};

/// A window's ends may each miss a period, so this many keep the error near 2%.
pub(crate) const PERIODS: u32 = 50;

/// What is known of a meter beforehand.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    /// The longest that its counter may take to step.
    pub(crate) patience: Duration,
    /// The remedy for a counter that does not.
    pub(crate) if_stuck: &'static str,
}

impl Kind {
    pub(crate) fn stuck(self, zone: &str, time: Duration) -> Error {
        unavailable(format!(
            "{}'s counter for {zone} did not move in {time:.1?}; {}",
            self.name, self.if_stuck
        ))
    }
}

pub(crate) struct Gauge {
    shared: Arc<Shared>,
    /// Dropping it ends the thread.
    stop: Option<mpsc::Sender<()>>,
    thread: Option<std::thread::JoinHandle<()>>,
}

struct Shared {
    kind: Kind,
    zones: Mutex<Vec<Zone>>,
    period: OnceLock<Result<Duration>>,
}

/// What a gauge found between two readings.
#[derive(Default)]
pub(crate) struct Found {
    pub(crate) parts: Vec<Part>,
    pub(crate) apart: Vec<Part>,
    /// The processors that have to be estimated, and why.
    pub(crate) unmetered: Vec<(Processor, Error)>,
}

impl Gauge {
    /// The first zone sets the period.
    pub(crate) fn new(kind: Kind, zones: Vec<Zone>) -> Result<Self> {
        let soonest = zones.iter().filter_map(Zone::soonest_wrap).min();
        let interval = soonest
            .map_or(Duration::MAX, |soonest| soonest / 4)
            .clamp(Duration::from_millis(2), kind.patience / 2);
        let shared = Arc::new(Shared { kind, zones: Mutex::new(zones), period: OnceLock::new() });
        let ((stop, stopped), watched) = (mpsc::channel(), shared.clone());
        let watch = move || {
            let sleep = |time| stopped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            // A counter from elsewhere may panic, and `period` must not then wait for ever.
            let find = std::panic::AssertUnwindSafe(|| watched.find_period(sleep));
            let period = std::panic::catch_unwind(find).unwrap_or(Err(unavailable("it panicked")));
            if watched.period.get_or_init(|| period).is_ok() {
                while sleep(interval) {
                    watched.poll();
                }
            }
        };
        let thread = std::thread::Builder::new().name("isobit-meter".into()).spawn(watch);
        let thread =
            thread.map_err(|error| unavailable(format!("cannot start a thread: {error}")))?;
        Ok(Self { shared, stop: Some(stop), thread: Some(thread) })
    }

    pub(crate) fn name(&self) -> &'static str {
        self.shared.kind.name
    }

    /// The time between the counter's steps. This waits until that is known.
    pub(crate) fn period(&self) -> Result<Duration> {
        self.shared.period.wait().clone()
    }

    /// The names of the zones that are added, and whether any is a model's output.
    pub(crate) fn describe(&self) -> (Vec<String>, bool) {
        let zones = self.shared.zones.lock();
        let added = || zones.iter().filter(|zone| zone.is_added());
        let names = added().map(|zone| zone.counter.name().into()).collect();
        (names, added().any(|zone| zone.counter.is_modelled()))
    }

    pub(crate) fn read(&self) -> Vec<Tally> {
        self.shared.poll()
    }

    /// What each zone gained from `start` to `end`, which were `time` apart, or why that is unknown. `busy` is the
    /// processor that ran launches meanwhile, if any did.
    pub(crate) fn between(
        &self,
        start: &[Tally],
        end: &[Tally],
        time: Duration,
        busy: Option<Processor>,
    ) -> Result<Found> {
        let name = self.name();
        let unknown = || {
            unavailable(format!(
                "{name} has not yet been seen to advance steadily; `isobit energy` checks it"
            ))
        };
        let needed = PERIODS * self.shared.period.get().ok_or_else(unknown)?.clone()?;
        if time < needed {
            return Err(unavailable(format!(
                "{time:.1?} is too short for {name}; run for {needed:.1?} or more"
            )));
        }
        let mut found = Found::default();
        for (zone, (start, end)) in self.shared.zones.lock().iter().zip(start.iter().zip(end)) {
            let (name, gained) =
                (zone.counter.name(), end.microjoules.wrapping_sub(start.microjoules));
            let source =
                if zone.counter.is_modelled() { Source::Estimated } else { Source::Measured };
            let part = Part {
                name: name.into(),
                joules: Joules::new(gained as f64 / 1e6, source),
                meter: Some(self.name().into()),
                unavailable: None,
            };
            let kept_count = start.faults == end.faults;
            match zone.role {
                Role::Apart if kept_count && gained > 0 => found.apart.push(part),
                Role::Apart => {}
                _ if !kept_count => return Err(unavailable(&zone.fault)),
                _ if !zone.is_added() => {}
                _ if gained > 0 => found.parts.push(part),
                Role::PowerGated(processor) if busy == Some(processor) => {
                    let meter = self.name();
                    let reason = format!(
                        "{meter} gave 0 W for {name} while it worked; set the estimate's coefficients for it"
                    );
                    found.unmetered.push((processor, unavailable(reason)));
                }
                Role::PowerGated(_) => found.parts.push(part),
                Role::Needed | Role::Optional => return Err(self.shared.kind.stuck(name, time)),
            }
        }
        Ok(found)
    }
}

impl Shared {
    fn poll(&self) -> Vec<Tally> {
        let mut zones = self.zones.lock();
        zones.iter_mut().for_each(|zone| zone.poll(self.kind));
        zones.iter().map(|zone| zone.tally).collect()
    }

    /// The median time between steps. A counter that is faster than the polling gets the polling's period.
    fn find_period(&self, sleep: impl Fn(Duration) -> bool) -> Result<Duration> {
        const STEPS: usize = 6;
        let (mut steps, mut last, mut since) = (Vec::new(), self.poll()[0], Instant::now());
        while steps.len() < STEPS {
            // Slow counters are slow to read too, so the polling eases off.
            if !sleep((since.elapsed() / 16).max(Duration::from_micros(250))) {
                return Err(unavailable("it was closed"));
            }
            let (waited, tally) = (since.elapsed(), self.poll()[0]);
            if tally.microjoules != last.microjoules {
                steps.push(std::mem::replace(&mut since, Instant::now()).elapsed());
                last = tally;
            } else if waited > self.kind.patience && tally.faults > last.faults {
                return Err(unavailable(&self.zones.lock()[0].fault));
            }
        }
        // The first wait began part-way through a period.
        steps[1..].sort();
        Ok(steps[STEPS / 2])
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.stop = None;
        // A counter's own cleaning up, such as ending a child process, must happen before the program exits.
        let _ = self.thread.take().map(std::thread::JoinHandle::join);
    }
}
