//! What a plug-in's kernels pass before they compute anything for a user: a short run when a device opens, and then a
//! check of each call that they take.

use std::collections::HashMap;

use isobit_core::float::with_standard_mode;
use isobit_core::{DeviceOptions, Error, ErrorKind, Kernel, Registry, Result, Site};
use isobit_runtime::Device;
use parking_lot::Mutex;

use super::replay::device_command;
use super::{Run, Suite, Target, guarded, run_all};
use crate::checks::call::CallTrial;
use crate::checks::layouts::Layouts;
use crate::checks::{MISHAPS, Miss};
use crate::user_call::UserCall;
use crate::{Failure, Outcome, REFERENCE};

/// Every process pays for admission, and large sizes are checked when a graph has them.
const MOST_OPERATIONS: f64 = (1 << 24) as f64;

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
        let target =
            Target::open(backend, &registry, registry.backend(backend)?, options, Device::open_in)?;
        let failures = |kernels: Vec<String>, sample: bool| -> Result<Vec<Outcome>> {
            let suite = Self { kernels, sample, ..self.clone() };
            let run = Run::new(&suite, &registry, vec![target.clone()])?;
            let run = Run { most_operations: MOST_OPERATIONS, ..run };
            let mut outcomes = run_all(&run.tasks(), &|task| run.perform(task), &|_| ())?;
            outcomes.retain(|outcome| outcome.failure().is_some());
            for failure in outcomes.iter().filter_map(Outcome::failure) {
                expect_no_mishap(&failure.check, &failure.detail)?;
            }
            Ok(outcomes)
        };
        let failed = failures(kernels.iter().map(|kernel| kernel.id()).collect(), true)?;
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

/// A lack of memory or a lost device says nothing of a kernel, so it stays the error that it was.
fn expect_no_mishap(check: &str, detail: &str) -> Result<()> {
    match MISHAPS.into_iter().find(|&(mishap, _)| mishap == check) {
        Some((_, reason)) => {
            let message = format!("cannot check a plug-in's kernel: {detail}");
            Err(Error::new(ErrorKind::Device, message).with_reason(reason))
        }
        None => Ok(()),
    }
}

/// A kernel's id, and a call's arguments.
type KernelAndCall = (String, Vec<String>);

/// Checks the calls that a plug-in's kernels take on one kind of device, each once.
#[doc(hidden)]
pub struct CallChecker {
    /// With the kernels themselves, and no gate.
    registry: Registry,
    backend: String,
    options: DeviceOptions,
    /// The failure, if any, of each kernel on each call.
    verdicts: Mutex<HashMap<KernelAndCall, Option<Failure>>>,
    /// Its lock is held during a check, so checks take turns, while known calls do not wait.
    layouts: Mutex<Layouts>,
}

impl CallChecker {
    pub fn new(registry: &Registry, backend: &str, options: &DeviceOptions) -> Self {
        Self {
            registry: registry.ungated(),
            backend: backend.into(),
            options: options.clone(),
            verdicts: Mutex::default(),
            layouts: Mutex::default(),
        }
    }

    /// Runs a node's call on seeded data, on the very device that it is being compiled for, and gives its failure.
    ///
    /// `is_unreached` says that the kernel took no case, so that this is all that will be known of it.
    pub fn check(
        &self,
        kernel: &dyn Kernel,
        site: &Site<'_>,
        is_unreached: bool,
    ) -> Result<Option<Failure>> {
        let call = site.call().clone();
        let constants = (0..call.inputs().len()).map(|input| site.is_constant(input)).collect();
        let user_call = UserCall { call, constants };
        let key = (kernel.id(), user_call.arguments());
        let known = || self.verdicts.lock().get(&key).cloned();
        if let Some(verdict) = known() {
            return Ok(verdict);
        }
        let mut layouts = self.layouts.lock();
        if let Some(verdict) = known() {
            return Ok(verdict);
        }

        let driver =
            site.shared_driver().ok_or_else(|| Error::invalid("only the compiler offers nodes"))?;
        let device =
            Device::new(self.registry.clone(), &self.backend, &self.options, driver.clone());
        let reference = Device::open_in(&self.registry, REFERENCE, &DeviceOptions::new())?;
        let shortcut = self.shortcut();
        let trial = CallTrial::new(&user_call, &reference, 0, is_unreached);
        let check = || trial.check(kernel, &device, shortcut.as_ref(), &mut layouts);
        let (check, detail) = match with_standard_mode(|| guarded(check)) {
            Ok(()) => {
                self.verdicts.lock().insert(key, None);
                return Ok(None);
            }
            Err(Miss::Failed(check, detail)) => (check, detail),
            Err(Miss::Declined(reason)) => {
                ("reach", format!("it takes the node, but not the same call alone: {reason}"))
            }
        };

        expect_no_mishap(check, &detail)?;

        let selection = ["--kernel", &key.0].into_iter().chain(key.1.iter().map(String::as_str));
        let selection = selection.chain(is_unreached.then_some("--thorough"));
        let replay = device_command(&self.registry, &self.backend, &self.options, selection);
        let failure = trial.bare_failure(check, detail, replay);
        self.verdicts.lock().insert(key, Some(failure.clone()));
        Ok(Some(failure))
    }

    /// The `cpu` backend with only its own kernels, if it was built.
    fn shortcut(&self) -> Option<Device> {
        let mut options = DeviceOptions::new();
        if let Some(threads) = self.options.get("threads").filter(|_| self.backend == "cpu") {
            options = options.with("threads", threads);
        }
        let mut registry = self.registry.clone();
        registry.retain_kernels(|kernel| kernel.is_built_in());
        Device::open_in(&registry, "cpu", &options).ok()
    }
}
