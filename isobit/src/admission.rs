//! The check that a plug-in's kernels pass on a device before it opens for a user.

use std::path::Path;

use isobit_conformance::{Failure, Suite};
use isobit_core::{DeviceOptions, Error, Grade, Kernel, Lowering, Registry, Result, Site};
use parking_lot::Mutex;

type Kernels = Vec<&'static dyn Kernel>;

pub(crate) struct Admission {
    path: String,
    kernels: Kernels,
    /// Each backend and options that have passed, with stand-ins for the kernels that took no case there.
    passed: Mutex<Vec<(String, DeviceOptions, Kernels)>>,
}

impl Admission {
    pub(crate) fn new(path: &Path, kernels: Kernels) -> Self {
        Self { path: path.display().to_string(), kernels, passed: Mutex::default() }
    }

    pub(crate) fn check(
        &self,
        registry: &mut Registry,
        backend: &str,
        options: &DeviceOptions,
    ) -> Result<()> {
        let mut passed = self.passed.lock();
        let place = passed
            .iter()
            .take_while(|known| (known.0.as_str(), &known.1) != (backend, options))
            .count();
        if place == passed.len() {
            passed.push((backend.into(), options.clone(), self.run(registry, backend, options)?));
        }
        for &stand_in in &passed[place].2 {
            registry.retain_kernels(|kernel| kernel.id() != stand_in.id());
            registry.add_kernel(stand_in)?;
        }
        Ok(())
    }

    fn run(&self, registry: &Registry, backend: &str, options: &DeviceOptions) -> Result<Kernels> {
        let mut own = self.kernels.clone();
        own.retain(|kernel| kernel.backend() == backend);
        let failed = Suite::new()
            .registry(registry.clone())
            .replay_with(["--plugin", &self.path])
            .admit(&own, options)?;
        let is_wrong = |failure: &&Failure| !failure.is_unreached();
        if let Some((outcome, failure)) =
            failed.iter().find_map(|outcome| Some((outcome, outcome.failure().filter(is_wrong)?)))
        {
            let (path, name, grade, failure) = (
                &self.path,
                &outcome.name,
                outcome.grade,
                failure.to_string().replace('\n', "\n  "),
            );
            return Err(Error::invalid(format!(
                "{path} is refused: its kernel {backend}/{name} claims to be {grade}, and fails\n  {failure}"
            )));
        }
        own.retain(|kernel| failed.iter().any(|outcome| outcome.name == kernel.name()));
        Ok(own
            .into_iter()
            .map(|kernel| &*Box::leak(Box::new(Unchecked(kernel))) as &dyn Kernel)
            .collect())
    }
}

/// A kernel that took no case on a device. It may be meant for another, so it can go on declining, but it cannot run.
struct Unchecked(&'static dyn Kernel);

impl Kernel for Unchecked {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn backend(&self) -> &str {
        self.0.backend()
    }

    fn op(&self) -> &str {
        self.0.op()
    }

    fn priority(&self) -> i32 {
        self.0.priority()
    }

    fn grade(&self) -> Grade {
        self.0.grade()
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        self.0.lower(site)?;
        Err(Error::invalid(format!(
            "it is refused, since it takes {} but no conformance case; it must also take shapes that can be checked",
            site.call()
        )))
    }
}
