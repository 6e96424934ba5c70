//! Every case of one op, on every kernel that claims it.

use isobit_core::{Op, OpKind, Result};
use isobit_runtime::{CompileOptions, Device};

use super::tally::{Row, Tally};
use super::together::Passed;
use super::{Run, Target, guarded};
use crate::case::{Case, is_ordinary};
use crate::checks::kernel::{self, Subject};
use crate::checks::{Miss, Trial, Verdict, reference};
use crate::example::sole_call;
use crate::shrink::shrink;
use crate::{Errors, Failure, Outcome, REFERENCE, Status};

/// A case of up to this many operations is cheap enough to run on every variation, or many times.
pub(super) const CHEAP: f64 = (1 << 21) as f64;
/// A decomposition's parts meet large sizes in their own cases.
const LARGEST_DECOMPOSED: usize = 1 << 13;

impl Run<'_> {
    pub(super) fn check_op(&self, op: &'static dyn Op) -> Result<Vec<Outcome>> {
        let mut tallies = self.tallies(op, |target| self.rows(target, op));
        let mut passed: Vec<Passed<'_>> = vec![Vec::new(); tallies.len()];
        // For each device, why it has no kernel for some case of a primitive.
        let mut gaps: Vec<Option<String>> = vec![None; self.targets.len()];
        for (number, case) in self.cases(op).into_iter().enumerate() {
            let wants = |tally: &Tally<'_>| {
                tally.failure.is_none() && (tally.is_outside || !case.is_extended)
            };
            if !tallies.iter().any(wants) && (!tallies.is_empty() || case.is_extended) {
                continue;
            }
            let trial =
                self.trial(op, &case).map_err(|error| error.about(format_args!("case {case}")))?;
            let operations = trial.operations();
            if operations > self.most_operations {
                continue;
            }
            let mut is_taken = vec![false; self.targets.len()];
            for (tally, passed) in tallies.iter_mut().zip(&mut passed) {
                if !wants(tally) || !applies(tally.row, &trial) {
                    continue;
                }
                let variations = self.variations(tally, number, operations);
                let verdict = self.check_case(tally, variations, &case, &trial);
                is_taken[tally.place] |= !matches!(verdict, Err(Miss::Declined(_)));
                if verdict.is_ok() && case.data.shows_order() && operations <= CHEAP {
                    passed.push((operations, case.clone()));
                }
                self.record(tally, &case, &trial, verdict);
            }
            if op.kind() == OpKind::Primitive && reaches_kernels(&trial) && !case.is_extended {
                for (gap, _) in gaps.iter_mut().zip(is_taken).filter(|(_, is_taken)| !is_taken) {
                    gap.get_or_insert_with(|| format!("no kernel takes {case}"));
                }
            }
        }
        for (tally, passed) in tallies.iter_mut().zip(passed) {
            if let Some(kernel) = tally.kernel().filter(|_| tally.failure.is_none()) {
                tally.failure = self.check_together(tally, kernel, passed)?;
            }
        }
        Ok(self.outcomes(op, &tallies, gaps))
    }

    fn rows(&self, target: &Target, op: &dyn Op) -> Vec<Row> {
        let mut rows = self.kernel_rows(target, op);
        let wants_all = self.suite.kernels.is_empty();
        if target.device.backend() == REFERENCE {
            // Comparing the reference with itself would show nothing.
            return if wants_all || !rows.is_empty() { vec![Row::Reference] } else { Vec::new() };
        }
        if wants_all {
            rows.push(Row::Decomposed);
        }
        rows
    }

    pub(super) fn trial(&self, op: &'static dyn Op, case: &Case<'_>) -> Result<Trial<'_>> {
        Trial::new(&self.reference, op, case.example(self.suite.seed)?)
    }

    /// The variations for case number `number`. A quick run gives a built-in kernel one in turn. Another kernel gets
    /// all of them on a cheap case, and the last one as well on the rest.
    fn variations<'a>(
        &self,
        tally: &Tally<'a>,
        number: usize,
        operations: f64,
    ) -> Vec<(usize, &'a Device)> {
        let mut variations = every_variation(tally);
        let count = variations.len();
        let wants_all = self.suite.thorough
            || !self.suite.cases.is_empty()
            || tally.is_outside && operations <= CHEAP;
        if !wants_all {
            variations
                .retain(|&(own, _)| own == number % count || tally.is_outside && own + 1 == count);
        }
        variations
    }

    fn check_case(
        &self,
        tally: &Tally<'_>,
        variations: Vec<(usize, &Device)>,
        case: &Case<'_>,
        trial: &Trial<'_>,
    ) -> Verdict<Errors> {
        self.announce(|| {
            let name = case.to_string();
            let replay = self.replay_row(tally, &["--case", &name]);
            tally.doing(name, replay)
        });
        let device = &tally.target.device;
        guarded(|| match tally.row {
            Row::Kernel(kernel) => {
                let is_extended = tally.is_outside || self.suite.thorough;
                kernel::check(&Subject { kernel, device, variations, is_extended }, trial)
            }
            Row::Reference => reference::check(trial),
            Row::Decomposed => {
                kernel::check_decomposed(device, trial)?;
                Ok(Errors::default())
            }
        })
    }

    fn record(
        &self,
        tally: &mut Tally<'_>,
        case: &Case<'_>,
        trial: &Trial<'_>,
        verdict: Verdict<Errors>,
    ) {
        match verdict {
            Ok(errors) => {
                tally.cases += 1;
                if errors.elements() > 0 && is_ordinary(&case.to_string()) {
                    tally.errors.merge(&errors);
                }
                if let Err(Miss::Failed(check, detail)) = self.check_layouts(tally, trial) {
                    tally.failure = Some(self.failure_among_others(tally, case, check, detail));
                }
            }
            Err(Miss::Declined(reason)) => tally.decline(&reason, || case.to_string()),
            Err(Miss::Failed(check, detail)) => {
                tally.failure = Some(self.shrunk_failure(tally, case, check, detail))
            }
        }
    }

    fn check_layouts(&self, tally: &mut Tally<'_>, trial: &Trial<'_>) -> Verdict {
        let is_wanted =
            (tally.is_outside || self.suite.thorough) && !trial.example.constants.is_empty();
        let Some(kernel) = tally.kernel().filter(|_| is_wanted) else { return Ok(()) };
        let options = CompileOptions::new().allow_bounded(true).pin(&kernel.id());
        guarded(|| {
            let device = &tally.target.device;
            let plan = device.plan(&trial.graph, &options)?;
            tally.layouts.check(kernel, &plan)?;
            tally.layouts.check_tied(device, &plan)
        })
    }

    fn shrunk_failure(
        &self,
        tally: &Tally<'_>,
        case: &Case<'_>,
        check: &'static str,
        detail: String,
    ) -> Failure {
        let fails = |case: &Case<'_>| {
            let trial =
                self.trial(tally.op, case).ok().filter(|trial| applies(tally.row, trial))?;
            match self.check_case(tally, every_variation(tally), case, &trial) {
                Err(Miss::Failed(check, detail)) if trial.expected().is_ok() => {
                    Some((check, detail))
                }
                _ => None,
            }
        };
        let (small, (check, detail)) = shrink(case.clone(), (check, detail), fails);
        let name = small.to_string();
        let failure =
            Failure::new(&name, check, detail, self.replay_row(tally, &["--case", &name]));
        self.with_operands(failure, tally.op, &small)
    }

    /// A failure that its case alone would not show again.
    pub(super) fn failure_among_others(
        &self,
        tally: &Tally<'_>,
        case: &Case<'_>,
        check: &str,
        detail: String,
    ) -> Failure {
        let failure = Failure::new(&case.to_string(), check, detail, self.replay_all_cases(tally));
        self.with_operands(failure, tally.op, case)
    }

    pub(super) fn replay_all_cases(&self, tally: &Tally<'_>) -> String {
        let mut selection = Vec::from_iter(self.level_flag());
        for name in &self.suite.cases {
            selection.extend(["--case", name]);
        }
        self.replay_row(tally, &selection)
    }

    fn with_operands(&self, failure: Failure, op: &'static dyn Op, case: &Case<'_>) -> Failure {
        match self.trial(op, case) {
            Ok(trial) => failure.with_operands(&trial),
            Err(_) => failure,
        }
    }

    fn outcomes(
        &self,
        op: &dyn Op,
        tallies: &[Tally<'_>],
        gaps: Vec<Option<String>>,
    ) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for (place, (target, gap)) in self.targets.iter().zip(gaps).enumerate() {
            let mut has_failed = false;
            for tally in tallies.iter().filter(|tally| tally.place == place) {
                has_failed |= tally.failure.is_some();
                outcomes.extend(self.status(tally, tallies).map(|status| tally.outcome(status)));
            }
            let wants_coverage =
                self.suite.kernels.is_empty() && target.device.backend() != REFERENCE;
            if let Some(gap) = gap.filter(|_| wants_coverage && !has_failed) {
                let name = format!("{} (coverage)", op.name());
                let skipped = Outcome::new(&target.name, &name, Status::Skipped(gap));
                outcomes.push(Outcome { op: Some(op.name().into()), ..skipped });
            }
        }
        outcomes
    }

    /// `None` for a row with nothing to say.
    fn status(&self, tally: &Tally<'_>, all: &[Tally<'_>]) -> Option<Status> {
        if let Some(failure) = &tally.failure {
            return Some(Status::Failed(Box::new(failure.clone())));
        }
        let reason = tally.declines.first_reason().map(String::from);
        // A kernel may be meant for only some of its backend's devices.
        let is_reached = all.iter().any(|other| {
            other.kernel_id() == tally.kernel_id() && (other.cases > 0 || other.failure.is_some())
        });
        Some(match (tally.row, reason) {
            (Row::Decomposed, Some(reason)) => Status::Skipped(reason),
            _ if tally.cases > 0 => Status::Passed,
            (Row::Decomposed, None) => return None,
            (Row::Kernel(_), reason) if self.suite.cases.is_empty() && !is_reached => {
                let detail = match reason {
                    Some(reason) => format!(
                        "{reason}; if it is for particular shapes, give them with --shape or --model"
                    ),
                    None => format!(
                        "`{}` has no cases; add them with `Suite::with_cases`",
                        tally.op.name()
                    ),
                };
                let detail = format!("no case reaches it: {detail}");
                Status::Failed(Box::new(Failure::new("", "reach", detail, String::new())))
            }
            (_, reason) => Status::Skipped(reason.unwrap_or_else(|| "no case applies".into())),
        })
    }
}

fn every_variation<'a>(tally: &Tally<'a>) -> Vec<(usize, &'a Device)> {
    tally.target.variations.iter().enumerate().collect()
}

/// Whether the case is one node with something to compute.
pub(super) fn reaches_kernels(trial: &Trial<'_>) -> bool {
    sole_call(&trial.graph, trial.op.name())
        .is_some_and(|call| call.outputs().iter().any(|output| !output.is_empty()))
}

fn applies(row: Row, trial: &Trial<'_>) -> bool {
    match row {
        Row::Kernel(_) => reaches_kernels(trial),
        Row::Reference => true,
        Row::Decomposed => {
            let has_parts = trial.op.kind() != OpKind::Primitive
                || sole_call(&trial.graph, trial.op.name()).is_none();
            has_parts && trial.size() <= LARGEST_DECOMPOSED
        }
    }
}
