//! A suite with its devices open, cut into tasks that can run side by side.

use std::sync::atomic::{AtomicUsize, Ordering};

use isobit_core::float::with_standard_mode;
use isobit_core::{DeviceOptions, Error, Op, OpKind, Registry, Result, ensure};
use isobit_runtime::Device;
use serde::{Deserialize, Serialize};

use super::device_checks::DEVICE_CHECKS;
use super::isolation::Doing;
use super::{Progress, Suite};
use crate::{Cases, Outcome, REFERENCE, cases};

/// An open device under test.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) name: String,
    pub(super) device: Device,
    /// The same device opened in ways that must not matter.
    pub(super) variations: Vec<Device>,
}

/// A suite with its devices open.
pub(super) struct Run<'a> {
    pub(super) suite: &'a Suite,
    pub(super) registry: &'a Registry,
    pub(super) reference: Device,
    pub(super) targets: Vec<Target>,
    pub(super) families: Vec<Cases>,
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
    pub(super) fn new(
        suite: &'a Suite,
        registry: &'a Registry,
        targets: Vec<Target>,
    ) -> Result<Self> {
        if suite.energy {
            // A wrong energy model is found before the checks, not after them.
            targets.iter().try_for_each(|target| target.device.meter().map(drop))?;
        }
        let families = cases::built_in().into_iter().chain(suite.extra.clone());
        let families =
            families.map(|family| if suite.sample { family.sample() } else { family }).collect();
        let reference = Device::open_in(registry, REFERENCE, &DeviceOptions::new())?;
        Ok(Self { suite, registry, reference, targets, families, culprits: None })
    }

    /// Each device's name and description.
    pub(super) fn devices(&self) -> Vec<(String, String)> {
        self.targets
            .iter()
            .map(|target| (target.name.clone(), target.device.info().description().into()))
            .collect()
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
        if self.suite.ops.is_empty() && self.suite.kernels.is_empty() {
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
            Task::Primitive(ref op) | Task::OtherOp(ref op) => self.check_op(self.registry.op(op)?),
            Task::Device(number) => Ok(self.check_devices(task.name(), DEVICE_CHECKS[number].1)),
            Task::Registry => Ok(self.check_registry()),
        })
    }

    /// A name that matches nothing would leave a run that checks less than was asked.
    pub(super) fn check_names(&self) -> Result<()> {
        self.suite.ops.iter().try_for_each(|op| self.registry.op(op).map(drop))?;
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

    fn wants_op(&self, op: &dyn Op) -> bool {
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

    /// The command that runs one case again.
    pub(super) fn replay(&self, target: &Target, kernel: Option<&str>, case: &str) -> String {
        let quote = |word: &str| {
            let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.=".contains(c));
            if plain { word.to_string() } else { format!("'{}'", word.replace('\'', r"'\''")) }
        };
        let (device, seed) = (&target.device, self.suite.seed.to_string());
        let mut words =
            [&self.suite.replay_with[..], &["--backend".into(), device.backend().into()]].concat();
        for (name, value) in device.options().iter() {
            // Only the built-in backends' options have flags of their own.
            let has_flag = ["cpu", "wgpu", "cuda", "ane"].contains(&device.backend());
            words.extend(if has_flag {
                [format!("--{name}"), value.into()]
            } else {
                ["--option".into(), format!("{name}={value}")]
            });
        }
        let rest = kernel
            .map(|id| ["--kernel", id])
            .into_iter()
            .chain([["--seed", &seed], ["--case", case]])
            .flatten();
        words
            .iter()
            .map(String::as_str)
            .chain(rest)
            .fold("isobit conform".into(), |command, word| format!("{command} {}", quote(word)))
    }
}

/// Runs tasks side by side, since the reference has one thread. The outcomes keep the tasks' order.
pub(super) fn run_all(
    tasks: &[Task],
    perform: &(dyn Fn(&Task) -> Result<Vec<Outcome>> + Sync),
    progress: &(dyn Fn(&Progress<'_>) + Sync),
) -> Result<Vec<Outcome>> {
    /// Each may hold a gigabyte at the largest cases.
    const MAX_WORKERS: usize = 4;
    let next = AtomicUsize::new(0);
    let work = || {
        let claim =
            || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&done| done < tasks.len());
        let run = |done: usize| {
            progress(&Progress { name: tasks[done].name(), done, total: tasks.len() });
            (done, perform(&tasks[done]))
        };
        std::iter::from_fn(claim).map(run).collect::<Vec<_>>()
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
pub(super) fn guarded<T>(
    check: impl FnOnce() -> crate::checks::Verdict<T>,
) -> crate::checks::Verdict<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(check)).unwrap_or_else(|panic| {
        let message = isobit_core::internal::panic_message(&*panic);
        Err(crate::checks::Miss::Failed("running", format!("it panicked: {message}")))
    })
}
