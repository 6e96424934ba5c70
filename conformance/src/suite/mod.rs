//! The suite: what to check, and on which devices.

mod benchmarks;
mod device_checks;
mod op_checks;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use isobit_core::float::with_standard_mode;
use isobit_core::{DeviceOptions, Error, ErrorKind, Op, Registry, Result, ensure};
use isobit_runtime::Device;

use self::device_checks::DEVICE_CHECKS;
use crate::{Cases, Outcome, REFERENCE, Report, Status, cases};

/// A conformance run. With no choices made, it checks every kernel of every backend on every device.
///
/// A backend's author needs only this in a test:
///
/// ```
/// # use isobit_conformance::Suite;
/// let report = Suite::new().backend("reference").op("sum").run()?;
/// assert!(report.is_complete_pass(), "{report}");
/// # Ok::<(), isobit_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Suite {
    registry: Option<Registry>,
    backends: Vec<String>,
    options: BTreeMap<String, DeviceOptions>,
    ops: Vec<String>,
    kernels: Vec<String>,
    cases: Vec<String>,
    extra: Vec<Cases>,
    seed: u64,
    thorough: bool,
    energy: bool,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The op or the check that is starting.
    pub name: &'a str,
    /// How many started before it.
    pub done: usize,
    /// How many there are.
    pub total: usize,
}

/// An open device under test.
struct Target {
    name: String,
    device: Device,
    /// The same device opened in ways that must not matter.
    variations: Vec<Device>,
}

/// A suite with its devices open.
struct Run<'a> {
    suite: &'a Suite,
    registry: &'a Registry,
    reference: Device,
    targets: Vec<Target>,
    families: Vec<Cases>,
}

impl Suite {
    /// Everything, with seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes ops, kernels and backends from `registry`, not from [`Registry::linked`].
    #[must_use]
    pub fn registry(self, registry: Registry) -> Self {
        Self { registry: Some(registry), ..self }
    }

    /// Checks only the backends named so. It is an error if one has no device here.
    #[must_use]
    pub fn backend(mut self, name: &str) -> Self {
        self.backends.push(name.into());
        self
    }

    /// Opens a backend's devices with these options, and leaves out those that disagree with them.
    #[must_use]
    pub fn options(mut self, backend: &str, options: DeviceOptions) -> Self {
        self.options.insert(backend.into(), options);
        self
    }

    /// Checks only the ops named so.
    #[must_use]
    pub fn op(mut self, name: &str) -> Self {
        self.ops.push(name.into());
        self
    }

    /// Checks only the kernels named so, by id, such as `cpu/matmul`.
    #[must_use]
    pub fn kernel(mut self, id: &str) -> Self {
        self.kernels.push(id.into());
        self
    }

    /// Runs only the cases, or the checks of a whole device, named so. A failure gives its name.
    #[must_use]
    pub fn case(mut self, name: &str) -> Self {
        self.cases.push(name.into());
        self
    }

    /// Adds cases, such as those of an op that is not built in.
    #[must_use]
    pub fn with_cases(mut self, cases: Cases) -> Self {
        self.extra.push(cases);
        self
    }

    /// Seeds the data, and some of the sizes.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Tries every kind of data at every size, on every variation, and adds the largest shapes.
    #[must_use]
    pub fn thorough(self, thorough: bool) -> Self {
        Self { thorough, ..self }
    }

    /// Also times and meters each kernel that passes, for [`Report::energy`].
    #[must_use]
    pub fn energy(self, energy: bool) -> Self {
        Self { energy, ..self }
    }

    /// Runs it. An error means that it could not run as asked; a kernel's faults are in the report.
    pub fn run(&self) -> Result<Report> {
        self.run_with_progress(|_| ())
    }

    /// Runs it, calling `progress` as each op or check starts.
    pub fn run_with_progress(&self, progress: impl Fn(&Progress<'_>) + Sync) -> Result<Report> {
        let registry =
            if let Some(registry) = &self.registry { registry } else { Registry::linked()? };
        let reference = Device::open_in(registry, REFERENCE, &DeviceOptions::new())?;
        let (targets, mut outcomes) = self.open(registry)?;
        let run = Run {
            suite: self,
            registry,
            reference,
            targets,
            families: [cases::built_in(), self.extra.clone()].concat(),
        };
        run.check_names()?;
        if self.energy {
            // A wrong energy model is found before the checks, not after them.
            run.targets.iter().try_for_each(|target| target.device.meter().map(drop))?;
        }

        let whole_devices = self.ops.is_empty() && self.kernels.is_empty();
        let checks =
            DEVICE_CHECKS.iter().filter(|(name, _)| whole_devices && self.wants_case(name));
        let mut jobs: Vec<(&str, Job<'_>)> = Vec::new();
        let run = &run;
        jobs.extend(
            registry
                .ops()
                .filter(|&op| run.wants_op(op))
                .map(|op| (op.name(), Box::new(move || run.check_op(op)) as Job<'_>)),
        );
        jobs.extend(checks.map(|&(name, check)| {
            (name, Box::new(move || Ok(run.check_devices(name, check))) as Job<'_>)
        }));
        outcomes.extend(run_all(&jobs, &progress)?);
        if whole_devices && self.cases.is_empty() {
            outcomes.extend(run.check_registry());
        }
        let energy =
            if self.energy { run.benchmark(&mut outcomes, &progress)? } else { Vec::new() };
        let describe =
            |target: &Target| (target.name.clone(), target.device.info().description().into());
        Ok(Report::new(self.seed, run.targets.iter().map(describe).collect(), outcomes, energy))
    }

    fn wants_case(&self, name: &str) -> bool {
        self.cases.is_empty() || self.cases.iter().any(|case| case == name)
    }

    /// The devices that open, and an outcome for each that does not.
    fn open(&self, registry: &Registry) -> Result<(Vec<Target>, Vec<Outcome>)> {
        let every = || registry.backends().map(|backend| backend.name().to_string()).collect();
        let (mut targets, mut absent) = (Vec::new(), Vec::new());
        for name in if self.backends.is_empty() { every() } else { self.backends.clone() } {
            let backend = registry.backend(&name)?;
            let wanted = self.options.get(&name).cloned().unwrap_or_default();
            let agrees = |device: &DeviceOptions| {
                wanted.iter().all(|(key, value)| device.get(key).is_none_or(|own| own == value))
            };
            let mut devices: Vec<_> = backend.devices().into_iter().filter(agrees).collect();
            if devices.is_empty() {
                // Opening it gives the backend's own account of what is wrong.
                devices.push(DeviceOptions::new());
            }
            let (before, mut lacking) = (targets.len(), None);
            for own in devices {
                let label =
                    own.iter().fold(name.clone(), |label, (_, value)| format!("{label} {value}"));
                let options =
                    wanted.iter().fold(own, |options, (key, value)| options.with(key, value));
                let open = |options: &DeviceOptions| Device::open_in(registry, &name, options);
                match open(&options) {
                    Ok(device) => {
                        let variations =
                            backend.variations(&options).iter().map(open).collect::<Result<_>>()?;
                        targets.push(Target { name: label, device, variations });
                    }
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        absent.push(Outcome::new(
                            &label,
                            "device",
                            Status::Skipped(error.to_string()),
                        ));
                        lacking = Some(error);
                    }
                    Err(error) => return Err(error),
                }
            }
            let was_asked_for = !self.backends.is_empty() || wanted != DeviceOptions::new();
            if let Some(error) = lacking.filter(|_| targets.len() == before && was_asked_for) {
                return Err(error);
            }
        }
        Ok((targets, absent))
    }
}

impl Run<'_> {
    /// A name that matches nothing would leave a run that checks less than was asked.
    fn check_names(&self) -> Result<()> {
        self.suite.ops.iter().try_for_each(|op| self.registry.op(op).map(drop))?;
        for id in &self.suite.kernels {
            let on_a_target = |backend: &str| {
                self.targets.iter().any(|target| target.device.backend() == backend)
            };
            let found = self
                .registry
                .kernels()
                .iter()
                .any(|kernel| kernel.id() == *id && on_a_target(kernel.backend()));
            ensure!(found, "the backends being checked have no kernel `{id}`");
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
    fn replay(&self, target: &Target, kernel: Option<&str>, case: &str) -> String {
        let quote = |word: &str| {
            let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c));
            if plain { word.to_string() } else { format!("'{}'", word.replace('\'', r"'\''")) }
        };
        let (device, seed) = (&target.device, self.suite.seed.to_string());
        let flags = [("backend", device.backend())].into_iter().chain(device.options().iter());
        let flags = flags
            .chain(kernel.map(|id| ("kernel", id)))
            .chain([("seed", seed.as_str()), ("case", case)]);
        flags.fold("isobit conform".into(), |command, (flag, value)| {
            format!("{command} --{flag} {}", quote(value))
        })
    }
}

type Job<'a> = Box<dyn Fn() -> Result<Vec<Outcome>> + Sync + 'a>;

/// Runs jobs side by side, since the reference has one thread. The outcomes keep the jobs' order.
fn run_all(
    jobs: &[(&str, Job<'_>)],
    progress: &(dyn Fn(&Progress<'_>) + Sync),
) -> Result<Vec<Outcome>> {
    /// Each may hold a gigabyte at the largest cases.
    const MAX_WORKERS: usize = 4;
    let next = AtomicUsize::new(0);
    let work = || {
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&done| done < jobs.len());
        let run = |done: usize| {
            progress(&Progress { name: jobs[done].0, done, total: jobs.len() });
            (done, with_standard_mode(&jobs[done].1))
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
    results.sort_by_key(|&(job, _)| job);
    Ok(results
        .into_iter()
        .map(|(_, outcomes)| outcomes)
        .collect::<Result<Vec<_>, Error>>()?
        .concat())
}

/// Runs a check, turning a backend's panic into its failure.
fn guarded<T>(check: impl FnOnce() -> crate::checks::Verdict<T>) -> crate::checks::Verdict<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(check)).unwrap_or_else(|panic| {
        let message = isobit_core::internal::panic_message(&*panic);
        Err(crate::checks::Miss::Failed("running", format!("it panicked: {message}")))
    })
}
