//! The calls of a user's graphs, on every kernel that takes them.

use std::collections::BTreeMap;

use isobit_core::{Graph, Op};
use isobit_runtime::CompileOptions;

use super::isolation::Doing;
use super::tally::Tally;
use super::{Run, Target, guarded};
use crate::checks::call::CallTrial;
use crate::checks::{Miss, Verdict};
use crate::user_call::UserCall;
use crate::{Failure, Outcome, REFERENCE, Status};

/// For each op, its distinct calls by their arguments.
pub(super) type CallsByOp = BTreeMap<String, BTreeMap<Vec<String>, PlacedCall>>;

pub(super) struct PlacedCall {
    user_call: UserCall,
    /// The indices of the devices that make the call. Each decomposes and fuses in its own way.
    places: Vec<usize>,
}

impl Run<'_> {
    /// Plans the suite's graphs on each device, and gives an outcome for each device where that cannot be done.
    pub(super) fn collect_calls(&mut self) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        let mut by_op = CallsByOp::new();
        for (place, target) in self.targets.iter().enumerate() {
            match guarded(|| self.calls_on(target)) {
                Ok(calls) => {
                    for user_call in calls {
                        let of_op = by_op.entry(user_call.call.op().name().into()).or_default();
                        let entry = of_op.entry(user_call.arguments());
                        entry
                            .or_insert(PlacedCall { user_call, places: Vec::new() })
                            .places
                            .push(place);
                    }
                }
                Err(Miss::Declined(reason)) => {
                    let skipped = Outcome::new(&target.name, "calls", Status::Skipped(reason));
                    outcomes.push(Outcome {
                        optional: target.device.backend() == REFERENCE,
                        ..skipped
                    });
                }
                Err(Miss::Failed(check, detail)) => {
                    let failure = Failure::new("", check, detail, String::new());
                    outcomes.push(Outcome::failed(&target.name, "calls", failure));
                }
            }
        }
        self.calls = by_op;
        outcomes
    }

    fn calls_on(&self, target: &Target) -> Verdict<Vec<UserCall>> {
        let mut calls = Vec::new();
        for graph in &self.suite.graphs {
            if target.device.backend() == REFERENCE {
                return Err(Miss::Declined("the reference is what calls are compared with".into()));
            }
            calls.extend(self.launches(target, graph, true)?);
            // Without its bounded kernels, a device may decompose a node, or lack a kernel for it.
            match self.launches(target, graph, false) {
                Err(Miss::Declined(_)) => {}
                exact => calls.extend(exact?),
            }
        }
        Ok(calls)
    }

    fn launches(
        &self,
        target: &Target,
        graph: &Graph,
        allow_bounded: bool,
    ) -> Verdict<Vec<UserCall>> {
        let mut options = CompileOptions::new().allow_bounded(allow_bounded);
        for kernel in self.registry.kernels() {
            if kernel.backend() == target.device.backend()
                && self.suite.kernels.contains(&kernel.id())
            {
                options = options.pin(&kernel.id());
            }
        }
        let plan = target.device.plan(graph, &options)?;
        Ok(plan
            .calls()
            .map(|launch| UserCall { call: launch.call.clone(), constants: launch.constants })
            .collect())
    }

    pub(super) fn check_calls(&self, op: &'static dyn Op) -> Vec<Outcome> {
        let mut tallies = self.tallies(op, |target| self.kernel_rows(target, op));
        for PlacedCall { user_call, places } in
            self.calls.get(op.name()).into_iter().flat_map(BTreeMap::values)
        {
            let trial =
                CallTrial::new(user_call, &self.reference, self.suite.seed, self.suite.thorough);
            for tally in &mut tallies {
                if tally.failure.is_none() && places.contains(&tally.place) {
                    self.check_call(tally, &trial);
                }
            }
        }

        let mut outcomes = Vec::new();
        for tally in &tallies {
            let is_of_interest = tally.is_outside || !self.suite.kernels.is_empty();
            let status = match (&tally.failure, tally.declines.first_reason()) {
                (Some(failure), _) => Status::Failed(Box::new(failure.clone())),
                _ if tally.cases > 0 => Status::Passed,
                (None, Some(reason)) if is_of_interest => Status::Skipped(reason.into()),
                (None, _) => continue,
            };
            outcomes.push(tally.outcome(status));
        }
        outcomes
    }

    /// The call runs on the device as it was opened, and when thorough on its variations too.
    fn check_call(&self, tally: &mut Tally<'_>, trial: &CallTrial<'_>) {
        let Some(kernel) = tally.kernel() else { return };
        let call = trial.user_call.call.to_string();
        let arguments = trial.user_call.arguments();
        let selection: Vec<&str> =
            arguments.iter().map(String::as_str).chain(self.level_flag()).collect();
        let replay = self.replay_row(tally, &selection);
        self.announce(|| Doing {
            call: Some(call.clone()),
            is_long: true,
            ..tally.doing(String::new(), replay.clone())
        });

        let Target { device, variations, .. } = tally.target;
        let verdict = guarded(|| {
            trial.check(kernel, device, None, &mut tally.layouts)?;
            for variation in variations.iter().filter(|_| self.suite.thorough) {
                match trial.check(kernel, variation, None, &mut Default::default()) {
                    Err(Miss::Declined(_)) => {}
                    verdict => {
                        verdict.map_err(|miss| miss.during(format_args!("on {variation}")))?
                    }
                }
            }
            Ok(())
        });
        match verdict {
            Ok(()) => tally.cases += 1,
            Err(Miss::Declined(reason)) => tally.decline(&reason, || call),
            Err(Miss::Failed(check, detail)) => {
                tally.failure = Some(trial.failure(check, detail, replay));
            }
        }
    }
}
