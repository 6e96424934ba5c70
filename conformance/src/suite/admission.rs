//! The short run that a plug-in's kernels pass before they compute anything for a user.

use isobit_core::{DeviceOptions, Kernel, Result};
use isobit_runtime::Device;

use super::{Run, Suite, Target, run_all};
use crate::{Failure, Outcome};

impl Suite {
    /// Checks kernels of one backend on the device that `options` opens, and gives those that fail.
    ///
    /// Each gets a sample of its cases, or all of them if it takes none of those. One that takes none at all fails the
    /// check `reach`.
    #[doc(hidden)]
    pub fn admit(&self, kernels: &[&dyn Kernel], options: &DeviceOptions) -> Result<Vec<Outcome>> {
        let Some(backend) = kernels.first().map(|kernel| kernel.backend()) else {
            return Ok(Vec::new());
        };
        let registry = self.ungated()?;
        let open = |options: &DeviceOptions| Device::open_in(&registry, backend, options);
        let target = Target {
            name: backend.into(),
            device: open(options)?,
            variations: registry
                .backend(backend)?
                .variations(options)
                .iter()
                .map(open)
                .collect::<Result<_>>()?,
        };
        let failures = |kernels: Vec<String>, sample: bool| {
            let suite = Self { kernels, sample, ..self.clone() };
            let run = Run::new(&suite, &registry, vec![target.clone()])?;
            let mut outcomes = run_all(&run.tasks(), &|task| run.perform(task), &|_| ())?;
            outcomes.retain(|outcome| outcome.failure().is_some());
            Ok(outcomes)
        };
        let failed: Vec<Outcome> =
            failures(kernels.iter().map(|kernel| kernel.id()).collect(), true)?;
        if failed.is_empty()
            || !failed.iter().filter_map(Outcome::failure).all(Failure::is_unreached)
        {
            return Ok(failed);
        }
        failures(
            failed.iter().map(|outcome| format!("{backend}/{}", outcome.name)).collect(),
            false,
        )
    }
}
