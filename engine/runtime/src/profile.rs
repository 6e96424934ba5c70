//! Where the time and the energy of some steps went.
//!
//! Launches are timed one by one, but an energy meter is far too slow to measure one. So the total energy is attributed
//! to ops in proportion to the energy model's estimate for each, and the shares always add up to that total.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use isobit_core::Cost;
use isobit_energy::{Activity, Energy, Joules, Meter};

use crate::Detail;
use crate::step_log::StepLog;

/// The time and the energy that one kind of op took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpTime {
    /// The op's name. The time outside any launch has the last row, which is named `(between launches)`.
    pub op: String,
    /// How many kernels were launched for the op.
    pub launches: usize,
    /// The total time of those launches.
    pub time: Duration,
    /// The op's share of the total energy, in proportion to its estimate.
    pub joules: Joules,
}

impl fmt::Display for OpTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<18} {:>9.1?}  {:8}", self.op, self.time, self.joules)?;
        if self.launches > 0 {
            write!(f, "  {:>4} launches", self.launches)?;
        }
        Ok(())
    }
}

/// What a [`Recording`](crate::Recording) found.
#[derive(Clone)]
#[non_exhaustive]
pub struct Profile {
    /// The energy from the start of the recording to its end, between steps too.
    pub energy: Energy,
    /// How many steps ran.
    pub steps: usize,
    /// The time and the energy by op kind, longest first, from [`Detail::Ops`] up. The joules add up to the total.
    pub ops: Vec<OpTime>,
    pub(crate) log: StepLog,
    pub(crate) device_name: String,
    pub(crate) attribution: EnergyAttribution,
}

impl Profile {
    pub(crate) fn new(energy: Energy, log: StepLog, meter: &Meter, device_name: String) -> Self {
        let rows = partition_by_op(&log, energy.time);
        let attribution = EnergyAttribution::new(meter, &energy, log.activity, &rows);

        let mut ops = Vec::new();
        if log.detail >= Detail::Ops {
            for row in rows {
                let joules = attribution.share(row.time, row.activity);
                ops.push(OpTime {
                    op: row.op.into(),
                    launches: row.launches,
                    time: row.time,
                    joules,
                });
            }
        }
        ops.sort_by_key(|op| (op.launches == 0, Reverse(op.time)));
        Self { energy, steps: log.count, ops, log, device_name, attribution }
    }
}

/// An [`OpTime`] before it has its share of the energy.
struct ProfileRow {
    op: &'static str,
    launches: usize,
    time: Duration,
    /// What the device did within `time`.
    activity: Activity,
}

/// Divides the `elapsed` time of a log into a row for each op, and a last row for the rest.
fn partition_by_op(log: &StepLog, elapsed: Duration) -> Vec<ProfileRow> {
    let mut rows = Vec::new();
    for (&op, totals) in &log.by_op {
        let activity = totals.activity;
        rows.push(ProfileRow { op, launches: totals.launches, time: activity.busy, activity });
    }

    // Between launches, the device counts as busy within a step and as idle outside one.
    let in_launches: Duration = rows.iter().map(|row| row.time).sum();
    let step_overhead = log.activity.busy.saturating_sub(in_launches);
    rows.push(ProfileRow {
        op: "(between launches)",
        launches: 0,
        time: elapsed.saturating_sub(in_launches),
        activity: Activity::new(step_overhead, Cost::default()),
    });
    rows
}

/// Divides a total energy among stretches of time, in proportion to their weights.
#[derive(Clone)]
pub(crate) struct EnergyAttribution {
    weighting: Weighting,
    total: Joules,
    total_weight: f64,
}

#[derive(Clone)]
enum Weighting {
    /// By this meter's estimate of the energy.
    Estimate(Meter),
    /// By duration, for when every estimate is 0.
    Time,
}

impl Weighting {
    fn weight(&self, time: Duration, activity: Activity) -> f64 {
        match self {
            Self::Estimate(meter) => meter.estimate(time, activity).value(),
            Self::Time => time.as_secs_f64(),
        }
    }
}

impl EnergyAttribution {
    /// `rows` partition the time of `energy`, in which the device did `activity`.
    fn new(meter: &Meter, energy: &Energy, activity: Activity, rows: &[ProfileRow]) -> Self {
        let has_estimate = meter.estimate(energy.time, activity).value() > 0.0;
        let weighting =
            if has_estimate { Weighting::Estimate(meter.clone()) } else { Weighting::Time };
        let sum: f64 = rows.iter().map(|row| weighting.weight(row.time, row.activity)).sum();
        // The sum is a divisor, so it must not be 0.
        Self { weighting, total: energy.total, total_weight: sum.max(f64::MIN_POSITIVE) }
    }

    /// The energy attributed to a stretch of `time` in which the device did `activity`.
    pub(crate) fn share(&self, time: Duration, activity: Activity) -> Joules {
        self.total.share(self.weighting.weight(time, activity) / self.total_weight)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} steps in {:.1?}: {}", self.steps, self.energy.time, self.energy)?;
        for op in &self.ops {
            writeln!(f, "  {op}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
