//! Recording every step that a device runs, from any instance and any thread.
//!
//! A recording registers a log with its device, and each step adds itself to all the logs that it finds there. With
//! none registered, a step reads no clock and allocates nothing.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use isobit_core::{Result, RunContext};
use isobit_energy::{Activity, Meter, Window};
use parking_lot::Mutex;

use crate::step_log::{LaunchTimings, StepLog, StepRecord};
use crate::{Device, Instance, Profile};

/// How much a [`Recording`] keeps. Each level includes the levels before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Detail {
    /// Time and energy. Steps run as they otherwise would.
    Totals,
    /// Time and energy by op kind. Each launch is timed, which on a GPU means waiting for it.
    Ops,
    /// Every step and launch, for [`Profile::write_timeline`].
    Timeline,
}

/// The log of each recording that is in progress on a device. The list is locked before any log in it.
pub(crate) type ActiveLogs = Mutex<Vec<Arc<Mutex<StepLog>>>>;

/// A record of every step on a device, from [`Device::record`] until it is finished or dropped.
pub struct Recording {
    device: Device,
    meter: Meter,
    /// The meter's readings at the start.
    window: Window,
    log: Arc<Mutex<StepLog>>,
}

impl Device {
    /// The most detail that a recording in progress wants, if there is one.
    fn highest_recording_detail(&self) -> Option<Detail> {
        self.logs().lock().iter().map(|log| log.lock().detail).max()
    }

    /// Starts to record the device's steps. Recordings may overlap, and change no result.
    pub fn record(&self, detail: Detail) -> Result<Recording> {
        let meter = self.meter()?;
        let window = meter.start();
        let log = Arc::new(Mutex::new(StepLog::new(detail)));
        self.logs().lock().push(log.clone());
        Ok(Recording { device: self.clone(), meter, window, log })
    }

    /// Runs work that uses the device's hardware without a [`Program`](crate::Program), such as a call to a vendor's
    /// library, and adds it to the recordings as one step of this cost.
    pub fn record_work<T>(
        &self,
        cost: isobit_core::Cost,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let start = Instant::now();
        let result = work()?;
        let activity = Activity::new(start.elapsed(), cost);
        for log in self.logs().lock().iter() {
            let mut log = log.lock();
            log.activity += activity;
            log.count += 1;
        }
        Ok(result)
    }
}

impl Recording {
    /// The time since the recording began.
    pub fn elapsed(&self) -> Duration {
        self.window.elapsed()
    }

    /// Ends the recording, and attributes its time and energy.
    pub fn finish(self) -> Profile {
        let log = std::mem::replace(&mut *self.log.lock(), StepLog::new(Detail::Totals));
        let energy = self.window.energy(log.activity);
        Profile::new(energy, log, &self.meter, self.device.to_string())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.device.logs().lock().retain(|log| !Arc::ptr_eq(log, &self.log));
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recording of {}", self.device)
    }
}

impl Instance {
    /// Runs a step, and adds it to the device's recordings and to `trace_log`.
    pub(crate) fn step_and_record(&mut self, trace_log: Option<&mut StepLog>) -> Result<()> {
        let recording_detail = self.program.device().highest_recording_detail();
        let trace_detail = trace_log.as_ref().map(|log| log.detail);
        let Some(detail) = recording_detail.max(trace_detail) else {
            return self.execute(&mut RunContext::default());
        };

        let record = self.execute_measured(detail)?;
        if let Some(log) = trace_log {
            log.add(&record);
        }
        for log in self.program.device().logs().lock().iter() {
            log.lock().add(&record);
        }
        Ok(())
    }

    fn execute_measured(&mut self, detail: Detail) -> Result<StepRecord> {
        let cost = self.cost()?;
        let mut launches = None;
        if detail >= Detail::Ops {
            launches = Some(LaunchTimings::new(self.launch_costs()?));
        }
        let mut context = match &mut launches {
            Some(timings) => RunContext::timed(&mut timings.times),
            None => RunContext::default(),
        };

        let start = Instant::now();
        self.execute(&mut context)?;
        let activity = Activity::new(start.elapsed(), cost);
        Ok(StepRecord { program: self.program.clone(), start, activity, launches })
    }
}
