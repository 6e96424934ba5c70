//! The measurements of one step, and the log that a recording or a trace adds them up in.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use isobit_core::Cost;
use isobit_energy::Activity;

use crate::{Detail, Program};

/// A log keeps no more steps for its timeline once it has this many steps and launches. They take about 25 MB in memory
/// and 300 MB as a file, which is near the most that a browser opens.
const MAX_TIMELINE_EVENTS: usize = 1 << 20;

/// The duration and the cost of each launch of one step.
#[derive(Clone)]
pub(crate) struct LaunchTimings {
    /// The driver fills these in as the step runs.
    pub(crate) times: Vec<Duration>,
    costs: Vec<Cost>,
}

impl LaunchTimings {
    pub(crate) fn new(costs: Vec<Cost>) -> Self {
        Self { times: vec![Duration::ZERO; costs.len()], costs }
    }

    pub(crate) fn activities(&self) -> impl Iterator<Item = Activity> {
        self.times.iter().zip(&self.costs).map(|(&time, &cost)| Activity::new(time, cost))
    }
}

/// The measurements of one step.
#[derive(Clone)]
pub(crate) struct StepRecord {
    pub(crate) program: Program,
    pub(crate) start: Instant,
    /// The duration and the cost of the whole step.
    pub(crate) activity: Activity,
    /// Launches are timed only if some log wants more than totals.
    pub(crate) launches: Option<LaunchTimings>,
}

/// The sums over the launches that are attributed to one op.
#[derive(Clone, Copy, Default)]
pub(crate) struct OpTotals {
    pub(crate) launches: usize,
    pub(crate) activity: Activity,
}

/// Running totals over steps, to the level of detail asked for.
#[derive(Clone)]
pub(crate) struct StepLog {
    pub(crate) detail: Detail,
    pub(crate) start: Instant,
    /// The sum over all steps.
    pub(crate) activity: Activity,
    /// The number of steps.
    pub(crate) count: usize,
    /// By the op's name, from [`Detail::Ops`] up.
    pub(crate) by_op: BTreeMap<&'static str, OpTotals>,
    /// The steps to draw, at [`Detail::Timeline`].
    pub(crate) timeline: Vec<StepRecord>,
    timeline_events: usize,
}

impl StepLog {
    pub(crate) fn new(detail: Detail) -> Self {
        Self {
            detail,
            start: Instant::now(),
            activity: Activity::default(),
            count: 0,
            by_op: BTreeMap::new(),
            timeline: Vec::new(),
            timeline_events: 0,
        }
    }

    pub(crate) fn add(&mut self, step: &StepRecord) {
        // A step that was already running on another thread when the log began is left out.
        if step.start < self.start {
            return;
        }
        self.activity += step.activity;
        self.count += 1;

        if self.detail >= Detail::Ops
            && let Some(timings) = &step.launches
        {
            let plan = step.program.plan();
            for (launch, activity) in plan.launches().iter().zip(timings.activities()) {
                let totals = self.by_op.entry(plan.origin(launch).op).or_default();
                totals.launches += 1;
                totals.activity += activity;
            }
            if self.detail == Detail::Timeline && self.timeline_events < MAX_TIMELINE_EVENTS {
                self.timeline_events += 1 + timings.times.len();
                self.timeline.push(step.clone());
            }
        }
    }
}
