//! The checks of a whole device.

use isobit_core::OpKind;
use isobit_runtime::Device;

use super::isolation::Doing;
use super::{Run, guarded};
use crate::checks::{
    Miss, Verdict, gradients, graphs, known, overlap, pinned, statistics, training,
};
use crate::{FUNCTIONS, Failure, Outcome, Status, sweep};

/// Gives the number of cases that it ran.
pub(super) type DeviceCheck = fn(&Run<'_>, &Device) -> Verdict<usize>;

pub(super) const DEVICE_CHECKS: [(&str, DeviceCheck); 9] = [
    ("pinned-hashes", |_, device| pinned::check(device)),
    ("known-answers", |_, device| known::check(device)),
    ("random-graphs", |run, device| {
        graphs::check_random(
            device,
            &run.reference,
            run.suite.seed,
            if run.suite.thorough { 1000 } else { 40 },
        )
    }),
    ("chunked-cache", |run, device| graphs::check_cache(device, &run.reference, run.suite.seed)),
    ("two-threads", |run, device| overlap::check(device, &run.reference, run.suite.seed)),
    ("function-accuracy", function_accuracy),
    ("gradients", |_, device| gradients::check(device)),
    ("training", |run, device| training::check(device, &run.reference)),
    ("statistics", |run, device| statistics::check(device, &run.reference)),
];

fn function_accuracy(run: &Run<'_>, device: &Device) -> Verdict<usize> {
    // Primes, so that the sample meets every pattern of low bits.
    let stride = if run.suite.thorough { 1021 } else { 65_521 };
    for name in FUNCTIONS {
        let found = sweep(device, name, (run.suite.seed % u64::from(stride)) as u32, stride)?;
        if !found.passed() {
            return Err(Miss::Failed(
                "2 ULP",
                format!(
                    "{name}({:e}) is {:.3} ULP from the true value",
                    found.worst_input, found.worst_ulps
                ),
            ));
        }
    }
    Ok(FUNCTIONS.len())
}

impl Run<'_> {
    pub(super) fn check_devices(&self, name: &str, check: DeviceCheck) -> Vec<Outcome> {
        let on_target = |target: &super::Target| match guarded(|| check(self, &target.device)) {
            Ok(cases) => Outcome { cases, ..Outcome::new(&target.name, name, Status::Passed) },
            Err(Miss::Declined(reason)) => {
                Outcome::new(&target.name, name, Status::Skipped(reason))
            }
            Err(Miss::Failed(check, detail)) => {
                let failure =
                    Failure::new(name, check, detail, self.replay(target, None, &["--case", name]));
                Outcome::failed(&target.name, name, failure)
            }
        };
        let announced = |target: &super::Target| {
            self.announce(|| {
                Doing::whole(&target.name, name, name, self.replay(target, None, &["--case", name]))
            });
            on_target(target)
        };
        self.targets
            .iter()
            .filter(|target| !self.is_culprit(&target.name, name))
            .map(announced)
            .collect()
    }

    /// Failures that no case can show: a backend with no kernels, or a kernel that no node can reach.
    pub(super) fn check_registry(&self) -> Vec<Outcome> {
        let failed = |device: &str, name: &str, detail: String| {
            Outcome::failed(device, name, Failure::new("", "reach", detail, String::new()))
        };
        let mut outcomes = Vec::new();
        for target in &self.targets {
            if !self
                .registry
                .kernels()
                .iter()
                .any(|kernel| kernel.backend() == target.device.backend())
            {
                outcomes.push(failed(&target.name, "device", "the backend has no kernels".into()));
            }
        }
        for kernel in self.registry.kernels() {
            let tested =
                self.targets.iter().any(|target| target.device.backend() == kernel.backend());
            if self.suite.backends.is_empty() && self.registry.backend(kernel.backend()).is_err() {
                outcomes.push(failed(
                    kernel.backend(),
                    kernel.name(),
                    format!("there is no backend `{}`", kernel.backend()),
                ));
            } else if tested
                && !self
                    .registry
                    .op(kernel.op())
                    .is_ok_and(|op| matches!(op.kind(), OpKind::Primitive | OpKind::Composite))
            {
                outcomes.push(failed(
                    kernel.backend(),
                    kernel.name(),
                    format!("no node is ever a `{}`", kernel.op()),
                ));
            }
        }
        outcomes
    }
}
