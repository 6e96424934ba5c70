//! The suite: what to check, and on which devices.
//!
//! | Module | Job |
//! |---|---|
//! | `devices`, `run` | Opening the devices, and cutting a run into tasks |
//! | `op_checks`, `together`, `call_checks`, `device_checks`, `benchmarks` | Those tasks |
//! | `export` | The same cases as test vectors, with no device |
//! | `tally`, `replay` | A row of the report as it fills up, and the command that repeats a failure |
//! | `admission`, `isolation` | For plug-ins: the checks before use, and the full run in worker processes |

mod admission;
mod benchmarks;
mod call_checks;
mod device_checks;
mod devices;
mod export;
mod isolation;
mod op_checks;
mod replay;
mod run;
mod tally;
mod together;

use std::collections::BTreeMap;

use isobit_core::{DeviceOptions, Graph, Registry, Result};

pub use self::admission::CallChecker;
use self::devices::Target;
pub(crate) use self::replay::command;
pub(crate) use self::run::guarded;
use self::run::{Run, Task, run_all};
use crate::report::{Certificate, DeviceEntry, PluginEntry};
use crate::{Cases, Outcome, Report};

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
    graphs: Vec<Graph>,
    /// What the graphs are, for the report.
    source: Option<String>,
    seed: u64,
    thorough: bool,
    sample: bool,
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

/// What a run says as it goes.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// These devices are about to be checked.
    Opened(&'a [DeviceEntry]),
    Started(Progress<'a>),
    Finished(&'a [Outcome]),
}

type Observer<'a> = dyn Fn(Event<'_>) + Sync + 'a;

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

    /// Checks the calls that this graph makes on each device, at their own shapes, in place of the built-in cases.
    ///
    /// The graph's own constants are not read: each call runs on seeded data.
    #[must_use]
    pub fn graph(mut self, graph: &Graph) -> Self {
        self.graphs.push(graph.clone());
        self
    }

    /// Says in the report what the graphs are, such as a model's name.
    #[must_use]
    #[doc(hidden)]
    pub fn source(self, source: &str) -> Self {
        Self { source: Some(source.into()), ..self }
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

    /// Runs it. An error means that it could not run as asked; a kernel's faults are in the report.
    pub fn run(&self) -> Result<Report> {
        self.run_with_progress(|_| ())
    }

    /// Runs it, calling `progress` as each op or check starts.
    pub fn run_with_progress(&self, progress: impl Fn(&Progress<'_>) + Sync) -> Result<Report> {
        self.run_observed(&|event| {
            if let Event::Started(started) = event {
                progress(&started);
            }
        })
    }

    /// Runs it, telling `observer` each result as it comes.
    #[doc(hidden)]
    pub fn run_observed(&self, observer: &Observer<'_>) -> Result<Report> {
        let registry = self.ungated()?;
        let (run, mut outcomes) = Run::open(self, &registry)?;
        run.check_names()?;
        let devices = run.devices();
        observer(Event::Opened(&devices));
        observer(Event::Finished(&outcomes));
        outcomes.extend(run_all(&run.tasks(), &|task| run.perform(task), observer)?);
        let energy = if self.energy { run.benchmark(&mut outcomes, observer)? } else { Vec::new() };
        // A device's details say what it has found out about itself meanwhile.
        Ok(Report::new(
            self.certificate(PluginEntry::all(&registry)),
            run.devices(),
            outcomes,
            energy,
        ))
    }

    /// The name of the level, in reports and manifests.
    #[doc(hidden)]
    pub fn level(&self) -> &'static str {
        if !self.graphs.is_empty() {
            if self.thorough { "thorough calls" } else { "calls" }
        } else if self.sample {
            "sample"
        } else if self.thorough {
            "thorough"
        } else {
            "quick"
        }
    }

    fn certificate(&self, plugins: Vec<PluginEntry>) -> Certificate {
        Certificate {
            level: self.level().into(),
            seed: self.seed,
            selection: self.selection(),
            plugins,
        }
    }

    /// Admission would refuse the very kernels whose faults are to be reported.
    fn ungated(&self) -> Result<Registry> {
        Ok(self.registry.as_ref().map_or_else(|| Registry::linked(), Ok)?.ungated())
    }

    fn wants_case(&self, name: &str) -> bool {
        self.cases.is_empty() || self.cases.iter().any(|case| case == name)
    }
}
