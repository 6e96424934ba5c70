//! Where the time and the energy of some steps went.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use isobit_core::Cost;
use isobit_energy::{Activity, Energy, Joules, Meter};

use crate::{Detail, Program};

/// About 25 MB in memory and 300 MB as a file, which is near what a browser opens.
pub(crate) const MOST_EVENTS: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Launches {
    pub(crate) times: Vec<Duration>,
    pub(crate) costs: Vec<Cost>,
}

impl Launches {
    pub(crate) fn iter(&self) -> impl Iterator<Item = Activity> {
        self.times.iter().zip(&self.costs).map(|(&time, &cost)| Activity::new(time, cost))
    }
}

#[derive(Clone)]
pub(crate) struct StepLog {
    pub(crate) program: Program,
    pub(crate) start: Instant,
    pub(crate) activity: Activity,
    pub(crate) launches: Option<Launches>,
}

/// Steps, as they are added up.
#[derive(Clone)]
pub(crate) struct Log {
    pub(crate) detail: Detail,
    pub(crate) start: Instant,
    pub(crate) activity: Activity,
    pub(crate) count: usize,
    ops: BTreeMap<&'static str, (usize, Activity)>,
    pub(crate) steps: Vec<StepLog>,
    events: usize,
}

impl Log {
    pub(crate) fn new(detail: Detail) -> Self {
        let (start, activity, ops) = (Instant::now(), Activity::default(), BTreeMap::new());
        Self { detail, start, activity, count: 0, ops, steps: Vec::new(), events: 0 }
    }

    pub(crate) fn add(&mut self, step: &StepLog) {
        // It may have been running on another thread when the log began.
        if step.start < self.start {
            return;
        }
        self.activity += step.activity;
        self.count += 1;
        let Some(launches) = step.launches.as_ref().filter(|_| self.detail > Detail::Totals) else {
            return;
        };
        let plan = step.program.plan();
        for (launch, activity) in plan.steps.iter().zip(launches.iter()) {
            let (count, total) = self.ops.entry(plan.origin(launch).0).or_default();
            *count += 1;
            *total += activity;
        }
        if self.detail == Detail::Timeline && self.events < MOST_EVENTS {
            self.events += 1 + launches.times.len();
            self.steps.push(step.clone());
        }
    }
}

/// The time and the energy that one kind of op took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpTime {
    /// The op's name. The rest of the time has the last row, with no launches, named `(between launches)`.
    pub op: String,
    /// How many kernels were launched for it.
    pub launches: usize,
    /// Their total time.
    pub time: Duration,
    /// Its share of the total, in proportion to its estimate.
    pub joules: Joules,
}

impl fmt::Display for OpTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<18} {:>9.1?}  {:8}", self.op, self.time, self.joules)?;
        if self.launches > 0 { write!(f, "  {:>4} launches", self.launches) } else { Ok(()) }
    }
}

/// What a [`Recording`](crate::Recording) found.
#[derive(Clone)]
#[non_exhaustive]
pub struct Profile {
    /// The energy from its start to its end, between steps too.
    pub energy: Energy,
    /// How many steps ran.
    pub steps: usize,
    /// By op kind, longest first, from [`Detail::Ops`] up. The joules add up to the total.
    pub ops: Vec<OpTime>,
    pub(crate) log: Log,
    pub(crate) device: String,
    pub(crate) shares: Shares,
}

/// Shares a total among launches, in proportion to their estimates or, if those are all 0, their times.
#[derive(Clone)]
pub(crate) struct Shares {
    meter: Option<Meter>,
    total: Joules,
    whole: f64,
}

impl Shares {
    fn weight(&self, time: Duration, activity: Activity) -> f64 {
        self.meter
            .as_ref()
            .map_or(time.as_secs_f64(), |meter| meter.estimate(time, activity).value())
    }

    pub(crate) fn of(&self, time: Duration, activity: Activity) -> Joules {
        self.total.share(self.weight(time, activity) / self.whole)
    }
}

impl Profile {
    pub(crate) fn new(energy: Energy, log: Log, meter: &Meter, device: String) -> Self {
        let launched: Duration = log.ops.values().map(|(_, activity)| activity.busy).sum();
        let waiting = Activity::new(log.activity.busy.saturating_sub(launched), Cost::default());
        let between = ("(between launches)", 0, energy.time.saturating_sub(launched), waiting);
        let rows = log
            .ops
            .iter()
            .map(|(&op, &(launches, activity))| (op, launches, activity.busy, activity));
        let rows: Vec<_> = rows.chain([between]).collect();

        let meter =
            (meter.estimate(energy.time, log.activity).value() > 0.0).then(|| meter.clone());
        let mut shares = Shares { meter, total: energy.total, whole: 1.0 };
        let weights = rows.iter().map(|&(.., time, activity)| shares.weight(time, activity));
        shares.whole = weights.sum::<f64>().max(f64::MIN_POSITIVE);
        let row = |(op, launches, time, activity): (&str, _, _, _)| OpTime {
            op: op.into(),
            launches,
            time,
            joules: shares.of(time, activity),
        };
        let mut ops: Vec<_> =
            rows.into_iter().filter(|_| log.detail > Detail::Totals).map(row).collect();
        ops.sort_by_key(|op| (op.launches == 0, std::cmp::Reverse(op.time)));
        Self { energy, steps: log.count, ops, log, device, shares }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} steps in {:.1?}: {}", self.steps, self.energy.time, self.energy)?;
        self.ops.iter().try_for_each(|op| writeln!(f, "  {op}"))
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
