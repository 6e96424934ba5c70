//! Every case of one op, on every kernel that claims it.

use isobit_core::{Grade, Kernel, Op, OpKind, Result};

use super::isolation::Doing;
use super::{Run, Target, guarded};
use crate::case::{Case, sole_call};
use crate::checks::{Miss, Trial, Verdict, kernel, reference};
use crate::draw::Data;
use crate::shrink::shrink;
use crate::{Errors, Failure, Outcome, REFERENCE, Status};

/// What a row of the report is about.
#[derive(Clone, Copy)]
enum Subject {
    Kernel(&'static dyn Kernel),
    /// The op on the reference, against f64.
    Reference,
    /// The op on a device's primitives alone.
    Decomposed,
}

/// A row as it fills up.
struct Tally<'a> {
    target: &'a Target,
    subject: Subject,
    cases: usize,
    declined: usize,
    /// Why it declined the first case that it did.
    reason: Option<String>,
    errors: Errors,
    failure: Option<Failure>,
}

impl Run<'_> {
    pub(super) fn check_op(&self, op: &'static dyn Op) -> Result<Vec<Outcome>> {
        let mut tallies: Vec<Tally<'_>> =
            self.targets.iter().flat_map(|target| self.tallies(target, op)).collect();
        // For each device, why it has no kernel for some case of a primitive.
        let mut gaps: Vec<Option<String>> = vec![None; self.targets.len()];
        for (number, case) in self.cases(op).into_iter().enumerate() {
            if tallies.iter().all(|tally| tally.failure.is_some()) {
                break;
            }
            let trial =
                self.trial(op, &case).map_err(|error| error.about(format_args!("case {case}")))?;
            let mut taken = vec![false; self.targets.len()];
            for tally in
                tallies.iter_mut().filter(|tally| tally.failure.is_none() && tally.applies(&trial))
            {
                // A quick run gives each case one variation, in turn.
                let variations = &tally.target.variations[..];
                let every =
                    self.suite.thorough || !self.suite.cases.is_empty() || variations.is_empty();
                self.announce(|| self.doing(tally, op, &case));
                let verdict = tally.check(
                    if every { variations } else { &variations[number % variations.len()..][..1] },
                    &trial,
                );
                taken[self.index_of(tally.target)] |= !matches!(verdict, Err(Miss::Declined(_)));
                self.record(tally, &case, trial.op, verdict);
            }
            if op.kind() == OpKind::Primitive && reaches_kernels(&trial) {
                for (gap, _) in gaps.iter_mut().zip(taken).filter(|(_, taken)| !taken) {
                    gap.get_or_insert_with(|| format!("no kernel takes {case}"));
                }
            }
        }

        let mut outcomes = Vec::new();
        for (target, gap) in self.targets.iter().zip(gaps) {
            let own = || tallies.iter().filter(|tally| std::ptr::eq(tally.target, target));
            let has_failed = own().any(|tally| tally.failure.is_some());
            outcomes.extend(own().filter_map(|tally| self.outcome(tally, op, &tallies)));
            if let Some(gap) = gap.filter(|_| {
                !has_failed && self.suite.kernels.is_empty() && target.device.backend() != REFERENCE
            }) {
                outcomes.push(Outcome {
                    op: Some(op.name().into()),
                    ..Outcome::new(
                        &target.name,
                        &format!("{} (coverage)", op.name()),
                        Status::Skipped(gap),
                    )
                });
            }
        }
        Ok(outcomes)
    }

    fn index_of(&self, target: &Target) -> usize {
        self.targets.iter().take_while(|&other| !std::ptr::eq(other, target)).count()
    }

    fn tallies<'a>(&self, target: &'a Target, op: &dyn Op) -> Vec<Tally<'a>> {
        let (backend, wanted) = (target.device.backend(), &self.suite.kernels);
        let kernels = self
            .registry
            .kernels_for(backend, op.name())
            .iter()
            .filter(|kernel| wanted.is_empty() || wanted.contains(&kernel.id()));
        let mut subjects: Vec<_> = kernels.map(|&kernel| Subject::Kernel(kernel)).collect();
        if backend == REFERENCE {
            // Comparing the reference with itself would show nothing.
            subjects = (wanted.is_empty() || !subjects.is_empty())
                .then_some(Subject::Reference)
                .into_iter()
                .collect();
        } else if wanted.is_empty() {
            subjects.push(Subject::Decomposed);
        }
        let tally = |subject| Tally {
            target,
            subject,
            cases: 0,
            declined: 0,
            reason: None,
            errors: Errors::default(),
            failure: None,
        };
        subjects
            .into_iter()
            .map(tally)
            .filter(|tally| !self.is_culprit(&target.name, &tally.row(op).0))
            .collect()
    }

    fn doing(&self, tally: &Tally<'_>, op: &dyn Op, case: &Case<'_>) -> Doing {
        let ((row, grade), kernel, case) =
            (tally.row(op), tally.kernel().map(|kernel| kernel.id()), case.to_string());
        let replay = self.replay(tally.target, kernel.as_deref(), &case);
        Doing {
            device: tally.target.name.clone(),
            row,
            op: Some(op.name().into()),
            kernel,
            grade,
            case,
            replay,
        }
    }

    fn cases(&self, op: &dyn Op) -> Vec<Case<'_>> {
        let (suite, families) =
            (self.suite, self.families.iter().filter(|family| family.op == op.name()));
        if suite.cases.is_empty() {
            return families.flat_map(|family| family.list(suite.seed, suite.thorough)).collect();
        }
        families
            .flat_map(|family| suite.cases.iter().filter_map(|name| family.parse(name)))
            .collect()
    }

    fn trial(&self, op: &'static dyn Op, case: &Case<'_>) -> Result<Trial<'_>> {
        Trial::new(&self.reference, op, case.example(self.suite.seed)?)
    }

    fn record(
        &self,
        tally: &mut Tally<'_>,
        case: &Case<'_>,
        op: &'static dyn Op,
        verdict: Verdict<Errors>,
    ) {
        match verdict {
            Ok(errors) => {
                tally.cases += 1;
                // Elsewhere cancellation and overflow make any distance in ULPs possible.
                if case.data == Data::Ordinary {
                    tally.errors.merge(&errors);
                }
            }
            Err(Miss::Declined(reason)) => {
                tally.declined += 1;
                tally.reason.get_or_insert(reason);
            }
            Err(Miss::Failed(check, detail)) => {
                let fails = |case: &Case<'_>| {
                    let trial = self.trial(op, case).ok().filter(|trial| tally.applies(trial))?;
                    self.announce(|| self.doing(tally, op, case));
                    match tally.check(&tally.target.variations, &trial) {
                        Err(Miss::Failed(check, detail)) if trial.expected().is_ok() => {
                            Some((check, detail))
                        }
                        _ => None,
                    }
                };
                let (small, (check, detail)) = shrink(case.clone(), (check, detail), fails);
                let (name, kernel) = (small.to_string(), tally.kernel().map(|kernel| kernel.id()));
                let mut failure = Failure::new(
                    &name,
                    check,
                    detail,
                    self.replay(tally.target, kernel.as_deref(), &name),
                );
                if let Ok(trial) = self.trial(op, &small) {
                    failure.call = sole_call(&trial.graph, op.name()).map(ToString::to_string);
                    failure.expected = trial.expected().map(<[_]>::to_vec).unwrap_or_default();
                    failure.inputs = trial.example.inputs;
                }
                tally.failure = Some(failure);
            }
        }
    }

    fn outcome(&self, tally: &Tally<'_>, op: &dyn Op, all: &[Tally<'_>]) -> Option<Outcome> {
        // A kernel may be meant for only some of its backend's devices.
        let id = |tally: &Tally<'_>| tally.kernel().map(|kernel| kernel.id());
        let reached = all
            .iter()
            .any(|other| id(other) == id(tally) && (other.cases > 0 || other.failure.is_some()));
        let status = match (&tally.failure, tally.subject, tally.reason.clone()) {
            (Some(failure), ..) => Status::Failed(Box::new(failure.clone())),
            (None, Subject::Decomposed, Some(reason)) => Status::Skipped(reason),
            _ if tally.cases > 0 => Status::Passed,
            (None, Subject::Decomposed, None) => return None,
            (None, Subject::Kernel(_), reason) if self.suite.cases.is_empty() && !reached => {
                let reason = reason.unwrap_or_else(|| {
                    format!("`{}` has no cases; add them with `Suite::with_cases`", op.name())
                });
                Status::Failed(Box::new(Failure::new(
                    "",
                    "reach",
                    format!("no case reaches it: {reason}"),
                    String::new(),
                )))
            }
            (.., reason) => Status::Skipped(reason.unwrap_or_else(|| "no case applies".into())),
        };
        let (name, grade) = tally.row(op);
        let (op, errors) =
            (Some(op.name().into()), (tally.errors.elements() > 0).then(|| tally.errors.clone()));
        Some(Outcome {
            op,
            grade,
            cases: tally.cases,
            declined: tally.declined,
            optional: tally.kernel().is_some(),
            errors,
            ..Outcome::new(&tally.target.name, &name, status)
        })
    }
}

/// Whether the case is one node with something to compute.
fn reaches_kernels(trial: &Trial<'_>) -> bool {
    sole_call(&trial.graph, trial.op.name())
        .is_some_and(|call| call.outputs().iter().any(|output| !output.is_empty()))
}

impl Tally<'_> {
    /// Its name and its oracle.
    fn row(&self, op: &dyn Op) -> (String, Grade) {
        match self.subject {
            Subject::Kernel(kernel) => (kernel.name().to_string(), kernel.grade()),
            Subject::Reference => (op.name().into(), Grade::Exact),
            Subject::Decomposed => (format!("{} (decomposed)", op.name()), Grade::Exact),
        }
    }

    fn kernel(&self) -> Option<&'static dyn Kernel> {
        if let Subject::Kernel(kernel) = self.subject { Some(kernel) } else { None }
    }

    fn applies(&self, trial: &Trial<'_>) -> bool {
        /// A decomposition's parts meet large sizes in their own cases.
        const LARGEST_DECOMPOSED: usize = 1 << 13;
        match self.subject {
            Subject::Kernel(_) => reaches_kernels(trial),
            Subject::Reference => true,
            Subject::Decomposed => {
                let has_parts = trial.op.kind() != OpKind::Primitive
                    || sole_call(&trial.graph, trial.op.name()).is_none();
                has_parts && trial.size() <= LARGEST_DECOMPOSED
            }
        }
    }

    fn check(&self, variations: &[isobit_runtime::Device], trial: &Trial<'_>) -> Verdict<Errors> {
        guarded(|| match self.subject {
            Subject::Kernel(subject) => {
                kernel::check(subject, &self.target.device, variations, trial)
            }
            Subject::Reference => reference::check(trial),
            Subject::Decomposed => {
                kernel::check_decomposed(&self.target.device, trial).map(|()| Errors::default())
            }
        })
    }
}
