//! The suite: what to check, and on which devices.
//!
//! | Module | Job |
//! |---|---|
//! | `run` | A suite with its devices open, and its tasks |
//! | `op_checks`, `device_checks`, `benchmarks` | Those tasks |
//! | `admission`, `isolation` | For plug-ins: the short run before use, and the full one in worker processes |

mod admission;
mod benchmarks;
mod device_checks;
mod isolation;
mod op_checks;
mod run;

use std::collections::BTreeMap;

use isobit_core::{DeviceOptions, ErrorKind, Registry, Result};
use isobit_runtime::Device;

use self::run::{Run, Target, Task, guarded, run_all};
use crate::{Cases, Outcome, Report, Status};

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
    sample: bool,
    energy: bool,
    replay_with: Vec<String>,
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

    /// Runs only the sample of each op's cases that admission does, for a device that is very slow.
    #[must_use]
    pub fn sample(self, sample: bool) -> Self {
        Self { sample, ..self }
    }

    /// Also times and meters each kernel that passes, for the report's table, JSON and HTML.
    #[must_use]
    pub fn energy(self, energy: bool) -> Self {
        Self { energy, ..self }
    }

    /// Adds arguments to the command that a failure gives for running its case again, such as `--plugin PATH`.
    #[must_use]
    #[doc(hidden)]
    pub fn replay_with<'a>(mut self, arguments: impl IntoIterator<Item = &'a str>) -> Self {
        self.replay_with.extend(arguments.into_iter().map(String::from));
        self
    }

    /// Runs it. An error means that it could not run as asked; a kernel's faults are in the report.
    pub fn run(&self) -> Result<Report> {
        self.run_with_progress(|_| ())
    }

    /// Runs it, calling `progress` as each op or check starts.
    pub fn run_with_progress(&self, progress: impl Fn(&Progress<'_>) + Sync) -> Result<Report> {
        let registry = self.ungated()?;
        let (targets, mut outcomes) = self.open(&registry)?;
        let run = Run::new(self, &registry, targets)?;
        run.check_names()?;
        outcomes.extend(run_all(&run.tasks(), &|task| run.perform(task), &progress)?);
        let energy =
            if self.energy { run.benchmark(&mut outcomes, &progress)? } else { Vec::new() };
        Ok(Report::new(self.seed, run.devices(), outcomes, energy))
    }

    /// Admission would refuse the very kernels whose faults are to be reported.
    fn ungated(&self) -> Result<Registry> {
        Ok(self.registry.as_ref().map_or_else(|| Registry::linked(), Ok)?.ungated())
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
