//! One counter, turned into a total that never wraps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use isobit_core::{EnergyCounter, Result};

use crate::Processor;
use crate::gauge::Kind;

/// More than any one zone draws. It sets how soon a counter could wrap, and tells a wrap from a reset.
const MOST_WATTS: f64 = 2000.0;

/// What a counter counts for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Added, and must advance.
    Needed,
    /// As `Needed`, once it has advanced. Some machines list a `dram` zone that stays at 0.
    Optional,
    /// Added. This processor draws nothing while it is switched off, but must advance when it works.
    PowerGated(Processor),
    /// Shown, and not added.
    Apart,
}

/// A counter's total, and how often it has lost count. Two tallies with the same faults can be subtracted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) microjoules: u64,
    pub(crate) faults: u64,
}

pub(crate) struct Zone {
    pub(crate) counter: Arc<dyn EnergyCounter>,
    pub(crate) role: Role,
    last: Option<(u64, Instant)>,
    /// When it was last seen to have advanced.
    moved: Instant,
    pub(crate) tally: Tally,
    /// Why it last lost count.
    pub(crate) fault: String,
    /// Set by a meter that finds, as it reads, that another zone includes this one.
    pub(crate) included_elsewhere: Arc<AtomicBool>,
}

impl Zone {
    /// Fails if the counter cannot be read.
    pub(crate) fn new(counter: Arc<dyn EnergyCounter>, role: Role) -> Result<Self> {
        let last = Some((counter.read()?, Instant::now()));
        Ok(Self {
            counter,
            role,
            last,
            moved: Instant::now(),
            tally: Tally::default(),
            fault: String::new(),
            included_elsewhere: Arc::default(),
        })
    }

    /// Whether standing still is a fault, whatever the device is doing.
    pub(crate) fn must_advance(&self) -> bool {
        self.role == Role::Needed || self.role == Role::Optional && self.tally.microjoules > 0
    }

    /// Whether it is one of the parts of a total.
    pub(crate) fn is_added(&self) -> bool {
        match self.role {
            Role::PowerGated(_) => !self.included_elsewhere.load(Relaxed),
            _ => self.must_advance(),
        }
    }

    /// The soonest that it could pass its whole range.
    pub(crate) fn soonest_wrap(&self) -> Option<Duration> {
        self.counter.range().map(|range| Duration::from_secs_f64(1e-6 * range as f64 / MOST_WATTS))
    }

    pub(crate) fn poll(&mut self, kind: Kind) {
        self.accept(kind, self.counter.read(), Instant::now());
    }

    fn accept(&mut self, kind: Kind, reading: Result<u64>, now: Instant) {
        let before =
            std::mem::replace(&mut self.last, reading.as_ref().ok().map(|&value| (value, now)));
        let gained = match (reading, before) {
            (Err(error), _) => Err(error.to_string()),
            (Ok(_), None) => Err(self.fault.clone()),
            (Ok(value), Some((before, then))) => self.gain(kind, before, value, now - then),
        };
        if gained != Ok(0) {
            self.moved = now;
        }
        match gained {
            Ok(0) if self.must_advance() && now - self.moved > kind.patience => {
                self.lose_count(kind.stuck(self.counter.name(), now - self.moved).to_string());
            }
            Ok(gained) => self.tally.microjoules = self.tally.microjoules.wrapping_add(gained),
            Err(reason) => self.lose_count(reason),
        }
    }

    fn lose_count(&mut self, reason: String) {
        (self.tally.faults, self.fault) = (self.tally.faults + 1, reason);
    }

    fn gain(&self, kind: Kind, before: u64, value: u64, gap: Duration) -> Result<u64, String> {
        /// Any gap may be this long, since a thread is not always on time.
        const GRACE: Duration = Duration::from_secs(10);
        let name = self.counter.name();
        if self.soonest_wrap().is_some_and(|soonest| gap > soonest.max(GRACE)) {
            return Err(format!("{name} went unread for {gap:.0?}, so it may have wrapped unseen"));
        }
        let wrapped = || self.counter.range()?.checked_sub(before)?.checked_add(value);
        let gained = value.checked_sub(before).or_else(wrapped).ok_or_else(|| {
            format!("{name} went back from {before} to {value} µJ, and its range is unknown")
        })?;
        let is_possible = 1e-6 * gained as f64 <= MOST_WATTS * (gap + kind.patience).as_secs_f64();
        is_possible.then_some(gained).ok_or_else(|| {
            format!("{name} jumped from {before} to {value} µJ in {gap:.1?}, as after a reset")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Package;

    impl EnergyCounter for Package {
        fn name(&self) -> &str {
            "package-0"
        }

        fn read(&self) -> Result<u64> {
            Ok(0)
        }

        fn range(&self) -> Option<u64> {
            Some(262_143_328_850)
        }
    }

    #[test]
    fn a_process_that_was_stopped_for_long_loses_count() {
        let (mut zone, start) =
            (Zone::new(Arc::new(Package), Role::Needed).unwrap(), Instant::now());
        let kind = Kind { name: "RAPL", patience: Duration::from_secs(1), if_stuck: "" };
        zone.accept(kind, Ok(5), start + Duration::from_secs(100));
        assert_eq!((zone.tally.microjoules, zone.tally.faults), (5, 0));
        zone.accept(kind, Ok(9), start + Duration::from_secs(300));
        assert_eq!((zone.tally.microjoules, zone.tally.faults), (5, 1));
        assert_eq!(zone.fault, "package-0 went unread for 200s, so it may have wrapped unseen");
    }
}
