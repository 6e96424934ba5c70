//! Recording the steps that a device runs, whoever starts them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use isobit_core::{Result, RunContext};
use isobit_energy::{Activity, Meter, Window};
use parking_lot::Mutex;

use crate::profile::{Launches, Log, StepLog};
use crate::{Device, Instance, Profile};

/// How much a [`Recording`] keeps. Each keeps what those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Detail {
    /// Time and energy. Steps run as they otherwise would.
    Totals,
    /// Both by op kind. Each launch is timed, which on a GPU means waiting for it.
    Ops,
    /// Every step and launch, for [`Profile::write_timeline`].
    Timeline,
}

/// The logs that a device's steps are added to.
pub(crate) type Logs = Mutex<Vec<Arc<Mutex<Log>>>>;

/// A record of every step on a device, from [`Device::record`] until it is finished or dropped.
pub struct Recording {
    device: Device,
    meter: Meter,
    window: Window,
    log: Arc<Mutex<Log>>,
}

impl Device {
    /// Starts to record. Recordings may overlap, and change no result.
    pub fn record(&self, detail: Detail) -> Result<Recording> {
        let meter = self.meter()?;
        let (window, log) = (meter.start(), Arc::new(Mutex::new(Log::new(detail))));
        self.logs().lock().push(log.clone());
        Ok(Recording { device: self.clone(), meter, window, log })
    }

    /// Adds to its recordings a step that was run by other means than an [`Instance`].
    #[doc(hidden)]
    pub fn note_step(&self, time: Duration, cost: isobit_core::Cost) {
        for log in self.logs().lock().iter() {
            let mut log = log.lock();
            log.activity += Activity::new(time, cost);
            log.count += 1;
        }
    }
}

impl Recording {
    /// The time since it began.
    pub fn elapsed(&self) -> Duration {
        self.window.elapsed()
    }

    /// Ends it.
    pub fn finish(self) -> Profile {
        let log = std::mem::replace(&mut *self.log.lock(), Log::new(Detail::Totals));
        Profile::new(self.window.energy(log.activity), log, &self.meter, self.device.to_string())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.device.logs().lock().retain(|log| !Arc::ptr_eq(log, &self.log));
    }
}

impl std::fmt::Debug for Recording {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Recording of {}", self.device)
    }
}

impl Instance {
    /// Runs a step and adds it to the device's recordings, and to `own`.
    pub(crate) fn run_recorded(&mut self, own: Option<&mut Log>) -> Result<()> {
        let device = self.program.0.device.clone();
        let wanted = device.logs().lock().iter().map(|log| log.lock().detail).max();
        let Some(detail) = wanted.max(own.as_ref().map(|log| log.detail)) else {
            return self.run(&mut RunContext::default());
        };
        let cost = self.cost()?;
        let costs = (detail > Detail::Totals).then(|| self.launch_costs()).transpose()?;
        let mut launches =
            costs.map(|costs| Launches { times: vec![Duration::ZERO; costs.len()], costs });
        let start = Instant::now();
        self.run(
            &mut launches
                .as_mut()
                .map_or_else(RunContext::default, |l| RunContext::timed(&mut l.times)),
        )?;
        let activity = Activity::new(start.elapsed(), cost);
        let step = StepLog { program: self.program.clone(), start, activity, launches };
        own.into_iter().for_each(|log| log.add(&step));
        device.logs().lock().iter().for_each(|log| log.lock().add(&step));
        Ok(())
    }
}
