//! A suite with its devices open, cut into tasks that can run side by side.

use std::sync::atomic::{AtomicUsize, Ordering};

use isobit_core::float::with_standard_mode;
use isobit_core::{DeviceOptions, Error, Op, OpKind, Registry, Result, ensure};
use isobit_runtime::Device;
use serde::{Deserialize, Serialize};

use super::call_checks::CallsByOp;
use super::device_checks::DEVICE_CHECKS;
use super::isolation::Doing;
use super::{Event, Observer, Progress, Suite, Target};
use crate::case::Case;
use crate::checks::{Miss, Verdict};
use crate::report::DeviceEntry;
use crate::{Cases, Outcome, REFERENCE, cases};

/// A suite with its devices open.
pub(super) struct Run<'a> {
    pub(super) suite: &'a Suite,
    pub(super) registry: &'a Registry,
    pub(super) reference: Device,
    pub(super) targets: Vec<Target>,
    pub(super) families: Vec<Cases>,
    /// The calls of the suite's graphs.
    pub(super) calls: CallsByOp,
    /// Cases of more operations than this are left out.
    pub(super) most_operations: f64,
    /// In a worker process, what has crashed or hung so far.
    pub(super) culprits: Option<&'a [Doing]>,
}

/// Each kind relies on the kernels that those before it check.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Task {
    Primitive(String),
    OtherOp(String),
    /// The number of a check of a whole device.
    Device(usize),
    Registry,
}

impl Task {
    fn name(&self) -> &str {
        match self {
            Self::Primitive(op) | Self::OtherOp(op) => op,
            Self::Device(number) => DEVICE_CHECKS[*number].0,
            Self::Registry => "registry",
        }
    }
}

impl<'a> Run<'a> {
    /// Opens the suite's devices, and plans its graphs there. Also gives the outcomes of doing so.
    pub(super) fn open(suite: &'a Suite, registry: &'a Registry) -> Result<(Self, Vec<Outcome>)> {
        let (targets, mut outcomes) = suite.open(registry)?;
        let mut run = Self::new(suite, registry, targets)?;
        outcomes.extend(run.collect_calls());
        Ok((run, outcomes))
    }

    pub(super) fn new(
        suite: &'a Suite,
        registry: &'a Registry,
        targets: Vec<Target>,
    ) -> Result<Self> {
        if suite.energy {
            // A wrong energy model is found before the checks, not after them.
            for target in &targets {
                target.device.meter()?;
            }
        }
        let families = cases::built_in().into_iter().chain(suite.extra.clone());
        let families =
            families.map(|family| if suite.sample { family.sample() } else { family }).collect();
        let reference = Device::open_in(registry, REFERENCE, &DeviceOptions::new())?;
        Ok(Self {
            suite,
            registry,
            reference,
            targets,
            families,
            calls: CallsByOp::new(),
            most_operations: f64::INFINITY,
            culprits: None,
        })
    }

    pub(super) fn devices(&self) -> Vec<DeviceEntry> {
        self.targets.iter().map(|target| DeviceEntry::of(&target.name, &target.device)).collect()
    }

    /// The cases of an op that were asked for.
    pub(super) fn cases(&self, op: &dyn Op) -> Vec<Case<'_>> {
        let Suite { cases: names, seed, thorough, .. } = self.suite;
        let mut cases = Vec::new();
        for family in self.families.iter().filter(|family| family.op == op.name()) {
            if names.is_empty() {
                cases.extend(family.list(*seed, *thorough));
            } else {
                cases.extend(names.iter().filter_map(|name| family.parse(name)));
            }
        }
        cases
    }

    pub(super) fn tasks(&self) -> Vec<Task> {
        let task = |op: &dyn Op| {
            if op.kind() == OpKind::Primitive {
                Task::Primitive(op.name().into())
            } else {
                Task::OtherOp(op.name().into())
            }
        };
        let mut tasks: Vec<_> =
            self.registry.ops().filter(|&op| self.wants_op(op)).map(task).collect();
        if !self.suite.graphs.is_empty() {
            tasks.retain(|task| self.calls.contains_key(task.name()));
        } else if self.suite.ops.is_empty() && self.suite.kernels.is_empty() {
            tasks.extend(
                (0..DEVICE_CHECKS.len())
                    .map(Task::Device)
                    .filter(|task| self.suite.wants_case(task.name())),
            );
            tasks.extend(self.suite.cases.is_empty().then_some(Task::Registry));
        }
        tasks.sort();
        tasks
    }

    pub(super) fn perform(&self, task: &Task) -> Result<Vec<Outcome>> {
        with_standard_mode(|| match *task {
            Task::Primitive(ref op) | Task::OtherOp(ref op) if !self.suite.graphs.is_empty() => {
                Ok(self.check_calls(self.registry.op(op)?))
            }
            Task::Primitive(ref op) | Task::OtherOp(ref op) => self.check_op(self.registry.op(op)?),
            Task::Device(number) => Ok(self.check_devices(task.name(), DEVICE_CHECKS[number].1)),
            Task::Registry => Ok(self.check_registry()),
        })
    }

    /// A name that matches nothing would leave a run that checks less than was asked.
    pub(super) fn check_names(&self) -> Result<()> {
        if !self.suite.graphs.is_empty() {
            let Suite { cases, sample, energy, .. } = self.suite;
            ensure!(
                cases.is_empty() && !sample && !energy,
                "a graph's calls have no named cases, sample or benchmarks"
            );
        }
        for op in &self.suite.ops {
            self.registry.op(op)?;
            let is_called = self.calls.is_empty() || self.calls.contains_key(op);
            let called = || Vec::from_iter(self.calls.keys().map(String::as_str)).join(", ");
            ensure!(is_called, "no device gets a call of `{op}`; the calls are of {}", called());
        }
        for id in &self.suite.kernels {
            let on_a_target = |backend: &str| {
                self.targets.iter().any(|target| target.device.backend() == backend)
            };
            let found = self
                .registry
                .kernels()
                .iter()
                .find(|kernel| kernel.id() == *id && on_a_target(kernel.backend()));
            let Some(kernel) = found else {
                return Err(Error::invalid(format!(
                    "the backends being checked have no kernel `{id}`; an id is backend/name, and a kernel that is linked into another program is checked there, with `Suite`"
                )));
            };
            let op = self.registry.op(kernel.op()).map_err(|error| error.about(id))?;
            let is_seen = matches!(op.kind(), OpKind::Primitive | OpKind::Composite);
            ensure!(is_seen, "{id}: no node is ever a `{}`", op.name());
        }
        for name in &self.suite.cases {
            let checks = DEVICE_CHECKS.map(|(name, _)| name);
            let found = checks.contains(&name.as_str())
                || self.families.iter().any(|family| family.parse(name).is_some());
            ensure!(
                found,
                "there is no case `{name}`; give a name that a failure printed, or one of {}",
                checks.join(", ")
            );
        }
        Ok(())
    }

    pub(super) fn wants_op(&self, op: &dyn Op) -> bool {
        let Suite { ops, kernels, cases, .. } = self.suite;
        let has_kernel = || {
            self.registry
                .kernels()
                .iter()
                .any(|kernel| kernel.op() == op.name() && kernels.contains(&kernel.id()))
        };
        (ops.is_empty() || ops.iter().any(|name| name == op.name()))
            && (kernels.is_empty() || has_kernel())
            && (cases.is_empty()
                || cases.iter().any(|case| case.split('/').next() == Some(op.name())))
    }
}

/// Runs tasks side by side, since the reference has one thread. The outcomes keep the tasks' order.
pub(super) fn run_all(
    tasks: &[Task],
    perform: &(dyn Fn(&Task) -> Result<Vec<Outcome>> + Sync),
    observer: &Observer<'_>,
) -> Result<Vec<Outcome>> {
    /// Each may hold a gigabyte at the largest cases.
    const MAX_WORKERS: usize = 4;
    let next = AtomicUsize::new(0);
    let work = || {
        let mut results = Vec::new();
        loop {
            let done = next.fetch_add(1, Ordering::Relaxed);
            let Some(task) = tasks.get(done) else { return results };
            observer(Event::Started(Progress { name: task.name(), done, total: tasks.len() }));
            let result = perform(task);
            if let Ok(outcomes) = &result {
                observer(Event::Finished(outcomes));
            }
            results.push((done, result));
        }
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        let workers: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .flat_map(|worker| {
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    });
    results.sort_by_key(|&(task, _)| task);
    Ok(results
        .into_iter()
        .map(|(_, outcomes)| outcomes)
        .collect::<Result<Vec<_>, Error>>()?
        .concat())
}

/// Runs a check, turning a backend's panic into its failure.
pub(crate) fn guarded<T>(check: impl FnOnce() -> Verdict<T>) -> Verdict<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(check)).unwrap_or_else(|panic| {
        let message = isobit_core::internal::panic_message(&*panic);
        Err(Miss::Failed("running", format!("it panicked: {message}")))
    })
}
