//! The checks that a plug-in's kernels pass before they compute for a user: a sample of their cases before a device
//! opens, and each of the user's own calls before they take it.

use std::path::Path;
use std::sync::Arc;

use isobit_conformance::{CallChecker, Failure, Suite};
use isobit_core::interrupt::masked;
use isobit_core::{DeviceOptions, Error, Grade, Kernel, Lowering, Reason, Registry, Result, Site};
use parking_lot::Mutex;

type Kernels = Vec<&'static dyn Kernel>;

/// What is known of one loaded library. None of it outlasts the process, since the library may depend on others.
pub(crate) struct Admission {
    path: String,
    admitted: Mutex<Vec<AdmittedDevice>>,
}

/// A backend and its options, with the kernels that its devices get in place of the plug-in's own.
struct AdmittedDevice {
    backend: String,
    options: DeviceOptions,
    kernels: Kernels,
}

impl Admission {
    pub(crate) fn new(path: &Path) -> Self {
        Self { path: path.display().to_string(), admitted: Mutex::default() }
    }

    /// Admits those of `kernels` that are for a device, and makes each in `registry` check the calls that it takes.
    pub(crate) fn admit(
        &self,
        registry: &mut Registry,
        kernels: &[&'static dyn Kernel],
        backend: &str,
        options: &DeviceOptions,
    ) -> Result<()> {
        let mut own = kernels.to_vec();
        // The user may have taken some out of the registry again.
        let is_registered =
            |kernel: &dyn Kernel| registry.kernels().iter().any(|other| other.id() == kernel.id());
        own.retain(|&kernel| kernel.backend() == backend && is_registered(kernel));
        let ids =
            |kernels: &[&dyn Kernel]| Vec::from_iter(kernels.iter().map(|kernel| kernel.id()));
        let mut admitted = self.admitted.lock();
        let known = admitted.iter().find(|known| {
            known.backend == backend
                && known.options == *options
                && ids(&known.kernels) == ids(&own)
        });
        let checked = match known {
            Some(known) => known.kernels.clone(),
            None => {
                let kernels = self.run(registry, &own, backend, options)?;
                admitted.push(AdmittedDevice {
                    backend: backend.into(),
                    options: options.clone(),
                    kernels: kernels.clone(),
                });
                kernels
            }
        };
        for kernel in checked {
            registry.retain_kernels(|other| other.id() != kernel.id());
            registry.add_kernel(kernel)?;
        }
        Ok(())
    }

    fn run(
        &self,
        registry: &Registry,
        kernels: &[&'static dyn Kernel],
        backend: &str,
        options: &DeviceOptions,
    ) -> Result<Kernels> {
        let failed = masked(|| Suite::new().registry(registry.clone()).admit(kernels, options))?;
        let checker = Arc::new(CallChecker::new(registry, backend, options));
        let mut checked = Vec::new();
        for &kernel in kernels {
            let outcome = failed.iter().find(|outcome| outcome.name == kernel.name());
            let failure = outcome.and_then(|outcome| outcome.failure());
            if let Some(failure) = failure.filter(|failure| !failure.is_unreached()) {
                return Err(refusal(&self.path, kernel, failure));
            }
            let path = self.path.clone();
            checked.push(CheckedKernel {
                kernel,
                path,
                checker: checker.clone(),
                is_unreached: failure.is_some(),
            });
        }
        Ok(checked.leak().iter().map(|kernel| kernel as &dyn Kernel).collect())
    }
}

fn refusal(path: &str, kernel: &dyn Kernel, failure: &Failure) -> Error {
    let id = kernel.id();
    let grade = kernel.grade();
    let failure = failure.to_string().replace('\n', "\n  ");
    let message =
        format!("{path} is refused: its kernel {id} claims to be {grade}, and fails\n  {failure}");
    Error::invalid(message).with_reason(Reason::WrongResults)
}

/// A plug-in's kernel, which takes a node only once it has been right on that very call.
struct CheckedKernel {
    kernel: &'static dyn Kernel,
    path: String,
    checker: Arc<CallChecker>,
    /// Whether it took no built-in case, as a kernel for one model's shapes may not.
    is_unreached: bool,
}

impl Kernel for CheckedKernel {
    fn name(&self) -> &str {
        self.kernel.name()
    }

    fn backend(&self) -> &str {
        self.kernel.backend()
    }

    fn op(&self) -> &str {
        self.kernel.op()
    }

    fn priority(&self) -> i32 {
        self.kernel.priority()
    }

    fn grade(&self) -> Grade {
        self.kernel.grade()
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        let lowering = self.kernel.lower(site)?;
        match masked(|| self.checker.check(self.kernel, site, self.is_unreached))? {
            Some(failure) => Err(refusal(&self.path, self.kernel, &failure)),
            None => Ok(lowering),
        }
    }
}
